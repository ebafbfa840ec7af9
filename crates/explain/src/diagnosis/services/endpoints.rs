//! Why a Service has no ready endpoint.

use marline_model::finding::{Code, Finding};
use marline_model::objects::labels::LabelSelector;
use marline_model::objects::{Name, NamedPort, Pod};
use marline_model::text::{count, join, quoted};

use super::selector::nothing_matches;
use crate::diagnosis::connection::Via;
use crate::diagnosis::pods::list_sockets;
use crate::diagnosis::shell::patch_service;
use crate::evidence::{ServiceRecord, Snapshot, TargetPort};

const SHOWN_PODS: usize = 5;

/// The pods that a Service's selector matches.
struct Selected<'a> {
    service: &'a Name,
    pods: Vec<(&'a Name, &'a Pod)>,
    /// The one that the message speaks of: a ready one, if there is any.
    example_name: &'a Name,
    example: &'a Pod,
}

pub fn why_no_endpoints(snapshot: &Snapshot, name: &Name, via: Option<Via>) -> Finding {
    let record = snapshot.services.get(name);
    let Some(record) = record.filter(|record| !record.selector.is_empty()) else {
        let message = format!(
            "Service {name} has no selector, and no EndpointSlice gives it a ready endpoint for \
             this port"
        );
        let fix = "Give it a selector, or write a slice whose port has the same name as the \
                   Service's.";
        return Finding::error(Code::NoEndpoints, message, fix);
    };
    let selector = LabelSelector::from(record.selector.clone());
    let pods = snapshot.pods_in(name.namespace());
    let pods: Vec<_> = pods
        .filter(|(_, pod)| selector.matches(&pod.labels))
        .collect();
    let Some(&(example_name, example)) = pods.iter().max_by_key(|(_, pod)| pod.ready) else {
        return nothing_matches(snapshot, name, &record.selector);
    };
    let selected = Selected {
        service: name,
        pods,
        example_name,
        example,
    };
    via.and_then(|via| selected.named_port_missing(record, via))
        .or_else(|| selected.slice_missing(snapshot))
        .unwrap_or_else(|| selected.none_ready(snapshot))
}

impl Selected<'_> {
    fn names(&self) -> String {
        let shown = self.pods.iter().take(SHOWN_PODS);
        join(shown.map(|(name, _)| name.name()), ", ")
    }

    fn named_port_missing(&self, record: &ServiceRecord, via: Via) -> Option<Finding> {
        let TargetPort::Name(wanted) = record.target_ports.get(via.index)? else {
            return None;
        };
        let has_protocol = |own: &&NamedPort| own.protocol == via.port.protocol;
        let all_ports = self.pods.iter().flat_map(|(_, pod)| &pod.named_ports);
        if all_ports
            .filter(has_protocol)
            .any(|own| *own.name == **wanted)
        {
            return None;
        }
        let ports = &self.example.named_ports;
        let show = |own: &NamedPort| format!("{} ({}/{})", own.name, own.port, own.protocol);
        let has = if ports.is_empty() {
            "no port".to_owned()
        } else {
            join(ports.iter().map(show), ", ")
        };
        let message = format!(
            "Service {} sends to the port named {wanted:?}, which {} lack; pod {} names {has}",
            self.service,
            self.names(),
            self.example_name.name()
        );
        let fix = match ports.iter().find(has_protocol) {
            Some(own) => {
                let path = format!("ports/{}/targetPort", via.index);
                let patch =
                    patch_service(self.service, "replace", &path, format!("{:?}", own.name));
                format!("Use the pod's name for it: {patch}")
            }
            None => "Set targetPort to a number.".to_owned(),
        };
        Some(Finding::error(Code::NamedPortMissing, message, fix))
    }

    fn slice_missing(&self, snapshot: &Snapshot) -> Option<Finding> {
        let is_ready = self.example.ready && !self.example.terminating;
        if !is_ready || snapshot.endpoints_of(self.service).next().is_some() {
            return None;
        }
        let message = format!(
            "pod {} matches Service {} and is ready, but no EndpointSlice lists it",
            self.example_name, self.service
        );
        let fix = "Check the controller manager, and that the pod has an address of the Service's \
                   family.";
        Some(Finding::error(Code::NoEndpoints, message, fix))
    }

    fn none_ready(&self, snapshot: &Snapshot) -> Finding {
        let (name, pod) = (self.example_name, self.example);
        let mut message = format!(
            "Service {} matches {} ({}), but none is ready",
            self.service,
            count(self.pods.len(), "pod"),
            self.names()
        );
        if let Some(address) = pod.addresses.first()
            && let Some(listeners) = snapshot.listeners(&pod.node, *address)
        {
            let sockets: Vec<_> = listeners.iter().map(|(_, socket)| *socket).collect();
            message += &format!("; {} listens on {}", name.name(), list_sockets(&sockets));
        }
        let fix = format!(
            "Make the pod pass its readiness check (under `marline run`: listen on every --port). \
             See `kubectl -n {} describe pod {}`",
            quoted(name.namespace()),
            quoted(name.name())
        );
        Finding::error(Code::PodsNotReady, message, fix)
    }
}
