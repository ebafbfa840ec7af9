//! What the agent knows, shared by the tasks of its one thread.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use marline_client::Client;
use marline_dataplane::Dataplane;
use marline_model::ipam::Blocks;
use marline_model::ipam::pool::Pool;
use marline_model::node::host::HostNetwork;
use marline_model::objects::{Name, Namespace, Node, Pod};
use marline_model::pods::leases::Leases;
use marline_model::{policy, services};
use tokio::sync::{Mutex, Notify, oneshot};

use crate::health::Status;
use crate::node::Own;
use marline_cni::protocol::Failure;
use marline_model::config::{Config, PodsConfig};

pub struct Agent {
    pub config: Config,
    pub client: Client,
    pub status: Arc<Status>,
    /// Never borrowed across an `await`.
    state: RefCell<State>,
    pub edited: Notify,
    pub applied: Notify,
    pub node_planned: Notify,
    /// Wakes the upkeep of blocks and Pod records.
    pub chores: Notify,
    /// Held while blocks are claimed, borrowed or given up.
    pub claiming: Mutex<()>,
}

pub struct State {
    pub dataplane: Dataplane,
    /// The watches that have not listed everything yet.
    pub unsynced: BTreeSet<&'static str>,
    pub host: HostNetwork,
    pub own: Own,
    /// Something changed that `Own` or the node's part of the data plane follows from.
    pub node_dirty: bool,
    pub nodes: HashMap<String, Node>,
    pub dirty_peers: HashSet<String>,
    pub service_ranges: BTreeMap<Name, Vec<IpNet>>,
    pub services: services::Planner,
    /// When the changes that wait to be applied were made, where that is known.
    pub triggers: Vec<jiff::Timestamp>,
    /// By name.
    pub pools: Vec<Pool>,
    pub blocks: Blocks,
    pub block_ranges: HashMap<Name, IpNet>,
    /// Blocks that this node has asked to delete, and may no longer have.
    pub releasing: HashSet<IpNet>,
    /// The nodes that have blocks and no Node, with the time at which their blocks may go.
    pub absent: HashMap<String, Instant>,
    pub leases: Leases,
    pub leases_unsaved: bool,
    /// The peers whose pods are left to the host's own routes.
    pub underlay_peers: HashSet<String>,
    pub local_pods: HashMap<Name, Pod>,
    pub namespaces: HashMap<Name, Namespace>,
    pub policy: policy::Planner,
}

impl State {
    pub fn new(dataplane: Dataplane, host: HostNetwork) -> Self {
        State {
            dataplane,
            unsynced: BTreeSet::new(),
            host,
            own: Own::default(),
            node_dirty: true,
            nodes: HashMap::new(),
            dirty_peers: HashSet::new(),
            service_ranges: BTreeMap::new(),
            services: services::Planner::default(),
            triggers: Vec::new(),
            pools: Vec::new(),
            blocks: Blocks::default(),
            block_ranges: HashMap::new(),
            releasing: HashSet::new(),
            absent: HashMap::new(),
            leases: Leases::default(),
            leases_unsaved: false,
            underlay_peers: HashSet::new(),
            local_pods: HashMap::new(),
            namespaces: HashMap::new(),
            policy: policy::Planner::default(),
        }
    }

    /// Routes go with their link without notice, so they are checked even if nothing differs.
    pub fn set_host(&mut self, host: HostNetwork) {
        self.node_dirty |= self.host != host;
        self.host = host;
        self.dataplane.doubt_routes();
    }
}

impl Agent {
    pub fn new(config: Config, client: Client, status: Arc<Status>, state: State) -> Self {
        Agent {
            config,
            client,
            status,
            state: RefCell::new(state),
            edited: Notify::new(),
            applied: Notify::new(),
            node_planned: Notify::new(),
            chores: Notify::new(),
            claiming: Mutex::new(()),
        }
    }

    pub fn name(&self) -> &str {
        &self.config.node_name
    }

    pub fn pods(&self) -> Option<&PodsConfig> {
        self.config.pods.as_ref()
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// For the main loop, which needs no waking.
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.state.borrow_mut())
    }

    /// Records a change. The main loop applies it, with all else that has come by then.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        self.edited.notify_one();
        self.with(edit)
    }

    /// Waits until `check` finds something, looking after each round of the main loop.
    pub async fn until<T>(
        &self,
        limit: Duration,
        check: impl Fn(&State) -> Option<T>,
    ) -> Option<T> {
        let wait = async {
            loop {
                let next = self.applied.notified();
                if let Some(found) = check(&self.state()) {
                    return found;
                }
                next.await;
            }
        };
        tokio::time::timeout(limit, wait).await.ok()
    }

    /// Waits until what has been recorded is on disk and in the kernel.
    pub async fn settle(&self) -> Result<(), Failure> {
        let (done, settled) = oneshot::channel();
        self.edit(|state| state.dataplane.when_settled(move || _ = done.send(())));
        let outcome = tokio::time::timeout(Duration::from_secs(10), settled).await;
        outcome.map(drop).map_err(|_| {
            Failure::transient("the agent cannot change the kernel's rules; see `marline status`")
        })
    }
}
