//! Measured choices by collective and size, which take the place of the costs' choices.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::{Call, Collective};
use crate::kernel_abi::Protocol;

/// How a call runs if every rank's buffers are registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DirectForm {
    Staged,
    /// Direct, with no shortcut.
    Chunked,
    /// The forms of the shortcut.
    OneStep,
    TwoStep,
}

impl DirectForm {
    pub const ALL: [Self; 4] = [Self::Staged, Self::Chunked, Self::OneStep, Self::TwoStep];

    pub fn name(self) -> &'static str {
        ["staged", "chunked", "one-step", "two-step"][self as usize]
    }
}

/// One way to run a call. A rank does not know whose buffers are registered when it launches, so
/// the staged and the direct form have the same channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TunedChoice {
    /// An algorithm's number.
    pub algorithm: u8,
    pub is_ll: bool,
    /// The most that it takes.
    pub channels: u8,
    pub form: DirectForm,
}

impl TunedChoice {
    pub(super) fn protocol(self) -> Protocol {
        if self.is_ll { Protocol::Ll } else { Protocol::Simple }
    }
}

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunedRange {
    pub from: u64,
    pub to: u64,
    pub choice: TunedChoice,
}

/// By collective. Each list rises, with no overlap.
pub type TunedRanges = [Vec<TunedRange>; Collective::ALL.len()];

/// The same on every rank. Only `tuned.rs` fills it, so it holds nothing that cannot run.
#[derive(Debug, Default)]
pub struct TunedTable {
    /// By [`Call::bytes`].
    ranges: TunedRanges,
    /// The signature of the call that `oxccl tune` is timing, or 0, and the choice for it.
    forced_call: AtomicU64,
    forced_choice: AtomicU32,
}

impl TunedTable {
    pub(super) fn new(ranges: TunedRanges) -> Self {
        Self { ranges, ..Self::default() }
    }

    pub fn range_count(&self) -> usize {
        self.ranges.iter().map(Vec::len).sum()
    }

    #[inline]
    pub(super) fn get(&self, call: &Call) -> Option<TunedChoice> {
        let ranges = &self.ranges[call.collective as usize];
        if ranges.is_empty() && self.forced_call.load(Relaxed) == 0 {
            return None;
        }
        self.search(call, ranges)
    }

    #[inline]
    pub(super) fn form(&self, call: &Call) -> Option<DirectForm> {
        self.get(call).map(|choice| choice.form)
    }

    fn search(&self, call: &Call, ranges: &[TunedRange]) -> Option<TunedChoice> {
        let forced = self.forced_call.load(Relaxed);
        if forced != 0 && forced == call.signature() {
            let [algorithm, is_ll, channels, form] = self.forced_choice.load(Relaxed).to_le_bytes();
            let form = DirectForm::ALL[usize::from(form)];
            return Some(TunedChoice { algorithm, is_ll: is_ll != 0, channels, form });
        }
        let bytes = call.bytes();
        let range = ranges.get(ranges.partition_point(|range| range.to < bytes))?;
        (range.from <= bytes).then_some(range.choice)
    }

    /// Only the thread that makes the rank's calls may call this.
    pub(super) fn force(&self, call: &Call, choice: Option<TunedChoice>) {
        let bytes = |it: TunedChoice| [it.algorithm, it.is_ll.into(), it.channels, it.form as u8];
        self.forced_choice.store(choice.map(bytes).map_or(0, u32::from_le_bytes), Relaxed);
        self.forced_call.store(choice.map_or(0, |_| call.signature()), Relaxed);
    }
}
