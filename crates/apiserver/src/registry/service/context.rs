//! What allocation needs to know beyond the Service itself.

use crate::registry::Settings;
use crate::store::State;

pub struct Context<'a> {
    pub store: &'a State,
    pub settings: &'a Settings,
    pub dry_run: bool,
}
