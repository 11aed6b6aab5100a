use std::net::Ipv4Addr;

use super::*;
use crate::discovery::LinkLayer;

/// A host with a RoCE port on each of `subnets`, named alike on every host, `merged` to a group.
fn host(subnets: &[u8], own: usize, merged: usize, cross_nic: CrossNic) -> Offer {
    let port = |index: usize| OfferedPort {
        name: format!("mlx5_{index}:1"),
        index,
        group: index / merged * merged,
        megabits: 400_000,
        layer: LinkLayer::Roce,
        roce_version: Some(2),
        address: Ipv4Addr::new(10, 0, subnets[index], 1).to_ipv6_mapped(),
        prefix: 96 + 24,
    };
    Offer { ports: (own..subnets.len()).chain(0..own).map(port).collect(), cross_nic, rails: 2 }
}

/// As `sender>receiver` indices, with `?` for an unknown route, `+` within a tier and a blank
/// between tiers.
fn plan(sender: &Offer, receiver: &Offer) -> String {
    let spell = |pair: &PortPair| {
        let (from, to) = (sender.ports[pair.from].index, receiver.ports[pair.to].index);
        format!("{from}>{to}{}", if pair.is_route_unknown { "?" } else { "" })
    };
    let pairs = pair(sender, receiver);
    let tiers = pairs.chunk_by(|a, b| a.tier == b.tier);
    Vec::from_iter(tiers.map(|tier| Vec::from_iter(tier.iter().map(spell)).join("+"))).join(" ")
}

const RAILS: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[test]
fn like_hosts_are_paired_as_documented() {
    use CrossNic::*;
    for (subnets, owns, merged, cross_nic, expected) in [
        (&RAILS[..], [3, 3], 1, Try, "3>3 4>4"),
        (&RAILS, [0, 5], 1, Try, "0>5? 1>1"),
        (&RAILS, [0, 5], 1, Always, "0>5 1>1"),
        (&RAILS, [0, 5], 1, Never, "5>5 0>0"),
        (&RAILS[..2], [0, 1], 1, Try, "0>1? 1>1 0>0"),
        (&RAILS[..2], [0, 1], 1, Always, "0>1 1>0"),
        (&[0, 0], [0, 1], 1, Try, "0>1 1>0"),
        (&[0, 0], [0, 1], 1, Never, "1>1 0>0"),
        (&RAILS, [2, 3], 2, Try, "3>3+2>2"),
        (&RAILS[..4], [0, 3], 2, Try, "1>3?+0>2? 3>3+2>2"),
        (&RAILS, [0, 0], 4, Never, "0>0+1>1+2>2+3>3"),
    ] {
        let [sender, receiver] = owns.map(|own| host(subnets, own, merged, cross_nic));
        assert_eq!(plan(&sender, &receiver), expected, "{owns:?} {cross_nic:?}");
    }
}

#[test]
fn a_sender_leaves_its_port_only_for_the_receivers_rail() {
    use CrossNic::*;
    for (theirs, owns, merged, cross_nic, expected) in [
        (&[0, 1, 2, 3][..], [2, 2], 1, Never, None),
        (&[0, 1, 2, 3], [0, 3], 1, Never, Some((3, false))),
        (&[0, 1, 2, 3], [0, 3], 1, Try, Some((3, true))),
        (&[0, 1, 2, 3], [0, 3], 1, Always, None),
        (&[0, 1, 2, 3], [2, 3], 2, Never, None),
        (&[3, 2, 1, 0], [0, 0], 1, Never, Some((3, false))),
        (&[3, 2, 1, 0], [0, 3], 1, Try, None),
        (&[4, 5, 6, 7], [0, 3], 1, Try, None),
        (&[4, 5, 6, 7], [0, 3], 1, Never, Some((3, false))),
    ] {
        let sender = host(&RAILS[..4], owns[0], merged, Always);
        let found = detour(&sender, &host(theirs, owns[1], merged, cross_nic));
        let found = found.map(|it| (it.device, it.is_optional));
        assert_eq!(found, expected, "{theirs:?} {owns:?} {cross_nic:?}");
    }
}

