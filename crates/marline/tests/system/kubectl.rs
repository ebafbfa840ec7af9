//! Real kubectl against the embedded API.

use marline_testbed::cluster::Cluster;
use marline_testbed::process::assert_has;
use marline_testbed::{Run, World, eventually};
use serde_json::{Value, json};

tests! {
    "kubectl" => [
        kubectl_reads_tables_watches_and_descriptions,
        kubectl_writes_in_every_way,
        server_side_apply_tracks_appliers,
    ],
}

const WEB: &str = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec:\n  type: \
                   NodePort\n  selector: {app: web}\n  ports: [{name: a, port: 80}, {name: b, \
                   port: 81}]\n";

fn kubectl_reads_tables_watches_and_descriptions(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let pod = cluster.pod(0, "web", "app=web");
    let watch = world.start("watch", cluster.on(0, "exec kubectl get services -w"));
    eventually(true, || watch.log().contains("kubernetes"));
    cluster.sh(
        0,
        "kubectl expose pod web --port 80 --target-port web --labels tier=front",
    );
    eventually(true, || watch.log().contains("web "));
    each_listing_has_its_columns(&cluster, &pod.port().to_string());
    assert_eq!(
        cluster.sh(
            0,
            "kubectl get services -o name -l 'tier in (front,back)' --chunk-size 1"
        ),
        "service/web"
    );
    assert_eq!(
        cluster.sh(
            0,
            "kubectl get services -o name --field-selector metadata.name!=web"
        ),
        "service/kubernetes"
    );
    world.write(
        "d.yaml",
        "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: a}\n",
    );
    for arguments in [
        "get deployments",
        "apply -f d.yaml",
        "create deployment a --image b",
        "logs web",
    ] {
        cluster
            .on(0, &format!("kubectl {arguments}"))
            .fails_with(&["marline run"]);
    }
}

fn each_listing_has_its_columns(cluster: &Cluster, endpoint: &str) {
    for (arguments, words) in [
        (
            "get services -o wide",
            &["CLUSTER-IP", "10.96.0.1", "80/TCP", "app=web"][..],
        ),
        ("get all -A", &["pod/web", "service/web", "Running"]),
        (
            "get nodes -o wide",
            &["Ready", "10.68.48.11", "203.0.113.11"],
        ),
        ("get endpoints,endpointslices", &[endpoint, "IPv4"]),
        (
            "get addresspools,addressblocks",
            &["192.168.0.0/16", "/26", "n1"],
        ),
        (
            "get servicecidr,ipaddress",
            &["10.96.0.0/12", "services/default/web"],
        ),
        (
            "get pods --sort-by .status.podIP --show-labels",
            &["app=web"],
        ),
        ("describe service web", &[endpoint]),
        (
            "describe pod/web node/n1 namespace/default addresspool/default-ipv4",
            &["Running", "InternalIP", "Active", "Block Size"],
        ),
        ("version", &["marline"]),
    ] {
        assert_has(&cluster.sh(0, &format!("kubectl {arguments}")), words);
    }
}

fn kubectl_writes_in_every_way(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let spec = || cluster.api.get("Service", "web")["spec"].take();
    world.write("web.yaml", WEB);
    world.write(
        "changed.yaml",
        WEB.replace("{name: b, port: 81}", "{name: c, port: 82}"),
    );
    assert_eq!(
        cluster.sh(
            0,
            "kubectl apply -f web.yaml; kubectl apply -f web.yaml; kubectl diff -f web.yaml"
        ),
        "service/web created\nservice/web unchanged"
    );
    let first = spec();
    cluster
        .on(0, "kubectl diff -f changed.yaml")
        .fails_with(&["+    port: 82"]);
    cluster.sh(0, "kubectl apply -f changed.yaml");
    assert_eq!(
        (
            &spec()["ports"][0],
            &spec()["ports"][1]["port"],
            &spec()["clusterIP"]
        ),
        (&first["ports"][0], &json!(82), &first["clusterIP"])
    );
    edits_and_patches_take_effect(&cluster, &first);
    deletions_free_the_node_port(&cluster);
}

/// `first` is the spec that the Service was created with.
fn edits_and_patches_take_effect(cluster: &Cluster, first: &Value) {
    let spec = || cluster.api.get("Service", "web")["spec"].take();
    let changes = r#"
        kubectl replace -f web.yaml
        kubectl label service web a=b; kubectl annotate service web c=d
        kubectl patch service web -p '{"spec":{"ports":[{"port":80,"targetPort":1}]}}'
        kubectl patch service web --type merge -p '{"spec":{"sessionAffinity":"ClientIP"}}'
        kubectl patch service web --type json -p '[{"op":"remove","path":"/spec/ports/1"}]'
        KUBE_EDITOR='sed -i /app:/s/web/other/' kubectl edit service web
        kubectl wait --for 'jsonpath={.metadata.labels.a}=b' service/web"#;
    cluster.sh(0, changes);
    cluster.sh(
        0,
        "kubectl get services -l a=b -o yaml | tee list.yaml | kubectl apply -f -; grep -q 'kind: \
         List' list.yaml",
    );
    assert_eq!(
        spec()["ports"],
        json!([{
            "name": "a",
            "port": 80,
            "targetPort": 1,
            "protocol": "TCP",
            "nodePort": first["ports"][0]["nodePort"],
        }])
    );
    assert_eq!(
        (&spec()["selector"]["app"], &spec()["sessionAffinity"]),
        (&json!("other"), &json!("ClientIP"))
    );
    cluster
        .on(
            0,
            r#"kubectl patch service web -p '{"spec":{"clusterIP":"10.96.9.9"}}'"#,
        )
        .fails_with(&["may not change once set"]);
    cluster
        .on(0, "sed s/selector/selectr/ web.yaml | kubectl apply -f -")
        .fails_with(&["unknown field \"spec.selectr\""]);
}

fn deletions_free_the_node_port(cluster: &Cluster) {
    cluster.sh(
        0,
        "kubectl create namespace other; kubectl -n other create -f web.yaml; kubectl -n other \
         create service nodeport np --tcp 80:8080 --node-port 30007",
    );
    assert_eq!(
        cluster.api.get("Service", "other/np")["spec"]["ports"],
        json!([{
            "name": "80-8080",
            "port": 80,
            "targetPort": 8080,
            "protocol": "TCP",
            "nodePort": 30007,
        }])
    );
    cluster.sh(
        0,
        "kubectl delete namespace other; kubectl delete -f web.yaml; kubectl create service \
         nodeport again --tcp 80 --node-port 30007",
    );
    assert_eq!(
        (
            cluster.api.list("Service", "other").len(),
            cluster.api.list("IPAddress", "").len()
        ),
        (0, 2)
    );
}

fn server_side_apply_tracks_appliers(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    world.write("web.yaml", WEB);
    cluster.sh(
        0,
        "kubectl apply -f web.yaml; kubectl apply --server-side -f web.yaml; sed 's/, {name: b, \
         port: 81}//' web.yaml | kubectl apply --server-side -f -",
    );
    assert_eq!(
        cluster.api.get("Service", "web")["spec"]["ports"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    let other = "sed s/NodePort/LoadBalancer/ web.yaml | kubectl apply --server-side \
                 --field-manager other -f -";
    cluster
        .on(0, other)
        .fails_with(&["conflict with \"kubectl\"", ".spec.type"]);
    cluster.sh(0, &format!("{other} --force-conflicts"));
    assert_eq!(
        cluster.api.get("Service", "web")["spec"]["type"],
        "LoadBalancer"
    );
}
