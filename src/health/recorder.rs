//! The flight recorder: what the application has issued, in a fixed ring in the status page.
//!
//! A communicator's calls come from one thread at a time, so the writer needs no lock and no
//! read-modify-write, and readers check each entry's stamp.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::clock;
use super::snapshot::{Caller, OpCounts, RecordedOp, Snapshot, Tally, name_collective, name_p2p};
use crate::algo::describe_signature;

/// An operation that was handed to the device.
#[derive(Clone, Copy, Debug)]
pub enum IssuedOp {
    Collective { signature: u64 },
    P2pOp { peer: usize, sending: bool, bytes: u64 },
}

pub const ENTRIES: usize = 256;
/// So that one large all-to-all does not push out all that came before.
const P2P_KEPT: usize = 32;
const MOST_LOCAL: usize = 64;

const HEAD: usize = 0;
const ISSUED: usize = 1;
const FINISHED: usize = 3;
const LONGEST_LAUNCH: usize = 5;
const REPLAYABLE: usize = 6;
const CALLER: usize = 7;
/// Receives, then sends, for each local rank.
const TALLIES: usize = 8;
/// An entry is its stamp, its time above these flags, a signature, and a number or a peer.
const RING: usize = TALLIES + 2 * MOST_LOCAL;
pub const WORDS: usize = RING + 4 * ENTRIES;

const IS_P2P: u64 = 1;
const IS_SENDING: u64 = 2;
const IS_CAPTURED: u64 = 4;
const FLAG_BITS: u32 = 3;

fn entry_at(number: u64) -> usize {
    RING + 4 * (number as usize % ENTRIES)
}

#[derive(Clone, Copy)]
pub struct Recorder<'a>(pub &'a [AtomicU64]);

