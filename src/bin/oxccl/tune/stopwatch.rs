//! Forces a choice on a thread's ranks, and times it with the benchmark's loops.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use oxccl::tools::tune::{TunedChoice, TunedRank};
use oxccl_harness::api::DataType;

use super::options::case_of;
use super::results::BufferKind;
use super::samples::{Run, Stopwatch};
use crate::bench::case::Case;
use crate::bench::collective::{Collective, Operation};
use crate::bench::options::{Average, Blocking, Method, Registration};
use crate::bench::own_ranks::OwnRanks;
use crate::bench::pattern::Pattern;
use crate::bench::workload::{Buffers, Workloads};
use crate::bench::{check, timing};

/// How long a timed loop should be.
const LOOP_MICROSECONDS: f64 = 1000.0;
/// A shorter call is replayed from a graph, or the host's time to launch it would hide the kernel's.
const LONG_CALL_MICROSECONDS: f64 = 400.0;
/// On a GPU, one such call shows its time.
const STEADY_CALL_MICROSECONDS: f64 = 3000.0;
/// So many hide what a replay itself costs.
const CALLS_IN_A_GRAPH: f64 = 100.0;
/// Of an even share of the time that is left. The largest sizes come last, and need the rest.
const SHARE_OF_A_SIZE: f64 = 0.4;

const ONE_CALL: Method = Method {
    iters: 1,
    agg_iters: 1,
    warmup_iters: 1,
    repeats: 2,
    run_cycles: 1,
    blocking: Blocking::None,
    checks: 1,
    graph_launches: 0,
    average: Average::Max,
    unalign: 0,
    local_register: Registration::None,
    fixed_buffers: false,
    split: false,
    sleep_us: 0,
};

/// All ranks get this from the same measurement.
#[derive(Debug, derive_more::Display)]
#[display("the time limit has passed")]
pub struct OutOfTime;

pub struct RankStopwatch<'a> {
    ranks: &'a OwnRanks<'a>,
    tuned: &'a [TunedRank],
    pattern: Pattern,
    /// Plain and perhaps registered, and then by rank.
    buffers: Vec<Vec<Buffers>>,
    deadline: Instant,
    /// When the present size began, and its share of the time.
    share: Cell<(Instant, Duration)>,
    /// See [`Stopwatch::spent`]. All ranks have the same.
    spent: Cell<f64>,
}

