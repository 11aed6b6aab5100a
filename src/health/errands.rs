//! Messages that travel along a tree of ranks, and go round those that do not take them.
//!
//! A stall's report climbs towards rank 0, and each rank passes on only the first, so a job prints
//! one. A survey spreads over all ranks, with a few connections for each.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::diagnosis::Known;
use super::mail::Message;
use super::snapshot::{SILENCE, Snapshot};
use super::{Health, report};

const FAN_OUT: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Relayed {
    Stall {
        lasted_ms: u64,
        text: String,
    },
    /// For the ranks at these distances from `origin`; the first of them gets it.
    Survey {
        origin: usize,
        span: Range<usize>,
    },
}

#[derive(Default)]
pub struct TreeRelay {
    sent: u64,
    /// By number: to whom, when and what.
    unreceived: HashMap<u64, (usize, u64, Relayed)>,
    /// By origin: who asked this rank.
    askers: HashMap<usize, usize>,
    /// The answers to this rank's own survey.
    pub surveyed: Known,
}

impl TreeRelay {
    pub fn run(&mut self, health: &Health, from: usize, errand: Relayed, now: u64) {
        match errand {
            Relayed::Stall { lasted_ms, .. } if !health.stall_page().claim_stall(lasted_ms) => {}
            Relayed::Stall { .. } => self.report_stall(health, errand, now),
            Relayed::Survey { origin, span } => {
                self.askers.insert(origin, from);
                self.hand_in(health, origin, health.snapshot().brief());
                self.spread(health, origin, span.start + 1..span.end, now);
            }
        }
    }

    /// For a rank that has claimed the stall.
    pub fn report_stall(&mut self, health: &Health, errand: Relayed, now: u64) {
        self.climb(health, if health.is_all_local() { 0 } else { health.rank }, errand, now);
    }

    pub fn survey(&mut self, health: &Health, now: u64) {
        self.surveyed.clear();
        let everyone = Relayed::Survey { origin: health.rank, span: 0..health.ranks() };
        self.run(health, health.rank, everyone, now);
    }

    pub fn hand_in(&mut self, health: &Health, origin: usize, snapshot: Snapshot) {
        if origin == health.rank {
            self.surveyed.insert(snapshot.rank(), snapshot);
        } else if let Some(&asker) = self.askers.get(&origin) {
            health.post.send(asker, &Message::Surveyed { origin, snapshot });
        }
    }

    pub fn note_receipt(&mut self, number: u64) {
        self.unreceived.remove(&number);
    }

    /// Finds another way for the errands that were not taken.
    pub fn chase(&mut self, health: &Health, now: u64) {
        let is_hopeless = |_: &u64, (to, sent_at, _): &mut (usize, u64, Relayed)| {
            now - *sent_at >= SILENCE || health.is_absent(*to)
        };
        let failed: Vec<_> = self.unreceived.extract_if(is_hopeless).collect();
        for (_, (to, _, errand)) in failed {
            match errand {
                Relayed::Stall { .. } => self.climb(health, to, errand, now),
                Relayed::Survey { origin, span } => {
                    let unheard =
                        || Snapshot { who: health.who(to), silent: true, ..Snapshot::default() };
                    self.hand_in(health, origin, health.peer(to, now).unwrap_or_else(unheard));
                    self.spread(health, origin, span.start + 1..span.end, now);
                }
            }
        }
    }

    fn climb(&mut self, health: &Health, above: usize, errand: Relayed, now: u64) {
        match errand {
            Relayed::Stall { text, .. } if above == 0 => report::warn(&text),
            errand => self.send(health, above / 2, errand, now),
        }
    }

    fn spread(&mut self, health: &Health, origin: usize, span: Range<usize>, now: u64) {
        let share = span.len().div_ceil(FAN_OUT).max(1);
        for start in span.clone().step_by(share) {
            let span = start..span.end.min(start + share);
            self.send(
                health,
                (origin + start) % health.ranks(),
                Relayed::Survey { origin, span },
                now,
            );
        }
    }

    fn send(&mut self, health: &Health, to: usize, errand: Relayed, now: u64) {
        self.sent += 1;
        if !health.is_absent(to) {
            health.post.send(to, &Message::Relayed(self.sent, errand.clone()));
        }
        self.unreceived.insert(self.sent, (to, now, errand));
    }
}
