//! Calls are asynchronous, and ordered on their streams and on their communicator.

use anyhow::Result;
use oxccl_harness::runtime::Stream;

use super::chain::{Chain, Link, StreamBlocker};
use super::{KIB, MIB};
use crate::catalog::{Body, Catalog};
use crate::fixture::{Batch, Comm, Context, group};

/// One size for each protocol.
pub const SLOT_SIZES: [usize; 2] = [KIB, MIB];

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, Body); 4] = [
        ("calls_return_early_and_keep_stream_order", stream_order),
        ("alternating_streams_keep_issue_order", alternating_streams),
        ("a_group_joins_and_forks_its_streams", group_over_streams),
        ("null_stream", null_stream),
    ];
    for ranks in rank_counts(catalog) {
        for (name, body) in tests {
            catalog.add(&format!("streams::{name}"), ranks, body).gpu_only();
        }
    }
}

/// Ordering on one rank hardly depends on how many there are, so the fewest and the most will do.
pub fn rank_counts(catalog: &Catalog) -> Vec<usize> {
    match catalog.rank_counts_from(2)[..] {
        [fewest, .., most] => vec![fewest, most],
        ref counts => counts.to_vec(),
    }
}

pub fn new_streams(cx: &Context, count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| Ok(cx.runtime.stream()?)).collect()
}

fn stream_order(cx: &Context) -> Result<()> {
    let (comm, blocker) = (Comm::new(cx)?, StreamBlocker::new(cx)?);
    let links = [Link::Copy, Link::AllReduce, Link::Copy, Link::AllReduce, Link::Copy];
    for bytes in SLOT_SIZES {
        cx.case(format_args!("all-reduces of {bytes} bytes between copies"));
        let mut chain = Chain::new(&comm, &links, bytes)?;
        chain.warm_up()?;
        let stream = cx.stream();
        blocker
            .hold(stream, || (0..links.len()).try_for_each(|link| chain.enqueue(link, stream)))?;
        chain.verify(&[])?;
    }

    cx.case("every kind of call, behind a held stream");
    let mut batch = Batch::new(cx, cx.generator().every_kind(&SLOT_SIZES))?;
    comm.enqueue_all(&batch)?;
    comm.finish(&batch)?;
    batch.renew_inputs()?;
    blocker.hold(cx.stream(), || comm.enqueue_all(&batch))?;
    comm.finish(&batch)
}

/// Only the first stream is held, and nothing but the communicator ties the others to it.
fn alternating_streams(cx: &Context) -> Result<()> {
    let (comm, blocker, streams) = (Comm::new(cx)?, StreamBlocker::new(cx)?, new_streams(cx, 3)?);
    let links = [Link::AllReduce; 9];
    for bytes in SLOT_SIZES {
        cx.case(format_args!("all-reduces of {bytes} bytes on three streams in turn"));
        let mut chain = Chain::new(&comm, &links, bytes)?;
        chain.warm_up()?;
        blocker.hold(&streams[0], || {
            (0..links.len()).try_for_each(|link| chain.enqueue(link, &streams[link % 3]))
        })?;
        chain.verify(&streams)?;
    }
    Ok(())
}

fn group_over_streams(cx: &Context) -> Result<()> {
    let (comm, blocker, streams) = (Comm::new(cx)?, StreamBlocker::new(cx)?, new_streams(cx, 2)?);
    let links = [Link::Copy, Link::AllReduce, Link::Copy];
    let [small, large] = SLOT_SIZES.map(|bytes| Chain::new(&comm, &links, bytes));
    let mut chains = [small?, large?];
    chains.iter_mut().try_for_each(Chain::warm_up)?;
    for held in [None, Some(0), Some(1)] {
        cx.case(format_args!("a group on two streams, of which {held:?} is held"));
        let both = |link| (0..2).try_for_each(|index| chains[index].enqueue(link, &streams[index]));
        let enqueue = || {
            both(0)?;
            group(cx.api, || both(1))?;
            both(2)
        };
        match held {
            // A library may give a group other kernels than lone calls, which need loading too.
            None => enqueue()?,
            Some(held) => blocker.hold(&streams[held], enqueue)?,
        }
        for chain in &mut chains {
            chain.verify(&streams)?;
            chain.renew_inputs()?;
        }
    }
    Ok(())
}

fn null_stream(cx: &Context) -> Result<()> {
    let (comm, streams) = (Comm::new(cx)?, [cx.runtime.null_stream()]);
    let links = [Link::Copy, Link::AllReduce, Link::AllReduce, Link::AllReduce, Link::Copy];
    for bytes in SLOT_SIZES {
        cx.case(format_args!("all-reduces of {bytes} bytes on the NULL stream and another"));
        let chain = Chain::new(&comm, &links, bytes)?;
        for link in 0..links.len() {
            chain.enqueue(link, if link == 2 { cx.stream() } else { &streams[0] })?;
        }
        chain.verify(&streams)?;
    }
    Ok(())
}