impl<'a> RankStopwatch<'a> {
    pub fn new(
        (ranks, tuned): (&'a OwnRanks<'a>, &'a [TunedRank]),
        cases: &[Case],
        can_be_direct: bool,
        limit: Duration,
    ) -> Result<Self> {
        let kinds = &BufferKind::ALL[..1 + usize::from(can_be_direct)];
        let allocate = |&kind| {
            let is_plain = kind == BufferKind::Plain;
            let local_register = if is_plain { Registration::None } else { Registration::Local };
            Buffers::for_each(ranks, cases, &Method { local_register, ..ONE_CALL })
        };
        let buffers = kinds.iter().map(allocate).collect::<Result<_>>()?;
        let size = ranks.comms[0].ranks;
        let pattern = Pattern::new(DataType::Float32, Some(Operation::Sum), size);
        let (now, spent) = (Instant::now(), Cell::default());
        let (deadline, share) = (now + limit, Cell::new((now, limit)));
        let watch = Self { ranks, tuned, pattern, buffers, deadline, share, spent };

        // No call writes to these inputs.
        let largest = cases.iter().map(|case| case.bytes).max().unwrap_or(0);
        let whole = case_of(Collective::AllReduce, largest, size).context("no size")?;
        for &kind in kinds {
            watch.with_work(&whole, kind, &ONE_CALL, |all| {
                for work in &all.each {
                    work.comm.select()?;
                    work.write_input(0, 0)?;
                }
                Ok(ranks.wait()?)
            })?;
        }
        Ok(watch)
    }

    /// `left` counts that size too.
    pub fn begin_size(&self, left: usize) {
        let now = Instant::now();
        let share = (self.deadline - now).mul_f64(SHARE_OF_A_SIZE / left as f64);
        self.share.set((now, share));
        self.spent.set(0.0);
    }

    pub fn release(self) -> Result<()> {
        let mut all = self.buffers.into_iter().flat_map(|it| it.into_iter().zip(&self.ranks.comms));
        all.try_for_each(|(own, comm)| own.release(comm))
    }

    fn with_work<T>(
        &self,
        case: &Case,
        kind: BufferKind,
        method: &Method,
        work: impl FnOnce(&Workloads) -> Result<T>,
    ) -> Result<T> {
        let prepared = self.ranks.comms.iter().map(|comm| comm.prepare(case));
        let memory = (
            &self.buffers[usize::from(kind != BufferKind::Plain)][..],
            &prepared.collect::<Result<Vec<_>, _>>()?[..],
        );
        work(&Workloads::new(
            self.ranks,
            (case, kind == BufferKind::InPlace),
            method,
            &self.pattern,
            memory,
        ))
    }

    fn method(&self, expected: f64) -> Method {
        let calls = LOOP_MICROSECONDS / expected;
        let is_gpu = self.ranks.comms[0].runtime.is_gpu();
        if is_gpu && expected > STEADY_CALL_MICROSECONDS {
            return Method { warmup_iters: 0, repeats: 1, ..ONE_CALL };
        }
        if !is_gpu || expected > LONG_CALL_MICROSECONDS {
            return Method { iters: calls.ceil().clamp(1.0, 200.0) as u32, ..ONE_CALL };
        }
        let iters = calls.ceil().min(CALLS_IN_A_GRAPH);
        let graph_launches = (calls / iters).ceil().min(3.0) as u32;
        Method { iters: iters as u32, graph_launches, ..ONE_CALL }
    }
}

impl Stopwatch for RankStopwatch<'_> {
    fn planned(&self, case: &Case, choice: Option<TunedChoice>) -> Result<TunedChoice> {
        let name = case.collective.to_string();
        let all = self.tuned.iter().map(|rank| rank.force(&name, case.count, choice));
        Ok(all.collect::<Result<Vec<_>, _>>()?[0])
    }

    /// The slowest rank's, in the faster loop: other work can only lengthen one.
    fn time(&self, case: &Case, run: Run, expected: f64) -> Result<f64> {
        let (method, runs) = (self.method(expected), self.planned(case, run.choice)?);
        let times = self.with_work(case, run.buffers, &method, |all| {
            let times = timing::measure_as_filled(all)?;
            Ok(self.ranks.check_health().map(|()| times.whole)?)
        });
        let times = times.with_context(|| format!("{runs}, on {} buffers", run.buffers))?;
        let ((start, share), is_late) = (self.share.get(), Instant::now() > self.deadline);
        let own = (times, is_late, start.elapsed().div_duration_f64(share));
        let (times, are_late, spent): (Vec<_>, Vec<_>, Vec<_>) =
            self.ranks.peers.all_gather(&[own])?.into_iter().collect();
        self.spent.set(spent[0]);
        if are_late.contains(&true) {
            bail!(OutOfTime);
        }
        let loops = timing::combine(&times.concat(), method.average);
        Ok(loops.into_iter().fold(f64::MAX, f64::min).max(1e-3))
    }

    fn spent(&self) -> f64 {
        self.spent.get()
    }

    fn verify(&self, case: &Case, run: Run) -> Result<()> {
        let runs = self.planned(case, run.choice)?;
        let results =
            self.with_work(case, run.buffers, &ONE_CALL, |all| Ok(check::verify(all)?))?;
        match results.into_iter().find_map(|result| result.first) {
            Some(wrong) => {
                bail!("{runs}, on {} buffers, gave a wrong result: {wrong}", run.buffers)
            }
            None => Ok(()),
        }
    }
}
