//! The rendezvous of one communicator's ranks, as a state machine with no I/O.
//!
//! Ranks fill a binary tree in order of arrival. Each is told its parent at once, connects to it,
//! reports that and disconnects. Only the first stays, and replies for all go through it. So the
//! server holds few connections, and a rank that dies is noticed here or by a neighbour.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::ServerAddress;
use super::connection_error::ConnectionError;
use super::requests::{ChildSlot, Hello, InitRefusal};
use super::wait_deadline::{after, stall_message, timed_out};
use crate::error::Error;
use crate::log::name_runs;

/// How many runs of ranks a message lists.
const RUNS_NAMED: usize = 32;
/// How long ranks wait for one whose init was refused, since its program may try again.
pub const RETRY_GRACE: Duration = Duration::from_secs(3);
pub const LEFT: &str = "died or aborted while waiting for the others; see its own log";

impl InitRefusal {
    /// Another thread of the same process may be another rank, so its init is no retry.
    fn is_retried_by(&self, hello: &Hello) -> bool {
        let rank = usize::try_from(self.rank).ok().filter(|&rank| rank < hello.ranks);
        let is_same_caller = match hello.origin.thread {
            Some(_) => hello.origin == self.origin,
            None => hello.origin.process == self.origin.process && rank.is_none(),
        };
        rank == Some(hello.slot.rank) || is_same_caller
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Position {
        position: usize,
        parent: Option<(ChildSlot, ServerAddress)>,
    },
    /// A warning to print.
    Stalled(String),
    Go,
    Refused(Error),
}

/// What a rank sends after its hello.
#[derive(Debug, Serialize, Deserialize)]
pub enum RankReport {
    Linked,
    Failed(Error),
}

/// Replies, each with the connection that it is for.
pub type Replies = Vec<(u64, Reply)>;

pub fn parent_of(position: usize) -> usize {
    position.saturating_sub(1) / 2
}

pub fn children_of(position: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (position.saturating_mul(2).saturating_add(1)..ranks).take(2)
}

struct FirstRank {
    connection: u64,
    hello: Hello,
    arrived: Instant,
}

#[derive(Default)]
pub struct Rendezvous {
    first: Option<FirstRank>,
    positions: Vec<(ChildSlot, ServerAddress)>,
    present: BTreeSet<usize>,
    /// The ranks that are dialling their parents, by connection.
    unlinked: BTreeMap<u64, usize>,
    warning: Option<Instant>,
    /// The earliest of any rank.
    deadline: Option<Instant>,
    /// Those that no retry has followed, oldest first.
    refusals: Vec<(Instant, InitRefusal)>,
    failure: Option<Error>,
}

impl Rendezvous {
    pub fn arrive(&mut self, connection: u64, hello: Hello, now: Instant) -> Replies {
        if let Some(error) = self.failure.clone().or_else(|| self.conflict(&hello)) {
            let mut replies = self.fail(error.clone());
            replies.push((connection, Reply::Refused(error)));
            return replies;
        }
        self.refusals.retain(|(_, refusal)| !refusal.is_retried_by(&hello));
        let position = self.positions.len();
        let parent = self.positions.get(parent_of(position)).copied();
        self.positions.push((hello.slot, hello.address));
        self.present.insert(hello.slot.rank);
        let deadline = hello.timeout.and_then(|timeout| after(now, timeout));
        self.deadline = self.deadline.into_iter().chain(deadline).min();
        if position == 0 {
            self.first = Some(FirstRank { connection, hello, arrived: now });
            self.warning = after(now, hello.stall_warning);
        } else {
            self.unlinked.insert(connection, hello.slot.rank);
        }
        let reply = Reply::Position { position, parent };
        [(connection, reply)].into_iter().chain(self.go()).collect()
    }

    fn conflict(&self, hello: &Hello) -> Option<Error> {
        let (rank, ranks) = (hello.slot.rank, hello.ranks);
        let first = self.first.as_ref().map_or(hello, |first| &first.hello);
        let problem = if rank >= ranks {
            format!("rank {rank} is out of range for {ranks} ranks")
        } else if first.ranks != ranks {
            format!(
                "rank {} asked for {} ranks and rank {rank} for {ranks}",
                first.slot.rank, first.ranks
            )
        } else if self.present.contains(&rank) {
            // A rank dials again if its connection ends before the welcome.
            if self.positions.iter().any(|position| position.0 == hello.slot) {
                return Some(ConnectionError::Reset.explain(&format!("rank {rank}"), LEFT));
            }
            format!("two callers claim to be rank {rank}")
        } else {
            return None;
        };
        Some(Error::usage(problem + "; pass the same rank count everywhere, and each rank once"))
    }

