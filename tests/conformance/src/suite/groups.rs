//! Random programs, cut into groups at random.
//!
//! A program is one list of independent operations, of which each rank makes its own calls in
//! order. It would finish if run one operation at a time, and grouping only lets more of it advance
//! at once, so it must finish however each rank cuts it.

use anyhow::Result;
use fastrand::Rng;
use oxccl_harness::api::DataType;

use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, hash};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Batch, Comm, Context, group};

pub fn register(catalog: &mut Catalog) {
    for ranks in catalog.rank_counts() {
        catalog.add("groups::cut_alike", ranks, |cx| random_programs(cx, Cuts::Alike));
        catalog.add("groups::hundreds_of_operations", ranks, hundreds_of_operations);
        catalog.add("groups::two_communicators", ranks, two_communicators);
    }
    for ranks in catalog.rank_counts_from(2) {
        let cut_differently = |cx: &Context| random_programs(cx, Cuts::Differently);
        catalog.add("groups::cut_differently", ranks, cut_differently).oxccl_only();
        catalog.add_as(Layout::Threads, "groups::cut_differently", ranks, cut_differently);
        let cut_alike = |cx: &Context| random_programs(cx, Cuts::Alike);
        catalog.add_as(Layout::OneThread, "groups::cut_alike", ranks, cut_alike);
    }
    let ranks = catalog.typical_rank_count();
    let layout = Layout::OneThread;
    catalog.add_as(layout, "groups::hundreds_of_operations", ranks, hundreds_of_operations);
    catalog.add_as(layout, "groups::two_communicators", ranks, two_communicators);
}

/// How the ranks cut a program.
#[derive(Clone, Copy, Debug)]
pub enum Cuts {
    Alike,
    Differently,
}

/// Runs `ops` in random groups, which may be nested or empty, with no wait between them.
pub fn run_program(comm: &Comm, generator: &mut Generator, ops: Vec<Op>, cuts: Cuts) -> Result<()> {
    run_batch(comm, generator, &Batch::new(comm.cx, ops)?, cuts)
}

pub fn run_batch(comm: &Comm, generator: &mut Generator, batch: &Batch, cuts: Cuts) -> Result<()> {
    let seed = generator.rng.u64(..);
    let mut rng = Rng::with_seed(match cuts {
        Cuts::Alike => seed,
        Cuts::Differently => hash(seed, comm.cx.rank() as u64),
    });
    let mut next = 0;
    while next < batch.ops.len() {
        enqueue_some(comm, batch, &mut next, &mut rng, 0)?;
    }
    comm.finish(batch)
}

/// Enqueues the next operation alone, or a group that holds a few more of these choices.
fn enqueue_some(
    comm: &Comm,
    batch: &Batch,
    next: &mut usize,
    rng: &mut Rng,
    depth: u32,
) -> Result<()> {
    if depth < 3 && rng.u32(..2 + 4 * depth) == 0 {
        return group(comm.cx.api, || {
            (0..rng.u32(..8)).try_for_each(|_| enqueue_some(comm, batch, next, rng, depth + 1))
        });
    }
    if *next < batch.ops.len() {
        comm.enqueue(batch, *next)?;
        *next += 1;
    }
    Ok(())
}

fn random_programs(cx: &Context, cuts: Cuts) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for round in 0..24 {
        cx.case(format_args!("program {round}"));
        let length = generator.rng.usize(1..40);
        let ops = generator.mixture(length, if round % 4 == 0 { MIB } else { 64 * KIB });
        run_program(&comm, &mut generator, ops, cuts)?;
    }
    Ok(())
}

/// Far more than a kernel's arguments can describe.
fn hundreds_of_operations(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    cx.case("a group of 700");
    comm.run_as_group(generator.mixture(700, 8 * KIB))?;

    cx.case("four groups of 200, back to back");
    let batch = Batch::new(cx, generator.mixture(800, KIB))?;
    for start in (0..800).step_by(200) {
        group(cx.api, || (start..start + 200).try_for_each(|index| comm.enqueue(&batch, index)))?;
    }
    comm.finish(&batch)
}

fn two_communicators(cx: &Context) -> Result<()> {
    let (comms, mut generator) = ([Comm::new(cx)?, Comm::new(cx)?], cx.generator());
    for round in 0..8 {
        cx.case(format_args!("group {round}"));
        // On one stream the communicators run in the order of their first calls, so every rank
        // must make those alike.
        let mut ops: Vec<Op> =
            (0..2).map(|_| generator.op(Kind::AllReduce, DataType::Float32, 100)).collect();
        ops.extend(generator.mixture(20, 256 * KIB));
        let owner = |index| if index < 2 { (round + index) % 2 } else { generator.rng.usize(..2) };
        let mut calls: Vec<(usize, usize)> = (0..ops.len()).map(owner).enumerate().collect();
        if !cx.runtime.is_gpu() {
            // The host has no such stream, and must advance both.
            calls.sort_by_key(|&(_, owner)| (owner + cx.rank()) % 2);
        }
        let batch = Batch::new(cx, ops)?;
        group(cx.api, || {
            calls.iter().try_for_each(|&(index, owner)| comms[owner].enqueue(&batch, index))
        })?;
        comms[1].wait_for(cx.stream())?;
        comms[0].finish(&batch)?;
    }
    Ok(())
}
