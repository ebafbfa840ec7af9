//! Answers on the agent's socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::{Agent, ipam};
use marline_cni::protocol::{Failure, MAX_MESSAGE_BYTES, Request, short_path};

const REQUEST_TIME: Duration = Duration::from_secs(10);
const WITHDRAWAL_TIME: Duration = Duration::from_secs(5);

pub fn bind(state_dir: &Path) -> io::Result<UnixListener> {
    let (_folder, path) = short_path(state_dir)?;
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(agent: Rc<Agent>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _))
                if stream
                    .peer_cred()
                    .is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) =>
            {
                tokio::task::spawn_local(converse(agent.clone(), stream));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse(agent: Rc<Agent>, mut stream: UnixStream) {
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(MAX_MESSAGE_BYTES));
    if !matches!(
        tokio::time::timeout(REQUEST_TIME, reader.read_until(b'\n', &mut line)).await,
        Ok(Ok(1..))
    ) {
        return;
    }
    let reply = match serde_json::from_slice(&line) {
        Ok(request) => answer(&agent, request).await,
        Err(error) => Err(Failure::lasting(format!(
            "the agent cannot read the request, which may have {MAX_MESSAGE_BYTES} bytes: {error}"
        ))),
    };
    let _ = stream
        .write_all(format!("{}\n", json!(reply)).as_bytes())
        .await;
}

async fn answer(agent: &Agent, request: Request) -> Result<Value, Failure> {
    match request {
        Request::Add(lease) => Ok(json!(ipam::add(agent, *lease).await?)),
        Request::Release(link) => {
            agent.edit(|state| ipam::release_if_gone(agent, state, &link));
            agent.settle().await?;
            Ok(Value::Null)
        }
        Request::AwaitWithdrawal(addresses) => {
            let withdrawn = agent.until(WITHDRAWAL_TIME, |state| {
                (!addresses
                    .iter()
                    .any(|address| state.dataplane.sends_to(*address)))
                .then_some(())
            });
            withdrawn
                .await
                .ok_or_else(|| Failure::lasting("a Service still sends connections to the pod"))?;
            agent.settle().await?;
            Ok(Value::Null)
        }
        Request::Status => Ok(json!(crate::node::report(agent))),
    }
}
