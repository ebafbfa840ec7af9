//! Gives addresses to sandboxes, and takes them back.

mod claims;
pub mod file;
mod upkeep;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

pub use claims::create_default_pools;
use ipnet::IpNet;
use marline_client::kinds;
use marline_cni::veth::Veth;
use marline_dataplane::host::pod_links;
use marline_model::finding::{Code, Finding};
use marline_model::ipam::{Allocator, NoAddress, Step};
use marline_model::node::host::is_cluster_link;
use marline_model::objects::{IpamRequest, Name};
use marline_model::pods::leases::Lease;
use marline_model::text::join;
pub use upkeep::keep_up;

use crate::{Agent, State, node};
use marline_cni::protocol::{Attached, Failure};

/// Each step is a claim that another node won, or a lender with nothing to lend. Lenders are drawn
/// by lot, so the runtime's next try asks others.
const MAX_STEPS: usize = 32;
const LOOKUP_TIME: Duration = Duration::from_secs(5);

/// A pod's wishes, then its namespace's.
type AllWishes = [Option<Box<IpamRequest>>; 2];

/// While the bridge of the CNI that marline replaces is in one of this node's blocks, its addresses
/// and those of the node's pods are taken. The reboot that ends those pods ends the bridge too.
fn held_by_old_network(agent: &Agent, state: &State) -> Vec<IpNet> {
    let in_own_block = |address| {
        state
            .blocks
            .routed(address)
            .is_some_and(|block| block.node == agent.name())
    };
    let bridges = state
        .host
        .addresses
        .iter()
        .filter(|own| is_cluster_link(&own.link) && in_own_block(own.address()));
    let mut held: Vec<_> = bridges
        .flat_map(|own| [own.address(), own.net.network(), own.net.broadcast()])
        .map(IpNet::from)
        .collect();
    if !held.is_empty() {
        let pods = state.local_pods.values().filter(|pod| !pod.host_network);
        held.extend(
            pods.flat_map(|pod| &pod.addresses)
                .map(|address| IpNet::from(*address)),
        );
    }
    held
}

fn supply<T>(agent: &Agent, state: &State, work: impl FnOnce(&Allocator) -> T) -> Option<T> {
    let node = state.nodes.get(agent.name())?;
    let avoid: Vec<_> = state
        .own
        .avoid
        .iter()
        .chain(&state.releasing)
        .copied()
        .chain(held_by_old_network(agent, state))
        .collect();
    Some(work(&Allocator {
        node: agent.name(),
        node_uid: &node.uid,
        node_labels: &node.labels,
        pools: &state.pools,
        blocks: &state.blocks,
        leases: &state.leases,
        avoid: &avoid,
    }))
}

/// Asks the API only if the watches have not brought the objects yet.
async fn look_up(agent: &Agent, lease: &mut Lease) -> Result<AllWishes, Failure> {
    let Some(name) = lease.pod.clone() else {
        return Ok([None, None]);
    };
    let namespace = Name::global(name.namespace());
    let (mut pod, mut home) = agent.with(|state| {
        (
            state
                .local_pods
                .get(&name)
                .filter(|pod| lease.is_of(pod))
                .cloned(),
            state.namespaces.get(&namespace).cloned(),
        )
    });
    let ask = async {
        if pod.is_none() && !lease.standalone {
            pod = agent
                .client
                .get::<kinds::Pod>(&name)
                .await?
                .and_then(|object| object.slim)
                .filter(|pod| lease.is_of(pod));
        }
        if home.is_none() {
            home = agent
                .client
                .get::<kinds::Namespace>(&namespace)
                .await?
                .and_then(|object| object.slim);
        }
        Ok::<_, marline_client::ApiError>(())
    };
    let answer = tokio::time::timeout(LOOKUP_TIME, ask).await.map_err(|_| {
        Failure::transient(format!("the API did not say in time what pod {name} is"))
    })?;
    answer.map_err(Failure::transient)?;
    if let Some(pod) = &pod {
        lease.labels = pod.labels.clone();
    } else if !lease.standalone && agent.state().policy.has_policies_in(name.namespace()) {
        return Err(Failure::transient(format!(
            "the API has no Pod {name} of this UID, and without its labels NetworkPolicy cannot \
             be applied"
        )));
    }
    Ok([
        pod.and_then(|pod| pod.ipam_request),
        home.and_then(|home| home.ipam_request),
    ])
}

