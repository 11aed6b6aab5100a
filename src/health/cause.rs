//! The causes of failure, in words that hold on any rank, and the rules by which one rank's
//! snapshot fails another. All of it is pure.

use super::snapshot::{Caller, Cause, RankState, Snapshot, Waiting, is_collective};
use crate::algo::{describe_signature, signatures_match};
use crate::error::ErrorKind;

/// On a GPU a rank may still begin the host call while its collective waits, so it gets this long.
const HOST_CALL_DELAY: u64 = 2000;

const SAME_CALLS: &str = "make the same calls in the same order on every rank";
const SAME_NUMBER: &str = "make the same calls on every rank";

impl Cause {
    pub fn remote(rank: usize, text: String) -> Self {
        Self { kind: ErrorKind::Remote, ..Self::usage(vec![rank], text) }
    }

    pub fn usage(ranks: Vec<usize>, text: String) -> Self {
        let (collective, host_call, first) = (None, None, None);
        Self { kind: ErrorKind::InvalidUsage, text, ranks, collective, host_call, first }
    }

    /// Each side is a rank and its call's signature.
    pub fn mismatch(number: u64, mut sides: [(usize, u64); 2]) -> Self {
        sides.sort();
        let [one, other] =
            sides.map(|(rank, call)| format!("rank {rank} made {}", describe_signature(call)));
        let text =
            format!("mismatched calls at collective {number}: {one} where {other}; {SAME_CALLS}");
        Self { collective: Some(number), ..Self::usage(sides.map(|side| side.0).into(), text) }
    }

    /// At least one of the two signatures is a send's or a receive's.
    pub fn unequal_p2p(receiver: &Snapshot, wanted: u64, sender: usize, sent: u64) -> Self {
        let (rank, launch) = (receiver.rank(), receiver.begun.p2p);
        let remedy = if is_collective(wanted | sent) { SAME_CALLS } else { "make the sizes equal" };
        let [wanted, sent] = [("receives", wanted), ("sends", sent)].map(|(verb, signature)| {
            match is_collective(signature) {
                true => format!("made {}", describe_signature(signature)),
                false => format!("{verb} {signature} bytes"),
            }
        });
        let text = format!(
            "mismatched calls at rank {rank}'s transfer {launch}: rank {rank} {wanted} where rank \
             {sender} {sent}; {remedy}"
        );
        Self::usage(vec![rank, sender], text)
    }

    pub fn out_of_step(rank: usize, number: u64, signature: u64, peer: usize) -> Self {
        let text = format!(
            "mismatched calls at or before collective {number}: rank {rank} made {} and got data \
             that rank {peer} sent for another collective; {SAME_CALLS}",
            describe_signature(signature)
        );
        Self { collective: Some(number), ..Self::usage(vec![rank, peer], text) }
    }

    pub fn never_received(sender: usize, receiver: usize) -> Self {
        let text = format!(
            "mismatched calls: rank {sender} sent data that rank {receiver} finished without \
             receiving; {SAME_CALLS}"
        );
        Self::usage(vec![sender, receiver], text)
    }

    /// `own` cannot end `call` without `peer`, which is in a host call that `own` has not begun.
    pub fn crossed_host_call(own: &Snapshot, call: &str, peer: &Snapshot) -> Self {
        let (rank, other) = (own.rank(), peer.rank());
        let text = format!(
            "mismatched calls: rank {rank} waits in {call}, while rank {other} waits for it in a \
             split, a suspend or a like call; {SAME_CALLS}"
        );
        Self { host_call: Some(own.host_calls), ..Self::usage(vec![rank, other], text) }
    }

    pub fn damage(rank: usize, peer: usize, evidence: &str) -> Self {
        let text = format!(
            "damaged state between rank {rank} and rank {peer}: {evidence}; something overwrote \
             oxccl's memory, so look for a kernel that writes out of bounds, or for faulty hardware"
        );
        Self { ranks: vec![rank, peer], ..Self::remote(rank, text) }
    }
}

/// Why a rank that has left can no longer take part.
pub fn departure(gone: &Snapshot) -> Cause {
    let (what, advice) = match (gone.state, &gone.cause) {
        (RankState::Failed | RankState::Unreachable, Some(cause)) => return cause.clone(),
        (RankState::Live | RankState::Failed | RankState::Unreachable, _) => {
            ("failed", "see its own log")
        }
        (RankState::Died, _) => ("died", "see its own log, or the system's for a kill"),
        (RankState::Exited, _) => ("exited", "see its own log for the reason"),
        (RankState::Finalized, _) => ("finalized its communicator", SAME_NUMBER),
        (RankState::Destroyed, _) => ("destroyed its communicator", SAME_NUMBER),
        (RankState::Aborted, _) => ("aborted its communicator", "abort this one too"),
        (RankState::Revoked, _) => {
            ("revoked its communicator", "shrink, split or destroy this one")
        }
    };
    blame_departure(gone, what, advice)
}

