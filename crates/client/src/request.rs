//! Single requests.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::BodyExt;
use kube::client::Body;
use marline_model::objects::Name;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::error::{ApiError, root_cause};
use crate::kinds::{Kind, Object};

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const USER_AGENT: &str = concat!("marline/", env!("CARGO_PKG_VERSION"));
const JSON: &str = "application/json";

/// The API's answer, to be awaited.
pub type Reply<'a, T> = Pin<Box<dyn Future<Output = Result<T, ApiError>> + Send + 'a>>;

#[derive(Clone)]
pub struct Client {
    pub(crate) kube: kube::Client,
    pub(crate) server: http::Uri,
    /// Notified when a watch that had failed is open again.
    pub(crate) reconnected: Arc<Notify>,
}

impl Client {
    pub fn server(&self) -> &http::Uri {
        &self.server
    }

    pub fn default_namespace(&self) -> &str {
        self.kube.default_namespace()
    }

    pub(crate) fn unreachable(&self, cause: impl ToString) -> ApiError {
        ApiError::Unreachable {
            server: self.server.to_string(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn timed_out(&self) -> ApiError {
        self.unreachable("no answer in time")
    }

    /// Returns once the head of a successful answer has come.
    async fn open(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<Response<Body>, ApiError> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::ACCEPT, JSON)
            .header(header::USER_AGENT, USER_AGENT)
            .body(body.into())
            .map_err(|error| self.unreachable(error))?;
        let response = timeout(REQUEST_TIMEOUT, self.kube.send(request))
            .await
            .map_err(|_| self.timed_out())?
            .map_err(|error| self.unreachable(root_cause(&error)))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        let body = self.read(response.into_body()).await?;
        Err(ApiError::from_status(status.as_u16(), &body, retry_after))
    }

    async fn read(&self, body: Body) -> Result<Bytes, ApiError> {
        let whole = timeout(REQUEST_TIMEOUT, body.collect())
            .await
            .map_err(|_| self.timed_out())?
            .map_err(|error| self.unreachable(root_cause(&error)))?;
        Ok(whole.to_bytes())
    }

    /// A GET whose body the caller reads as it comes.
    pub(crate) async fn stream(&self, path: &str) -> Result<Body, ApiError> {
        let response = self.open(Method::GET, path, JSON, Vec::new()).await?;
        Ok(response.into_body())
    }

    pub fn fetch<'a>(&'a self, path: &'a str) -> Reply<'a, Bytes> {
        Box::pin(async move { self.read(self.stream(path).await?).await })
    }

    pub fn send<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        content_type: &'a str,
        body: &'a Value,
    ) -> Reply<'a, Value> {
        Box::pin(async move {
            let body = serde_json::to_vec(body)?;
            let response = self.open(method, path, content_type, body).await?;
            Ok(serde_json::from_slice(
                &self.read(response.into_body()).await?,
            )?)
        })
    }

    pub async fn get<K: Kind>(&self, name: &Name) -> Result<Option<Object<K::Slim>>, ApiError> {
        match self.fetch(&K::path(name)).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            body => Ok(Some(Object::decode::<K>(serde_json::from_slice(&body?)?)?)),
        }
    }

    /// `object` needs no `apiVersion` or `kind`.
    pub fn create<K: Kind>(&self, mut object: Value) -> Reply<'_, Value> {
        object["apiVersion"] = K::API_VERSION.into();
        object["kind"] = K::KIND.into();
        let path = K::collection(object["metadata"]["namespace"].as_str().unwrap_or_default());
        self.post(path, object)
    }

    fn post(&self, path: String, object: Value) -> Reply<'_, Value> {
        Box::pin(async move { self.send(Method::POST, &path, JSON, &object).await })
    }

    /// A JSON merge patch. A `metadata.resourceVersion` in it makes it conditional.
    pub fn merge<'a>(&'a self, path: &'a str, patch: &'a Value) -> Reply<'a, Value> {
        self.send(Method::PATCH, path, "application/merge-patch+json", patch)
    }

    /// A strategic merge patch, which merges lists by their keys instead of replacing them.
    pub fn merge_lists<'a>(&'a self, path: &'a str, patch: &'a Value) -> Reply<'a, Value> {
        let content_type = "application/strategic-merge-patch+json";
        self.send(Method::PATCH, path, content_type, patch)
    }

    pub fn replace<'a>(&'a self, path: &'a str, object: &'a Value) -> Reply<'a, Value> {
        self.send(Method::PUT, path, JSON, object)
    }

    /// Deletes that very object, not a later one of its name. One that is gone is no error.
    pub fn delete<K: Kind>(
        &self,
        name: &Name,
        uid: &str,
        version: Option<&str>,
        grace_seconds: u64,
    ) -> Reply<'_, ()> {
        self.delete_at(K::path(name), uid, version, grace_seconds)
    }

    fn delete_at(
        &self,
        path: String,
        uid: &str,
        version: Option<&str>,
        grace_seconds: u64,
    ) -> Reply<'_, ()> {
        let options = json!({
            "gracePeriodSeconds": grace_seconds,
            "preconditions": {"uid": uid, "resourceVersion": version},
        });
        Box::pin(async move {
            match self.send(Method::DELETE, &path, JSON, &options).await {
                Err(error) if error.code() != Some(404) => Err(error),
                _ => Ok(()),
            }
        })
    }
}
