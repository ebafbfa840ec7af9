//! Serves the shipped CRDs and one more, which no code knows.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use http::{Method, Request, header};
use http_body_util::{BodyExt, Full};
use marline_yaml::Limits;
use serde_json::{Value, json};

use super::{Api, answer};
use crate::crd::CRDS;
use crate::credentials::Credentials;
use crate::kind::Kinds;
use crate::registry::Settings;
use crate::schema::Zeroed;
use crate::store::{Disk, Store};

const UPLINKS: &str = "/apis/example.org/v1/uplinks";
const UPLINK: &str = "/apis/example.org/v1/uplinks/a";
const POOLS: &str = "/apis/marline.dev/v1alpha1/addresspools";

struct Client {
    api: Arc<Api>,
    authorization: String,
}

impl Client {
    fn start(folder: &Path) -> Client {
        let kinds = Kinds::with_crds(&[CRDS, include_str!("example_crd.yaml")].join("---\n"));
        let (disk, state) = Disk::open(&folder.join("store"), kinds.unwrap()).unwrap();
        let store = Store::start(disk, state, File::open(folder).unwrap()).unwrap();
        let credentials = Credentials::load_or_create(&folder.join("credentials")).unwrap();
        let settings = Settings {
            service_ranges: Vec::new(),
            external_assignment: false,
            advertised: "192.0.2.1:6443".parse().unwrap(),
        };
        let kubeconfig = credentials.kubeconfig(settings.advertised);
        let kubeconfig = &marline_yaml::parse(&kubeconfig, Limits::FILE).unwrap()[0].value;
        Client {
            authorization: format!("Bearer {}", kubeconfig["users"][0]["user"]["token"].text()),
            api: Arc::new(Api::new(store, credentials, settings)),
        }
    }

    async fn send(&self, request: http::request::Builder, body: &Value) -> Value {
        let body = Full::from(body.to_string()).map_err(|never| match never {});
        let request = request.header(header::AUTHORIZATION, &self.authorization);
        let response = answer(self.api.clone(), request.body(body.boxed_unsync()).unwrap()).await;
        let bytes = response.into_body().collect().await.unwrap().to_bytes();
        serde_json::from_slice(&bytes).unwrap()
    }

    async fn get(&self, path: &str) -> Value {
        self.send(Request::get(path), &Value::Null).await
    }

    async fn table(&self, path: &str) -> Value {
        let request = Request::get(path).header(header::ACCEPT, "application/json;as=Table");
        self.send(request, &Value::Null).await
    }

    async fn create(&self, collection: &str, mut object: Value) -> Value {
        object["metadata"] = json!({"name": "a"});
        self.send(Request::post(collection), &object).await
    }

    async fn patch(&self, path: &str, patch: Value) -> Value {
        let request = Request::builder()
            .method(Method::PATCH)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/merge-patch+json");
        self.send(request, &patch).await
    }
}

/// Each cause of a refusal, as its field and its reason.
fn causes(status: &Value) -> Vec<String> {
    let describe = |cause: &Value| {
        let reason = cause["reason"].text().trim_start_matches("FieldValue");
        format!("{} {reason}", cause["field"].text())
    };
    status["details"]["causes"]
        .items()
        .iter()
        .map(describe)
        .collect()
}

#[tokio::test]
async fn a_crd_is_discovered() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::start(folder.path());
    assert!(
        client
            .get("/apis")
            .await
            .to_string()
            .contains("example.org/v1")
    );
    let resources = &client.get("/apis/example.org/v1").await["resources"];
    assert_eq!(resources[0]["kind"], "Uplink");
    assert_eq!(resources[0]["namespaced"], false);
    assert_eq!(resources[0]["shortNames"], json!(["ul"]));
    assert_eq!(resources[0]["categories"], json!(["links"]));
    assert_eq!(resources[1]["name"], "uplinks/status");
}

#[tokio::test]
async fn a_custom_object_is_pruned_defaulted_and_kept_across_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let spec = json!({"gateway": "10.0.0.1", "routes": [{"cidr": "10.1.0.0/16"}], "unknown": 1});
    let created = Client::start(folder.path())
        .create(UPLINKS, json!({"spec": spec}))
        .await;
    let routes = json!([{"cidr": "10.1.0.0/16", "metric": 100}]);
    assert_eq!(
        created["spec"],
        json!({"gateway": "10.0.0.1", "mtu": 1500, "routes": routes})
    );
    assert_eq!(Client::start(folder.path()).get(UPLINK).await, created);
}

