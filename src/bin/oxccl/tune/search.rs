//! Finds one collective's fastest choice, size by size. All ranks get the same times, and so take
//! the same steps.
//!
//! The winner and the default are timed anew, since the fastest of many noisy times is too good to
//! be true.

use std::collections::HashMap;

use anyhow::Result;
use oxccl::tools::tune::{DirectForm, TunedChoice, TunedMachine};

use super::options::{Scope, case_of};
use super::results::{BufferKind, Comparison, Point, geometric_mean};
use super::samples::{Run, Samples, Stopwatch};
use crate::bench::case::Case;
use crate::bench::collective::Collective;

/// A communicator's own number is tried too.
const CHANNELS: [u8; 13] = [96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1];
/// Less may be noise.
const LEAST_GAIN: f64 = 1.02;
/// A candidate that is this many times and this many microseconds behind lacks bandwidth, and will
/// not catch up. It is dropped after two such sizes in a row.
const HOPELESS: (f64, f64) = (1.5, 30.0);
/// With no other size near, a choice is trusted up to this factor from its own.
pub const REACH: usize = 2;
const BISECTIONS: usize = 2;
/// Of a call's microseconds. It is long enough that few calls are made to find the real time.
const FIRST_GUESS: f64 = 500.0;

pub struct Search<'a> {
    scope: &'a Scope,
    ranks: usize,
    kinds: &'static [BufferKind],
    /// Those with the most channels first.
    staged: Vec<TunedChoice>,
    /// For how many sizes in a row a candidate has been hopeless.
    strikes: HashMap<TunedChoice, u8>,
    /// The last size, its choice and its fastest time.
    last: Option<(Case, Option<TunedChoice>, f64)>,
}

/// A direct form's speed does not depend on the staged one that it would replace.
fn strike_key(choice: TunedChoice) -> TunedChoice {
    match choice.form {
        DirectForm::Staged => choice,
        _ => TunedChoice { algorithm: 0, is_ll: false, ..choice },
    }
}

impl<'a> Search<'a> {
    pub fn new(scope: &'a Scope, collective: Collective, machine: &TunedMachine) -> Self {
        let most = machine.channels as u8;
        let channels = [most].into_iter().chain(CHANNELS.into_iter().filter(|&it| it < most));
        let staged = channels.flat_map(TunedChoice::all_with).collect();
        let (ranks, kinds) = (machine.ranks as usize, BufferKind::for_calls(collective, machine));
        Self { scope, ranks, kinds, staged, strikes: HashMap::new(), last: None }
    }

    /// Sizes must rise from call to call.
    pub fn measure(&mut self, watch: &dyn Stopwatch, case: &Case) -> Result<Point> {
        let expected = match self.last {
            Some((last, _, time)) => time * case.bytes as f64 / last.bytes as f64,
            None => {
                watch.time(case, Run { choice: None, buffers: BufferKind::Plain }, FIRST_GUESS)?
            }
        };
        let mut samples = Samples::new(watch, case, self.kinds, expected);
        self.screen(&mut samples)?;
        // One choice serves all kinds of buffer. A check asks what each could have by itself.
        let goals = match self.scope.check {
            true => Vec::from_iter(self.kinds.chunks(1)),
            false => Vec::from_iter(self.kinds.chunks(1).chain([self.kinds])),
        };
        samples.time_leaders(&goals)?;
        self.strike(&samples);

        let (choice, comparisons) = match self.scope.check {
            true => {
                let compare = |&kind| samples.compare(samples.winner(&[kind]), kind);
                (None, self.kinds.iter().map(compare).collect::<Result<_>>()?)
            }
            false => self.decide(&samples)?,
        };
        let from = self.crossover(&samples, choice)?;
        let fastest = comparisons.iter().map(|it| it.after.time_us).fold(f64::MAX, f64::min);
        self.last = Some((*case, choice, fastest));
        Ok(Point { case: *case, choice, from, comparisons, trials: samples.trials() })
    }

