//! Building a tree among ranks that know each other's addresses. Each takes the seat of its number.

use std::time::Duration;

use super::call::Call;
use super::door::OpenDoor;
use super::handshake::{Door, Knock, Name};
use super::rendezvous::{RUNS_NAMED, children_of, parent_of};
use super::tree::{self, Neighbour, Tree};
use super::vigil::{Cancel, Vigil};
use super::{Address, poller};
use crate::error::{Error, ErrorKind, Result};
use crate::log::name_runs;

impl<'a> Tree<'a> {
    /// With no meeting to tell of a departure, `absent` is asked in its place; no rank gets through
    /// an all-gather while that goes on.
    ///
    /// Until they have all come, ranks are called by the numbers that `known_as` gives.
    pub fn among(
        name: Name,
        addresses: &[Address],
        rank: usize,
        cancel: Cancel<'a>,
        absent: Cancel,
        known_as: &dyn Fn(usize) -> usize,
    ) -> Result<Self> {
        let mut tree = Self::alone(rank, addresses.len(), cancel);
        let door = OpenDoor::new(Door { tree: name, rank })?;
        let either = || cancel().and_then(|()| absent());
        let linked = tree.link(&door, &addresses[parent_of(rank)], &either, known_as);
        if let Err(error) = linked {
            tree.children.extend(door.close());
            let is_own = error.kind() != ErrorKind::Remote;
            let own = || Error::remote(format!("rank {} failed: {error}", known_as(rank)));
            tree.spread(&if is_own { own() } else { error.clone() });
            return Err(error);
        }
        tree.parent.iter_mut().for_each(|parent| parent.rank = parent_of(rank));
        Ok(tree)
    }

    fn link(
        &mut self,
        door: &OpenDoor,
        parent_address: &Address,
        cancel: Cancel,
        known_as: &dyn Fn(usize) -> usize,
    ) -> Result<()> {
        let mut vigil = Vigil::new(Some(known_as(self.rank)), Duration::ZERO);
        let mut awaited: Vec<_> = children_of(self.rank, self.ranks).collect();
        let parent = Door { rank: parent_of(self.rank), ..door.door };
        if self.rank > 0 {
            let knock = Knock::Join { door: parent, child: self.rank, may_be_early: true };
            let rank = known_as(parent.rank);
            let who = format!("rank {rank}");
            let channel = Call::new(&door.switchboard.local, *parent_address, &knock)
                .finish(&who, &mut vigil, cancel)
                .map_err(|failure| failure.explain(&who, tree::LEFT))?;
            self.parent = Some(Neighbour { rank, channel });
            awaited.insert(0, parent.rank);
        }
        loop {
            for mut child in door.let_in() {
                // From this word on, a child hears of its parent's departure through the socket.
                child.send_go_ahead();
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
            vigil.check(true, || {
                let runs = awaited.iter().map(|&rank| (known_as(rank), known_as(rank)));
                let ranks = name_runs(runs, RUNS_NAMED);
                format!("{ranks} to make the same call; check that every rank makes it")
            })?;
            let parent = self.parent.iter().map(|parent| parent.channel.watch());
            poller::wait(&mut parent.chain([door.bell.watch()]).collect::<Vec<_>>(), vigil.tick());
        }
    }
}
