//! Why a node has the address that it has.

use std::net::IpAddr;

use super::{Explanation, Inspection, QuestionError, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::node::address::{Evidence, choose, kubelet, unfit};
use marline_model::node::host::HostAddress;
use marline_model::node::ranges;
use marline_model::objects::Node;
use marline_model::text::join;

fn is_public(address: IpAddr) -> bool {
    match address {
        // 100.64.0.0/10 is carriers' own, and 240.0.0.0/4 is not routed on the internet.
        IpAddr::V4(v4) => {
            !v4.is_private() && !matches!(v4.octets(), [100, 64..128, ..] | [240..=255, ..])
        }
        IpAddr::V6(v6) => !v6.is_unique_local(),
    }
}

impl Snapshot {
    pub fn explain_node(&self, name: &str) -> Result<Explanation, QuestionError> {
        let node = self
            .nodes
            .get(name)
            .ok_or_else(|| QuestionError::not_found("node", name.to_owned()))?;
        let used = node
            .published
            .first()
            .map(ipnet::IpNet::addr)
            .or(node.internal_ips.first().copied());
        let summary = used.map_or(format!("Node {name} has no address."), |address| {
            format!("Node {name} uses {address} for cluster traffic.")
        });
        let mut out = Explanation {
            owner: Some(name.to_owned()),
            range: node.published.first().map(ipnet::IpNet::trunc),
            ..Explanation::new("node", summary)
        };
        let seen = self.inspections.get(name);
        let evidence = Evidence {
            internal_ips: node.internal_ips.clone(),
            ..Evidence::default()
        };
        let own_choice = self
            .report(name)
            .and_then(|report| report.cluster_address.clone());
        let verb = if own_choice.is_some() {
            "chose"
        } else {
            "would choose"
        };
        if let Some(choice) = own_choice.or_else(|| choose(&seen?.host, None, &evidence).ok()) {
            choice
                .candidates
                .iter()
                .for_each(|candidate| out.fact("address", candidate));
            out.fact(
                "marline",
                format!("{verb} {}: {}", choice.primary.address(), choice.reason),
            );
        }
        if let Some(public) = self
            .report(name)
            .and_then(|report| report.public_address.as_ref())
        {
            out.fact(
                "public",
                format!(
                    "node ports answer on {} ({})",
                    public.primary.address(),
                    public.primary.link
                ),
            );
        }
        self.note_kubelet(&mut out, name, node, seen);
        let of_pods = self
            .pods
            .values()
            .filter(|pod| pod.node == name)
            .find_map(|pod| pod.host_address);
        if let Some(address) = of_pods.or(node.internal_ips.first().copied()) {
            out.fact(
                "status.hostIP",
                format!("{address}, which follows the Node's InternalIP"),
            );
        }
        let wanted = node
            .published
            .first()
            .map(ipnet::IpNet::addr)
            .filter(|address| !node.internal_ips.contains(address));
        let kubelet_flag = format!(
            "the kubelet's --node-ip={}",
            wanted.map_or("ADDRESS".to_owned(), |address| address.to_string())
        );
        out.fact(
            "to change",
            "cluster traffic: marline's --cluster-network=CIDR, ADDRESS or INTERFACE",
        );
        if !node.is_registered_by_marline {
            out.fact(
                "to change",
                format!(
                    "status.hostIP: {kubelet_flag}, or its --cloud-provider=external with \
                     marline's --set-node-addresses"
                ),
            );
        }
        if let Some((wanted, internal)) = wanted.zip(node.internal_ips.first()) {
            let message = format!(
                "the kubelet of {name} reports {internal}, while pod traffic uses {wanted}; \
                 status.hostIP and the API server's calls to the kubelet use {internal}"
            );
            out.find(Finding::warning(
                Code::NodeAddressDiffers,
                message,
                format!("Align them with {kubelet_flag}."),
            ));
        }
        self.check_node(&mut out, name);
        Ok(out)
    }

    fn note_kubelet(
        &self,
        out: &mut Explanation,
        name: &str,
        node: &Node,
        seen: Option<&Inspection>,
    ) {
        let reported = node.internal_ips.first();
        let flags = |seen: &Inspection| {
            kubelet::choose(
                &seen.host,
                &kubelet::Flags {
                    node_ip: &seen.kubelet.node_ip,
                    node_name: name,
                    resolved: &seen.kubelet.resolved,
                },
            )
        };
        let text = match (seen.map(|seen| (&seen.kubelet, flags(seen))), reported) {
            (Some((_, Ok((address, rule)))), _) if node.is_registered_by_marline => {
                format!("there is none; it would pick {address}: {rule}")
            }
            (Some((_, Err(error))), _) if node.is_registered_by_marline => {
                format!("there is none; otherwise {error}")
            }
            (Some((kubelet, _)), _) if kubelet.external_provider => {
                "leaves the addresses to others: it runs with --cloud-provider=external".to_owned()
            }
            (Some((_, Ok((address, rule)))), Some(reported)) if address == *reported => {
                format!("reported {reported}: {rule}")
            }
            (Some((kubelet, Ok((address, rule)))), Some(reported)) if kubelet.running => {
                format!("reported {reported}, but would now pick {address}: {rule}")
            }
            (_, Some(reported)) => format!("reported {reported}; its flags were not inspected"),
            (_, None) => "has reported no address".to_owned(),
        };
        out.assigned_by = Some(
            if node.is_registered_by_marline {
                "marline"
            } else {
                "the kubelet"
            }
            .to_owned(),
        );
        out.fact("kubelet", text);
    }

    pub(super) fn check_node(&self, out: &mut Explanation, name: &str) {
        let Some((node, seen)) = self.nodes.get(name).zip(self.inspections.get(name)) else {
            return out.not_inspected(format!(
                "node {name} itself; run this there, or with the right to exec into marline's pod \
                 on it"
            ));
        };
        if let Some(report) = &seen.report {
            report
                .findings
                .iter()
                .for_each(|finding| out.find(finding.clone().on(name)));
        } else {
            self.check_everyday_packets(out, name);
            for overlap in ranges::overlaps(&self.pod_ranges(), &self.service_ranges, &seen.host) {
                out.find(
                    Finding::error(Code::RangesOverlap, overlap, "Move one of the two ranges.")
                        .on(name),
                );
            }
        }
        if !seen.silent_peers.is_empty() {
            out.find(Finding::error(
                Code::PeerUnreachable,
                format!(
                    "{name} gets no answer from {}",
                    join(&seen.silent_peers, ", ")
                ),
                "Check that they are up, and the links between them.",
            ));
        }
        let used = node
            .published
            .first()
            .map(ipnet::IpNet::addr)
            .or(node.internal_ips.first().copied())
            .filter(|address| is_public(*address));
        let is_better = |own: &&HostAddress| {
            used.is_some_and(|used| own.family().holds(used))
                && !is_public(own.address())
                && unfit(&seen.host, own).is_none()
        };
        if let Some((used, private)) = used.zip(seen.host.addresses.iter().find(is_better)) {
            let message = format!(
                "cluster traffic of {name} uses the public address {used}, though {} has the \
                 private {}",
                private.link,
                private.address()
            );
            out.find(Finding::warning(
                Code::NodeAddressPublic,
                message,
                format!(
                    "Start marline with `--cluster-network={}`, and a kubelet with --node-ip={}.",
                    private.net.trunc(),
                    private.address()
                ),
            ));
        }
    }
}
