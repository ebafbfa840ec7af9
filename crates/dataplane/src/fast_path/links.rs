//! Which links have the programs now, and the steps that bring them in line with the plan.

use std::collections::HashMap;

use marline_netlink::route::{Link, Routing};
use marline_netlink::{Errno, Error};

use super::plan::Plan;
use super::programs::Programs;

/// Is told how many links have the programs, whenever all are as planned.
pub type Report = Box<dyn Fn(usize) + Send>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Attached,
    Detached,
    /// The kernel refused a change, so the link may have either program. Attaching is tried again
    /// only when the plan changes.
    Refused,
}

struct Step {
    link: Link,
    attach: bool,
}

pub struct Links {
    routing: Routing,
    plan: Plan,
    /// Loaded for the plan's pools. After a failure, loading is tried again when those change.
    programs: Option<Programs>,
    /// By link index. A link that is not here may have an earlier agent's programs.
    states: HashMap<u32, State>,
    /// What is left to do, with the next step last. `None` if the links must be listed first.
    steps: Option<Vec<Step>>,
    report: Report,
}

impl Links {
    pub fn new(routing: Routing, report: Report) -> Self {
        Self {
            routing,
            plan: Plan::default(),
            programs: None,
            states: HashMap::new(),
            steps: None,
            report,
        }
    }

    pub fn set_plan(&mut self, plan: Plan) {
        if plan.pools != self.plan.pools {
            self.programs = None;
            if !plan.pools.is_empty() {
                match Programs::load(&plan.pools) {
                    Ok(programs) => self.programs = Some(programs),
                    Err(error) => tracing::warn!("no fast path: {error}"),
                }
            }
            self.states.retain(|_, state| *state == State::Detached);
        }
        self.states.retain(|_, state| *state != State::Refused);
        self.plan = plan;
    }

    /// Makes the next step begin by listing the links again.
    pub fn resync(&mut self) {
        self.steps = None;
    }

    fn list_steps(&mut self) -> Result<Vec<Step>, Error> {
        let with_ingress_qdisc = self.routing.links_with_ingress_qdisc()?;
        let (mut states, mut steps) = (HashMap::new(), Vec::new());
        for link in self.routing.links()? {
            let has_ingress_qdisc = with_ingress_qdisc.contains(&link.index);
            let attach = self.programs.is_some() && self.plan.wants(&link, has_ingress_qdisc);
            let state = self.states.get(&link.index).copied();
            if let Some(state) = state {
                states.insert(link.index, state);
            }
            let needs_change = match state {
                None => true,
                Some(State::Detached) => attach,
                Some(State::Attached | State::Refused) => !attach,
            };
            if needs_change {
                steps.push(Step { link, attach });
            }
        }
        self.states = states;
        // Detaching is done first, because policy depends on it and only speed on attaching.
        steps.sort_by_key(|step| !step.attach);
        Ok(steps)
    }

    /// Takes steps until one has changed a link. Returns whether more are left.
    pub fn step(&mut self) -> Result<bool, Error> {
        let mut steps = match self.steps.take() {
            Some(steps) => steps,
            None => self.list_steps()?,
        };
        while let Some(step) = steps.pop() {
            if self.take(&step) {
                break;
            }
        }
        let is_done = steps.is_empty();
        if is_done {
            let attached = self
                .states
                .values()
                .filter(|state| **state == State::Attached);
            (self.report)(attached.count());
        }
        self.steps = Some(steps);
        Ok(!is_done)
    }

    /// Returns false if there turned out to be nothing to do.
    fn take(&mut self, Step { link, attach }: &Step) -> bool {
        let (state, outcome) = match &self.programs {
            Some(programs) if *attach => {
                (State::Attached, programs.attach(link.index).map(|()| true))
            }
            _ => (State::Detached, Programs::detach(link.index)),
        };
        match outcome {
            Ok(changed) => {
                self.states.insert(link.index, state);
                changed
            }
            Err(error) => {
                self.states.insert(link.index, State::Refused);
                if error.errno != Errno::NODEV {
                    tracing::warn!("the fast path on link {}: {error}", link.name);
                }
                true
            }
        }
    }
}

/// Detaches the programs from every link, and returns the names of the links that had them.
pub fn remove(routing: &mut Routing) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    if marline_bpf::check().is_ok() {
        for link in routing.links()? {
            if Programs::detach(link.index)? {
                names.push(link.name);
            }
        }
    }
    Ok(names)
}
