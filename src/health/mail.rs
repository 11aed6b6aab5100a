//! What watchdogs say to each other, and where it waits for the watchdog's thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::contacts::Flows;
use super::deadlock::Probe;
use super::errands::Relayed;
use super::snapshot::Snapshot;
use super::watchdog;
use crate::control::{self, Handler, Loss};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Also asks to be told when the rank leaves.
    Question(Snapshot),
    Answer(Snapshot, Flows),
    /// The sender has left, or has had a failure elsewhere.
    News(Snapshot, Flows),
    /// Another rank's departure has failed a call on the host.
    Absence(Snapshot),
    /// The end of the connection will be no death.
    Exiting(Flows),
    Probe(Probe),
    /// The sender has stalled behind this rank, and cannot see the end of the chain.
    Nudge {
        lasted_ms: u64,
        is_fatal: bool,
    },
    Relayed(u64, Relayed),
    Receipt(u64),
    /// On its way to the rank that began a survey.
    Surveyed {
        origin: usize,
        snapshot: Snapshot,
    },
}

pub enum Incoming {
    Message(Box<Message>),
    Lost(Loss),
}

#[derive(Default)]
pub struct Inbox {
    letters: Mutex<Vec<(usize, Incoming)>>,
    rung: AtomicBool,
}

impl Inbox {
    /// Has the watchdog attend to this rank now.
    pub fn ring(&self) {
        self.rung.store(true, Release);
        watchdog::wake();
    }

    pub fn take(&self) -> Option<Vec<(usize, Incoming)>> {
        self.rung.swap(false, Acquire).then(|| std::mem::take(&mut *self.letters.lock()))
    }

    fn put(&self, from: usize, letter: Incoming) {
        self.letters.lock().push((from, letter));
        self.ring();
    }
}

impl Handler for Inbox {
    fn hear(&self, from: usize, message: &[u8]) {
        if let Some(message) = control::decode(message) {
            self.put(from, Incoming::Message(message));
        }
    }

    fn lost(&self, peer: usize, loss: Loss) {
        self.put(peer, Incoming::Lost(loss));
    }
}
