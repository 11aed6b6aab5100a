//! What a rank knows of the remote ranks that it deals with, and when to ask them again. No I/O.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::cause;
use super::snapshot::{Identity, SILENCE, Snapshot, State};
use crate::control::Loss;
use crate::error::Error;
use crate::kernel_abi::SLOTS;

/// A rank that finishes and at once aborts or exits may have data and a goodbye still on their way.
const GRACE: u64 = 300;
/// Between questions to a rank that this one waits for.
const WAITING_PERIOD: u64 = 200;
/// An answer older than this says nothing of the present.
const SHELF_LIFE: u64 = 600;
/// Calls that agree with these neighbours' agree with all, so an all-to-all need not ask everyone.
const COMPARED_AT_ONCE: usize = 16;

/// What has become of a remote rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// It left cleanly: what it sent is still on its way.
    Destroyed,
    /// Its process has gone with no goodbye, which an outage may have swallowed.
    Died,
    /// It went silent, aborted, failed or revoked.
    Lost,
}

/// One rank's end of one kind of traffic with a remote peer, in chunks over all channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    /// By this rank's kernels.
    pub sent: u64,
    pub arrived: u64,
    /// Those, and the ones that the process has read ahead of its slots.
    pub landed: u64,
    /// Of those that arrived.
    pub taken: u64,
    /// Whether a receiving end exists, connected or not.
    pub receiving: bool,
    /// Whether it will take no more on some channel.
    pub is_broken: bool,
}

/// For collectives, then for transfers. Absent once the network has closed.
pub type Flows = Option<[Flow; 2]>;

impl Flow {
    /// Whether the network, and not the peer, keeps this end waiting. A peer's proxy fills its
    /// slots whether or not a kernel wants the data.
    pub fn is_held_up(self, theirs: Self, sending: bool) -> bool {
        if sending {
            !theirs.receiving || theirs.arrived.wrapping_sub(theirs.taken) < SLOTS.into()
        } else {
            theirs.sent != self.arrived
        }
    }
}

/// A remote rank's latest word on its traffic with this one.
#[derive(Default)]
pub struct Receipt {
    pub snapshot: Option<Snapshot>,
    pub flows: [Flow; 2],
    /// Whether the flows will change no more.
    pub is_final: bool,
    pub has_departed: bool,
    pub is_cut_off: bool,
    /// Whether it has answered a question that was asked after [`Contacts::begin_asking`].
    pub knows_of_wait: bool,
}

#[derive(Default)]
struct Contact {
    is_followed: bool,
    /// Whether it is told when this rank leaves.
    is_listening: bool,
    asked_at: Option<u64>,
    is_unanswered: bool,
    answers: u32,
    heard_at: u64,
    snapshot: Option<Snapshot>,
    snapshot_at: u64,
    flows: Flows,
    /// Whether it told of those after it had left.
    are_flows_final: bool,
    /// The calls up to this one have been compared.
    compared: u64,
    is_exiting: bool,
    has_departed: bool,
    /// Its process may well live, where no message reaches it.
    is_cut_off: bool,
    link_failure: Option<Error>,
}

#[derive(Default)]
pub struct Contacts {
    all: HashMap<usize, Contact>,
    /// Those to ask at once.
    urgent: Vec<usize>,
    /// The followed, in their turn to be compared.
    rota: VecDeque<usize>,
    /// Those that have left, and when that takes effect.
    leaving: Vec<(usize, u64)>,
    departed: Vec<usize>,
}

impl Contacts {
    /// Returns whether the rank is new, and so must be asked.
    pub fn watch(&mut self, rank: usize) -> bool {
        let contact = self.all.entry(rank).or_default();
        let is_new = contact.asked_at.is_none() && !self.urgent.contains(&rank);
        if is_new {
            self.urgent.push(rank);
        }
        is_new
    }

    pub fn follow(&mut self, rank: usize) -> bool {
        let contact = self.all.entry(rank).or_default();
        contact.is_listening = true;
        let is_new = !std::mem::replace(&mut contact.is_followed, true);
        if is_new {
            self.rota.push_back(rank);
            self.urgent.push(rank);
        }
        is_new
    }

