//! One rank at one moment: what peers, flight records and `oxccl status` all reason about.
//!
//! Collectives count from 1, and so do the launches that hold sends or receives.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::call_log::CallHistory;
use crate::algo::describe_signature;
use crate::error::ErrorKind;
use crate::kernel_abi::{ONE_SIDED, Traffic, WAITS_FOR_SIGNALS};

/// A wait counts as going on if a kernel told of it within this many milliseconds.
pub const FRESH: u64 = 250;
/// A wait that has lasted this long may be one that never ends.
pub const SUSPECT: u64 = 400;
/// A watchdog that gives no sign for this long belongs to a process that does not run.
pub const SILENCE: u64 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RankState {
    #[default]
    Live,
    Failed,
    Revoked,
    Destroyed,
    Aborted,
    Finalized,
    // A rank never reports the following states of itself.
    /// Its process called `exit`.
    Exited,
    Died,
    Unreachable,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankId {
    pub rank: usize,
    /// The same in all of the process's communicators. Older records lack it.
    pub job_rank: Option<usize>,
    pub host: String,
    pub pid: u32,
}

impl RankId {
    /// Tells its process from all others.
    pub fn process(&self) -> (String, u32) {
        (self.host.clone(), self.pid)
    }
}

impl fmt::Display for RankId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let job_rank = self.job_rank.map_or(String::new(), |rank| format!("job rank {rank}, "));
        write!(formatter, "rank {} ({job_rank}pid {} on {})", self.rank, self.pid, self.host)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpCounts {
    pub collectives: u64,
    #[serde(rename = "transfers")]
    pub p2p: u64,
}

impl OpCounts {
    pub fn by_traffic(self) -> [(Traffic, u64); 2] {
        [(Traffic::Collectives, self.collectives), (Traffic::P2p, self.p2p)]
    }
}

/// Where the application's thread is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Caller {
    #[default]
    Outside,
    /// It has made a call in a group that is still open.
    Grouping,
    Launching,
    /// It is in a call that returns only when the rank's kernels have ended.
    Synchronizing,
    /// It is in a host call, such as a split, which waits for the peers.
    #[serde(rename = "meeting")]
    HostCall,
    /// Its launch waits for a plugin to connect its links.
    Connecting,
}

impl Caller {
    /// Whether it has work that it cannot hand to the device yet.
    pub fn is_before_launch(self) -> bool {
        matches!(self, Self::Launching | Self::Connecting)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    pub peer: usize,
    /// Which of a launch's two tasks waits. Across hosts, some collectives run as p2p.
    pub in_collective: bool,
    /// For room to send, and not for data.
    pub sending: bool,
    pub signature: u64,
    pub lasted_ms: u64,
    pub seen_ms_ago: u64,
    /// Whether the network still holds what would end the wait, if that is known.
    pub in_flight: Option<bool>,
    /// For the rest of a long message. Only its own rank needs to know.
    #[serde(skip)]
    pub is_pooled: bool,
}

impl Waiting {
    pub fn is_fresh(&self) -> bool {
        self.seen_ms_ago <= FRESH
    }

    pub fn is_stuck(&self) -> bool {
        self.lasted_ms >= SUSPECT && self.is_fresh()
    }
}

/// The root cause of a failure. Ranks that fail in turn pass it on unchanged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// What the ranks get that fail by it.
    pub kind: ErrorKind,
    pub text: String,
    /// The ranks at fault.
    pub ranks: Vec<usize>,
    /// The first collective that it is known to have failed.
    pub collective: Option<u64>,
    /// The host call, such as a split, that it prevents; counted from 0.
    #[serde(rename = "meeting")]
    pub host_call: Option<u64>,
    /// Where it all began, if that was in another communicator.
    pub first: Option<String>,
}

/// Trouble that a process has in another of its communicators.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstCause {
    /// A failure, and not a stall.
    pub has_failed: bool,
    /// It names its own communicator.
    pub text: String,
}

/// An operation in the flight recorder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedOp {
    pub call: String,
    pub ms_ago: u64,
}

/// The eager sends and receives that a rank has issued with one local peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub peer: usize,
    pub sends: u64,
    pub receives: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub who: RankId,
    /// The lowest rank that shares memory with it, if known.
    #[serde(rename = "first_near")]
    pub first_local: Option<usize>,
    pub state: RankState,
    /// Whether the communicator is gone, and not just unable to carry operations.
    pub closed: bool,
    /// Whether its watchdog has stopped answering, so that the rest is old.
    pub silent: bool,
    pub cause: Option<Cause>,
    pub caller: Caller,
    /// A graph's replays count only once they begin.
    pub issued: OpCounts,
    pub begun: OpCounts,
    /// A lower bound, since kernels do not tell when they end.
    pub finished: OpCounts,
    /// The most collectives in any one launch.
    pub longest_launch: u64,
    pub replayable: bool,
    pub waits: Vec<Waiting>,
    /// Another communicator in which its process is stuck.
    pub waits_elsewhere: Option<u64>,
    pub first_cause: Option<FirstCause>,
    /// How many host calls it has begun.
    #[serde(default, rename = "meetings")]
    pub host_calls: u64,
    /// Whether all its launches, replays too, were seen to have ended during the latest of those.
    #[serde(default, rename = "idle_in_meeting")]
    pub idle_in_host_call: bool,
    /// The numbers and signatures of the latest collectives begun, oldest first.
    pub recent: Vec<(u64, u64)>,
    pub tallies: Vec<Tally>,
    /// Oldest first.
    pub journal: Vec<RecordedOp>,
    /// Only in flight records, and for a trace.
    pub history: Option<CallHistory>,
}

