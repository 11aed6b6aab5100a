//! What a rank knows of the remote ranks that it deals with, and when to ask them again. No I/O.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::cause;
use super::snapshot::{RankId, RankState, SILENCE, Snapshot};
use crate::control::Loss;
use crate::error::Error;
use crate::kernel_abi::SLOTS;

/// How long an abrupt departure takes to count, since data and a last update may be on their way.
const GRACE: u64 = 300;
/// Between questions to a rank that this one waits for.
const WAITING_PERIOD: u64 = 200;
/// An answer older than this says nothing of the present.
const ANSWER_TTL: u64 = 600;
/// How many peers' calls are compared in a round. Agreement is transitive, so that is enough.
const COMPARED_AT_ONCE: usize = 16;

/// What has become of a remote rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerStatus {
    Live,
    /// It left cleanly: what it sent is still on its way.
    Destroyed,
    /// Its process has gone with no last update, though an outage may have lost one.
    Died,
    /// It went silent, aborted, failed or revoked.
    Lost,
}

/// One rank's end of one kind of traffic with a remote peer, in chunks over all channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowCounts {
    /// By this rank's kernels.
    pub sent: u64,
    /// In this rank's slots.
    pub arrived: u64,
    /// Those that arrived, and those that the process has read ahead of its slots.
    pub landed: u64,
    /// Consumed by this rank's kernels.
    pub taken: u64,
    /// Whether a receiving end exists, connected or not.
    pub receiving: bool,
    /// Whether its kernel waits for the rest of a long message.
    pub has_requests: bool,
    /// Whether it will take no more on some channel.
    pub is_broken: bool,
    /// The signals of one-sided calls that have arrived, and those that have set out.
    pub signals: [u64; 2],
    /// Whether no more of those can arrive.
    pub refuses_puts: bool,
}

/// For collectives, then for p2p. Absent once the network has closed.
pub type Flows = Option<[FlowCounts; 2]>;

impl FlowCounts {
    /// Whether the network, and not the peer, keeps this end waiting. A peer's proxy fills its
    /// slots whether or not a kernel wants the data.
    pub fn is_held_up(self, theirs: Self, sending: bool) -> bool {
        if sending {
            !theirs.receiving || theirs.arrived.wrapping_sub(theirs.taken) < SLOTS.into()
        } else {
            theirs.sent != self.arrived
        }
    }

    /// The same for the rest of a long message, which may also be waiting for its turn at the peer.
    /// Only the first chunk shows that the peer has not begun.
    pub fn is_rest_held_up(self, theirs: Self, sending: bool) -> Option<bool> {
        match sending {
            true if theirs.has_requests => Some(true),
            true => (theirs.arrived != theirs.taken).then_some(false),
            false => self.is_held_up(theirs, false).then_some(true),
        }
    }
}

#[derive(Clone, Default)]
pub struct RemoteRank {
    is_followed: bool,
    /// Whether it is told when this rank leaves.
    is_listening: bool,
    asked_at: Option<u64>,
    is_unanswered: bool,
    /// Counted from [`RemoteRanks::begin_asking`].
    pub answers: u32,
    heard_at: u64,
    pub snapshot: Option<Snapshot>,
    snapshot_at: u64,
    pub flows: Flows,
    /// Whether it reported those after it had left.
    pub are_flows_final: bool,
    /// The calls up to this one have been compared.
    compared: u64,
    is_exiting: bool,
    pub has_departed: bool,
    /// Its process may well live, where no message reaches it.
    pub is_cut_off: bool,
    link_failure: Option<Error>,
}

impl RemoteRank {
    fn has_left(&self) -> bool {
        self.snapshot.as_ref().is_some_and(Snapshot::has_left)
    }
}

#[derive(Default)]
pub struct RemoteRanks {
    all: HashMap<usize, RemoteRank>,
    /// Those to ask at once.
    urgent: Vec<usize>,
    /// The followed ranks, in the order in which their calls will be compared.
    to_compare: VecDeque<usize>,
    /// Those that have left, and when that takes effect.
    leaving: Vec<(usize, u64)>,
    departed: Vec<usize>,
}

impl RemoteRanks {
    /// Returns whether the rank is new, and so must be asked.
    pub fn watch(&mut self, rank: usize) -> bool {
        self.all.entry(rank).or_default().asked_at.is_none() && self.ask_again(rank)
    }

