//! Chooses a connection's rails from the ports of its two ends. Both ends run this on the same
//! offers, and so agree.
//!
//! Two ports correspond if they have the same place on the network that they share: the same name
//! where the hosts name their ports alike, or else the same position among their hosts' ports on
//! it. Cabling joins corresponding ports, and may join nothing else. So a connection whose ports
//! have no known route also holds a pair that has one.

#![forbid(unsafe_code)]

mod reach;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use oxccl_net::Detour;
use serde::{Deserialize, Serialize};

pub use reach::OfferedPort;
use reach::Reach;

use crate::protocol::MAX_RAILS;
use crate::settings::CrossNic;

/// As many as surely fit in a hello.
pub const MAX_OFFERED: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// The end's own port, and then the others, best first. There is at least one.
    pub ports: Vec<OfferedPort>,
    pub cross_nic: CrossNic,
    pub rails: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortPair {
    /// Places in the sender's offer and in the receiver's.
    pub from: usize,
    pub to: usize,
    /// Pairs of one tier share the traffic, and later tiers are spares.
    pub tier: usize,
    /// Nothing says that the network joins them.
    pub is_route_unknown: bool,
    ports_correspond: bool,
}

/// By the sender's port and then the receiver's.
struct ReachTable<'a> {
    from: &'a [OfferedPort],
    to: &'a [OfferedPort],
    reach: Vec<Vec<Option<Reach>>>,
}

impl<'a> ReachTable<'a> {
    fn new(from: &'a [OfferedPort], to: &'a [OfferedPort]) -> Self {
        let row = |from: &OfferedPort| to.iter().map(|to| from.reach(to).ok()).collect();
        Self { from, to, reach: from.iter().map(row).collect() }
    }

    /// The pairs that share a network. A port with a neighbour on its subnet shares no routed one.
    fn networks(&self) -> Vec<Vec<bool>> {
        let is_near = |reach: Option<Reach>| reach.is_some_and(|reach| reach != Reach::Routed);
        let has_sender = |to: usize| self.reach.iter().any(|row| is_near(row[to]));
        let has_sender: Vec<_> = (0..self.to.len()).map(has_sender).collect();
        let row = |row: &Vec<Option<Reach>>| {
            let has_receiver = row.iter().any(|&reach| is_near(reach));
            let shares = |(&reach, &has_sender): (&Option<Reach>, &bool)| {
                is_near(reach) || reach.is_some() && !has_receiver && !has_sender
            };
            row.iter().zip(&has_sender).map(shares).collect()
        };
        self.reach.iter().map(row).collect()
    }

    fn correspond(&self, networks: &[Vec<bool>], from: usize, to: usize) -> bool {
        let (sender, receiver) = (&self.from[from], &self.to[to]);
        let senders = || self.from.iter().zip(networks).filter(|it| it.1[to]).map(|it| it.0);
        let receivers = || self.to.iter().zip(&networks[from]).filter(|it| *it.1).map(|it| it.0);
        if !networks[from][to] {
            return false;
        }
        // Containers get arbitrary names, of which some may match by chance.
        if senders().all(|from| receivers().any(|to| to.name == from.name))
            || receivers().all(|to| senders().any(|from| from.name == to.name))
        {
            return sender.name == receiver.name;
        }
        let fewest = senders().count().min(receivers().count());
        senders().filter(|it| it.index < sender.index).count() % fewest
            == receivers().filter(|it| it.index < receiver.index).count() % fewest
    }

    /// The pairs that are worth a try.
    fn candidates(&self, cross_nic: CrossNic) -> Vec<PortPair> {
        let (networks, mut pairs) = (self.networks(), Vec::new());
        for (from, row) in self.reach.iter().enumerate() {
            for (to, reach) in row.iter().enumerate().filter(|(_, reach)| reach.is_some()) {
                let ports_correspond = self.correspond(&networks, from, to);
                let is_route_unknown = !ports_correspond
                    && *reach != Some(Reach::Subnet)
                    && cross_nic == CrossNic::Try;
                if ports_correspond || cross_nic != CrossNic::Never {
                    pairs.push(PortPair { from, to, tier: 0, is_route_unknown, ports_correspond });
                }
            }
        }
        pairs
    }
}

impl PortPair {
    fn overlaps(&self, other: &Self) -> bool {
        self.from == other.from || self.to == other.to
    }
}

