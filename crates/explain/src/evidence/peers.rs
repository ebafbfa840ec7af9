//! Probes whether other nodes can be reached from this one.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

use super::inspection::Inspection;

/// Longer than the three seconds after which the kernel gives up on ARP.
const PROBE_TIMEOUT: Duration = Duration::from_millis(3500);
const HEALTH_PORT: u16 = 10256;

enum Outcome {
    Reachable,
    Unreachable,
    Unknown,
}

pub fn probe_all(own: &mut Inspection, peers: Vec<(String, IpAddr)>) {
    let probes: Vec<_> = peers
        .into_iter()
        .map(|(name, address)| (name, std::thread::spawn(move || probe(address))))
        .collect();
    for (name, probe) in probes {
        match probe.join() {
            Ok(Outcome::Reachable) => own.reachable_peers.push(name),
            Ok(Outcome::Unreachable) => own.silent_peers.push(name),
            Ok(Outcome::Unknown) | Err(_) => {}
        }
    }
}

/// A failure is tried again, since the first attempt may have joined an earlier ARP request that
/// was about to time out.
fn probe(address: IpAddr) -> Outcome {
    match connect(address) {
        Outcome::Unreachable => connect(address),
        outcome => outcome,
    }
}

/// Only a missing route, or a failure of ARP, which takes seconds, counts against the peer. A
/// firewall may drop the health port, or reject it at once, and still pass pod traffic.
fn connect(address: IpAddr) -> Outcome {
    let started = Instant::now();
    let connection = TcpStream::connect_timeout(&(address, HEALTH_PORT).into(), PROBE_TIMEOUT);
    let was_slow = started.elapsed() > PROBE_TIMEOUT / 2;
    match connection.map_err(|error| error.kind()) {
        Ok(_) | Err(ErrorKind::ConnectionRefused) => Outcome::Reachable,
        Err(ErrorKind::NetworkUnreachable) => Outcome::Unreachable,
        Err(ErrorKind::HostUnreachable) if was_slow => Outcome::Unreachable,
        Err(_) => Outcome::Unknown,
    }
}
