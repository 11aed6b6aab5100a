//! The sizes that follow from the hardware, against the kernels' own code.

use super::fixture::{Case, Cluster, Planner};
use crate::algo::Collective::{self, *};
use crate::algo::{self, ALGORITHMS, Hardware, P2pCall, Placement, select};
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