    fn screen(&self, samples: &mut Samples) -> Result<()> {
        let is_alive = |&choice: &TunedChoice| {
            self.scope.exhaustive || self.strikes.get(&strike_key(choice)).is_none_or(|&it| it < 2)
        };
        self.staged.iter().copied().filter(is_alive).try_for_each(|it| samples.add(it))?;
        if !self.kinds.contains(&BufferKind::Registered) {
            return Ok(());
        }
        // Each count of channels tries the direct forms with its fastest staged one.
        let mut tried = Vec::new();
        for (staged, runs) in samples.ranking(&[BufferKind::Plain]).into_iter().map(|it| it.0) {
            for form in DirectForm::ALL.into_iter().filter(|&form| form != DirectForm::Staged) {
                let (direct, count) = (TunedChoice { form, ..staged }, samples.candidates.len());
                if is_alive(&direct) && !tried.contains(&(runs.channels, form)) {
                    samples.add(direct)?;
                    tried.extend(
                        (samples.candidates.len() > count).then_some((runs.channels, form)),
                    );
                }
            }
        }
        Ok(())
    }

    fn strike(&mut self, samples: &Samples) {
        for &(choice, _) in &samples.candidates {
            let is_staged = choice.form == DirectForm::Staged;
            let kind = if is_staged { BufferKind::Plain } else { BufferKind::Registered };
            let (time, fastest) = (samples.time_of(choice, kind), samples.fastest(kind));
            let strikes = self.strikes.entry(strike_key(choice)).or_default();
            let is_hopeless = time > HOPELESS.0 * fastest && time > HOPELESS.1 + fastest;
            *strikes = if is_hopeless { strikes.saturating_add(1) } else { 0 };
        }
    }

    /// The winner, if it beats the default when both are timed anew.
    fn decide(&self, samples: &Samples) -> Result<(Option<TunedChoice>, Vec<Comparison>)> {
        let (winner, kinds) = (samples.winner(self.kinds), self.kinds.iter());
        let compared = kinds.clone().map(|&kind| samples.compare(winner, kind));
        let mut comparisons = compared.collect::<Result<Vec<_>>>()?;
        let gains = || comparisons.iter().map(Comparison::gain);
        if gains().any(|gain| gain >= LEAST_GAIN) && geometric_mean(gains()) > 1.0 {
            let verify =
                |&buffers| samples.watch.verify(samples.case, Run { choice: winner, buffers });
            kinds.clone().try_for_each(verify)?;
            return Ok((winner, comparisons));
        }
        comparisons.iter_mut().for_each(|it| it.after = it.before);
        Ok((None, comparisons))
    }

    /// The size from which `choice` beats that of the last size.
    fn crossover(&self, samples: &Samples, choice: Option<TunedChoice>) -> Result<Option<usize>> {
        let Samples { watch, case, expected, .. } = *samples;
        // Rounding to whole parts may put two sizes a little further apart than their factor.
        let near = self.last.filter(|(last, ..)| case.bytes < (REACH * REACH + 1) * last.bytes);
        let Some((last, earlier, _)) = near else { return Ok(None) };
        let (mut low, mut high) = (last.bytes, case.bytes);
        let between = |low: usize, high: usize| (low as f64 * high as f64).sqrt() as usize;
        for _ in 0..if earlier == choice { 0 } else { BISECTIONS } {
            let size = between(low, high) / (128 * self.ranks) * (128 * self.ranks);
            let middle = case_of(case.collective, size, self.ranks);
            let Some(middle) = middle.filter(|it| it.bytes > low) else { break };
            let mut gain = 1.0;
            for &buffers in self.kinds {
                let time = |choice| watch.time(&middle, Run { choice, buffers }, expected);
                gain *= time(earlier)? / time(choice)?;
            }
            *(if gain > 1.0 { &mut high } else { &mut low }) = middle.bytes;
        }
        Ok(Some(between(low, high).max(low + 1)))
    }
}

#[cfg(test)]
mod tests;
