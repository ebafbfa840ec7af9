//! Follows the API, and records each change in the state.

use std::rc::Rc;

use marline_client::kinds::{
    AddressBlock, AddressPool, EndpointSlice, Namespace, NetworkPolicy, Node, Pod, Service,
    ServiceCidr,
};
use marline_client::{Event, Kind, Object, escape};
use marline_model::finding::{Code, Finding};
use tokio::task::JoinHandle;

use crate::state::State;
use crate::{Agent, events, peers};

type Record<K> = fn(&Agent, &mut State, Object<<K as Kind>::Slim>);

fn watch<K: Kind + 'static>(
    agent: &Rc<Agent>,
    label: &'static str,
    query: String,
    record: Record<K>,
) -> JoinHandle<()> {
    agent.with(|state| state.unsynced.insert(label));
    let agent = agent.clone();
    tokio::task::spawn_local(async move {
        let sink = |event| match event {
            Event::Changed::<K::Slim>(object) => {
                object.faults.iter().for_each(|fault| {
                    events::warn::<K>(&agent, &object.name, &object.uid, "FieldIgnored", fault)
                });
                agent.edit(|state| record(&agent, state, object));
            }
            Event::Synced => _ = agent.edit(|state| state.unsynced.remove(label)),
            Event::Trouble(cause) => {
                let finding = |cause| {
                    Finding::warning(
                        Code::ApiUnreachable,
                        cause,
                        "Traffic goes on by the last rules. Check the API server and this node's \
                         credentials.",
                    )
                };
                agent
                    .status
                    .set_findings(&format!("watch {label}"), cause.map(finding));
            }
        };
        agent.client.watch::<K>(&query, sink).await;
    })
}

pub fn start(agent: &Rc<Agent>) {
    let own = escape(agent.name());
    let nodes = if agent.pods().is_some() {
        String::new()
    } else {
        format!("fieldSelector=metadata.name%3D{own}")
    };
    watch::<Node>(agent, "nodes", nodes, |agent, state, node| {
        peers::set_node(agent, state, node.name.name(), node.slim)
    });
    watch::<ServiceCidr>(agent, "service ranges", String::new(), |_, state, range| {
        state.service_ranges.remove(&range.name);
        state
            .service_ranges
            .extend(range.slim.map(|ranges| (range.name, ranges)));
        state.node_dirty = true;
    });
    let serves_dns = agent.pods().is_some_and(|pods| pods.dns.is_some());
    if agent.config.services.is_some() || serves_dns {
        watch::<Service>(agent, "services", String::new(), |agent, state, service| {
            agent.status.metrics.service_changes.inc();
            state.services.set_service(service.name, service.slim);
        });
        // Headless Services matter to DNS alone.
        let slices = if serves_dns {
            ""
        } else {
            "labelSelector=%21service.kubernetes.io%2Fheadless"
        };
        watch::<EndpointSlice>(agent, "slices", slices.to_owned(), |agent, state, slice| {
            agent.status.metrics.endpoint_changes.inc();
            state
                .triggers
                .extend(slice.triggered.filter(|time| *time > agent.status.started));
            state.services.set_slice(&slice.name, slice.slim);
        });
    }
    let Some(pods) = agent.pods() else { return };
    watch::<Pod>(
        agent,
        "local pods",
        format!("fieldSelector=spec.nodeName%3D{own}"),
        |agent, state, pod| {
            state
                .policy
                .set_local_pod(pod.name.clone(), pod.slim.clone());
            state.local_pods.remove(&pod.name);
            state
                .local_pods
                .extend(pod.slim.map(|slim| (pod.name, slim)));
            agent.chores.notify_one();
        },
    );
    watch::<Namespace>(agent, "namespaces", String::new(), |_, state, namespace| {
        state.policy.set_namespace(
            namespace.name.name(),
            namespace.slim.as_ref().map(|slim| slim.labels.clone()),
        );
        state.namespaces.remove(&namespace.name);
        state
            .namespaces
            .extend(namespace.slim.map(|slim| (namespace.name, slim)));
    });
    if pods.policy {
        watch::<NetworkPolicy>(agent, "policies", String::new(), |_, state, policy| {
            state.policy.set_policy(policy.name, policy.slim)
        });
    }
    if !pods.node_cidr {
        watch::<AddressPool>(agent, "pools", String::new(), |_, state, pool| {
            state.pools.retain(|other| other.name != pool.name.name());
            state.pools.extend(pool.slim);
            state.pools.sort_by(|a, b| a.name.cmp(&b.name));
            state.node_dirty = true;
        });
        watch::<AddressBlock>(agent, "blocks", String::new(), |agent, state, block| {
            if let Some(range) = state.block_ranges.remove(&block.name) {
                peers::set_block(agent, state, range, None);
            }
            if let Some(slim) = block.slim {
                state.block_ranges.insert(block.name, slim.cidr);
                peers::set_block(agent, state, slim.cidr, Some(slim));
            }
        });
    }
}

pub const REMOTE_PODS: &str = "remote pods";

pub fn start_remote_pods(agent: &Rc<Agent>) -> JoinHandle<()> {
    let query = format!("fieldSelector=spec.nodeName%21%3D{}", escape(agent.name()));
    watch::<Pod>(agent, REMOTE_PODS, query, |_, state, pod| {
        state.policy.set_remote_pod(pod.name, pod.slim)
    })
}
