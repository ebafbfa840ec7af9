//! The CNI plugin, for versions 0.3.0 to 1.1.0 of the specification.

mod input;

use std::io::Write;
use std::net::IpAddr;
use std::process::ExitCode;

use crate::attach::{attach, detach};
use crate::protocol::report;
use crate::veth::{Veth, everything, gateway};
use input::{Config, Failure, VERSIONS, code, variable};
use ipnet::IpNet;
use marline_model::finding::{Code, Finding};
use marline_model::pods::leases::Lease;
use marline_netlink::route::{Link, Routing};
use serde_json::{Value, json};

pub fn main(command: &str) -> ExitCode {
    let config = Config::read(command);
    let version = config
        .as_ref()
        .map_or(input::NEWEST, |config| &config.cni_version)
        .to_owned();
    let (mut answer, status) = match config.and_then(|config| execute(command, &config)) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(result)) => (result, ExitCode::SUCCESS),
        Err(Failure { code, message }) => {
            (json!({"code": code, "msg": message}), ExitCode::FAILURE)
        }
    };
    answer["cniVersion"] = version.into();
    if writeln!(std::io::stdout(), "{answer}").is_ok() {
        status
    } else {
        ExitCode::FAILURE
    }
}

fn execute(command: &str, config: &Config) -> Result<Option<Value>, Failure> {
    let since = match command {
        "VERSION" => return Ok(Some(json!({"supportedVersions": VERSIONS}))),
        "ADD" | "DEL" => VERSIONS[0],
        "CHECK" => "0.4.0",
        "STATUS" | "GC" => "1.1.0",
        _ => {
            return Err(Failure::new(
                code::BAD_ENVIRONMENT,
                format!("CNI_COMMAND {command:?} is not one that the specification has"),
            ));
        }
    };
    if !VERSIONS.contains(&config.cni_version.as_str()) || config.cni_version.as_str() < since {
        return Err(Failure::new(
            code::BAD_VERSION,
            format!(
                "{command} needs a cniVersion from {since} to {}, not {:?}",
                input::NEWEST,
                config.cni_version
            ),
        ));
    }
    match (command, config.r#type == "loopback") {
        ("ADD", true) => add_loopback(config).map(Some),
        (_, true) => Ok(None),
        ("ADD", _) => add(config).map(Some),
        ("DEL", _) => Ok(detach(&config.state_dir(), &input::attachment()?.link()).map(|()| None)?),
        ("CHECK", _) => check(config).map(|()| None),
        ("GC", _) => collect(config).map(|()| None),
        _ => status(config).map(|()| None),
    }
}

/// Fails if no ADD could succeed.
fn status(config: &Config) -> Result<(), Failure> {
    let report = report(&config.state_dir())
        .map_err(|failure| Failure::new(code::NOT_AVAILABLE, failure))?;
    let obstacle = |finding: &Finding| match finding.code {
        Code::LeasesNotSaved => Some(Failure::new(code::NOT_AVAILABLE, &finding.message)),
        Code::RulesMissing if report.commit_failed => {
            Some(Failure::new(code::PODS_AFFECTED, &finding.message))
        }
        _ => None,
    };
    report
        .findings
        .iter()
        .find_map(obstacle)
        .map_or(Ok(()), Err)
}

/// What earlier plugins of the chain reported, with ours added.
struct Outcome<'a>(Value, &'a Config);

impl<'a> Outcome<'a> {
    fn new(config: &'a Config) -> Self {
        Outcome(
            config.prev_result.clone().unwrap_or_default().into(),
            config,
        )
    }

    /// Returns the item's index.
    fn push(&mut self, list: &str, item: Value) -> usize {
        let mut items = self.0[list].as_array().cloned().unwrap_or_default();
        items.push(item);
        let index = items.len() - 1;
        self.0[list] = items.into();
        index
    }

    fn interface(&mut self, link: &Link, mtu: u32, sandbox: Option<&str>) -> usize {
        let mut interface = json!({
            "name": link.name,
            "mac": link.mac.unwrap_or_default().map(|byte| format!("{byte:02x}")).join(":"),
        });
        if let Some(sandbox) = sandbox {
            interface["sandbox"] = sandbox.into();
        }
        if self.1.cni_version.as_str() >= "1.1.0" {
            interface["mtu"] = mtu.into();
        }
        self.push("interfaces", interface)
    }

