//! Follows a chain of waits through snapshots to the rank at its end, and says what holds that up.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::cause;
use super::snapshot::{Caller, Snapshot, Waiting, is_collective};
use crate::log::name_ranks;

/// By rank.
pub type Snapshots = BTreeMap<usize, Snapshot>;

#[derive(Debug, PartialEq, Eq)]
pub struct Diagnosis {
    /// Absent if every rank on the way waits for another.
    pub culprit: Option<usize>,
    /// False if the chain goes on through ranks of which nothing is known.
    pub is_complete: bool,
    pub text: String,
    /// What holds the culprit up in another communicator. The text has it too.
    pub first: Option<String>,
}

impl Diagnosis {
    fn of(culprit: &Snapshot, mut text: String) -> Self {
        let first = culprit.first_cause.as_ref().map(|first| first.text.clone());
        if let Some(first) = first.as_ref().filter(|first| !text.contains(*first)) {
            text += &format!(". The first cause: {first}");
        }
        Self { culprit: Some(culprit.rank()), is_complete: true, text, first }
    }
}

/// Why `start` does not get on.
pub fn diagnose(start: &Snapshot, known: &Snapshots) -> Diagnosis {
    if !start.is_waiting() {
        let text = format!("{} {}{}", start.who, why_not_begun(start), history(start));
        return Diagnosis::of(start, text);
    }
    let (mut queue, mut seen) = (VecDeque::from([start]), BTreeSet::from([start.rank()]));
    let (mut ends, mut unknown) = (Vec::new(), None);
    while let Some(waiter) = queue.pop_front() {
        for wait in &waiter.waits {
            match known.get(&wait.peer) {
                Some(peer) if is_cut_off(waiter, wait, peer) => {
                    ends.push((waiter, wait, peer));
                }
                Some(peer) if peer.is_waiting() => {
                    queue.extend(seen.insert(wait.peer).then_some(peer));
                }
                Some(peer) => ends.push((waiter, wait, peer)),
                None if wait.peer == start.rank() => {}
                None => unknown = Some((waiter, wait)),
            }
        }
    }
    // The watchdog sees only some of a kernel's waits, and a collective needs every rank.
    if let Some(wait) = start.collective_wait() {
        let idle = known.values().filter(|peer| !peer.is_waiting());
        let missed = idle
            .filter(|peer| is_behind(peer, start) || (peer.silent && peer.begun == start.begun));
        ends.extend(missed.map(|peer| (start, wait, peer)));
    }
    // A rank that has done its part is the least likely to be at fault.
    let likeliest = ends.into_iter().min_by_key(|(waiter, wait, peer)| {
        !peer.silent && is_collective(wait.signature) && !is_behind(peer, waiter)
    });
    if let Some((waiter, wait, culprit)) = likeliest {
        let text = blame(waiter, wait, culprit) + &also_behind(start, culprit, known);
        return Diagnosis::of(culprit, text);
    }
    let text = match unknown {
        Some((waiter, wait)) => format!(
            "rank {} waits in {} for rank {}, and what holds that up is not known here; run oxccl \
             status",
            waiter.rank(),
            waiter.name_wait(wait),
            wait.peer
        ),
        None => describe_cycle(start, &Vec::from_iter(seen), known),
    };
    Diagnosis { culprit: None, is_complete: unknown.is_none(), text, first: None }
}

fn is_behind(peer: &Snapshot, waiter: &Snapshot) -> bool {
    peer.begun.collectives < waiter.begun.collectives
}

/// Data for a rank that has yet to make the call may wait in the network for that reason alone.
fn is_cut_off(waiter: &Snapshot, wait: &Waiting, peer: &Snapshot) -> bool {
    let is_late = is_collective(wait.signature) && is_behind(peer, waiter);
    wait.in_flight == Some(true) && !is_late
}

