//! Building a tree among ranks that know each other's addresses. Each takes the seat of its number.

use std::time::Duration;

use super::call::Dialer;
use super::door::OpenChildSlot;
use super::handshake::{ChildSlot, Name, Request};
use super::rendezvous::{children_of, parent_of};
use super::tree::{self, Names, Neighbour, Tree};
use super::wait_deadline::Cancel;
use super::{ServerAddress, poller};
use crate::error::Result;

impl<'a> Tree<'a> {
    /// With no meeting to tell of a departure, `absent` is asked in its place; no rank gets through
    /// an all-gather while that goes on.
    pub fn among(
        name: Name,
        addresses: &[ServerAddress],
        rank: usize,
        cancel: Cancel<'a>,
        absent: Cancel,
        names: Names,
    ) -> Result<Self> {
        let mut tree = Self::alone(rank, addresses.len(), cancel);
        tree.offer_names(names);
        let door = OpenChildSlot::new(ChildSlot { tree: name, rank })?;
        let either = || cancel().and_then(|()| absent());
        let linked = tree.link(&door, &addresses[parent_of(rank)], &either);
        if let Err(error) = linked {
            tree.children.extend(door.close());
            tree.spread(&tree.as_news(&error));
            return Err(error);
        }
        Ok(tree)
    }

    fn link(
        &mut self,
        door: &OpenChildSlot,
        parent_address: &ServerAddress,
        cancel: Cancel,
    ) -> Result<()> {
        let (mut wait_deadline, names) = (self.wait_deadline(Duration::ZERO), self.names());
        let mut awaited: Vec<_> = children_of(self.rank, self.ranks).collect();
        let parent = ChildSlot { rank: parent_of(self.rank), ..door.door };
        if self.rank > 0 {
            let request = Request::Join { door: parent, child: self.rank, may_be_early: true };
            let who = names(parent.rank);
            let secure_socket = Dialer::new(&door.control_server.local, *parent_address, &request)
                .finish(&who, &mut wait_deadline, cancel)
                .map_err(|failure| failure.explain(&who, tree::LEFT))?;
            self.parent = Some(Neighbour { rank: parent.rank, secure_socket, name: who });
            awaited.insert(0, parent.rank);
        }
        loop {
            for mut child in door.let_in() {
                // From this word on, a child hears of its parent's departure through the socket.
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
            wait_deadline.check(true, || {
                let ranks = Vec::from_iter(awaited.iter().map(|&rank| names(rank))).join(" and ");
                format!("{ranks} to make the same call; check that every rank makes it")
            })?;
            let parent = self.parent.iter().map(|parent| parent.secure_socket.watch());
            poller::wait(
                &mut parent.chain([door.bell.watch()]).collect::<Vec<_>>(),
                wait_deadline.tick(),
            );
        }
    }
}
