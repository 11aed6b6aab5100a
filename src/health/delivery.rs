//! What finalize and destroy check: that nothing which a call reported as sent is dropped.
//!
//! A send ends once its data is on the way, and across hosts so may a collective. So a rank first
//! tells its peers that it has finished, and then looks at what they have taken. Of two ranks that
//! do so at once, at least one sees the other.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use super::cause::{self, Cause};
use super::clock::Awake;
use super::contacts::{Flow, Receipt};
use super::peers::Local;
use super::snapshot::{Snapshot, State, name_time};
use super::{Health, report};
use crate::error::Result;
use crate::kernel_abi::Traffic;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const COLLECTIVES: usize = Traffic::Collectives as usize;
const TRANSFERS: usize = Traffic::P2p as usize;

/// How much this rank and a local peer have sent each other and not received.
pub struct Leftover {
    pub peer: usize,
    pub inbound: u64,
    pub outbound: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Delivered,
    Pending,
    Lost(Cause),
}

impl Health {
    /// For an idle rank that will make no more calls. `state` is `Finalized` or `Destroyed`.
    ///
    /// It waits for remote peers to take the data of this rank's collectives, as the call itself
    /// does on one host, and for its sends to reach their processes. `leftovers` reads the FIFOs,
    /// and is needed only where graphs send and receive uncounted.
    pub fn finish(
        &self,
        state: State,
        leftovers: impl FnOnce() -> Vec<Leftover>,
        cancel: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.begun_at_end.get_or_init(|| self.own.begun());
        self.is_finishing.store(true, SeqCst);
        self.announce(state, false);
        fence(SeqCst);
        let outcome = self.check_local(leftovers).and_then(|()| self.await_remote(cancel));
        self.is_finishing.store(false, Release);
        outcome
    }

    /// Fails the rank if it has sent to a local peer that is gone without receiving that. For the
    /// host back end, whose calls return their own failures.
    pub fn check_receivers(&self) {
        let Ok(place) = self.ranks_on_host.binary_search(&self.rank) else { return };
        let sent = |peer: &Local| self.own.journal().tally(peer.place, true);
        let is_counted = |peer: &Local| !peer.page.journal().is_replayable();
        let mut gone = self.local.iter().filter(|peer| peer.is_gone() && is_counted(peer));
        // Snapshots allocate, so they are taken only now.
        let lacking = gone.find(|peer| sent(peer) > peer.page.journal().tally(place, false));
        if let Some(gone) = lacking.and_then(|peer| self.local_snapshot(peer.rank, 1)) {
            self.fail_by(&self.snapshot(), None, cause::departure(&gone));
        }
    }

    /// A remote rank that has finished waits for this one to make its `collectives`th collective.
    pub(super) fn note_awaited(&self, collectives: u64) {
        self.awaited_launch.fetch_max(collectives + 1, Relaxed);
    }

    /// Tells such a rank before the launch, since this process may end as soon as that has.
    pub(super) fn announce_awaited_launch(&self) {
        let awaited = self.awaited_launch.load(Relaxed);
        if awaited != 0 && self.own.journal().issued(self.own.begun()).collectives + 1 >= awaited {
            self.awaited_launch.store(0, Relaxed);
            self.tell_news();
        }
    }

    fn check_local(&self, read_fifos: impl FnOnce() -> Vec<Leftover>) -> Result<()> {
        let (own, known) = (self.snapshot(), self.neighbourhood());
        let counted = known.values().filter(|peer| peer.rank() != self.rank).map(|peer| Leftover {
            peer: peer.rank(),
            inbound: peer.unmatched_sends(&own),
            outbound: own.unmatched_sends(peer),
        });
        let mut leftovers: Vec<_> = counted.collect();
        let any = |is_so: fn(&Snapshot) -> bool| known.values().any(is_so);
        if any(|rank| rank.replayable) && any(|rank| rank.begun.transfers > 0) {
            leftovers.extend(read_fifos());
        }
        let lost = leftovers.into_iter().find_map(|Leftover { peer, inbound, outbound }| {
            let peer = known.get(&peer)?;
            if inbound > 0 && still_counts(peer) {
                return Some(Cause::never_received(peer.rank(), self.rank));
            }
            (outbound > 0 && peer.has_left()).then(|| cause::departure(peer))
        });
        lost.into_iter().for_each(|cause| self.fail_by(&own, None, cause));
        self.check()
    }

