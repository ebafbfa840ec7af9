//! The objects, in memory and on disk, and the one thread that changes them.
//!
//! The writer takes every request that is waiting, runs them one after another, and commits them
//! with one sync. Only then does it show them to readers and answer.

mod disk;
mod object;
mod state;
mod transaction;
mod view;

use std::fs::File;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, mpsc};
use std::{io, thread};

pub use disk::{Disk, StoreError};
pub use marline_model::objects::well_known::SERVICE_NAME_LABEL;
pub use object::{Facts, Labels, Object, PodFacts, key, split_key, to_json};
pub use state::{Objects, State};
use tokio::sync::{oneshot, watch};
pub use transaction::{Change, Transaction};
pub use view::View;

use crate::kind::Kind;
use crate::status::Refusal;

/// Bounds how long the first request of a batch waits for the rest.
const MAX_BATCH: usize = 128;

/// Runs in the writer, and returns what to do once the commit has succeeded or failed.
type Job = Box<dyn FnOnce(&mut Transaction) -> Reply + Send>;
type Reply = Box<dyn FnOnce(Result<(), Refusal>)>;

pub struct Store {
    jobs: mpsc::Sender<Job>,
    published: Arc<Published>,
    /// Dropped after `jobs`, which ends the writer.
    _writer: Joined,
}

/// A process that ended before the writer had closed the file would leave it in need of recovery.
struct Joined(Option<thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(thread::JoinHandle::join);
    }
}

struct Published {
    view: RwLock<View>,
    changed: [watch::Sender<()>; Kind::ALL.len()],
}

impl Store {
    /// `lock` is held until the writer has closed the file, which it does when the store is
    /// dropped.
    pub fn start(disk: Disk, state: State, lock: File) -> io::Result<Store> {
        let published = Arc::new(Published {
            view: RwLock::new(View::new(&state)),
            changed: Default::default(),
        });
        let (jobs, queue) = mpsc::channel();
        let writer = Writer {
            disk,
            state,
            published: published.clone(),
        };
        let thread = thread::Builder::new()
            .name("api-store".to_owned())
            .spawn(move || {
                writer.run(&queue);
                drop(lock);
            })?;
        Ok(Store {
            jobs,
            published,
            _writer: Joined(Some(thread)),
        })
    }

    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.published
            .view
            .read()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn subscribe(&self, kind: Kind) -> watch::Receiver<()> {
        self.published.changed[kind as usize].subscribe()
    }

    /// Runs `work` in a transaction of its own, which is on disk when this returns `Ok`.
    pub async fn write<T, E>(
        &self,
        work: impl FnOnce(&mut Transaction) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Refusal> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let job: Job = Box::new(move |transaction| {
            let outcome = work(transaction);
            if outcome.is_err() {
                transaction.roll_back(0);
            }
            // A refusal may rest on an earlier write of the batch, so it too waits for the commit.
            Box::new(move |committed| drop(answer.send(committed.map_err(E::from).and(outcome))))
        });
        let stopped = || E::from(Refusal::internal("the store has stopped"));
        self.jobs.send(job).map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }
}

struct Writer {
    disk: Disk,
    state: State,
    published: Arc<Published>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Job>) {
        while let Ok(first) = queue.recv() {
            let (mut changes, mut replies) = (Vec::new(), Vec::new());
            for job in [first].into_iter().chain(queue.try_iter()).take(MAX_BATCH) {
                let mut transaction = Transaction::new(&mut self.state);
                replies.push(job(&mut transaction));
                changes.append(&mut transaction.changes);
            }
            let committed = if changes.is_empty() {
                Ok(())
            } else {
                self.commit(changes)
            };
            for reply in replies {
                reply(committed.clone());
            }
        }
    }

    fn commit(&mut self, changes: Vec<Change>) -> Result<(), Refusal> {
        if let Err(error) = self.disk.commit(&changes, self.state.revision) {
            tracing::error!("{error}");
            let mut transaction = Transaction::new(&mut self.state);
            transaction.changes = changes;
            transaction.roll_back(0);
            return Err(Refusal::internal(format_args!(
                "the write was not stored: {error}"
            )));
        }
        let touched = Kind::ALL.map(|kind| changes.iter().any(|change| change.kind == kind));
        let mut view = self
            .published
            .view
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        changes.into_iter().for_each(|change| view.record(change));
        drop(view);
        for (changed, _) in self
            .published
            .changed
            .iter()
            .zip(touched)
            .filter(|(_, touched)| *touched)
        {
            changed.send_replace(());
        }
        Ok(())
    }
}