impl Recorder<'_> {
    fn get(self, index: usize) -> u64 {
        self.0[index].load(Relaxed)
    }

    fn set(self, index: usize, value: u64) {
        self.0[index].store(value, Relaxed);
    }

    fn counts(self, index: usize) -> OpCounts {
        OpCounts { collectives: self.get(index), p2p: self.get(index + 1) }
    }

    fn set_counts(self, index: usize, counts: OpCounts) {
        self.set(index, counts.collectives);
        self.set(index + 1, counts.p2p);
    }

    /// The kernels write `begun`, so asking for it costs a cache miss.
    pub fn note_launch(
        self,
        operations: impl Iterator<Item = IssuedOp>,
        captured: bool,
        local: &[usize],
        begun: impl FnOnce() -> OpCounts,
    ) {
        let mut issued =
            self.issued(if self.is_replayable() { begun() } else { OpCounts::default() });
        let stamp = (clock::of_host() << FLAG_BITS) | (u64::from(captured) * IS_CAPTURED);
        let (mut collectives, mut p2p) = (0, 0);
        for operation in operations {
            match operation {
                IssuedOp::Collective { signature } => {
                    collectives += 1;
                    self.append([stamp, signature, issued.collectives.wrapping_add(collectives)]);
                }
                IssuedOp::P2pOp { peer, sending, bytes } => {
                    p2p += 1;
                    if p2p <= P2P_KEPT {
                        let flags = IS_P2P | (u64::from(sending) * IS_SENDING);
                        self.append([stamp | flags, bytes, peer as u64]);
                    }
                    if let Ok(local_rank @ 0..MOST_LOCAL) = local.binary_search(&peer) {
                        let at = TALLIES + 2 * local_rank + usize::from(sending);
                        self.set(at, self.get(at).wrapping_add(1));
                    }
                }
            }
        }
        self.set(LONGEST_LAUNCH, self.get(LONGEST_LAUNCH).max(collectives));
        if captured {
            return self.set(REPLAYABLE, 1);
        }
        issued.collectives = issued.collectives.wrapping_add(collectives);
        issued.p2p = issued.p2p.wrapping_add(u64::from(p2p > 0));
        self.set_counts(ISSUED, issued);
    }

    /// Such calls are listed, but not numbered.
    pub fn note_one_sided(self, peer: usize, sending: bool, signature: u64, captured: bool) {
        let flags =
            IS_P2P | (u64::from(sending) * IS_SENDING) | (u64::from(captured) * IS_CAPTURED);
        self.append([(clock::of_host() << FLAG_BITS) | flags, signature, peer as u64]);
    }

    fn append(self, words: [u64; 3]) {
        let head = self.get(HEAD);
        let at = entry_at(head);
        self.set(at, 0);
        fence(Release);
        (1..).zip(words).for_each(|(offset, word)| self.set(at + offset, word));
        self.0[at].store(head.wrapping_add(1), Release);
        self.set(HEAD, head.wrapping_add(1));
    }

    /// All that was issued has ended.
    pub fn note_finished(self) {
        self.set_counts(FINISHED, self.counts(ISSUED));
    }

    pub fn set_caller(self, caller: Caller) {
        self.set(CALLER, caller as u64);
    }

    pub fn caller(self) -> Caller {
        use Caller::*;
        let (all, word) = ([Grouping, Launching, Synchronizing, Connecting], self.get(CALLER));
        all.into_iter().find(|&caller| caller as u64 == word).unwrap_or(Outside)
    }

    /// Rises with every launch, captured or not.
    pub fn length(self) -> u64 {
        self.get(HEAD)
    }

    /// The sends to the local rank at `local_rank`, or the receives from it, that were issued.
    pub fn tally(self, local_rank: usize, sending: bool) -> u64 {
        self.get(TALLIES + 2 * local_rank + usize::from(sending))
    }

    /// Whether an entry is an eager collective with this signature.
    pub fn has_eager(self, signature: u64) -> bool {
        let is_eager = |at| self.get(at + 1) & (IS_P2P | IS_CAPTURED) == 0;
        (RING..WORDS).step_by(4).any(|at| self.get(at + 2) == signature && is_eager(at))
    }

    pub fn is_replayable(self) -> bool {
        self.get(REPLAYABLE) != 0
    }

    /// Graph replays are not recorded here, so whatever has begun counts as issued.
    pub fn issued(self, begun: OpCounts) -> OpCounts {
        let eager = self.counts(ISSUED);
        OpCounts {
            collectives: eager.collectives.max(begun.collectives),
            p2p: eager.p2p.max(begun.p2p),
        }
    }

    fn entry(self, index: u64, now: u64) -> Option<RecordedOp> {
        let at = entry_at(index);
        let before = self.0[at].load(Acquire);
        let [stamp, signature, detail] = [1, 2, 3].map(|offset| self.get(at + offset));
        fence(Acquire);
        if before != index + 1 || self.get(at) != before {
            return None;
        }
        let p2p = || name_p2p(detail as usize, stamp & IS_SENDING != 0, signature);
        let call = match (stamp & IS_P2P != 0, stamp & IS_CAPTURED != 0) {
            (false, false) => name_collective(detail, signature),
            (false, true) => format!("the capture of {}", describe_signature(signature)),
            (true, false) => p2p(),
            (true, true) => format!("the capture of {}", p2p()),
        };
        Some(RecordedOp { call, ms_ago: now.saturating_sub(stamp >> FLAG_BITS) })
    }

    /// The recorder's part of a snapshot, with its latest `entries`.
    pub fn snapshot(self, begun: OpCounts, local: &[usize], entries: usize) -> Snapshot {
        let (head, now) = (self.length(), clock::of_host());
        let longest_launch = self.get(LONGEST_LAUNCH);
        let mut finished = self.counts(FINISHED);
        // Launches run one after another, so only the latest can be unfinished.
        finished.collectives =
            finished.collectives.max(begun.collectives.saturating_sub(longest_launch));
        finished.p2p = finished.p2p.max(begun.p2p.saturating_sub(1));
        let tally = |(local_rank, &peer)| Tally {
            peer,
            receives: self.tally(local_rank, false),
            sends: self.tally(local_rank, true),
        };
        let tallies = local.iter().take(MOST_LOCAL).enumerate().map(tally);
        let kept = head.saturating_sub(entries as u64)..head;
        Snapshot {
            issued: self.issued(begun),
            begun,
            finished,
            longest_launch,
            replayable: self.is_replayable(),
            tallies: tallies.filter(|tally| tally.sends | tally.receives != 0).collect(),
            journal: kept.filter_map(|index| self.entry(index, now)).collect(),
            ..Snapshot::default()
        }
    }
}
