//! Trees over the hosts, numbered like a heap.

#[derive(Clone, Copy)]
pub struct Forest {
    pub hosts: usize,
    /// The first hosts are roots, and the others are shared among their trees.
    pub roots: usize,
    pub radix: usize,
    /// Counts from the last host. A binary heap's inner nodes are leaves in its mirror image, so
    /// the two together load every host alike.
    pub mirrored: bool,
}

impl Forest {
    /// From a host to its node, and back.
    fn flip(self, index: usize) -> usize {
        if self.mirrored { self.hosts - 1 - index } else { index }
    }

    pub fn roots(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.roots).map(move |node| self.flip(node))
    }

    pub fn parent(self, host: usize) -> Option<usize> {
        let node = self.flip(host);
        let above = (node / self.roots).checked_sub(1)? / self.radix;
        Some(self.flip(above * self.roots + node % self.roots))
    }

    pub fn children(self, host: usize) -> impl Iterator<Item = usize> + Clone {
        let node = self.flip(host);
        let first = node / self.roots * self.radix + 1;
        let nodes = (first..first + self.radix).map(move |at| at * self.roots + node % self.roots);
        nodes.filter(move |&child| child < self.hosts).map(move |child| self.flip(child))
    }

    /// From `host` up to its root.
    fn ancestry(self, host: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(host), move |&host| self.parent(host))
    }

    pub fn depth(self, host: usize) -> usize {
        self.ancestry(host).count() - 1
    }

    /// In a forest of one tree: the neighbour on the way to `target`, and all the others. Any root
    /// of a call thus uses the same few links.
    pub fn facing(
        self,
        host: usize,
        target: usize,
    ) -> (Option<usize>, impl Iterator<Item = usize> + Clone) {
        let below = self.ancestry(target).find(|&other| self.parent(other) == Some(host));
        let toward = below.or(self.parent(host)).filter(|_| host != target);
        let neighbours = self.children(host).chain(self.parent(host));
        (toward, neighbours.filter(move |&other| Some(other) != toward))
    }
}
