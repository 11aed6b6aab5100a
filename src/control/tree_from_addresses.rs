//! Builds a tree of ranks that know each other's addresses, as in a split. Position equals rank.

use std::time::Duration;

use super::child_listener::ChildListener;
use super::dialer::Dialer;
use super::rendezvous::{children_of, parent_of};
use super::requests::{ChildSlot, ServerRequest, TreeName};
use super::tree::{self, Neighbour, RankNames, Tree};
use super::wait_deadline::Cancel;
use super::{ServerAddress, poller};
use crate::error::Result;

impl<'a> Tree<'a> {
    /// No rendezvous server reports a rank that has left, so `absent` is polled for that while the
    /// tree is built. No rank can finish an all-gather before all have built theirs.
    pub fn from_addresses(
        name: TreeName,
        addresses: &[ServerAddress],
        rank: usize,
        cancel: Cancel<'a>,
        absent: Cancel,
        names: RankNames,
    ) -> Result<Self> {
        let mut tree = Self::alone(rank, addresses.len(), cancel);
        tree.set_names(names);
        let listener = ChildListener::new(ChildSlot { tree: name, rank })?;
        let either = || cancel().and_then(|()| absent());
        tree.link(&listener, &addresses[parent_of(rank)], &either).inspect_err(|error| {
            tree.children.extend(listener.close());
            tree.send_error(&tree.for_other_ranks(error));
        })?;
        Ok(tree)
    }

    fn link(
        &mut self,
        listener: &ChildListener,
        parent_address: &ServerAddress,
        cancel: Cancel,
    ) -> Result<()> {
        let (mut deadline, names) = (self.deadline(Duration::ZERO), self.names());
        let mut awaited: Vec<_> = children_of(self.rank, self.ranks).collect();
        let parent = ChildSlot { rank: parent_of(self.rank), ..listener.slot };
        if self.rank > 0 {
            let request =
                ServerRequest::Join { slot: parent, child: self.rank, may_be_early: true };
            let who = names(parent.rank);
            let socket = Dialer::new(&listener.server.local, *parent_address, &request)
                .finish(&who, &mut deadline, cancel)
                .map_err(|failure| failure.explain(&who, tree::LEFT))?;
            self.parent = Some(Neighbour { rank: parent.rank, socket, name: who });
            awaited.insert(0, parent.rank);
        }
        loop {
            for mut child in listener.accept() {
                // After this message, the child learns of its parent's departure from the socket.
                child.send_go_ahead();
                child.name = names(child.rank);
                awaited.retain(|&rank| rank != child.rank);
                // An earlier try at the same call may have left a connection behind.
                self.children.retain(|earlier| earlier.rank != child.rank);
                self.children.push(child);
            }
            if let Some(neighbour) = &mut self.parent
                && neighbour.receive()?.is_some()
            {
                awaited.retain(|&rank| rank != parent.rank);
            }
            if awaited.is_empty() {
                return Ok(());
            }
            cancel()?;
            deadline.check(true, || {
                let ranks = Vec::from_iter(awaited.iter().map(|&rank| names(rank))).join(" and ");
                format!("{ranks} to make the same call; check that every rank makes it")
            })?;
            let parent = self.parent.iter().map(|parent| parent.socket.watch());
            let mut watched: Vec<_> = parent.chain([listener.waker.watch()]).collect();
            poller::wait(&mut watched, deadline.tick());
        }
    }
}
