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

impl NicFacts {
    fn bus(&self) -> Option<&str> {
        self.place.as_ref()?.bus.as_deref()
    }

    fn card(&self) -> Option<&str> {
        Some(self.bus()?.split_once('.')?.0)
    }
}

fn are_on_one_card(a: &NicFacts, b: &NicFacts) -> bool {
    a.card().is_some() && a.card() == b.card()
}

/// As many as one connection can use.
const MOST_MERGED: usize = 4;

/// The NICs that suit `gpu` best and equally, in the order in which GPUs take them.
fn best(gpu: Option<&PciPlace>, nics: &[NicFacts]) -> Vec<usize> {
    let Some((is_infiniband, megabits)) = main_network(nics) else { return Vec::new() };
    // A port that has come up at half its speed still serves its GPU better than a far one.
    let suits = |nic: &NicFacts| nic.is_infiniband == is_infiniband && nic.megabits >= megabits / 2;
    let listed: Vec<_> = (0..nics.len()).filter(|&nic| suits(&nics[nic])).collect();
    let cost = |&nic: &usize| {
        let distance = Distance::between(gpu, nics[nic].place.as_ref());
        (distance > Distance::Pxb, nics[nic].megabits != megabits, distance)
    };
    let order = if gpu.is_some() { in_bus_order(&listed, nics) } else { listed };
    let least = order.iter().map(cost).min();
    order.into_iter().filter(|nic| Some(cost(nic)) == least).collect()
}

/// A NIC for each of `ranks`: one of its best, and of those the least used. `machine` has every
/// GPU, so that communicators with one rank a host do not all crowd onto the first NIC.
pub fn assign(ranks: &[Option<PciPlace>], machine: &[PciPlace], nics: &[NicFacts]) -> Vec<usize> {
    let machine: Vec<_> = machine.iter().map(|gpu| (gpu, best(Some(gpu), nics))).collect();
    let mut choices: Vec<_> =
        ranks.iter().map(|gpu| best(gpu.as_ref(), nics)).enumerate().collect();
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

/// The NICs of each GPU that has several cards to itself. GPUs with the same best cards take them
/// in turn, as many each. This depends on no communicator, so all agree on the groups.
pub fn groups(machine: &[PciPlace], nics: &[NicFacts]) -> Vec<Vec<usize>> {
    let bests: Vec<_> = machine.iter().map(|gpu| best(Some(gpu), nics)).collect();
    let distance =
        |gpu: usize, nic: usize| Distance::between(Some(&machine[gpu]), nics[nic].place.as_ref());
    let group = |gpu: usize| {
        let (sharers, others): (Vec<_>, Vec<_>) =
            (0..machine.len()).partition(|&other| bests[other] == bests[gpu]);
        // A GPU with no NIC of its own has the others' for its best.
        let is_anothers = |nic: usize| {
            let claims = |&other: &usize| {
                bests[other].contains(&nic) && distance(other, nic) <= distance(gpu, nic)
            };
            others.iter().any(claims)
        };
        let mut cards: Vec<Vec<usize>> = Vec::new();
        for &nic in bests[gpu].iter().filter(|&&nic| !is_anothers(nic)) {
            match cards.iter_mut().find(|ports| are_on_one_card(&nics[ports[0]], &nics[nic])) {
                Some(ports) => ports.push(nic),
                None => cards.push(vec![nic]),
            }
        }
        let turn = sharers.iter().position(|&other| other == gpu)?;
        let rounds = cards.chunks_exact(sharers.len());
        let mut own: Vec<_> = rounds.map(|round| &round[turn][..]).collect();
        while own.concat().len() > MOST_MERGED {
            own.pop();
        }
        (own.len() > 1).then(|| own.concat())
    };
    (0..machine.len()).filter_map(group).collect()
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
    let mut order = listed.to_vec();
    order.sort_by_key(|&nic| nics[nic].bus());
    let cards = order.chunk_by(|&a, &b| are_on_one_card(&nics[a], &nics[b]));
    let mut ports: Vec<_> = cards.flat_map(|ports| ports.iter().enumerate()).collect();
    ports.sort_by_key(|&(on_card, _)| on_card);
    ports.into_iter().map(|(_, &nic)| nic).collect()
}
