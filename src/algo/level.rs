//! One rank's group on each level of a cluster. On level 0 that is its host, and above it the ranks
//! of its rail in a group of the [`HostTree`](super::host_tree::HostTree).

use super::Placement;

#[derive(Clone, Copy)]
pub struct TreeLevel<'a> {
    placement: &'a Placement,
    rank: usize,
    pub number: usize,
    /// Which of the level's groups this is, whatever the rail.
    pub group: usize,
    /// This rank's index in the group.
    pub own: usize,
    pub members: usize,
    /// The members that every group of the level has. Only they can work on the next level.
    pub radix: usize,
    /// From one member to the next, in groups of level 1.
    stride: usize,
}

impl<'a> TreeLevel<'a> {
    pub fn of(placement: &'a Placement, rank: usize, number: usize) -> Self {
        let (tree, (host, local_rank)) = (placement.tree(), placement.local_rank_of(rank));
        let (lowest, radices) = (tree.group_of(host), tree.radices());
        let stride: usize = radices.iter().take(number.saturating_sub(1)).skip(1).product();
        let (group, own, members, radix) = match number {
            0 => (host, local_rank, placement.members(host).len(), placement.rails()),
            1 => {
                let first = tree.first_of(lowest);
                (lowest, host - first, tree.first_of(lowest + 1) - first, radices[0])
            }
            _ => {
                let radix = radices[number - 1];
                (lowest / stride / radix, lowest / stride % radix, radix, radix)
            }
        };
        Self { placement, rank, number, group, own, members, radix, stride }
    }

    /// The rank of a member. This rank must have been within the radix on every level below.
    pub fn member(&self, index: usize) -> usize {
        let (tree, (host, local_rank)) =
            (self.placement.tree(), self.placement.local_rank_of(self.rank));
        let (host, local_rank) = match self.number {
            0 => (host, index),
            1 => (host - self.own + index, local_rank),
            _ => {
                let lowest = tree.group_of(host);
                let other = lowest - self.own * self.stride + index * self.stride;
                (tree.first_of(other) + host - tree.first_of(lowest), local_rank)
            }
        };
        self.placement.members(host)[local_rank].into()
    }

    /// A bit for each member.
    pub fn all(&self) -> u64 {
        (1 << self.members) - 1
    }
}
