//! Calls that are captured in a graph and replayed.

use anyhow::Result;
use oxccl_harness::runtime::{CaptureMode, Graph};

use super::chain::{Chain, Link, StreamBlocker};
use super::streams::{SLOT_SIZES, new_streams, rank_counts};
use super::{KIB, MIB};
use crate::case::Kind;
use crate::catalog::{Body, Catalog};
use crate::fixture::{Batch, Comm, Context, group};

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, Body); 5] = [
        ("the_very_first_call", first_call),
        ("a_huge_group", huge_group),
        ("a_capture_over_two_streams", forked_capture),
        ("replays_from_different_streams", replays_from_different_streams),
        ("the_next_call_waits_for_a_replays_last", next_call_waits_for_the_last),
    ];
    for ranks in rank_counts(catalog) {
        for (name, body) in tests {
            catalog.add(&format!("graphs::{name}"), ranks, body).gpu_only();
        }
    }
    for ranks in catalog.rank_counts() {
        catalog.add("graphs::replays_mixed_with_eager_calls", ranks, replays).gpu_only();
    }
    let ranks = catalog.typical_rank_count();
    catalog.add("graphs::outliving_the_communicator", ranks, outlives).gpu_only().oxccl_only();
}

/// Captures on the rank's stream, in the strictest mode.
fn capture(cx: &Context, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
    cx.stream().capture(CaptureMode::Global, enqueue)
}

fn first_call(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    for mode in CaptureMode::ALL {
        let comm = Comm::new(cx)?;
        cx.case(format_args!(
            "every kind of call on a new communicator, captured in {mode:?} mode"
        ));
        let mut batch = Batch::new(cx, generator.every_kind(&[KIB, 300 * KIB]))?;
        let graph = cx.stream().capture(mode, || comm.enqueue_all(&batch))?;
        batch.verify_untouched()?;
        for _ in 0..2 {
            graph.launch(cx.stream())?;
            comm.finish(&batch)?;
            batch.renew_inputs()?;
        }
    }
    Ok(())
}

/// A replay that reused the flags of its capture would accept the last replay's data.
pub fn replays(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    cx.case("capturing a lone call, and a program with a group");
    let mut lone = Batch::new(cx, vec![generator.sized(Kind::AllReduce, KIB).out_of_place()])?;
    let mut ops = generator.mixture(10, 64 * KIB);
    ops.push(generator.sized(Kind::AllReduce, MIB / 2));
    let mut program = Batch::new(cx, ops)?;
    let lone_graph = capture(cx, || comm.enqueue_all(&lone))?;
    let program_graph = capture(cx, || {
        group(cx.api, || (0..5).try_for_each(|index| comm.enqueue(&program, index)))?;
        (5..program.ops.len()).try_for_each(|index| comm.enqueue(&program, index))
    })?;

    for round in 0..30 {
        cx.case(format_args!("round {round} of replays"));
        let eager = Batch::new(cx, generator.mixture(round % 4, 256 * KIB))?;
        (0..=round % 3).try_for_each(|_| lone_graph.launch(cx.stream()))?;
        comm.enqueue_all(&eager)?;
        program_graph.launch(cx.stream())?;
        comm.finish(&eager)?;
        for batch in [&mut lone, &mut program] {
            batch.verify()?;
            batch.renew_inputs()?;
        }
    }
    Ok(())
}

/// Its description cannot lie in the kernel's arguments, and must survive other such groups.
fn huge_group(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    cx.case("capturing a group of 400");
    let mut batch = Batch::new(cx, generator.mixture(400, 4 * KIB))?;
    let graph = capture(cx, || group(cx.api, || comm.enqueue_all(&batch)))?;
    for round in 0..3 {
        cx.case(format_args!("replay {round}, and an eager group of 300"));
        graph.launch(cx.stream())?;
        comm.finish(&batch)?;
        comm.run_as_group(generator.mixture(300, KIB))?;
        batch.renew_inputs()?;
    }
    Ok(())
}