/// Records the lease if every family has an address at hand; otherwise says what to do first.
fn try_lease(
    agent: &Agent,
    state: &mut State,
    lease: &mut Lease,
    wishes: &AllWishes,
    passed: &[IpNet],
) -> Result<Option<Step>, Failure> {
    let steps = supply(agent, state, |supply| {
        let needs = supply.needs([wishes[0].as_deref(), wishes[1].as_deref()])?;
        needs
            .iter()
            .map(|need| supply.next_step_from(need, passed, fastrand::usize(..)))
            .collect::<Result<Vec<_>, _>>()
    });
    let steps = steps
        .ok_or_else(|| Failure::transient(format!("Node {} does not exist", agent.name())))?
        .map_err(|error| match error {
            NoAddress::InUse { .. } => Failure::transient(error),
            NoAddress::Exhausted(_) => exhausted(agent, error.to_string()),
            _ => Failure::lasting(error),
        })?;
    let taken = |step: &Step| {
        if let Step::Take(address) = step {
            Some(*address)
        } else {
            None
        }
    };
    if let Some(step) = steps.iter().find(|step| taken(step).is_none()) {
        return Ok(Some(step.clone()));
    }
    lease.addresses = steps.iter().filter_map(taken).collect::<Vec<IpAddr>>();
    lease.addresses.sort_by_key(|address| {
        state
            .own
            .service_ranges
            .first()
            .is_some_and(|primary| primary.addr().is_ipv4() != address.is_ipv4())
    });
    set_lease(state, &lease.attachment.link(), Some(lease.clone()));
    agent.status.set_findings("pool", None);
    Ok(None)
}

fn exhausted(agent: &Agent, message: String) -> Failure {
    agent.status.set_findings(
        "pool",
        [Finding::error(
            Code::PoolExhausted,
            &message,
            "Add an AddressPool, or remove pods.",
        )],
    );
    Failure::lasting(message)
}

fn set_lease(state: &mut State, link: &str, lease: Option<Lease>) {
    state.leases.release(link);
    lease
        .clone()
        .into_iter()
        .for_each(|lease| state.leases.insert(lease));
    state.leases_unsaved = true;
    state.policy.set_lease(link, lease.clone());
    state.dataplane.set_pod(link, lease);
}

async fn find_addresses(
    agent: &Agent,
    lease: &mut Lease,
    wishes: &AllWishes,
) -> Result<(), Failure> {
    if let Ok(None) = agent.edit(|state| try_lease(agent, state, lease, wishes, &[])) {
        return Ok(());
    }
    let _claiming = agent.claiming.lock().await;
    let (mut passed, mut drained) = (Vec::new(), BTreeSet::new());
    for steps in 0..=MAX_STEPS {
        match agent.edit(|state| try_lease(agent, state, lease, wishes, &passed))? {
            None => return Ok(()),
            Some(_) if steps == MAX_STEPS => break,
            Some(_) if agent.pods().is_some_and(|pods| pods.node_cidr) => {
                return Err(exhausted(
                    agent,
                    format!(
                        "no address is free in the podCIDRs of Node {}, or it has none",
                        agent.name()
                    ),
                ));
            }
            Some(Step::Claim { pool, range }) => claims::claim(agent, &pool, range).await?,
            Some(Step::Borrow {
                pool,
                address,
                lender,
            }) => {
                let takes_any = wishes[0]
                    .as_ref()
                    .is_none_or(|wishes| !wishes.addresses.contains(&address));
                if !claims::borrow(agent, &pool, address, takes_any).await? {
                    passed.push(lender);
                    drained.insert(pool);
                }
            }
            Some(Step::Take(_)) => {}
        }
    }
    if drained.is_empty() {
        return Err(Failure::transient(
            "other nodes took every block that this one asked for",
        ));
    }
    Err(exhausted(
        agent,
        format!(
            "no address is free in pool {}, as far as {} of its blocks on other nodes show; add \
             an AddressPool",
            join(&drained, " or "),
            passed.len()
        ),
    ))
}

