//! Each Service's `healthCheckNodePort`, by which a balancer finds the nodes that have endpoints.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use marline_model::finding::{Code, Finding, Topic};
use marline_model::objects::Name;
use marline_model::services::HealthCheck;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::http::{Reply, bind, health_code, reply, serve};
use super::state::Status;

pub struct HealthChecks {
    status: Arc<Status>,
    runtime: Handle,
    listeners: HashMap<Name, Listener>,
}

struct Listener {
    port: u16,
    local_endpoints: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl HealthChecks {
    pub fn new(status: Arc<Status>, runtime: Handle) -> Self {
        HealthChecks {
            status,
            runtime,
            listeners: HashMap::new(),
        }
    }

    /// Closes before it opens, since a port may pass from one Service to another.
    pub fn update(&mut self, changes: &[(Name, Option<HealthCheck>)]) {
        for (service, check) in changes {
            let wanted = check.as_ref().map(|check| check.port);
            if self
                .listeners
                .get(service)
                .is_some_and(|it| Some(it.port) != wanted)
            {
                self.close(service);
            }
        }
        for (service, check) in changes {
            let Some(check) = check else { continue };
            match self.listeners.get(service) {
                Some(open) => open
                    .local_endpoints
                    .store(check.local_endpoints, Ordering::Relaxed),
                None => self.open(service, check),
            }
        }
    }

    fn open(&mut self, service: &Name, check: &HealthCheck) {
        let count = Arc::new(AtomicUsize::new(check.local_endpoints));
        let serving = listen(
            self.status.clone(),
            service.clone(),
            check.port,
            count.clone(),
        );
        let listener = Listener {
            port: check.port,
            local_endpoints: count,
            task: self.runtime.spawn(serving),
        };
        self.listeners.insert(service.clone(), listener);
    }

    fn close(&mut self, service: &Name) {
        if let Some(listener) = self.listeners.remove(service) {
            listener.task.abort();
            self.status
                .set_finding(Topic::HealthCheckPort(service.clone()), None);
        }
    }
}

async fn listen(status: Arc<Status>, service: Name, port: u16, count: Arc<AtomicUsize>) {
    let listener = loop {
        let bound = bind((Ipv4Addr::UNSPECIFIED, port).into());
        let finding = bound.as_ref().err().map(|error| {
            Finding::error(
                Code::PortInUse,
                format!("cannot open health check port {port} of Service {service}: {error}"),
                "Stop what listens there.",
            )
        });
        status.set_finding(Topic::HealthCheckPort(service.clone()), finding);
        match bound {
            Ok(listener) => break listener,
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    };
    let handler = move |_: &str| answer(&service, count.load(Ordering::Relaxed), status.is_alive());
    serve(listener, Arc::new(handler)).await;
}

fn answer(service: &Name, endpoints: usize, healthy: bool) -> Reply {
    let body = json!({
        "service": {"namespace": service.namespace(), "name": service.name()},
        "localEndpoints": endpoints,
        "serviceProxyHealthy": healthy,
    });
    let code = health_code(endpoints > 0 && healthy);
    let mut reply = reply(code, "application/json", body.to_string());
    reply
        .headers_mut()
        .insert("X-Load-Balancing-Endpoint-Weight", endpoints.into());
    reply
}
