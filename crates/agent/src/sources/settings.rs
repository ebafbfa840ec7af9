//! Reads the settings that are in force, once, before the agent changes anything.

use std::net::IpAddr;

use marline_client::kinds::{AddressPool, ControllerRevision, Node, Service};
use marline_client::{ApiError, Backoff, Client};
use marline_dataplane::host::{dns_address, pod_links};
use marline_model::config::{IN_DAEMON_SET_VARIABLE, PodsConfig};
use marline_model::finding::Topic;
use marline_model::objects::Name;
use marline_model::settings::{Evidence, OwnHost, Settings, settle};

use super::api::unreachable;
use crate::error::Error;
use crate::ipam::lease_file;
use crate::status::Status;

const TOPIC: Topic = Topic::Watch("settings");
const OWN_REVISIONS: &str = "labelSelector=app.kubernetes.io%2Fname%3Dmarline&\
                             fieldSelector=metadata.namespace%3Dkube-system";

/// Completes the flags from the cluster's record, or refuses them. It waits for the API.
pub async fn settle_flags(
    client: &Client,
    node: &str,
    flags: &PodsConfig,
    status: &Status,
) -> Result<PodsConfig, Error> {
    let mut evidence = Evidence {
        host: read_own_host(flags)?,
        ..Evidence::default()
    };
    let mut backoff = Backoff::default();
    while let Err(error) = read_cluster(client, node, flags, &mut evidence).await {
        status.set_finding(TOPIC, Some(unreachable(error.to_string())));
        backoff.pause(&error).await;
    }
    status.set_finding(TOPIC, None);
    let settled = settle(flags, &evidence)?;
    if settled.taken != Settings::default() {
        tracing::info!(
            "going on with the cluster's {}; --change NAME drops one",
            settled.taken
        );
    }
    Ok(settled.config)
}

fn read_own_host(flags: &PodsConfig) -> Result<OwnHost, Error> {
    let links = pod_links()?;
    // A lease file that cannot be read is dealt with when the leases are restored.
    let leases = lease_file::load(&flags.state_dir).unwrap_or_default();
    let running = leases.iter().filter(|(link, _)| links.contains(link));
    Ok(OwnHost {
        pod_addresses: running.flat_map(|(_, it)| it.addresses.clone()).collect(),
        dns_address: dns_address()?,
    })
}

async fn read_cluster(
    client: &Client,
    node: &str,
    flags: &PodsConfig,
    evidence: &mut Evidence,
) -> Result<(), ApiError> {
    let (name, request) = (Name::global(node), &flags.request);
    evidence.own = client.get::<Node>(&name).await?.and_then(|it| it.slim);
    evidence.pools = match client.list::<AddressPool>("").await {
        // With `--ipam node-cidr` an agent can do without its CRDs.
        Err(error) if error.code() == Some(404) => Vec::new(),
        pools => pools?.into_iter().map(|(_, pool)| pool.cidr).collect(),
    };
    if (evidence.own.as_ref()).is_some_and(|own| request.is_settled_by(own)) {
        return Ok(());
    }
    let nodes = client.list::<Node>("").await?.into_iter();
    let peers = nodes.filter(|(other, peer)| *other != name && !peer.published.is_empty());
    evidence.peers = peers.map(|(_, peer)| peer).collect();
    if let Some(address) = evidence.host.dns_address {
        evidence.has_dns_fallback = has_service_at(client, address).await?;
    }
    if request.is_in_daemon_set {
        evidence.earlier_flags = earlier_flags(client).await?;
    }
    Ok(())
}

async fn has_service_at(client: &Client, address: IpAddr) -> Result<bool, ApiError> {
    let services = client.list::<Service>("").await?;
    Ok(services
        .iter()
        .any(|(_, it)| it.cluster_ips.contains(&address)))
}

/// The manifests of the first release are those that lack the variable.
async fn earlier_flags(client: &Client) -> Result<Option<Settings>, ApiError> {
    let revisions = client.list::<ControllerRevision>(OWN_REVISIONS).await?;
    let newest = revisions
        .into_iter()
        .map(|(_, revision)| revision)
        .filter(|it| {
            !it.container
                .env
                .iter()
                .any(|it| it.name == IN_DAEMON_SET_VARIABLE)
        })
        .max_by_key(|it| it.number);
    Ok(newest.map(|it| Settings::from_arguments(&it.container.args)))
}
