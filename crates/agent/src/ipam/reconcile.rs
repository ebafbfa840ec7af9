//! Work on blocks that no pod waits for: adopting, lending, reclaiming, releasing and freeing.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use marline_client::kinds::{AddressBlock, Node, Pod};
use marline_client::{ApiError, Backoff, Kind};
use marline_model::finding::{Reporter, Topic};
use marline_model::ipam::pool::{Block, Loan, block_name};
use marline_model::ipam::{
    BlockEdit, Departure, GraceTimers, Refusal, RefusedBlock, UnownedAddress,
};
use marline_model::objects::Name;
use serde_json::json;

use super::claims;
use super::leases::Ipam;
use crate::agent::Agent;
use crate::api_writes::events::{self, Subject};

/// Between two rounds while a grace time runs, or work had to be put off.
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const IDLE_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Timers {
    empty_blocks: GraceTimers<IpNet>,
    departed_nodes: GraceTimers<Departure>,
}

pub async fn keep_reconciled(ipam: Rc<Ipam>) {
    let (mut backoff, mut timers) = (Backoff::default(), Timers::default());
    loop {
        if let Err(error) = reconcile(&ipam, &mut timers).await {
            tracing::debug!("the reconciliation of blocks has to wait: {error}");
            backoff.pause(&error).await;
            continue;
        }
        backoff = Backoff::default();
        let is_idle = timers.empty_blocks.is_empty()
            && timers.departed_nodes.is_empty()
            && ipam.claiming.try_lock().is_ok();
        let pause = if is_idle { IDLE_PAUSE } else { BUSY_PAUSE };
        let _ = tokio::time::timeout(pause, ipam.reconcile.notified()).await;
    }
}

async fn reconcile(ipam: &Ipam, timers: &mut Timers) -> Result<(), ApiError> {
    let (agent, grace) = (&ipam.agent, ipam.config.block_grace);
    // Each agent waits a different time, so that as a rule only one of them acts.
    let deadline = || Instant::now() + grace.mul_f64(1.0 + fastrand::f64());
    let departed: Vec<_> = agent.planner().ipam().departed_nodes().collect();
    timers.departed_nodes.track(departed, deadline);
    // Where there is a kubelet, it deletes Pods.
    if ipam.config.register_node {
        delete_dead_pods(agent).await?;
    }
    if ipam.config.node_cidr {
        return Ok(());
    }
    edit_blocks(agent).await?;
    for departure in timers.departed_nodes.expired(Instant::now()) {
        free_blocks_of(agent, &departure.node).await?;
    }
    // The holder of the lock may be waiting for a loan from a node that waits for one from here.
    // Waiting for the lock would keep both from an answer.
    if let Ok(_claiming) = ipam.claiming.try_lock() {
        reclaim_blocks(agent).await;
        release_empty_blocks(agent, grace, &mut timers.empty_blocks).await?;
    }
    Ok(())
}

async fn delete_dead_pods(agent: &Agent) -> Result<(), ApiError> {
    let dead: Vec<_> = {
        let planner = agent.planner();
        let pods = planner.pods().dead_standalone_pods();
        pods.map(|(name, pod)| (name.clone(), pod.uid.clone()))
            .collect()
    };
    for (name, uid) in dead {
        agent.client.delete::<Pod>(&name, &uid, None, 0).await?;
    }
    Ok(())
}

pub fn report_refusal(agent: &Agent, RefusedBlock { cidr, uid, why }: &RefusedBlock) {
    let name = Name::global(&block_name(*cidr));
    let message = format!("{cidr} gets no route: {why}; delete this AddressBlock");
    let subject = Subject::of::<AddressBlock>(&name, uid);
    events::warn(agent, subject, "BlockRefused", &message);
}

async fn edit_blocks(agent: &Agent) -> Result<(), ApiError> {
    let edits = agent.planner().allocator().map(|it| it.block_edits());
    for (block, edit) in edits.unwrap_or_default() {
        let spec = match edit {
            BlockEdit::Adopt { node_uid } => json!({"nodeUID": node_uid}),
            BlockEdit::Grant => json!({"loan": Loan::Granted}),
            BlockEdit::Refuse { offer } => json!({"loan": Loan::Refused, "offer": offer}),
            BlockEdit::Revoke => {
                report_refusal(agent, &RefusedBlock::new(&block, Refusal::InUse));
                json!({"loan": Loan::Refused})
            }
        };
        let path = AddressBlock::path(&Name::global(&block_name(block.cidr)));
        let patch = json!({"metadata": {"resourceVersion": block.version}, "spec": spec});
        agent.client.merge(&path, &patch).await?;
    }
    Ok(())
}

async fn free_blocks_of(agent: &Agent, node: &str) -> Result<(), ApiError> {
    let blocks: Vec<_> = agent
        .planner()
        .ipam()
        .blocks()
        .of_node(node)
        .cloned()
        .collect();
    // The watch may be behind, so the API has the last word.
    if agent
        .client
        .get::<Node>(&Name::global(node))
        .await?
        .is_none()
    {
        for block in blocks {
            tracing::info!("freeing {}: node {node} is gone", block.cidr);
            claims::delete(agent, &block).await?;
        }
    }
    Ok(())
}

async fn reclaim_blocks(agent: &Agent) {
    let unowned = agent.planner().unowned_addresses();
    for UnownedAddress(address) in unowned {
        let wanted = agent
            .planner()
            .allocator()
            .map(|it| it.block_to_reclaim(address));
        if let Ok(Some((pool, range))) = wanted {
            // A failure leaves the address unowned, which is reported below.
            let _ = claims::claim(agent, &pool, range).await;
        }
    }
    let unowned = agent.planner().unowned_addresses();
    let findings = unowned.iter().map(UnownedAddress::finding).collect();
    agent.status.report(Topic::UnownedAddresses, findings);
}

async fn release_empty_blocks(
    agent: &Agent,
    grace: Duration,
    timers: &mut GraceTimers<IpNet>,
) -> Result<(), ApiError> {
    let empty: Vec<Block> = agent.planner().empty_blocks().cloned().collect();
    // A loan has no grace time, since its pod may be starting on another node.
    let own = empty.iter().filter(|block| block.loan.is_none());
    timers.track(own.map(|block| block.cidr), || Instant::now() + grace);
    let expired = timers.expired(Instant::now());
    for block in empty {
        let is_due = block.loan.is_some() || expired.contains(&block.cidr);
        // A pod may have moved in while the last block was being released.
        if is_due && agent.planner().empty_blocks().any(|it| *it == block) {
            claims::release(agent, &block).await?;
        }
    }
    Ok(())
}
