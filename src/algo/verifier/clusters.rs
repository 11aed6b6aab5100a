//! Rings, trees and chains, on hosts of any sizes.

use std::collections::HashSet;

use fastrand::Rng;

use super::rig::{Case, Rig};
use crate::algo::Collective::{self, *};
use crate::algo::{Algorithm, Call, DataType, Operator, Plan, exchanges, select};

const ROUTED: [Collective; 5] = [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather];

fn blocks(hosts: usize, each: usize) -> impl Iterator<Item = usize> {
    (0..hosts * each).map(move |rank| rank / each)
}

/// Even or uneven, in blocks or interleaved, or all on one host.
fn random_hosts(random: &mut Rng) -> Vec<usize> {
    let hosts = if random.bool() { random.usize(1..=5) } else { random.usize(1..=24) };
    let mut labels: Vec<_> = blocks(hosts, random.usize(1..=4)).collect();
    let extra = if labels.len() == 1 { 2 } else { random.usize(..3) * random.usize(..2) };
    labels.extend((0..extra).map(|_| random.usize(..hosts)));
    if random.bool() {
        random.shuffle(&mut labels);
    }
    labels
}

fn random_case(random: &mut Rng, ranks: usize) -> Case {
    let collective = random.choice(ROUTED).unwrap();
    let most = if matches!(collective, ReduceScatter | AllGather) { 200 / ranks + 20 } else { 400 };
    let cells = if random.bool() { random.u64(..4) } else { random.u64(..most as u64) };
    Case { root: random.usize(..ranks), in_place: random.bool(), ..Case::new(collective, cells) }
}

#[test]
fn any_calls_are_right_back_to_back_in_any_placement() {
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let hosts = random_hosts(&mut random);
        let mut rig = Rig { seed, ..Rig::new(hosts.clone(), random.u32(1..=3)) };
        // Larger slots bring the small trees within reach of many ranks.
        rig.fifo_bytes = Some(random.choice([0, 0, 128 << 10]).unwrap());
        rig.choices.reproducible = random.u8(..4) == 0;
        rig.choices.rings = [(); 8].map(|()| (random.u8(..4) == 0).then_some(true));
        let cases: Vec<_> = (0..4).map(|_| random_case(&mut random, hosts.len())).collect();
        assert_eq!(rig.verify(&cases).err(), None, "seed {seed}: {hosts:?}, {cases:?}");
    }
}

fn verify_at_scale(hosts: Vec<usize>, collectives: &[Collective], cell: u64, cells: u64) {
    let rig = Rig { cell, fifo_bytes: (cell == 128).then_some(0), ..Rig::new(hosts, 2) };
    for &collective in collectives {
        let case = Case { root: 2741, in_place: true, ..Case::new(collective, cells) };
        assert_eq!(rig.verify(&[case]).err(), None, "{case:?}");
    }
}

#[test]
fn trees_are_right_on_4096_ranks() {
    let trees = [AllReduce, Reduce, Broadcast];
    verify_at_scale(blocks(512, 8).collect(), &trees, 128, 8 * 25);
    verify_at_scale((0..4096).map(|rank| rank % 515).collect(), &trees, 128, 8 * 9);
    verify_at_scale(blocks(4096, 1).collect(), &trees, 128, 25);
    verify_at_scale(blocks(512, 8).collect(), &ROUTED, 8, 1);
}

#[test]
fn a_reduce_scatter_along_rails_is_right_on_4096_ranks() {
    verify_at_scale(blocks(2048, 2).collect(), &[ReduceScatter], 128, 1);
}

#[test]
fn the_reproducible_chain_keeps_rank_order_on_4096_ranks() {
    let mut rig = Rig::new((0..4096).map(|rank| rank % 515), 1);
    rig.choices.reproducible = true;
    let cases = [Case::new(AllReduce, 3), Case { root: 9, ..Case::new(Reduce, 3) }];
    assert_eq!(rig.verify(&cases).err(), None);
}

fn call(collective: Collective, count: u64, root: usize) -> Call {
    let (data_type, operator) = (DataType::U8, Operator::Sum);
    Call { collective, input: 1 << 40, output: 2 << 40, count, data_type, operator, root }
}

#[test]
fn a_rank_has_few_remote_peers_whatever_the_roots_and_sizes() {
    let rig = Rig { fifo_bytes: None, ..Rig::new(blocks(2048, 8), 8) };
    for rank in [0, 8, 9, 4000, 16383] {
        let (context, mut peers) = (rig.context(rank), HashSet::new());
        for (collective, root) in
            ROUTED.into_iter().flat_map(|c| (0..99).map(move |r| (c, 163 * r)))
        {
            for call in [1, 1 << 24].map(|count| call(collective, count, root)) {
                let Plan::Schedule(route) = Plan::new(&call, select(&call, &context), &context)
                else {
                    panic!("a cluster got a template");
                };
                peers.extend(route.remote.iter().map(|link| link.0));
                assert!(route.hops.len() <= 8, "{call:?}");
            }
        }
        assert!(peers.len() <= 32, "rank {rank} has {peers:?}");
    }
}

#[test]
fn transfers_pair_up_and_put_every_part_in_its_place() {
    let rig = Rig::new([0, 1, 0, 2, 1], 1);
    for (collective, root) in [(AllToAll, 0), (Gather, 3), (Scatter, 4)] {
        let call = call(collective, 10, root);
        assert!(matches!(select(&call, &rig.context(0)), Algorithm::Transfers));
        // Each is a sender, a receiver, and the offsets in their buffers.
        let mut sides = [Vec::new(), Vec::new()];
        for rank in 0..5 {
            for each in exchanges(&call, &rig.context(rank)) {
                let (pair, start) = if each.sending {
                    ((rank, each.peer), call.input)
                } else {
                    ((each.peer, rank), call.output)
                };
                sides[usize::from(each.sending)].push((pair, each.buffer - start));
            }
        }
        sides.iter_mut().for_each(|side| side.sort());
        let all = (0..5).flat_map(|from| (0..5).map(move |to| (from, to)));
        let pairs = all.filter(|&(from, to)| {
            (collective != Gather || to == root) && (collective != Scatter || from == root)
        });
        let part = |rank: usize, is_flat: bool| if is_flat { 0 } else { 10 * rank as u64 };
        let receives = pairs.clone().map(|pair| (pair, part(pair.0, collective == Scatter)));
        let sends = pairs.map(|pair| (pair, part(pair.1, collective == Gather)));
        assert_eq!(sides, [receives.collect::<Vec<_>>(), sends.collect()], "{collective:?}");
    }
}
