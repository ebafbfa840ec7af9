use std::net::{IpAddr, SocketAddr};

use super::inputs::*;
use crate::net::{Frontend, Protocol};
use crate::objects::Pod;
use crate::plan::Input;
use crate::pods::leases::{HostPort, Lease, Leases};
use crate::pods::{Holder, RoutedLink};

fn with_host_port(pod: &str, addresses: &str, host_ip: Option<&str>) -> Input {
    let mut lease = lease(pod, addresses);
    lease.host_ports.push(HostPort {
        address: host_ip.map(parse),
        protocol: Protocol::Tcp,
        port: 8080,
        target: 80,
    });
    Input::LeaseBegan(lease)
}

#[test]
fn a_host_port_answers_at_its_host_ip_or_else_at_every_port_address() {
    for (host_ip, expected) in [
        (None, "10.0.0.1 203.0.113.1"),
        (Some("0.0.0.0"), "10.0.0.1 203.0.113.1"),
        (Some("::"), ""),
        (Some("10.0.0.1"), "10.0.0.1"),
        (Some("127.0.0.1"), "127.0.0.1"),
        (Some("::1"), ""),
    ] {
        let mut planner = started(config(|_| {}));
        let delta = replan(&mut planner, [with_host_port("x/a", "10.244.0.1", host_ip)]);
        let found: Vec<_> = delta
            .pods
            .host_ports
            .iter()
            .map(|it| it.frontend.address)
            .collect();
        assert_eq!(found, list::<IpAddr>(expected), "{host_ip:?}");
    }
}

#[test]
fn the_newer_sandbox_has_a_shared_host_port_until_it_goes() {
    let mut planner = started(config(|_| {}));
    let frontend = Frontend {
        address: parse("10.0.0.1"),
        protocol: Protocol::Tcp,
        port: 8080,
    };
    for (input, expected) in [
        (
            with_host_port("x/old", "10.244.0.1", None),
            Some("10.244.0.1:80"),
        ),
        (
            with_host_port("x/new", "10.244.0.2", None),
            Some("10.244.0.2:80"),
        ),
        (end_of("x/new"), Some("10.244.0.1:80")),
        (end_of("x/old"), None),
    ] {
        replan(&mut planner, [input]);
        assert_eq!(
            planner.host_port(&frontend),
            expected.map(parse::<SocketAddr>)
        );
    }
}

#[test]
fn an_address_that_passes_to_another_pod_within_one_batch_still_loses_its_connections() {
    let mut planner = started(config(|_| {}));
    replan(
        &mut planner,
        [Input::LeaseBegan(lease("x/old", "10.244.0.1"))],
    );
    let delta = replan(
        &mut planner,
        [
            end_of("x/old"),
            Input::LeaseBegan(lease("x/new", "10.244.0.1")),
        ],
    );
    assert_eq!(delta.pods.released, list::<IpAddr>("10.244.0.1"));
}

#[test]
fn a_lease_outranks_pods_and_a_running_pod_a_terminating_one() {
    const ADDRESS: &str = "10.244.1.1";
    let shows = |text, terminating| {
        Input::RemotePod(
            name(text),
            Some(Pod {
                terminating,
                ..pod("", ADDRESS)
            }),
        )
    };
    let mut planner = started(config(|_| {}));
    for (input, expected) in [
        (shows("x/a", true), "x/a"),
        (shows("x/b", false), "x/b"),
        (shows("x/a", false), "contested"),
        (Input::LeaseBegan(lease("x/c", ADDRESS)), "sandbox"),
        (Input::ForgetRemotePods, "sandbox"),
        (end_of("x/c"), "nobody"),
    ] {
        replan(&mut planner, [input]);
        let found = match planner.pods().holder(parse(ADDRESS)) {
            Holder::Nobody => "nobody".to_owned(),
            Holder::Sandbox(_) => "sandbox".to_owned(),
            Holder::RemotePod(name, _) => name.to_string(),
            Holder::Contested(_) => "contested".to_owned(),
        };
        assert_eq!(found, expected);
    }
}

fn in_kernel(lease: &Lease) -> RoutedLink {
    RoutedLink {
        name: lease.link(),
        alias: lease.alias(),
        addresses: lease.addresses.clone(),
        host_ports: Vec::new(),
    }
}

#[test]
fn the_kernel_corrects_a_lease_file_that_is_out_of_date() {
    let mut labelled = lease("x/kept", "10.244.0.1 fd00::1");
    labelled.labels = labels("app=web");
    let mut leases = Leases::default();
    for old in [
        &labelled,
        &lease("x/gone", "10.244.0.2"),
        &lease("x/moved", "10.244.0.3"),
    ] {
        leases.insert(old.clone());
    }
    let newer = [lease("x/new", "10.244.0.2"), lease("x/moved", "10.244.0.4")];
    let mut links: Vec<_> = newer.iter().map(in_kernel).collect();
    // One has lost a route, and one has not been given any yet.
    links.extend(
        [lease("x/kept", "10.244.0.1"), lease("x/starting", "")]
            .iter()
            .map(in_kernel),
    );

    assert_eq!(leases.recover(links), newer.each_ref().map(Lease::link));
    assert_eq!(leases.iter().count(), 3);
    for expected in newer.iter().chain([&labelled]) {
        assert_eq!(leases.get(&expected.link()), Some(expected));
    }
    assert_eq!(leases.released(), list::<IpAddr>("10.244.0.3"));
}

#[test]
fn a_link_that_names_no_pod_is_that_of_the_one_pod_which_shows_its_address() {
    const ADDRESS: &str = "10.244.0.1";
    let shows = |text| Input::LocalPod(name(text), Some(pod("", ADDRESS)));
    let link = RoutedLink {
        alias: lease("x/copied", "").alias(),
        ..in_kernel(&lease("x/a", ADDRESS))
    };
    let mut leases = Leases::default();
    leases.recover(vec![link]);
    let mut planner = started(config(|_| {}));
    let stale = [
        Input::LeaseBegan(lease("x/other", "10.244.0.2")),
        shows("x/other"),
    ];
    for (inputs, expected) in [
        (vec![Input::RestoredLeases(leases)], None),
        (stale.into(), None),
        (vec![shows("x/a"), shows("x/b")], None),
        (vec![Input::LocalPod(name("x/b"), None)], Some("x/a")),
    ] {
        replan(&mut planner, inputs);
        let found = planner.pods().leases().holder(parse(ADDRESS)).unwrap();
        assert_eq!(found.pod, expected.map(name));
        assert_eq!(found.link(), lease("x/a", "").link());
    }
}
