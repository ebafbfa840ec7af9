//! One node with a plain routed pod network, and a real kube-apiserver.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::{self, POD_PORT, endpoint, object, service, slice};
use marline_testbed::traffic::{Reply, Server, ask, ask_udp, serve};
use marline_testbed::{Daemon, Host, PRIVATE, PUBLIC, Run, World, eventually};
use serde_json::{Value, json};

pub const COMMON: &str = "--hostname-override n1 --conntrack-max-per-core 0 --oom-score-adj 0";

/// The pod `far` passes for another node's.
pub struct Rig<'a> {
    world: &'a World,
    pub control: ControlPlane,
    pub node: Host,
    /// client, near, far
    pub pods: [Host; 3],
    _servers: Vec<Server>,
}

fn pod_address(index: usize, family: usize) -> IpAddr {
    [format!("10.244.{index}.2"), format!("fd00:1:0:{index}::2")][family]
        .parse()
        .unwrap()
}

/// Links the pods to the node, and routes the outside host through it.
fn wire(world: &World, node: &Host, pods: &[Host]) {
    for (index, name) in pods.iter().map(|pod| &pod.name).enumerate() {
        world
            .shell(
                node,
                &format!(
                    "ip link add {name} up type veth peer eth0 netns {name}; ip -n {name} \
                         link set eth0 up"
                ),
            )
            .ok();
        for (net, length) in [
            (format!("10.244.{index}."), 24),
            (format!("fd00:1:0:{index}::"), 64),
        ] {
            world
                .shell(
                    node,
                    &format!(
                        "ip addr add {net}1/{length} dev {name}; ip -n {name} addr add \
                             {net}2/{length} dev eth0; ip -n {name} route add default via {net}1"
                    ),
                )
                .ok();
        }
    }
    world
        .shell(
            node,
            "sysctl -q net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 \
                 net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratelimit=0",
        )
        .ok();
    world
        .shell(
            &world.outside(),
            "ip route replace default via 203.0.113.11; ip route replace default via \
                 2001:db8:113::b",
        )
        .ok();
}

/// One of `Rig::add`'s members as an endpoint.
fn member(text: &str, family: usize) -> Value {
    let (pod, traits) = text.split_once(' ').unwrap_or((text, ""));
    let mut member = endpoint(
        pod_address(if pod == "near" { 1 } else { 2 }, family),
        if pod == "near" { "n1" } else { "n2" },
    );
    member["conditions"] = json!({
        "ready": !traits.contains(['t', 'u']),
        "serving": !traits.contains('u'),
        "terminating": traits.contains('t'),
    });
    for (letter, list, hint) in [
        ('z', "forZones", "north"),
        ('y', "forZones", "south"),
        ('n', "forNodes", "n1"),
        ('m', "forNodes", "n2"),
    ] {
        if traits.contains(letter) {
            member["hints"][list] = json!([{"name": hint}]);
        }
    }
    member
}

