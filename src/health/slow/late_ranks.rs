//! Finds the ranks of a communicator that take longer than their peers, again and again. No I/O.
//!
//! It counts how often a rank is the slower one, and not by how much. So one long pause, such as a
//! checkpoint, weighs no more than any other step.

use std::collections::VecDeque;
use std::mem::replace;

use super::timeline::Stretch;

/// Stretches are joined until some rank has worked this long, or there are so many.
const LEAST_WORK_NS: f32 = 500_000.0;
const MOST_JOINED: u32 = 32;
/// A verdict rests on at most so many samples.
const JUDGED: usize = 128;
/// More are kept, to pick the heavy ones from. Large communicators keep fewer.
const MOST_KEPT: usize = 512;
const MOST_KEPT_OF_ALL_RANKS: usize = 1 << 18;
/// A sample is heavy if it holds half the work of the one at this place from the top.
const HEAVY_PLACE: usize = 32;
/// A sample weighs at most so many times the one with this share of all above it. So a step's
/// longest stretch counts in full, and a rare pause does not.
const MOST_WEIGHT: f32 = 4.0;
const RARE_ONE_IN: usize = 32;
/// With less work between calls, it is the launches that differ.
const LEAST_WORK_A_CALL_NS: f32 = 20_000.0;
const LEAST_EXCESS: f64 = 0.05;
pub const LEAST_SHARE: f64 = 0.02;
/// A rank or a link that was named stays so while it reaches this much of each limit.
pub const HYSTERESIS: f64 = 0.7;

/// All ranks' work over the same calls.
#[derive(Clone, Default)]
struct WorkSample {
    calls: f32,
    /// With the stretches whose work could not be compared.
    elapsed_ns: f32,
    /// How many stretches had sends or receives, and in how many the ranks' orders differed.
    with_transfers: u32,
    unlike: u32,
    /// By rank.
    own_ns: Vec<f32>,
    /// The middle one of those, and its neighbours.
    middle: [f32; 3],
}

