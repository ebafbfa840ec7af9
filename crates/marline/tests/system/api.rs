//! The embedded API's controllers and watches.

use std::net::Ipv4Addr;

use marline_testbed::api::{Api, JSON, collection, next_chunk, path};
use marline_testbed::objects::{self, object, service};
use marline_testbed::{Daemon, World, eventually};
use serde_json::{Value, json};

tests! {
    "" => [
        slices_are_split_hinted_and_follow_their_pods,
        a_service_cidr_grows_the_range_and_stays_while_used,
        a_namespace_waits_for_its_finalizers,
        watches_resume_bookmark_and_expire,
        pages_show_one_moment,
        a_slow_watcher_is_dropped,
        dependents_go_with_their_last_owner,
        applying_a_status_leaves_the_rest_alone,
        a_version_from_the_future_is_refused,
        every_node_port_is_given_out_before_the_range_is_full,
    ],
}

pub fn start(world: &World, name: &str, last: u8, flags: &str) -> (Daemon, Api) {
    let host = world.host(name, last);
    let daemon = world.start(
        name,
        world.shell(
            &host,
            &format!(
                "ulimit -d 300000; exec marline up --api-only --cluster-network priv0 {flags}"
            ),
        ),
    );
    eventually(true, || world.path(name).join("kubeconfig").exists());
    (
        daemon,
        Api::new(&host, &world.path(name).join("kubeconfig")),
    )
}

fn web_slices(api: &Api) -> Vec<Value> {
    api.list("EndpointSlice", "default")
        .into_iter()
        .filter(|slice| slice["metadata"]["generateName"] == "web-")
        .collect::<Vec<_>>()
}

fn slices_are_split_hinted_and_follow_their_pods(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let mut node = object("Node", "a", json!({}));
    node["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": "north"});
    api.create(&node);
    api.create(&service(
        "web",
        json!({
            "selector": {"app": "web"},
            "trafficDistribution": "PreferSameNode",
            "ports": [{"port": 80, "targetPort": "web"}],
        }),
    ));
    for number in 0..250 {
        let mut pod = objects::pod(&format!("p{number}"), "a", "app=web");
        pod["status"] =
            objects::running(&[Ipv4Addr::new(10, 1, 0, number).into()])["status"].take();
        pod["metadata"]["finalizers"] = json!(["test.invalid/hold"]);
        api.create(&pod);
    }
    let before = web_slices(&api);
    let mut sizes: Vec<_> = before
        .iter()
        .map(|slice| slice["endpoints"].as_array().unwrap().len())
        .collect();
    sizes.sort();
    assert_eq!(
        (sizes, &before[0]["ports"][0]["port"]),
        (vec![50, 100, 100], &json!(8080))
    );
    assert_eq!(
        before[0]["endpoints"][0]["hints"],
        json!({"forZones": [{"name": "north"}], "forNodes": [{"name": "a"}]})
    );

    a_terminating_pod_changes_one_slice(&api, &before);
    api.delete("Service", "web");
    assert_eq!(
        (web_slices(&api).len(), api.get("Endpoints", "web")),
        (0, Value::Null)
    );
}

fn a_terminating_pod_changes_one_slice(api: &Api, before: &[Value]) {
    api.delete("Pod", "p7");
    let changed: Vec<_> = web_slices(api)
        .into_iter()
        .filter(|slice| !before.contains(slice))
        .collect();
    let [changed] = &changed[..] else {
        panic!("{} slices changed", changed.len())
    };
    let endpoint = changed["endpoints"]
        .as_array()
        .unwrap()
        .iter()
        .find(|endpoint| endpoint["targetRef"]["name"] == "p7")
        .unwrap();
    assert_eq!(
        endpoint["conditions"],
        json!({"ready": false, "serving": true, "terminating": true})
    );
    assert_eq!(
        api.get("Endpoints", "web")["subsets"][0]["addresses"]
            .as_array()
            .unwrap()
            .len(),
        249
    );
}

