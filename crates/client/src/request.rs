//! Single requests.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::BodyExt;
use kube::client::Body;
use marline_model::objects::Name;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::kinds::{Kind, Object};

const REQUEST_TIME: Duration = Duration::from_secs(30);
/// Bounds the memory that a list takes while it is decoded.
const PAGE: usize = 1000;

#[derive(Clone)]
pub struct Client {
    pub(crate) kube: kube::Client,
    pub(crate) server: http::Uri,
    /// Told when a watch that had failed is open again.
    pub(crate) returned: std::sync::Arc<tokio::sync::Notify>,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot reach the API at {server}: {cause}")]
    Unreachable { server: String, cause: String },
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        retry_after: Option<Duration>,
    },
    #[error("the API sent something unreadable: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        if let ApiError::Refused { code, .. } = self {
            Some(*code)
        } else {
            None
        }
    }

    pub(crate) fn from_status(code: u16, body: &[u8], retry_after: Option<Duration>) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = status["message"]
            .as_str()
            .map_or_else(|| format!("the API answered {code}"), str::to_owned);
        ApiError::Refused {
            code: status["code"].as_u64().map_or(code, |code| code as u16),
            message,
            retry_after,
        }
    }
}

/// The layers above it only repeat that a request failed.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    let text = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string();
    if text.contains("close_notify") {
        "it closed the connection".to_owned()
    } else {
        text
    }
}

/// Escapes a path segment or a query value.
pub fn escape(text: &str) -> String {
    text.bytes()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                char::from(byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect()
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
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

    /// Returns once the head of a successful answer has come.
    pub(crate) async fn open(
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
            .header(header::ACCEPT, "application/json");
        let request = request
            .header(
                header::USER_AGENT,
                concat!("marline/", env!("CARGO_PKG_VERSION")),
            )
            .body(body.into())
            .map_err(|error| self.unreachable(error))?;
        let answer = tokio::time::timeout(REQUEST_TIME, self.kube.send(request))
            .await
            .map_err(|_| self.unreachable("no answer in time"))?;
        let response = answer.map_err(|error| self.unreachable(root_cause(&error)))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let retry_after = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        Err(ApiError::from_status(
            response.status().as_u16(),
            &self.read(response).await?,
            retry_after,
        ))
    }

    async fn read(&self, response: Response<Body>) -> Result<Bytes, ApiError> {
        let body = tokio::time::timeout(REQUEST_TIME, response.into_body().collect())
            .await
            .map_err(|_| self.unreachable("no answer in time"))?;
        Ok(body
            .map_err(|error| self.unreachable(root_cause(&error)))?
            .to_bytes())
    }

    pub async fn fetch(&self, path: &str) -> Result<Bytes, ApiError> {
        self.read(
            self.open(Method::GET, path, "application/json", Vec::new())
                .await?,
        )
        .await
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Value, ApiError> {
        let response = self
            .open(method, path, content_type, serde_json::to_vec(body)?)
            .await?;
        Ok(serde_json::from_slice(&self.read(response).await?)?)
    }

    pub async fn get<K: Kind>(&self, name: &Name) -> Result<Option<Object<K::Slim>>, ApiError> {
        match self.fetch(&K::path(name)).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            body => Ok(Some(Object::decode::<K>(serde_json::from_slice(&body?)?)?)),
        }
    }

    /// Calls `each` page by page, and returns the version from which to watch.
    pub async fn list_each<K: Kind>(
        &self,
        query: &str,
        mut each: impl FnMut(Object<K::Slim>),
    ) -> Result<String, ApiError> {
        let mut next = String::new();
        loop {
            let body = self
                .fetch(&format!(
                    "{}?limit={PAGE}&continue={}&{query}",
                    K::collection(""),
                    escape(&next)
                ))
                .await?;
            let page: Page = serde_json::from_slice(&body)?;
            for item in page.items.unwrap_or_default() {
                each(Object::decode::<K>(item)?);
            }
            next = page.metadata.r#continue;
            if next.is_empty() {
                return Ok(page.metadata.resource_version);
            }
        }
    }

    pub async fn list<K: Kind>(&self, query: &str) -> Result<Vec<(Name, K::Slim)>, ApiError> {
        let mut all = Vec::new();
        self.list_each::<K>(query, |object| {
            all.extend(object.slim.map(|slim| (object.name, slim)))
        })
        .await?;
        Ok(all)
    }

    /// `object` needs no `apiVersion` or `kind`.
    pub async fn create<K: Kind>(&self, mut object: Value) -> Result<Value, ApiError> {
        (object["apiVersion"], object["kind"]) = (K::API_VERSION.into(), K::KIND.into());
        let path = K::collection(object["metadata"]["namespace"].as_str().unwrap_or_default());
        self.send(Method::POST, &path, "application/json", &object)
            .await
    }

    /// A `metadata.resourceVersion` in the patch makes it conditional.
    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        self.send(Method::PATCH, path, "application/merge-patch+json", patch)
            .await
    }

    pub async fn merge_lists(&self, path: &str, patch: &Value) -> Result<Value, ApiError> {
        self.send(
            Method::PATCH,
            path,
            "application/strategic-merge-patch+json",
            patch,
        )
        .await
    }

    pub async fn replace(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        self.send(Method::PUT, path, "application/json", object)
            .await
    }

    /// Runs a command in a pod, as `kubectl exec` does, and returns its output.
    pub async fn exec(&self, pod: &Name, command: &[&str]) -> Result<Vec<u8>, ApiError> {
        const STDOUT: u8 = 1;
        let words: String = command
            .iter()
            .map(|word| format!("&command={}", escape(word)))
            .collect();
        let request = Request::get(format!(
            "{}/exec?stdout=true{words}",
            crate::kinds::Pod::path(pod)
        ))
        .body(Vec::new())
        .map_err(|error| self.unreachable(error))?;
        let read = async {
            let (mut stream, mut output) = (
                self.kube
                    .connect(request)
                    .await
                    .map_err(|error| self.unreachable(root_cause(&error)))?
                    .into_stream(),
                Vec::new(),
            );
            while let Some(Ok(message)) = futures_util::StreamExt::next(&mut stream).await {
                output.extend(
                    message
                        .into_data()
                        .strip_prefix(&[STDOUT])
                        .unwrap_or_default(),
                );
            }
            Ok(output)
        };
        tokio::time::timeout(REQUEST_TIME, read)
            .await
            .map_err(|_| self.unreachable("no answer in time"))?
    }

    /// Deletes that very object, not a later one of its name. One that is gone is no error.
    pub async fn delete<K: Kind>(
        &self,
        name: &Name,
        uid: &str,
        version: Option<&str>,
        grace_seconds: u64,
    ) -> Result<(), ApiError> {
        let options = json!({
            "gracePeriodSeconds": grace_seconds,
            "preconditions": {"uid": uid, "resourceVersion": version},
        });
        match self
            .send(Method::DELETE, &K::path(name), "application/json", &options)
            .await
        {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }
}
