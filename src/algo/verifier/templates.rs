//! The algorithms for a full mesh.

use fastrand::Rng;

use super::machine::Flaw;
use super::rig::{self, Rig};
use crate::algo::select::TEMPLATES;
use crate::algo::templates::{self as t, Parts, Template, collect, deal, fused, symmetric};
use crate::algo::{Algorithm, Collective};
use crate::kernel_abi::Peers::{All, Nobody, Root};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};
use crate::kernel_abi::Protocol::{self, Ll, Simple};
use crate::kernel_abi::SLOTS;

const CREDITS: usize = SLOTS as usize;

#[derive(Clone, Copy, Debug)]
struct Case {
    collective: Collective,
    template: Template,
    protocol: Protocol,
    cells: u64,
    root: usize,
    in_place: bool,
    lag: u8,
}

fn verify(
    cases: &[Case],
    ranks: usize,
    channels: u32,
    credits: usize,
    seed: u64,
) -> Result<(), Flaw> {
    let each = |case: &Case| {
        let Case { collective, template, protocol, cells, root, in_place, lag } = *case;
        let algorithm = Some(Algorithm::Mesh(Box::leak(Box::new(template)), protocol));
        rig::Case { collective, algorithm, cells, root, in_place, lag: Some(lag) }
    };
    let rig = Rig { credits, seed, ..Rig::new(vec![0; ranks], channels) };
    rig.verify(&cases.iter().map(each).collect::<Vec<_>>()).map(drop)
}

/// Every template, on both protocols, since `NCCL_PROTO` can force either.
fn choices() -> Vec<(Collective, Template, Protocol)> {
    let rows = TEMPLATES.into_iter();
    rows.flat_map(|(collective, one, two)| {
        [one].into_iter().chain(two).map(move |t| (collective, *t))
    })
    .flat_map(|(collective, template)| {
        [Ll, Simple].map(|protocol| (collective, template, protocol))
    })
    .collect()
}

fn random_case(random: &mut Rng, ranks: usize) -> Case {
    let (collective, template, protocol) = random.choice(choices()).unwrap();
    let cells = random.u64(1..=60) * if template.parts == Parts::Cut { ranks as u64 } else { 1 }
        + random.u64(..3);
    Case {
        collective,
        template,
        protocol,
        cells,
        root: random.usize(..ranks),
        in_place: random.bool(),
        lag: random.u8(..2),
    }
}

#[test]
fn every_template_is_right_back_to_back_with_and_without_lag() {
    for (collective, template, protocol) in choices() {
        for ranks in [2, 3, 4, 5, 8] {
            // Fewer cells than ranks, a ragged last part, and enough to wrap every FIFO.
            let many = if template.parts == Parts::Cut { 90 * ranks as u64 + 1 } else { 91 };
            for (cells, in_place) in [(1, false), (1, true), (7, true), (many, false), (many, true)]
            {
                let case = Case {
                    collective,
                    template,
                    protocol,
                    cells,
                    root: ranks / 2,
                    in_place,
                    lag: 1,
                };
                assert_eq!(
                    verify(&[case, case, Case { lag: 0, ..case }], ranks, 2, CREDITS, cells),
                    Ok(()),
                    "{ranks} ranks, {case:?}"
                );
            }
        }
    }
}

#[test]
fn every_template_is_right_on_64_ranks() {
    for (collective, template, protocol) in choices() {
        let cells = if template.parts == Parts::Cut { 130 } else { 3 };
        let case = Case { collective, template, protocol, cells, root: 63, in_place: true, lag: 1 };
        assert_eq!(verify(&[case], 64, 1, CREDITS, 0), Ok(()), "{case:?}");
    }
}

#[test]
fn one_rank_copies() {
    for collective in Collective::ALL {
        for in_place in [false, true] {
            let case = Case {
                collective,
                template: t::LOCAL,
                protocol: Simple,
                cells: 300,
                root: 0,
                in_place,
                lag: 1,
            };
            assert_eq!(verify(&[case], 1, 2, CREDITS, 0), Ok(()), "{case:?}");
        }
    }
}

