//! What a runtime passes to the plugin, on stdin and in the environment.

use std::io::Read;
use std::path::PathBuf;

use marline_model::objects::Name;
use marline_model::pods::leases::{Attachment, HostPort};
use marline_netlink::namespace::NetNamespace;
use serde::Deserialize;
use serde_json::{Map, Value};

use marline_model::config::DEFAULT_STATE_DIR;

pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", NEWEST];
pub const NEWEST: &str = "1.1.0";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// The specification's error codes.
pub mod code {
    pub const BAD_VERSION: u32 = 1;
    pub const UNKNOWN_CONTAINER: u32 = 3;
    pub const BAD_ENVIRONMENT: u32 = 4;
    pub const IO: u32 = 5;
    pub const UNDECODABLE: u32 = 6;
    pub const BAD_CONFIG: u32 = 7;
    pub const TRY_LATER: u32 = 11;
    pub const NOT_AVAILABLE: u32 = 50;
    pub const PODS_AFFECTED: u32 = 51;
    pub const OTHER: u32 = 100;
}

pub struct Failure {
    pub code: u32,
    pub message: String,
}

impl Failure {
    pub fn new(code: u32, message: impl ToString) -> Self {
        Failure {
            code,
            message: message.to_string(),
        }
    }
}

impl From<crate::protocol::Failure> for Failure {
    fn from(failure: crate::protocol::Failure) -> Self {
        Failure::new(
            if failure.transient {
                code::TRY_LATER
            } else {
                code::OTHER
            },
            failure,
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    pub cni_version: String,
    pub name: String,
    pub r#type: String,
    pub prev_result: Option<Map<String, Value>>,
    state_dir: Option<PathBuf>,
    runtime_config: Value,
    #[serde(rename = "cni.dev/valid-attachments", deserialize_with = "present")]
    valid_attachments: Option<Value>,
}

/// Go writes an empty list as null, which differs from leaving the key out.
fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// Runtimes write these keys in either case, since Go reads them in any.
fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    object
        .as_object()
        .into_iter()
        .flatten()
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map_or(&Value::Null, |(_, value)| value)
}

impl Config {
    pub fn read(command: &str) -> Result<Config, Failure> {
        let mut bytes = Vec::new();
        std::io::stdin()
            .take(MAX_CONFIG_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Failure::new(code::IO, format!("cannot read stdin: {error}")))?;
        if bytes.len() as u64 > MAX_CONFIG_BYTES {
            return Err(Failure::new(
                code::BAD_CONFIG,
                format!("the configuration may have {MAX_CONFIG_BYTES} bytes"),
            ));
        }
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Err(_) if command == "VERSION" => Ok(Config {
                cni_version: NEWEST.to_owned(),
                ..Config::default()
            }),
            parsed => parsed.map_err(|error| {
                Failure::new(
                    code::UNDECODABLE,
                    format!("cannot decode the configuration: {error}"),
                )
            }),
        }
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir
            .clone()
            .or_else(|| std::env::var_os("MARLINE_STATE_DIR").map(Into::into))
            .unwrap_or(DEFAULT_STATE_DIR.into())
    }

    pub fn host_ports(&self) -> Result<Vec<HostPort>, Failure> {
        let parse = |mapping: &Value| {
            let text = |name| {
                field(mapping, name)
                    .as_str()
                    .filter(|text| !text.is_empty())
            };
            let port = |name| {
                u16::try_from(field(mapping, name).as_u64()?)
                    .ok()
                    .filter(|port| *port > 0)
            };
            Some(HostPort {
                address: text("hostIP").map(str::parse).transpose().ok()?,
                protocol: text("protocol").unwrap_or("tcp").parse().ok()?,
                port: port("hostPort")?,
                target: port("containerPort")?,
            })
        };
        let mappings = field(&self.runtime_config, "portMappings")
            .as_array()
            .into_iter()
            .flatten();
        mappings
            .map(|mapping| match parse(mapping) {
                None => Err(Failure::new(
                    code::BAD_CONFIG,
                    format!("the port mapping {mapping} is malformed"),
                )),
                Some(port) if port.address.is_some_and(|address| address.is_loopback()) => {
                    Err(Failure::new(
                        code::BAD_CONFIG,
                        format!(
                            "host port {} cannot be on a loopback address, which needs \
                             route_localnet; leave hostIP out, or name one of the node's",
                            port.port
                        ),
                    ))
                }
                Some(port) => Ok(port),
            })
            .collect()
    }

    /// A list that cannot be read must not pass for an empty one, which would end every pod.
    pub fn valid_attachments(&self) -> Result<Vec<Attachment>, Failure> {
        let parse = |entry: &Value| {
            Some(Attachment {
                container: field(entry, "containerID").as_str()?.to_owned(),
                interface: field(entry, "ifname").as_str()?.to_owned(),
            })
        };
        let list = self.valid_attachments.as_ref().and_then(|list| {
            if list.is_null() {
                Some(Vec::new())
            } else {
                list.as_array()?.iter().map(parse).collect()
            }
        });
        list.ok_or_else(|| {
            Failure::new(
                code::BAD_CONFIG,
                "GC needs a well-formed cni.dev/valid-attachments",
            )
        })
    }
}

pub fn variable(name: &str) -> Result<String, Failure> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .ok_or_else(|| Failure::new(code::BAD_ENVIRONMENT, format!("{name} is not set")))
}

pub fn attachment() -> Result<Attachment, Failure> {
    let (container, interface) = (variable("CNI_CONTAINERID")?, variable("CNI_IFNAME")?);
    if !container.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !container
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    {
        return Err(Failure::new(
            code::BAD_ENVIRONMENT,
            format!("CNI_CONTAINERID {container:?} may hold letters, digits, '_', '.' and '-'"),
        ));
    }
    if interface.len() > 15
        || matches!(interface.as_str(), "." | "..")
        || interface.contains(|c: char| c.is_whitespace() || "/:%".contains(c))
    {
        return Err(Failure::new(
            code::BAD_ENVIRONMENT,
            format!("CNI_IFNAME {interface:?} cannot name an interface"),
        ));
    }
    Ok(Attachment {
        container,
        interface,
    })
}

pub fn namespace() -> Result<NetNamespace, Failure> {
    let path = variable("CNI_NETNS")?;
    NetNamespace::open(&path).map_err(|error| {
        Failure::new(
            code::BAD_ENVIRONMENT,
            format!("cannot open CNI_NETNS {path}: {error}"),
        )
    })
}

/// The pod's name and UID, which Kubernetes' runtimes put into `CNI_ARGS`.
pub fn pod() -> (Option<Name>, Option<String>) {
    let arguments = variable("CNI_ARGS").unwrap_or_default();
    let get = |wanted: &str| {
        arguments
            .split(';')
            .filter_map(|pair| pair.split_once('='))
            .find(|(key, value)| *key == wanted && !value.is_empty())
            .map(|(_, value)| value)
    };
    (
        get("K8S_POD_NAMESPACE")
            .zip(get("K8S_POD_NAME"))
            .map(|(namespace, name)| Name::new(namespace, name)),
        get("K8S_POD_UID").map(str::to_owned),
    )
}
