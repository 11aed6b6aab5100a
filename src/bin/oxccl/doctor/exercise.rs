//! One trial's work: many small all-reduces back to back, with the ranks out of step.
//!
//! Every call has new data and its own part of the buffers, so a missing fence shows as a stale
//! element. A process has one rank, or drives them all in groups.

use std::ffi::c_int;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Result, bail};
use fastrand::Rng;
use oxccl_harness::api::{Api, DataType, RawComm, RedOp, ResultCode};
use oxccl_harness::job::Job;
use oxccl_harness::runtime::{Buffer, CaptureMode, Runtime, Stream};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::bench::Library;

const CALLS_A_ROUND: usize = 48;
/// Counts are spread evenly over the powers of two below this.
const COUNT_BITS: u32 = 15;
/// Of a fill that holds one rank's GPU back.
const MOST_DELAY_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Calls {
    pub eager: usize,
    pub replayed: usize,
}

struct Rank {
    rank: usize,
    comm: RawComm,
    stream: Stream,
    input: Buffer,
    output: Buffer,
    scratch: Buffer,
}

struct Exercise<'a> {
    job: &'a Job,
    api: Api,
    runtime: Runtime,
    ranks: usize,
    own_ranks: Vec<Rank>,
}

/// Returns only after success.
pub fn run(job: &Job, ranks: usize, seconds: u32) {
    let give_up = |error: anyhow::Error| {
        job.fail(format_args!("{error:#}"));
        job.await_failure();
    };
    let mut exercise = Exercise::new(job, ranks).map_err(give_up);
    if let Ok(exercise) = &mut exercise {
        if exercise.take_part(Duration::from_secs(seconds.into())).map_err(give_up).is_ok() {
            return;
        }
        // Exiting under a running kernel can harm others who share the GPU.
        for own in &exercise.own_ranks {
            // SAFETY: the library checks the handle.
            _ = unsafe { (exercise.api.comm_abort)(own.comm) };
        }
    }
    // SAFETY: the process ends here. Frees and exit handlers may wait for a stuck kernel.
    unsafe { libc::_exit(1) }
}

impl<'a> Exercise<'a> {
    fn new(job: &'a Job, ranks: usize) -> Result<Self> {
        let (api, runtime) = (Library::Builtin.open()?, Runtime::detect()?);
        let own = if job.size() == 1 { 0..ranks } else { job.rank()..job.rank() + 1 };
        let bytes = size_of::<u32>() * (CALLS_A_ROUND << COUNT_BITS);
        let mut own_ranks = Vec::new();
        for rank in own {
            runtime.set_device(rank % runtime.device_count())?;
            let (input, output) = (runtime.alloc(bytes)?, runtime.alloc(bytes)?);
            let (stream, scratch) = (runtime.stream()?, runtime.alloc(MOST_DELAY_BYTES)?);
            own_ranks.push(Rank { rank, comm: ptr::null_mut(), stream, input, output, scratch });
        }
        Ok(Self { job, api, runtime, ranks, own_ranks })
    }

    fn take_part(&mut self, length: Duration) -> Result<()> {
        let (id, ranks) = (self.job.unique_id(&self.api)?, self.ranks as c_int);
        let mut comms: Vec<RawComm> = vec![ptr::null_mut(); self.ranks];
        let slots = comms.as_mut_ptr();
        // SAFETY: there is a slot for each rank, which outlives the group.
        self.in_group("ncclCommInitRank", |own| unsafe {
            (self.api.comm_init_rank)(slots.add(own.rank), ranks, id, own.rank as c_int)
        })?;
        self.own_ranks.iter_mut().for_each(|own| own.comm = comms[own.rank]);

        // The ranks draw the same data and counts, and each its own delays.
        let mut shared = Rng::with_seed(1);
        let replays = self.runtime.is_gpu() && self.job.size() > 1;
        let length = if replays { length / 2 } else { length };
        let eager = self.repeat(length, || {
            let counts = counts(&mut shared);
            self.round(&counts, &mut shared, || self.enqueue(&counts))
        })?;
        let replayed = if replays { self.replay(length, &mut shared)? } else { 0 };
        self.job.report(&Calls { eager, replayed })?;
        // SAFETY: the communicator is live, and its work is done.
        self.in_group("ncclCommDestroy", |own| unsafe { (self.api.comm_destroy)(own.comm) })
    }

    fn replay(&self, length: Duration, shared: &mut Rng) -> Result<usize> {
        let (counts, stream) = (counts(shared), &self.own_ranks[0].stream);
        let graph = stream.capture(CaptureMode::ThreadLocal, || self.enqueue(&counts))?;
        let outcome =
            self.repeat(length, || self.round(&counts, shared, || Ok(graph.launch(stream)?)));
        if outcome.is_err() {
            // Destroying a graph may wait for its stuck kernels.
            std::mem::forget(graph);
        }
        outcome
    }

