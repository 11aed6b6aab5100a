//! What both ends of a link of puts have: a pipe, and the memory that it may use.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use oxccl_net::Connection;

use super::record::MESSAGE_WORDS;
use super::staging::{MOST_SLOTS_A_LINK, StagingSlots};
use crate::error::{Error, Result};
use crate::log;
use crate::mem::WindowMemory;
use crate::os::{Mapping, SharedFile};
use crate::transport::net::plugin::{NetBuffer, Pipe};
use crate::transport::net::registered::PipeSegments;

/// How many messages of records may be on their way.
pub const MESSAGES: usize = 4;

// The pipe's first buffers. Segments of windows follow.
const RECORDS: usize = 0;
const STAGING: usize = 1;

pub enum PutFault {
    /// It fails only the calls that need the link.
    Link(Error),
    /// It fails the rank.
    Fatal(Error),
}

pub type Moved = std::result::Result<bool, PutFault>;

/// Where a message is sent from, or received.
pub enum PutBuffer {
    Records(usize),
    Staged(usize),
    /// At this offset.
    Window(Arc<WindowMemory>, u64),
}

pub struct PutConnection {
    pub pipe: Pipe,
    /// The peer, and whether this end sends.
    pub link: (usize, bool),
    records: Arc<Mapping>,
    segments: PipeSegments,
    is_direct: bool,
    slots: Vec<usize>,
}

impl PutConnection {
    pub fn new(
        connection: Box<dyn Connection>,
        link: (usize, bool),
        staging: &StagingSlots,
        is_direct: bool,
    ) -> Result<Self> {
        let bytes = 8 * MESSAGES * MESSAGE_WORDS;
        let records = Arc::new(SharedFile::new("oxccl-puts", bytes as u64)?.map(0, bytes as u64)?);
        let mut pipe = Pipe::new(connection, NetBuffer::host(records.clone(), 0, bytes))?;
        pipe.add(staging.buffer())?;
        let (segments, slots) = (PipeSegments::default(), Vec::new());
        Ok(Self { pipe, link, records, segments, is_direct, slots })
    }

    pub fn message(&self, index: usize) -> &[AtomicU64] {
        &self.records.words()[index * MESSAGE_WORDS..][..MESSAGE_WORDS]
    }

    /// Whether the transport takes these bytes in place. It may have to register them first.
    pub fn reaches(&mut self, window: &WindowMemory, offset: u64, bytes: u64) -> bool {
        let found = self.is_direct.then(|| self.find(window, offset, bytes)).flatten();
        if let Some(Err(why)) = &found {
            self.is_direct = false;
            if log::first_time("puts are staged") {
                log::alert!("puts are staged through host memory, which is slower: {why}");
            }
        }
        matches!(found, Some(Ok(_)))
    }

    fn find(
        &mut self,
        window: &WindowMemory,
        offset: u64,
        bytes: u64,
    ) -> Option<Result<(usize, usize)>> {
        let whole = window.for_nic.lock().clone()?.downcast::<NetBuffer>().ok()?;
        let start = whole.range().start + offset;
        Some(self.segments.find_in(&whole, start..start + bytes, &mut self.pipe, self.link))
    }

    pub fn take_slot(&mut self, staging: &mut StagingSlots) -> Option<usize> {
        let slot = (self.slots.len() < MOST_SLOTS_A_LINK).then(|| staging.take())??;
        self.slots.push(slot);
        Some(slot)
    }

    pub fn release(&mut self, buffer: &PutBuffer, staging: &mut StagingSlots) {
        if let &PutBuffer::Staged(slot) = buffer {
            self.slots.retain(|&held| held != slot);
            staging.give_back(slot);
        }
    }

    /// False means: try again later.
    pub fn post(&mut self, buffer: &PutBuffer, bytes: usize) -> Result<bool> {
        let (number, offset) = match buffer {
            PutBuffer::Records(index) => (RECORDS, 8 * index * MESSAGE_WORDS),
            PutBuffer::Staged(slot) => (STAGING, *slot),
            PutBuffer::Window(window, offset) => self
                .find(window, *offset, bytes as u64)
                .unwrap_or_else(|| Err(Error::internal("a window has no registration")))?,
        };
        self.pipe.post_in(number, offset, bytes)
    }

    /// Takes the transport's access away from windows that have gone.
    pub fn forget_windows(&mut self) -> Result<()> {
        self.segments.remove_stale(&mut self.pipe)
    }

    /// Ends every access to its memory.
    pub fn close(self, staging: &mut StagingSlots) {
        drop(self.pipe);
        self.slots.into_iter().for_each(|slot| staging.give_back(slot));
    }
}
