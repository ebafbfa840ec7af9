//! What can be asked.

use std::net::{IpAddr, SocketAddr};

use marline_model::net::Protocol;
use marline_model::objects::Name;

#[derive(Clone, Debug)]
pub enum Question {
    Cluster,
    Address(IpAddr),
    Connection {
        target: SocketAddr,
        protocol: Option<Protocol>,
    },
    Service {
        name: Name,
        port: Option<u16>,
    },
    Pod {
        name: Name,
        port: Option<u16>,
    },
    /// With no name, the node on which the question is asked.
    Node(Option<String>),
    DnsName {
        name: String,
        /// Whose search list applies, unless the client is a pod.
        namespace: String,
    },
}

/// The client, as `--from` names it.
#[derive(Clone, Debug)]
pub enum Origin {
    Address(IpAddr),
    Pod(Name),
    Node(String),
}

#[derive(Debug, thiserror::Error)]
pub enum QuestionError {
    #[error("there is no {kind} {name}; `marline status` lists what exists")]
    NotFound { kind: &'static str, name: String },
    #[error("--from needs a target")]
    NoTarget,
    #[error("this machine is not one of the cluster's nodes; name one as node/NAME")]
    NotOnANode,
}

impl QuestionError {
    pub(crate) fn not_found(kind: &'static str, name: impl ToString) -> Self {
        let name = name.to_string();
        QuestionError::NotFound { kind, name }
    }
}
