//! What the kernel remembers of connections: tracking, affinity and source ports.

use marline_testbed::cluster::{Cluster, Pod};
use marline_testbed::objects::{cluster_port, node_port, service};
use marline_testbed::process::assert_has;
use marline_testbed::traffic::{answerers, ask, ask_again, connect, echoes, serve, udp_socket};
use marline_testbed::{PUBLIC, Run, World, eventually};
use serde_json::json;

use crate::convergence::await_sync;
use crate::services::point;

tests! {
    "" => [
        a_udp_flow_follows_the_endpoints,
        affinity_holds_until_the_endpoint_goes,
        affinity_gives_way_when_the_policy_turns_local,
        concurrent_masqueraded_connections_all_succeed,
    ],
    "conntrack" => [unanswered_connections_go_with_their_endpoint_and_established_ones_stay],
    "root ping" => [a_segment_outside_the_window_resets_nothing],
}

fn a_udp_flow_follows_the_endpoints(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let [client, a, b] = ["client", "a", "b"].map(|name| cluster.pod(0, name, ""));
    let sockets = [
        udp_socket(&client, ([10, 96, 0, 50], 80).into()),
        udp_socket(&world.outside(), (cluster.nodes[0].public, 30050).into()),
    ];
    let served = || {
        sockets.each_ref().map(|socket| {
            Some(ask_again(socket).name())
                .filter(|name| name.len() == 1)
                .unwrap_or_default()
        })
    };
    assert_eq!(served(), ["", ""]);
    cluster.api.create(&service(
        "dns",
        json!({
            "type": "NodePort",
            "clusterIP": "10.96.0.50",
            "ports": [{"name": "udp", "protocol": "UDP", "port": 80, "nodePort": 30050}],
        }),
    ));
    for (pods, expected) in [
        (&[(&a, "n1")][..], "a"),
        (&[(&b, "n1")], "b"),
        (&[], ""),
        (&[(&b, "n1")], "b"),
    ] {
        point(&cluster, "dns", pods);
        eventually([expected; 2], served);
    }
    // A conntrack cleanup that began while there was no endpoint may still remove these flows.
    cluster.sh(0, "marline run settle -- true");
    eventually(["b"; 2], served);
    point(&cluster, "dns", &[(&a, "n1"), (&b, "n1")]);
    for _ in 0..5 {
        cluster.restart(0);
        cluster.sh(0, "marline run settle -- true");
        assert_eq!(served(), ["b", "b"]);
    }
}

fn affinity_holds_until_the_endpoint_goes(world: &World) {
    let mut cluster = Cluster::start(world, 1, "");
    let (pods, outside) = (
        ["a", "b", "c", "d"].map(|name| cluster.pod(0, name, "app=web")),
        world.outside(),
    );
    for policy in ["Cluster", "Local"] {
        let spec = json!({
            "type": "NodePort",
            "selector": {"app": "web"},
            "sessionAffinity": "ClientIP",
            "externalTrafficPolicy": policy,
        });
        let stored = cluster.api.create(&service(&policy.to_lowercase(), spec));
        for (from, target) in [
            (&outside, node_port(&stored, cluster.nodes[0].public)),
            (&cluster.nodes[0].host.clone(), cluster_port(&stored)),
        ] {
            eventually(1, || ask(from, target).name().len());
            let first = answerers(from, target, 30);
            cluster.restart(0);
            assert_eq!((first.len(), &answerers(from, target, 30)), (1, &first));
            let chosen = first.first().unwrap();
            cluster.api.patch(
                "Pod",
                chosen,
                json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
            );
            eventually(false, || ask(from, target).name() == *chosen);
            assert_eq!(answerers(from, target, 30).len(), 1);
            cluster.api.patch(
                "Pod",
                chosen,
                json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
            );
        }
    }
    affinity_is_kept_for_each_port(&cluster, &pods);
    affinity_times_out(&cluster, &pods);
}

fn affinity_is_kept_for_each_port(cluster: &Cluster, pods: &[Pod]) {
    let ports =
        [80, 81].map(|port| json!({"name": format!("p{port}"), "port": port, "targetPort": 8080}));
    let two = json!({"selector": {"app": "web"}, "sessionAffinity": "ClientIP", "ports": ports});
    let address = cluster_port(&cluster.api.create(&service("two", two))).ip();
    eventually(1, || ask(&pods[0], (address, 81).into()).name().len());
    assert_eq!(
        [80, 81].map(|port| answerers(&pods[1], (address, port).into(), 30).len()),
        [1, 1]
    );
}

fn affinity_times_out(cluster: &Cluster, pods: &[Pod]) {
    let brief = json!({
        "selector": {"app": "web"},
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}},
    });
    let target = cluster_port(&cluster.api.create(&service("brief", brief)));
    eventually(1, || ask(&pods[0], target).name().len());
    let remembered = || {
        cluster
            .sh(0, "nft list map ip marline affinity")
            .contains(&format!(" {} ", target.ip()))
    };
    eventually(true, || {
        ask(&pods[0], target).name().len() == 1 && remembered()
    });
    eventually(false, remembered);
}