/// Why the ends' own ports cannot meet, if their addresses show that.
pub fn obstacle(sender: &Offer, receiver: &Offer) -> Option<String> {
    let (from, to) = (&sender.ports[0], &receiver.ports[0]);
    from.reach(to).err().map(|mismatch| mismatch.explain(from, to))
}

/// The port that the sender should make its own for this receiver. InfiniBand's one prefix counts
/// as a route here, since its rails are nearly always joined.
pub fn detour(sender: &Offer, receiver: &Offer) -> Option<Detour> {
    let cross_nic = sender.cross_nic.min(receiver.cross_nic);
    let reach = sender.ports[0].reach(&receiver.ports[0]).ok();
    let is_optional = reach.is_some() && cross_nic != CrossNic::Never;
    if is_optional && (cross_nic == CrossNic::Always || reach != Some(Reach::Routed)) {
        return None;
    }
    // Init asks this for every remote rank, and `pair` takes far longer.
    let table = ReachTable::new(&sender.ports, &receiver.ports);
    let networks = table.networks();
    let corresponding = (0..sender.ports.len()).find(|&from| table.correspond(&networks, from, 0));
    let paired = || pair(sender, receiver).first().map(|pair| pair.from);
    let from = corresponding.or_else(paired)?;
    // Where every port is routed, as with a /31 each, no other has a better claim than the own.
    let is_better = !is_optional || table.reach[from][0] == Some(Reach::Subnet);
    let port = &sender.ports[from];
    (is_better && port.group != sender.ports[0].group)
        .then_some(Detour { device: port.index, is_optional })
}

/// The rails, best first. There are none if no two ports can meet.
pub fn pair(sender: &Offer, receiver: &Offer) -> Vec<PortPair> {
    let (from, to) = (&sender.ports[..], &receiver.ports[..]);
    let candidates = ReachTable::new(from, to).candidates(sender.cross_nic.min(receiver.cross_nic));
    let groups = |pair: &PortPair| (from[pair.from].group, to[pair.to].group);
    let own_groups = (from[0].group, to[0].group);
    let wanted = sender.rails.min(receiver.rails);
    let mut chosen: Vec<PortPair> = Vec::new();
    for tier in 0.. {
        // A rail that shares a port with one of unknown route fails with it, and is no spare.
        let overlaps_unknown = |pair: &PortPair| {
            chosen.iter().any(|it| it.is_route_unknown && it != pair && it.overlaps(pair))
        };
        let independent = chosen.iter().filter(|pair| !overlaps_unknown(pair)).count();
        if independent >= wanted && chosen.iter().any(|pair| !pair.is_route_unknown) {
            break;
        }
        let is_free = |pair: &&PortPair| {
            chosen
                .iter()
                .all(|it| !it.overlaps(pair) || it.is_route_unknown && !pair.is_route_unknown)
                && chosen.first().is_none_or(|it| from[it.from].layer == from[pair.from].layer)
        };
        let mut free: Vec<_> = candidates.iter().filter(is_free).copied().collect();
        free.sort_by_cached_key(|pair| {
            let (from, to) = (&from[pair.from], &to[pair.to]);
            // Faster than the ends' own ports is no better, and likely another network.
            let enough = sender.ports[0].megabits.max(receiver.ports[0].megabits);
            let speed = from.megabits.min(to.megabits).min(enough);
            let other_plane =
                from.index.wrapping_sub(from.group) != to.index.wrapping_sub(to.group);
            (
                (tier == 0 && groups(pair) != own_groups, Reverse(speed)),
                (
                    pair.is_route_unknown,
                    overlaps_unknown(pair),
                    !pair.ports_correspond,
                    other_plane,
                ),
                (to.group != own_groups.1, pair.from + pair.to, pair.to),
            )
        });
        let Some(&best) = free.first() else { break };
        // The last place is kept for a pair with a known route.
        let room =
            MAX_RAILS - usize::from(chosen.iter().chain([&best]).all(|it| it.is_route_unknown));
        let first = chosen.len();
        for pair in free.into_iter().filter(|pair| groups(pair) == groups(&best)) {
            if chosen.len() < room && !chosen[first..].iter().any(|it| it.overlaps(&pair)) {
                chosen.push(PortPair { tier, ..pair });
            }
        }
        if chosen.len() == first {
            break;
        }
    }
    chosen
}