fn blame(waiter: &Snapshot, wait: &Waiting, culprit: &Snapshot) -> String {
    let opening = format!("rank {} waits in {}", waiter.rank(), waiter.name_wait(wait));
    if culprit.has_left() {
        return format!("{opening}, and {}", cause::departure(culprit).text);
    }
    let has_begun = match is_collective(wait.signature) {
        true => !is_behind(culprit, waiter),
        false => culprit.has_matched(waiter, wait) && !culprit.has_backlog(),
    };
    let reason = if culprit.silent {
        "does not answer: its process is paused, swapped out or cut off"
    } else if is_cut_off(waiter, wait, culprit) {
        "answers, but the network between the two does not deliver; check that link"
    } else if has_begun && wait.in_flight.is_some() {
        "began that call and waits for nobody: if it has finished, the state between the two is \
         damaged; if not, its GPU is stuck"
    } else if has_begun {
        "began that call and waits for nobody: the network does not deliver, the state between the \
         two is damaged, or its GPU is stuck"
    } else {
        why_not_begun(culprit)
    };
    format!("{opening}, for {}, which {reason}{}", culprit.who, history(culprit))
}

/// Why a rank that waits for nobody has not begun its next operation.
fn why_not_begun(rank: &Snapshot) -> &'static str {
    match rank.caller {
        _ if rank.has_backlog() => {
            "has issued work that its GPU has not begun: the GPU or its runtime is stuck, or busy \
             with earlier work"
        }
        Caller::Launching => "is stuck in a call to the GPU runtime",
        Caller::Connecting => {
            "waits for the net plugin to connect it to a peer, which its own log names"
        }
        Caller::Synchronizing => "is still at work on an earlier call",
        Caller::HostCall => "is in a split, a shrink or a like call that needs the other ranks",
        Caller::Grouping => "has a group open, and never called ncclGroupEnd",
        Caller::Outside if rank.replayable => {
            "never made the call, unless its GPU has yet to reach a graph's replay"
        }
        Caller::Outside => "never made the call",
    }
}

fn history(rank: &Snapshot) -> String {
    let last = match rank.last_operation() {
        Some(operation) if rank.silent => format!(". Its last known operation was {operation}"),
        Some(operation) => format!(". Its last operation was {operation}"),
        None if rank.silent => String::new(),
        None => ". It has made no operation".into(),
    };
    match rank.waits_elsewhere {
        Some(name) => format!("{last}. Its process is itself waiting in communicator {name:#x}"),
        None => last,
    }
}

fn also_behind(start: &Snapshot, culprit: &Snapshot, known: &Snapshots) -> String {
    let others = known.values().filter(|peer| peer.rank() != culprit.rank() && !peer.is_waiting());
    let late: Vec<_> = others.filter(|peer| is_behind(peer, start)).collect();
    match start.collective_wait() {
        Some(_) if !late.is_empty() => format!(". Also late: {}", name_group(&late)),
        _ => String::new(),
    }
}

/// By their numbers here, and in the job. They must be in rising order.
pub fn name_group(ranks: &[&Snapshot]) -> String {
    let here = name_ranks(&Vec::from_iter(ranks.iter().map(|rank| rank.rank())));
    let in_job: Option<BTreeSet<_>> = ranks.iter().map(|rank| rank.who.job_rank).collect();
    match in_job {
        Some(in_job) => format!("{here} (job {})", name_ranks(&Vec::from_iter(in_job))),
        None => here,
    }
}

/// For ranks that wait only for each other.
fn describe_cycle(start: &Snapshot, ranks: &[usize], known: &Snapshots) -> String {
    let members = || ranks.iter().filter_map(|rank| known.get(rank)).chain([start]);
    let reason = if members().any(|rank| rank.waits.iter().any(|wait| wait.in_flight.is_none())) {
        "the network does not deliver, their calls differ, or their state is damaged"
    } else if members().all(|rank| rank.waits.iter().all(|wait| wait.in_collective)) {
        "all of them made the call, so their state is damaged"
    } else {
        "their calls differ, or their state is damaged"
    };
    let all: Vec<_> = ranks.iter().map(|rank| known.get(rank).unwrap_or(start)).collect();
    let (ranks, call) = (name_group(&all), start.name_wait(&start.waits[0]));
    format!("{ranks} wait only for each other, rank {} in {call}: {reason}", start.rank())
}
