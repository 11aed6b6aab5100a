//! Takes the puts that the library's own kernel posts in the status page.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::transmute;

use super::operation::{Put, PutActivity, PutClient, PutData, PutSignal, WindowPlace};
use crate::error::Result;
use crate::health::{Health, SignalArea};
use crate::kernel_abi::{MAX_ONE_SIDED_OPS, OneSidedOp};

const WORDS: usize = size_of::<OneSidedOp>() / 8;

/// A kernel waits for all its puts, so the next finds every place free.
pub struct KernelRequests(pub Arc<Health>);

impl PutClient for KernelRequests {
    fn poll(&mut self, submit: &mut dyn FnMut(Put, u64) -> Result<()>) -> PutActivity {
        let area = &self.0.signals;
        let count = area.word(SignalArea::POSTED).load(Acquire).min(MAX_ONE_SIDED_OPS.into());
        if count == 0 {
            return PutActivity::Idle;
        }
        area.word(SignalArea::POSTED).store(0, Relaxed);
        for index in 0..count {
            let first = SignalArea::REQUESTS + index as usize * WORDS;
            let words: [u64; WORDS] = std::array::from_fn(|at| area.word(first + at).load(Relaxed));
            let op: OneSidedOp = transmute!(words);
            let source = WindowPlace { window: op.source_window, offset: op.source };
            let target = WindowPlace { window: op.target_window, offset: op.target };
            let data = match op.bytes {
                0 => PutData::None,
                bytes if op.source_window == 0 => {
                    PutData::Buffer { source: op.source, target, bytes }
                }
                bytes => PutData::Window { source, target, bytes },
            };
            let put = Put { peer: op.rank.into(), data, signal: PutSignal::Count(op.slot) };
            submit(put, index).unwrap_or_else(|error| self.0.fail(error));
        }
        PutActivity::Busy
    }

    /// After an error the kernel finds the link marked as broken.
    fn complete(&mut self, token: u64, outcome: Result<()>) {
        let area = &self.0.signals;
        area.word(area.done(token as usize)).store(outcome.is_ok().into(), Release);
    }
}
