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

#[derive(Default)]
pub struct CallTimes {
    /// By traffic: the number of the latest call that was added, and when it ended.
    added: [(u64, u64); 2],
    /// By kind, as the kernels number them.
    time_ns: [u64; CALL_KINDS],
    waits: BTreeMap<Option<usize>, u64>,
    /// The kind and the end of the latest collective that may have run as sends and receives.
    pairwise: Option<(usize, u64)>,
}

impl CallTimes {
    /// Adds the calls that have ended since the last time.
    pub fn update(&mut self, begun: OpCounts, call: impl Fn(Traffic, u64) -> Option<TimedCall>) {
        let mut ended = Vec::new();
        for (traffic, begun) in begun.by_traffic() {
            let (read, last_end) = self.added[traffic as usize];
            let with_end = |number| call(traffic, number).and_then(|it| Some((it.ended_ns?, it)));
            let calls = Vec::from_iter(unread(read, begun).map_while(with_end));
            let (Some((_, first)), Some((end, last))) = (calls.first(), calls.last()) else {
                continue;
            };
            self.added[traffic as usize] = (last.number, *end);
            // Calls that have left the log count as if they were like those that are still there.
            let missed = (first.number - read - 1) as f64 / calls.len() as f64;
            let seen: u64 = calls.iter().map(|(end, call)| end - call.began_ns).sum();
            let room = first.began_ns.saturating_sub(last_end) as f64 / seen.max(1) as f64;
            let weight = 1.0 + missed.min(room);
            ended.extend(calls.into_iter().map(|(end, call)| (end, traffic, call, weight)));
        }
        ended.sort_by_key(|call| call.0);
        for (end, traffic, call, weight) in ended {
            let (kind, began) = self.kind_and_start(traffic, &call, end);
            self.time_ns[kind] += ((end - began) as f64 * weight) as u64;
            add_wait(&mut self.waits, &call);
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

    /// With those of the calls that have yet to end.
    pub fn waits(&self, call: impl Fn(Traffic, u64) -> Option<TimedCall>) -> Vec<WaitCounter> {
        let mut waits = self.waits.clone();
        for traffic in [Traffic::Collectives, Traffic::P2p] {
            let running = call(traffic, self.added[traffic as usize].0 + 1);
            running.inspect(|call| add_wait(&mut waits, call));
        }
        waits.into_iter().map(|(peer, time_ns)| WaitCounter { peer, time_ns }).collect()
    }
}

fn collective_of(kind: usize) -> Option<Collective> {
    Collective::ALL.get(kind.checked_sub(1)?).copied()
}

fn add_wait(waits: &mut BTreeMap<Option<usize>, u64>, call: &TimedCall) {
    if let Some((peer, until)) = call.waited {
        let is_listed = waits.len() < MOST_PEERS || waits.contains_key(&Some(peer));
        *waits.entry(is_listed.then_some(peer)).or_default() += until.saturating_sub(call.began_ns);
    }
}
