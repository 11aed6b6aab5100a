//! The candidates' times at one size. Every candidate is timed once, and the leaders again for as
//! long as noise could change their order.

use std::collections::HashMap;

use anyhow::Result;
use oxccl::tools::tune::{DirectForm, TunedChoice};

use super::results::{BufferKind, Comparison, Trial, geometric_mean};
use crate::bench::case::Case;
use crate::bench::timing::median;

/// So many candidates get the least samples in any case, if they are within this factor of the best.
const LEADERS: (usize, f64) = (2, 1.1);
/// So many may get more.
const CONTENDERS: usize = 5;
const LEAST_SAMPLES: usize = 3;
const MOST_SAMPLES: usize = 25;
/// The standard error, as a part of a time, at which that is known well enough.
const PRECISION: f64 = 0.007;
/// Of a size's time, for finding its winner. The rest is for comparing that with the default.
const SHARE_OF_SEARCH: f64 = 0.7;

/// `None` for a choice is whatever the library does by itself.
pub trait Stopwatch {
    /// What really runs if `choice` is asked for.
    fn planned(&self, case: &Case, choice: Option<TunedChoice>) -> Result<TunedChoice>;

    /// One call's microseconds. `expected` is roughly the fastest candidate's.
    fn time(&self, case: &Case, run: Run, expected: f64) -> Result<f64>;

    /// How much of the present size's share of the time has gone, from 0 to 1 and beyond.
    fn spent(&self) -> f64;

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

pub struct Samples<'a> {
    pub watch: &'a dyn Stopwatch,
    pub case: &'a Case,
    kinds: &'a [BufferKind],
    /// See [`Stopwatch::time`].
    pub expected: f64,
    times: HashMap<Run, Vec<f64>>,
    /// Each as it is asked for, and as it runs.
    pub candidates: Vec<(TunedChoice, TunedChoice)>,
}

/// The standard deviation of one sample as a part of its time, or 0 if no list has two.
fn noise<'a>(lists: impl Iterator<Item = &'a Vec<f64>>) -> f64 {
    let (mut squares, mut freedom) = (0.0, 0);
    for times in lists {
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        squares += times.iter().map(|time| (time / mean - 1.0).powi(2)).sum::<f64>();
        freedom += times.len().saturating_sub(1);
    }
    (squares / freedom.max(1) as f64).sqrt()
}

impl<'a> Samples<'a> {
    pub fn new(
        watch: &'a dyn Stopwatch,
        case: &'a Case,
        kinds: &'a [BufferKind],
        expected: f64,
    ) -> Self {
        Self { watch, case, kinds, expected, times: HashMap::new(), candidates: Vec::new() }
    }

    /// Times `choice`, unless it cannot run as asked or runs as an earlier one does.
    pub fn add(&mut self, choice: TunedChoice) -> Result<()> {
        let runs = self.watch.planned(self.case, Some(choice))?;
        let is_as_asked = TunedChoice { channels: choice.channels, ..runs } == choice;
        if is_as_asked && self.candidates.iter().all(|known| known.1 != runs) {
            self.candidates.push((choice, runs));
            self.own_runs(choice).try_for_each(|run| self.sample(run))?;
        }
        Ok(())
    }