pub async fn add(agent: &Agent, mut lease: Lease) -> Result<Attached, Failure> {
    let link = lease.attachment.link();
    let wishes = look_up(agent, &mut lease).await?;
    // The caller has just made the link, so a lease under its name is an earlier one's.
    agent.edit(|state| {
        state
            .leases
            .get(&link)
            .is_some()
            .then(|| set_lease(state, &link, None))
    });
    find_addresses(agent, &mut lease, &wishes).await?;
    let settled = agent.settle().await.and_then(|()| {
        agent
            .with(|state| save(agent, state))
            .map_err(Failure::transient)
    });
    agent.edit(|state| {
        release_if_gone(agent, state, &link);
        settled?;
        if !state.dataplane.routes_to(&link) && state.leases.get(&link).is_some() {
            return Err(Failure::transient(
                "the node cannot route to the pod; see `marline status`",
            ));
        }
        state
            .leases
            .get(&link)
            .ok_or_else(|| Failure::lasting("the sandbox went away while it was being attached"))?;
        tracing::debug!(
            "{} has {}",
            lease.pod.as_ref().map_or(link.clone(), Name::to_string),
            join(&lease.addresses, " and ")
        );
        let host_address = state
            .own
            .cluster
            .as_ref()
            .map(|choice| choice.primary.address());
        Ok(Attached {
            addresses: lease.addresses,
            mtu: state.own.mtu,
            node: agent.name().to_owned(),
            host_address,
            dns: node::dns_of(agent, state),
        })
    })
}

/// One write serves every lease that was made since the last.
pub fn save(agent: &Agent, state: &mut State) -> Result<(), file::LeaseFileError> {
    if let Some(pods) = agent.pods().filter(|_| state.leases_unsaved) {
        let saved = file::save(&pods.state_dir, &state.leases);
        agent.status.set_findings(
            "leases",
            saved.as_ref().err().map(|error| {
                Finding::error(
                    Code::LeasesNotSaved,
                    error,
                    "No pod can start until the disk takes writes again.",
                )
            }),
        );
        saved?;
        state.leases_unsaved = false;
    }
    Ok(())
}

/// A lease lives exactly as long as its link. Nothing else, a Pod's status least of all, ends it.
pub fn release_if_gone(agent: &Agent, state: &mut State, link: &str) {
    if state.leases.get(link).is_some() && Veth::exists(link).is_ok_and(|exists| !exists) {
        set_lease(state, link, None);
        agent.status.set_findings("pool", None);
        agent.chores.notify_one();
    }
}

pub fn release_all_gone(agent: &Agent, state: &mut State) {
    let present = pod_links().unwrap_or_default();
    let suspects: Vec<_> = state
        .leases
        .iter()
        .map(|(link, _)| link.clone())
        .filter(|link| !present.contains(link))
        .collect();
    suspects
        .iter()
        .for_each(|link| release_if_gone(agent, state, link));
}

/// Pods may have gone while the agent was away. An address that another node has now is in use.
pub fn forget_released(agent: &Agent, state: &mut State) {
    let is_here = |address: &IpAddr| {
        state
            .blocks
            .routed(*address)
            .is_some_and(|block| block.node == agent.name())
    };
    let addresses = state
        .leases
        .released()
        .iter()
        .copied()
        .filter(is_here)
        .collect();
    state.dataplane.forget(addresses);
}

pub fn restore(agent: &Agent, state: &mut State, leases: marline_model::pods::leases::Leases) {
    for (link, lease) in leases.iter() {
        state.policy.set_lease(link, Some(lease.clone()));
        state.dataplane.set_pod(link, Some(lease.clone()));
    }

    state.leases = leases;
    release_all_gone(agent, state);
}
