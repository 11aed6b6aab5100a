//! Every algorithm for one host, staged, direct and by the shortcut; and planted faults.

use fastrand::Rng;

use super::fixture::{Case, Cluster, Planner};
use super::simulator::Flaw;
use crate::algo::ALGORITHMS;
use crate::algo::Collective::{self, *};
use crate::algo::chunks::Parts::{Counted, Cut, Whole};
use crate::algo::template::{Template, fused, receive_parts, send_parts, symmetric};
use crate::kernel_abi::Peers::{All, Nobody, Root};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};
use crate::kernel_abi::Protocol::{self, Ll, Simple};
use crate::kernel_abi::{SLOTS, TemplateStep};

const CREDITS: usize = SLOTS as usize;

fn verify(cases: &[Case], ranks: usize, channels: u32, seed: u64) {
    let cluster = Cluster { seed, ..Cluster::new(vec![0; ranks], channels) };
    assert_eq!(cluster.verify(cases).err(), None, "{ranks} ranks, seed {seed}: {cases:?}");
}

/// Every algorithm that applies, on both protocols, since `NCCL_PROTO` can force either.
fn choices(ranks: usize) -> Vec<Case> {
    let (context, mut all) = (Cluster::new(vec![0; ranks], 1).context(0), Vec::new());
    for case in Collective::ALL.map(|it| Case { root: ranks / 2, ..Case::new(it, 1) }) {
        for it in ALGORITHMS.iter().filter(|it| (it.applies)(&case.call(0, 128), &context)) {
            let protocols = if ranks == 1 { &[Simple][..] } else { &[Ll, Simple] };
            all.extend(
                protocols.iter().map(|&by| Case { planner: Planner::Forced(it, by), ..case }),
            );
        }
    }
    all
}

/// The cells that make parts of `cells`, if the buffer is cut into one for each rank.
fn for_parts(case: &Case, cells: u64, ranks: usize) -> u64 {
    if case.collective.has_rank_parts() { cells } else { cells * ranks as u64 }
}

#[test]
fn every_algorithm_is_right_back_to_back_with_and_without_lag() {
    for ranks in [2, 3, 4, 5, 8] {
        for case in choices(ranks) {
            // Fewer cells than ranks, a ragged last part, and enough to wrap every FIFO.
            let many = for_parts(&case, 90, ranks) + 1;
            for (cells, in_place) in [(1, false), (1, true), (7, true), (many, false), (many, true)]
            {
                let case = Case { cells, in_place, lag: Some(1), ..case };
                verify(&[case, case, Case { lag: Some(0), ..case }], ranks, 2, cells);
            }
        }
    }
}

#[test]
fn every_algorithm_is_right_on_64_ranks() {
    for case in choices(64) {
        let cells = if case.collective.has_rank_parts() { 3 } else { 130 };
        verify(&[Case { cells, root: 63, in_place: true, lag: Some(1), ..case }], 64, 1, 0);
    }
}

#[test]
fn one_rank_copies() {
    assert!(choices(1).len() >= Collective::ALL.len());
    for case in choices(1) {
        for in_place in [false, true] {
            verify(&[Case { cells: 300, in_place, ..case }], 1, 2, 0);
        }
    }
}

#[test]
fn any_operations_may_follow_each_other() {
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let (ranks, channels) = (random.usize(2..=6), random.u32(1..=3));
        let cases = [(); 6].map(|()| {
            let case = random.choice(choices(ranks)).unwrap();
            let cells = for_parts(&case, random.u64(1..=60), ranks) + random.u64(..3);
            let (root, lag) = (random.usize(..ranks), Some(random.u8(..2)));
            Case { cells, root, in_place: random.bool(), lag, ..case }
        });
        verify(&cases, ranks, channels, seed);
    }
}

#[test]
fn direct_calls_are_right_and_are_staged_if_one_rank_is_not_registered() {
    // Parts of a few cells, and of several chunks on each channel.
    for (ranks, cells) in [(2, 1), (3, 70), (8, 300), (2, 9000), (3, 9000)] {
        for (collective, in_place) in
            Collective::ALL.into_iter().flat_map(|c| [(c, false), (c, true)])
        {
            let in_place = in_place && collective != AllToAll;
            let case = Case { root: 1, in_place, registered: !0, ..Case::new(collective, 0) };
            let case = Case { cells: for_parts(&case, cells, ranks) + 1, ..case };
            let mut cluster = Cluster { seed: cells, ..Cluster::new(vec![0; ranks], 2) };
            cluster.choices.protocols = [Some(Simple); 8];
            let loads = cluster.verify(&[case, case]);
            assert_eq!(loads.map(|it| it.len()), Ok(0), "{ranks} ranks, {case:?}");
            let mixed = Case { registered: !1, cells: case.cells.min(700), ..case };
            let loads = cluster.verify(&[mixed, case, mixed]);
            assert_eq!(loads.map(|it| it.is_empty()), Ok(false), "{ranks} ranks, {mixed:?}");
        }
    }
}

