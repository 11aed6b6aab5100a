//! The sizes that follow from the hardware, against the kernels' own code.

use std::collections::HashSet;

use super::fixture::{Case, Cluster, Planner};
use crate::algo::Collective::{self, *};
use crate::algo::{self, ALGORITHMS, Class, Hardware, P2pCall, Placement, PooledPort, select};
use crate::kernel_abi::{BLOCK_THREADS, Geometry, MAX_CHANNELS, Protocol, SLOTS};

unsafe extern "C" {
    safe fn oxccl_bookkeeper(threads: u32, wave: u32) -> u32;
    safe fn oxccl_channel_layout(geometry: &Geometry, channel: u32, at: &mut [u64; 3]);
}

/// A full mesh of whole GPUs.
fn gpus(target: &str, ranks: usize, channels: u32) -> Cluster {
    let mut cluster = Cluster { fifo_bytes: None, ..Cluster::new(vec![0; ranks], channels) };
    cluster.choices.hardware = Hardware::of(Some(target), 304, ranks as u32 - 1);
    cluster.choices.ranks_a_gpu = 1;
    cluster
}

#[test]
fn a_small_calls_bookkeeping_has_a_wave_of_its_own() {
    for (target, wave) in [("gfx908", 64), ("gfx942", 64), ("gfx1100", 32), ("sm_90", 32)] {
        let context = gpus(target, 8, 1).context(0);
        for words in 1..=BLOCK_THREADS - 2 * wave {
            let call = Case { alone: 1, ..Case::new(AllReduce, words.into()) }.call(0, 8);
            let plan = select(&call, &context).unwrap().plan(&call, &context);
            let (_, threads) = plan.single(&context).unwrap();
            let (last_data, first_header) = (words - 1, threads - context.local.ranks);
            let waves =
                [last_data, oxccl_bookkeeper(threads, wave), first_header].map(|it| it / wave);
            assert!(waves.is_sorted_by(|a, b| a < b), "{target}, {words} words: {waves:?}");
            assert_eq!(threads, words.next_multiple_of(64) + 2 * wave);
        }
    }
}

#[test]
fn a_links_channels_and_fifos_lie_apart_within_its_inbox() {
    for (ranks, channels) in (2..=16).flat_map(|n| (1..=MAX_CHANNELS).map(move |it| (n, it))) {
        let cluster = gpus("gfx942", ranks, channels);
        let local = cluster.context(0).local;
        let fifo = |at, traffic: usize| (at, at + u64::from(SLOTS * local.slot_bytes[traffic]));
        for peer in 1..ranks {
            let op = |rank, peer, sending| {
                let call = P2pCall { peer, sending, buffer: 0, bytes: 1 << 30, signature: 0 };
                let op = algo::p2p_op(call, &cluster.context(rank)).1;
                (u32::from(op.first_channel), u32::from(op.channels), op.chunk_bytes)
            };
            let (first, count, _) = op(0, peer, true);
            assert_eq!((op(peer, 0, false), count), (op(0, peer, true), local.p2p_fifos()));
            let mut used = Vec::new();
            for channel in 0..local.channels {
                let mut at = [0; 3];
                oxccl_channel_layout(&local, channel, &mut at);
                assert_eq!(at[0], local.channel_at(channel));
                used.push((at[0], fifo(at[1], 0).1));
                if (channel + local.channels - first) % local.channels < count {
                    used.push(fifo(at[2], 1));
                }
            }
            used.push((local.inbox_bytes(), u64::MAX));
            used.sort_unstable();
            assert!(used.is_sorted_by(|a, b| a.1 <= b.0), "to {peer} with {local:?}");
        }
    }
}

#[test]
fn each_link_of_8_mi300x_has_blocks_of_its_own_for_sends() {
    let context = gpus("gfx942", 8, 56).context(0);
    let channels = (1..8).flat_map(|peer| {
        let call = P2pCall { peer, sending: true, buffer: 0, bytes: 1 << 30, signature: 0 };
        let op = algo::p2p_op(call, &context).1;
        op.first_channel..op.first_channel + op.channels
    });
    assert!(channels.eq(0..56));
}

#[test]
fn every_collective_is_right_on_mi300x_and_on_128_channels() {
    let all_channels = Cluster { fifo_bytes: Some(0), ..gpus("gfx942", 3, 200) };
    assert_eq!(all_channels.context(0).local.channels, MAX_CHANNELS);
    // Five chunks for each channel, so that every FIFO wraps.
    for (cluster, cell, cells) in
        [(gpus("gfx942", 8, 112), 4096, 5 * 60 * 32), (all_channels, 128, 5 * 128 * 8)]
    {
        let (ranks, cluster) = (cluster.placement.ranks() as u64, Cluster { cell, ..cluster });
        for collective in Collective::ALL {
            let cells = if collective.has_rank_parts() { cells } else { cells * ranks };
            let case = Case { root: 1, ..Case::new(collective, cells) };
            assert_eq!(cluster.verify(&[case]).err(), None, "{case:?}");
        }
        let two_shot = ALGORITHMS.iter().find(|it| it.name == c"two-shot").unwrap();
        let ll =
            Case { planner: Planner::Forced(two_shot, Protocol::Ll), ..Case::new(AllReduce, 9000) };
        assert_eq!(Cluster { cell: 128, ..cluster }.verify(&[ll]).err(), None);
    }
}

