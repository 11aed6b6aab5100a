//! The same results under settings that change how the library gets them.

use anyhow::Result;
use oxccl_harness::api::DataType;

use super::groups::{Cuts, run_program};
use super::{KIB, MIB, collectives, graphs, registered, rounding, transfers};
use crate::case::{Kind, hash};
use crate::catalog::{Body, Catalog, Layout, Test};
use crate::fixture::{Comm, Context};

pub fn register(catalog: &mut Catalog) {
    settings(catalog);
    let ranks = catalog.typical_rank_count();
    catalog
        .add("variants::the_whole_gpu", ranks, long_calls)
        .set("NCCL_MAX_CTAS", 128 / ranks)
        .gpu_only();
    counters(catalog);
    scheduler(catalog);
}

fn settings(catalog: &mut Catalog) {
    let typical = catalog.typical_rank_count();
    for (name, variable, value) in [
        ("no_peer_memory", "NCCL_P2P_DISABLE", "1"),
        ("flag_in_data", "NCCL_PROTO", "LL"),
        ("pipelined", "NCCL_PROTO", "Simple"),
        ("tiny_fifos", "NCCL_BUFFSIZE", "4096"),
        ("three_channels", "NCCL_MIN_CTAS", "3"),
        ("ring", "NCCL_ALGO", "Ring"),
        ("tree", "NCCL_ALGO", "Tree"),
        ("mesh", "NCCL_ALGO", "Mesh"),
    ] {
        let counts = catalog.rank_counts_from(2);
        let mut add = |test: &str, ranks, body: Body| {
            catalog
                .add(&format!("variants::{name}::{test}"), ranks, body)
                .set(variable, value)
                .oxccl_only();
        };
        for ranks in counts {
            add("sample", ranks, |cx| sample(cx, MIB));
        }
        add("registered", typical, registered::sample);
        if variable == "NCCL_ALGO" {
            add("rounding", typical, rounding::same_bits_within_a_bound);
            add("types_and_operators", typical, collectives::types_and_operators);
        }
        // Left to choose, a library runs these small cases by one protocol only.
        if variable == "NCCL_PROTO" {
            add("types_and_operators", typical, collectives::types_and_operators);
            add("offsets", typical, collectives::offsets);
        }
    }
}

fn counters(catalog: &mut Catalog) {
    /// Few enough steps that even a counter that only large messages advance gets across.
    const RUN_UP: u128 = 7;
    let ranks = catalog.typical_rank_count();
    for power in [30, 31, 32, 64] {
        let start_below = |test: &mut Test| {
            test.set("OXCCL_FIRST_SEQUENCE", (1 << power) - RUN_UP)
                .set("NCCL_MIN_CTAS", 2)
                .oxccl_only();
        };
        let name = format!("variants::counters_cross_2_to_the_{power}");
        start_below(catalog.add(&format!("{name}::each_protocol"), ranks, cross_counters));
        start_below(catalog.add(&format!("{name}::sample"), ranks, |cx| sample(cx, MIB)));
        start_below(catalog.add(&format!("{name}::registered"), ranks, registered::sample));
        start_below(catalog.add(&format!("{name}::replays"), ranks, graphs::replays).gpu_only());
    }
}

/// With all ranks on one thread, a run depends on the seed alone.
fn scheduler(catalog: &mut Catalog) {
    let (typical, counts) = (catalog.typical_rank_count(), catalog.rank_counts_from(2));
    for (threads, protocol) in [2, 5, 8].into_iter().flat_map(|n| [(n, "LL"), (n, "Simple")]) {
        let name = format!("variants::{threads}_threads_a_block::{}", protocol.to_lowercase());
        let seed = hash(catalog.options.seed, threads);
        let one_thread = counts.iter().map(|&ranks| (Layout::OneThread, ranks));
        let schedule = |test: &mut Test| {
            test.set("OXCCL_HOST_THREADS", threads)
                .set("OXCCL_HOST_SEED", seed)
                .set("NCCL_PROTO", protocol)
                .set("NCCL_BUFFSIZE", 4096)
                .set("NCCL_MIN_CTAS", 1 + threads % 2)
                .host_only()
                .oxccl_only();
        };
        for (layout, ranks) in one_thread.chain([(Layout::Processes, typical)]) {
            schedule(catalog.add_as(layout, &name, ranks, |cx| sample(cx, 48 * KIB)));
        }
        schedule(catalog.add(&format!("{name}::registered"), typical, registered::sample));
    }
}

/// Some of everything, with buffers of up to `most` bytes.
pub fn sample(cx: &Context, most: usize) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    comm.run_each(generator.every_kind(&[1, 100, 3001, most / 16 + 1, most]))?;
    cx.case("a ring");
    comm.run_as_group(transfers::ring(cx, &mut generator, 1, most))?;
    for round in 0..6 {
        cx.case(format_args!("program {round}"));
        let ops = generator.mixture(25, most / 4);
        run_program(&comm, &mut generator, ops, Cuts::Differently)?;
    }
    Ok(())
}

/// With enough in flight that the stages stop lagging, between calls in which they do lag.
fn long_calls(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in generator.kinds() {
        let counts = [18 * MIB, MIB].map(|bytes| bytes / 8 / kind.blocks(cx.ranks) + 1);
        comm.run_back_to_back(
            counts.map(|count| generator.op(kind, DataType::Int64, count)).to_vec(),
        )?;
    }
    Ok(())
}

/// Counters cross only once, so each sort of traffic gets a communicator of its own.
fn cross_counters(cx: &Context) -> Result<()> {
    let mut generator = cx.generator();
    for bytes in [KIB, 96 * KIB, 600 * KIB] {
        let comm = Comm::new(cx)?;
        for step in 0..8 {
            cx.case(format_args!("step {step}, of {bytes} bytes"));
            let mut ops = [Kind::AllReduce, Kind::AllGather]
                .map(|kind| {
                    generator.op(kind, DataType::Float32, bytes / 4 / kind.blocks(cx.ranks))
                })
                .to_vec();
            ops.extend(transfers::ring(cx, &mut generator, 1, bytes));
            comm.run_back_to_back(ops)?;
        }
    }
    Ok(())
}
