//! `marline tenant`, where the two clusters disagree.

use marline_testbed::api::{Api, JSON, path};
use marline_testbed::kubernetes::ControlPlane;
use marline_testbed::objects::{endpoint, object, service, slice};
use marline_testbed::process::assert_has;
use marline_testbed::{Daemon, PRIVATE, Run, World, eventually};
use serde_json::{Value, json};

use crate::tenant::{counterpart, delegate};

tests! {
    "kube-apiserver etcd" => [a_real_tenant_gets_only_what_it_can_store],
    "" => [an_embedded_tenants_service_stays_delegated, a_name_is_for_one_cluster],
}

const EXTERNAL: &str = "--service-cidr 10.200.0.0/24,fd00:9::/108 --cluster-ip-assignment external";

fn delegate_embedded(world: &World) -> Daemon {
    let host = world.host("n1", 11);
    delegate(
        world,
        &host,
        "red",
        "red/kubeconfig-peers",
        "super/kubeconfig-peers",
        9441,
    )
}

fn assigned(api: &Api, name: &str) -> Value {
    eventually(true, || {
        api.get("Service", name)["metadata"]["annotations"]["marline.dev/super-service"].is_string()
    });
    api.get("Service", name)
}

fn a_real_tenant_gets_only_what_it_can_store(world: &World) {
    let (upper_daemon, upper) = crate::api::start(
        world,
        "super",
        10,
        "--service-cidr fd00:2::/108,10.96.0.0/12",
    );
    let flags = "--service-cluster-ip-range 10.200.0.0/24";
    let tenant = ControlPlane::start(world, &world.host("red", 21), PRIVATE.v4(21), false, flags);
    let at_port = |name| {
        service(
            name,
            json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": 30001}]}),
        )
    };
    tenant.api.create(&at_port("older"));
    let line = format!(
        "exec marline tenant --name red --tenant-kubeconfig {} --super-kubeconfig \
         super/kubeconfig-peers --listen 10.68.48.11:9441 --orphan-grace 5m",
        tenant.kubeconfig("admin")
    );
    let daemon = world.start("red", world.shell(&world.host("n1", 11), &line));
    eventually(true, || daemon.log().contains("default/older"));
    assert_has(
        &tenant.api.try_create(&at_port("clash")).1.to_string(),
        &["default/older has node port 30001"],
    );

    for (name, policy) in [("plain", Value::Null), ("either", "PreferDualStack".into())] {
        let wanted = service(name, json!({"ipFamilyPolicy": policy}));
        let stored = tenant.api.create(&wanted);
        assert_eq!(stored["spec"]["ipFamilies"], json!(["IPv4"]));
        tenant.api.ok("PUT", &path("Service", name), JSON, &wanted);
        assert_eq!(
            counterpart(&upper, &stored)["spec"]["clusterIPs"],
            stored["spec"]["clusterIPs"]
        );
    }

    let mut retried = service("retried", json!({}));
    retried["metadata"]["labels"] = json!({"not a label": ""});
    assert_eq!(tenant.api.try_create(&retried).0, 422);
    let uids = || {
        upper
            .list("Service", "tenant-red")
            .iter()
            .map(|one| one["metadata"]["uid"].clone())
            .collect::<Vec<_>>()
    };
    let first = uids();
    tenant.api.create(&service("retried", json!({})));
    assert_eq!((first.len(), uids()), (3, first));

    drop(upper_daemon);
    let labels = json!({"metadata": {"labels": {"edited": "meanwhile"}}});
    tenant.api.patch("Service", "plain", labels);
}

fn an_embedded_tenants_service_stays_delegated(world: &World) {
    let (_upper, upper) = crate::api::start(world, "super", 10, "");
    let (_tenant, api) = crate::api::start(world, "red", 21, EXTERNAL);
    let daemon = delegate_embedded(world);
    let wanted = service("web", json!({"ipFamilyPolicy": "PreferDualStack"}));
    api.create(&wanted);
    let web = assigned(&api, "web");
    let first = counterpart(&upper, &web);
    assert_eq!(web["spec"]["clusterIPs"], first["spec"]["clusterIPs"]);
    api.ok("PUT", &path("Service", "web"), JSON, &wanted);
    assert_eq!(
        counterpart(&upper, &assigned(&api, "web"))["metadata"]["uid"],
        first["metadata"]["uid"]
    );

    api.patch(
        "Service",
        "web",
        json!({"spec": {"ipFamilyPolicy": "PreferDualStack"}}),
    );
    eventually(json!(["IPv4"]), || {
        api.get("Service", "web")["spec"]["ipFamilies"].take()
    });

    api.create(&service(
        "named",
        json!({"clusterIP": "10.96.0.50", "ipFamilyPolicy": "PreferDualStack"}),
    ));
    assert_eq!(
        counterpart(&upper, &assigned(&api, "named"))["spec"]["clusterIP"],
        "10.96.0.50"
    );

    // The super cluster refuses the change, and the endpoints still follow.
    let at_port =
        json!({"type": "NodePort", "ports": [{"name": "tcp", "port": 80, "nodePort": 30001}]});
    upper.create(&service("holder", at_port.clone()));
    api.patch("Service", "web", json!({"spec": at_port}));
    eventually(true, || daemon.log().contains("already allocated"));
    for last in [1, 2] {
        api.put(&slice("web", &[endpoint([192, 168, 0, last].into(), "n1")]));
        eventually(json!(format!("192.168.0.{last}")), || {
            json!(upper.list("EndpointSlice", "tenant-red"))[0]["endpoints"][0]["addresses"][0]
                .clone()
        });
    }
}

fn a_name_is_for_one_cluster(world: &World) {
    let (_upper, upper) = crate::api::start(world, "super", 10, "");
    let _tenants = [("red", 21), ("blue", 22)]
        .map(|(name, last)| crate::api::start(world, name, last, EXTERNAL));
    let _daemon = delegate_embedded(world);
    upper.create(&object("Namespace", "tenant-taken", Value::Null));
    for (name, words) in [
        ("red", "belongs to another cluster"),
        ("taken", "is not this tenant's"),
    ] {
        let line = format!(
            "marline tenant --name {name} --tenant-kubeconfig blue/kubeconfig-peers \
             --super-kubeconfig super/kubeconfig-peers"
        );
        world.shell(&world.switch, &line).fails_with(&[words]);
    }
}