    /// Returns whether it was not listening before.
    pub fn add_listener(&mut self, rank: usize) -> bool {
        !std::mem::replace(&mut self.all.entry(rank).or_default().is_listening, true)
    }

    pub fn listeners(&self) -> Vec<usize> {
        let is_there = |contact: &Contact| !contact.snapshot.as_ref().is_some_and(|s| s.closed);
        let listening = self.all.iter().filter(|(_, c)| c.is_listening && is_there(c));
        listening.map(|(&rank, _)| rank).collect()
    }

    /// Takes one question's turn. A paused process must not be sent more than its socket holds.
    fn may_ask(&mut self, rank: usize, now: u64, period: u64) -> bool {
        let contact = self.all.entry(rank).or_default();
        let is_due = contact.asked_at.is_none_or(|at| now - at >= period);
        let has_left = contact.snapshot.as_ref().is_some_and(Snapshot::has_left);
        if contact.is_unanswered || !is_due || has_left {
            return false;
        }
        (contact.asked_at, contact.is_unanswered) = (Some(now), true);
        true
    }

    /// Whom to ask now. With `begun`, those with which fewer calls have been compared are included.
    pub fn questions(&mut self, now: u64, awaited: &[usize], begun: Option<u64>) -> Vec<usize> {
        let mut ranks = std::mem::take(&mut self.urgent);
        ranks.retain(|&rank| self.may_ask(rank, now, 0));
        ranks.extend(awaited.iter().filter(|&&rank| self.may_ask(rank, now, WAITING_PERIOD)));
        for _ in 0..begun.map_or(0, |_| self.rota.len().min(COMPARED_AT_ONCE)) {
            let rank = self.rota[0];
            self.rota.rotate_left(1);
            if Some(self.all[&rank].compared) < begun && self.may_ask(rank, now, WAITING_PERIOD) {
                ranks.push(rank);
            }
        }
        ranks
    }

    pub fn note_answer(&mut self, rank: usize, now: u64) {
        let contact = self.all.entry(rank).or_default();
        (contact.is_unanswered, contact.heard_at) = (false, now);
        contact.answers = contact.answers.saturating_add(1);
    }

    /// A goodbye may overtake an answer. A process that exits may yet make calls.
    pub fn note_flows(&mut self, rank: usize, flows: Flows, are_final: bool) {
        let contact = self.all.entry(rank).or_default();
        let has_left = contact.snapshot.as_ref().is_some_and(Snapshot::has_left);
        if flows.is_some() && (are_final || !has_left) {
            (contact.flows, contact.are_flows_final) = (flows, are_final);
        }
    }

    /// Has the rank asked again at the next chance.
    pub fn ask_again(&mut self, rank: usize) {
        if !self.urgent.contains(&rank) {
            self.urgent.push(rank);
        }
    }

    /// For a rank that has finished. Returns the ranks that it exchanges data with.
    pub fn begin_asking(&mut self) -> Vec<usize> {
        self.all.values_mut().for_each(|contact| contact.answers = 0);
        self.rota.iter().copied().collect()
    }

    /// `begun` is this rank's own count when it compared their calls.
    pub fn learn(&mut self, snapshot: Snapshot, begun: u64, now: u64) {
        let rank = snapshot.rank();
        let contact = self.all.entry(rank).or_default();
        contact.compared = contact.compared.max(begun.min(snapshot.begun.collectives));
        if let Some(known) = contact.snapshot.as_mut().filter(|known| known.has_left()) {
            // A goodbye may come after the loss of another connection, and says more.
            let closed = known.closed || snapshot.closed;
            if snapshot.has_left() && !contact.has_departed {
                *known = snapshot.brief();
            }
            known.closed = closed;
            return;
        }
        if snapshot.has_left() {
            let is_abrupt = matches!(snapshot.state, State::Aborted | State::Died | State::Exited);
            self.leaving.push((rank, now + if is_abrupt { GRACE } else { 0 }));
        }
        (contact.snapshot, contact.snapshot_at) = (Some(snapshot.brief()), now);
    }

    pub fn note_exit(&mut self, rank: usize) {
        self.all.entry(rank).or_default().is_exiting = true;
    }