    fn address(&mut self, address: IpNet, gateway: Option<IpAddr>, interface: usize) {
        let mut entry = json!({"address": address, "interface": interface});
        if let Some(gateway) = gateway {
            entry["gateway"] = json!(gateway);
            self.push("routes", json!({"dst": everything(gateway), "gw": gateway}));
        }
        if self.1.cni_version.as_str() < "1.0.0" {
            entry["version"] = if address.addr().is_ipv4() { "4" } else { "6" }.into();
        }
        self.push("ips", entry);
    }
}

fn add(config: &Config) -> Result<Value, Failure> {
    let (pod, pod_uid) = input::pod();
    let lease = Lease {
        attachment: input::attachment()?,
        pod,
        pod_uid,
        host_ports: config.host_ports()?,
        network: config.name.clone(),
        ..Lease::default()
    };
    let (veth, attached) = attach(&config.state_dir(), lease, &input::namespace()?)?;
    let mut outcome = Outcome::new(config);
    outcome.interface(&veth.outer, attached.mtu, None);
    let inner = outcome.interface(&veth.inner, attached.mtu, Some(&variable("CNI_NETNS")?));
    attached
        .addresses
        .iter()
        .for_each(|address| outcome.address((*address).into(), Some(gateway(*address)), inner));
    Ok(outcome.0)
}

fn add_loopback(config: &Config) -> Result<Value, Failure> {
    let bring_up = || {
        let mut routing = Routing::open()?;
        let link = routing.link("lo")?;
        routing.bring_up(&link)?;
        Ok::<_, marline_netlink::Error>((routing.addresses()?, link))
    };
    let (addresses, link) = input::namespace()?
        .run(bring_up)
        .map_err(|error| Failure::new(code::BAD_ENVIRONMENT, error))?
        .map_err(|error| Failure::new(code::OTHER, error))?;
    let mut outcome = Outcome::new(config);
    if config.prev_result.is_none() {
        let index = outcome.interface(&link, link.mtu, Some(&variable("CNI_NETNS")?));
        addresses
            .iter()
            .filter(|address| address.link == link.index)
            .for_each(|address| outcome.address(address.net, None, index));
    }
    Ok(outcome.0)
}

fn check(config: &Config) -> Result<(), Failure> {
    let (attachment, namespace) = (input::attachment()?, input::namespace()?);
    let previous = config
        .prev_result
        .as_ref()
        .ok_or_else(|| Failure::new(code::BAD_CONFIG, "CHECK needs prevResult"))?;
    let lease = report(&config.state_dir())?
        .leases
        .into_iter()
        .find(|lease| lease.attachment == attachment);
    let lease = lease.ok_or_else(|| {
        // That code tells the runtime that there is nothing to delete.
        let is_gone = Veth::exists(&attachment.link()).is_ok_and(|exists| !exists);
        Failure::new(
            if is_gone {
                code::UNKNOWN_CONTAINER
            } else {
                code::OTHER
            },
            format!(
                "container {} has no address on {}",
                attachment.container, attachment.interface
            ),
        )
    })?;
    let reported = |address: &IpAddr| {
        previous
            .get("ips")
            .and_then(Value::as_array)
            .is_some_and(|ips| {
                ips.iter()
                    .any(|ip| ip["address"] == IpNet::from(*address).to_string())
            })
    };
    if let Some(address) = lease.addresses.iter().find(|address| !reported(address)) {
        return Err(Failure::new(
            code::OTHER,
            format!("the container has {address}, which prevResult lacks"),
        ));
    }
    let routes = previous
        .get("routes")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let routes: Vec<_> = routes
        .filter_map(|route| route["dst"].as_str()?.parse().ok())
        .collect();
    Veth::check(&attachment, &namespace, &lease.addresses, &routes)
        .map_err(|error| Failure::new(code::OTHER, error))
}

fn collect(config: &Config) -> Result<(), Failure> {
    let valid = config.valid_attachments()?;
    let leases = report(&config.state_dir())?
        .leases
        .into_iter()
        .filter(|lease| {
            !lease.standalone && lease.network == config.name && !valid.contains(&lease.attachment)
        });
    // One that fails must not keep the rest from going.
    let outcomes: Vec<_> = leases
        .map(|lease| detach(&config.state_dir(), &lease.attachment.link()))
        .collect();
    Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
}
