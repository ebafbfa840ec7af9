//! The one thread that changes the store.
//!
//! The writer takes every request that is waiting, runs them one after another, and commits them
//! with one sync. Only then does it show them to readers and answer.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, mpsc};
use std::{io, thread};

use tokio::sync::{oneshot, watch};

use super::{Change, Disk, State, Transaction, View};
use crate::kind::{Kind, Kinds};
use crate::status::StatusError;

/// Bounds how long the first request of a batch waits for the rest.
const MAX_BATCH: usize = 128;

/// Runs in the writer, and returns what to do once the commit has succeeded or failed.
type Job = Box<dyn FnOnce(&mut Transaction) -> Reply + Send>;
type Reply = Box<dyn FnOnce(Result<(), StatusError>)>;

pub struct Store {
    pub kinds: Kinds,
    jobs: mpsc::Sender<Job>,
    published: Arc<Published>,
    /// Dropped after `jobs`, which ends the writer.
    _writer: Joined,
}

/// A process that ended before the writer had closed the file would leave it in need of recovery.
struct Joined(Option<thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

struct Published {
    view: RwLock<View>,
    changed: BTreeMap<Kind, watch::Sender<()>>,
}

impl Store {
    /// `lock` is held until the writer has closed the file, which it does when the store is
    /// dropped.
    pub fn start(disk: Disk, state: State, lock: File) -> io::Result<Store> {
        let kinds = state.kinds;
        let published = Arc::new(Published {
            view: RwLock::new(View::new(&state)),
            changed: kinds
                .iter()
                .map(|kind| (kind, watch::Sender::default()))
                .collect(),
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
            kinds,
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
        self.published.changed[&kind].subscribe()
    }

    /// Runs `work` in a transaction of its own, which is on disk when this returns `Ok`.
    pub async fn write<T, E>(
        &self,
        work: impl FnOnce(&mut Transaction) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<StatusError> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        let job: Job = Box::new(move |transaction| {
            let outcome = work(transaction);
            if outcome.is_err() {
                transaction.roll_back();
            }
            // A refusal may rest on an earlier write of the batch, so it too waits for the commit.
            Box::new(move |committed| drop(answer.send(committed.map_err(E::from).and(outcome))))
        });
        let stopped = || E::from(StatusError::internal("the store has stopped"));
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

    fn commit(&mut self, changes: Vec<Change>) -> Result<(), StatusError> {
        if let Err(error) = self.disk.commit(&changes, self.state.revision) {
            tracing::error!("{error}");
            let mut transaction = Transaction::new(&mut self.state);
            transaction.changes = changes;
            transaction.roll_back();
            return Err(StatusError::internal(format_args!(
                "the write was not stored: {error}"
            )));
        }
        let mut touched: Vec<_> = changes.iter().map(|change| change.kind).collect();
        touched.sort();
        touched.dedup();
        let mut view = self
            .published
            .view
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        for change in changes {
            view.record(change);
        }
        drop(view);
        for kind in touched {
            self.published.changed[&kind].send_replace(());
        }
        Ok(())
    }
}