/// The streams fork before the first call and join after the last, so only the library can give
/// the graph the edges between the calls.
fn forked_capture(cx: &Context) -> Result<()> {
    let (comm, side) = (Comm::new(cx)?, cx.runtime.stream()?);
    let (fork, join) = (cx.runtime.event()?, cx.runtime.event()?);
    let (links, streams) = ([Link::AllReduce; 6], [cx.stream(), &side]);
    for bytes in SLOT_SIZES {
        cx.case(format_args!("all-reduces of {bytes} bytes, captured on two streams in turn"));
        let mut chain = Chain::new(&comm, &links, bytes)?;
        let graph = capture(cx, || {
            fork.record(cx.stream())?;
            side.wait_for(&fork)?;
            (0..links.len()).try_for_each(|link| chain.enqueue(link, streams[link % 2]))?;
            join.record(&side)?;
            Ok(cx.stream().wait_for(&join)?)
        })?;
        for _ in 0..3 {
            graph.launch(cx.stream())?;
            chain.verify(&[])?;
            chain.renew_inputs()?;
        }
    }
    Ok(())
}

/// Two replays and then an eager call, each on its own stream, and twice over.
fn replays_from_different_streams(cx: &Context) -> Result<()> {
    let (comm, blocker, streams) = (Comm::new(cx)?, StreamBlocker::new(cx)?, new_streams(cx, 3)?);
    let links = [Link::AllReduce; 6];
    for bytes in SLOT_SIZES {
        cx.case(format_args!("capturing all-reduces of {bytes} bytes"));
        let mut chain = Chain::new(&comm, &links, bytes)?;
        chain.warm_up()?;
        let graph_of = |link| {
            (link % 3 != 2).then(|| capture(cx, || chain.enqueue(link, cx.stream()))).transpose()
        };
        let graphs: Vec<Option<Graph>> = (0..links.len()).map(graph_of).collect::<Result<_>>()?;
        // A graph's first launch uploads it, which is not for a held stream.
        for (first_stream, is_held) in [(0, false), (0, true), (1, true)] {
            cx.case(format_args!("{bytes} bytes from stream {first_stream}, held: {is_held}"));
            let enqueue = || {
                graphs.iter().enumerate().try_for_each(|(link, graph)| {
                    let stream = &streams[(first_stream + link) % 3];
                    match graph {
                        Some(graph) => Ok(graph.launch(stream)?),
                        None => chain.enqueue(link, stream),
                    }
                })
            };
            if is_held { blocker.hold(&streams[first_stream], enqueue) } else { enqueue() }?;
            chain.verify(&streams)?;
            chain.renew_inputs()?;
        }
    }
    Ok(())
}

/// A graph of several calls, and then an eager one that reads what the last wrote.
fn next_call_waits_for_the_last(cx: &Context) -> Result<()> {
    use Link::{AllReduce, Copy};
    let (comm, blocker, streams) = (Comm::new(cx)?, StreamBlocker::new(cx)?, new_streams(cx, 2)?);
    let links = [Copy, AllReduce, AllReduce, Copy, AllReduce, Copy, AllReduce, AllReduce];
    let last = links.len() - 1;
    for bytes in SLOT_SIZES {
        cx.case(format_args!("all-reduces of {bytes} bytes between copies"));
        let mut chain = Chain::new(&comm, &links, bytes)?;
        chain.warm_up()?;
        let graph =
            capture(cx, || (0..last).try_for_each(|link| chain.enqueue(link, cx.stream())))?;
        for is_held in [false, true] {
            let enqueue = || {
                graph.launch(&streams[0])?;
                chain.enqueue(last, &streams[1])
            };
            if is_held { blocker.hold(&streams[0], enqueue) } else { enqueue() }?;
            chain.verify(&streams)?;
            chain.renew_inputs()?;
        }
    }
    Ok(())
}

/// Releasing must not wait for the graph, and a late replay must neither hang nor touch memory that
/// another communicator now has.
fn outlives(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    for aborts in [false, true] {
        let comm = Comm::new(cx)?;
        cx.case(format_args!("releasing under a live graph, by abort: {aborts}"));
        let batch = Batch::new(cx, generator.every_kind(&[KIB, 300 * KIB]))?;
        let graph = capture(cx, || comm.enqueue_all(&batch))?;
        graph.launch(cx.stream())?;
        comm.finish(&batch)?;
        cx.barrier()?;
        if aborts { comm.handle().abort() } else { comm.handle().destroy() }?;

        let successor = Comm::new(cx)?;
        cx.case("replaying the graph of a released communicator");
        graph.launch(cx.stream())?;
        batch.verify_guards()?;
        successor.check_every_kind(&mut generator)?;
        drop(graph);
        successor.run_each(generator.every_kind(&[KIB]))?;
    }
    Ok(())
}