    pub fn follow(&mut self, rank: usize) -> bool {
        let peer = self.all.entry(rank).or_default();
        peer.is_listening = true;
        let is_new = !std::mem::replace(&mut peer.is_followed, true);
        if is_new {
            self.to_compare.push_back(rank);
            self.urgent.push(rank);
        }
        is_new
    }

    /// Returns whether it was not listening before.
    pub fn add_listener(&mut self, rank: usize) -> bool {
        !std::mem::replace(&mut self.all.entry(rank).or_default().is_listening, true)
    }

    pub fn listeners(&self) -> Vec<usize> {
        let is_there = |peer: &RemoteRank| !peer.snapshot.as_ref().is_some_and(|s| s.closed);
        let listening = self.all.iter().filter(|(_, c)| c.is_listening && is_there(c));
        listening.map(|(&rank, _)| rank).collect()
    }

    /// Allows one open query for each rank, so that a paused process's socket does not fill.
    fn may_ask(&mut self, rank: usize, now: u64, period: u64) -> bool {
        let peer = self.all.entry(rank).or_default();
        let is_due = peer.asked_at.is_none_or(|at| now - at >= period);
        if peer.is_unanswered || !is_due || peer.has_left() {
            return false;
        }
        (peer.asked_at, peer.is_unanswered) = (Some(now), true);
        true
    }

    /// Whom to ask now. With `begun`, those with which fewer calls have been compared are included.
    pub fn questions(&mut self, now: u64, awaited: &[usize], begun: Option<u64>) -> Vec<usize> {
        let mut ranks = std::mem::take(&mut self.urgent);
        ranks.retain(|&rank| self.may_ask(rank, now, 0));
        ranks.extend(awaited.iter().filter(|&&rank| self.may_ask(rank, now, WAITING_PERIOD)));
        for _ in 0..begun.map_or(0, |_| self.to_compare.len().min(COMPARED_AT_ONCE)) {
            let rank = self.to_compare[0];
            self.to_compare.rotate_left(1);
            if Some(self.all[&rank].compared) < begun && self.may_ask(rank, now, WAITING_PERIOD) {
                ranks.push(rank);
            }
        }
        ranks
    }

    pub fn note_answer(&mut self, rank: usize, now: u64) {
        let peer = self.all.entry(rank).or_default();
        (peer.is_unanswered, peer.heard_at) = (false, now);
        peer.answers = peer.answers.saturating_add(1);
    }

    /// A late answer must not replace final flows. Those may be replaced: exit handlers make calls.
    pub fn note_flows(&mut self, rank: usize, flows: Flows, are_final: bool) {
        let peer = self.all.entry(rank).or_default();
        if flows.is_some() && (are_final || !peer.has_left()) {
            (peer.flows, peer.are_flows_final) = (flows, are_final);
        }
    }

    /// Has the rank asked at the next chance. Returns false if that was planned already.
    pub fn ask_again(&mut self, rank: usize) -> bool {
        let is_new = !self.urgent.contains(&rank);
        self.urgent.extend(is_new.then_some(rank));
        is_new
    }

    /// For a rank that has finished. Returns the ranks that it exchanges data with.
    pub fn begin_asking(&mut self) -> Vec<usize> {
        self.all.values_mut().for_each(|peer| peer.answers = 0);
        self.to_compare.iter().copied().collect()
    }

    /// `begun` is this rank's own count when it compared their calls.
    pub fn learn(&mut self, snapshot: Snapshot, begun: u64, now: u64) {
        let rank = snapshot.rank();
        let peer = self.all.entry(rank).or_default();
        peer.compared = peer.compared.max(begun.min(snapshot.begun.collectives));
        if let Some(known) = peer.snapshot.as_mut().filter(|known| known.has_left()) {
            // A last update may come after the loss of another connection, and says more.
            let closed = known.closed || snapshot.closed;
            if snapshot.has_left() && !peer.has_departed {
                *known = snapshot.brief();
            }
            known.closed = closed;
            return;
        }
        if snapshot.has_left() {
            let is_abrupt =
                matches!(snapshot.state, RankState::Aborted | RankState::Died | RankState::Exited);
            self.leaving.push((rank, now + if is_abrupt { GRACE } else { 0 }));
        }
        (peer.snapshot, peer.snapshot_at) = (Some(snapshot.brief()), now);
    }

    pub fn note_exit(&mut self, rank: usize) {
        self.all.entry(rank).or_default().is_exiting = true;
    }