/// A process that leaves after a failure elsewhere is most likely innocent.
pub fn blame_departure(gone: &Snapshot, what: &str, advice: &str) -> Cause {
    let first = gone.first_cause.as_ref().filter(|first| first.has_failed);
    let text = match first {
        Some(first) => format!("{}. After that failure, {} {what}", first.text, gone.who),
        None => format!("{} {what}; {advice}", gone.who),
    };
    Cause { first: first.map(|first| first.text.clone()), ..Cause::remote(gone.rank(), text) }
}

/// Whether `peer` will issue nothing more until `own` begins its host call.
pub fn is_held_by_host_call(own: &Snapshot, peer: &Snapshot) -> bool {
    let is_held = peer.caller == Caller::HostCall && peer.idle_in_host_call;
    is_held && peer.host_calls > own.host_calls && !peer.silent
}

/// Whether `wait` needs `peer` to finish a host call, which this rank makes only after the wait.
pub fn crosses_host_call(own: &Snapshot, wait: &Waiting, peer: &Snapshot) -> bool {
    let is_out_of_order = match is_collective(wait.signature) {
        true => peer.begun.collectives < own.number_of(wait.signature),
        // A receive may well be posted early, unless its caller waits for it.
        false => own.caller == Caller::Synchronizing && wait.in_flight == Some(false),
    };
    is_out_of_order && wait.lasted_ms >= HOST_CALL_DELAY && is_held_by_host_call(own, peer)
}

/// The first collective that both remember, and that they made differently.
pub fn divergence(one: &Snapshot, other: &Snapshot) -> Option<Cause> {
    one.recent.iter().find_map(|&(number, ours)| {
        let at = other.recent.binary_search_by_key(&number, |call| call.0).ok()?;
        let theirs = other.recent[at].1;
        (!signatures_match(ours, theirs))
            .then(|| Cause::mismatch(number, [(one.rank(), ours), (other.rank(), theirs)]))
    })
}

/// Why `own` must fail, given `other`, even if no kernel of its own waits for that rank.
///
/// This carries a failure to all the ranks of a collective at the speed of a message.
pub fn consequence(own: &Snapshot, other: &Snapshot) -> Option<Cause> {
    if let Some(mismatch) = divergence(own, other) {
        return Some(mismatch);
    }
    if !other.has_left() {
        return None;
    }
    let cause = departure(other);
    let has_reached = cause.collective.is_some_and(|number| number <= own.begun.collectives);
    if cause.kind == ErrorKind::InvalidUsage && (has_reached || cause.ranks.contains(&own.rank())) {
        return Some(cause);
    }
    // A remote rank that vanished may have gone further than it last said.
    let is_final = own.is_local(other)
        || !matches!(other.state, RankState::Exited | RankState::Died | RankState::Unreachable);
    let never_came = is_final && other.begun.collectives < own.begun.collectives;
    let waits = own.waits.iter().any(|wait| is_collective(wait.signature) && wait.is_fresh());
    let is_needed = waits && (has_reached || never_came);
    (is_needed || own.unmatched_sends(other) > 0).then_some(cause)
}

/// Whether `peer` has finished the call in which `own` waits for it, with nothing on its way.
pub fn is_overtaken(own: &Snapshot, wait: &Waiting, peer: &Snapshot) -> bool {
    // Nothing tells how many credits a network still holds.
    if wait.in_flight != Some(false) || (wait.sending && !own.is_local(peer)) {
        return false;
    }
    if !is_collective(wait.signature) {
        // In the middle of a call, its tallies of sends and receives are ahead of `issued`.
        let is_at_rest = !peer.silent && peer.caller == Caller::Outside;
        return is_at_rest && peer.has_matched(own, wait) && peer.finished.p2p == peer.issued.p2p;
    }
    // Only one channel counts what has begun, and the others may be further on in the launch.
    let furthest = own.begun.collectives.saturating_add(own.longest_launch.saturating_sub(1));
    let furthest = if own.replayable { furthest } else { furthest.min(own.issued.collectives) };
    peer.finished.collectives >= furthest
}
