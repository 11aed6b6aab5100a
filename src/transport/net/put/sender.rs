//! The sending end of a link of puts: cuts them into chunks, announces those, and sends them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::connection::{MESSAGES, Moved, PutBuffer, PutConnection, PutFault};
use super::context::PutContext;
use super::operation::{PutOrigin, PutSignal, WindowPlace};
use super::record::{self, MOST_RECORDS, PutAction, PutRecord};
use super::staging::{CHUNK_BYTES, StagingSlots};
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::mem::WindowMemory;

pub enum PutSource {
    Window(Arc<WindowMemory>, u64),
    Buffer(Address),
    Value(u64),
}

/// What remains of a put that has been checked.
pub struct QueuedPut {
    pub source: PutSource,
    pub record: PutRecord,
    pub origin: Option<PutOrigin>,
}

struct Outgoing {
    buffer: PutBuffer,
    bytes: usize,
    /// The puts that are complete once this has been sent.
    ends: Vec<PutOrigin>,
}

#[derive(Default)]
pub struct PutSender {
    pub queue: VecDeque<QueuedPut>,
    /// In the order of the wire. The pipe has the first `posted`.
    messages: VecDeque<Outgoing>,
    posted: usize,
    /// Messages of records that were begun, and that have been sent.
    begun: usize,
    ended: usize,
}

impl PutSender {
    pub fn has_begun_any(&self) -> bool {
        !self.messages.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.has_begun_any() || !self.queue.is_empty()
    }

    /// Gives up on all puts.
    pub fn abandon(&mut self) -> impl Iterator<Item = PutOrigin> + use<> {
        let Self { queue, messages, .. } = std::mem::take(self);
        let begun = messages.into_iter().flat_map(|message| message.ends);
        begun.chain(queue.into_iter().filter_map(|put| put.origin))
    }

    pub fn advance(
        &mut self,
        context: &PutContext,
        (connection, staging): (&mut PutConnection, &mut StagingSlots),
        mut complete: impl FnMut(PutOrigin),
    ) -> Moved {
        let mut moved = false;
        // Polled first: a post fails if the peer has gone, which would hide what was delivered.
        while self.posted > 0
            && connection.pipe.poll().map_err(PutFault::Link)?.is_some()
            && let Some(Outgoing { buffer, ends, .. }) = self.messages.pop_front()
        {
            (self.posted, moved) = (self.posted - 1, true);
            self.ended += usize::from(matches!(buffer, PutBuffer::Records(_)));
            connection.release(&buffer, staging);
            ends.into_iter().for_each(&mut complete);
        }
        // Puts that wait for the pipe are announced together.
        let has_room = self.posted == self.messages.len() && self.begun - self.ended < MESSAGES;
        if has_room && !self.queue.is_empty() {
            self.announce(context, connection, staging).map_err(PutFault::Fatal)?;
        }
        while let Some(Outgoing { buffer, bytes, .. }) = self.messages.get(self.posted)
            && !context.health.has_left()
            && connection.post(buffer, *bytes).map_err(PutFault::Link)?
        {
            (self.posted, moved) = (self.posted + 1, true);
        }
        Ok(moved)
    }

    /// Queues a message of records, and their chunks after it.
    fn announce(
        &mut self,
        context: &PutContext,
        connection: &mut PutConnection,
        staging: &mut StagingSlots,
    ) -> Result<()> {
        let index = self.begun % MESSAGES;
        let mut batch =
            vec![Outgoing { buffer: PutBuffer::Records(index), bytes: 0, ends: Vec::new() }];
        let (mut records, mut copied) = (Vec::new(), 0);
        // The network should not be idle for more than two copies.
        while records.len() < MOST_RECORDS
            && copied < 2 * CHUNK_BYTES
            && let Some(put) = self.queue.front_mut()
        {
            let PutRecord { target, bytes: left, then } = put.record;
            let bytes = left.min(CHUNK_BYTES as u64);
            if bytes > 0 {
                let Some(buffer) = chunk_of(put, bytes, context, connection, staging)? else {
                    break;
                };
                copied += if let PutBuffer::Staged(_) = buffer { bytes as usize } else { 0 };
                batch.push(Outgoing { buffer, bytes: bytes as usize, ends: Vec::new() });
            }
            if bytes < left {
                records.push(PutRecord { target, bytes, then: PutAction::Signal(PutSignal::None) });
                let target = WindowPlace { offset: target.offset + bytes, ..target };
                put.record = PutRecord { target, bytes: left - bytes, then };
            } else {
                records.push(put.record);
                let origin = self.queue.pop_front().and_then(|put| put.origin);
                batch.last_mut().into_iter().for_each(|last| last.ends.extend(origin));
            }
        }
        if records.is_empty() {
            return Ok(());
        }
        if batch.iter().any(|message| matches!(message.buffer, PutBuffer::Window(..))) {
            let arena = context.network.as_ref().and_then(|links| links.arena.as_ref());
            arena.and_then(|arena| arena.access.hdp).inspect(|register| register.flush());
        }
        batch[0].bytes = record::write(&records, connection.message(index))?;
        self.begun += 1;
        self.messages.extend(batch);
        Ok(())
    }
}

/// Takes the put's next `bytes`, unless they need a slot and none is free.
fn chunk_of(
    put: &mut QueuedPut,
    bytes: u64,
    context: &PutContext,
    connection: &mut PutConnection,
    staging: &mut StagingSlots,
) -> Result<Option<PutBuffer>> {
    if let PutSource::Window(window, offset) = &mut put.source
        && connection.reaches(window, *offset, bytes)
    {
        *offset += bytes;
        return Ok(Some(PutBuffer::Window(window.clone(), *offset - bytes)));
    }
    let Some(slot) = connection.take_slot(staging) else { return Ok(None) };
    let (mapping, range) = staging.place(slot, bytes as usize);
    match &mut put.source {
        PutSource::Window(window, offset) => {
            context.copier.copy(window.start + *offset, (mapping, range), true)?;
            *offset += bytes;
        }
        PutSource::Buffer(address) => {
            context.copier.copy(*address, (mapping, range), true)?;
            *address += bytes;
        }
        PutSource::Value(value) => mapping.words()[range.start / 8].store(*value, Relaxed),
    }
    Ok(Some(PutBuffer::Staged(slot)))
}