    pub fn lose(&mut self, who: RankId, loss: &Loss, now: u64) {
        let peer = self.all.entry(who.rank).or_default();
        if let Some(known) = peer.snapshot.as_mut().filter(|known| known.has_left()) {
            known.closed = true;
            return;
        }
        let state = match loss {
            Loss::Died if peer.is_exiting => RankState::Exited,
            Loss::Died => RankState::Died,
            _ => RankState::Unreachable,
        };
        self.leaving.push((who.rank, now + GRACE));
        peer.is_cut_off = !matches!(loss, Loss::Died | Loss::Closed);
        let last = peer.snapshot.take().unwrap_or_default();
        let gone = Snapshot { who, state, closed: true, ..last };
        let blame = |what: &str, advice| Some(cause::blame_departure(&gone, what, advice));
        let cause = match loss {
            Loss::Died => None,
            Loss::Closed => blame("has destroyed or aborted its communicator", "see its own log"),
            Loss::Silent => blame(
                "went silent: its host or the network is down",
                "if neither is, OXCCL_HOST_TIMEOUT is too short",
            ),
            Loss::Unreachable(why) => {
                blame(&format!("cannot be reached: {why}"), "see its own log")
            }
        };
        peer.snapshot = Some(Snapshot { cause, ..gone });
    }

    /// Lets the departures that are due take effect, and returns whether there were any.
    pub fn settle(&mut self, now: u64) -> bool {
        let before = self.departed.len();
        for (rank, _) in self.leaving.extract_if(.., |leaving| leaving.1 <= now) {
            self.all.entry(rank).or_default().has_departed = true;
            self.departed.push(rank);
        }
        self.departed.len() > before
    }

    pub fn last_known(&self, rank: usize) -> Option<&Snapshot> {
        self.all.get(&rank)?.snapshot.as_ref()
    }

    pub fn departure(&self, rank: usize) -> Option<&Snapshot> {
        self.all.get(&rank).filter(|peer| peer.has_departed)?.snapshot.as_ref()
    }

    /// The first to leave comes first.
    pub fn departures(&self) -> impl Iterator<Item = &Snapshot> {
        self.departed.iter().filter_map(|&rank| self.departure(rank))
    }

    pub fn peer_status(&self, rank: usize) -> PeerStatus {
        match self.departure(rank) {
            None => PeerStatus::Live,
            Some(gone) if gone.has_finished() => PeerStatus::Destroyed,
            Some(gone) if gone.state == RankState::Died => PeerStatus::Died,
            Some(_) => PeerStatus::Lost,
        }
    }

    /// How the rank is now, if that is known.
    pub fn current(&self, who: RankId, now: u64) -> Option<Snapshot> {
        let peer = self.all.get(&who.rank)?;
        let mut snapshot = peer.snapshot.clone();
        for entry in snapshot.iter_mut().flat_map(|known| &mut known.journal) {
            entry.ms_ago += now - peer.snapshot_at;
        }
        if peer.is_unanswered && peer.asked_at.is_some_and(|at| now - at >= SILENCE) {
            let last = snapshot.unwrap_or_default();
            return Some(Snapshot { who, silent: !last.has_left(), ..last });
        }
        snapshot.filter(|known| known.has_left() || now - peer.heard_at <= ANSWER_TTL)
    }

    /// The rank's flows, if they are up to date.
    pub fn flows(&self, rank: usize, now: u64) -> Flows {
        self.all.get(&rank).filter(|it| now - it.heard_at <= ANSWER_TTL && !it.has_left())?.flows
    }

    /// A copy of all that is known of a rank.
    pub fn get(&self, rank: usize) -> RemoteRank {
        self.all.get(&rank).cloned().unwrap_or_default()
    }

    /// What the rank has sent in all, if it has finalized or destroyed its communicator.
    pub fn final_flows(&self, rank: usize) -> Flows {
        let gone = self.departure(rank)?;
        let peer = self.all.get(&rank).filter(|peer| peer.are_flows_final)?;
        peer.flows.filter(|_| matches!(gone.state, RankState::Finalized | RankState::Destroyed))
    }

    pub fn note_link_failure(&mut self, rank: usize, cause: Error) {
        self.all.entry(rank).or_default().link_failure.get_or_insert(cause);
    }

    pub fn link_failure(&self, rank: usize) -> Option<Error> {
        self.all.get(&rank)?.link_failure.clone()
    }
}