    /// Those that no other candidate has.
    fn own_runs(&self, choice: TunedChoice) -> impl Iterator<Item = Run> + use<'a> {
        let is_staged = choice.form == DirectForm::Staged;
        let kinds = self.kinds.iter().filter(move |&&it| is_staged == (it == BufferKind::Plain));
        kinds.map(move |&buffers| Run { choice: Some(choice), buffers })
    }

    fn sample(&mut self, run: Run) -> Result<()> {
        let time = self.watch.time(self.case, run, self.expected)?;
        self.times.entry(run).or_default().push(time);
        Ok(())
    }

    pub fn time_of(&self, choice: TunedChoice, buffers: BufferKind) -> f64 {
        median(&self.times[&Run::for_time_of(choice, buffers)])
    }

    pub fn fastest(&self, buffers: BufferKind) -> f64 {
        self.candidates.iter().map(|it| self.time_of(it.0, buffers)).fold(f64::MAX, f64::min)
    }

    /// Best first, by how far each is behind the fastest on its worst kind of buffer.
    pub fn ranking(&self, kinds: &[BufferKind]) -> Vec<((TunedChoice, TunedChoice), f64)> {
        let fastest = Vec::from_iter(kinds.iter().map(|&kind| (kind, self.fastest(kind))));
        let score = |choice| {
            let lags = fastest.iter().map(|&(kind, best)| self.time_of(choice, kind) / best);
            // The other kinds break a tie.
            lags.clone().fold(0.0, f64::max) + 0.01 * (geometric_mean(lags) - 1.0)
        };
        // On plain buffers a direct form is its staged one over again.
        let has_forms = kinds != [BufferKind::Plain];
        let all = self.candidates.iter().filter(|it| has_forms || it.0.form == DirectForm::Staged);
        let mut ranking = Vec::from_iter(all.map(|&it| (it, score(it.0))));
        ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranking
    }

    /// There is none for a reduction that must stay on rings.
    pub fn winner(&self, kinds: &[BufferKind]) -> Option<TunedChoice> {
        self.ranking(kinds).first().map(|it| it.0.0)
    }

    /// Each goal is a winner for these kinds of buffer.
    pub fn time_leaders(&mut self, goals: &[&[BufferKind]]) -> Result<()> {
        // A leader that was only lucky gives way to another, which then needs its samples.
        for _ in 0..2 * MOST_SAMPLES {
            let mut runs = Vec::new();
            for run in goals.iter().flat_map(|kinds| self.due(kinds)) {
                runs.extend((!runs.contains(&run)).then_some(run));
            }
            if runs.is_empty() {
                break;
            }
            runs.into_iter().try_for_each(|run| self.sample(run))?;
        }
        Ok(())
    }

    /// What needs another sample before there is a winner.
    fn due(&self, kinds: &[BufferKind]) -> Vec<Run> {
        let runs_of = |choice| kinds.iter().map(move |&kind| Run::for_time_of(choice, kind));
        // In the candidates' order, since all ranks must round alike.
        let all = self.candidates.iter().flat_map(|it| self.own_runs(it.0));
        let noise = noise(all.map(|run| &self.times[&run]));
        let error = |run: &Run| noise / (self.times[run].len() as f64).sqrt();
        let is_vague = |run: &Run| {
            error(run) > PRECISION
                && self.times[run].len() < MOST_SAMPLES
                && self.watch.spent() < SHARE_OF_SEARCH
        };
        let (ranking, mut due) = (self.ranking(kinds), Vec::new());
        for (place, &((choice, _), score)) in ranking.iter().take(CONTENDERS).enumerate() {
            let ((first, _), best) = ranking[0];
            if place < LEADERS.0 && score <= LEADERS.1 * best {
                due.extend(runs_of(choice).filter(|run| self.times[run].len() < LEAST_SAMPLES));
            }
            for (own, firsts) in runs_of(choice).zip(runs_of(first)).filter(|it| it.0 != it.1) {
                if score / best - 1.0 < 3.0 * error(&own).hypot(error(&firsts)) {
                    due.extend([own, firsts].into_iter().filter(is_vague));
                }
            }
        }
        due
    }

    /// In turns, so that a drift meets both. What runs alike is timed once.
    pub fn compare(&self, choice: Option<TunedChoice>, buffers: BufferKind) -> Result<Comparison> {
        let planned = |choice| {
            let runs = self.watch.planned(self.case, choice)?;
            let form = if buffers == BufferKind::Plain { DirectForm::Staged } else { runs.form };
            anyhow::Ok(TunedChoice { form, ..runs })
        };
        let (plans, mut times) = ([planned(None)?, planned(choice)?], [vec![], vec![]]);
        let sides = if plans[0] == plans[1] { 1 } else { 2 };
        for round in 0..MOST_SAMPLES {
            let is_known = noise(times.iter()) <= PRECISION * (round as f64).sqrt();
            if round >= LEAST_SAMPLES && (is_known || sides == 1 || self.watch.spent() >= 1.0) {
                break;
            }
            for (choice, times) in [None, choice].into_iter().zip(&mut times).take(sides) {
                times.push(self.watch.time(self.case, Run { choice, buffers }, self.expected)?);
            }
        }
        let trial = |at: usize| Trial { buffers, choice: plans[at], time_us: median(&times[at]) };
        Ok(Comparison { before: trial(0), after: trial(sides - 1) })
    }

    pub fn trials(&self) -> Vec<Trial> {
        let trials = |&(asked, choice): &(TunedChoice, TunedChoice)| {
            let trial = move |run: Run| Trial {
                buffers: run.buffers,
                choice,
                time_us: median(&self.times[&run]),
            };
            self.own_runs(asked).map(trial)
        };
        self.candidates.iter().flat_map(trials).collect()
    }
}