fn a_service_cidr_grows_the_range_and_stays_while_used(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "--service-cidr 10.96.0.0/29");
    for number in 0..5 {
        api.create(&service(&format!("s{number}"), json!({})));
    }
    assert_eq!(
        api.try_create(&service("more", json!({}))).1["message"],
        "Internal error occurred: failed to allocate a serviceIP: range is full"
    );
    api.create(&object(
        "ServiceCIDR",
        "extra",
        json!({"cidrs": ["10.97.0.0/24"]}),
    ));
    let address = api.create(&service("more", json!({})))["spec"]["clusterIP"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(address.starts_with("10.97.0."));
    api.delete("IPAddress", &address);
    api.delete("ServiceCIDR", "extra");
    assert_eq!(
        api.get("IPAddress", &address)["spec"]["parentRef"]["name"],
        "more"
    );
    assert_eq!(
        api.get("ServiceCIDR", "extra")["status"]["conditions"][0]["reason"],
        "Terminating"
    );
    api.delete("Service", "more");
    assert_eq!(api.get("ServiceCIDR", "extra"), Value::Null);
}

fn a_namespace_waits_for_its_finalizers(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    api.create(&object("Namespace", "a", json!({})));
    api.create(&service("a/plain", json!({"selector": {"app": "x"}})));
    api.create(&service("a/held", json!({})));
    api.patch(
        "Service",
        "a/held",
        json!({"metadata": {"finalizers": ["test.invalid/hold"]}}),
    );
    api.delete("Namespace", "a");
    assert_eq!(
        (
            &api.get("Namespace", "a")["status"]["phase"],
            api.list("Service", "a").len()
        ),
        (&json!("Terminating"), 1)
    );
    assert_eq!(api.try_create(&service("a/new", json!({}))).0, 403);
    api.patch(
        "Service",
        "a/held",
        json!({"metadata": {"finalizers": null}}),
    );
    assert_eq!(
        (
            api.get("Namespace", "a"),
            api.list("EndpointSlice", "a").len()
        ),
        (Value::Null, 0)
    );
}

