//! Times a workload on one thread's ranks, and combines the ranks' times.

use std::time::{Duration, Instant};

use oxccl_harness::Result;

use super::options::{Average, Blocking};
use super::workload::Workloads;

/// Each rank's microseconds a call, for each repeat of the timed loop.
pub struct Times {
    pub whole: Vec<Vec<f64>>,
    /// The part before an eager call returns.
    pub on_host: Option<Vec<Vec<f64>>>,
}

pub fn measure(all: &Workloads) -> Result<Times> {
    let method = all.method;
    let slots =
        all.slots.min(method.iters.max(method.warmup_iters) as usize * method.agg_iters as usize);
    for work in &all.each {
        work.comm.select()?;
        (0..slots).try_for_each(|slot| work.write_input(slot, 0))?;
    }
    measure_as_filled(all)
}

/// With whatever the buffers hold.
pub fn measure_as_filled(all: &Workloads) -> Result<Times> {
    let (ranks, method) = (all.ranks, all.method);
    let (iters, calls) = (method.iters as usize, method.agg_iters as usize);
    // A rank that waits here sleeps, where inside a collective it would spin against the others.
    ranks.peers.barrier()?;
    all.enqueue(0..method.warmup_iters as usize, calls)?;
    ranks.wait()?;

    let timed_calls = (iters * calls) as f64 * f64::from(method.graph_launches.max(1));
    let each = |times: Vec<Duration>| -> Vec<f64> {
        times.iter().map(|time| time.as_secs_f64() * 1e6 / timed_calls).collect()
    };
    if method.graph_launches > 0 {
        let whole = time_replays(all)?.into_iter().map(each).collect();
        return Ok(Times { whole, on_host: None });
    }
    let times = (0..method.repeats).map(|_| time_eagerly(all));
    let (on_host, whole) = times.collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let for_all = |times| vec![each(times); all.each.len()];
    Ok(Times { whole: for_all(whole), on_host: Some(for_all(on_host)) })
}

/// The host's clock, so that the cost of making each call counts: the time in the calls, and the
/// time until the work is done.
fn time_eagerly(all: &Workloads) -> Result<(Duration, Duration)> {
    let (ranks, method) = (all.ranks, all.method);
    let iters = method.iters as usize;
    let between_waits = if method.blocking == Blocking::None { iters } else { 1 };
    let (mut on_host, mut whole) = (Duration::ZERO, Duration::ZERO);
    ranks.align_all_groups()?;
    for first in (0..iters).step_by(between_waits) {
        let start = Instant::now();
        all.enqueue(first..first + between_waits, method.agg_iters as usize)?;
        on_host += start.elapsed();
        ranks.wait()?;
        if method.blocking == Blocking::Barrier {
            ranks.align()?;
        }
        whole += start.elapsed();
        if method.blocking == Blocking::UntimedBarrier {
            ranks.align()?;
        }
    }
    Ok((on_host, whole))
}

/// Each device's clock.
fn time_replays(all: &Workloads) -> Result<Vec<Vec<Duration>>> {
    let (ranks, method) = (all.ranks, all.method);
    let graphs =
        ranks.capture(&|| all.enqueue(0..method.iters as usize, method.agg_iters as usize))?;
    let mut clocks = Vec::new();
    for comm in &ranks.comms {
        comm.select()?;
        clocks.push((&comm.stream, comm.runtime.event()?, comm.runtime.event()?));
    }
    let mut times = vec![Vec::new(); clocks.len()];
    for _ in 0..method.repeats {
        all.settle()?;
        ranks.align_all_groups()?;
        // An untimed replay keeps the device busy while the timed ones are being launched.
        ranks.replay(&graphs)?;
        clocks.iter().try_for_each(|(stream, start, _)| start.record(stream))?;
        (0..method.graph_launches).try_for_each(|_| ranks.replay(&graphs))?;
        clocks.iter().try_for_each(|(stream, _, end)| end.record(stream))?;
        ranks.wait()?;
        for (times, (_, start, end)) in times.iter_mut().zip(&clocks) {
            times.push(end.since(start)?);
        }
    }
    Ok(times)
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
