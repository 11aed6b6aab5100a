//! Times a workload on one rank, and combines the ranks' times.

use std::time::{Duration, Instant};

use oxccl_harness::Result;
use oxccl_harness::runtime::{CaptureMode, Runtime};

use super::options::Average;
use super::workload::Workload;

/// This rank's microseconds a call, for each repeat of the timed loop.
pub struct Times {
    pub whole: Vec<f64>,
    /// The part before an eager call returns.
    pub on_host: Option<Vec<f64>>,
}

pub fn measure(work: &Workload, runtime: &Runtime) -> Result<Times> {
    let (comm, method) = (work.comm, work.method);
    let (iters, calls) = (method.iters as usize, method.agg_iters as usize);
    for slot in 0..work.slots(iters.max(method.warmup_iters as usize) * calls) {
        work.write_input(slot, 0)?;
    }
    // A rank that waits here sleeps, where inside a collective it would spin against the others.
    comm.job.barrier()?;
    work.enqueue(method.warmup_iters as usize, calls)?;
    comm.wait()?;

    let timed_calls = (iters * calls) as f64 * f64::from(method.graph_launches.max(1));
    let each = |times: Vec<Duration>| {
        times.iter().map(|time| time.as_secs_f64() * 1e6 / timed_calls).collect()
    };
    if method.graph_launches > 0 {
        return Ok(Times { whole: each(time_replays(work, runtime)?), on_host: None });
    }
    let (on_host, whole) = time_eagerly(work)?;
    Ok(Times { whole: each(whole), on_host: Some(each(on_host)) })
}

/// The host's clock, so that the cost of making each call counts: until the last call has
/// returned, and until the work is done.
fn time_eagerly(work: &Workload) -> Result<(Vec<Duration>, Vec<Duration>)> {
    let (comm, method) = (work.comm, work.method);
    let time_once = |_| {
        comm.align()?;
        let start = Instant::now();
        work.enqueue(method.iters as usize, method.agg_iters as usize)?;
        let enqueued = start.elapsed();
        comm.wait()?;
        Ok((enqueued, start.elapsed()))
    };
    (0..method.repeats).map(time_once).collect()
}

/// The device's clock.
fn time_replays(work: &Workload, runtime: &Runtime) -> Result<Vec<Duration>> {
    let (comm, method, stream) = (work.comm, work.method, &work.comm.stream);
    // Global mode would forbid the library's own threads to allocate during the capture.
    let graph = stream.capture(CaptureMode::ThreadLocal, || {
        work.enqueue(method.iters as usize, method.agg_iters as usize)
    })?;
    let (start, end) = (runtime.event()?, runtime.event()?);
    let time_once = |_| {
        comm.align()?;
        // An untimed replay keeps the device busy while the timed ones are being launched.
        graph.launch(stream)?;
        start.record(stream)?;
        (0..method.graph_launches).try_for_each(|_| graph.launch(stream))?;
        end.record(stream)?;
        comm.wait()?;
        end.since(&start)
    };
    (0..method.repeats).map(time_once).collect()
}

/// One time for each repeat, from every rank's times.
pub fn combine(by_rank: &[Vec<f64>], average: Average) -> Vec<f64> {
    let repeats = by_rank.iter().map(Vec::len).min().unwrap_or(0);
    let combine = |repeat| {
        let times = by_rank.iter().map(|times: &Vec<f64>| times[repeat]);
        match average {
            Average::Rank0 => by_rank[0][repeat],
            Average::Mean => times.sum::<f64>() / by_rank.len() as f64,
            Average::Min => times.fold(f64::INFINITY, f64::min),
            Average::Max => times.fold(0.0, f64::max),
        }
    };
    (0..repeats).map(combine).collect()
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        len => sorted[(len - 1) / 2].midpoint(sorted[len / 2]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_combined_repeat_by_repeat() {
        let by_rank = [vec![2.0, 9.0], vec![1.0, 3.0], vec![6.0, 6.0]];
        assert_eq!(combine(&by_rank, Average::Rank0), [2.0, 9.0]);
        assert_eq!(combine(&by_rank, Average::Mean), [3.0, 6.0]);
        assert_eq!(combine(&by_rank, Average::Min), [1.0, 3.0]);
        assert_eq!(combine(&by_rank, Average::Max), [6.0, 9.0]);
    }

    #[test]
    fn the_median_ignores_an_outlier() {
        assert_eq!(median(&[90.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[90.0, 1.0, 2.0, 4.0]), 3.0);
    }
}