/// All events of a watch that ends by itself.
fn events(mut stream: marline_testbed::api::Stream) -> Vec<Value> {
    let bytes: Vec<u8> = std::iter::repeat_with(|| next_chunk(&mut stream).unwrap())
        .take_while(|chunk| !chunk.is_empty())
        .flatten()
        .collect();
    serde_json::Deserializer::from_slice(&bytes)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn watch(api: &Api, version: &Value, more: &str) -> marline_testbed::api::Stream {
    api.stream(&format!(
        "{}?watch=1&resourceVersion={}&{more}",
        collection("Service", "default"),
        version.as_str().unwrap()
    ))
    .1
}

fn annotate_heavily(api: &Api, times: usize) {
    for round in 0..times {
        api.patch(
            "Service",
            "a",
            json!({"metadata": {"annotations": {"a": format!("{round}{}", "x".repeat(200_000))}}}),
        );
    }
}

fn watches_resume_bookmark_and_expire(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let version = api.create(&service("a", json!({})))["metadata"]["resourceVersion"].take();
    for labels in [json!({"x": "1"}), json!({"y": "1"}), json!({"x": null})] {
        api.patch("Service", "a", json!({"metadata": {"labels": labels}}));
    }
    let seen = events(watch(
        &api,
        &version,
        "labelSelector=x&allowWatchBookmarks=true&timeoutSeconds=1",
    ));
    assert_eq!(
        seen.iter().map(|event| &event["type"]).collect::<Vec<_>>(),
        ["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]
    );
    annotate_heavily(&api, 50);
    assert_eq!(events(watch(&api, &version, ""))[0]["object"]["code"], 410);
}

fn pages_show_one_moment(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    for name in ["a", "b", "c"].iter() {
        api.create(&service(name, json!({})));
    }
    let page = |query: &str| {
        api.ok(
            "GET",
            &format!("{}?limit=2&{query}", collection("Service", "default")),
            JSON,
            &Value::Null,
        )
    };
    let first = page("");
    api.delete("Service", "c");
    api.create(&service("d", json!({})));
    let second = page(&format!(
        "continue={}",
        first["metadata"]["continue"].as_str().unwrap()
    ));
    let names: Vec<_> = [&first, &second]
        .into_iter()
        .flat_map(|page| page["items"].as_array().unwrap())
        .map(|item| &item["metadata"]["name"])
        .collect();
    assert_eq!(names, ["a", "b", "c", "kubernetes"]);
}

fn a_slow_watcher_is_dropped(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let unread = watch(
        &api,
        &api.create(&service("a", json!({})))["metadata"]["resourceVersion"],
        "",
    );
    annotate_heavily(&api, 250);
    let seen = events(unread);
    assert!(
        seen.len() < 250 && seen.last().unwrap()["object"]["code"] == 410,
        "{} events",
        seen.len()
    );
}

fn a_version_from_the_future_is_refused(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    for place in [
        collection("Service", "default"),
        path("Service", "kubernetes"),
    ] {
        let (code, status) = api.send(
            "GET",
            &format!("{place}?resourceVersion=999999"),
            JSON,
            &Value::Null,
        );
        assert_eq!(
            (code, &status["details"]["causes"][0]["reason"]),
            (504, &json!("ResourceVersionTooLarge"))
        );
    }
}

fn dependents_go_with_their_last_owner(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let [a, b, c] = ["a", "b", "c"].map(|name| {
        let uid = api.create(&service(name, json!({})))["metadata"]["uid"].take();
        json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": uid})
    });
    for (name, owners) in [
        ("one", json!([a])),
        ("two", json!([a, b])),
        ("kept", json!([c])),
    ] {
        let mut slice = objects::slice(name, &[]);
        slice["metadata"]["ownerReferences"] = owners;
        api.create(&slice);
    }
    let exist =
        || ["one-4", "two-4", "kept-4"].map(|name| !api.get("EndpointSlice", name).is_null());
    api.delete("Service", "a");
    assert_eq!(exist(), [false, true, true]);
    api.delete("Service", "b");
    api.ok(
        "DELETE",
        &path("Service", "c"),
        JSON,
        &json!({"propagationPolicy": "Orphan"}),
    );
    assert_eq!(exist(), [false, false, true]);
    assert_eq!(
        api.get("EndpointSlice", "kept-4")["metadata"]["ownerReferences"],
        Value::Null
    );
}

fn applying_a_status_leaves_the_rest_alone(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let apply = |part: &str, body: &Value| {
        let place = format!("{}{part}?fieldManager=one", path("Service", "a"));
        api.ok("PATCH", &place, "application/apply-patch+yaml", body)
    };
    let (mut main, mut status) = (
        service("a", json!({"type": "LoadBalancer"})),
        object("Service", "a", Value::Null),
    );
    main["metadata"]["labels"] = json!({"a": "b"});
    status["status"] = json!({"loadBalancer": {"ingress": [{"hostname": "a.example"}]}});
    apply("", &main);
    assert_eq!(
        apply("/status", &status)["metadata"]["labels"],
        main["metadata"]["labels"]
    );
    assert_eq!(apply("", &main)["status"], status["status"]);
}

fn every_node_port_is_given_out_before_the_range_is_full(world: &World) {
    let (_daemon, api) = start(world, "n1", 11, "");
    let with_ports = |name: &str, count: u16| {
        let ports: Vec<_> = (1..=count)
            .map(|port| json!({"name": format!("p{port}"), "port": port}))
            .collect();
        service(name, json!({"type": "NodePort", "ports": ports}))
    };
    let mut given = Vec::new();
    for number in 0..16 {
        let stored = api.create(&with_ports(&format!("s{number}"), 173));
        given.extend(
            stored["spec"]["ports"]
                .as_array()
                .unwrap()
                .iter()
                .map(|port| port["nodePort"].as_u64().unwrap()),
        );
    }
    let static_band = 86;
    assert!(
        given[..given.len() - static_band]
            .iter()
            .all(|port| *port >= 30_086)
    );
    given.sort();
    assert_eq!(given, (30_000..=32_767).collect::<Vec<_>>());
    let (code, status) = api.try_create(&with_ports("more", 1));
    assert_eq!(
        (
            code,
            status["message"]
                .as_str()
                .unwrap()
                .ends_with("range is full")
        ),
        (500, true),
        "{status}"
    );
}
