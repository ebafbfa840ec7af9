//! Compares things that differ by less than the machine's speed drifts: they take many short turns,
//! and each turn is set against the other's of the same round.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::report::median;

/// For each round, a figure for each rival.
pub struct Turns(Vec<Vec<f64>>);

impl Turns {
    /// The order changes from round to round, since a turn warms the caches for the next.
    pub fn take(rivals: usize, rounds: usize, mut measure: impl FnMut(usize) -> f64) -> Turns {
        let (mut order, mut random): (Vec<_>, _) =
            ((0..rivals).collect(), fastrand::Rng::with_seed(0));
        let round = |_| {
            let mut figures = vec![0.0; rivals];
            random.shuffle(&mut order);
            for rival in &order {
                figures[*rival] = measure(*rival);
            }
            figures
        };
        Turns((0..rounds).map(round).collect())
    }

    pub fn median(&self, rival: usize) -> f64 {
        median(self.0.iter().map(|round| round[rival]))
    }

    /// The median of the rounds' ratios, and its 95% confidence interval by the sign test.
    pub fn ratio(&self, rival: usize, base: usize) -> String {
        if rival == base {
            return "1".to_owned();
        }
        let mut ratios: Vec<_> = (self.0.iter())
            .map(|round| round[rival] / round[base])
            .collect();
        ratios.sort_by(f64::total_cmp);
        let (middle, reach) = (ratios.len() / 2, ratios.len().isqrt());
        let [low, median, high] = [middle - reach, middle, middle + reach].map(|at| ratios[at]);
        format!("{median:.3} ({low:.3} to {high:.3})")
    }
}

/// Keeps the calling thread on one of the cores that it may use.
pub fn stay_on_core(number: usize) {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|core| allowed.is_set(*core))
        .collect();
    let mut chosen = CpuSet::new();
    chosen.set(cores[number % cores.len()]);
    sched_setaffinity(None, &chosen).unwrap();
}