    pub fn note_refusal(&mut self, refusal: InitRefusal, now: Instant) {
        let is_same = |it: &InitRefusal| (it.rank, it.origin) == (refusal.rank, refusal.origin);
        if !self.has_failed() && !self.refusals.iter().any(|known| is_same(&known.1)) {
            self.refusals.push((now, refusal));
        }
    }

    /// The oldest refusal, and when it fails the rendezvous. The time runs only while a rank waits.
    fn fatal_refusal(&self) -> Option<(Instant, &InitRefusal)> {
        let first = self.first.as_ref().filter(|first| self.positions.len() < first.hello.ranks)?;
        let (noted, refusal) = self.refusals.first()?;
        Some((first.arrived.max(*noted) + RETRY_GRACE, refusal))
    }

    pub fn has_ranks(&self) -> bool {
        self.first.is_some()
    }

    /// A rank has connected to its parent.
    pub fn linked(&mut self, connection: u64) -> Replies {
        self.unlinked.remove(&connection).and_then(|_| self.go()).into_iter().collect()
    }

    fn go(&self) -> Option<(u64, Reply)> {
        self.first.as_ref().filter(|_| self.is_done()).map(|first| (first.connection, Reply::Go))
    }

    /// The rank at a connection that the rendezvous still needs.
    pub fn rank_at(&self, connection: u64) -> Option<usize> {
        let first = self.first.as_ref().filter(|first| first.connection == connection);
        first.map(|first| first.hello.slot.rank).or(self.unlinked.get(&connection).copied())
    }

    pub fn is_done(&self) -> bool {
        let is_full = self.first.as_ref().is_some_and(|it| it.hello.ranks == self.positions.len());
        is_full && self.unlinked.is_empty()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// The first failure is kept, so that late ranks are told and do not wait for ever.
    pub fn fail(&mut self, error: Error) -> Replies {
        let error = self.failure.take().unwrap_or(error);
        let ended =
            std::mem::replace(self, Self { failure: Some(error.clone()), ..Self::default() });
        let clients =
            ended.first.iter().map(|first| first.connection).chain(ended.unlinked.into_keys());
        clients.map(|connection| (connection, Reply::Refused(error.clone()))).collect()
    }

    /// When [`Self::tick`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        let refusal = self.fatal_refusal().map(|(end, _)| end);
        self.warning.into_iter().chain(self.deadline).chain(refusal).min()
    }

    pub fn tick(&mut self, now: Instant) -> Replies {
        let is_due = self.due().is_some_and(|due| due <= now);
        let Some(first) = self.first.as_ref().filter(|_| is_due) else { return Vec::new() };
        let is_timed_out = self.deadline.is_some_and(|deadline| deadline <= now);
        if let Some((_, refusal)) = self.fatal_refusal().filter(|it| it.0 <= now || is_timed_out) {
            return self.fail(Error::remote(&refusal.message));
        }
        let whom = self.awaited(first.hello.ranks);
        let stall =
            stall_message(&format!("rank {}", first.hello.slot.rank), now - first.arrived, &whom);
        if is_timed_out {
            return self.fail(timed_out(&stall));
        }
        self.warning = after(now, first.hello.stall_warning);
        vec![(first.connection, Reply::Stalled(stall))]
    }

    fn awaited(&self, ranks: usize) -> String {
        let count = self.present.len();
        if count == ranks {
            let stuck: BTreeSet<_> = self.unlinked.values().collect();
            let stuck = name_runs(stuck.into_iter().map(|&rank| (rank, rank)), RUNS_NAMED);
            return format!("{stuck} to connect to the others; see the log there");
        }
        let starts = [0].into_iter().chain(self.present.iter().map(|rank| rank + 1));
        let gaps = starts.zip(self.present.iter().copied().chain([ranks]));
        let runs = gaps.filter(|gap| gap.0 < gap.1).map(|gap| (gap.0, gap.1 - 1));
        let missing = name_runs(runs, RUNS_NAMED);
        format!(
            "{missing} to join ({count} of {ranks} have); check that every rank has started, and \
             calls init with the same unique id"
        )
    }
}
