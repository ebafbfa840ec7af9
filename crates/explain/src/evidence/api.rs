//! Reads the cluster's objects from the API.

use marline_client::kinds::{
    AddressBlock, AddressPool, EndpointSlice, Namespace, NetworkPolicy, Node, Pod, Service,
    ServiceCidr, Whole,
};
use marline_client::{ApiError, Client, Kind};
use marline_model::objects::Name;
use marline_model::objects::well_known::{
    SUPER_SERVICE_ANNOTATION, TENANT_LABEL, TENANT_SERVICE_ANNOTATION,
};
use serde::Deserialize;
use serde_json::Value;

use super::calico;
use super::snapshot::{ServiceRecord, Snapshot, TargetPort};

pub async fn read(client: &Client, progress: fn(&str)) -> Result<Snapshot, ApiError> {
    let mut reader = Reader {
        client,
        progress,
        snapshot: Snapshot::default(),
    };
    reader.read_services().await?;
    reader.read_endpoints_and_pods().await?;
    reader.read_nodes_and_policies().await?;
    reader.read_service_ranges().await?;
    reader.read_pools().await?;
    progress("");
    Ok(reader.snapshot)
}

struct Reader<'a> {
    client: &'a Client,
    progress: fn(&str),
    snapshot: Snapshot,
}

impl Reader<'_> {
    async fn read_services(&mut self) -> Result<(), ApiError> {
        let mut count = 0;
        let listing = self.client.list_each::<Whole<Service>>("", |object| {
            count += 1;
            if count % 500 == 0 {
                (self.progress)(&format!("reading services: {count}"));
            }
            let value = object.slim.unwrap_or_default();
            let wire = Service::deserialize(&value).ok();
            if let Some(service) = wire.and_then(|wire| wire.slim(&mut Vec::new())) {
                let record = service_record(&value);
                self.snapshot.add_service(object.name, service, record);
            }
        });
        listing.await?;
        Ok(())
    }

    /// Like Services, these are not optional: without them nothing true can be said of a Service.
    async fn read_endpoints_and_pods(&mut self) -> Result<(), ApiError> {
        (self.progress)("reading endpoints and pods");
        let listing = self.client.list_each::<EndpointSlice>("", |object| {
            if let Some(slice) = object.slim {
                self.snapshot.add_slice(&object.name, slice);
            }
        });
        listing.await?;
        for (name, pod) in self.client.list::<Pod>("").await? {
            self.snapshot.add_pod(name, pod);
        }
        Ok(())
    }

    async fn read_nodes_and_policies(&mut self) -> Result<(), ApiError> {
        for (name, node) in self.list_optional::<Node>().await? {
            self.snapshot.add_node(name.name(), node);
        }
        for (name, namespace) in self.list_optional::<Namespace>().await? {
            self.snapshot.namespaces.insert(name.to_string(), namespace);
        }
        let policies = self.list_optional::<NetworkPolicy>().await?;
        self.snapshot.policies = policies.into_iter().collect();
        Ok(())
    }

    async fn read_service_ranges(&mut self) -> Result<(), ApiError> {
        let mut ranges = self.list_optional::<ServiceCidr>().await?;
        // The default ServiceCIDR comes first, since the DNS address is taken from the first range.
        ranges.sort_by_key(|(name, _)| name.name() != "kubernetes");
        self.snapshot.service_ranges = ranges.into_iter().flat_map(|(_, cidrs)| cidrs).collect();
        if self.snapshot.service_ranges.is_empty() {
            let gap = "the Service range, which takes Kubernetes 1.33 and the right to list \
                       ServiceCIDRs";
            self.snapshot.gaps.push(gap.to_owned());
        }
        Ok(())
    }

    async fn read_pools(&mut self) -> Result<(), ApiError> {
        let pools = self.list_optional::<AddressPool>().await?;
        if pools.is_empty() {
            calico::read(self.client, &mut self.snapshot).await;
            return Ok(());
        }
        self.snapshot.pools = pools.into_iter().map(|(_, pool)| pool).collect();
        for (_, block) in self.list_optional::<AddressBlock>().await? {
            let (range, snapshot) = (block.cidr, &mut self.snapshot);
            snapshot.blocks.set(range, Some(block));
            snapshot.blocks.judge_within(range, &snapshot.pools);
        }
        Ok(())
    }

    /// A kind that the cluster lacks is empty. One that the caller may not list is a gap.
    async fn list_optional<K: Kind>(&mut self) -> Result<Vec<(Name, K::Slim)>, ApiError> {
        (self.progress)(&format!("reading {}", K::PLURAL));
        match self.client.list::<K>("").await {
            Err(error) if error.code() == Some(404) => Ok(Vec::new()),
            Err(error) if error.code() == Some(403) => {
                let gap = format!("{}, which you may not list", K::PLURAL);
                self.snapshot.gaps.push(gap);
                Ok(Vec::new())
            }
            listed => listed,
        }
    }
}

fn service_record(service: &Value) -> ServiceRecord {
    let annotations = &service["metadata"]["annotations"];
    let annotation = |key: &str| annotations[key].as_str().map(str::to_owned);
    let ports = service["spec"]["ports"].as_array().into_iter().flatten();
    ServiceRecord {
        selector: Deserialize::deserialize(&service["spec"]["selector"]).unwrap_or_default(),
        target_ports: ports.map(target_port).collect(),
        tenant: annotation(TENANT_LABEL),
        super_service: annotation(SUPER_SERVICE_ANNOTATION),
        tenant_service: annotation(TENANT_SERVICE_ANNOTATION),
    }
}

/// The API server fills in a `targetPort` that the author left out.
fn target_port(port: &Value) -> TargetPort {
    match &port["targetPort"] {
        Value::String(name) => TargetPort::Name(name.clone()),
        number => TargetPort::Number(u16::deserialize(number).unwrap_or_default()),
    }
}
