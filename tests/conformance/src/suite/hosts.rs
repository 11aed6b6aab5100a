//! What changes when ranks are on several hosts. `--hosts` runs the other tests that way too.

use anyhow::{Result, ensure};
use oxccl_harness::api::DataType;

use super::rounding::{same_bits_in_any_batch, same_bits_within_a_bound};
use super::{KIB, MIB, collectives, graphs, overlaps, queries, variants};
use crate::case::Kind;
use crate::catalog::{Body, Catalog, Test};
use crate::fixture::{Comm, Context};
use crate::hosts::Hosts;

pub fn register(catalog: &mut Catalog) {
    for (index, (hosts, ranks)) in placements(catalog).into_iter().enumerate() {
        let add = |catalog: &mut Catalog, name: &str, body: Body, adjust: fn(&mut Test)| {
            let name = format!("hosts::{name}::on_{}", hosts.to_string().replace(',', "_"));
            let test = catalog.add(&name, ranks, body).on(&hosts).oxccl_only();
            let is_spread = test.host_count() > 1;
            adjust(test.requires(is_spread, "needs several hosts"));
        };
        let plain = |_: &mut Test| {};
        let reproducible = |test: &mut Test| _ = test.set("OXCCL_REPRODUCIBLE", 1);
        add(catalog, "sample", |cx| variants::sample(cx, MIB), plain);
        add(catalog, "in_place", overlaps::in_place, plain);
        add(catalog, "other_types", overlaps::other_types, plain);
        add(catalog, "rounding", same_bits_within_a_bound, plain);
        add(catalog, "any_batch", |cx| same_bits_in_any_batch(cx, 2 * MIB), plain);
        add(catalog, "shared_channels", shared_channels, |test| _ = test.set("NCCL_MIN_CTAS", 12));
        add(catalog, "reproducible::sample", |cx| variants::sample(cx, MIB), reproducible);
        if index == 0 {
            add(catalog, "reproducible::types", collectives::types_and_operators, reproducible);
            // What vLLM and torchtitan set for batch invariance.
            add(
                catalog,
                "any_batch::one_tree",
                |cx| same_bits_in_any_batch(cx, MIB),
                |test| {
                    test.set("NCCL_ALGO", "allreduce:tree").set("NCCL_PROTO", "Simple");
                    test.set("NCCL_MIN_NCHANNELS", 1).set("NCCL_MAX_NCHANNELS", 1);
                },
            );
            add(catalog, "shared_channels::3_threads_a_block", shared_channels, |test| {
                test.set("OXCCL_HOST_THREADS", 3).set("NCCL_MIN_CTAS", 12).host_only();
            });
            add(catalog, "replays", graphs::replays, |test| _ = test.gpu_only());
            add(catalog, "properties", queries::properties, plain);
        }
    }
    if catalog.options.hosts.is_none() {
        for (name, hosts) in [("hosts::two_levels", 18), ("hosts::an_extra_host", 37)] {
            let test = catalog.add(name, hosts, many_hosts).on(&Hosts::Blocks(hosts));
            test.set("NCCL_BUFFSIZE", 32 * KIB).host_only().oxccl_only();
        }
    }
}

/// With the rank count of each: those asked for, or an even one, an uneven one that is interleaved,
/// and one where every rank is alone.
pub fn placements(catalog: &Catalog) -> Vec<(Hosts, usize)> {
    let listed =
        |names: &str| (Hosts::Listed(names.chars().map(Into::into).collect()), names.len());
    match &catalog.options.hosts {
        Some(hosts) => vec![(hosts.clone(), catalog.rank_count_near(4))],
        None => ["aabb", "abaac", "abc"].map(listed).into(),
    }
}

/// With more blocks than a collective has channels. Ranks that group the calls differently give a
/// channel different numbers of blocks.
fn shared_channels(cx: &Context) -> Result<()> {
    let blocks = queries::channels(&Comm::new(cx)?)?;
    ensure!(blocks > 4, "a large all-reduce has {blocks} blocks, so none share a channel");
    variants::sample(cx, 2 * MIB)
}

/// Leaves out the calls that would connect every rank to every other.
fn many_hosts(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for kind in Kind::REDUCING.into_iter().chain([Kind::Broadcast, Kind::AllGather]) {
        for count in [41, 30_001] {
            comm.run(generator.op(kind, DataType::Int32, count / kind.blocks(cx.ranks)))?;
        }
    }
    same_bits_in_any_batch(cx, 200 * KIB)
}
