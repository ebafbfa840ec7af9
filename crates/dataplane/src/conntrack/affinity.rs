//! Deletes the affinity entries that bind a client to an endpoint that is gone.

use marline_model::net::{IpFamily, SERVICES_TABLE};
use marline_model::services::Source;
use marline_netlink::nftables::{Batch, Element, Nftables, TableId, Value};
use marline_netlink::{Errno, Error, Family};

use super::changes::Changes;
use crate::nftables::kernel_family;
use crate::nftables::keys::read_frontend;
use crate::services::AFFINITY;

/// One entry that has just expired fails its whole batch, which is then repeated an entry at a
/// time. So batches are kept small.
const ENTRIES_PER_BATCH: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The entries of frontends that have not changed stay.
    Changed,
    /// The changes name every frontend that exists, so the entries of any other go.
    All,
}

pub fn delete_stale(nftables: &mut Nftables, changes: &Changes, scope: Scope) -> Result<(), Error> {
    for family in IpFamily::BOTH {
        if scope == Scope::Changed && !may_have_stale(changes, family) {
            continue;
        }
        let family = kernel_family(family);
        let table = TableId::new(family, SERVICES_TABLE);
        let mut entries = match nftables.elements(&table, &AFFINITY.name) {
            Err(error) if error.errno == Errno::NOENT => continue,
            other => other?,
        };
        entries.retain(|entry| is_stale(entry, family, changes).unwrap_or(scope == Scope::All));
        for chunk in entries.chunks(ENTRIES_PER_BATCH) {
            if delete(nftables, &table, chunk).is_err() {
                for entry in chunk.chunks(1) {
                    let _ = delete(nftables, &table, entry);
                }
            }
        }
    }
    Ok(())
}

fn may_have_stale(changes: &Changes, family: IpFamily) -> bool {
    changes
        .iter()
        .any(|(frontend, change)| change.may_have_stale_affinity && family.holds(frontend.address))
}

fn delete(nftables: &mut Nftables, table: &TableId, entries: &[Element]) -> Result<(), Error> {
    let deletions: Vec<_> = entries
        .iter()
        .map(|(key, value)| (key, Some(value), None))
        .collect();
    let mut batch = Batch::default();
    batch.change_elements(table, &AFFINITY.name, &deletions);
    nftables.commit(batch)
}

/// Returns `None` if the entry's frontend is not among the changes.
fn is_stale((key, value): &Element, family: Family, changes: &Changes) -> Option<bool> {
    let Value::Data(endpoint) = value else {
        return None;
    };
    let endpoint = endpoint.reader(family).target()?;
    let mut key = key.reader(family);
    let _client = key.address()?;
    let change = changes.get(&read_frontend(key)?)?;
    Some(match change.now.as_deref() {
        None => true,
        Some(now) if now.affinity_seconds.is_none() => true,
        // An entry does not say whether its client is external. If it is, it is no longer
        // masqueraded, and an endpoint on another node could not reply to it.
        Some(now) if change.became_local => !now.backends_for(Source::Outside).contains(endpoint),
        Some(now) => !now.leads_to(endpoint),
    })
}
