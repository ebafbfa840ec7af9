//! What the API says.

use marline_client::kinds::{
    AddressBlock, AddressPool, EndpointSlice, Namespace, NetworkPolicy, Node, Pod, Service,
    ServiceCidr, Whole,
};
use marline_client::{ApiError, Client, Kind};
use marline_explain::diagnosis::{ServiceRecord, Snapshot};
use marline_model::ipam::pool::{Block, Pool};
use marline_model::objects::Name;
use marline_model::objects::well_known::{
    SUPER_SERVICE_ANNOTATION, TENANT_LABEL, TENANT_SERVICE_ANNOTATION,
};
use serde::Deserialize;
use serde_json::Value;

use super::progress;

/// A kind that the cluster lacks is empty. One that the caller may not read is a gap.
async fn optional<K: Kind>(
    client: &Client,
    snapshot: &mut Snapshot,
) -> Result<Vec<(Name, K::Slim)>, ApiError> {
    progress(format_args!("reading {}", K::PLURAL));
    client
        .list::<K>("")
        .await
        .or_else(|error| match error.code() {
            Some(404) => Ok(Vec::new()),
            Some(403) => {
                snapshot
                    .gaps
                    .push(format!("{}, which you may not list", K::PLURAL));
                Ok(Vec::new())
            }
            _ => Err(error),
        })
}

fn record(service: &Value) -> ServiceRecord {
    let annotation = |key: &str| {
        service["metadata"]["annotations"][key]
            .as_str()
            .map(str::to_owned)
    };
    let target = |port: &Value| {
        port["targetPort"]
            .as_str()
            .map_or_else(|| port["targetPort"].to_string(), str::to_owned)
    };
    ServiceRecord {
        selector: Deserialize::deserialize(&service["spec"]["selector"]).unwrap_or_default(),
        target_ports: service["spec"]["ports"]
            .as_array()
            .into_iter()
            .flatten()
            .map(target)
            .collect(),
        tenant: annotation(TENANT_LABEL),
        super_service: annotation(SUPER_SERVICE_ANNOTATION),
        tenant_service: annotation(TENANT_SERVICE_ANNOTATION),
    }
}

async fn read_calico(client: &Client, snapshot: &mut Snapshot) {
    let mut forbidden = false;
    let mut items = async |plural: &str| {
        let body = client
            .fetch(&format!("/apis/crd.projectcalico.org/v1/{plural}"))
            .await
            .inspect_err(|error| forbidden |= error.code() == Some(403))
            .unwrap_or_default();
        let list = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let with_range = |item: &Value| {
            Some((
                item["spec"]["cidr"]
                    .as_str()?
                    .parse::<ipnet::IpNet>()
                    .ok()?
                    .trunc(),
                item.clone(),
            ))
        };
        list["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(with_range)
            .collect::<Vec<_>>()
    };
    for (range, item) in items("ippools").await {
        let plain = Pool::new(item["metadata"]["name"].as_str().unwrap_or_default(), range);
        let size = item["spec"]["blockSize"]
            .as_i64()
            .and_then(|size| marline_model::ipam::pool::check_block_size(range, size).ok());
        snapshot.pools.push(Pool {
            block_size: size.unwrap_or(plain.block_size),
            ..plain
        });
        snapshot.pool_keeper = "Calico";
    }
    for (cidr, item) in items("blockaffinities").await {
        let node = item["spec"]["node"].as_str().unwrap_or_default().to_owned();
        snapshot.blocks.set(
            cidr,
            Some(Block {
                cidr,
                node,
                ..Block::default()
            }),
        );
    }
    if forbidden {
        snapshot
            .gaps
            .push("Calico's pools and blocks, if there are any, which you may not list".to_owned());
    }
}

pub async fn read(client: &Client) -> Result<Snapshot, ApiError> {
    let mut snapshot = Snapshot::default();
    // Without these three there is nothing true to say about a Service.
    let mut count = 0;
    let services = client.list_each::<Whole<Service>>("", |object| {
        count += 1;
        if count % 500 == 0 {
            progress(format_args!("reading services: {count}"));
        }
        let value = object.slim.unwrap_or_default();
        if let Some(service) = Service::deserialize(&value)
            .ok()
            .and_then(|wire| wire.slim(&mut Vec::new()))
        {
            snapshot.add_service(object.name, service, record(&value));
        }
    });
    services.await?;
    progress("reading endpoints and pods");
    client
        .list_each::<EndpointSlice>("", |slice| {
            snapshot
                .catalog
                .set_slice(&slice.name, slice.slim)
                .for_each(drop)
        })
        .await?;
    client
        .list::<Pod>("")
        .await?
        .into_iter()
        .for_each(|(name, pod)| snapshot.add_pod(name, pod));

    optional::<Node>(client, &mut snapshot)
        .await?
        .into_iter()
        .for_each(|(name, node)| snapshot.add_node(name.name(), node));
    snapshot.namespaces = optional::<Namespace>(client, &mut snapshot)
        .await?
        .into_iter()
        .map(|(name, namespace)| (name.to_string(), namespace))
        .collect();
    snapshot.policies = optional::<NetworkPolicy>(client, &mut snapshot)
        .await?
        .into_iter()
        .collect();
    let mut ranges = optional::<ServiceCidr>(client, &mut snapshot).await?;
    ranges.sort_by_key(|(name, _)| name.name() != "kubernetes");
    snapshot.service_ranges = ranges.into_iter().flat_map(|(_, ranges)| ranges).collect();
    if snapshot.service_ranges.is_empty() {
        snapshot.gaps.push(
            "the Service range, which takes Kubernetes 1.33 and the right to list ServiceCIDRs"
                .to_owned(),
        );
    }
    snapshot.pools = optional::<AddressPool>(client, &mut snapshot)
        .await?
        .into_iter()
        .map(|(_, pool)| pool)
        .collect();
    snapshot.pool_keeper = "marline";
    if snapshot.pools.is_empty() {
        read_calico(client, &mut snapshot).await;
    } else {
        optional::<AddressBlock>(client, &mut snapshot)
            .await?
            .into_iter()
            .for_each(|(_, block)| drop(snapshot.blocks.set(block.cidr, Some(block))));
    }
    progress("");
    Ok(snapshot)
}
