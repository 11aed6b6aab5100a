//! Finds one collective's fastest choice, size by size. All ranks get the same times, and so take
//! the same steps.
//!
//! Every candidate is timed once, and the leaders several times. The winner and the default are
//! then timed anew, since the fastest of many noisy times is too good to be true.

use std::collections::HashMap;

use anyhow::Result;
use oxccl::tools::tune::{DirectForm, TunedChoice, TunedMachine};

use super::options::{Scope, case_of};
use super::results::{BufferKind, Comparison, Point, Trial, geometric_mean};
use crate::bench::case::Case;
use crate::bench::timing::median;

/// A communicator's own number is tried too.
const CHANNELS: [u8; 11] = [96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1];
/// How many candidates are timed again, if they are within this factor of the fastest.
const LEADERS: (usize, f64) = (2, 1.1);
const SAMPLES: usize = 3;
/// A leader that was only lucky gives way to another, which then needs its samples.
const MOST_ROUNDS: usize = 6;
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

/// `None` for a choice is whatever the library does by itself.
pub trait Stopwatch {
    /// What really runs if `choice` is asked for.
    fn planned(&self, case: &Case, choice: Option<TunedChoice>) -> Result<TunedChoice>;

    /// One call's microseconds. `expected` is roughly the fastest candidate's.
    fn time(&self, case: &Case, run: Run, expected: f64) -> Result<f64>;

    /// Fails if the result is wrong.
    fn verify(&self, case: &Case, run: Run) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub choice: Option<TunedChoice>,
    pub buffers: BufferKind,
}

impl Run {
    /// The run whose time stands for `choice` on `buffers`. Staged calls do not care about those.
    fn for_time_of(choice: TunedChoice, buffers: BufferKind) -> Self {
        let staged = TunedChoice { form: DirectForm::Staged, ..choice };
        match buffers == BufferKind::Plain || choice == staged {
            true => Self { choice: Some(staged), buffers: BufferKind::Plain },
            false => Self { choice: Some(choice), buffers },
        }
    }
}

pub struct Search<'a> {
    scope: &'a Scope,
    ranks: usize,
    pub kinds: &'static [BufferKind],
    /// Those with the most channels first.
    staged: Vec<TunedChoice>,
    /// For how many sizes in a row a candidate has been hopeless.
    strikes: HashMap<TunedChoice, u8>,
    /// The last size, its choice and its fastest time.
    last: Option<(Case, Option<TunedChoice>, f64)>,
}

/// The times at one size.
struct Samples<'a> {
    watch: &'a dyn Stopwatch,
    case: &'a Case,
    expected: f64,
    times: HashMap<Run, Vec<f64>>,
    /// Each as it is asked for, and as it runs.
    candidates: Vec<(TunedChoice, TunedChoice)>,
}

pub fn kinds_on(machine: &TunedMachine) -> &'static [BufferKind] {
    if machine.direct { &[BufferKind::Plain, BufferKind::Registered] } else { &[BufferKind::Plain] }
}

/// A direct form's speed does not depend on the staged one that it would replace.
fn strike_key(choice: TunedChoice) -> TunedChoice {
    match choice.form {
        DirectForm::Staged => choice,
        _ => TunedChoice { algorithm: 0, is_ll: false, ..choice },
    }
}

