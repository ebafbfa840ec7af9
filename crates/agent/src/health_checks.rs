//! Each Service's `healthCheckNodePort`, by which a balancer finds the nodes that have endpoints.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::StatusCode;
use marline_model::finding::{Code, Finding};
use marline_model::objects::Name;
use marline_model::services::HealthCheck;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::health::{self, Reply, Status};

pub struct HealthChecks {
    status: Arc<Status>,
    runtime: Handle,
    open: HashMap<Name, (u16, Arc<AtomicUsize>, JoinHandle<()>)>,
}

impl HealthChecks {
    pub fn new(status: Arc<Status>, runtime: Handle) -> Self {
        HealthChecks {
            status,
            runtime,
            open: HashMap::new(),
        }
    }

    /// Closes before it opens, since a port may pass from one Service to another.
    pub fn update(&mut self, changes: &[(Name, Option<HealthCheck>)]) {
        for (service, check) in changes {
            let wanted = check.as_ref().map(|check| check.port);
            if (self.open.get(service)).is_some_and(|(port, ..)| Some(*port) != wanted) {
                self.close(service);
            }
        }
        for (service, check) in changes {
            let Some(check) = check else { continue };
            let (_, count, _) = self.open.entry(service.clone()).or_insert_with(|| {
                let count = Arc::new(AtomicUsize::new(check.local_endpoints));
                let serving = listen(
                    self.status.clone(),
                    service.clone(),
                    check.port,
                    count.clone(),
                );
                (check.port, count, self.runtime.spawn(serving))
            });
            count.store(check.local_endpoints, Ordering::Relaxed);
        }
    }

    fn close(&mut self, service: &Name) {
        if let Some((.., task)) = self.open.remove(service) {
            task.abort();
            self.status
                .set_findings(&format!("health check {service}"), None);
        }
    }
}

async fn listen(status: Arc<Status>, service: Name, port: u16, count: Arc<AtomicUsize>) {
    let listener = loop {
        let bound = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)));
        let finding = |error| {
            Finding::error(
                Code::PortInUse,
                format!("cannot open health check port {port} of Service {service}: {error}"),
                "Stop what listens there.",
            )
        };
        status.set_findings(
            &format!("health check {service}"),
            bound.as_ref().err().map(finding),
        );
        match bound {
            Ok(listener) => break listener,
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    };
    health::serve(listener, move |_| {
        answer(&service, count.load(Ordering::Relaxed), status.is_alive())
    })
    .await;
}

fn answer(service: &Name, endpoints: usize, healthy: bool) -> Reply {
    let code = if endpoints > 0 && healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    let body = json!({
        "service": {"namespace": service.namespace(), "name": service.name()},
        "localEndpoints": endpoints,
        "serviceProxyHealthy": healthy,
    });
    let mut reply = health::reply(code, "application/json", body.to_string());
    reply
        .headers_mut()
        .insert("X-Load-Balancing-Endpoint-Weight", endpoints.into());
    reply
}
