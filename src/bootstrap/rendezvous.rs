//! The meeting of one communicator's ranks, as a state machine with no I/O.
//!
//! Ranks take the seats of a binary tree in the order in which they arrive. Each is told its parent
//! at once, dials it, says so and hangs up. Only the first stays, and news for all goes through it.
//! So the meeting holds few connections, and a rank that dies is noticed here or by a neighbour.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Address;
use super::handshake::Door;
use super::vigil::{after, stall_message, timed_out};
use crate::error::Error;
use crate::log::name_runs;

/// How many runs of ranks a message lists.
pub const RUNS_NAMED: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub door: Door,
    pub ranks: usize,
    pub address: Address,
    pub stall_warning: Duration,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Seat {
        seat: usize,
        parent: Option<(Door, Address)>,
    },
    /// A warning to print.
    Stalled(String),
    Go,
    Refused(Error),
}

/// What a guest says after its hello.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Linked,
    Failed(Error),
}

/// Replies, each with the connection that it is for.
pub type Replies = Vec<(u64, Reply)>;

pub fn parent_of(seat: usize) -> usize {
    seat.saturating_sub(1) / 2
}

pub fn children_of(seat: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (seat.saturating_mul(2).saturating_add(1)..ranks).take(2)
}

struct First {
    connection: u64,
    hello: Hello,
    arrived: Instant,
}

#[derive(Default)]
pub struct Rendezvous {
    first: Option<First>,
    seats: Vec<(Door, Address)>,
    present: BTreeSet<usize>,
    /// The ranks that are dialling their parents, by connection.
    unlinked: BTreeMap<u64, usize>,
    warning: Option<Instant>,
    /// The earliest of any guest.
    deadline: Option<Instant>,
    failure: Option<Error>,
}

impl Rendezvous {
    pub fn arrive(&mut self, connection: u64, hello: Hello, now: Instant) -> Replies {
        if let Some(error) = self.failure.clone().or_else(|| self.objection(&hello)) {
            let mut replies = self.fail(error.clone());
            replies.push((connection, Reply::Refused(error)));
            return replies;
        }
        let seat = self.seats.len();
        let parent = self.seats.get(parent_of(seat)).copied();
        self.seats.push((hello.door, hello.address));
        self.present.insert(hello.door.rank);
        let deadline = hello.timeout.and_then(|timeout| after(now, timeout));
        self.deadline = self.deadline.into_iter().chain(deadline).min();
        if seat == 0 {
            self.first = Some(First { connection, hello, arrived: now });
            self.warning = after(now, hello.stall_warning);
        } else {
            self.unlinked.insert(connection, hello.door.rank);
        }
        [(connection, Reply::Seat { seat, parent })].into_iter().chain(self.go()).collect()
    }

    fn objection(&self, hello: &Hello) -> Option<Error> {
        let (rank, ranks) = (hello.door.rank, hello.ranks);
        let first = self.first.as_ref().map_or(hello, |first| &first.hello);
        let problem = if rank >= ranks {
            format!("rank {rank} is out of range for {ranks} ranks")
        } else if first.ranks != ranks {
            format!(
                "rank {} asked for {} ranks and rank {rank} for {ranks}",
                first.door.rank, first.ranks
            )
        } else if self.present.contains(&rank) {
            format!("two callers claim to be rank {rank}")
        } else {
            return None;
        };
        Some(Error::usage(problem + "; pass the same rank count everywhere, and each rank once"))
    }

    /// A guest has dialled its parent.
    pub fn linked(&mut self, connection: u64) -> Replies {
        self.unlinked.remove(&connection).and_then(|_| self.go()).into_iter().collect()
    }

    fn go(&self) -> Option<(u64, Reply)> {
        self.first.as_ref().filter(|_| self.is_done()).map(|first| (first.connection, Reply::Go))
    }

    /// The rank at a connection that the meeting still needs.
    pub fn rank_at(&self, connection: u64) -> Option<usize> {
        let first = self.first.as_ref().filter(|first| first.connection == connection);
        first.map(|first| first.hello.door.rank).or(self.unlinked.get(&connection).copied())
    }

    pub fn is_done(&self) -> bool {
        let is_full = self.first.as_ref().is_some_and(|it| it.hello.ranks == self.seats.len());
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
        let guests =
            ended.first.iter().map(|first| first.connection).chain(ended.unlinked.into_keys());
        guests.map(|connection| (connection, Reply::Refused(error.clone()))).collect()
    }

    /// When [`Self::tick`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.warning.into_iter().chain(self.deadline).min()
    }

    pub fn tick(&mut self, now: Instant) -> Replies {
        let is_due = self.due().is_some_and(|due| due <= now);
        let Some(first) = self.first.as_ref().filter(|_| is_due) else { return Vec::new() };
        let whom = self.awaited(first.hello.ranks);
        let stall = stall_message(Some(first.hello.door.rank), now - first.arrived, &whom);
        if self.deadline.is_some_and(|deadline| deadline <= now) {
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
