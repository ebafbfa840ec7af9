//! Asks the API for pools, blocks and loans.
//!
//! A write counts only once the watch has brought it back. By then the node has also seen every
//! earlier change to any block, so it knows of all loans out of a block that it has just claimed.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use marline_client::ApiError;
use marline_client::kinds::{AddressBlock, AddressPool};
use marline_model::ipam::pool::{Block, Loan, block_name, default_block_size};
use marline_model::node::ranges::{DEFAULT_POD_RANGE, overlaps};
use marline_model::objects::Name;
use marline_model::objects::well_known::DEFAULT_POOLS;
use serde_json::json;

use crate::{Agent, Error};
use marline_cni::protocol::Failure;
use marline_model::config::PodsConfig;

const ECHO_TIME: Duration = Duration::from_secs(5);
const LENDER_TIME: Duration = Duration::from_secs(3);

pub async fn create_default_pools(agent: &Agent, pods: &PodsConfig) -> Result<(), Error> {
    let missing = agent.with(|state| {
        let wanted = if pods.pod_ranges.is_empty() && state.pools.is_empty() {
            vec![DEFAULT_POD_RANGE]
        } else {
            pods.pod_ranges.clone()
        };
        let has_family = |range: &IpNet| {
            state
                .pools
                .iter()
                .any(|pool| pool.family().holds(range.addr()))
        };
        let (present, missing): (Vec<_>, Vec<_>) = wanted.into_iter().partition(has_family);
        for range in present
            .into_iter()
            .filter(|range| !state.pools.iter().any(|pool| pool.cidr == *range))
        {
            tracing::warn!("--pod-cidr {range} is not used: the cluster has its pools already");
        }
        let services: Vec<_> = state
            .service_ranges
            .values()
            .flatten()
            .chain(&pods.service_ranges)
            .copied()
            .collect();
        overlaps(&missing, &services, &state.host)
            .into_iter()
            .find(|overlap| overlap.role == "pod")
            .map_or(Ok(missing), Err)
    })?;
    for range in missing {
        let name = DEFAULT_POOLS[usize::from(range.addr().is_ipv6())];
        let pool = json!({
            "metadata": {"name": name},
            "spec": {"cidr": range, "blockSize": default_block_size(range), "natOutgoing": true},
        });
        match agent.client.create::<AddressPool>(pool).await {
            Err(error) if error.code() != Some(409) => return Err(error.into()),
            _ => {
                agent
                    .until(ECHO_TIME, |state| {
                        state.pools.iter().find(|pool| pool.name == name).map(drop)
                    })
                    .await
            }
        };
    }
    Ok(())
}

/// Another node may have been first. The caller sees that in the state.
async fn create(
    agent: &Agent,
    pool: &str,
    range: IpNet,
    loan: Option<Loan>,
) -> Result<(), Failure> {
    let uid = agent.with(|state| state.nodes.get(agent.name()).map(|node| node.uid.clone()));
    let block = json!({
        "metadata": {"name": block_name(range)},
        "spec": {"cidr": range, "pool": pool, "node": agent.name(), "nodeUID": uid, "loan": loan},
    });
    if let Some(error) = agent
        .client
        .create::<AddressBlock>(block)
        .await
        .err()
        .filter(|error| error.code() != Some(409))
    {
        return Err(Failure::transient(format!(
            "cannot claim {range} from pool {pool}: {error}"
        )));
    }
    let echo = agent
        .until(ECHO_TIME, |state| state.blocks.get(range).map(drop))
        .await;
    echo.ok_or_else(|| Failure::transient(format!("the API has not confirmed the block {range}")))
}

pub async fn claim(agent: &Agent, pool: &str, range: IpNet) -> Result<(), Failure> {
    create(agent, pool, range, None).await
}

/// Returns whether this node now has the address, or with `takes_any`, another of that block's.
pub async fn borrow(
    agent: &Agent,
    pool: &str,
    mut address: IpAddr,
    takes_any: bool,
) -> Result<bool, Failure> {
    for _ in 0..4 {
        let range = IpNet::from(address);
        create(agent, pool, range, Some(Loan::Requested)).await?;
        let answered =
            |block: &&Block| block.loan != Some(Loan::Requested) || block.node != agent.name();
        agent
            .until(LENDER_TIME, |state| {
                state.blocks.get(range).filter(answered).map(drop)
            })
            .await;
        let Some(block) = agent.with(|state| state.blocks.get(range).cloned()) else {
            break;
        };
        // If another borrower was first, the lender may still have more.
        if block.node != agent.name() || block.is_routed() {
            return Ok(true);
        }
        give_up(agent, &block).await.map_err(Failure::transient)?;
        match block.offer.filter(|_| takes_any) {
            Some(offer) => address = offer,
            None => break,
        }
    }
    Ok(false)
}

/// Deletes that version of a block. Until the watch says how it went, its addresses are not used.
pub async fn give_up(agent: &Agent, block: &Block) -> Result<(), ApiError> {
    agent.with(|state| state.releasing.insert(block.cidr));
    match agent
        .client
        .delete::<AddressBlock>(
            &Name::global(&block_name(block.cidr)),
            &block.uid,
            Some(&block.version),
            0,
        )
        .await
    {
        Err(error) if error.code() != Some(409) => return Err(error),
        _ => {
            agent
                .until(ECHO_TIME, |state| {
                    (state.blocks.get(block.cidr) != Some(block)).then_some(())
                })
                .await
        }
    };
    agent.with(|state| {
        (state.blocks.get(block.cidr) != Some(block)).then(|| state.releasing.remove(&block.cidr))
    });
    Ok(())
}
