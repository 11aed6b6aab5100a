//! A training job with tensor, data and pipeline subgroups, whose ranks sleep for their compute.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use oxccl_harness::Result;
use oxccl_harness::api::RawComm;

use crate::protocol::{Op, Training};
use crate::workspace::{COMM, Workspace};

/// Runs one rank's steps. `comms` are the world and the tensor, data and pipeline groups.
pub fn train(job: &Training, rank: usize, workspace: &Workspace, comms: &[RawComm]) -> Result<()> {
    let ([tensor, data, stages], [_, _, stage]) = (job.shape, job.place(rank));
    let call = |comm: usize, op| {
        COMM.store(comms[comm], SeqCst);
        workspace.enqueue(op).and_then(|()| workspace.stream.synchronize())
    };
    let mut random = fastrand::Rng::with_seed(job.seed << 8 | rank as u64);
    let slowness = if job.slow_rank == Some(rank) { job.slowness } else { 1.0 };
    let weight = if stage + 1 == stages && stages > 1 { job.last_stage } else { 1.0 };
    let mut work = |share: f64| {
        let noise = 1.0 + job.jitter * (2.0 * random.f64() - 1.0);
        Duration::from_secs_f64(share * job.compute_ms / 1e3 * slowness * weight * noise)
    };
    let pass = |from: Option<usize>, work: Duration, to: Option<usize>| {
        from.map_or(Ok(()), |peer| call(3, Op::Receive(peer, job.activations)))?;
        sleep(work);
        if tensor > 1 {
            call(1, Op::Sum(job.activations))?;
        }
        to.map_or(Ok(()), |peer| call(3, Op::Send(peer, job.activations)))
    };
    let (before, after) = (stage.checked_sub(1), Some(stage + 1).filter(|&next| next < stages));
    for step in 1..=job.steps {
        pass(before, work(1.0), after)?;
        pass(after, work(1.0), before)?;
        if data > 1 {
            call(2, Op::Sum(job.gradients))?;
        }
        // The gradients' norm.
        call(0, Op::Sum(1))?;
        if job.has_optimizer {
            sleep(work(0.7));
            // The loss.
            call(0, Op::Sum(1))?;
        }
        if job.checkpoint_every.is_some_and(|steps| step % steps == 0) {
            if rank == 0 {
                sleep(Duration::from_secs_f64(10.0 * job.compute_ms / 1e3));
            }
            call(0, Op::Max(1))?;
        }
    }
    Ok(())
}
