//! The agent's socket, on which the CNI plugin, `marline run` and `marline status` call.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use marline_cni::protocol::{Failure, MAX_MESSAGE_BYTES, Request, short_path};
use marline_model::plan::Report;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

use crate::agent::{Agent, Question};
use crate::ipam::{Ipam, add, settle};

const REQUEST_TIME: Duration = Duration::from_secs(10);
const WITHDRAWAL_TIME: Duration = Duration::from_secs(5);

pub fn bind(state_dir: &Path) -> io::Result<UnixListener> {
    let (_folder, path) = short_path(state_dir)?;
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(ipam: Rc<Ipam>, listener: UnixListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let own_user = rustix::process::geteuid().as_raw();
        if stream.peer_cred().is_ok_and(|peer| peer.uid() == own_user) {
            tokio::task::spawn_local(converse(ipam.clone(), stream));
        }
    }
}

async fn converse(ipam: Rc<Ipam>, mut stream: UnixStream) {
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(MAX_MESSAGE_BYTES));
    if !matches!(
        tokio::time::timeout(REQUEST_TIME, reader.read_until(b'\n', &mut line)).await,
        Ok(Ok(1..))
    ) {
        return;
    }
    let reply = match serde_json::from_slice(&line) {
        Ok(request) => answer(&ipam, request).await,
        Err(error) => Err(Failure::lasting(format!(
            "the agent cannot read the request, which may have {MAX_MESSAGE_BYTES} bytes: {error}"
        ))),
    };
    let _ = stream
        .write_all(format!("{}\n", json!(reply)).as_bytes())
        .await;
}

async fn answer(ipam: &Ipam, request: Request) -> Result<Value, Failure> {
    let agent = &ipam.agent;
    match request {
        Request::Add(lease) => Ok(json!(add(ipam, *lease).await?)),
        Request::Release(link) => {
            ipam.release_if_gone(&link);
            settle(agent).await?;
            Ok(Value::Null)
        }
        Request::AwaitWithdrawal(addresses) => {
            let (done, withdrawn) = oneshot::channel();
            agent.ask(Question::AwaitWithdrawal(addresses, done));
            if tokio::time::timeout(WITHDRAWAL_TIME, withdrawn)
                .await
                .is_err()
            {
                return Err(Failure::lasting(
                    "a Service still sends connections to the pod",
                ));
            }
            settle(agent).await?;
            Ok(Value::Null)
        }
        Request::Status => Ok(json!(report(agent))),
    }
}

fn report(agent: &Agent) -> Report {
    Report {
        commit_failed: !agent.status.is_alive(),
        findings: agent.status.findings(),
        ..agent.planner().report()
    }
}
