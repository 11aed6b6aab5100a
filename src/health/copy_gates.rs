//! Watches a rank's calls on the copy engines, whose streams wait at gates with no kernel to look
//! around. `kernels-hip/exec/copy_engines.h` has the other side.
//!
//! It opens the gates that no peer will: those of a peer that runs a kernel for the call, and all of
//! them once the rank must give up. It also reports waits, as a kernel would.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Health;
use super::page::StatusPage;
use super::rank::LocalPeer;
use super::snapshot::RankState;
use crate::error::Result;
use crate::kernel_abi::{CallEntry, CopyClaim, CopyState, GateWord, status};
use crate::log;
use crate::os;

/// A call for which some peer runs a kernel is late by this much.
const PERIOD: Duration = Duration::from_millis(1);
const RESTING_PERIOD: Duration = Duration::from_millis(20);
const REST_AFTER: Duration = Duration::from_secs(1);

/// The words of a status page that these calls use.
#[derive(Clone, Copy)]
struct CopyWords<'a>(&'a [AtomicU64]);

impl<'a> CopyWords<'a> {
    fn of(page: &'a StatusPage) -> Self {
        Self(page.mapping.words())
    }

    /// `offset` is one in [`CopyState`].
    fn at(self, offset: usize) -> &'a AtomicU64 {
        &self.0[(status::COPY_STATE_AT as usize + offset) / 8]
    }

    fn current(self) -> u64 {
        self.at(offset_of!(CopyState, current)).load(SeqCst)
    }

    /// `row` is an offset in [`GateWord`]. Returns the gate's word, and its bit.
    fn gate(self, row: usize, local_rank: usize) -> (&'a AtomicU64, u64) {
        let (word_at, bit) = status::gate_of(local_rank);
        (self.at(word_at as usize), u64::from(bit) << (8 * row))
    }

    /// Whether the rank has read what it needs from this other one.
    fn is_done_with(self, local_rank: usize) -> bool {
        let (word, bit) = self.gate(offset_of!(GateWord, done), local_rank);
        word.load(SeqCst) & bit != 0
    }

    fn open(self, row: usize, local_rank: usize) {
        let (word, bit) = self.gate(row, local_rank);
        word.fetch_or(bit, SeqCst);
    }

    fn claim(self, tag: u64, offset: usize) -> u64 {
        let claim = offset_of!(CopyState, claims) + (tag / 2 % 2) as usize * size_of::<CopyClaim>();
        self.at(claim + offset).load(SeqCst)
    }

    /// A rank makes its claim, if any, before it begins the call.
    fn has_begun(self, tag: u64) -> bool {
        let begun = self.0[status::COLLECTIVES_BEGUN].load(SeqCst) << 1 | 1;
        begun.wrapping_sub(tag) as i64 >= 0
    }

    fn runs_a_kernel(self, tag: u64) -> bool {
        self.has_begun(tag) && self.claim(tag, offset_of!(CopyClaim, tag)) != tag
    }
}

/// The latest call that the watcher has seen under way.
struct WatchedCall {
    tag: u64,
    since: Instant,
    /// A bit for each local rank whose gates it has opened. A second time could hit the next call.
    opened: u64,
}

impl Health {
    /// How many collectives have run on the copy engines.
    pub fn copied_calls(&self) -> u64 {
        CopyWords::of(&self.own).at(offset_of!(CopyState, copied)).load(Relaxed)
    }

    /// The place of the latest claim that some peer did not share, or 0.
    pub fn missed_place(&self) -> u64 {
        CopyWords::of(&self.own).at(offset_of!(CopyState, missed)).load(Relaxed)
    }

    /// Says once for each `topic` why the zero CTA policy is not honoured. Rank 0 always does, and
    /// the others if warnings are wanted.
    pub fn log_kernel_for_copies(&self, topic: &str, why: impl FnOnce() -> String) {
        if log::first_time(topic) {
            let (rank, why) = (self.rank, why());
            let line = format!("rank {rank} runs a kernel in spite of the zero CTA policy: {why}");
            if rank == 0 { log::alert!("{line}") } else { log::warning!("{line}") }
        }
    }

    pub fn log_missed_place(&self) {
        self.log_kernel_for_copies("copy engines: ranks differ", || {
            "a peer ran one for the same call, or had other buffers; give all ranks the policy, and \
             buffers at the same offsets of the same window"
                .into()
        });
    }

    /// Starts the watcher. A rank's health outlives its kernels, and the thread ends with it.
    pub fn watch_copies(self: &Arc<Self>) -> Result<()> {
        let health = Arc::downgrade(self);
        os::spawn("copies", move || watch(&health)).map(drop)
    }