/// A rank of another communicator than the one that was asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OtherRank {
    pub communicator: String,
    pub label: Option<String>,
    pub ranks: usize,
    pub snapshot: Snapshot,
}

/// The signature of a send or a receive is its size.
pub fn is_collective(signature: u64) -> bool {
    signature >> 60 != 0
}

/// Whether it is that of a put, or of a wait for signals.
pub fn is_one_sided(signature: u64) -> bool {
    !is_collective(signature) && signature & ONE_SIDED != 0
}

pub fn name_collective(number: u64, signature: u64) -> String {
    format!("collective {number}, {}", describe_signature(signature))
}

pub fn name_p2p(peer: usize, sending: bool, signature: u64) -> String {
    if is_one_sided(signature) {
        return match (sending, signature % WAITS_FOR_SIGNALS) {
            (true, 0) => format!("a signal to rank {peer}"),
            (true, bytes) => format!("a put of {bytes} bytes to rank {peer}"),
            (false, 1) => format!("a wait for a signal from rank {peer}"),
            (false, count) => format!("a wait for {count} signals from rank {peer}"),
        };
    }
    let (verb, preposition) = if sending { ("send", "to") } else { ("receive", "from") };
    match is_collective(signature) {
        true => format!("a {verb} {preposition} rank {peer} for {}", describe_signature(signature)),
        false => format!("a {verb} of {signature} bytes {preposition} rank {peer}"),
    }
}

pub fn name_time(milliseconds: u64) -> String {
    match milliseconds {
        0..10_000 => format!("{:.1} s", milliseconds as f64 / 1e3),
        _ => format!("{} s", milliseconds / 1000),
    }
}

impl Snapshot {
    pub fn rank(&self) -> usize {
        self.who.rank
    }

    pub fn has_left(&self) -> bool {
        self.state != RankState::Live
    }

    /// Whether it left by its own choice, with all its calls done.
    pub fn has_finished(&self) -> bool {
        matches!(self.state, RankState::Finalized | RankState::Destroyed | RankState::Exited)
    }

    /// How many more eager sends it has issued to the local rank `other` than that has receives.
    pub fn unmatched_sends(&self, other: &Self) -> u64 {
        let tally = |of: &Self, peer| of.tallies.iter().find(|tally| tally.peer == peer).copied();
        let sends = tally(self, other.rank()).map_or(0, |tally| tally.sends);
        let receives = tally(other, self.rank()).map_or(0, |tally| tally.receives);
        let are_counted = self.is_local(other) && !self.replayable && !other.replayable;
        if are_counted { sends.saturating_sub(receives) } else { 0 }
    }

    pub fn is_local(&self, other: &Self) -> bool {
        self.first_local.is_some() && self.first_local == other.first_local
    }

    /// Whether it is held up by others, as far as can be told.
    pub fn is_waiting(&self) -> bool {
        !self.waits.is_empty() && !self.silent && !self.has_left()
    }

    pub fn collective_wait(&self) -> Option<&Waiting> {
        let waits = self.waits.iter().filter(|wait| is_collective(wait.signature));
        waits.max_by_key(|wait| wait.lasted_ms)
    }

    /// Whether the device has been handed work that it has not begun.
    pub fn has_backlog(&self) -> bool {
        self.issued != self.begun
    }

    /// The number of the collective with this signature that its kernels are at.
    pub fn number_of(&self, signature: u64) -> u64 {
        let begun = self.recent.iter().rev().take(self.longest_launch.max(1) as usize);
        let next = self.begun.collectives.saturating_add(1);
        begun.into_iter().find(|call| call.1 == signature).map_or(next, |call| call.0)
    }

    pub fn name_wait(&self, wait: &Waiting) -> String {
        if is_collective(wait.signature) {
            name_collective(self.number_of(wait.signature), wait.signature)
        } else {
            name_p2p(wait.peer, wait.sending, wait.signature)
        }
    }

    pub fn last_operation(&self) -> Option<String> {
        // The flight recorder does not see replays.
        let replayed = self.recent.last().filter(|_| self.replayable && !self.has_backlog());
        let issued = |op: &RecordedOp| format!("{}, {} ago", op.call, name_time(op.ms_ago));
        replayed
            .map(|&(number, signature)| name_collective(number, signature))
            .or_else(|| self.journal.last().map(issued))
    }

    /// Whether it has issued the counterpart of each of `waiter`'s sends or receives like `wait`.
    pub fn has_matched(&self, waiter: &Self, wait: &Waiting) -> bool {
        let count = |of: &Self, peer, sending| {
            let tally = of.tallies.iter().find(|tally| tally.peer == peer);
            tally.filter(|_| !of.replayable).map(|t| if sending { t.sends } else { t.receives })
        };
        let own = count(self, waiter.rank(), !wait.sending);
        let both = own.zip(count(waiter, self.rank(), wait.sending));
        both.is_some_and(|(own, theirs)| own >= theirs) && !is_one_sided(wait.signature)
    }

    /// Without what only a comparison of calls needs.
    pub fn brief(mut self) -> Self {
        self.recent = Vec::from_iter(self.recent.pop());
        self.journal = Vec::from_iter(self.journal.pop());
        self
    }
}