#[test]
fn any_operations_may_follow_each_other() {
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let (ranks, channels) = (random.usize(2..=6), random.u32(1..=3));
        let cases: Vec<_> = (0..6).map(|_| random_case(&mut random, ranks)).collect();
        assert_eq!(
            verify(&cases, ranks, channels, CREDITS, seed),
            Ok(()),
            "seed {seed}: {cases:?}"
        );
    }
}

fn planted(
    collective: Collective,
    template: Template,
    protocol: Protocol,
    in_place: bool,
    credits: usize,
) -> Result<(), Flaw> {
    let case = Case { collective, template, protocol, cells: 240, root: 1, in_place, lag: 1 };
    verify(&[case, case], 3, 1, credits, 1)
}

#[test]
fn wrong_templates_are_rejected() {
    const NEVER_COLLECTS: Template =
        symmetric("", Parts::Cut, &[deal(Nowhere), fused(1, All, Part, Nobody, Part)]);
    const REDUCES_THE_WRONG_PART: Template =
        symmetric("", Parts::Counted, &[deal(Nowhere), fused(1, All, Flat, Nobody, Flat)]);
    const OVERRUNS: Template =
        symmetric("", Parts::Counted, &[deal(Nowhere), fused(1, All, Part, Nobody, Part)]);
    const SENDS_TO_THE_DEAF: Template =
        Template { others: &[fused(0, Nobody, Flat, All, Nowhere)], ..t::GATHER };
    const RECEIVES_AT_STAGE_0: Template =
        symmetric("", Parts::Counted, &[deal(Nowhere), collect(0)]);
    for protocol in [Ll, Simple] {
        let flaw = |collective, template| {
            planted(collective, template, protocol, false, 1000).unwrap_err()
        };
        assert_eq!(flaw(Collective::AllReduce, NEVER_COLLECTS), Flaw::WrongResult);
        assert_eq!(flaw(Collective::ReduceScatter, REDUCES_THE_WRONG_PART), Flaw::WrongResult);
        assert_eq!(flaw(Collective::ReduceScatter, OVERRUNS), Flaw::OutOfBounds);
        assert_eq!(flaw(Collective::AllToAll, RECEIVES_AT_STAGE_0), Flaw::Malformed);
        let unread = if protocol == Simple { Flaw::Unread } else { Flaw::Overwritten };
        assert_eq!(flaw(Collective::Gather, SENDS_TO_THE_DEAF), unread);
    }
}

#[test]
fn a_template_that_is_wrong_only_in_place_is_rejected() {
    // The output serves as scratch space for a moment, and in place it is still-needed input.
    const CLOBBERS: Template = symmetric(
        "",
        Parts::Counted,
        &[fused(0, Nobody, Flat, Nobody, Flat), deal(Nowhere), fused(1, All, Part, Nobody, Flat)],
    );
    for protocol in [Ll, Simple] {
        let run =
            |in_place| planted(Collective::ReduceScatter, CLOBBERS, protocol, in_place, CREDITS);
        assert_eq!((run(false), run(true)), (Ok(()), Err(Flaw::WrongResult)));
    }
}

#[test]
fn deadlocking_templates_are_rejected() {
    const NOBODY_SENDS: Template =
        Template { root: &[fused(0, Nobody, Flat, Nobody, Flat)], ..t::BROADCAST_ONE_SHOT };
    const WAITS_FOR_ALL: Template = Template {
        others: &[collect(1)],
        root: &[fused(0, Nobody, Flat, Root, Part)],
        ..t::GATHER
    };
    for protocol in [Ll, Simple] {
        assert_eq!(
            planted(Collective::Broadcast, NOBODY_SENDS, protocol, false, CREDITS),
            Err(Flaw::Deadlock)
        );
        assert_eq!(
            planted(Collective::Gather, WAITS_FOR_ALL, protocol, false, CREDITS),
            Err(Flaw::Deadlock)
        );
    }
}

#[test]
fn a_template_that_needs_more_credits_than_there_are_is_rejected() {
    const LAGS_TOO_FAR: Template =
        symmetric("", Parts::Counted, &[fused(0, Nobody, Flat, All, Part), collect(4)]);
    assert_eq!(planted(Collective::AllGather, LAGS_TOO_FAR, Simple, false, CREDITS + 1), Ok(()));
    assert_eq!(
        planted(Collective::AllGather, LAGS_TOO_FAR, Simple, false, CREDITS),
        Err(Flaw::Deadlock)
    );
}