#[tokio::test]
async fn a_custom_object_is_validated_by_its_schema() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::start(folder.path());
    assert_eq!(
        causes(&client.create(UPLINKS, json!({})).await),
        ["spec Required"]
    );
    let created = client
        .create(UPLINKS, json!({"spec": {"gateway": "fd00::1"}}))
        .await;
    assert_eq!(causes(&created), ["spec.gateway Invalid"]);
    client
        .create(UPLINKS, json!({"spec": {"gateway": "10.0.0.1"}}))
        .await;
    let route = |third: u8| json!({"cidr": format!("10.0.{third}.0/24")});
    for (field, value, cause) in [
        ("gateway", json!("10.0.0.2"), "spec.gateway Invalid"),
        ("gateway", json!(null), "spec.gateway Required"),
        ("mtu", json!(1279), "spec.mtu Invalid"),
        ("mtu", json!(9001), "spec.mtu Invalid"),
        ("mode", json!("Off"), "spec.mode NotSupported"),
        ("device", json!("e"), "spec.device Invalid"),
        ("device", json!("ETH0"), "spec.device Invalid"),
        ("device", json!("e".repeat(16)), "spec.device TooLong"),
        ("routes", json!([]), "spec.routes Invalid"),
        ("routes", json!([0, 1, 2].map(route)), "spec.routes TooMany"),
        (
            "routes",
            json!([1, 1].map(route)),
            "spec.routes[1] Duplicate",
        ),
        (
            "routes",
            json!([{"cidr": "10"}]),
            "spec.routes[0].cidr Invalid",
        ),
    ] {
        let status = client.patch(UPLINK, json!({"spec": {field: value}})).await;
        assert_eq!(causes(&status), [cause], "{status}");
    }
    let status = client.patch(UPLINK, json!({"spec": {"mtu": "1500"}})).await;
    assert!(
        status["message"].text().contains("spec.mtu: expected"),
        "{status}"
    );
}

#[tokio::test]
async fn only_the_status_subresource_writes_the_status() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::start(folder.path());
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let created = client
        .create(
            UPLINKS,
            json!({"spec": {"gateway": "10.0.0.1"}, "status": ready}),
        )
        .await;
    assert_eq!(created.get("status"), None);

    let all = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"mtu": 9000}, "status": ready});
    let written = client.patch(&format!("{UPLINK}/status"), all).await;
    assert_eq!(written["status"], ready);
    assert_eq!(written["spec"], created["spec"]);
    assert_eq!(written["metadata"].get("labels"), None);
    assert_eq!(written["metadata"]["generation"], 1);

    let written = client
        .patch(UPLINK, json!({"spec": {"mtu": 9000}, "status": null}))
        .await;
    assert_eq!(written["status"], ready);
    assert_eq!(written["metadata"]["generation"], 2);

    let table = client.table(UPLINKS).await;
    assert_eq!(
        table["rows"][0]["cells"],
        json!(["a", "10.0.0.1", "True", "<none>"])
    );
    assert_eq!(table["columnDefinitions"][3]["priority"], 1);
}

#[tokio::test]
async fn a_pool_comes_back_as_written_and_prints_its_defaults() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::start(folder.path());
    let refused = client
        .create(POOLS, json!({"spec": {"cidr": "10.1.0.0"}}))
        .await;
    assert_eq!(causes(&refused), ["spec.cidr Invalid"]);
    let spec = json!({"cidr": "10.1.0.0/16"});
    assert_eq!(
        client.create(POOLS, json!({"spec": spec})).await["spec"],
        spec
    );
    let table = client.table(POOLS).await;
    assert_eq!(
        table["rows"][0]["cells"].items()[..6],
        ["a", "10.1.0.0/16", "<none>", "true", "true", "false"]
    );
    let patch = json!({"spec": {"cidr": "10.2.0.0/16", "blockSize": 28}});
    let refused = client.patch(&format!("{POOLS}/a"), patch).await;
    assert_eq!(
        causes(&refused),
        ["spec.cidr Invalid", "spec.blockSize Invalid"]
    );
}