    fn check_gates(&self, call: &mut WatchedCall) {
        let (own, tag) = (CopyWords::of(&self.own), call.tag);
        if let Some(culprit) = self.culprit(own) {
            // The gates that were read may be those of the next call.
            if own.current() == tag {
                self.withdraw(own, tag, culprit);
            }
            return;
        }
        for peer @ LocalPeer { local_rank, page, .. } in &self.local {
            // `current` comes last: once this rank has left the call, the peer may replace its claim.
            let is_due = CopyWords::of(page).runs_a_kernel(tag) && own.current() == tag;
            if is_due && call.opened >> local_rank & 1 == 0 {
                call.opened |= 1 << local_rank;
                self.open_gates(peer);
            }
        }
    }

    /// In this order, since the stream may go on as soon as the peer seems ready.
    fn open_gates(&self, peer: &LocalPeer) {
        CopyWords::of(&peer.page).open(offset_of!(GateWord, done), self.own_local_rank());
        CopyWords::of(&self.own).open(offset_of!(GateWord, ready), peer.local_rank);
    }

    fn has_heard_from(&self, peer: &LocalPeer) -> bool {
        CopyWords::of(&peer.page).is_done_with(self.own_local_rank())
    }

    fn own_local_rank(&self) -> usize {
        self.ranks_on_host.partition_point(|&rank| rank < self.rank)
    }

    /// The local rank because of which the call cannot succeed. A peer that has left after its copies
    /// fails nobody.
    fn culprit(&self, own: CopyWords) -> Option<usize> {
        if own.0[status::STOP].load(SeqCst) != 0 || self.own.state() == RankState::Failed {
            return Some(self.own_local_rank());
        }
        let gone = own.0[status::GONE].load(SeqCst);
        let is_lost = |it: &&LocalPeer| gone >> it.local_rank & 1 == 1 && !self.has_heard_from(it);
        self.local.iter().find(is_lost).map(|peer| peer.local_rank)
    }

    /// Every rank must see that before this one's stream goes on, and its buffers change.
    fn withdraw(&self, own: CopyWords, tag: u64, culprit: usize) {
        let withdrawn = own.at(offset_of!(CopyState, withdrawn));
        if withdrawn.load(Relaxed) == 0 {
            own.at(offset_of!(CopyState, culprit)).store(culprit as u64, SeqCst);
            withdrawn.store(tag, SeqCst);
        }
        self.local.iter().for_each(|peer| self.open_gates(peer));
    }

    /// While its own copies run, the rank waits for nobody.
    fn awaited(&self, own: CopyWords, tag: u64) -> Option<usize> {
        let is_absent = |peer: &&LocalPeer| !CopyWords::of(&peer.page).has_begun(tag);
        let is_behind =
            |peer: &&LocalPeer| own.is_done_with(peer.local_rank) && !self.has_heard_from(peer);
        let peer = self.local.iter().find(is_absent).or_else(|| self.local.iter().find(is_behind));
        peer.map(|peer| peer.local_rank)
    }

    /// Writes what `Block::may_still_come` does.
    fn report_wait(&self, WatchedCall { tag, since, .. }: &WatchedCall) {
        let own = CopyWords::of(&self.own);
        let Some(peer) = self.awaited(own, *tag).map(|peer| peer as u64) else { return };
        let signature = own.claim(*tag, offset_of!(CopyClaim, signature));
        own.0[status::WAITS + 1].store(signature, SeqCst);
        own.0[status::WAITS].store(tag << 32 | 1 << 17 | peer, SeqCst);

        let Some(device) = self.own.device() else { return };
        let index = (tag / 2) as usize % status::RECENT_CALLS;
        let entry = status::RECENT + status::ENTRY_WORDS * index;
        let began = own.0[entry + offset_of!(CallEntry, times) / 8].load(Relaxed);
        let ticks = since.elapsed().as_micros() * u128::from(device.clock_khz) / 1000;
        own.0[status::WAITED + index].store(began.wrapping_add(ticks as u64) << 16 | peer, Relaxed);
    }
}

fn watch(health: &Weak<Health>) {
    let mut call = WatchedCall { tag: 0, since: Instant::now(), opened: 0 };
    let (mut active_at, mut copied, mut has_missed) = (Instant::now(), 0, false);
    while let Some(health) = health.upgrade() {
        let (own, now) = (CopyWords::of(&health.own), Instant::now());
        let tag = own.current();
        // Until the rank has begun the call, its kernel may yet close the gates.
        if tag != 0 && own.has_begun(tag) {
            match tag == call.tag {
                true => health.report_wait(&call),
                false => call = WatchedCall { tag, since: now, opened: 0 },
            }
            health.check_gates(&mut call);
        }
        if std::mem::replace(&mut copied, health.copied_calls()) != copied || tag != 0 {
            active_at = now;
        }
        // No call would tell of a graph's.
        if !has_missed && health.missed_place() != 0 && !health.has_left() && !health.has_fault() {
            has_missed = true;
            health.log_missed_place();
        }
        drop(health);
        std::thread::sleep(if now - active_at < REST_AFTER { PERIOD } else { RESTING_PERIOD });
    }
}