#[test]
fn groups_of_several_cards_keep_to_their_rails() {
    use CrossNic::*;
    for (owns, cross_nic, expected) in [
        ([1, 1], Try, "1>1+3>3"),
        ([0, 1], Never, "1>1+3>3"),
        ([0, 1], Always, "0>1+2>3"),
        ([0, 1], Try, "0>1?+2>3? 1>1+3>3"),
    ] {
        let [sender, receiver] = owns.map(|own| {
            let mut offer = host(&RAILS[..4], own, 1, cross_nic);
            offer.ports.iter_mut().for_each(|port| port.group = port.index % 2);
            offer
        });
        assert_eq!(plan(&sender, &receiver), expected, "{owns:?} {cross_nic:?}");
    }
}

#[test]
fn routed_ports_go_by_name_though_one_is_missing() {
    let sender = host(&[0, 1, 2], 1, 1, CrossNic::Never);
    let mut receiver = host(&[10, 11, 12], 2, 1, CrossNic::Never);
    receiver.ports.pop();
    (receiver.ports[0].index, receiver.ports[0].group) = (1, 1);
    let first = pair(&sender, &receiver)[0];
    assert_eq!([&sender.ports[first.from].name, &receiver.ports[first.to].name], ["mlx5_2:1"; 2]);
}

#[test]
fn a_name_that_matches_by_chance_is_ignored() {
    let named = |subnets, names: [u8; 2]| {
        let mut offer = host(subnets, 0, 1, CrossNic::Never);
        offer.ports.iter_mut().for_each(|it| it.name = format!("mlx5_{}:1", names[it.index]));
        offer
    };
    assert_eq!(plan(&named(&[0, 1], [2, 7]), &named(&[10, 11], [7, 9])), "0>0 1>1");
}

#[test]
fn a_management_port_comes_after_every_fast_pair_that_is_needed() {
    // The management ports share a subnet, and so look surer than routed fast ones.
    for subnets in [[9, 0, 1], [9, 10, 11]] {
        for cross_nic in [CrossNic::Never, CrossNic::Try, CrossNic::Always] {
            for (from, to) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
                let mut ends =
                    [host(&[9, 0, 1], from, 1, cross_nic), host(&subnets, to, 1, cross_nic)];
                for port in ends.iter_mut().flat_map(|end| &mut end.ports) {
                    port.megabits = if port.index == 0 { 25_000 } else { 400_000 };
                }
                let plan = plan(&ends[0], &ends[1]);
                let mut fast = plan.split(' ').take_while(|rail| !rail.contains('0'));
                assert!(fast.any(|rail| !rail.ends_with('?')), "{plan}");
            }
        }
    }
}

#[test]
fn a_spare_is_of_the_same_kind_and_a_slow_one_comes_last() {
    let mut offer = host(&RAILS[..3], 0, 1, CrossNic::Try);
    offer.ports[1].megabits = 25_000;
    assert_eq!(plan(&offer, &offer), "0>0 2>2");
    offer.ports[2].layer = LinkLayer::InfiniBand;
    assert_eq!(plan(&offer, &offer), "0>0 1>1");
    offer.ports[1].layer = LinkLayer::InfiniBand;
    assert_eq!(plan(&offer, &offer), "0>0");
}

#[test]
fn any_two_hosts_get_rails_and_one_works_if_they_are_on_the_same_subnets() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..5000 {
        let common = random.u8(..5);
        let [sender, receiver] = [(); 2].map(|()| {
            let others = if common == 0 { 8 } else { common };
            let mut subnets = Vec::from_iter(0..common);
            (0..random.u8(u8::from(common == 0)..5))
                .for_each(|_| subnets.push(random.u8(..others)));
            random.shuffle(&mut subnets);
            let cross_nic = [CrossNic::Never, CrossNic::Try][random.usize(..2)];
            let offer =
                host(&subnets, random.usize(..subnets.len()), 1 << random.u8(..3), cross_nic);
            Offer { rails: random.usize(1..=MAX_RAILS), ..offer }
        });
        let pairs = pair(&sender, &receiver);
        let case = || format!("{sender:?} {receiver:?} {pairs:?}");
        assert!((1..=MAX_RAILS).contains(&pairs.len()), "{}", case());
        assert!(pairs.is_sorted_by_key(|pair| pair.tier), "{}", case());
        let meets = |it: &PortPair| sender.ports[it.from].address == receiver.ports[it.to].address;
        assert!(common == 0 || pairs.iter().any(meets), "{}", case());
    }
}