    /// Runs at least two rounds, and returns the number of calls.
    fn repeat(&self, length: Duration, mut round: impl FnMut() -> Result<()>) -> Result<usize> {
        let (start, mut rounds) = (Instant::now(), 0);
        while self.job.all_gather(&(rounds < 2 || start.elapsed() < length))?[0] {
            round()?;
            rounds += 1;
        }
        Ok(rounds * CALLS_A_ROUND)
    }

    fn round(
        &self,
        counts: &[usize],
        shared: &mut Rng,
        start: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut base = vec![0_u32; counts.iter().sum()];
        shared.fill(base.as_mut_bytes());
        let times =
            |factor: usize| Vec::from_iter(base.iter().map(|n| n.wrapping_mul(factor as u32)));
        // The first n odd numbers add up to n².
        let wanted = times(self.ranks * self.ranks);
        self.each(|own| {
            Ok(own.input.upload(0, times(2 * own.rank + 1).as_bytes(), &own.stream)?)
        })?;
        start()?;
        self.each(|own| self.wait(own))?;
        self.each(|own| {
            let mut got = vec![0_u32; wanted.len()];
            own.output.download(0, got.as_mut_bytes(), &own.stream)?;
            let Some(at) = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted) else {
                return Ok(());
            };
            let begun = starts(counts).zip(counts).take_while(|&(start, _)| start <= at);
            let (start, count) = begun.last().unwrap_or((0, &0));
            let (rank, index, got, wanted) = (own.rank, at - start, got[at], wanted[at]);
            bail!(
                "WRONG DATA on rank {rank}: element {index} of {count} is {got:#x}, and should be \
                 {wanted:#x}"
            )
        })
    }

    fn enqueue(&self, counts: &[usize]) -> Result<()> {
        let (kind, sum) = (DataType::Uint32.raw(), RedOp::Sum.raw());
        for (&count, start) in counts.iter().zip(starts(counts)) {
            self.each(delay_at_times)?;
            let at = start * size_of::<u32>();
            // SAFETY: the buffers hold a round of the largest counts, and outlive the work.
            self.in_group("ncclAllReduce", |own| unsafe {
                let (from, to) = (own.input.at(at), own.output.at(at));
                (self.api.all_reduce)(from, to, count, kind, sum, own.comm, own.stream.raw())
            })?;
        }
        Ok(())
    }

    /// It polls, because a failed collective holds its stream.
    fn wait(&self, own: &Rank) -> Result<()> {
        loop {
            let (is_done, mut state) = (own.stream.is_done()?, ResultCode::SUCCESS);
            for other in &self.own_ranks {
                // SAFETY: the communicator is live, and the pointer is valid for the call.
                let asked = unsafe { (self.api.comm_get_async_error)(other.comm, &mut state) };
                self.api.check("ncclCommGetAsyncError", asked)?;
                self.api.check("ncclAllReduce", state)?;
            }
            if is_done {
                return Ok(());
            }
            self.job.check()?;
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// With each rank's device current.
    fn each(&self, mut work: impl FnMut(&Rank) -> Result<()>) -> Result<()> {
        self.own_ranks.iter().try_for_each(|own| {
            self.runtime.set_device(own.rank % self.runtime.device_count())?;
            work(own)
        })
    }

    fn in_group(&self, name: &str, call: impl Fn(&Rank) -> ResultCode) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.api.check("ncclGroupStart", unsafe { (self.api.group_start)() })?;
        let called = self.each(|own| Ok(self.api.check(name, call(own))?));
        // SAFETY: the call takes no arguments.
        let ended = self.api.check(name, unsafe { (self.api.group_end)() });
        called.and(Ok(ended?))
    }
}

fn counts(shared: &mut Rng) -> Vec<usize> {
    let count = |_| {
        let most = 1 << shared.u32(..=COUNT_BITS);
        shared.usize(1..=most)
    };
    (0..CALLS_A_ROUND).map(count).collect()
}

fn starts(counts: &[usize]) -> impl Iterator<Item = usize> {
    counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)))
}

/// A fill delays a GPU even in a graph, or while the host runs ahead.
fn delay_at_times(own: &Rank) -> Result<()> {
    match fastrand::u32(..16) {
        0 => thread::sleep(Duration::from_micros(fastrand::u64(..200))),
        1..4 => own.scratch.fill(0, fastrand::usize(..MOST_DELAY_BYTES), 1, &own.stream)?,
        _ => {}
    }
    Ok(())
}
