//! Makes sure that the tenant assigns no address itself, before any range is mirrored.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use http::Method;
use marline_apiserver::tls::Authority;
use marline_client::kinds::Service;
use marline_client::{ApiError, Kind};
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{Delegate, Error, webhook};

const GROUP: &str = "/apis/admissionregistration.k8s.io/v1";
const NAME: &str = "marline-tenant";
const EFFECT_TIME: Duration = Duration::from_secs(30);

async fn try_a_service(delegate: &Delegate) -> Result<Value, ApiError> {
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"generateName": "marline-probe-"},
        "spec": {"ports": [{"port": 1}]},
    });
    delegate
        .config
        .tenant
        .send(
            Method::POST,
            &format!("{}?dryRun=All", Service::collection("default")),
            "application/json",
            &service,
        )
        .await
}

async fn register(delegate: &Delegate, configuration: &Value) -> Result<Value, ApiError> {
    let path =
        format!("{GROUP}/mutatingwebhookconfigurations/{NAME}?fieldManager=marline&force=true");
    delegate
        .config
        .tenant
        .send(
            Method::PATCH,
            &path,
            "application/apply-patch+yaml",
            configuration,
        )
        .await
}

/// Returns the webhook's configuration, or nothing for an API that leaves assignment to us.
pub async fn start(delegate: &Arc<Delegate>) -> Result<Option<Value>, Error> {
    let config = &delegate.config;
    match config.tenant.fetch(GROUP).await {
        Err(error)
            if error.code() == Some(404)
                && try_a_service(delegate).await?["spec"]["clusterIP"].is_null() =>
        {
            return Ok(None);
        }
        Err(error) if error.code() == Some(404) => {
            return Err(Error::Other(
                "the tenant assigns its own addresses; start it with `marline up \
                 --cluster-ip-assignment external`"
                    .to_owned(),
            ));
        }
        other => other?,
    };
    let listen = config.listen.ok_or_else(|| {
        Error::Other("this tenant needs a webhook; say where with --listen".to_owned())
    })?;
    let base = config
        .webhook_url
        .clone()
        .unwrap_or(format!("https://{listen}"));
    let url = base
        .parse::<http::Uri>()
        .ok()
        .filter(|url| url.scheme_str() == Some("https"));
    let host = url
        .as_ref()
        .and_then(|url| url.host())
        .map(|host| host.trim_matches(['[', ']']))
        .filter(|host| !matches!(*host, "0.0.0.0" | "::"));
    let host = host.ok_or_else(|| {
        Error::Other(format!(
            "the tenant's API server cannot call {base}; give an https:// address with \
             --webhook-url"
        ))
    })?;

    // Only whoever can read the configuration knows the path, and so can have addresses assigned.
    let mut secret = [0; 24];
    SystemRandom::new()
        .fill(&mut secret)
        .map_err(|_| Error::Other("the system gives no random numbers".to_owned()))?;
    let (secret, authority) = (URL_SAFE_NO_PAD.encode(secret), Authority::generate()?);
    let socket = TcpListener::bind(listen)
        .await
        .map_err(|error| Error::Other(format!("cannot listen on {listen}: {error}")))?;
    let (served, path) = (delegate.clone(), Arc::<str>::from(secret.as_str()));
    tokio::spawn(marline_apiserver::listener::serve(
        socket,
        authority.acceptor(vec![host.to_owned()])?,
        move |request| webhook::answer(served.clone(), path.clone(), request),
    ));

    let configuration = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": {"name": NAME},
        "webhooks": [{
            "name": "services.tenant.marline.dev", "admissionReviewVersions": ["v1"],
            "clientConfig": {"url": format!("{}/{secret}", base.trim_end_matches('/')), "caBundle": STANDARD.encode(&authority.certificate)},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE", "UPDATE"]}],
            "failurePolicy": "Fail", "sideEffects": "NoneOnDryRun", "timeoutSeconds": 15,
            // The API server writes this Service as it starts, when no webhook may be reachable.
            "matchConditions": [{"name": "not-the-api", "expression": "!(request.namespace == 'default' && has(object.metadata.name) && object.metadata.name == 'kubernetes')"}],
        }],
    });
    register(delegate, &configuration).await?;
    let started = Instant::now();
    loop {
        let tried = try_a_service(delegate).await;
        if delegate.webhook_called.load(Ordering::Relaxed) {
            return Ok(Some(configuration));
        }
        if started.elapsed() > EFFECT_TIME {
            let cause = tried
                .map_or_else(
                    |error| error.to_string(),
                    |_| "its MutatingAdmissionWebhook plugin may be off".to_owned(),
                )
                .replace(&secret, "...");
            return Err(Error::Other(format!(
                "the tenant's API server does not call the webhook at {base}: {cause}"
            )));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Puts the configuration back if someone changes or deletes it.
pub async fn keep(delegate: &Delegate, configuration: Option<Value>) {
    while let Some(configuration) = &configuration {
        tokio::time::sleep(Duration::from_secs(10)).await;
        if let Err(error) = register(delegate, configuration).await {
            tracing::warn!("cannot check the webhook's registration: {error}");
        }
    }
}
