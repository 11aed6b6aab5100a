//! The messages between watchdogs, and the queue in which they wait for the watchdog's thread.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix_futex_sync::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::deadlock::Probe;
use super::remote_ranks::Flows;
use super::snapshot::{OtherRank, Snapshot};
use crate::control::{self, Handler, Loss};
use crate::os::PerProcess;

/// Whether the watchdog has work before its next round is due, and what it sleeps on.
pub static WAKEUP: PerProcess<(Mutex<bool>, Condvar)> = PerProcess::new();

pub fn wake_watchdog() {
    let (is_woken, signal) = WAKEUP.get();
    *is_woken.lock() = true;
    signal.notify_one();
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HealthMsg {
    /// Also asks to be told when the rank leaves.
    Query(Snapshot),
    Answer(Snapshot, Flows),
    /// The sender has left, or has had a failure elsewhere.
    Update(Snapshot, Flows),
    /// Another rank's departure has failed a host call.
    Departure(Snapshot),
    /// The process is in `exit`, so the end of its connection is no death.
    Exiting(Flows),
    Probe(Probe),
    /// The sender has stalled behind this rank and cannot see the cause, so this one should report.
    Stalled {
        lasted_ms: u64,
        is_fatal: bool,
    },
    Relayed(u64, Relayed),
    RelayAck(u64),
    /// On its way to the rank that began a survey.
    Surveyed {
        origin: usize,
        snapshot: Snapshot,
        /// For a trace: the process's ranks in its other communicators.
        others: Vec<OtherRank>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Relayed {
    Stall {
        lasted_ms: u64,
        text: String,
    },
    /// Asks for the snapshots of the ranks at these offsets from `origin`, and goes to the first.
    Survey {
        origin: usize,
        span: Range<usize>,
        with_history: bool,
    },
}

pub type InboxItem = Result<Box<HealthMsg>, Loss>;

#[derive(Default)]
pub struct HealthInbox {
    queue: Mutex<Vec<(usize, InboxItem)>>,
    is_pending: AtomicBool,
}

impl HealthInbox {
    /// Has the watchdog poll this rank now.
    pub fn wake(&self) {
        self.is_pending.store(true, Release);
        wake_watchdog();
    }

    pub fn take(&self) -> Option<Vec<(usize, InboxItem)>> {
        self.is_pending.swap(false, Acquire).then(|| std::mem::take(&mut *self.queue.lock()))
    }

    fn push(&self, from: usize, incoming: InboxItem) {
        self.queue.lock().push((from, incoming));
        self.wake();
    }
}

impl Handler for HealthInbox {
    fn receive(&self, from: usize, message: &[u8]) {
        if let Some(message) = control::decode(message) {
            self.push(from, Ok(message));
        }
    }

    fn lost(&self, peer: usize, loss: Loss) {
        self.push(peer, Err(loss));
    }
}

/// The messages of `slow/`, still encoded, each with its sender.
#[derive(Default)]
pub struct SlowInbox(Mutex<Vec<(usize, Vec<u8>)>>);

impl SlowInbox {
    pub fn take(&self) -> Vec<(usize, Vec<u8>)> {
        std::mem::take(&mut *self.0.lock())
    }
}

impl Handler for SlowInbox {
    fn receive(&self, from: usize, message: &[u8]) {
        self.0.lock().push((from, message.into()));
        wake_watchdog();
    }

    fn lost(&self, _: usize, _: Loss) {}
}
