//! What finalize and destroy check: that nothing which a call reported as sent is dropped.
//!
//! A send ends once its data is on the way, and across hosts so may a collective. So a rank first
//! tells its peers that it has finished, and then looks at what they have taken. Of two ranks that
//! do so at once, at least one sees the other.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use super::clock::AwakeClock;
use super::rank::LocalPeer;
use super::remote_ranks::{FlowCounts, RemoteRank};
use super::snapshot::{Cause, RankState, Snapshot, name_time};
use super::{Health, cause};
use crate::error::Result;
use crate::kernel_abi::Traffic;
use crate::log;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const COLLECTIVES: usize = Traffic::Collectives as usize;
const P2P: usize = Traffic::P2p as usize;

/// How much this rank and a local peer have sent each other and not received.
pub struct Unreceived {
    pub peer: usize,
    pub inbound: u64,
    pub outbound: u64,
}

pub(super) enum Delivery {
    Delivered,
    Pending,
    Lost(Cause),
}

impl Health {
    /// For an idle rank that will make no more calls. `state` is `Finalized` or `Destroyed`.
    ///
    /// It waits for remote peers to take the data of this rank's collectives, as the call itself
    /// does on one host, and for its sends and puts to reach their processes. `leftovers` reads
    /// the FIFOs, and is needed only where graphs send and receive uncounted.
    pub fn finish(
        &self,
        state: RankState,
        leftovers: impl FnOnce() -> Vec<Unreceived>,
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
        let Ok(local_rank) = self.ranks_on_host.binary_search(&self.rank) else { return };
        let sent = |peer: &LocalPeer| self.own.recorder().tally(peer.local_rank, true);
        let is_counted = |peer: &LocalPeer| !peer.page.recorder().is_replayable();
        let mut gone = self.local.iter().filter(|peer| peer.is_gone() && is_counted(peer));
        // Snapshots allocate, so they are taken only now.
        let lacking = gone.find(|peer| sent(peer) > peer.page.recorder().tally(local_rank, false));
        if let Some(gone) = lacking.and_then(|peer| self.local_snapshot(peer.rank, 1)) {
            self.fail_by(&self.snapshot(), None, cause::departure(&gone));
        }
    }

    /// A remote rank that has finished waits for this one to make its `collectives`th collective.
    pub(super) fn note_awaited(&self, collectives: u64) {
        self.awaited_launch.fetch_max(collectives + 1, Relaxed);
    }

    /// Updates such a rank before the launch, since this process may exit as soon as that ends.
    pub(super) fn announce_awaited_launch(&self) {
        let awaited = self.awaited_launch.load(Relaxed);
        if awaited != 0 && self.own.recorder().issued(self.own.begun()).collectives + 1 >= awaited {
            self.awaited_launch.store(0, Relaxed);
            self.send_update();
        }
    }

    fn check_local(&self, read_fifos: impl FnOnce() -> Vec<Unreceived>) -> Result<()> {
        let (own, known) = (self.snapshot(), self.host_snapshots());
        let counted =
            known.values().filter(|peer| peer.rank() != self.rank).map(|peer| Unreceived {
                peer: peer.rank(),
                inbound: peer.unmatched_sends(&own),
                outbound: own.unmatched_sends(peer),
            });
        let mut leftovers: Vec<_> = counted.collect();
        let any = |is_so: fn(&Snapshot) -> bool| known.values().any(is_so);
        if any(|rank| rank.replayable) && any(|rank| rank.begun.p2p > 0) {
            leftovers.extend(read_fifos());
        }
        let lost = leftovers.into_iter().find_map(|Unreceived { peer, inbound, outbound }| {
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
        let mut awaited = self.remote.lock().begin_asking();
        let (mut clock, mut pause, mut has_warned) = (AwakeClock::new(), FIRST_PAUSE, false);
        loop {
            let (own, waited_ms) = (self.snapshot(), clock.now());
            awaited.retain(|&rank| {
                let flows = self.flows(rank).unwrap_or_default();
                let known = self.remote.lock().get(rank);
                match judge(&own, flows, rank, &known, has_warned) {
                    Delivery::Delivered => false,
                    Delivery::Pending => true,
                    Delivery::Lost(cause) => {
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
                log::alert!("{}", self.name_stall(waited_ms, &stall()));
            }
            awaited.iter().for_each(|&rank| _ = self.remote.lock().ask_again(rank));
            self.inbox.wake();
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
    ours: [FlowCounts; 2],
    rank: usize,
    known: &RemoteRank,
    has_stalled: bool,
) -> Delivery {
    let (theirs, peer) = (known.flows.unwrap_or_default(), known.snapshot.as_ref());
    // The monitor stores a snapshot before it fails the rank for it.
    if let Some(mismatch) = peer.and_then(|peer| cause::divergence(own, peer)) {
        return Delivery::Lost(mismatch);
    }
    let sent_here = ours[P2P].landed.max(theirs[P2P].sent);
    if sent_here > ours[P2P].taken && peer.is_none_or(still_counts) {
        return Delivery::Lost(Cause::never_received(rank, own.rank()));
    }
    let is_taken = |traffic: usize| theirs[traffic].taken >= ours[traffic].sent;
    let has_landed = |traffic: usize| theirs[traffic].landed >= ours[traffic].sent;
    // A rank that leaves with no wait for a signal has given up that put's data.
    if theirs[P2P].signals[0] < ours[P2P].signals[1] && !peer.is_some_and(Snapshot::has_left) {
        let Some(peer) = peer.filter(|_| theirs[P2P].refuses_puts) else {
            return Delivery::Pending;
        };
        let text = format!("the link to {} failed with puts on it; see its log", peer.who);
        return Delivery::Lost(Cause::remote(rank, text));
    }
    if is_taken(COLLECTIVES) && is_taken(P2P) {
        return Delivery::Delivered;
    }
    let Some(peer) = peer else { return Delivery::Pending };
    if !peer.has_left() {
        if [COLLECTIVES, P2P].into_iter().any(|it| theirs[it].is_broken && !has_landed(it)) {
            let text = format!("the link to {} failed with data on it; see its log", peer.who);
            return Delivery::Lost(Cause::remote(rank, text));
        }
        // Across hosts some collectives travel as p2p, so its count must agree as well.
        let is_behind = peer.begun.collectives < own.begun.collectives;
        if is_behind && cause::is_held_by_host_call(own, peer) {
            return Delivery::Lost(Cause::crossed_host_call(own, "finalize or destroy", peer));
        }
        let is_done = is_taken(COLLECTIVES) && has_landed(P2P) && !is_behind;
        return if is_done { Delivery::Delivered } else { Delivery::Pending };
    }
    if !known.are_flows_final && !known.has_departed {
        return Delivery::Pending;
    }
    // A process that ends with no last update may have taken everything just before. But if it knew
    // of this wait, it would have announced the launch that takes the data. Only a second answer
    // shows that it knew, since the first may be to an older question.
    let never_came =
        known.answers > 1 && !peer.replayable && peer.issued.collectives < own.begun.collectives;
    let was_stuck = has_stalled && !(has_landed(COLLECTIVES) && has_landed(P2P));
    if !(known.are_flows_final || known.is_cut_off || never_came || was_stuck) {
        return Delivery::Delivered;
    }
    let made_as_many = peer.has_finished() && peer.begun.collectives >= own.begun.collectives;
    Delivery::Lost(match made_as_many && known.are_flows_final && !is_taken(COLLECTIVES) {
        true => Cause::never_received(own.rank(), rank),
        false => cause::departure(peer),
    })
}
