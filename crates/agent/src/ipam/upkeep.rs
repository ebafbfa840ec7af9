//! Work on blocks that no pod waits for: adopting, lending, giving back and collecting.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use marline_client::kinds::{AddressBlock, Node, Pod};
use marline_client::{ApiError, Backoff, Kind};
use marline_model::finding::{Code, Finding};
use marline_model::ipam::pool::{Block, Loan, block_name};
use marline_model::objects::Name;
use serde_json::{Value, json};

use super::{claims, supply};
use crate::{Agent, State};

pub async fn keep_up(agent: Rc<Agent>) {
    let Some(pods) = agent.pods() else { return };
    let (mut backoff, mut empty_since) = (Backoff::default(), HashMap::new());
    loop {
        let round = async {
            // Where there is a kubelet, Pods are its affair.
            if pods.register_node {
                remove_dead_pods(&agent).await?;
            }
            if !pods.node_cidr {
                adopt_and_lend(&agent).await?;
                collect(&agent).await?;
                // Whoever holds the lock may be waiting for a loan, and its lender for one from us.
                if let Ok(_claiming) = agent.claiming.try_lock() {
                    reclaim(&agent).await;
                    give_back(&agent, pods.block_grace, &mut empty_since).await?;
                }
            }
            Ok::<_, ApiError>(())
        };
        if let Err(error) = round.await {
            tracing::debug!("the upkeep of blocks has to wait: {error}");
            backoff.pause(&error).await;
            continue;
        }
        backoff = Backoff::default();
        let waiting = !empty_since.is_empty()
            || agent.claiming.try_lock().is_err()
            || !agent.state().absent.is_empty();
        let _ = tokio::time::timeout(
            Duration::from_secs(if waiting { 1 } else { 60 }),
            agent.chores.notified(),
        )
        .await;
    }
}

/// `marline run` attaches before it writes its Pod, so a Pod with no lease has lost its process.
async fn remove_dead_pods(agent: &Agent) -> Result<(), ApiError> {
    let dead: Vec<_> = agent.with(|state| {
        let is_alive = |sandbox: &String| {
            state
                .leases
                .iter()
                .any(|(_, lease)| lease.attachment.container == *sandbox)
        };
        let pods = state.local_pods.iter().filter(|(_, pod)| {
            pod.sandbox
                .as_ref()
                .is_some_and(|sandbox| !is_alive(sandbox))
        });
        pods.map(|(name, pod)| (name.clone(), pod.uid.clone()))
            .collect()
    });
    for (name, uid) in dead {
        agent.client.delete::<Pod>(&name, &uid, None, 0).await?;
    }
    Ok(())
}

/// The answer to a request for an address in one of this node's blocks. While the request is in
/// the state, this node does not use that address itself.
fn answer(agent: &Agent, state: &State, request: &Block) -> Option<Value> {
    let address = request.cidr.addr();
    if state.leases.holder(address).is_none()
        && !state.releasing.iter().any(|range| range.contains(&address))
    {
        return Some(json!({"loan": Loan::Granted}));
    }
    let pool = state.pools.iter().find(|pool| pool.cidr.contains(&address));
    Some(json!({
        "loan": Loan::Refused,
        "offer": supply(agent, state, |supply| supply.free_within(pool?, pool?.block_of(address)))?,
    }))
}

async fn adopt_and_lend(agent: &Agent) -> Result<(), ApiError> {
    let patches =
        agent.with(|state| {
            let mut patches = Vec::new();
            let Some(node) = state.nodes.get(agent.name()) else {
                return patches;
            };
            for block in state.blocks.of_node(agent.name()) {
                // The Node was deleted and made anew. The new version also stops any collector.
                if block.node_uid != node.uid {
                    patches.push((block.clone(), json!({"nodeUID": node.uid})));
                } else if block.loan.is_none() {
                    let requests = state
                        .blocks
                        .within(block.cidr)
                        .filter(|other| other.loan == Some(Loan::Requested));
                    patches.extend(requests.filter_map(|request| {
                        Some((request.clone(), answer(agent, state, request)?))
                    }));
                }
            }
            patches
        });
    for (block, spec) in patches {
        let path = AddressBlock::path(&Name::global(&block_name(block.cidr)));
        agent
            .client
            .merge(
                &path,
                &json!({"metadata": {"resourceVersion": block.version}, "spec": spec}),
            )
            .await?;
    }
    Ok(())
}

/// Pods may have outlived their block, if the Node was gone for long.
async fn reclaim(agent: &Agent) {
    let strays = || -> Vec<_> {
        let state = agent.state();
        let strays = state.leases.addresses().filter(|address| {
            state
                .blocks
                .routed(*address)
                .is_none_or(|block| block.node != agent.name())
        });
        strays
            .map(|address| {
                (
                    address,
                    state
                        .pools
                        .iter()
                        .find(|pool| pool.cidr.contains(&address))
                        .cloned(),
                )
            })
            .collect()
    };
    for (address, pool) in strays() {
        let unclaimed = agent.with(|state| {
            state.nodes.contains_key(agent.name())
                && state.blocks.around(address.into()).next().is_none()
        });
        if let Some(pool) = pool.filter(|_| unclaimed) {
            let _ = claims::claim(agent, &pool.name, pool.block_of(address)).await;
        }
    }
    let finding = |(address, _)| {
        Finding::error(
            Code::AddressNotOwned,
            format!("a pod here has {address}, which is in none of this node's blocks"),
            "Delete the pod, so that it gets a new address.",
        )
    };
    agent
        .status
        .set_findings("strays", strays().into_iter().map(finding));
}

async fn give_back(
    agent: &Agent,
    grace: Duration,
    empty_since: &mut HashMap<IpNet, Instant>,
) -> Result<(), ApiError> {
    let is_empty = |state: &State, block: &Block| {
        state.blocks.get(block.cidr) == Some(block)
            && state.blocks.within(block.cidr).count() == 1
            && !state
                .leases
                .addresses()
                .any(|address| block.cidr.contains(&address))
    };
    let empty: Vec<_> = agent.with(|state| {
        state
            .blocks
            .of_node(agent.name())
            .filter(|block| is_empty(state, block))
            .cloned()
            .collect()
    });
    empty_since.retain(|range, _| empty.iter().any(|block| block.cidr == *range));
    for block in empty {
        // A loan goes back at once, since its pod may be starting on another node.
        let due = block.loan.is_some()
            || empty_since
                .entry(block.cidr)
                .or_insert_with(Instant::now)
                .elapsed()
                >= grace;
        if due && agent.with(|state| is_empty(state, &block)) {
            claims::give_up(agent, &block).await?;
        }
    }
    Ok(())
}

/// Frees the blocks of deleted nodes. A node that is merely not ready keeps its blocks.
async fn collect(agent: &Agent) -> Result<(), ApiError> {
    let overdue: Vec<_> = agent
        .state()
        .absent
        .iter()
        .filter(|(_, due)| **due <= Instant::now())
        .map(|(name, _)| name.clone())
        .collect();
    for name in overdue {
        let blocks: Vec<_> = agent.state().blocks.of_node(&name).cloned().collect();
        if agent
            .client
            .get::<Node>(&Name::global(&name))
            .await?
            .is_none()
        {
            for block in blocks {
                tracing::info!("freeing {}: node {name} is gone", block.cidr);
                agent
                    .client
                    .delete::<AddressBlock>(
                        &Name::global(&block_name(block.cidr)),
                        &block.uid,
                        Some(&block.version),
                        0,
                    )
                    .await?;
            }
        }
    }
    Ok(())
}