impl WorkSample {
    /// The rank's work, and the median of the other ranks'.
    fn compare(&self, rank: usize) -> (f32, f32) {
        let (own, [below, middle, above]) = (self.own_ns[rank], self.middle);
        let usual = match self.own_ns.len() % 2 {
            0 if own >= middle => below,
            0 => middle,
            _ if own > middle => (below + middle) / 2.0,
            _ if own < middle => (middle + above) / 2.0,
            _ => (below + above) / 2.0,
        };
        (own, usual)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LateRank {
    pub rank: usize,
    pub excess: f64,
    pub share: f64,
    pub observed_ms: u64,
}

/// It takes all its memory at once, so that a running job's heap does not grow.
pub struct LateRankJudge {
    /// The latest first.
    samples: VecDeque<WorkSample>,
    /// Empty ones, until as many are kept as can be.
    spare: Vec<WorkSample>,
    open: WorkSample,
    joined: u32,
    named: Vec<usize>,
}

impl LateRankJudge {
    /// For two ranks or more.
    pub fn new(ranks: usize) -> Self {
        let kept = (MOST_KEPT_OF_ALL_RANKS / ranks).clamp(JUDGED, MOST_KEPT);
        let open = WorkSample { own_ns: vec![0.0; ranks], ..WorkSample::default() };
        let (samples, spare) = (VecDeque::with_capacity(kept), vec![open.clone(); kept]);
        Self { samples, spare, open, joined: 0, named: Vec::new() }
    }

    /// `stretches` has one for each rank, over so many `calls`.
    pub fn add(&mut self, calls: u64, stretches: &[Stretch]) {
        let open = &mut self.open;
        if stretches.iter().all(|it| it.pattern.is_some()) {
            open.with_transfers += u32::from(stretches.iter().any(|it| it.pattern != Some(0)));
            if stretches.iter().all(|it| it.pattern == stretches[0].pattern) {
                open.own_ns
                    .iter_mut()
                    .zip(stretches)
                    .for_each(|(own, it)| *own += it.own_ns as f32);
                open.calls += calls as f32;
            } else {
                open.unlike += 1;
            }
        }
        open.elapsed_ns += stretches[0].elapsed_ns as f32;
        self.joined += 1;
        if self.joined < MOST_JOINED && open.own_ns.iter().all(|&own| own < LEAST_WORK_NS) {
            return;
        }
        let mut sorted = open.own_ns.clone();
        sorted.sort_by(f32::total_cmp);
        let half = sorted.len() / 2;
        open.middle = [half - 1, half, half + 1].map(|at| sorted[at.min(sorted.len() - 1)]);
        let reused = self.spare.pop().or_else(|| self.samples.pop_back());
        let mut own_ns = reused.unwrap_or_default().own_ns;
        own_ns.fill(0.0);
        self.samples.push_front(replace(open, WorkSample { own_ns, ..WorkSample::default() }));
        self.joined = 0;
    }

    pub fn verdict(&mut self) -> Vec<LateRank> {
        if self.samples.is_empty() || self.spans_stages() {
            self.named.clear();
            return Vec::new();
        }
        let (ranks, longest) = (self.samples[0].own_ns.len(), self.longest_counted());
        let test = |rank, least_work| self.test(rank, least_work, longest);
        // A delay once in a step, such as for data, shows only in the step's longest stretch.
        let judge = |rank| test(rank, 0.0).or_else(|| test(rank, self.heavy(rank)));
        let late = Vec::from_iter((0..ranks).filter_map(judge));
        self.named = late.iter().map(|it| it.rank).collect();
        late
    }

    /// A pipeline's stages need not have equal work, even in stretches with no transfers. A single
    /// exchange does not show stages, and nor does a transfer that now and then overtakes a call.
    fn spans_stages(&self) -> bool {
        let unlike: u32 = self.samples.iter().map(|it| it.unlike).sum();
        unlike >= 2 && 4 * unlike >= self.samples.iter().map(|it| it.with_transfers).sum()
    }

    /// The most time that one sample counts for.
    fn longest_counted(&self) -> f32 {
        let mut times = Vec::from_iter(self.samples.iter().map(|sample| sample.elapsed_ns));
        let place = times.len().div_ceil(RARE_ONE_IN).min(times.len() - 1);
        MOST_WEIGHT * *times.select_nth_unstable_by(place, |a, b| b.total_cmp(a)).1
    }

    /// The least work of a heavy sample. Neither side's delay can make a sample one.
    fn heavy(&self, rank: usize) -> f32 {
        let both = self.samples.iter().map(|sample| sample.compare(rank));
        let mut work = Vec::from_iter(both.map(|(own, usual)| own.min(usual)));
        let place = HEAVY_PLACE.min(work.len() - 1);
        *work.select_nth_unstable_by(place, |a, b| b.total_cmp(a)).1 / 2.0
    }

    /// A sign test on the latest samples that hold at least `least_work`.
    fn test(&self, rank: usize, least_work: f32, longest: f32) -> Option<LateRank> {
        let (mut own_ns, mut elapsed_ns, mut counted_ns, mut calls) = (0.0, 0.0, 0.0, 0.0);
        // The part of the rank's work that the others did not need.
        let mut extra = Vec::with_capacity(JUDGED);
        for sample in &self.samples {
            let (own, usual) = sample.compare(rank);
            if extra.len() == JUDGED {
                break;
            }
            elapsed_ns += f64::from(sample.elapsed_ns);
            let weight = (longest / sample.elapsed_ns.max(1.0)).min(1.0);
            counted_ns += f64::from(weight * sample.elapsed_ns);
            if own.min(usual) >= least_work {
                (own_ns, calls) = (own_ns + weight * own, calls + weight * sample.calls);
                extra.push(f64::from((own - usual) / own.max(1.0)));
            }
        }
        let (count, slower) = (extra.len(), extra.iter().filter(|&&it| it > 0.0).count());
        let deviations = (2.0 * slower as f64 - count as f64) / (count.max(1) as f64).sqrt();
        // The more ranks there are, the likelier it is that one is unlucky.
        let needed = (18.0 + 2.0 * (self.samples[0].own_ns.len() as f64).ln()).sqrt();
        let scale = if self.named.contains(&rank) { HYSTERESIS } else { 1.0 };
        if deviations < scale * needed || own_ns < calls * LEAST_WORK_A_CALL_NS {
            return None;
        }
        let extra = *extra.select_nth_unstable_by(count / 2, f64::total_cmp).1;
        let excess = extra / (1.0 - extra).max(1e-6);
        let share = (extra * f64::from(own_ns) / counted_ns.max(1.0)).min(1.0);
        let late = LateRank { rank, excess, share, observed_ms: (elapsed_ns / 1e6) as u64 };
        (excess >= scale * LEAST_EXCESS && share >= scale * LEAST_SHARE).then_some(late)
    }
}
