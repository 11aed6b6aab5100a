//! What a rank's calls add up to. The kernels count calls and bytes; times are added up here.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::call_log::{CallLog, TimedCall};
use super::link_meter::LinkCounter;
use super::snapshot::OpCounts;
use crate::algo::Collective;
use crate::kernel_abi::{
    CALL_KINDS, HAS_RECEIVES, HAS_SENDS, LOCAL_P2P_TOTALS, REMOTE_P2P_TOTALS, Traffic, status,
};

/// Waits for any more peers are added up together.
const MOST_PEERS: usize = 64;

/// Since the communicator was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankCounters {
    pub calls: Vec<CallCounter>,
    pub waits: Vec<WaitCounter>,
    pub links: Vec<LinkCounter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallCounter {
    /// A collective's name, or `sendrecv`.
    pub kind: String,
    pub calls: u64,
    /// The calls' counts times the sizes of their types.
    pub bytes: u64,
    pub time_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitCounter {
    /// `None` stands for all that are not listed.
    pub peer: Option<usize>,
    pub time_ns: u64,
}

/// The calls after `read` that the log still holds, or will for long enough to read them.
pub fn unread(read: u64, begun: u64) -> RangeInclusive<u64> {
    const KEPT: u64 = status::RECENT_CALLS as u64 - 32;
    read.max(begun.saturating_sub(KEPT)).saturating_add(1)..=begun
}

/// How far one traffic's calls have been added up.
#[derive(Default)]
struct CountedUntil {
    /// Of the latest call that was added whole.
    number: u64,
    time_ns: u64,
    wait_ns: u64,
}

#[derive(Default)]
pub struct CallTimes {
    /// By traffic.
    counted: [CountedUntil; 2],
    /// By kind, as the kernels number them.
    time_ns: [u64; CALL_KINDS],
    waits: BTreeMap<Option<usize>, u64>,
    /// The kind and the end of the latest collective that may have run as sends and receives.
    pairwise: Option<(usize, u64)>,
}

impl CallTimes {
    /// Adds what the calls have taken since the last time. One that still runs counts as far as it
    /// has got, so that a long wait is not lost if many short calls push it out of the log.
    pub fn update(&mut self, begun: OpCounts, call: impl Fn(Traffic, u64) -> Option<TimedCall>) {
        let mut seen = Vec::new();
        for (traffic, begun) in begun.by_traffic() {
            let counted = &mut self.counted[traffic as usize];
            let with_end = |number| call(traffic, number).filter(|it| it.ended_ns.is_some());
            let ended = Vec::from_iter(unread(counted.number, begun).map_while(with_end));
            if let (Some(first), Some(last)) = (ended.first(), ended.last()) {
                // Calls that have left the log count as if they were like those that are still there.
                let missed = (first.number - counted.number - 1) as f64 / ended.len() as f64;
                let time: u64 = ended.iter().map(|it| it.last_seen_ns() - it.began_ns).sum();
                let room = first.began_ns.saturating_sub(counted.time_ns) as f64;
                let weight = 1.0 + missed.min(room / time.max(1) as f64);
                counted.number = last.number;
                seen.extend(ended.into_iter().map(|call| (traffic, call, weight)));
            }
            let running = call(traffic, counted.number.saturating_add(1));
            seen.extend(running.map(|call| (traffic, call, 1.0)));
        }
        seen.sort_by_key(|it| it.1.last_seen_ns());
        for (traffic, call, weight) in seen {
            let (kind, began) = self.kind_and_start(traffic, &call, call.last_seen_ns());
            let counted = &mut self.counted[traffic as usize];
            let time = advance(&mut counted.time_ns, began, call.last_seen_ns());
            self.time_ns[kind] += (time as f64 * weight) as u64;
            if let Some((peer, until)) = call.waited {
                let is_listed =
                    self.waits.len() < MOST_PEERS || self.waits.contains_key(&Some(peer));
                *self.waits.entry(is_listed.then_some(peer)).or_default() +=
                    advance(&mut counted.wait_ns, call.began_ns, until);
            }
        }
    }

    /// Sends and receives that are part of a collective add to that one's time.
    fn kind_and_start(&mut self, traffic: Traffic, call: &TimedCall, end: u64) -> (usize, u64) {
        if traffic == Traffic::Collectives {
            let kind = (call.signature >> 60) as usize;
            if collective_of(kind).is_some_and(Collective::is_pairwise) {
                self.pairwise = Some((kind, end));
            }
            return (kind, call.began_ns);
        }
        match self.pairwise.filter(|_| call.signature & (HAS_SENDS | HAS_RECEIVES) == 0) {
            Some((kind, counted)) => (kind, counted.clamp(call.began_ns, end)),
            None => (LOCAL_P2P_TOTALS, call.began_ns),
        }
    }

    pub fn calls(&self, log: CallLog) -> Vec<CallCounter> {
        let counter = |name: &str, kinds: &[usize]| CallCounter {
            kind: name.into(),
            calls: kinds.iter().map(|&kind| log.totals(kind)[0]).sum(),
            bytes: kinds.iter().map(|&kind| log.totals(kind)[1]).sum(),
            time_ns: self.time_ns[kinds[0]],
        };
        let collectives = Collective::ALL.map(|it| counter(it.name(), &[it as usize + 1]));
        let p2p = counter("sendrecv", &[LOCAL_P2P_TOTALS, REMOTE_P2P_TOTALS]);
        collectives.into_iter().chain([p2p]).filter(|counter| counter.calls > 0).collect()
    }

    pub fn waits(&self) -> Vec<WaitCounter> {
        self.waits.iter().map(|(&peer, &time_ns)| WaitCounter { peer, time_ns }).collect()
    }
}

fn collective_of(kind: usize) -> Option<Collective> {
    Collective::ALL.get(kind.checked_sub(1)?).copied()
}

/// Returns how much of the span lies after `counted`, which moves to its end.
fn advance(counted: &mut u64, start: u64, end: u64) -> u64 {
    let start = start.max(*counted);
    *counted = end.max(*counted);
    end.saturating_sub(start)
}