#[test]
fn the_shortcut_is_right_whichever_ranks_take_it() {
    for (ranks, case) in (2..=8).flat_map(|n| choices(n).into_iter().map(move |it| (n, it))) {
        // One channel, and three with a short last chunk.
        for (cells, in_place) in [(1, false), (1, true), (5, false), (5, true)] {
            let case = Case { cells, in_place, ..case };
            verify(&[!0, 0b0110_0101, !0].map(|alone| Case { alone, ..case }), ranks, 3, cells);
        }
    }
}

fn planted(collective: Collective, template: Template, protocol: Protocol) -> Case {
    let planner = Planner::Planted(template, protocol);
    Case { planner, root: 1, lag: Some(1), ..Case::new(collective, 240) }
}

fn flaw(case: Case, credits: usize) -> Option<Flaw> {
    Cluster { credits, seed: 1, ..Cluster::new([0; 3], 1) }.verify(&[case, case]).err()
}

const SEND: TemplateStep = send_parts(Nowhere);

#[test]
fn wrong_templates_are_rejected() {
    const NEVER_COLLECTS: Template = symmetric(Cut, &[SEND, fused(1, All, Part, Nobody, Part)]);
    const WRONG_PART: Template = symmetric(Counted, &[SEND, fused(1, All, Flat, Nobody, Flat)]);
    const OVERRUNS: Template = symmetric(Counted, &[SEND, fused(1, All, Part, Nobody, Part)]);
    const SENDS_TOO_MUCH: Template = Template {
        parts: Counted,
        root: &[fused(0, Nobody, Flat, Nobody, Part), receive_parts(1)],
        others: &[fused(0, Nobody, Flat, All, Nowhere)],
    };
    const RECEIVES_AT_STAGE_0: Template = symmetric(Counted, &[SEND, receive_parts(0)]);
    for protocol in [Ll, Simple] {
        let flaw = |collective, it| flaw(planted(collective, it, protocol), 1000).unwrap();
        assert_eq!(flaw(AllReduce, NEVER_COLLECTS), Flaw::WrongResult);
        assert_eq!(flaw(ReduceScatter, WRONG_PART), Flaw::WrongResult);
        assert_eq!(flaw(ReduceScatter, OVERRUNS), Flaw::OutOfBounds);
        assert_eq!(flaw(AllToAll, RECEIVES_AT_STAGE_0), Flaw::Malformed);
        let unread = if protocol == Simple { Flaw::Unread } else { Flaw::Overwritten };
        assert_eq!(flaw(Gather, SENDS_TOO_MUCH), unread);
    }
}

#[test]
fn a_template_that_is_wrong_only_in_place_is_rejected() {
    // The output serves as scratch space for a moment, and in place it is still-needed input.
    const CLOBBERS: Template = symmetric(
        Counted,
        &[fused(0, Nobody, Flat, Nobody, Flat), SEND, fused(1, All, Part, Nobody, Flat)],
    );
    for case in [Ll, Simple].map(|protocol| planted(ReduceScatter, CLOBBERS, protocol)) {
        let flaws = [false, true].map(|in_place| flaw(Case { in_place, ..case }, CREDITS));
        assert_eq!(flaws, [None, Some(Flaw::WrongResult)]);
    }
}

#[test]
fn deadlocking_templates_are_rejected() {
    const NOBODY_SENDS: Template = Template {
        parts: Whole,
        root: &[fused(0, Nobody, Flat, Nobody, Flat)],
        others: &[fused(1, Root, Nowhere, Nobody, Flat)],
    };
    const WAITS_FOR_ALL: Template = Template {
        parts: Counted,
        root: &[fused(0, Nobody, Flat, Root, Part)],
        others: &[receive_parts(1)],
    };
    for protocol in [Ll, Simple] {
        assert_eq!(flaw(planted(Broadcast, NOBODY_SENDS, protocol), CREDITS), Some(Flaw::Deadlock));
        assert_eq!(flaw(planted(Gather, WAITS_FOR_ALL, protocol), CREDITS), Some(Flaw::Deadlock));
    }
}

#[test]
fn a_template_that_needs_more_credits_than_there_are_is_rejected() {
    const LAGS_TOO_FAR: Template =
        symmetric(Counted, &[fused(0, Nobody, Flat, All, Part), receive_parts(4)]);
    let case = planted(AllGather, LAGS_TOO_FAR, Simple);
    assert_eq!((flaw(case, CREDITS + 1), flaw(case, CREDITS)), (None, Some(Flaw::Deadlock)));
}
