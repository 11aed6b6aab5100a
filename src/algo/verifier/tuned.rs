//! All that a tuning profile can force.

use std::collections::HashSet;

use super::fixture::{Case, Cluster};
use crate::algo::Collective::{self, *};
use crate::algo::{DirectForm, Placement, PlanContext, TunedChoice, TunedRange, select};
use crate::kernel_abi::Protocol;

const CHANNELS: u8 = 3;

fn every_choice() -> impl Iterator<Item = TunedChoice> {
    let staged = (1..=CHANNELS).flat_map(TunedChoice::all_with);
    staged.flat_map(|it| DirectForm::ALL.map(|form| TunedChoice { form, ..it }))
}

fn always(choice: TunedChoice, ranks: usize) -> Cluster {
    let tuned = Collective::ALL.map(|_| vec![TunedRange { from: 0, to: u64::MAX, choice }]);
    let mut cluster = Cluster { tuned, ..Cluster::new(vec![0; ranks], CHANNELS.into()) };
    cluster.choices.shares_buffers = true;
    cluster
}

fn planned(collective: Collective, cells: u64, context: &PlanContext) -> TunedChoice {
    let call = Case { alone: 1, ..Case::new(collective, cells) }.call(0, 128);
    let it = select(&call, context).unwrap();
    TunedChoice::of(it.algorithm, &it.plan(&call, context), &call, context)
}

#[test]
fn every_choice_takes_effect_and_is_right_or_is_left_out() {
    let (mut taken, mut direct_calls) = (HashSet::new(), 0);
    for (seed, choice) in (0..).zip(every_choice()) {
        let ranks = [2, 3, 5][seed as usize / 4 % 3];
        let cluster = Cluster { seed, ..always(choice, ranks) };
        for collective in Collective::ALL {
            let runs = planned(collective, 1920, &cluster.context(0));
            let is_ring = choice.algorithm_name() == "RING";
            let is_taken = runs == choice
                || is_ring && TunedChoice { channels: choice.channels, ..runs } == choice;
            taken.extend(is_taken.then_some((collective as u8, choice)));
            for (cells, in_place) in [(1, true), (5, false), (41, true)] {
                let in_place = in_place && collective != AllToAll;
                let plain = Case { root: 1, in_place, ..Case::new(collective, cells) };
                let (call, context) = (plain.call(0, 128), cluster.context(0));
                let is_direct =
                    select(&call, &context).unwrap().plan(&call, &context).can_be_direct();
                direct_calls += usize::from(is_direct);
                let [all, most] = [!0, !1].map(|it| if is_direct { it } else { 0 });
                let cases = [
                    plain,
                    Case { registered: all, ..plain },
                    Case { registered: most, ..plain },
                    Case { alone: !0, ..plain },
                ];
                let flaw = cluster.verify(&cases).err();
                assert_eq!(flaw, None, "{ranks} ranks, {choice}, {plain:?}");
            }
        }
    }
    let count = |collective: Collective| {
        taken.iter().filter(|it| it.0 == collective as u8 && it.1.channels == CHANNELS).count()
    };
    let least =
        [(AllReduce, 16), (Reduce, 12), (Broadcast, 17), (ReduceScatter, 6), (AllGather, 7)];
    assert_eq!(least.map(|(it, least)| (it, count(it).min(least))), least);
    assert!(direct_calls > 0);
    assert!(taken.iter().any(|it| it.1.channels == 1 && it.1.algorithm_name() == "two-shot"));
    // Far past the size at which the costs give up one-shot.
    let one_shot = every_choice().find(|it| it.algorithm_name() == "one-shot").unwrap();
    assert_eq!(planned(AllReduce, 1 << 20, &always(one_shot, 4).context(0)), one_shot);
}

#[test]
fn no_choice_moves_a_reduction_to_or_from_rings_or_changes_their_chunks() {
    let ring = [Vec::from_iter(0..4)];
    let mut seen = HashSet::new();
    for (choice, mesh_over_rings) in every_choice().flat_map(|it| [(it, 1.0), (it, 2.0)]) {
        for (rings, asked) in [(&ring[..], None), (&[], None), (&[], Some(true))] {
            let mut tuned = always(choice, 4);
            let placement = Placement::new([0; 4].into_iter()).with_rings(rings, mesh_over_rings);
            (tuned.placement, tuned.choices.rings) = (placement.into(), [asked; 8]);
            let with = tuned.context(0);
            let without = Cluster { tuned: Default::default(), ..tuned }.context(0);
            for collective in [AllReduce, Reduce, ReduceScatter] {
                for cells in (0..20).map(|shift| 1 << shift) {
                    let on_rings = |context| {
                        let call = Case::new(collective, cells).call(0, 128);
                        let it = select(&call, context).unwrap();
                        let op = it.plan(&call, context).op;
                        (!it.algorithm.keeps_rank_order).then_some((op.channels, op.chunk_bytes))
                    };
                    assert_eq!(on_rings(&with), on_rings(&without), "{choice}, {cells} cells");
                    seen.insert((rings.len(), on_rings(&with).is_some()));
                }
            }
        }
    }
    assert_eq!(seen.len(), 4);
}

#[test]
fn the_users_variables_and_the_ends_of_a_range_are_kept() {
    let named = |name, is_ll| {
        TunedChoice::all_with(1)
            .find(|it| (it.algorithm_name(), it.is_ll) == (name, is_ll))
            .unwrap()
    };
    let mut cluster = always(named("RING", false), 4);
    cluster.tuned[AllGather as usize] =
        vec![TunedRange { from: 1024, to: 2047, choice: named("RING", false) }];
    let names = |cluster: &Cluster| {
        [0, 1, 2, 3, 4].map(|cells| planned(AllGather, cells, &cluster.context(0)).algorithm_name())
    };
    assert_eq!(names(&cluster), ["one-shot", "one-shot", "RING", "RING", "one-shot"]);
    assert_eq!(planned(Broadcast, 0, &cluster.context(0)).algorithm_name(), "one-shot");
    cluster.choices.rings = [Some(false); 8];
    assert_eq!(names(&cluster), ["one-shot"; 5]);

    let mut cluster = always(named("two-shot", true), 4);
    assert_eq!(planned(AllReduce, 1, &cluster.context(0)), named("two-shot", true));
    cluster.choices.protocols = [Some(Protocol::Simple); 8];
    assert_eq!(planned(AllReduce, 1, &cluster.context(0)), named("one-shot", false));
}
