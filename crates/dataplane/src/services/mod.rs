//! Frontends as elements of the Service table's maps.

mod layout;
mod slots;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(crate) use layout::{AFFINITY, CONTACTED};
use layout::{
    CLUSTER_IPS, HAIRPIN, InUse, LOCAL_POLICY, Lane, MAIN, MASQUERADED, OUTSIDE, REFUSE,
    RESTRICTED, STANDING_CHAINS, STICKY,
};
use marline_model::net::IpFamily;
use marline_model::services::Settings;
use marline_model::services::{Backends, Dispatch, Frontend, FrontendType, Source};
use marline_netlink::Error;
use marline_netlink::nftables::{Datum, Nftables, Rule, TableId, Value, Verdict};
use slots::Slots;

use crate::hooks::{
    SERVICES_TABLE, frontend_key, goto, jump, kernel_family, key_of, read_frontend,
};
use crate::table::Table;

struct Installed {
    dispatch: Arc<Dispatch>,
    /// For the main and the outside lane.
    slots: [Slots; 2],
}

fn counts(slots: &[Slots; 2]) -> [u32; 2] {
    slots.each_ref().map(|slots| slots.order().len() as u32)
}

/// One family's.
pub struct ServiceTable {
    pub table: Table,
    settings: Settings,
    in_use: InUse,
    installed: HashMap<Frontend, Installed>,
    /// For the chains that exist only while some frontend points to them.
    chain_users: HashMap<String, usize>,
}

impl ServiceTable {
    pub fn new(family: IpFamily) -> Self {
        let mut table = Table::new(kernel_family(family), SERVICES_TABLE);
        layout::add_fixed_parts(&mut table);
        layout::configure(&mut table, &Settings::default(), InUse::default());
        ServiceTable {
            table,
            settings: Settings::default(),
            in_use: InUse::default(),
            installed: HashMap::new(),
            chain_users: HashMap::new(),
        }
    }

    pub fn configure(&mut self, settings: &Settings) {
        self.settings = settings.clone();
        layout::configure(&mut self.table, settings, self.in_use);
        self.want_table_if_useful();
    }

    fn want_table_if_useful(&mut self) {
        let mut ranges = layout::own_ranges(&self.table, &self.settings.ranges);
        let useful = !self.installed.is_empty() || ranges.next().is_some();
        self.table.set_wanted(useful);
    }

    pub fn frontends(&self) -> impl Iterator<Item = (&Frontend, &Arc<Dispatch>)> {
        self.installed
            .iter()
            .map(|(frontend, installed)| (frontend, &installed.dispatch))
    }

    /// Whether new connections may be sent to this address, which is on this node.
    pub fn sends_to(&self, address: IpAddr) -> bool {
        self.table
            .contains(&HAIRPIN, &key_of(address).address(address))
    }

    /// Returns what the frontend did before.
    pub fn set(
        &mut self,
        frontend: Frontend,
        dispatch: Option<Arc<Dispatch>>,
    ) -> Option<Arc<Dispatch>> {
        let (old, mut slots) = match self.installed.remove(&frontend) {
            Some(Installed { dispatch, slots }) => (Some(dispatch), slots),
            None => Default::default(),
        };
        let (key, old_counts) = (frontend_key(&frontend), counts(&slots));
        let [before, now] =
            [&old, &dispatch].map(|one| one.as_deref().map(Dispatch::lanes).unwrap_or_default());
        for (index, lane) in [&MAIN, &OUTSIDE].into_iter().enumerate() {
            slots[index].update(&before[index], &now[index], &mut |slot, target, present| {
                let (key, value) = (key.clone().number(slot as u32), Datum::target(target));
                self.table
                    .mark(&lane.endpoints, key, Value::Data(value), present);
            });
        }
        // The new first, so that a chain that both use is not written again.
        if let Some(dispatch) = dispatch {
            self.mark(&frontend, &dispatch, counts(&slots), true);
            self.installed
                .insert(frontend, Installed { dispatch, slots });
        }
        if let Some(old) = &old {
            self.mark(&frontend, old, old_counts, false);
        }
        self.keep_rules_for(self.in_use.with(InUse::of(&self.table)));
        self.want_table_if_useful();
        old
    }

    /// For after a write: a cut batch must not take a rule away before the frontends that need it.
    /// Returns whether there is more to write.
    pub fn drop_unused_rules(&mut self) -> bool {
        self.keep_rules_for(InUse::of(&self.table))
    }

