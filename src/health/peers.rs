//! One way to look at any rank, local or remote.

use std::sync::Arc;

use super::contacts::Flows;
use super::mail::Message;
use super::page::Page;
use super::snapshot::{Snapshot, State};
use super::{Health, Known, cause};
use crate::error::{Error, Result};
use crate::kernel_abi::{Peer, Traffic};
use crate::os::Lifeline;

const MOST_ABSENTEES: usize = 16;

/// What a call on the host needs of the ranks that take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// That they still have the communicator, even if it has failed or was revoked.
    Present,
    Working,
}

/// Shows the peers that this rank is in a call that waits for them on the host.
pub struct Attendance(Arc<Health>);

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.own.count_meeting(false);
    }
}

pub struct Local {
    pub rank: usize,
    /// Among the local ranks.
    pub place: usize,
    pub page: Page,
    pub lifeline: Lifeline,
}

impl Local {
    pub fn is_gone(&self) -> bool {
        self.page.state() != State::Live || self.lifeline.is_cut()
    }

    fn is_absent(&self) -> bool {
        self.page.is_closed() || self.lifeline.is_cut()
    }
}

impl Health {
    pub(super) fn ranks(&self) -> usize {
        self.processes.len()
    }

    pub(super) fn is_all_local(&self) -> bool {
        self.ranks_on_host.len() == self.ranks()
    }

    pub(super) fn is_remote(&self, rank: usize) -> bool {
        rank < self.ranks() && self.ranks_on_host.binary_search(&rank).is_err()
    }

    pub(super) fn rank_of(&self, peer: Peer) -> Option<usize> {
        match peer {
            Peer::Local(place) => self.ranks_on_host.get(place).copied(),
            Peer::Remote(rank) => self.is_remote(rank).then_some(rank),
        }
    }

    fn local_peer(&self, rank: usize) -> Option<&Local> {
        self.local.iter().find(|peer| peer.rank == rank)
    }

    /// Where ranks settle which of them speaks of a stall.
    pub(super) fn stall_page(&self) -> &Page {
        self.local_peer(0).filter(|_| self.is_all_local()).map_or(&self.own, |first| &first.page)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.deep_snapshot(1)
    }

    pub(super) fn deep_snapshot(&self, entries: usize) -> Snapshot {
        let snapshot = self.own.snapshot(&self.ranks_on_host, false, entries);
        Snapshot { who: self.who(self.rank), silent: false, ..snapshot }
    }

    pub(super) fn local_snapshot(&self, rank: usize, entries: usize) -> Option<Snapshot> {
        let peer = self.local_peer(rank)?;
        let snapshot = peer.page.snapshot(&self.ranks_on_host, peer.lifeline.is_cut(), entries);
        Some(Snapshot { who: self.who(rank), ..snapshot })
    }

    pub(super) fn local_departures(&self) -> impl Iterator<Item = Snapshot> {
        let gone = self.local.iter().filter(|peer| peer.is_gone());
        gone.filter_map(|peer| self.local_snapshot(peer.rank, 1))
    }

    /// How another rank is now, if that is known.
    pub(super) fn peer(&self, rank: usize, now: u64) -> Option<Snapshot> {
        self.local_snapshot(rank, 1).or_else(|| self.contacts.lock().current(self.who(rank), now))
    }

    /// This rank and the local ones.
    pub(super) fn neighbourhood(&self) -> Known {
        let local = self.local.iter().filter_map(|peer| self.local_snapshot(peer.rank, 1));
        local.chain([self.snapshot()]).map(|snapshot| (snapshot.rank(), snapshot)).collect()
    }

    /// Whether the rank is known to have no communicator any more.
    pub(super) fn is_absent(&self, rank: usize) -> bool {
        let remote = || self.contacts.lock().departure(rank).is_some_and(|gone| gone.closed);
        self.local_peer(rank).map_or_else(remote, Local::is_absent)
    }

    pub(super) fn flows(&self, peer: usize) -> Flows {
        let gauge = self.gauge.get()?.upgrade()?;
        Some([Traffic::Collectives, Traffic::P2p].map(|traffic| gauge.flow(peer, traffic)))
    }

    pub fn attend_meeting(self: &Arc<Self>) -> Attendance {
        self.own.count_meeting(true);
        Attendance(self.clone())
    }

    /// This rank has come to the meeting `number`, which all ranks attend.
    pub fn begin_meeting(&self, number: u64, is_idle: bool) {
        self.own.begin_meeting(number, is_idle);
    }

    /// Fails if some rank made another call where this one began the meeting `number`.
    pub fn check_meeting(&self, number: u64) -> Result<()> {
        let prevents =
            |gone: &Snapshot| gone.cause.as_ref().is_some_and(|it| it.meeting == Some(number));
        let own = self.snapshot();
        let remote = self.contacts.lock().departures().find(|gone| prevents(gone)).cloned();
        let failed =
            remote.into_iter().chain(self.local_departures()).chain([own.clone()]).find(prevents);
        let Some(failed) = failed else { return Ok(()) };
        self.fail_by(&own, None, cause::departure(&failed));
        self.check()
    }

    /// Fails if one of `ranks` can no longer do what is needed of it.
    ///
    /// All of them must pass the same list: each watches only its neighbours in a binary tree over
    /// it, and passes on what fails it.
    pub fn check_peers(&self, ranks: &[usize], need: Need) -> Result<()> {
        if need == Need::Working && self.has_left() {
            return self
                .check()
                .and(Err(Error::usage("the communicator was revoked during the call")));
        }
        self.watch_neighbours(ranks);
        let is_missed = |gone: &Snapshot| {
            let is_absent = gone.closed || gone.state == State::Destroyed;
            (is_absent || need == Need::Working) && ranks.contains(&gone.rank())
        };
        let remote = self.contacts.lock().departures().find(|gone| is_missed(gone)).cloned();
        // A rank that died is more likely the cause than one that then gave up.
        let missed = remote.into_iter().chain(self.local_departures().filter(is_missed));
        let Some(gone) = missed.min_by_key(|gone| gone.state != State::Died) else { return Ok(()) };
        let cause = cause::departure(&gone);
        let text = match gone.state {
            State::Failed if gone.closed => {
                format!("{} left after a failure: {}", gone.who, cause.text)
            }
            _ => cause.text,
        };
        self.pass_on(gone.brief());
        Err(Error::remote(text))
    }

    fn watch_neighbours(&self, ranks: &[usize]) {
        let Some(own) = ranks.iter().position(|&rank| rank == self.rank) else { return };
        let places = [own.saturating_sub(1) / 2, 2 * own + 1, 2 * own + 2];
        // Local neighbours too, since they may hear of remote ranks that this one does not.
        for &rank in places.iter().filter_map(|&place| ranks.get(place)) {
            if rank != self.rank && !self.is_all_local() && self.contacts.lock().watch(rank) {
                self.inbox.ring();
            }
        }
    }

    fn pass_on(&self, gone: Snapshot) {
        let mut absentees = self.absentees.lock();
        let is_same = |known: &Snapshot| (known.rank(), known.closed) == (gone.rank(), gone.closed);
        if absentees.iter().any(is_same) {
            return;
        }
        if absentees.len() == MOST_ABSENTEES {
            absentees.remove(0);
        }
        absentees.push(gone.clone());
        drop(absentees);
        self.tell_listeners(|_| Message::Absence(gone.clone()));
    }
}