#[test]
fn large_calls_on_mi300x_keep_their_lag() {
    let (context, call) =
        (gpus("gfx942", 8, 56).context(0), Case::new(AllReduce, 1 << 20).call(0, 1024));
    assert_eq!(select(&call, &context).unwrap().plan(&call, &context).op.lag, 1);
}

#[test]
fn gfx12_leaves_ll_over_host_memory_unless_asked_and_keeps_rank_order() {
    let choice = |target, asked| {
        let mut cluster = gpus(target, 4, 8);
        let ring = [Vec::from_iter(0..4)];
        cluster.placement = Placement::new([0; 4].into_iter()).with_rings(&ring, 2.0).into();
        cluster.choices.protocols = [asked; 8];
        let mut context = cluster.context(0);
        context.use_host_memory();
        let it = select(&Case::new(AllReduce, 1).call(0, 128), &context).unwrap();
        (it.algorithm.name, it.cost.protocol)
    };
    assert_eq!(choice("gfx1201", None), (c"one-shot", Protocol::Simple));
    assert_eq!(choice("gfx1201", Some(Protocol::Ll)), (c"one-shot", Protocol::Ll));
    assert_eq!(choice("gfx1100", None), (c"one-shot", Protocol::Ll));
}

#[test]
fn long_sends_keep_chunks_of_256_kib_at_any_rank_count() {
    for ranks in [2, 16, 17, 64, 65, 200, 1024, 16384] {
        let cluster = Cluster {
            fifo_bytes: None,
            ..Cluster::new((0..ranks).map(|it| it / 8 + it.min(1)), 8)
        };
        let context = cluster.context(0);
        assert_eq!(context.remote[Class::Pooled as usize].slot_bytes, 256 << 10);
        for bytes in (8..30).map(|shift| (256 << 10) + (1 << shift)) {
            let call = P2pCall { peer: 1, sending: true, buffer: 1, bytes, signature: bytes };
            let has_pool = algo::first_chunk(&algo::p2p_op(call, &context).1, &context).is_some();
            let has_long_slots = context.remote[Class::P2p as usize].slot_bytes >= 256 << 10;
            assert!(has_pool || has_long_slots && bytes <= 4 << 20, "{bytes} among {ranks}");
        }
    }
}

#[test]
fn sends_to_several_peers_keep_few_chunks_in_flight_and_the_longest_gets_most() {
    let turns = |sending, sizes: &[u64]| {
        let port = |(at, &bytes)| PooledPort {
            pool: (1 << 20, 32),
            distance: at,
            sending,
            bytes,
            ops: at..at + 1,
        };
        let (mut ports, mut slots) = (Vec::from_iter(sizes.iter().enumerate().map(port)), vec![]);
        algo::share_pool(&mut ports, 16, &mut vec![], &mut slots);
        Vec::from_iter(slots.iter().filter(|slot| slot.turn == 0).map(|slot| slot.turns))
    };
    assert_eq!(turns(true, &[5]), [16]);
    assert_eq!(turns(true, &[5; 8]), [1; 8]);
    assert_eq!(turns(true, &[5, 5, 5, 40, 5]), [1, 1, 1, 4, 1]);
    assert_eq!(turns(false, &[5; 8]), [4; 8]);
}

/// Each rank sends to some of the others at once. A message moves if it is first for a slot at
/// both ends.
#[test]
fn ports_that_take_turns_at_a_pool_never_wait_in_a_circle() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (ranks, size) = (random.usize(2..20), random.u32(1..6));
        let pairs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        let messages = Vec::from_iter(pairs.filter(|(from, to)| from != to && random.u8(..4) > 0));
        let mut lists = Vec::new();
        for (rank, sending) in (0..ranks).flat_map(|rank| [(rank, false), (rank, true)]) {
            let own = messages
                .iter()
                .enumerate()
                .filter(|(_, it)| rank == if sending { it.0 } else { it.1 });
            let port = |(at, &(from, to)): (usize, &(usize, usize))| {
                let pool = (1 << random.u32(20..22), size);
                PooledPort {
                    pool,
                    distance: (to + ranks - from) % ranks,
                    sending,
                    bytes: 1 + at as u64,
                    ops: at..at + 1,
                }
            };
            let (mut ports, mut ops, mut slots) = (Vec::from_iter(own.map(port)), vec![], vec![]);
            algo::share_pool(&mut ports, 16, &mut ops, &mut slots);
            let addresses = HashSet::<_>::from_iter(slots.iter().map(|slot| slot.address));
            assert!(addresses.len() == slots.len() && slots.iter().all(|it| it.offset < 16 * size));
            let firsts = slots.iter().filter(|slot| slot.turn == 0);
            lists.extend(firsts.map(|it| ops[it.first_op as usize..it.end_op as usize].to_vec()));
        }
        for _ in &messages {
            let mut seen = HashSet::new();
            let ready =
                lists.iter().filter_map(|it| it.first().copied()).find(|&it| !seen.insert(it));
            let ready = ready.unwrap_or_else(|| panic!("seed {seed}: {lists:?}"));
            lists.iter_mut().for_each(|list| list.retain(|&it| it != ready));
        }
    }
}
