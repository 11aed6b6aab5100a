//! The eight collectives that take an `ncclCollConfig_t`.

use std::ffi::c_int;
use std::ptr;

use anyhow::{Result, ensure};
use oxccl_harness::api::{CollConfig, ResultCode};

use super::chain::StreamBlocker;
use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, Variant};
use crate::catalog::Catalog;
use crate::fixture::{Comm, Context, code_of, refuses, with_ctas};

const KINDS: [Kind; 8] = {
    use Kind::*;
    [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AllToAll, Gather, Scatter]
};

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add_own(
        "tuned_calls",
        ranks,
        &[("block_limits", block_limits), ("harmless", harmless), ("refused", refused)],
    );
    catalog.add("tuned_calls::launch_event", ranks, launch_event).gpu_only().oxccl_only();
}

fn each_kind(generator: &mut Generator, bytes: usize, config: Option<CollConfig>) -> Vec<Op> {
    KINDS.map(|kind| generator.sized(kind, bytes).through(Variant::Configured(config))).into()
}

/// A limit is each rank's own, so it must not change what travels between them.
fn block_limits(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::with_config(cx, with_ctas(4))?, cx.generator());
    for max_ctas in [1, 3, 1000, 1 + cx.rank() as c_int] {
        let config = Some(CollConfig { max_ctas, ..CollConfig::default() });
        comm.run_each(each_kind(&mut generator, 20 * KIB, config))?;
        comm.run_each(each_kind(&mut generator, 600 * KIB, config))?;
        cx.case(format_args!("a group with maxCTAs {max_ctas}"));
        let mut ops = each_kind(&mut generator, 100 * KIB, config);
        ops.extend(generator.mixture(4, MIB / 4));
        comm.run_as_group(ops)?;
    }
    Ok(())
}

fn harmless(cx: &Context) -> Result<()> {
    let (comm, mut generator, default) = (Comm::new(cx)?, cx.generator(), CollConfig::default());
    // Version 2.31 ends before the event, so this must not be read.
    let old = CollConfig { launch_completion_event: ptr::dangling_mut(), ..default };
    for config in [
        None,
        Some(default),
        Some(CollConfig { alg_selection: c"".as_ptr(), ..default }),
        Some(CollConfig { alg_selection: c"ring".as_ptr(), force_alg_selection: 0, ..default }),
        Some(CollConfig { min_ctas: 2, nvls_ctas: 2, user_profiler_tag: 7, ..default }),
        Some(CollConfig { size: 64, version: 23100, ..old }),
    ] {
        comm.run_each(each_kind(&mut generator, KIB, config))?;
    }
    Ok(())
}

/// Only rank 0 makes the bad calls, so one that counted would put it out of step.
fn refused(cx: &Context) -> Result<()> {
    let (comm, mut generator, default) = (Comm::new(cx)?, cx.generator(), CollConfig::default());
    for (fault, config) in [
        ("a forced algorithm", CollConfig { alg_selection: c"ring".as_ptr(), ..default }),
        ("a wrong magic", CollConfig { magic: 0, ..default }),
        ("maxCTAs 0", CollConfig { max_ctas: 0, ..default }),
        ("minCTAs above maxCTAs", CollConfig { min_ctas: 2, max_ctas: 1, ..default }),
    ] {
        let batch = comm.batch(each_kind(&mut generator, KIB, Some(config)))?;
        for (index, kind) in KINDS.iter().enumerate().filter(|_| cx.rank() == 0) {
            let call = || code_of(comm.enqueue(&batch, index));
            refuses(cx, &format!("{kind:?} with {fault}"), ResultCode::INVALID_ARGUMENT, call)?;
        }
        comm.check()?;
        batch.verify_untouched()?;
    }
    Ok(())
}

/// An event that was never recorded counts as done, so one that is pending behind a held stream
/// was recorded by the library.
fn launch_event(cx: &Context) -> Result<()> {
    let (comm, blocker, mut generator) = (Comm::new(cx)?, StreamBlocker::new(cx)?, cx.generator());
    for op in each_kind(&mut generator, KIB, None) {
        // A kernel's first use may wait for all running kernels, so it must precede the blocker.
        comm.run(op.clone())?;
        let event = cx.runtime.event()?;
        let config = CollConfig { launch_completion_event: event.raw(), ..CollConfig::default() };
        let batch = comm.batch(vec![op.through(Variant::Configured(Some(config)))])?;
        blocker.hold(cx.stream(), || {
            comm.enqueue_all(&batch)?;
            let is_held = cx.rank() != cx.ranks - 1;
            ensure!(!is_held || !event.is_done()?, "the event is done before the launch");
            Ok(())
        })?;
        comm.finish(&batch)?;
        ensure!(event.is_done()?, "the event is not done after the operation");
    }
    Ok(())
}
