//! Reads what the kernels tell of their calls; `kernels-hip/prims/call_log.h` writes it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use serde::{Deserialize, Serialize};

use crate::kernel_abi::{Peer, Traffic, status};

/// A collective, or a launch of sends and receives. Times are on its device's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimedCall {
    pub number: u64,
    /// For sends and receives, the summary that `kernels-hip/rank_state.h` describes.
    pub signature: u64,
    pub began_ns: u64,
    /// A short call's end shows only when the next begins, unless every launch reports its end.
    pub ended_ns: Option<u64>,
    /// The last rank that it waited long for, and until when.
    pub waited: Option<(usize, u64)>,
}

impl TimedCall {
    /// The latest time at which it is known to have been running.
    pub fn last_seen_ns(&self) -> u64 {
        self.ended_ns.or(self.waited.map(|wait| wait.1)).unwrap_or(self.began_ns)
    }
}

/// A rank's latest calls, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallHistory {
    /// Its ordinal. Ranks of one process with the same device have the same clock.
    pub device: i32,
    /// About what to add to a time on that clock for the Unix time.
    pub unix_offset_ns: Option<i64>,
    pub collectives: Vec<TimedCall>,
    pub transfers: Vec<TimedCall>,
}

/// In ticks.
struct LoggedCall {
    signature: u64,
    began: u64,
    /// When the launch before ended.
    previous_end: u64,
}

/// A status page, as far as calls go.
#[derive(Clone, Copy)]
pub struct CallLog<'a> {
    pub words: &'a [AtomicU64],
    pub first_sequence: u64,
}

impl CallLog<'_> {
    fn get(self, index: usize) -> u64 {
        self.words[index].load(Acquire)
    }

    fn index(self, traffic: Traffic, number: u64) -> usize {
        let sequence = number.wrapping_add(self.first_sequence);
        traffic as usize * status::RECENT_CALLS + sequence as usize % status::RECENT_CALLS
    }

    fn entry(self, traffic: Traffic, number: u64) -> Option<LoggedCall> {
        let at = status::RECENT + status::ENTRY_WORDS * self.index(traffic, number);
        let [check, signature, previous_end, began] = [1, 0, 3, 2].map(|it| self.get(at + it));
        let sequence = number.wrapping_add(self.first_sequence);
        let is_whole = signature != 0 && signature ^ check ^ began == sequence;
        is_whole.then_some(LoggedCall { signature, began, previous_end })
    }

    pub fn signature(self, traffic: Traffic, number: u64) -> Option<u64> {
        self.entry(traffic, number).map(|entry| entry.signature)
    }

    /// The calls of one kind, and their bytes.
    pub fn totals(self, kind: usize) -> [u64; 2] {
        [0, 1].map(|word| self.get(status::TOTALS + 2 * kind + word))
    }

    pub fn call(
        self,
        traffic: Traffic,
        number: u64,
        clock_khz: u64,
        rank_of: impl FnOnce(Peer) -> Option<usize>,
    ) -> Option<TimedCall> {
        // In this order, so that neither word can be a later call's unless `next` is known.
        let latest_end = self.get(status::ENDED + traffic as usize);
        let next = self.entry(traffic, number.wrapping_add(1));
        let wait = self.get(status::WAITED + self.index(traffic, number));
        let LoggedCall { signature, began, previous_end } = self.entry(traffic, number)?;
        // The wait's time has lost its top bits. One from an older call comes out negative,
        // since `WaitExpiry` clears it in time.
        let lasted = (wait & !0xffff).wrapping_sub(began << 16) as i64 >> 16;
        let waited = u64::try_from(lasted).ok().filter(|_| wait != 0).map(|it| began + it);
        let is_own = |end: &u64| *end >= began && *end != previous_end;
        let ended = match next {
            // Within one launch, a collective ends when the next begins.
            Some(next) => {
                Some(Some(next.previous_end).filter(is_own).unwrap_or(u64::MAX).min(next.began))
            }
            None => Some(latest_end).filter(|end| is_own(end) && Some(*end) >= waited),
        };
        let nanoseconds = |ticks: u64| match clock_khz {
            1_000_000 => ticks,
            _ => (u128::from(ticks) * 1_000_000 / u128::from(clock_khz)) as u64,
        };
        let waited = waited.map(|until| nanoseconds(until.min(ended.unwrap_or(until)).max(began)));
        Some(TimedCall {
            number,
            signature,
            began_ns: nanoseconds(began),
            ended_ns: ended.map(|end| nanoseconds(end.max(began))),
            waited: waited.and_then(|until| Some((rank_of(Peer::from_code(wait))?, until))),
        })
    }
}

/// Clears the log's old waits. A wait stays until another replaces it, and has 48 bits of the clock.
/// So after 39 hours at 1 GHz it would pass for one of a new call, far in the future.
#[derive(Default)]
pub struct WaitExpiry {
    /// The time of the last sweep, and the words that it found.
    last: Option<(u64, Vec<u64>)>,
}

impl WaitExpiry {
    /// A wait is kept for one to two of these, so that a trace of a long stall still shows it.
    const PERIOD_MS: u64 = 8 * 3_600_000;

    /// For the rank's own log. `now` must run on while the process is paused, as the device's
    /// clock does.
    pub fn poll(&mut self, log: CallLog, now: u64) {
        let (swept_at, seen) = self.last.get_or_insert((now, Vec::new()));
        let elapsed = now.saturating_sub(*swept_at);
        if elapsed < Self::PERIOD_MS {
            return;
        }
        let words = &log.words[status::WAITED..][..2 * status::RECENT_CALLS];
        seen.resize(words.len(), 0);
        for (word, seen) in words.iter().zip(seen) {
            let wait = word.load(Relaxed);
            // After a long pause, all are old.
            if wait == *seen || elapsed >= 2 * Self::PERIOD_MS {
                // A kernel may write a new one meanwhile.
                _ = word.compare_exchange(wait, 0, Relaxed, Relaxed);
            }
            *seen = wait;
        }
        *swept_at = now;
    }
}
