//! The receiving end of a link of puts. It trusts no record, and applies them in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use super::connection::{Moved, PutBuffer, PutConnection, PutFault};
use super::context::PutContext;
use super::operation::{PutSignal, WindowPlace};
use super::record::{self, MESSAGE_WORDS, PutAction, PutRecord};
use super::staging::{CHUNK_BYTES, StagingSlots};
use crate::error::{Error, Result};
use crate::mem::WindowMemory;

struct Incoming {
    record: PutRecord,
    /// Absent if it has no data.
    window: Option<Arc<WindowMemory>>,
    buffer: Option<PutBuffer>,
}

impl Incoming {
    /// Whether the transport must not write this while `earlier` is on its way. Chunks may take
    /// different streams or rails.
    fn must_follow(&self, earlier: &Self) -> bool {
        let Some((own, other)) = self.window.as_ref().zip(earlier.window.as_ref()) else {
            return false;
        };
        let range = |window: &WindowMemory, record: PutRecord| {
            let start = window.origin + record.target.offset;
            (start, start + record.bytes)
        };
        let (ours, theirs) = (range(own, self.record), range(other, earlier.record));
        own.is_strict || (ours.0 < theirs.1 && theirs.0 < ours.1)
    }
}

#[derive(Default)]
pub struct PutReceiver {
    /// The receives of the first `posted` are in the pipe, if they have data.
    announced: VecDeque<Incoming>,
    posted: usize,
    /// Whether the receive of the next records is in the pipe, after all those.
    awaits_records: bool,
}

impl PutReceiver {
    /// `answer` gets the actions that involve the link in the other direction.
    pub fn advance(
        &mut self,
        context: &PutContext,
        (connection, staging): (&mut PutConnection, &mut StagingSlots),
        mut answer: impl FnMut(PutAction) -> Result<()>,
    ) -> Moved {
        let (peer, mut moved) = (connection.link.0, false);
        let refuse = |why: Error| {
            PutFault::Fatal(why.within(format_args!("a put from {}", context.health.who(peer))))
        };
        while self.posted > 0 {
            let Incoming { record, window, buffer } = &self.announced[0];
            if let Some((window, buffer)) = window.as_ref().zip(buffer.as_ref()) {
                let Some(bytes) = connection.pipe.poll().map_err(PutFault::Link)? else { break };
                if bytes as u64 != record.bytes {
                    return Err(refuse(Error::internal("a chunk is shorter than announced")));
                }
                if let &PutBuffer::Staged(slot) = buffer {
                    let target = window.start + record.target.offset;
                    context
                        .copier
                        .copy(target, staging.place(slot, bytes), false)
                        .map_err(refuse)?;
                }
                connection.release(buffer, staging);
            }
            match record.then {
                PutAction::Signal(signal) => raise(context, peer, signal),
                other => answer(other),
            }
            .map_err(refuse)?;
            self.announced.pop_front();
            (self.posted, moved) = (self.posted - 1, true);
        }
        if self.awaits_records
            && self.announced.is_empty()
            && let Some(bytes) = connection.pipe.poll().map_err(PutFault::Link)?
        {
            for record in record::read(connection.message(0), bytes).map_err(refuse)? {
                let window = check(context, record).map_err(refuse)?;
                self.announced.push_back(Incoming { record, window, buffer: None });
            }
            (self.awaits_records, moved) = (false, true);
        }
        Ok(self.post(connection, staging).map_err(PutFault::Link)? || moved)
    }

    fn post(&mut self, connection: &mut PutConnection, staging: &mut StagingSlots) -> Result<bool> {
        let before = self.posted;
        while let Some(next) = self.announced.get(self.posted) {
            let PutRecord { target: WindowPlace { offset, .. }, bytes, .. } = next.record;
            if let Some(window) = next.window.clone() {
                let buffer = if connection.reaches(&window, offset, bytes) {
                    let mut earlier = self.announced.iter().take(self.posted);
                    let must_wait = earlier.any(|earlier| next.must_follow(earlier));
                    (!must_wait).then_some(PutBuffer::Window(window, offset))
                } else {
                    connection.take_slot(staging).map(PutBuffer::Staged)
                };
                let Some(buffer) = buffer else { break };
                if !connection.post(&buffer, bytes as usize)? {
                    connection.release(&buffer, staging);
                    break;
                }
                self.announced[self.posted].buffer = Some(buffer);
            }
            self.posted += 1;
        }
        if self.posted == self.announced.len() && !self.awaits_records {
            self.awaits_records = connection.post(&PutBuffer::Records(0), 8 * MESSAGE_WORDS)?;
        }
        Ok(self.posted != before)
    }
}

fn check(context: &PutContext, record: PutRecord) -> Result<Option<Arc<WindowMemory>>> {
    match record.bytes {
        0 => Ok(None),
        bytes if bytes > CHUNK_BYTES as u64 => Err(Error::internal("a chunk is too long")),
        bytes => context.data_at(context.health.rank, record.target, bytes).map(Some),
    }
}

fn raise(context: &PutContext, peer: usize, signal: PutSignal) -> Result<()> {
    let (health, area) = (&context.health, &context.health.signals);
    match signal {
        PutSignal::None => return Ok(()),
        PutSignal::Count(slot) if slot as usize >= area.shape.slots() => {
            return Err(Error::internal(format!("there is no signal {slot}")));
        }
        PutSignal::Count(slot) => {
            area.word(area.arrived(peer, slot)).fetch_add(1, Release);
        }
        PutSignal::Add { place, value } => add(context, place, value)?,
    }
    health.count_signal(peer, false);
    Ok(())
}

fn add(context: &PutContext, place: WindowPlace, value: u64) -> Result<()> {
    let window = context.signal_at(context.health.rank, place)?;
    if let Some(mapping) = &window.on_host {
        mapping.words()[place.offset as usize / 8].fetch_add(value, Release);
        return Ok(());
    }
    let (address, mut word) = (window.start + place.offset, [0; 8]);
    context.health.while_copying(|| {
        context.device.download(&mut word, address)?;
        fence(Release);
        context.device.upload(address, &u64::from_ne_bytes(word).wrapping_add(value).to_ne_bytes())
    })
}
