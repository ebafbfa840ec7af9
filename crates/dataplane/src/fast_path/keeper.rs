//! Keeps the programs on the links that should have them.
//!
//! While the kernel attaches or detaches one, no one can change any link or route. So this has a
//! thread of its own, which stands back while pods come and go.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use marline_netlink::bpf::Program;
use marline_netlink::route::{Link, LinkMonitor, Routing};
use marline_netlink::{Errno, Error};
use rustix::event::{PollFd, PollFlags, poll};

use super::{Plan, detach, programs};

/// How long nothing must have changed before work begins. It is drawn anew each time, or pods that
/// come at one steady pace would each run into the work for the one before.
const QUIET_MILLISECONDS: Range<u64> = 50..250;
/// Under constant change, the time between two links.
const PATIENCE: Duration = Duration::from_secs(1);

/// Is told how many links have the programs, whenever all are as planned.
type Report = Box<dyn Fn(usize) + Send>;

/// The way to the thread, which ends when this is dropped.
pub struct Keeper {
    plans: mpsc::Sender<Plan>,
    bell: UnixStream,
}

impl Keeper {
    pub fn start(report: Report) -> Result<Keeper, Error> {
        let (plans, queue) = mpsc::channel();
        let (monitor, routing) = (LinkMonitor::open()?, Routing::open()?);
        let start = || {
            let (bell, ringing) = UnixStream::pair()?;
            bell.set_nonblocking(true)?;
            ringing.set_nonblocking(true)?;
            let links = Links {
                routing,
                plan: Plan::default(),
                programs: None,
                states: HashMap::new(),
                steps: None,
                report,
            };
            std::thread::Builder::new()
                .name("fast-path".to_owned())
                .spawn(move || run(links, monitor, &queue, ringing))?;
            Ok::<_, std::io::Error>(bell)
        };
        let bell = start().map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::AGAIN))?;
        Ok(Keeper { plans, bell })
    }

    pub fn send(&self, plan: Plan) {
        // A full bell is ringing already.
        let _ = (self.plans.send(plan), (&self.bell).write(&[0]));
    }
}

fn run(
    mut links: Links,
    mut monitor: LinkMonitor,
    plans: &mpsc::Receiver<Plan>,
    mut bell: UnixStream,
) {
    let Ok(first) = plans.recv() else { return };
    links.follow(first);
    let (mut due, mut last_step) = (Some(Instant::now()), Instant::now());
    loop {
        let time_left = due.map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = time_left.and_then(|time| time.try_into().ok());
        let mut sources = [
            PollFd::new(&bell, PollFlags::IN),
            PollFd::new(&monitor, PollFlags::IN),
        ];
        let _ = poll(&mut sources, timeout.as_ref());
        if matches!(bell.read(&mut [0; 256]), Ok(0)) {
            return;
        }
        let (plan, now) = (plans.try_iter().last(), Instant::now());
        if monitor.drain() | plan.map(|plan| links.follow(plan)).is_some() {
            links.steps = None;
            if due.is_none() {
                last_step = now;
            }
            let quiet = Duration::from_millis(fastrand::u64(QUIET_MILLISECONDS));
            due = Some((now + quiet).min(last_step + PATIENCE));
        }
        if due.is_some_and(|due| due <= now) {
            let outcome = links.step();
            last_step = Instant::now();
            due = match outcome {
                // Others have the kernel's lock for two thirds of the time.
                Ok(true) => Some(last_step + (last_step - now) * 2),
                Ok(false) => None,
                Err(error) => {
                    tracing::debug!("{error}");
                    Some(last_step + PATIENCE)
                }
            };
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    With,
    Without,
    /// The kernel refused a change, so it may have either program. It gets them anew only when the
    /// plan changes.
    Refused,
}

struct Links {
    routing: Routing,
    plan: Plan,
    /// For the plan's pools. If the kernel refused them, it is asked again when those change.
    programs: Option<[Program; 2]>,
    /// By index. One that is not here may have an earlier agent's programs.
    states: HashMap<u32, State>,
    /// Links to change, from the end, with whether each gets the programs. None until listed.
    steps: Option<Vec<(Link, bool)>>,
    report: Report,
}

impl Links {
    fn follow(&mut self, plan: Plan) {
        if plan.pools != self.plan.pools {
            self.programs = (!plan.pools.is_empty())
                .then(|| programs::load(&plan.pools))
                .and_then(|loaded| {
                    loaded
                        .inspect_err(|error| tracing::warn!("no fast path: {error}"))
                        .ok()
                });
            self.states.retain(|_, state| *state == State::Without);
        }
        self.states.retain(|_, state| *state != State::Refused);
        self.plan = plan;
    }

    fn list_steps(&mut self) -> Result<Vec<(Link, bool)>, Error> {
        let filtered = self.routing.links_with_ingress_qdisc()?;
        let (mut states, mut steps) = (HashMap::new(), Vec::new());
        for link in self.routing.links()? {
            let is_filtered = filtered.contains(&link.index);
            let wanted = self.programs.is_some() && self.plan.wants(&link, is_filtered);
            let state = self.states.get(&link.index);
            states.extend(state.map(|state| (link.index, *state)));
            if state.is_none_or(|state| wanted == (*state == State::Without)) {
                steps.push((link, wanted));
            }
        }
        self.states = states;
        steps.sort_by_key(|(_, wanted)| !wanted);
        Ok(steps)
    }

    /// Changes links up to the first that takes time. Returns whether more are left.
    fn step(&mut self) -> Result<bool, Error> {
        let mut steps = self.steps.take().map_or_else(|| self.list_steps(), Ok)?;
        while let Some((link, wanted)) = steps.pop() {
            if self.change(&link, wanted) {
                break;
            }
        }
        if steps.is_empty() {
            let with = self.states.values().filter(|state| **state == State::With);
            (self.report)(with.count());
        }
        Ok(!self.steps.insert(steps).is_empty())
    }

    /// Returns false if there turned out to be nothing to do.
    fn change(&mut self, link: &Link, wanted: bool) -> bool {
        let (state, outcome) = match self.programs.as_ref().filter(|_| wanted) {
            Some(loaded) => {
                let mut each = loaded.iter().zip(programs::NAMES);
                let attached = each.try_for_each(|(it, (_, side))| it.attach(link.index, side));
                (State::With, attached.map(|()| true))
            }
            None => (State::Without, detach(link)),
        };
        let state = outcome.as_ref().map_or(State::Refused, |_| state);
        self.states.insert(link.index, state);
        outcome.unwrap_or_else(|error| {
            if error.errno != Errno::NODEV {
                tracing::warn!("the fast path on link {}: {error}", link.name);
            }
            true
        })
    }
}
