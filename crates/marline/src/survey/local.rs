//! What this machine's kernel and processes show.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use marline_dataplane::{host, kube_proxy, read_frontends, sockets};
use marline_explain::diagnosis::{Inspection, Kubelet};
use marline_model::net::Protocol;
use marline_netlink::nftables::Nftables;

/// Longer than the three seconds after which the kernel gives up on ARP.
const CALL_TIME: Duration = Duration::from_millis(3500);
const HEALTH_PORT: u16 = 10256;

pub fn inspect(state_dir: &Path) -> Result<Inspection, marline_netlink::Error> {
    let report = marline_cni::protocol::report(state_dir).ok();
    let mut seen = Inspection {
        host: host::read_host()?,
        routes: host::read_routes()?,
        not_forwarded: host::not_forwarded(),
        kubelet: kubelet(),
        report,
        ..Inspection::default()
    };
    // Only root may read the ruleset.
    if let Ok((frontends, mut kernel)) =
        Nftables::open().and_then(|mut kernel| Ok((read_frontends(&mut kernel)?, kernel)))
    {
        let sorted = |targets| {
            std::collections::BTreeSet::from_iter(targets)
                .into_iter()
                .collect()
        };
        seen.frontends = Some(
            frontends
                .into_iter()
                .map(|(frontend, targets)| (frontend.to_string(), sorted(targets)))
                .collect(),
        );
        seen.has_kube_proxy = kube_proxy::is_present(&mut kernel)?;
        seen.firewalls = marline_firewall::read(&mut kernel)?;
    }
    for (net, addresses) in sockets::namespaces() {
        let of = |protocol| {
            sockets::listeners(&net, protocol)
                .into_iter()
                .map(move |socket| (protocol, socket))
        };
        let listeners: Vec<_> = of(Protocol::Tcp).chain(of(Protocol::Udp)).collect();
        seen.listeners.extend(
            addresses
                .into_iter()
                .map(|address| (address, listeners.clone())),
        );
    }
    Ok(seen)
}

/// Broken DNS may be the very thing that is being asked about.
fn resolve_briefly(name: String) -> Vec<IpAddr> {
    let (answer, answered) = std::sync::mpsc::channel();
    std::thread::spawn(move || answer.send(marline_agent::resolve(&name)));
    answered
        .recv_timeout(Duration::from_millis(500))
        .unwrap_or_default()
}

fn kubelet() -> Kubelet {
    let own_net = std::fs::read_link("/proc/self/ns/net").ok();
    let arguments = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .find_map(|process| {
            let line = std::fs::read_to_string(process.path().join("cmdline")).ok()?;
            let words: Vec<_> = line.split(['\0', '=']).map(str::to_owned).collect();
            let is_here = std::fs::read_link(process.path().join("ns/net"))
                .map_or(true, |net| Some(net) == own_net);
            (Path::new(words.first()?).file_name()? == "kubelet" && is_here).then_some(words)
        });
    let flag = |name: &str| {
        arguments
            .iter()
            .flat_map(|words| words.windows(2))
            .rfind(|pair| pair[0] == name)
            .map(|pair| pair[1].clone())
    };
    Kubelet {
        running: arguments.is_some(),
        node_ip: flag("--node-ip").unwrap_or_default(),
        external_provider: flag("--cloud-provider").is_some_and(|provider| provider == "external"),
        resolved: resolve_briefly(
            flag("--hostname-override").unwrap_or_else(crate::process::host_name),
        ),
    }
}

/// Whether the peer answers at its health port, if that can be told. Only a failure to find it on
/// the link counts against it, which takes seconds: a firewall may drop that port, or reject it at
/// once, and still pass pod traffic.
fn answers(address: IpAddr) -> Option<bool> {
    let started = std::time::Instant::now();
    let call = TcpStream::connect_timeout(&(address, HEALTH_PORT).into(), CALL_TIME);
    match call.map_err(|error| error.kind()) {
        Ok(_) | Err(ErrorKind::ConnectionRefused) => Some(true),
        Err(ErrorKind::NetworkUnreachable) => Some(false),
        Err(ErrorKind::HostUnreachable) if started.elapsed() > CALL_TIME / 2 => Some(false),
        Err(_) => None,
    }
}

pub fn call_peers(own: &mut Inspection, peers: Vec<(String, IpAddr)>) {
    // The first call may join a search that is about to fail.
    let call = |address| match answers(address) {
        Some(false) => answers(address),
        other => other,
    };
    let calls: Vec<_> = peers
        .into_iter()
        .map(|(name, address)| (name, std::thread::spawn(move || call(address))))
        .collect();
    for (name, call) in calls {
        match call.join() {
            Ok(Some(true)) => own.heard_peers.push(name),
            Ok(Some(false)) => own.silent_peers.push(name),
            _ => {}
        }
    }
}
