//! Shares a host's NICs among its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::place::{Distance, PciPlace};

/// What the choice needs to know of a port or an interface.
pub struct NicFacts {
    pub place: Option<PciPlace>,
    pub megabits: u32,
    pub is_infiniband: bool,
}

/// A NIC for each of `ranks`: one of its best, and of those the least used. `machine` has every
/// GPU, so that communicators with one rank a host do not all crowd onto the first NIC.
pub fn assign(ranks: &[Option<PciPlace>], machine: &[PciPlace], nics: &[NicFacts]) -> Vec<usize> {
    let Some((is_infiniband, megabits)) = main_network(nics) else { return vec![0; ranks.len()] };
    // A port that has come up at half its speed still serves its GPU better than a far one.
    let suits = |nic: &NicFacts| nic.is_infiniband == is_infiniband && nic.megabits >= megabits / 2;
    let listed: Vec<_> = (0..nics.len()).filter(|&nic| suits(&nics[nic])).collect();
    let by_bus = in_bus_order(&listed, nics);
    let best = |gpu: Option<&PciPlace>| -> Vec<usize> {
        let cost = |&nic: &usize| {
            let distance = Distance::between(gpu, nics[nic].place.as_ref());
            (distance > Distance::Pxb, nics[nic].megabits != megabits, distance)
        };
        let order = if gpu.is_some() { &by_bus } else { &listed };
        let least = order.iter().map(cost).min();
        order.iter().copied().filter(|nic| Some(cost(nic)) == least).collect()
    };
    let machine: Vec<_> = machine.iter().map(|gpu| (gpu, best(Some(gpu)))).collect();
    let mut choices: Vec<_> = ranks.iter().map(|gpu| best(gpu.as_ref())).enumerate().collect();
    // Those with the least choice go first.
    choices.sort_by_key(|(rank, best_nics)| (best_nics.len(), *rank));

    let (mut users, mut chosen) = (vec![0; nics.len()], vec![0; ranks.len()]);
    for (rank, best_nics) in choices {
        let mut sharers = machine.iter().filter(|gpu| gpu.1 == best_nics);
        let turn = sharers.position(|gpu| Some(gpu.0) == ranks[rank].as_ref()).unwrap_or(0);
        let in_turn = best_nics.iter().cycle().skip(turn).take(best_nics.len());
        if let Some(&nic) = in_turn.min_by_key(|&&nic| users[nic]) {
            users[nic] += 1;
            chosen[rank] = nic;
        }
    }
    chosen
}

/// The link layer and the speed whose ports carry the most together. The other ports are likely to
/// be for management or storage, and may not reach the peers at all.
fn main_network(nics: &[NicFacts]) -> Option<(bool, u32)> {
    let mut totals = BTreeMap::<_, u64>::new();
    for nic in nics {
        *totals.entry((nic.is_infiniband, nic.megabits)).or_default() += u64::from(nic.megabits);
    }
    totals.into_iter().min_by_key(|&(kind, total)| Reverse((total, kind))).map(|(kind, _)| kind)
}

/// Equal hosts may name and list their NICs differently, but have them at the same addresses. Every
/// card's first port comes before any second one, since a connection uses its card's other ports.
fn in_bus_order(listed: &[usize], nics: &[NicFacts]) -> Vec<usize> {
    let bus = |nic: usize| nics[nic].place.as_ref()?.bus.as_deref();
    let card = |nic: usize| Some(bus(nic)?.split_once('.')?.0);
    let mut order = listed.to_vec();
    order.sort_by_key(|&nic| bus(nic));
    let cards = order.chunk_by(|&a, &b| card(a).is_some() && card(a) == card(b));
    let mut ports: Vec<_> = cards.flat_map(|ports| ports.iter().enumerate()).collect();
    ports.sort_by_key(|&(on_card, _)| on_card);
    ports.into_iter().map(|(_, &nic)| nic).collect()
}
