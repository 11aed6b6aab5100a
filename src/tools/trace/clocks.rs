//! Puts the devices' clocks on one time line.
//!
//! Hosts' clocks may differ by more than a call takes. But all ranks leave a collective such as an
//! all-reduce at about the same time, so those ends tie the clocks together.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::algo::Collective;
use crate::health::CallHistory;
use crate::health::snapshot::Snapshot;
use crate::tools::status::CommReport;

/// A host, a pid and a device's ordinal.
type ClockKey<'a> = (&'a str, u32, i32);

/// Whether no rank can finish the call before all have begun it.
pub fn holds_all(signature: u64) -> bool {
    let kind = (signature >> 60) as usize;
    kind.checked_sub(1)
        .and_then(|kind| Collective::ALL.get(kind))
        .is_some_and(|collective| !collective.has_root() && !collective.is_pairwise())
}

fn key<'a>(rank: &'a Snapshot, history: &CallHistory) -> ClockKey<'a> {
    (&rank.who.host, rank.who.pid, history.device)
}

pub fn timed_ranks(of: &CommReport) -> impl Iterator<Item = (&Snapshot, &CallHistory)> {
    of.ranks.iter().filter_map(|rank| Some((rank, rank.history.as_ref()?)))
}

/// What to add to each clock's nanoseconds for Unix time.
pub struct ClockOffsets<'a>(HashMap<ClockKey<'a>, i128>);

impl<'a> ClockOffsets<'a> {
    pub fn new(communicators: &'a [CommReport]) -> Self {
        let (mut rough, mut ties) = (BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        for communicator in communicators {
            let ends = |history: &CallHistory| -> HashMap<u64, u64> {
                let calls = history.collectives.iter().filter(|call| holds_all(call.signature));
                calls.filter_map(|call| Some((call.number, call.ended_ns?))).collect()
            };
            let Some(first) = timed_ranks(communicator).next() else { continue };
            let (first, first_ends) = (key(first.0, first.1), ends(first.1));
            for (rank, history) in timed_ranks(communicator) {
                let calls = history.collectives.iter().chain(&history.transfers);
                let Some(latest) = calls.map(|call| call.last_seen_ns()).max() else { continue };
                let at_most = i128::from(communicator.unix_ms) * 1_000_000 - i128::from(latest);
                let offset = history.unix_offset_ns.map_or(at_most, i128::from);
                let own = key(rank, history);
                rough
                    .entry(own)
                    .and_modify(|it: &mut i128| *it = offset.min(*it))
                    .or_insert(offset);
                let behind =
                    |(number, end)| Some(i128::from(*first_ends.get(&number)?) - i128::from(end));
                let mut differences = Vec::from_iter(ends(history).into_iter().filter_map(behind));
                differences.sort();
                if let Some(&behind) = differences.get(differences.len() / 2) {
                    ties.entry(first).or_default().push((own, behind));
                    ties.entry(own).or_default().push((first, -behind));
                }
            }
        }
        let mut offsets = HashMap::new();
        for start in rough {
            let mut queue = VecDeque::from([start]);
            while let Some((clock, offset)) = queue.pop_front() {
                if let Entry::Vacant(entry) = offsets.entry(clock) {
                    entry.insert(offset);
                    let tied = ties.get(&clock).into_iter().flatten();
                    queue.extend(tied.map(|&(other, behind)| (other, offset + behind)));
                }
            }
        }
        Self(offsets)
    }

    pub fn of(&self, rank: &'a Snapshot, history: &CallHistory) -> i128 {
        self.0.get(&key(rank, history)).copied().unwrap_or(0)
    }
}
