//! Where a device communicator's GIN keeps its state, and the contexts that tell kernels so.
//!
//! What the proxy reads or writes is in host memory: signals, counters, queues, and how many of each
//! queue's operations are complete. The rest follows the buffers in the resource window.

use zerocopy::IntoBytes;

use super::descriptor::SLOT_WORDS;
use super::requirements::GinShape;
use crate::kernel_abi::Address;

/// Apart from the rest, which the proxy keeps writing.
const FIRST_HOST_WORD: usize = 16;

/// Offsets in the host block count words, and those in the resource window count bytes.
#[derive(Clone, Copy)]
pub struct GinLayout {
    pub shape: GinShape,
    /// Where its part of the resource window starts.
    pub start: u64,
}

impl GinLayout {
    fn contexts(&self) -> usize {
        self.shape.contexts as usize
    }

    /// They are numbered context by context.
    pub fn queues(&self) -> usize {
        self.contexts() * self.shape.peers as usize
    }

    /// These counts have 32 bits, so two queues share a word.
    pub fn completed_word(&self, queue: usize) -> usize {
        FIRST_HOST_WORD + queue / 2
    }

    pub fn counter_word(&self, context: usize, counter: u32) -> usize {
        let first = self.completed_word(self.queues() + 1);
        first + context * self.shape.counters as usize + counter as usize
    }

    pub fn slot_word(&self, queue: usize, number: u32) -> usize {
        let (first, depth) = (self.counter_word(self.contexts(), 0), self.shape.depth);
        let slot = queue * depth as usize + (number & (depth - 1)) as usize;
        first.next_multiple_of(SLOT_WORDS) + slot * SLOT_WORDS
    }

    pub fn host_words(&self) -> usize {
        self.slot_word(self.queues(), 0)
    }

    /// Of an array with a word for each signal, the bytes before a context's part.
    pub fn signal_bytes_before(&self, context: usize) -> u64 {
        8 * context as u64 * u64::from(self.shape.signals)
    }

    pub fn signal_bytes(&self) -> u64 {
        self.signal_bytes_before(self.contexts())
    }

    pub fn shadows_at(&self) -> u64 {
        self.start
    }

    /// What each signal was when it was last reset.
    fn signal_zeros_at(&self) -> u64 {
        self.shadows_at() + self.signal_bytes()
    }

    /// Four arrays of 32-bit words by peer, which only kernels use: the slots claimed, a copy of the
    /// completed counts, and the last get that was issued and that was seen.
    fn indices_at(&self, context: usize) -> u64 {
        let before = 16 * context as u64 * u64::from(self.shape.peers);
        self.signal_zeros_at() + self.signal_bytes() + before
    }

    pub fn contexts_at(&self) -> u64 {
        self.indices_at(self.contexts())
    }

    pub fn end(&self) -> u64 {
        self.contexts_at() + (self.contexts() * self.shape.format.context_bytes) as u64
    }

    /// The array of `ncclGinProxyGpuCtx_t`, given where kernels see each block of memory.
    pub fn context_table(&self, window: Address, host: Address, signals: Address) -> Vec<u8> {
        let (peers, mut table) = (u64::from(self.shape.peers), Vec::new());
        for context in 0..self.contexts() {
            let (queue, indices) = (context * peers as usize, window + self.indices_at(context));
            let fields = [
                peers | u64::from(self.shape.depth) << 32,
                host + 8 * self.slot_word(queue, 0) as u64,
                indices,
                host + 8 * self.completed_word(0) as u64 + 4 * queue as u64,
                host + 8 * self.counter_word(context, 0) as u64,
                signals + self.signal_bytes_before(context),
                window + self.signal_zeros_at() + self.signal_bytes_before(context),
                indices + 8 * peers,
                indices + 12 * peers,
                // A signal does not follow other ranks' puts.
                0,
            ];
            table.extend(&fields.as_bytes()[..self.shape.format.context_bytes]);
        }
        table
    }
}