impl<'a> Rig<'a> {
    pub fn new(world: &'a World) -> Self {
        let (node, pods) = (
            world.host("n1", 11),
            ["client", "near", "far"].map(|name| Host::create(name).unwrap()),
        );
        wire(world, &node, &pods);
        let control = ControlPlane::start(
            world,
            &world.host("cp", 10),
            PRIVATE.v4(10),
            false,
            "--service-cluster-ip-range 10.96.0.0/12,fd00:2::/108",
        );
        let mut record = object(
            "Node",
            "n1",
            json!({"podCIDRs": ["10.244.0.0/23", "fd00:1::/63"]}),
        );
        record["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": "north"});
        record["status"] = json!({
            "addresses": [
                {"type": "InternalIP", "address": PUBLIC.v4(11)},
                {"type": "InternalIP", "address": PUBLIC.v6(11)},
            ],
        });
        control.api.create(&record);
        control
            .api
            .create(&object("ServiceAccount", "default", Value::Null));
        control.api.create(&objects::pod("client", "n1", ""));
        control
            .api
            .patch("Pod", "client", objects::running(&[pod_address(0, 0)]));
        Rig {
            world,
            control,
            node,
            _servers: pods.iter().map(|pod| serve(pod, POD_PORT)).collect(),
            pods,
        }
    }

    pub fn start(&self, command: &str) -> Daemon {
        let daemon = self.world.start(
            command.split(' ').next().unwrap(),
            self.world.shell(
                &self.node,
                &format!(
                    "exec {command} --kubeconfig {} {COMMON}",
                    self.control.kubeconfig("proxy")
                ),
            ),
        );
        eventually(true, || {
            self.get("127.0.0.1:10256/healthz").contains("200 OK")
        });
        daemon
    }

    pub fn get(&self, url: &str) -> String {
        self.world
            .shell(&self.node, &format!("curl -si {url}"))
            .finished()
            .stdout
    }

    /// `members` are pod names, each with letters for terminating, unready, and hints for this zone
    /// or node or another.
    pub fn add(&self, number: u16, mut spec: Value, members: &[&str]) -> Vec<SocketAddr> {
        let name = format!("s{number}");
        let (inner, outer): ([IpAddr; 2], [IpAddr; 2]) = (
            [
                [10, 96, 0, 20 + number as u8].into(),
                [0xfd00, 2, 0, 0, 0, 0, 0, 20 + number].into(),
            ],
            [
                [198, 51, 100, number as u8].into(),
                [0x2001, 0xdb8, 9, 0, 0, 0, 0, number].into(),
            ],
        );
        let (mode, label) = (
            spec.as_object_mut().unwrap().remove("ipMode"),
            spec.as_object_mut().unwrap().remove("label"),
        );
        spec["ports"] = ["TCP", "UDP"]
            .map(|protocol| {
                json!({
                    "name": protocol.to_lowercase(),
                    "protocol": protocol,
                    "port": 80,
                    "nodePort": 30000 + number,
                })
            })
            .into();
        spec["type"] = "LoadBalancer".into();
        spec["ipFamilyPolicy"] = "RequireDualStack".into();
        spec["clusterIP"] = json!(inner[0]);
        spec["clusterIPs"] = json!(inner);
        spec["externalIPs"] = json!([format!("192.0.2.{number}")]);
        let mut object = service(&name, spec);
        object["metadata"]["labels"] = label.unwrap_or_default();
        self.control.api.create(&object);
        let ingress = outer.map(|ip| json!({"ip": ip, "ipMode": mode}));
        let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
        self.control.api.patch("Service", &name, status);
        for family in (0..2).filter(|_| !members.is_empty()) {
            let endpoints: Vec<_> = members.iter().map(|text| member(text, family)).collect();
            self.control.api.create(&slice(&name, &endpoints));
        }
        let frontends = inner
            .into_iter()
            .chain(outer)
            .chain([[192, 0, 2, number as u8].into()])
            .map(|address| SocketAddr::new(address, 80));
        frontends
            .chain([SocketAddr::new(inner[0], 81)])
            .chain(
                [PUBLIC.v4(11), PUBLIC.v6(11), PRIVATE.v4(11)]
                    .map(|address| SocketAddr::new(address, 30000 + number)),
            )
            .collect()
    }

    /// Who answers each probe, and what source it sees.
    pub fn probe(&self, targets: &[SocketAddr]) -> BTreeMap<String, BTreeSet<String>> {
        let sources = [
            &self.pods[0],
            &self.pods[1],
            &self.node,
            &self.world.outside(),
        ];
        let outcomes = |from: &Host, target: SocketAddr, udp: bool| {
            let mut seen = BTreeSet::new();
            for _ in 0..36 {
                // The kernel refuses to send a datagram that the host's own rules reject or drop.
                let reply = if udp {
                    ask_udp(from, target)
                } else {
                    ask(from, target)
                };
                let ended = !matches!(reply, Reply::From(..));
                seen.insert(if udp && ended {
                    "no answer".to_owned()
                } else {
                    format!("{reply:?}")
                });
                if ended {
                    break;
                }
            }
            (
                format!("{} to {target}{}", from.name, if udp { "/udp" } else { "" }),
                seen,
            )
        };
        let of_batch = |batch: &[SocketAddr]| {
            let probes = sources.iter().flat_map(|from| {
                batch
                    .iter()
                    .flat_map(move |target| [(*from, *target, false), (*from, *target, true)])
            });
            std::thread::scope(|scope| {
                probes
                    .map(|(from, target, udp)| scope.spawn(move || outcomes(from, target, udp)))
                    .collect::<Vec<_>>()
                    .into_iter()
                    .map(|probe| probe.join().unwrap())
                    .collect::<Vec<_>>()
            })
        };
        targets.chunks(3).flat_map(of_batch).collect()
    }
}
