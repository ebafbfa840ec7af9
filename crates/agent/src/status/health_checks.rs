//! Each Service's `healthCheckNodePort`, by which a balancer finds the nodes that have endpoints.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use marline_model::finding::{Code, Finding, Topic};
use marline_model::objects::Name;
use marline_model::services::HealthCheck;
use marline_seats::{Seats, descriptor_limit, stranger_seats};
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::http::{Reply, bind, health_code, reply, serve};
use super::state::Status;

/// On all ports together. A balancer may probe every port at the same moment.
const MAX_CONNECTIONS: usize = 1024;
const BIND_RETRY: Duration = Duration::from_secs(1);

pub struct HealthChecks {
    shared: Arc<Shared>,
    runtime: Handle,
    listeners: HashMap<Name, Listener>,
}

/// What all ports have in common.
struct Shared {
    status: Arc<Status>,
    connections: Seats,
    /// Each port takes a descriptor, and together they may take half of the process's.
    ports: Semaphore,
}

struct Listener {
    port: u16,
    local_endpoints: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl HealthChecks {
    pub fn new(status: Arc<Status>, runtime: Handle) -> Self {
        let shared = Shared {
            status,
            connections: stranger_seats(MAX_CONNECTIONS),
            ports: Semaphore::new((descriptor_limit() / 2).min(u16::MAX.into())),
        };
        HealthChecks {
            shared: Arc::new(shared),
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
            self.shared.clone(),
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
            self.shared
                .status
                .set_finding(Topic::HealthCheckPort(service.clone()), None);
        }
    }
}

async fn listen(shared: Arc<Shared>, service: Name, port: u16, count: Arc<AtomicUsize>) {
    let status = shared.status.clone();
    let topic = || Topic::HealthCheckPort(service.clone());
    let (listener, _descriptor) = loop {
        let (cause, fix) = match shared.ports.try_acquire() {
            Ok(descriptor) => match bind((Ipv4Addr::UNSPECIFIED, port).into()) {
                Ok(listener) => break (listener, descriptor),
                Err(error) => (error.to_string(), "Stop what listens there."),
            },
            Err(_) => (
                "such ports have half of the agent's file descriptors already".to_owned(),
                "Raise the agent's hard limit on open files.",
            ),
        };
        let message = format!("cannot open health check port {port} of Service {service}: {cause}");
        status.set_finding(topic(), Some(Finding::error(Code::PortInUse, message, fix)));
        tokio::time::sleep(BIND_RETRY).await;
    };
    status.set_finding(topic(), None);
    let handler = move |_: &str| answer(&service, count.load(Ordering::Relaxed), status.is_alive());
    serve(listener, shared.connections.clone(), Arc::new(handler)).await;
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
