//! NetworkPolicies, ServiceCIDRs and IPAddresses.

use super::common::*;

static IP_BLOCK: Message = closed(&[always(1, "cidr", Text), field(2, "except", TEXTS)]);
static PEER: Message = closed(&[
    optional(1, "podSelector", Object(&SELECTOR)),
    optional(2, "namespaceSelector", Object(&SELECTOR)),
    optional(3, "ipBlock", Object(&IP_BLOCK)),
]);
static POLICY_PORT: Message = closed(&[
    optional(1, "protocol", Text),
    optional(2, "port", IntOrString),
    optional(3, "endPort", Int32),
]);
static INGRESS_RULE: Message = closed(&[
    field(1, "ports", List(&Object(&POLICY_PORT), Replace)),
    field(2, "from", List(&Object(&PEER), Replace)),
]);
static EGRESS_RULE: Message = closed(&[
    field(1, "ports", List(&Object(&POLICY_PORT), Replace)),
    field(2, "to", List(&Object(&PEER), Replace)),
]);
static POLICY_SPEC: Message = closed(&[
    always(1, "podSelector", Object(&SELECTOR)),
    field(2, "ingress", List(&Object(&INGRESS_RULE), Replace)),
    field(3, "egress", List(&Object(&EGRESS_RULE), Replace)),
    field(4, "policyTypes", TEXTS),
]);
pub static NETWORK_POLICY: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    always(2, "spec", Object(&POLICY_SPEC)),
]);

static SERVICE_CIDR_SPEC: Message = closed(&[field(1, "cidrs", TEXTS)]);
static SERVICE_CIDR_STATUS: Message = closed(&[field(
    1,
    "conditions",
    List(&Object(&CONDITION), ByKeys(&["type"])),
)]);
pub static SERVICE_CIDR: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    always(2, "spec", Object(&SERVICE_CIDR_SPEC)),
    always(3, "status", Object(&SERVICE_CIDR_STATUS)),
]);

static PARENT: Message = closed(&[
    field(1, "group", Text),
    field(2, "resource", Text),
    field(3, "namespace", Text),
    field(4, "name", Text),
]);
static IP_ADDRESS_SPEC: Message = closed(&[optional(1, "parentRef", Object(&PARENT))]);
pub static IP_ADDRESS: Message = closed(&[
    API_VERSION,
    KIND,
    META,
    always(2, "spec", Object(&IP_ADDRESS_SPEC)),
]);
