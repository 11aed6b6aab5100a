//! The one tree in which hosts' sums are added, whatever the call. It follows from their number alone.
//!
//! Neighbouring hosts form a group, whose sums are added in order, but the first host's last, and
//! rounded once. That host is the usual root of a reduce, and so need not send. Neighbouring
//! groups then do the same, up to the root. A wide group takes fewer trips and roundings than pairs
//! do, for the same bytes, but needs a link between every two members.

use arrayvec::ArrayVec;

use crate::kernel_abi::MAX_LINKS;

pub const MAX_HOST_LEVELS: usize = 5;
/// The other half of a step's links is for the ranks of a host.
const MOST_PEERS: usize = MAX_LINKS / 2;
/// One more level is worth it if it saves more than this many peers.
const PEERS_A_LEVEL: usize = 10;

#[derive(Clone, Debug)]
pub struct HostTree {
    /// The size of the groups on each level, the lowest and widest first.
    radices: ArrayVec<usize, MAX_HOST_LEVELS>,
    /// So many of the first groups on the lowest level have one more host.
    extras: usize,
}

impl HostTree {
    /// Has extra hosts only if `hosts` has no factors that are small enough.
    pub fn new(hosts: usize) -> Self {
        let mut best = None;
        Self { radices: ArrayVec::new(), extras: 0 }.search(hosts, &mut best);
        best.unwrap_or(Self { radices: ArrayVec::new(), extras: 0 })
    }

    /// Tries every way to add levels.
    fn search(&mut self, hosts: usize, best: &mut Option<Self>) {
        let covered: usize = self.radices.iter().product();
        if let Some(lowest) = self.radices.first() {
            self.extras = hosts - covered;
            let fits = self.extras <= covered / lowest && self.peers() <= MOST_PEERS;
            if fits && best.as_ref().is_none_or(|best| self.price() < best.price()) {
                *best = Some(self.clone());
            }
        }
        let left = MOST_PEERS - self.radices.iter().map(|radix| radix - 1).sum::<usize>();
        let widest = (left + 1).min(hosts / covered).min(*self.radices.last().unwrap_or(&hosts));
        // Skips levels too narrow ever to reach the hosts.
        let levels = self.radices.remaining_capacity() as u32;
        for radix in (2..=widest).filter(|it| levels > 0 && 2 * covered * it.pow(levels) > hosts) {
            self.radices.push(radix);
            self.search(hosts, best);
            self.radices.pop();
        }
    }

    /// The most remote ranks that one rank has links with.
    pub fn peers(&self) -> usize {
        self.radices.iter().map(|radix| radix - 1).sum::<usize>() + self.extras.min(1)
    }

    /// An extra host loads its group's ports by one part in twice the group's size.
    fn price(&self) -> (bool, usize) {
        let load = if self.extras > 0 { 100 / self.radices[0] } else { 0 };
        (self.extras > 0, self.peers() + PEERS_A_LEVEL * self.radices.len() + load)
    }

    pub fn radices(&self) -> &[usize] {
        &self.radices
    }

    pub fn has_extras(&self) -> bool {
        self.extras > 0
    }

    /// The first host of a group on the lowest level.
    pub fn first_of(&self, group: usize) -> usize {
        group * self.radices[0] + group.min(self.extras)
    }

    /// The group of `host` on the lowest level.
    pub fn group_of(&self, host: usize) -> usize {
        let radix = self.radices[0];
        if host < self.first_of(self.extras) {
            host / (radix + 1)
        } else {
            (host - self.extras) / radix
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel_abi::MAX_RANKS;

    /// These decide the bits of every sum, so a change belongs in the changelog.
    #[test]
    fn the_trees_are_the_documented_ones() {
        for (hosts, radices, extras) in [
            (2, &[2][..], 0),
            (12, &[12], 0),
            (16, &[16], 0),
            (17, &[17], 0),
            (24, &[6, 4], 0),
            (32, &[8, 4], 0),
            (37, &[12, 3], 1),
            (64, &[8, 8], 0),
            (128, &[16, 8], 0),
            (256, &[8, 8, 4], 0),
            (1024, &[16, 8, 8], 0),
            (2048, &[8, 8, 8, 4], 0),
        ] {
            let tree = HostTree::new(hosts);
            assert_eq!((tree.radices(), tree.extras), (radices, extras), "{hosts} hosts");
        }
    }

    #[test]
    fn any_number_of_hosts_has_a_tree_with_each_in_one_group() {
        for hosts in (2..300).chain((300..MAX_RANKS).step_by(97)).chain(MAX_RANKS - 9..=MAX_RANKS) {
            let tree = HostTree::new(hosts);
            assert_eq!(tree.first_of(tree.radices()[1..].iter().product()), hosts, "{tree:?}");
            for (host, group) in (0..hosts).map(|host| (host, tree.group_of(host))) {
                assert!((tree.first_of(group)..tree.first_of(group + 1)).contains(&host));
            }
        }
    }
}