    fn keep_rules_for(&mut self, in_use: InUse) -> bool {
        let changed = std::mem::replace(&mut self.in_use, in_use) != in_use;
        if changed {
            layout::configure(&mut self.table, &self.settings, in_use);
        }
        changed
    }

    fn use_chain(&mut self, name: &str, present: bool, rules: impl FnOnce(&Table) -> Vec<Rule>) {
        let users = self.chain_users.entry(name.to_owned()).or_default();
        *users = if present {
            *users + 1
        } else {
            users.saturating_sub(1)
        };
        match (*users, present) {
            (1, true) => self.table.set_chain(name, None, rules(&self.table)),
            (0, _) => {
                self.table.remove_chain(name);
                self.chain_users.remove(name);
            }
            _ => {}
        }
    }

    fn mark_verdict(
        &mut self,
        lane: &Lane,
        standing: u32,
        key: &Datum,
        (backends, count): (&Backends, u32),
        present: bool,
    ) {
        let verdict = match backends {
            Backends::Refuse => goto(REFUSE),
            Backends::Drop => Verdict::Drop,
            Backends::To(_) => {
                let chain = lane.chain(count);
                if count > standing {
                    self.use_chain(&chain, present, |table| lane.rules(table, count));
                }
                goto(&chain)
            }
        };
        self.table.mark(
            &lane.verdicts,
            key.clone(),
            Value::Verdict(verdict),
            present,
        );
    }

    /// Everything about a frontend but its slots.
    fn mark(&mut self, frontend: &Frontend, dispatch: &Dispatch, counts: [u32; 2], present: bool) {
        let key = frontend_key(frontend);
        self.mark_verdict(
            &MAIN,
            STANDING_CHAINS,
            &key,
            (&dispatch.backends, counts[0]),
            present,
        );
        if let Some(backends) = &dispatch.from_outside {
            self.mark_verdict(&OUTSIDE, 1, &key, (backends, counts[1]), present);
        }
        let (set, member) = match dispatch.frontend_type {
            FrontendType::ClusterIp => (&CLUSTER_IPS, key_of(frontend.address)),
            _ if dispatch.masquerades(Source::Outside) => (&MASQUERADED, key.clone()),
            _ => (&LOCAL_POLICY, key.clone()),
        };
        self.table.mark(set, member, Value::None, present);
        for address in &dispatch.nearby {
            self.table.mark(
                &HAIRPIN,
                key_of(*address).address(*address),
                Value::None,
                present,
            );
        }
        if let Some(seconds) = dispatch.affinity_seconds {
            let chain = format!("remember-{seconds}");
            self.use_chain(&chain, present, |table| {
                layout::remember_rules(table, seconds)
            });
            self.table
                .mark(&STICKY, key.clone(), Value::Verdict(jump(&chain)), present);
        }
        if let Some(ranges) = &dispatch.allowed_sources {
            self.table.mark(&RESTRICTED, key, Value::None, present);
            let bound = |source| key_of(frontend.address).port(frontend.port).address(source);
            for range in ranges {
                self.table.mark(
                    &layout::allowed_sources(frontend.protocol),
                    bound(range.network()),
                    Value::KeyEnd(bound(range.broadcast())),
                    present,
                );
            }
        }
    }
}

/// The frontends that the kernel has a verdict for, each with the endpoints that it draws from.
pub fn read_frontends(
    kernel: &mut Nftables,
) -> Result<HashMap<Frontend, HashSet<SocketAddr>>, Error> {
    let (tables, mut found) = (kernel.tables()?, HashMap::<_, HashSet<_>>::new());
    for family in IpFamily::BOTH.map(kernel_family) {
        let id = TableId::new(family, SERVICES_TABLE);
        let frontend = |key: &Datum| read_frontend(key.reader(family));
        if !tables.contains(&id)
            || !kernel
                .rules(&id)?
                .iter()
                .any(|rule| rule.chain == "dispatch")
        {
            continue;
        }
        found.extend(
            kernel
                .elements(&id, &MAIN.verdicts.name)?
                .iter()
                .filter_map(|(key, _)| Some((frontend(key)?, HashSet::new()))),
        );
        for (key, value) in kernel.elements(&id, &MAIN.endpoints.name)? {
            if let (Some(targets), Value::Data(target)) = (
                frontend(&key).and_then(|frontend| found.get_mut(&frontend)),
                value,
            ) {
                targets.extend(target.reader(family).target());
            }
        }
    }
    Ok(found)
}
