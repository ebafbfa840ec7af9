//! Commands in pods.

use futures_util::StreamExt;
use http::Request;
use marline_model::objects::Name;
use tokio::time::timeout;

use crate::error::{ApiError, root_cause};
use crate::escape::escape;
use crate::kinds::{Kind, Pod};
use crate::request::{Client, REQUEST_TIMEOUT, Reply};

/// Each WebSocket message starts with the number of its channel.
const STDOUT_CHANNEL: u8 = 1;

impl Client {
    /// Runs a command in a pod, as `kubectl exec` does, and returns its output.
    pub fn exec(&self, pod: &Name, command: &[&str]) -> Reply<'_, Vec<u8>> {
        let mut path = format!("{}/exec?stdout=true", Pod::path(pod));
        for word in command {
            path += &format!("&command={}", escape(word));
        }
        Box::pin(async move {
            let output = timeout(REQUEST_TIMEOUT, self.read_stdout(path)).await;
            output.map_err(|_| self.timed_out())?
        })
    }

    async fn read_stdout(&self, path: String) -> Result<Vec<u8>, ApiError> {
        let request = Request::get(path)
            .body(Vec::new())
            .map_err(|error| self.unreachable(error))?;
        let mut stream = self
            .transport
            .session(None)
            .await
            .kube
            .connect(request)
            .await
            .map_err(|error| self.unreachable(root_cause(&error)))?
            .into_stream();
        let mut output = Vec::new();
        while let Some(Ok(message)) = stream.next().await {
            if let Some(bytes) = message.into_data().strip_prefix(&[STDOUT_CHANNEL]) {
                output.extend_from_slice(bytes);
            }
        }
        Ok(output)
    }
}
