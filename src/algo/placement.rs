//! Which ranks share a host, and in what order a ring should visit them.

use std::collections::HashMap;
use std::hash::Hash;

use super::host_tree::HostTree;
use crate::kernel_abi::MAX_LINKS;

/// A host with more ranks is treated as several, so that a step has links left for the network.
const MOST_LOCAL_IN_CLUSTER: usize = MAX_LINKS / 2;
pub const MAX_RINGS: usize = 8;
/// Sums that do not depend on the batch are worth up to this many times a ring's bytes.
pub const PRICE_OF_ORDER: f64 = 1.25;

/// The same on every rank.
#[derive(Debug)]
pub struct Placement {
    /// Each ring lists every rank. Across hosts there is one, which goes host by host.
    rings: Vec<Vec<u16>>,
    /// Whether the ranks are on one such host, whose real links the rings then follow.
    is_partial_mesh: bool,
    /// Whether large reductions take the rings there, and so give up their fixed order.
    reduces_on_rings: bool,
    hosts: Vec<Vec<u16>>,
    tree: HostTree,
    /// Each rank's host, and its local rank there.
    local_ranks: Vec<(u16, u16)>,
    fewest_local: usize,
    most_local: usize,
}

impl Placement {
    /// `labels` are by rank, and equal where ranks can share memory.
    pub fn new<L: Hash + Eq>(labels: impl ExactSizeIterator<Item = L> + Clone) -> Self {
        let all_local = labels.clone().zip(labels.clone().skip(1)).all(|(a, b)| a == b);
        let room = match all_local && labels.len() <= MAX_LINKS {
            true => MAX_LINKS,
            false => MOST_LOCAL_IN_CLUSTER,
        };
        let (mut filling, mut hosts) = (HashMap::new(), Vec::<Vec<u16>>::new());
        let local_ranks = labels.enumerate().map(|(rank, label)| {
            let host = filling.entry(label).or_insert(hosts.len());
            if hosts.get(*host).is_none_or(|members| members.len() == room) {
                *host = hosts.len();
                hosts.push(Vec::new());
            }
            hosts[*host].push(rank as u16);
            (*host as u16, hosts[*host].len() as u16 - 1)
        });
        let local_ranks = local_ranks.collect();
        Self {
            rings: vec![hosts.concat()],
            is_partial_mesh: false,
            reduces_on_rings: false,
            fewest_local: hosts.iter().map(Vec::len).min().unwrap_or(1),
            most_local: hosts.iter().map(Vec::len).max().unwrap_or(1),
            tree: HostTree::new(hosts.len()),
            hosts,
            local_ranks,
        }
    }

    /// Gives one host the rings that its links call for, if any. Each lists every rank once.
    /// Without them, an all-reduce would load the busiest link `mesh_over_rings` times as much.
    pub fn with_rings(mut self, rings: &[Vec<usize>], mesh_over_rings: f64) -> Self {
        if !rings.is_empty() && !self.spans_hosts() {
            let narrow = |ring: &Vec<usize>| ring.iter().map(|&rank| rank as u16).collect();
            self.rings = rings.iter().take(MAX_RINGS).map(narrow).collect();
            (self.is_partial_mesh, self.reduces_on_rings) =
                (true, mesh_over_rings > PRICE_OF_ORDER);
        }
        self
    }

    pub fn ranks(&self) -> usize {
        self.local_ranks.len()
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    pub fn spans_hosts(&self) -> bool {
        self.hosts.len() > 1
    }

    /// Whether there are several ranks, all on one host.
    pub fn has_only_local_peers(&self) -> bool {
        self.ranks() > 1 && !self.spans_hosts()
    }

    pub fn is_partial_mesh(&self) -> bool {
        self.is_partial_mesh
    }

    pub fn reduces_on_rings(&self) -> bool {
        self.reduces_on_rings
    }

    /// Has no level on one host.
    pub fn tree(&self) -> &HostTree {
        &self.tree
    }

    /// Whether all groups on each level, the hosts included, are of one size.
    pub fn is_regular(&self) -> bool {
        self.is_even() && !self.tree.has_extras()
    }

    pub fn rings(&self) -> &[Vec<u16>] {
        &self.rings
    }

    /// Where `rank` stands in a ring.
    pub fn position(&self, ring: usize, rank: usize) -> usize {
        let (host, local_rank) = self.local_rank_of(rank);
        match self.is_even() && !self.is_partial_mesh {
            true => host * self.most_local + local_rank,
            false => {
                self.rings[ring].iter().take_while(|&&other| usize::from(other) != rank).count()
            }
        }
    }

    /// The ranks of a host, in rising order.
    pub fn members(&self, host: usize) -> &[u16] {
        &self.hosts[host]
    }

    /// The host of `rank`, and its place among that host's members.
    pub fn local_rank_of(&self, rank: usize) -> (usize, usize) {
        let (host, local_rank) = self.local_ranks[rank];
        (host.into(), local_rank.into())
    }

    /// The place of `to` in the order in which `from` serves its peers: by host, and then by local
    /// rank, each counted from its own and round. So ranks that all send to all have different
    /// receivers at each moment.
    pub fn distance(&self, from: usize, to: usize) -> usize {
        let ((host, local_rank), (to_host, to_local_rank)) =
            (self.local_rank_of(from), self.local_rank_of(to));
        let ahead = |own: usize, other: usize, all: usize| (other + all - own) % all;
        ahead(host, to_host, self.hosts()) * self.most_local
            + ahead(local_rank, to_local_rank, self.most_local)
    }

    /// How many local ranks every host has. The ranks with the same local rank form a rail.
    pub fn rails(&self) -> usize {
        self.fewest_local
    }

    pub fn most_local(&self) -> usize {
        self.most_local
    }

    pub fn is_even(&self) -> bool {
        self.fewest_local == self.most_local
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_numbered_by_their_first_rank() {
        let placement = Placement::new("babbc".chars().collect::<Vec<_>>().into_iter());
        assert_eq!(placement.rings(), [[0, 2, 3, 1, 4]]);
        assert_eq!((placement.local_rank_of(3), placement.position(0, 1)), ((0, 2), 3));
        assert_eq!((placement.hosts(), placement.rails(), placement.most_local()), (3, 1, 3));
    }

    #[test]
    fn a_crowded_host_is_split() {
        let sizes = |ranks| {
            let placement = Placement::new(std::iter::repeat_n(0, ranks));
            (0..placement.hosts()).map(|host| placement.members(host).len()).collect::<Vec<_>>()
        };
        assert_eq!((sizes(64), sizes(65)), (vec![64], vec![32, 32, 1]));
    }
}