fn affinity_gives_way_when_the_policy_turns_local(world: &World) {
    let mut cluster = Cluster::start(world, 2, "");
    let (near, far) = (cluster.pod(0, "near", ""), cluster.pod(1, "far", ""));
    for (name, while_away) in [("watched", false), ("unseen", true)] {
        let spec = json!({"type": "NodePort", "sessionAffinity": "ClientIP"});
        let stored = cluster.api.create(&service(name, spec));
        let target = node_port(&stored, cluster.nodes[1].public);
        let answerer = || ask(&world.outside(), target).name();
        point(&cluster, name, &[(&near, "n1")]);
        eventually("near", answerer);
        cluster.sh(1, "marline run settle -- true");
        eventually("near", answerer);
        point(&cluster, name, &[(&near, "n1"), (&far, "n2")]);
        await_sync(&cluster, 1);
        assert_eq!(answerer(), "near");
        if while_away {
            cluster.kill(1);
        }
        let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
        cluster.api.patch("Service", name, local);
        if while_away {
            cluster.restart(1);
        }
        eventually("far", answerer);
    }
}

fn concurrent_masqueraded_connections_all_succeed(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (pods, _server) = (
        ["a", "b", "c", "d"].map(|name| cluster.pod(0, name, "")),
        serve(&world.outside(), 80),
    );
    assert_eq!(
        cluster.sh(
            0,
            "nft list ruleset | grep -o ' masquerade\\b[^-].*\\|\\smasquerade$' | sort -u | xargs"
        ),
        "masquerade fully-random"
    );
    // The same few thousand source ports in each pod.
    let retried = |pod: &Pod| {
        world
            .shell(pod, "sysctl -q net.ipv4.ip_local_port_range='40000 43000'")
            .ok();
        let connect = |_: &usize| {
            marline_testbed::traffic::connect_here(
                (PUBLIC.v4(250), 80).into(),
                std::time::Duration::from_secs(10),
            )
            .0
            .name()
                == "outside"
        };
        assert_eq!(
            pod.namespace
                .run(|| (0..2500).filter(connect).count())
                .unwrap(),
            2500
        );
        world
            .shell(
                pod,
                "nstat -saz TcpExtTCPSynRetrans | awk '/Syn/ {print $2}'",
            )
            .ok()
            .parse::<usize>()
            .unwrap()
    };
    let retries: usize = std::thread::scope(|scope| {
        pods.each_ref()
            .map(|pod| scope.spawn(|| retried(pod)))
            .map(|thread| thread.join().unwrap())
    })
    .iter()
    .sum();
    assert!(retries < 10, "{retries} of 10,000 needed a second SYN");
}

fn unanswered_connections_go_with_their_endpoint_and_established_ones_stay(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let [client, old, new] = ["client", "old", "new"].map(|name| cluster.pod(0, name, ""));
    let target = cluster_port(&cluster.api.create(&service("web", json!({}))));
    point(&cluster, "web", &[(&old, "n1")]);
    eventually("old", || ask(&client, target).name());
    let open = connect(&client, target);
    world
        .shell(
            &old,
            "nft 'add table ip t { chain c { type filter hook input priority 0; tcp flags syn \
             drop; }; }'",
        )
        .ok();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| {
            client
                .namespace
                .run(|| {
                    marline_testbed::traffic::connect_here(
                        target,
                        std::time::Duration::from_secs(30),
                    )
                    .0
                })
                .unwrap()
        });
        eventually(true, || cluster.sh(0, "conntrack -L").contains("SYN_SENT"));
        point(&cluster, "web", &[(&new, "n1")]);
        assert_eq!(waiting.join().unwrap().name(), "new");
    });
    assert!(echoes(&open, 1000));
}

fn a_segment_outside_the_window_resets_nothing(world: &World) {
    let cluster = Cluster::start(world, 2, "");
    let (server, client) = (
        cluster.pod(1, "web", "app=web"),
        cluster.pod(0, "client", ""),
    );
    let target = cluster_port(
        &cluster
            .api
            .create(&service("web", json!({"selector": {"app": "web"}}))),
    );
    let stray = "nft 'add table ip t { chain c { type filter hook output priority 0; tcp sport \
                 8080 ip length > 1000 numgen inc mod 40 == 5 tcp sequence set 12345 counter; }; \
                 }'";
    world.shell(&server, stray).ok();
    for from in [&client.host, &cluster.nodes[0].host] {
        eventually("web", || ask(from, target).name());
        assert!(echoes(&connect(from, target), 4 << 20));
    }
    assert!(
        !world
            .shell(&server, "nft list ruleset")
            .ok()
            .contains("packets 0 ")
    );
    // The node sees only the replies of this exchange, which conntrack finds invalid.
    world
        .shell(
            &world.switch,
            "ip route add 172.30.0.1 via 10.68.48.11; sysctl -q net.ipv4.conf.all.rp_filter=0",
        )
        .ok();
    world
        .shell(
            &world.outside(),
            "ip addr add 172.30.0.1/32 dev lo; ip route add 10.68.48.0/22 via 203.0.113.1",
        )
        .ok();
    cluster.sh(0, "ip route add 172.30.0.1 via 203.0.113.250");
    assert_has(
        &world
            .shell(&world.outside(), "ping -c1 -W3 -I 172.30.0.1 10.68.48.1")
            .ok(),
        &["1 received"],
    );
}
