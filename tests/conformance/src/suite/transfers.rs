//! Send and receive, and the all-to-all that shares their queues.

use std::time::Duration;

use anyhow::Result;

use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op};
use crate::catalog::Catalog;
use crate::fixture::{Comm, Context};

pub fn register(catalog: &mut Catalog) {
    for ranks in catalog.rank_counts() {
        catalog.add("transfers::every_pair", ranks, every_pair);
        catalog.add("transfers::many_to_one_peer_stay_in_order", ranks, stay_in_order);
        catalog.add("transfers::rings_larger_than_any_fifo", ranks, large_rings);
        catalog.add("transfers::uneven_all_to_all", ranks, uneven_all_to_all).oxccl_only();
    }
    let ranks = catalog.typical_rank_count();
    catalog
        .add("transfers::either_end_is_late", ranks, either_end_is_late)
        .set("NCCL_MIN_CTAS", 16);
}

/// Each rank sends `bytes` to the rank `distance` further on.
pub fn ring(cx: &Context, generator: &mut Generator, distance: usize, bytes: usize) -> Vec<Op> {
    (0..cx.ranks)
        .map(|from| generator.transfer(from, (from + distance) % cx.ranks, bytes))
        .collect()
}

/// Pairs include each rank with itself.
fn every_pair(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for bytes in [0, 1, 1001, 100 * KIB] {
        let pairs = (0..cx.ranks).flat_map(|distance| ring(cx, &mut generator, distance, bytes));
        let pairs: Vec<Op> = pairs.collect();
        comm.run_each(pairs.clone())?;
        cx.case(format_args!("all pairs in one group, {bytes} bytes each"));
        comm.run_as_group(pairs)?;
    }
    Ok(())
}

fn stay_in_order(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let last = cx.ranks - 1;
    for pairs in [&[(0, last)][..], &[(0, last), (last, 0), (last, last)]] {
        // Equal sizes can be told apart only by their order.
        let message = |_| {
            let (from, to) = generator.pick(pairs);
            let bytes = generator.pick(&[0, 64, 64, 64, 4 * KIB, 4 * KIB, 200 * KIB]);
            generator.transfer(from, to, bytes)
        };
        let messages: Vec<Op> = (0..100).map(message).collect();
        cx.case(format_args!("100 messages between {pairs:?} in one group"));
        comm.run_as_group(messages.clone())?;
        cx.case(format_args!("100 messages between {pairs:?} back to back"));
        comm.run_back_to_back(messages)?;
    }
    Ok(())
}

/// A receive that must wait goes on with fewer blocks.
fn either_end_is_late(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for (late, bytes) in [(0, MIB + 5), (0, 9 * MIB), (1, MIB + 5), (1, 9 * MIB), (0, 100 * KIB)] {
        cx.case(format_args!("{bytes} bytes, with rank {late} late"));
        let batch = comm.batch(vec![generator.transfer(0, 1, bytes)])?;
        cx.barrier()?;
        if cx.rank() == late {
            std::thread::sleep(Duration::from_millis(30));
        }
        comm.enqueue_all(&batch)?;
        comm.finish(&batch)?;
    }
    Ok(())
}

/// No send can finish before its receiver makes room, so all must advance together.
fn large_rings(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    cx.case("one ring");
    comm.run_as_group(ring(cx, &mut generator, 1, 17 * MIB + 3))?;
    cx.case("a ring each way");
    let both = [1, cx.ranks - 1].map(|distance| ring(cx, &mut generator, distance, 5 * MIB + 1));
    comm.run_as_group(both.concat())
}

fn uneven_all_to_all(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for round in 0..20 {
        let bytes = generator.size_up_to(MIB);
        comm.run(Op { rccl_spelling: round % 2 == 0, ..generator.sized(Kind::AllToAllv, bytes) })?;

        cx.case(format_args!("round {round} of AllToAllv between sends, in one group"));
        let mut ops = ring(cx, &mut generator, 1, 1000);
        ops.extend([bytes, 1000].map(|bytes| generator.sized(Kind::AllToAllv, bytes)));
        ops.extend(ring(cx, &mut generator, round, 1000));
        comm.run_as_group(ops)?;
    }
    Ok(())
}