    pub fn lose(&mut self, who: Identity, loss: &Loss, now: u64) {
        let contact = self.all.entry(who.rank).or_default();
        if let Some(known) = contact.snapshot.as_mut().filter(|known| known.has_left()) {
            known.closed = true;
            return;
        }
        let (state, what, advice) = match loss {
            Loss::Died if contact.is_exiting => (State::Exited, String::new(), ""),
            Loss::Died => (State::Died, String::new(), ""),
            Loss::Closed => (
                State::Unreachable,
                "has destroyed or aborted its communicator".into(),
                "see its own log",
            ),
            Loss::Silent => (
                State::Unreachable,
                "went silent: its host or the network is down".into(),
                "if neither is, OXCCL_HOST_TIMEOUT is too short",
            ),
            Loss::Unreachable(reason) => {
                (State::Unreachable, format!("cannot be reached: {reason}"), "see its own log")
            }
        };
        self.leaving.push((who.rank, now + GRACE));
        contact.is_cut_off = !matches!(loss, Loss::Died | Loss::Closed);
        let last = contact.snapshot.take().unwrap_or_default();
        let gone = Snapshot { who, state, closed: true, ..last };
        let cause = (!what.is_empty()).then(|| cause::blame_departure(&gone, &what, advice));
        contact.snapshot = Some(Snapshot { cause, ..gone });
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
        self.all.get(&rank).filter(|contact| contact.has_departed)?.snapshot.as_ref()
    }

    /// The first to leave comes first.
    pub fn departures(&self) -> impl Iterator<Item = &Snapshot> {
        self.departed.iter().filter_map(|&rank| self.departure(rank))
    }

    pub fn standing(&self, rank: usize) -> Standing {
        match self.departure(rank).map(|gone| gone.state) {
            None => Standing::Live,
            Some(State::Finalized | State::Destroyed | State::Exited) => Standing::Destroyed,
            Some(State::Died) => Standing::Died,
            Some(_) => Standing::Lost,
        }
    }

    /// How the rank is now, if that is known.
    pub fn current(&self, who: Identity, now: u64) -> Option<Snapshot> {
        let contact = self.all.get(&who.rank)?;
        let mut snapshot = contact.snapshot.clone();
        for entry in snapshot.iter_mut().flat_map(|known| &mut known.journal) {
            entry.ms_ago += now - contact.snapshot_at;
        }
        if contact.is_unanswered && contact.asked_at.is_some_and(|at| now - at >= SILENCE) {
            let last = snapshot.unwrap_or_default();
            return Some(Snapshot { who, silent: !last.has_left(), ..last });
        }
        snapshot.filter(|known| known.has_left() || now - contact.heard_at <= SHELF_LIFE)
    }

    /// The rank's flows, if they are up to date.
    pub fn flows(&self, rank: usize, now: u64) -> Flows {
        let is_live =
            |contact: &Contact| !contact.snapshot.as_ref().is_some_and(Snapshot::has_left);
        let is_current =
            |contact: &&Contact| now - contact.heard_at <= SHELF_LIFE && is_live(contact);
        self.all.get(&rank).filter(is_current)?.flows
    }

    /// All that is known of what became of the data for a rank.
    pub fn receipt(&self, rank: usize) -> Receipt {
        let Some(contact) = self.all.get(&rank) else { return Receipt::default() };
        Receipt {
            snapshot: contact.snapshot.clone(),
            flows: contact.flows.unwrap_or_default(),
            is_final: contact.are_flows_final,
            has_departed: contact.has_departed,
            is_cut_off: contact.is_cut_off,
            // The first answer may be to an older question.
            knows_of_wait: contact.answers > 1,
        }
    }

    /// What the rank has sent in all, if it has finalized or destroyed its communicator.
    pub fn final_flows(&self, rank: usize) -> Flows {
        let gone = self.departure(rank)?;
        let contact = self.all.get(&rank).filter(|contact| contact.are_flows_final)?;
        contact.flows.filter(|_| matches!(gone.state, State::Finalized | State::Destroyed))
    }

    pub fn note_link_failure(&mut self, rank: usize, cause: Error) {
        self.all.entry(rank).or_default().link_failure.get_or_insert(cause);
    }

    pub fn link_failure(&self, rank: usize) -> Option<Error> {
        self.all.get(&rank)?.link_failure.clone()
    }
}