    fn await_remote(&self, cancel: impl Fn() -> Result<()>) -> Result<()> {
        let mut awaited = self.contacts.lock().begin_asking();
        let (mut clock, mut pause, mut has_warned) = (Awake::new(), FIRST_PAUSE, false);
        loop {
            let (own, waited_ms) = (self.snapshot(), clock.now());
            awaited.retain(|&rank| {
                let flows = self.flows(rank).unwrap_or_default();
                let receipt = self.contacts.lock().receipt(rank);
                match judge(&own, flows, rank, &receipt, has_warned) {
                    Verdict::Delivered => false,
                    Verdict::Pending => true,
                    Verdict::Lost(cause) => {
                        self.fail_by(&own, None, cause);
                        false
                    }
                }
            });
            self.check().and_then(|()| cancel())?;
            let Some(&late) = awaited.first() else { return Ok(()) };

            let stall = || {
                format!(
                    "rank {} cannot end the communicator, since {} has yet to take data that it \
                     sent: that rank is late, paused or cut off",
                    self.rank,
                    self.who(late)
                )
            };
            if self.policy.timeout_ms.is_some_and(|limit| waited_ms >= limit) {
                let time = name_time(waited_ms);
                let text = format!("timed out after {time} (OXCCL_TIMEOUT): {}", stall());
                self.fail_by(&own, None, Cause::remote(late, text));
            } else if waited_ms >= self.policy.stall_warning_ms && !has_warned {
                has_warned = true;
                report::warn(&self.name_stall(waited_ms, &stall()));
            }
            let mut contacts = self.contacts.lock();
            awaited.iter().for_each(|&rank| contacts.ask_again(rank));
            drop(contacts);
            self.inbox.ring();
            std::thread::sleep(pause);
            pause = (pause + pause / 2).min(LONGEST_PAUSE);
        }
    }
}

/// A sender that has died or given up expects nothing of its sends.
fn still_counts(sender: &Snapshot) -> bool {
    !sender.has_left() || sender.has_finished()
}

/// What has become of the traffic between a rank that has finished and the remote rank `rank`.
pub(super) fn judge(
    own: &Snapshot,
    ours: [Flow; 2],
    rank: usize,
    receipt: &Receipt,
    has_stalled: bool,
) -> Verdict {
    let (theirs, peer) = (receipt.flows, receipt.snapshot.as_ref());
    let sent_here = ours[TRANSFERS].landed.max(theirs[TRANSFERS].sent);
    if sent_here > ours[TRANSFERS].taken && peer.is_none_or(still_counts) {
        return Verdict::Lost(Cause::never_received(rank, own.rank()));
    }
    let is_taken = |traffic: usize| theirs[traffic].taken >= ours[traffic].sent;
    let has_landed = |traffic: usize| theirs[traffic].landed >= ours[traffic].sent;
    if is_taken(COLLECTIVES) && is_taken(TRANSFERS) {
        return Verdict::Delivered;
    }
    let Some(peer) = peer else { return Verdict::Pending };
    if !peer.has_left() {
        if [COLLECTIVES, TRANSFERS].into_iter().any(|it| theirs[it].is_broken && !has_landed(it)) {
            let text = format!("the link to {} failed with data on it; see its log", peer.who);
            return Verdict::Lost(Cause::remote(rank, text));
        }
        // Across hosts some collectives travel as transfers, so its count must agree as well.
        let is_behind = peer.begun.collectives < own.begun.collectives;
        if is_behind && cause::is_held_by_meeting(own, peer) {
            return Verdict::Lost(Cause::crossed_meeting(own, "finalize or destroy", peer));
        }
        let is_done = is_taken(COLLECTIVES) && has_landed(TRANSFERS) && !is_behind;
        return if is_done { Verdict::Delivered } else { Verdict::Pending };
    }
    if !receipt.is_final && !receipt.has_departed {
        return Verdict::Pending;
    }
    // A process that ends with no goodbye may have taken everything just before, and its end may
    // take seconds to show. But one that knew of this wait would have told of the launch.
    let never_came = receipt.knows_of_wait
        && !peer.replayable
        && peer.issued.collectives < own.begun.collectives;
    let was_stuck = has_stalled && !(has_landed(COLLECTIVES) && has_landed(TRANSFERS));
    if !(receipt.is_final || receipt.is_cut_off || never_came || was_stuck) {
        return Verdict::Delivered;
    }
    let made_as_many = peer.has_finished() && peer.begun.collectives >= own.begun.collectives;
    Verdict::Lost(match cause::divergence(own, peer) {
        Some(mismatch) => mismatch,
        None if made_as_many && receipt.is_final && !is_taken(COLLECTIVES) => {
            Cause::never_received(own.rank(), rank)
        }
        None => cause::departure(peer),
    })
}
