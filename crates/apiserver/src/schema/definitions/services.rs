//! Services and their endpoints.

use super::common::*;

static SERVICE_PORT: Message = closed(&[
    field(1, "name", Text),
    field(2, "protocol", Text),
    always(3, "port", Int32),
    field(4, "targetPort", IntOrString),
    field(5, "nodePort", Int32),
    optional(6, "appProtocol", Text),
]);
static CLIENT_IP: Message = closed(&[optional(1, "timeoutSeconds", Int32)]);
static AFFINITY: Message = closed(&[optional(1, "clientIP", Object(&CLIENT_IP))]);
static SERVICE_SPEC: Message = closed(&[
    field(
        1,
        "ports",
        List(&Object(&SERVICE_PORT), ByKeys(&["port", "protocol"])),
    ),
    field(2, "selector", AtomicTextMap),
    field(3, "clusterIP", Text),
    field(4, "type", Text),
    field(5, "externalIPs", TEXTS),
    field(7, "sessionAffinity", Text),
    field(8, "loadBalancerIP", Text),
    field(9, "loadBalancerSourceRanges", TEXTS),
    field(10, "externalName", Text),
    field(11, "externalTrafficPolicy", Text),
    field(12, "healthCheckNodePort", Int32),
    field(13, "publishNotReadyAddresses", Bool),
    optional(14, "sessionAffinityConfig", Object(&AFFINITY)),
    optional(17, "ipFamilyPolicy", Text),
    field(18, "clusterIPs", TEXTS),
    field(19, "ipFamilies", TEXTS),
    optional(20, "allocateLoadBalancerNodePorts", Bool),
    optional(21, "loadBalancerClass", Text),
    optional(22, "internalTrafficPolicy", Text),
    optional(23, "trafficDistribution", Text),
]);
static PORT_STATUS: Message = closed(&[
    always(1, "port", Int32),
    always(2, "protocol", Text),
    optional(3, "error", Text),
]);
static LOAD_BALANCER_INGRESS: Message = closed(&[
    field(1, "ip", Text),
    field(2, "hostname", Text),
    optional(3, "ipMode", Text),
    field(4, "ports", List(&Object(&PORT_STATUS), Replace)),
]);
static LOAD_BALANCER_STATUS: Message = closed(&[field(
    1,
    "ingress",
    List(&Object(&LOAD_BALANCER_INGRESS), Replace),
)]);
static SERVICE_STATUS: Message = closed(&[
    always(1, "loadBalancer", Object(&LOAD_BALANCER_STATUS)),
    field(
        2,
        "conditions",
        List(&Object(&CONDITION), ByKeys(&["type"])),
    ),
]);
pub static SERVICE: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    always(2, "spec", Object(&SERVICE_SPEC)),
    always(3, "status", Object(&SERVICE_STATUS)),
]);

static SUBSET_ADDRESS: Message = closed(&[
    always(1, "ip", Text),
    optional(2, "targetRef", Object(&REFERENCE)),
    field(3, "hostname", Text),
    optional(4, "nodeName", Text),
]);
static SUBSET_PORT: Message = closed(&[
    field(1, "name", Text),
    always(2, "port", Int32),
    field(3, "protocol", Text),
    optional(4, "appProtocol", Text),
]);
static SUBSET: Message = closed(&[
    field(1, "addresses", List(&Object(&SUBSET_ADDRESS), Replace)),
    field(
        2,
        "notReadyAddresses",
        List(&Object(&SUBSET_ADDRESS), Replace),
    ),
    field(3, "ports", List(&Object(&SUBSET_PORT), Replace)),
]);
pub static ENDPOINTS: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    field(2, "subsets", List(&Object(&SUBSET), Replace)),
]);

static ENDPOINT_CONDITIONS: Message = closed(&[
    optional(1, "ready", Bool),
    optional(2, "serving", Bool),
    optional(3, "terminating", Bool),
]);
static HINT: Message = closed(&[always(1, "name", Text)]);
static HINTS: Message = closed(&[
    field(1, "forZones", List(&Object(&HINT), Replace)),
    field(2, "forNodes", List(&Object(&HINT), Replace)),
]);
static ENDPOINT: Message = closed(&[
    field(1, "addresses", TEXTS),
    always(2, "conditions", Object(&ENDPOINT_CONDITIONS)),
    optional(3, "hostname", Text),
    optional(4, "targetRef", Object(&REFERENCE)),
    field(5, "deprecatedTopology", TextMap),
    optional(6, "nodeName", Text),
    optional(7, "zone", Text),
    optional(8, "hints", Object(&HINTS)),
]);
static SLICE_PORT: Message = closed(&[
    optional(1, "name", Text),
    optional(2, "protocol", Text),
    optional(3, "port", Int32),
    optional(4, "appProtocol", Text),
]);
pub static ENDPOINT_SLICE: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    always(2, "endpoints", List(&Object(&ENDPOINT), Replace)),
    always(3, "ports", List(&Object(&SLICE_PORT), Replace)),
    always(4, "addressType", Text),
]);
