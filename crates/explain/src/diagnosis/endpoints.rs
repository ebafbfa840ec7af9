//! Why a Service has no endpoint, and whether an endpoint listens.

use std::net::SocketAddr;

use super::{Explanation, Snapshot};
use marline_model::finding::{Code, Finding};
use marline_model::net::{Protocol, accepts};
use marline_model::objects::labels::{LabelSelector, Labels};
use marline_model::objects::{Name, Pod, ServicePort};
use marline_model::text::{count, join};

/// Comparing a selector with every pod is too slow for thousands of broken Services.
const MAX_COMPARED: usize = 2000;

/// Names come from the cluster and end up in commands that people paste.
pub fn quoted(text: &str) -> String {
    let plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_./=:".contains(c));
    if plain && !text.is_empty() {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

pub fn patch_command(
    service: &Name,
    path: &str,
    operation: &str,
    value: impl std::fmt::Display,
) -> String {
    let patch = format!(r#"[{{"op":"{operation}","path":"/spec/{path}","value":{value}}}]"#);
    format!(
        "`kubectl -n {} patch service {} --type json -p {}`",
        quoted(service.namespace()),
        quoted(service.name()),
        quoted(&patch)
    )
}

/// A right value under the wrong key is a closer miss than a wrong value.
fn likeness(selector: &Labels, pod: &Pod) -> usize {
    let score = |(key, value): (&String, &String)| match pod.labels.get(key) {
        Some(own) if own == value => 4,
        _ if pod.labels.values().any(|own| own == value) => 3,
        Some(own)
            if own.starts_with(value.as_str())
                || value.starts_with(own.as_str())
                || own.eq_ignore_ascii_case(value) =>
        {
            2
        }
        Some(_) => 1,
        None => 0,
    };
    selector.iter().map(score).sum()
}

impl Snapshot {
    fn port_index(&self, name: &Name, port: &ServicePort) -> usize {
        self.service(name)
            .and_then(|(_, service, _)| service.ports.iter().position(|own| own == port))
            .unwrap_or(0)
    }

    pub(super) fn why_no_endpoints(&self, name: &Name, port: Option<&ServicePort>) -> Finding {
        let Some((entry, _, record)) = self
            .service(name)
            .filter(|(_, _, record)| !record.selector.is_empty())
        else {
            let message = format!(
                "Service {name} has no selector, and no EndpointSlice gives it a ready endpoint \
                 for this port"
            );
            return Finding::error(
                Code::NoEndpoints,
                message,
                "Give it a selector, or write a slice whose port has the same name as the \
                 Service's.",
            );
        };
        let selector = LabelSelector::from(record.selector.clone());
        let matched: Vec<_> = self
            .pods_in(name.namespace())
            .filter(|(_, pod)| selector.matches(&pod.labels))
            .collect();
        let names = join(matched.iter().take(5).map(|(name, _)| name.name()), ", ");
        let Some((first, pod)) = matched.iter().max_by_key(|(_, pod)| pod.ready) else {
            return self.nothing_matches(name, &record.selector);
        };
        let index = port.map_or(0, |port| self.port_index(name, port));
        let wanted = record
            .target_ports
            .get(index)
            .and_then(|target| match target {
                crate::evidence::TargetPort::Name(name) => Some(name),
                _ => None,
            })
            .zip(port);
        if let Some((target, port)) = wanted.filter(|(target, port)| {
            !matched
                .iter()
                .flat_map(|(_, pod)| &pod.named_ports)
                .any(|own| *own.name == ***target && own.protocol == port.protocol)
        }) {
            let own = pod
                .named_ports
                .iter()
                .find(|own| own.protocol == port.protocol);
            let has = join(
                pod.named_ports
                    .iter()
                    .map(|own| format!("{} ({}/{})", own.name, own.port, own.protocol)),
                ", ",
            );
            let message = format!(
                "Service {name} sends to the port named {target:?}, which {names} lack; pod {} \
                 names {}",
                first.name(),
                if has.is_empty() { "no port" } else { &has }
            );
            let fix = own.map_or("Set targetPort to a number.".to_owned(), |own| {
                format!(
                    "Use the pod's name for it: {}",
                    patch_command(
                        name,
                        &format!("ports/{index}/targetPort"),
                        "replace",
                        format_args!("{:?}", own.name)
                    )
                )
            });
            return Finding::error(Code::NamedPortMissing, message, fix);
        }
        if pod.ready && !pod.terminating && entry.endpoints().next().is_none() {
            return Finding::error(
                Code::NoEndpoints,
                format!(
                    "pod {first} matches Service {name} and is ready, but no EndpointSlice lists \
                     it"
                ),
                "Check the controller manager, and that the pod has an address of the Service's \
                 family.",
            );
        }
        let sockets = pod
            .addresses
            .first()
            .and_then(|address| self.inspections.get(&pod.node)?.listeners.get(address));
        let evidence = sockets
            .map(|sockets| {
                format!(
                    "; {} listens on {}",
                    first.name(),
                    list(sockets.iter().map(|(_, socket)| socket))
                )
            })
            .unwrap_or_default();
        let message = format!(
            "Service {name} matches {} ({names}), but none is ready{evidence}",
            count(matched.len(), "pod")
        );
        let fix = format!(
            "Make the pod pass its readiness check (under `marline run`: listen on every --port). \
             See `kubectl -n {} describe pod {}`",
            quoted(name.namespace()),
            quoted(first.name())
        );
        Finding::error(Code::PodsNotReady, message, fix)
    }

    fn nothing_matches(&self, name: &Name, selector: &Labels) -> Finding {
        let show = |labels: Labels| LabelSelector::from(labels).to_string();
        let mut message = format!(
            "no pod in namespace {} has the labels {} that Service {name} selects",
            name.namespace(),
            show(selector.clone())
        );
        let mut near: Vec<_> = self
            .pods_in(name.namespace())
            .take(MAX_COMPARED)
            .map(|(name, pod)| (likeness(selector, pod), name, pod))
            .filter(|(score, ..)| *score > 0)
            .collect();
        near.sort_by_key(|(score, ..)| std::cmp::Reverse(*score));
        // The pod's own version of each label that the selector asks for.
        let counterpart = |pod: &Pod| -> Labels {
            let own = |(key, value): (&String, &String)| {
                pod.labels
                    .get_key_value(key)
                    .filter(|(_, own)| *own == value)
                    .or_else(|| pod.labels.iter().find(|(_, own)| *own == value))
                    .or(pod.labels.get_key_value(key))
                    .map(|(key, value)| (key.clone(), value.clone()))
            };
            selector.iter().filter_map(own).collect()
        };
        for (_, other, pod) in near.iter().take(3) {
            let (mut lacks, mut has) = (selector.clone(), counterpart(pod));
            lacks.retain(|key, value| pod.labels.get(key) != Some(value));
            has.retain(|key, value| selector.get(key) != Some(value));
            message += &format!(
                "\n  pod {} lacks {}{}",
                other.name(),
                show(lacks),
                if has.is_empty() {
                    String::new()
                } else {
                    format!(" and has {}", show(has))
                }
            );
        }
        let matcher = LabelSelector::from(selector.clone());
        if let Some((other, _)) = self
            .pods
            .iter()
            .take(MAX_COMPARED)
            .find(|(_, pod)| matcher.matches(&pod.labels))
        {
            message += &format!(
                "\n  pod {other} has them, but a Service selects only in its own namespace"
            );
        }
        let fix = near.first().map(|(_, other, pod)| {
            let pairs = join(
                counterpart(pod)
                    .iter()
                    .map(|(key, value)| format!("{key:?}:{value:?}")),
                ",",
            );
            format!(
                "If pod {} is meant: {}",
                other.name(),
                patch_command(name, "selector", "replace", format_args!("{{{pairs}}}"))
            )
        });
        Finding::error(
            Code::SelectorMatchesNothing,
            message,
            fix.unwrap_or_else(|| {
                "Start a pod with these labels, or correct the selector.".to_owned()
            }),
        )
    }

    /// `via` is the Service and port that led here.
    pub(super) fn check_listener(
        &self,
        out: &mut Explanation,
        target: SocketAddr,
        protocol: Protocol,
        via: Option<(&Name, &ServicePort)>,
    ) -> &'static str {
        let (who, node) = (self.describe(target.ip()), self.node_of(target.ip()));
        let sockets = node
            .and_then(|node| self.inspections.get(node)?.listeners.get(&target.ip()))
            .filter(|_| protocol != Protocol::Sctp);
        let Some(sockets) = sockets else {
            out.not_inspected(
                node.map_or("sockets outside the cluster".to_owned(), |node| {
                    format!("listening sockets on node {node}")
                }),
            );
            return "its sockets were not inspected";
        };
        let sockets: Vec<_> = sockets
            .iter()
            .filter(|(own, _)| *own == protocol)
            .map(|(_, socket)| *socket)
            .collect();
        if sockets.iter().any(|socket| accepts(*socket, target)) {
            return "it listens there";
        }
        if let Some(socket) = sockets
            .iter()
            .find(|socket| socket.port() == target.port() && socket.ip().is_loopback())
        {
            let message = format!(
                "{target} ({who}) listens only on {socket}, which nothing outside the pod can \
                 reach"
            );
            out.find(Finding::error(
                Code::ListensOnLoopback,
                message,
                format!(
                    "Make the program listen on 0.0.0.0:{0} or [::]:{0}.",
                    target.port()
                ),
            ));
            return "it listens on loopback only";
        }
        let other = sockets
            .iter()
            .find(|socket| accepts(**socket, SocketAddr::new(target.ip(), socket.port())))
            .filter(|_| self.pod_with(target.ip()).is_some());
        let fix = match (other, via) {
            (Some(other), Some((name, port))) => format!(
                "Point targetPort at it: {}",
                patch_command(
                    name,
                    &format!("ports/{}/targetPort", self.port_index(name, port)),
                    "replace",
                    other.port()
                )
            ),
            (Some(other), None) => format!("Connect to port {}.", other.port()),
            (None, _) => format!("Start the server on port {}.", target.port()),
        };
        out.find(Finding::error(
            Code::TargetPortNotListening,
            format!(
                "nothing listens on {protocol} {target} ({who}); it listens on {}",
                list(sockets.iter())
            ),
            fix,
        ));
        "nothing listens there"
    }
}

fn list<'a>(sockets: impl Iterator<Item = &'a SocketAddr>) -> String {
    Some(join(sockets.take(8), ", "))
        .filter(|list| !list.is_empty())
        .unwrap_or_else(|| "nothing".to_owned())
}
