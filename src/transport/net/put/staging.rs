//! Host memory for the chunks that a transport cannot take from a window, or put there.
//!
//! All links share it. A sender fills a slot before it announces the chunk, so a receiver's slot
//! never waits for one of the sender's.

use std::ops::Range;
use std::sync::Arc;

use crate::os::Mapping;
use crate::transport::net::plugin::NetBuffer;
use crate::transport::net::registered::LONGEST_CHUNK;

pub const CHUNK_BYTES: usize = LONGEST_CHUNK as usize;
/// For each direction.
const SLOTS: usize = 32;
pub const BYTES: u64 = (2 * SLOTS * CHUNK_BYTES) as u64;
/// So that a few paused peers do not hold up the others.
pub const MOST_SLOTS_A_LINK: usize = 6;

/// Those of one direction.
pub struct StagingSlots {
    pub mapping: Arc<Mapping>,
    start: usize,
    free: Vec<usize>,
}

impl StagingSlots {
    pub fn new(mapping: Arc<Mapping>, sending: bool) -> Self {
        let start = usize::from(sending) * SLOTS * CHUNK_BYTES;
        Self { mapping, start, free: (0..SLOTS).rev().map(|slot| slot * CHUNK_BYTES).collect() }
    }

    pub fn buffer(&self) -> NetBuffer {
        NetBuffer::host(self.mapping.clone(), self.start, SLOTS * CHUNK_BYTES)
    }

    /// A slot, as its offset in [`Self::buffer`].
    pub fn take(&mut self) -> Option<usize> {
        self.free.pop()
    }

    pub fn give_back(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// The first `bytes` of a slot.
    pub fn place(&self, slot: usize, bytes: usize) -> (&Mapping, Range<usize>) {
        (&self.mapping, self.start + slot..self.start + slot + bytes)
    }
}
