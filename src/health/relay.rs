//! Relays messages along a tree of ranks, and skips ranks that do not acknowledge them.
//!
//! A stall's report goes up towards rank 0, and each rank passes on only the first, so a job prints
//! one. A survey for `oxccl status` goes down to all ranks, with a few connections for each.

use std::collections::HashMap;
use std::ops::Range;

use super::messages::{HealthMsg, Relayed};
use super::snapshot::{OtherRank, SILENCE, Snapshot};
use super::{Health, Snapshots, rank};
use crate::log;

const FAN_OUT: usize = 8;
/// The ranks of a communicator share this many calls in a trace.
const TRACED_CALLS: usize = 1 << 15;

#[derive(Default)]
pub struct TreeRelay {
    sent: u64,
    /// By number: to whom, when and what.
    unacknowledged: HashMap<u64, (usize, u64, Relayed)>,
    /// By origin: who asked this rank.
    askers: HashMap<usize, usize>,
    /// The answers to this rank's own survey.
    pub surveyed: Snapshots,
    pub surveyed_others: Vec<OtherRank>,
}

impl TreeRelay {
    pub fn run(&mut self, health: &Health, from: usize, message: Relayed, now: u64) {
        match message {
            Relayed::Stall { lasted_ms, .. } if !health.stall_page().claim_stall(lasted_ms) => {}
            Relayed::Stall { .. } => self.report_stall(health, message, now),
            Relayed::Survey { origin, span, with_history } => {
                self.askers.insert(origin, from);
                let (snapshot, others) = match with_history {
                    true => for_trace(health),
                    false => (health.snapshot().brief(), Vec::new()),
                };
                self.send_snapshot(health, origin, snapshot, others);
                self.send_down(health, origin, span.start + 1..span.end, with_history, now);
            }
        }
    }

    /// For a rank that has claimed the stall.
    pub fn report_stall(&mut self, health: &Health, message: Relayed, now: u64) {
        self.send_up(health, if health.is_all_local() { 0 } else { health.rank }, message, now);
    }

    pub fn survey(&mut self, health: &Health, with_history: bool, now: u64) {
        self.surveyed.clear();
        self.surveyed_others.clear();
        let everyone =
            Relayed::Survey { origin: health.rank, span: 0..health.ranks(), with_history };
        self.run(health, health.rank, everyone, now);
    }

    pub fn send_snapshot(
        &mut self,
        health: &Health,
        origin: usize,
        snapshot: Snapshot,
        others: Vec<OtherRank>,
    ) {
        if origin == health.rank {
            self.surveyed.insert(snapshot.rank(), snapshot);
            self.surveyed_others.extend(others);
        } else if let Some(&asker) = self.askers.get(&origin) {
            health.endpoint.send(asker, &HealthMsg::Surveyed { origin, snapshot, others });
        }
    }

    pub fn note_ack(&mut self, number: u64) {
        self.unacknowledged.remove(&number);
    }

    /// Skips the ranks that have not acknowledged a message, and sends it to the next ones.
    pub fn resend(&mut self, health: &Health, now: u64) {
        let is_overdue = |_: &u64, (to, sent_at, _): &mut (usize, u64, Relayed)| {
            now - *sent_at >= SILENCE || health.is_absent(*to)
        };
        let failed: Vec<_> = self.unacknowledged.extract_if(is_overdue).collect();
        for (_, (to, _, message)) in failed {
            match message {
                Relayed::Stall { .. } => self.send_up(health, to, message, now),
                Relayed::Survey { origin, span, with_history } => {
                    let silent =
                        || Snapshot { who: health.who(to), silent: true, ..Snapshot::default() };
                    let known = health.peer(to, now).unwrap_or_else(silent);
                    self.send_snapshot(health, origin, known, Vec::new());
                    self.send_down(health, origin, span.start + 1..span.end, with_history, now);
                }
            }
        }
    }

    fn send_up(&mut self, health: &Health, above: usize, message: Relayed, now: u64) {
        match message {
            Relayed::Stall { text, .. } if above == 0 => log::alert!("{text}"),
            message => self.send(health, above / 2, message, now),
        }
    }

    fn send_down(
        &mut self,
        health: &Health,
        origin: usize,
        span: Range<usize>,
        with_history: bool,
        now: u64,
    ) {
        let share = span.len().div_ceil(FAN_OUT).max(1);
        for start in span.clone().step_by(share) {
            let span = start..span.end.min(start + share);
            let to = (origin + start) % health.ranks();
            self.send(health, to, Relayed::Survey { origin, span, with_history }, now);
        }
    }

    fn send(&mut self, health: &Health, to: usize, message: Relayed, now: u64) {
        self.sent += 1;
        if !health.is_absent(to) {
            health.endpoint.send(to, &HealthMsg::Relayed(self.sent, message.clone()));
        }
        self.unacknowledged.insert(self.sent, (to, now, message));
    }
}

/// The rank with its latest calls, and the same for its process's other ranks. The host that asks
/// may have no rank in their communicators.
fn for_trace(health: &Health) -> (Snapshot, Vec<OtherRank>) {
    let traced = |of: &Health| {
        of.update_counters();
        let history = of.history(of.rank, TRACED_CALLS / of.ranks().max(health.ranks()));
        Snapshot { history, ..of.snapshot().brief() }
    };
    let others = rank::all().into_iter().filter(|it| it.name != health.name && !it.own.is_closed());
    let others = others.map(|other| OtherRank {
        communicator: other.hash(),
        label: other.label.get().cloned(),
        ranks: other.ranks(),
        snapshot: traced(&other),
    });
    (traced(health), others.collect())
}
