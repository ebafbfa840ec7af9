//! Node ports. A port is taken while a stored Service names it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::Context;
use super::spec::{Spec, node_ports_of};
use crate::allocation::{Allocated, NODE_PORTS, free_node_port};
use crate::kind::Kind;
use crate::schema::Zeroed;
use crate::status::{FieldErrors, StatusError};

/// A dry run counts up from here, showing ports that no Service can have.
const DRY_RUN_BASE: i64 = 32768;

/// The taken ports, with those of the request in hand.
struct Claims {
    taken: Allocated,
    dry_run: bool,
    count: i64,
}

impl Claims {
    fn claim(&mut self, port: i64) -> Result<i64, String> {
        if !NODE_PORTS.contains(&port) && !self.dry_run {
            let (first, last) = NODE_PORTS.into_inner();
            return Err(format!(
                "provided port is not in the valid range. The range of valid ports is \
                 {first}-{last}"
            ));
        }
        if self.taken.contains(port as u128) {
            return Err("provided port is already allocated".to_owned());
        }
        self.taken.insert(port as u128);
        self.count += 1;
        Ok(port)
    }

    fn any(&mut self) -> Result<i64, StatusError> {
        let port = if self.dry_run {
            Some(DRY_RUN_BASE + self.count + 1)
        } else {
            free_node_port(&self.taken)
        };
        port.and_then(|port| self.claim(port).ok())
            .ok_or_else(|| StatusError::internal("failed to allocate a nodePort: range is full"))
    }

    fn claim_for(&mut self, name: &str, index: usize, port: i64) -> Result<i64, StatusError> {
        self.claim(port).map_err(|why| {
            let mut errors = FieldErrors::default();
            errors.invalid(format_args!("spec.ports[{index}].nodePort"), port, why);
            errors.into_status_error(Kind::Service, name)
        })
    }
}

pub fn assign(
    context: &Context,
    name: &str,
    spec: &mut Value,
    old: Option<&Value>,
) -> Result<(), StatusError> {
    if !spec.has_node_ports() {
        return Ok(());
    }
    let mut claims = Claims {
        taken: context.store.node_ports.clone(),
        dry_run: context.dry_run,
        count: 0,
    };
    let assigns_itself = !context.settings.external_assignment;
    let automatic = assigns_itself && spec.assigns_node_ports();
    match old {
        None => assign_new(&mut claims, name, spec.items_mut("ports"), automatic)?,
        Some(old) => assign_changed(&mut claims, name, spec.items_mut("ports"), automatic, old)?,
    }
    if spec.has_health_check() && old.is_none_or(|old| old["healthCheckNodePort"].is_null()) {
        match spec["healthCheckNodePort"].as_i64() {
            Some(port) => {
                let error = |why| {
                    StatusError::internal(format_args!(
                        "failed to allocate requested HealthCheck NodePort {port}: {why}"
                    ))
                };
                claims.claim(port).map_err(error)?;
            }
            None if assigns_itself => spec["healthCheckNodePort"] = claims.any()?.into(),
            None => {}
        }
    }
    Ok(())
}

/// Ports of one number share a node port, whichever of them states it.
fn assign_new(
    claims: &mut Claims,
    name: &str,
    ports: &mut [Value],
    automatic: bool,
) -> Result<(), StatusError> {
    let requested: HashMap<_, _> = ports
        .iter()
        .rev()
        .filter_map(|port| Some((port["port"].int(), port["nodePort"].as_i64()?)))
        .collect();
    let mut shared = HashMap::new();
    for (index, port) in ports.iter_mut().enumerate() {
        let number = port["port"].int();
        let node_port = match (port["nodePort"].as_i64(), shared.get(&number).copied()) {
            (None, _) if !automatic => continue,
            (Some(stated), Some(earlier)) if stated != earlier => {
                claims.claim_for(name, index, stated)?
            }
            (_, Some(earlier)) => earlier,
            (_, None) => match requested.get(&number) {
                Some(stated) => claims.claim_for(name, index, *stated)?,
                None => claims.any()?,
            },
        };
        shared.entry(number).or_insert(node_port);
        port["nodePort"] = node_port.into();
    }
    Ok(())
}

fn assign_changed(
    claims: &mut Claims,
    name: &str,
    ports: &mut [Value],
    automatic: bool,
    old: &Value,
) -> Result<(), StatusError> {
    let mut held: HashSet<_> = node_ports_of(old)
        .filter(|_| old.has_node_ports())
        .collect();
    let mut seen = HashSet::new();
    for (index, port) in ports.iter_mut().enumerate() {
        let node_port = match port["nodePort"].as_i64() {
            None if !automatic => continue,
            None => claims.any()?,
            Some(stated) if held.insert(stated) => claims.claim_for(name, index, stated)?,
            Some(stated) => stated,
        };
        if !seen.insert((node_port, port["protocol"].text().to_owned())) {
            return Err(StatusError::new(
                http::StatusCode::INTERNAL_SERVER_ERROR,
                "",
                format_args!("duplicate nodePort: {node_port}"),
            ));
        }
        port["nodePort"] = node_port.into();
    }
    Ok(())
}
