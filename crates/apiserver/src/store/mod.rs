//! The objects, in memory and on disk, and the one thread that changes them.

mod disk;
mod object;
mod state;
mod transaction;
mod view;
mod writer;

pub use disk::{Disk, StoreError};
pub use marline_model::objects::well_known::SERVICE_NAME_LABEL;
pub use object::{Facts, Labels, Object, PodFacts, key, split_key, to_json};
pub use state::{Objects, State};
pub use transaction::{Change, Transaction};
pub use view::View;
pub use writer::Store;
