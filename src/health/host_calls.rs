//! Host calls are those that all ranks make together on the host, such as a split. No kernel waits
//! in them, so they poll these checks to learn that a peer will never come.

use std::sync::Arc;

use super::messages::HealthMsg;
use super::snapshot::{RankState, Snapshot};
use super::{Health, cause};
use crate::error::{Error, Result};

const MOST_MISSING: usize = 16;

/// What a host call needs of the ranks that take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerNeed {
    /// That they still have the communicator, even if it has failed or was revoked.
    Present,
    Working,
}

/// Shows the peers that this rank is in a host call, for as long as it lives.
pub struct HostCallGuard(Arc<Health>);

impl Drop for HostCallGuard {
    fn drop(&mut self) {
        self.0.own.count_host_call(false);
    }
}

impl Health {
    pub fn enter_host_call(self: &Arc<Self>) -> HostCallGuard {
        self.own.count_host_call(true);
        HostCallGuard(self.clone())
    }

    /// This rank has begun its host call `number`.
    pub fn begin_host_call(&self, number: u64, is_idle: bool) {
        self.own.begin_host_call(number, is_idle);
    }

    /// Fails if some rank made another call where this one began the host call `number`.
    pub fn check_host_call(&self, number: u64) -> Result<()> {
        let prevents =
            |gone: &Snapshot| gone.cause.as_ref().is_some_and(|it| it.host_call == Some(number));
        let own = self.snapshot();
        let remote = self.remote.lock().departures().find(|gone| prevents(gone)).cloned();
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
    pub fn check_peers(&self, ranks: &[usize], need: PeerNeed) -> Result<()> {
        if need == PeerNeed::Working && self.has_left() {
            self.check()?;
            return Err(Error::usage("the communicator was revoked during the call"));
        }
        self.watch_neighbours(ranks);
        let is_missed = |gone: &Snapshot| {
            let is_absent = gone.closed || gone.state == RankState::Destroyed;
            (is_absent || need == PeerNeed::Working) && ranks.contains(&gone.rank())
        };
        let remote = self.remote.lock().departures().find(|gone| is_missed(gone)).cloned();
        // A rank that died is more likely the cause than one that then gave up.
        let missed = remote.into_iter().chain(self.local_departures().filter(is_missed));
        let Some(gone) = missed.min_by_key(|gone| gone.state != RankState::Died) else {
            return Ok(());
        };
        let cause = cause::departure(&gone);
        let text = match gone.state {
            RankState::Failed if gone.closed => {
                format!("{} left after a failure: {}", gone.who, cause.text)
            }
            _ => cause.text,
        };
        self.forward(gone.brief());
        Err(Error::remote(text))
    }

    fn watch_neighbours(&self, ranks: &[usize]) {
        let Some(own) = ranks.iter().position(|&rank| rank == self.rank) else { return };
        let positions = [own.saturating_sub(1) / 2, 2 * own + 1, 2 * own + 2];
        // Local neighbours too, since they may learn of remote ranks that this one does not.
        for &rank in positions.iter().filter_map(|&position| ranks.get(position)) {
            if rank != self.rank && !self.is_all_local() && self.remote.lock().watch(rank) {
                self.inbox.wake();
            }
        }
    }

    fn forward(&self, gone: Snapshot) {
        let mut missing = self.missing.lock();
        let is_same = |known: &Snapshot| (known.rank(), known.closed) == (gone.rank(), gone.closed);
        if missing.iter().any(is_same) {
            return;
        }
        if missing.len() == MOST_MISSING {
            missing.remove(0);
        }
        missing.push(gone.clone());
        drop(missing);
        self.tell_listeners(|_| HealthMsg::Departure(gone.clone()));
    }
}
