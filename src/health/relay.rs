//! Relays messages along a tree of ranks, and skips ranks that do not acknowledge them.
//!
//! A stall's report goes up towards rank 0, and each rank passes on only the first, so a job prints
//! one. A survey for `oxccl status` goes down to all ranks, with a few connections for each.

use std::collections::HashMap;
use std::ops::Range;

use super::messages::{HealthMsg, Relayed};
use super::snapshot::{SILENCE, Snapshot};
use super::{Health, Snapshots};
use crate::log;

const FAN_OUT: usize = 8;

#[derive(Default)]
pub struct TreeRelay {
    sent: u64,
    /// By number: to whom, when and what.
    unacknowledged: HashMap<u64, (usize, u64, Relayed)>,
    /// By origin: who asked this rank.
    askers: HashMap<usize, usize>,
    /// The answers to this rank's own survey.
    pub surveyed: Snapshots,
}

impl TreeRelay {
    pub fn run(&mut self, health: &Health, from: usize, message: Relayed, now: u64) {
        match message {
            Relayed::Stall { lasted_ms, .. } if !health.stall_page().claim_stall(lasted_ms) => {}
            Relayed::Stall { .. } => self.report_stall(health, message, now),
            Relayed::Survey { origin, span } => {
                self.askers.insert(origin, from);
                self.send_snapshot(health, origin, health.snapshot().brief());
                self.send_down(health, origin, span.start + 1..span.end, now);
            }
        }
    }

    /// For a rank that has claimed the stall.
    pub fn report_stall(&mut self, health: &Health, message: Relayed, now: u64) {
        self.send_up(health, if health.is_all_local() { 0 } else { health.rank }, message, now);
    }

    pub fn survey(&mut self, health: &Health, now: u64) {
        self.surveyed.clear();
        let everyone = Relayed::Survey { origin: health.rank, span: 0..health.ranks() };
        self.run(health, health.rank, everyone, now);
    }

    pub fn send_snapshot(&mut self, health: &Health, origin: usize, snapshot: Snapshot) {
        if origin == health.rank {
            self.surveyed.insert(snapshot.rank(), snapshot);
        } else if let Some(&asker) = self.askers.get(&origin) {
            health.endpoint.send(asker, &HealthMsg::Surveyed { origin, snapshot });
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
                Relayed::Survey { origin, span } => {
                    let silent =
                        || Snapshot { who: health.who(to), silent: true, ..Snapshot::default() };
                    self.send_snapshot(health, origin, health.peer(to, now).unwrap_or_else(silent));
                    self.send_down(health, origin, span.start + 1..span.end, now);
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

    fn send_down(&mut self, health: &Health, origin: usize, span: Range<usize>, now: u64) {
        let share = span.len().div_ceil(FAN_OUT).max(1);
        for start in span.clone().step_by(share) {
            let span = start..span.end.min(start + share);
            let to = (origin + start) % health.ranks();
            self.send(health, to, Relayed::Survey { origin, span }, now);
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
