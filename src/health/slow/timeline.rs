//! How long a device spends outside all calls. That is its own work, and so waits in one
//! communicator do not count against it in another. No I/O.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::health::call_log::TimedCall;
use crate::kernel_abi::{HAS_RECEIVES, HAS_SENDS};

const MARKS_KEPT: usize = 1024;
/// The shortest time between two bounds.
const SHORTEST_STRETCH_NS: u64 = 2_000_000;
const MOST_STRETCHES: usize = 64;
/// Any odd number with mixed bits.
const PATTERN_BASE: u32 = 0x9e37_79b1;

/// Sums over all the calls of one device, in the order in which they began.
#[derive(Clone, Copy, Default)]
pub struct DeviceSums {
    busy_until: u64,
    own_ns: u64,
    /// A rolling hash of the directions of its sends and receives, and their count.
    pattern: (u32, u32),
    /// Rises when calls have gone unseen.
    losses: u32,
}

impl DeviceSums {
    pub fn note_loss(&mut self) {
        self.losses = self.losses.wrapping_add(1);
    }

    /// For a call that was added before, when more is known of it.
    pub fn extend(&mut self, call: &TimedCall) {
        self.busy_until = self.busy_until.max(call.last_seen_ns());
    }

    pub fn add(&mut self, call: &TimedCall, is_p2p: bool) {
        if self.busy_until != 0 {
            self.own_ns += call.began_ns.saturating_sub(self.busy_until);
        }
        self.extend(call);
        let directions = (call.signature & (HAS_SENDS | HAS_RECEIVES)) as u32;
        if is_p2p && directions != 0 {
            let (hash, count) = self.pattern;
            let hash = hash.wrapping_mul(PATTERN_BASE).wrapping_add(directions);
            self.pattern = (hash, count.wrapping_add(1));
        }
    }
}

/// One rank's time from the start of one collective to the start of a later one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stretch {
    pub elapsed_ns: u64,
    /// Outside all calls.
    pub own_ns: u64,
    /// The order of its sends and receives, which tells a pipeline's stages apart. It is 0 if
    /// there are none. If some calls went unseen, neither this nor `own_ns` is known.
    pub pattern: Option<u32>,
}

struct Mark {
    number: u64,
    began_ns: u64,
    sums: DeviceSums,
}

/// The device's sums as each of a communicator's latest collectives began.
#[derive(Default)]
pub struct Marks(VecDeque<Mark>);

impl Marks {
    pub fn push(&mut self, call: &TimedCall, sums: DeviceSums) {
        // All at once, so that a running job's heap does not grow.
        self.0.reserve_exact(MARKS_KEPT - self.0.len());
        if self.0.len() == MARKS_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(Mark { number: call.number, began_ns: call.began_ns, sums });
    }

    /// The numbers of the collectives that cut the latest calls into stretches, from `first` on.
    pub fn bounds(&self, first: u64) -> Vec<u64> {
        let (mut bounds, mut next_ns) = (Vec::new(), 0);
        // The peers may have yet to begin the latest.
        let begun_by_all = self.0.range(..self.0.len().saturating_sub(1));
        for mark in begun_by_all.filter(|mark| mark.number >= first) {
            if mark.began_ns >= next_ns {
                bounds.push(mark.number);
                next_ns = mark.began_ns + SHORTEST_STRETCH_NS;
            }
        }
        bounds.split_off(bounds.len().saturating_sub(MOST_STRETCHES + 1))
    }

    /// One for each two bounds in a row.
    pub fn stretches(&self, bounds: &[u64]) -> Vec<Stretch> {
        let find = |number| self.0.get(self.0.binary_search_by_key(&number, |it| it.number).ok()?);
        let between = |from: &Mark, to: &Mark| {
            let ((old_hash, old_count), (hash, count)) = (from.sums.pattern, to.sums.pattern);
            let shift = PATTERN_BASE.wrapping_pow(count.wrapping_sub(old_count));
            let pattern = hash.wrapping_sub(old_hash.wrapping_mul(shift));
            Stretch {
                elapsed_ns: to.began_ns.saturating_sub(from.began_ns),
                own_ns: to.sums.own_ns.saturating_sub(from.sums.own_ns),
                pattern: (from.sums.losses == to.sums.losses).then_some(pattern),
            }
        };
        let known = |pair: &[u64]| Some(between(find(pair[0])?, find(pair[1])?));
        bounds.windows(2).map(|pair| known(pair).unwrap_or_default()).collect()
    }
}