impl<'a> Search<'a> {
    pub fn new(scope: &'a Scope, machine: &TunedMachine) -> Self {
        let most = machine.channels as u8;
        let channels = [most].into_iter().chain(CHANNELS.into_iter().filter(|&it| it < most));
        let staged = channels.flat_map(TunedChoice::all_with).collect();
        let (ranks, kinds) = (machine.ranks as usize, kinds_on(machine));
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
        let mut samples =
            Samples { watch, case, expected, times: HashMap::new(), candidates: vec![] };
        self.screen(&mut samples)?;
        // One choice serves both kinds of buffer. A check asks what each could have by itself.
        let goals = match self.scope.check {
            true => Vec::from_iter(self.kinds.chunks(1)),
            false => Vec::from_iter(self.kinds.chunks(1).chain([self.kinds])),
        };
        samples.time_leaders(&goals)?;
        self.strike(&samples);

        let (choice, comparisons) = match self.scope.check {
            true => {
                let compare = |&kind| samples.compare(samples.winner(&[kind]), kind, 5);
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
        let compared = kinds.clone().map(|&kind| samples.compare(winner, kind, SAMPLES));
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

impl Samples<'_> {
    /// Times `choice`, unless it cannot run as asked or runs as an earlier one does.
    fn add(&mut self, choice: TunedChoice) -> Result<()> {
        let runs = self.watch.planned(self.case, Some(choice))?;
        let is_as_asked = TunedChoice { channels: choice.channels, ..runs } == choice;
        if is_as_asked && self.candidates.iter().all(|known| known.1 != runs) {
            self.candidates.push((choice, runs));
            self.sample(Run::for_time_of(choice, BufferKind::Registered))?;
        }
        Ok(())
    }

    fn sample(&mut self, run: Run) -> Result<()> {
        let time = self.watch.time(self.case, run, self.expected)?;
        self.times.entry(run).or_default().push(time);
        Ok(())
    }

    fn time_of(&self, choice: TunedChoice, buffers: BufferKind) -> f64 {
        median(&self.times[&Run::for_time_of(choice, buffers)])
    }

    fn fastest(&self, buffers: BufferKind) -> f64 {
        self.candidates.iter().map(|it| self.time_of(it.0, buffers)).fold(f64::MAX, f64::min)
    }

    /// Best first, by how far each is behind the fastest on its worse kind of buffer.
    fn ranking(&self, kinds: &[BufferKind]) -> Vec<((TunedChoice, TunedChoice), f64)> {
        let fastest = Vec::from_iter(kinds.iter().map(|&kind| (kind, self.fastest(kind))));
        let score = |choice| {
            let lags = fastest.iter().map(|&(kind, best)| self.time_of(choice, kind) / best);
            // The better kind breaks a tie.
            lags.clone().fold(0.0, f64::max) + 0.01 * (geometric_mean(lags) - 1.0)
        };
        // On plain buffers a direct form is its staged one over again.
        let has_forms = kinds.contains(&BufferKind::Registered);
        let all = self.candidates.iter().filter(|it| has_forms || it.0.form == DirectForm::Staged);
        let mut ranking = Vec::from_iter(all.map(|&it| (it, score(it.0))));
        ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranking
    }

    /// There is none for a reduction that must stay on rings.
    fn winner(&self, kinds: &[BufferKind]) -> Option<TunedChoice> {
        self.ranking(kinds).first().map(|it| it.0.0)
    }

    fn time_leaders(&mut self, goals: &[&[BufferKind]]) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            let mut runs = Vec::new();
            for &kinds in goals {
                let ranking = self.ranking(kinds);
                let is_close = |it: &&(_, f64)| it.1 <= LEADERS.1 * ranking[0].1;
                for &((choice, _), _) in ranking.iter().take(LEADERS.0).filter(is_close) {
                    for run in kinds.iter().map(|&kind| Run::for_time_of(choice, kind)) {
                        let is_due = self.times[&run].len() < SAMPLES && !runs.contains(&run);
                        runs.extend(is_due.then_some(run));
                    }
                }
            }
            runs.into_iter().try_for_each(|run| self.sample(run))?;
        }
        Ok(())
    }

    /// In turns, so that a drift meets both. What runs alike is timed once.
    fn compare(
        &self,
        choice: Option<TunedChoice>,
        buffers: BufferKind,
        rounds: usize,
    ) -> Result<Comparison> {
        let planned = |choice| {
            let runs = self.watch.planned(self.case, choice)?;
            let form = if buffers == BufferKind::Plain { DirectForm::Staged } else { runs.form };
            anyhow::Ok(TunedChoice { form, ..runs })
        };
        let (plans, mut times) = ([planned(None)?, planned(choice)?], [vec![], vec![]]);
        let sides = if plans[0] == plans[1] { 1 } else { 2 };
        for _ in 0..rounds {
            for (choice, times) in [None, choice].into_iter().zip(&mut times).take(sides) {
                times.push(self.watch.time(self.case, Run { choice, buffers }, self.expected)?);
            }
        }
        let trial = |at: usize| Trial { buffers, choice: plans[at], time_us: median(&times[at]) };
        Ok(Comparison { before: trial(0), after: trial(sides - 1) })
    }

    fn trials(&self) -> Vec<Trial> {
        let trial = |&(choice, runs): &(TunedChoice, TunedChoice)| {
            let buffers = Run::for_time_of(choice, BufferKind::Registered).buffers;
            Trial { buffers, choice: runs, time_us: self.time_of(choice, buffers) }
        };
        self.candidates.iter().map(trial).collect()
    }
}

#[cfg(test)]
mod tests;
