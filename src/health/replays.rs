//! What a rank has run since some moment, for telling which of its graphs was replayed.

use super::Health;
use super::counters::unread;
use super::recorder::ENTRIES;
use crate::kernel_abi::Traffic;

/// A rank's counts at one moment.
#[derive(Clone, Copy)]
pub struct CallMark {
    begun: u64,
    direct: u64,
    recorded: u64,
}

impl Health {
    pub fn mark_calls(&self) -> CallMark {
        let (begun, recorded) = (self.collectives_begun(), self.own.recorder().length());
        CallMark { begun, direct: self.direct_calls(), recorded }
    }

    /// Those of the latest collectives that began after `since`, if any ran with no staging.
    pub fn signatures_beside_direct_calls(&self, since: CallMark) -> Vec<u64> {
        let (now, calls) = (self.mark_calls(), self.own.calls());
        let numbers = unread(since.begun, now.begun).filter(|_| now.direct != since.direct);
        numbers.filter_map(|number| calls.signature(Traffic::Collectives, number)).collect()
    }

    /// Whether a collective that began after `since` with this signature may have been eager.
    pub fn may_have_issued(&self, signature: u64, since: CallMark) -> bool {
        let recorder = self.own.recorder();
        // Half of the recorder is left for the calls that were waiting to begin.
        recorder.has_eager(signature) || recorder.length() - since.recorded > ENTRIES as u64 / 2
    }
}
