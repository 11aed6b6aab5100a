//! Finds sends and receives that can never be matched, by passing a probe along them.
//!
//! A launch's sends and receives begin together, and launches run one after another. So one that
//! waits for a peer, with nothing in flight, needs that peer's launch to end. The ranks are
//! deadlocked if such waits lead back to the first of them, or to a rank that is stuck in a
//! collective which the first has yet to begin.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::snapshot::{Cause, Snapshot, Waiting, is_one_sided, name_p2p};

/// A finding must recur this much later to count, since its parts were seen at different times.
const CONFIRMATION: u64 = 400;
const WAITS_NAMED: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    origin: usize,
    collectives: u64,
    round: u64,
    /// A hash of every launch and wait on the way.
    digest: u64,
    length: usize,
    /// The first few ranks, and what each waits in.
    path: Vec<(usize, String)>,
    /// Whether any of the waits is for signals.
    has_signals: bool,
}

pub enum Probed {
    /// To each of these ranks.
    Pass(Vec<(usize, Probe)>),
    Deadlock(Cause),
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Findings that have been made once, by digest.
#[derive(Default)]
pub struct Findings(HashMap<u64, u64>);

impl Findings {
    pub fn confirm(&mut self, finding: u64, now: u64) -> bool {
        self.0.retain(|_, since| now - *since < 10 * CONFIRMATION);
        now - *self.0.entry(finding).or_insert(now) >= CONFIRMATION
    }
}

/// One rank's part in the search.
#[derive(Default)]
pub struct Prober {
    /// The latest round of each origin.
    passed: HashMap<usize, u64>,
    findings: Findings,
}

/// Only the probe of the rank that comes first in a cycle is passed all the way round. The order is
/// scrambled, so that a ring takes n log n messages and not n squared.
fn precedence(collectives: u64, rank: usize) -> (u64, u64) {
    (collectives, digest(rank))
}

impl Prober {
    pub fn start(own: &Snapshot, now: u64) -> Vec<(usize, Probe)> {
        // Its own launch may yet hold the collective that the others are in.
        if own.waits.iter().any(|wait| wait.in_collective) {
            return Vec::new();
        }
        let (origin, collectives) = (own.rank(), own.begun.collectives);
        Probe {
            origin,
            collectives,
            round: now,
            digest: 0,
            length: 0,
            path: Vec::new(),
            has_signals: false,
        }
        .pass(own)
    }

    pub fn receive(&mut self, own: &Snapshot, probe: Probe, now: u64) -> Probed {
        let nowhere = Probed::Pass(Vec::new());
        if !own.is_waiting() {
            return nowhere;
        }
        let ahead = own.waits.iter().find(|wait| {
            wait.in_collective && wait.is_stuck() && own.begun.collectives > probe.collectives
        });
        if ahead.is_some() || probe.origin == own.rank() {
            let confirmed = self.findings.confirm(digest((probe.digest, own.begun)), now);
            return if confirmed { Probed::Deadlock(probe.verdict(own, ahead)) } else { nowhere };
        }
        let comes_first = precedence(probe.collectives, probe.origin)
            < precedence(own.begun.collectives, own.rank());
        if !comes_first || self.passed.insert(probe.origin, probe.round) == Some(probe.round) {
            return nowhere;
        }
        Probed::Pass(probe.pass(own))
    }
}

impl Probe {
    fn pass(&self, own: &Snapshot) -> Vec<(usize, Self)> {
        let is_blocked = |wait: &&Waiting| {
            !wait.in_collective && wait.is_stuck() && wait.in_flight == Some(false)
        };
        let extend = |wait: &Waiting| {
            let mut probe = self.clone();
            probe.digest = digest((self.digest, own.rank(), own.begun, wait.peer, wait.sending));
            probe.length += 1;
            probe.has_signals |= is_one_sided(wait.signature);
            if probe.path.len() < WAITS_NAMED {
                let call = name_p2p(wait.peer, wait.sending, wait.signature);
                probe.path.push((own.rank(), call));
            }
            (wait.peer, probe)
        };
        own.waits.iter().filter(is_blocked).map(extend).collect()
    }

    fn verdict(&self, own: &Snapshot, collective: Option<&Waiting>) -> Cause {
        let mut ranks: Vec<_> = self.path.iter().map(|step| step.0).collect();
        let mut steps: Vec<_> =
            self.path.iter().map(|(rank, call)| format!("rank {rank} waits in {call}")).collect();
        let unnamed = self.length - self.path.len();
        if let Some(last) = steps.last_mut().filter(|_| unnamed > 0) {
            *last += &format!(", and so on through {unnamed} more");
        }
        let (place, remedy) = match collective {
            Some(wait) => {
                let (rank, call) = (own.rank(), own.name_wait(wait));
                steps.push(format!("rank {rank} waits in {call}"));
                ranks.push(rank);
                (
                    format!("collective {}", self.collectives + 1),
                    "put sends, receives and collectives in the same order on every rank",
                )
            }
            None => (
                format!("rank {}'s transfer {}", own.rank(), own.begun.p2p),
                "put sends and receives that depend on each other in one group",
            ),
        };
        let steps = steps.join(", while ");
        if self.has_signals {
            let remedy = "a communicator's calls run in order, so make each put before the waits \
                          that depend on it";
            return Cause::usage(ranks, format!("mismatched calls deadlock: {steps}; {remedy}"));
        }
        Cause::usage(ranks, format!("mismatched calls deadlock at {place}: {steps}; {remedy}"))
    }
}
