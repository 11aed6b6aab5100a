//! Moves one channel's chunks between its FIFO and its connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::net_fifo::NetFifo;
use super::plugin::Pipe;
use crate::error::{Error, Result};
use crate::kernel_abi::{RemoteGeometry, SLOTS, remote_control};

pub struct FifoChannel {
    net_fifo: Arc<NetFifo>,
    index: u32,
    pipe: Pipe,
    /// Chunks that were handed to the pipe, and those of them that it has finished.
    started: u64,
    finished: u64,
    first_sequence: u64,
    /// A sender's chunks that the kernel was last seen to have posted, and that the NIC can read.
    posted: u64,
    flushed: u64,
}

impl FifoChannel {
    pub fn new(net_fifo: Arc<NetFifo>, index: u32, pipe: Pipe, first_sequence: u64) -> Self {
        let (started, finished) = (first_sequence, first_sequence);
        Self {
            net_fifo,
            index,
            pipe,
            started,
            finished,
            first_sequence,
            posted: first_sequence,
            flushed: first_sequence,
        }
    }

    pub fn is_full(&self) -> bool {
        let freed = self.net_fifo.control(self.index)[remote_control::FREED].load(Relaxed);
        !self.net_fifo.key.sending && self.finished.wrapping_sub(freed) == u64::from(SLOTS)
    }

    pub fn read_ahead(&mut self) -> bool {
        let landed = self.pipe.read_ahead().max(self.finished.wrapping_sub(self.first_sequence));
        self.net_fifo.control(self.index)[remote_control::LANDED].swap(landed, Relaxed) != landed
    }

    pub fn has_unstarted(&self) -> bool {
        self.posted != self.started
    }

    pub fn is_busy(&self) -> bool {
        self.net_fifo.key.sending && self.posted != self.finished
    }

    pub fn look(&mut self) -> Option<u64> {
        let control = self.net_fifo.control(self.index);
        let posted = control[remote_control::POSTED].load(Acquire);
        let first = std::mem::replace(&mut self.posted, posted);
        (first != posted).then(|| {
            let slot = (first % u64::from(SLOTS)) as usize;
            let length = control[remote_control::LENGTHS + slot].load(Relaxed);
            length.min(self.net_fifo.geometry.slot_bytes.into())
        })
    }

    /// A sender starts only what [`Self::look`] has seen.
    pub fn advance(&mut self, may_start: bool) -> Result<bool> {
        let (control, geometry) = (self.net_fifo.control(self.index), self.net_fifo.geometry);
        let sending = self.net_fifo.key.sending;
        let (kernels, signal, room) = match sending {
            true => (self.posted, remote_control::FREED, 0),
            false => {
                (control[remote_control::FREED].load(Acquire), remote_control::POSTED, SLOTS.into())
            }
        };
        let limit = kernels.wrapping_add(room);
        if limit.wrapping_sub(self.started) > SLOTS.into() {
            return Err(damaged("counter", kernels));
        }
        let before = (self.started, self.finished);
        // Poll before posting: a post fails if the peer has gone, which would hide what arrived.
        while self.finished != self.started && self.pipe.poll()?.is_some() {
            self.finished = self.finished.wrapping_add(1);
            control[signal].store(self.finished, Release);
        }
        if sending && std::mem::replace(&mut self.flushed, limit) != limit {
            self.net_fifo.flush_for_nic();
        }
        while self.started != limit && may_start {
            let slot = (self.started % u64::from(SLOTS)) as usize;
            let longest = geometry.slot_bytes.into();
            let length = if sending {
                control[remote_control::LENGTHS + slot].load(Relaxed)
            } else {
                longest
            };
            if length > longest {
                return Err(damaged("length", length));
            }
            let offset = slot * geometry.message_bytes() as usize;
            if !self.pipe.post(offset, (RemoteGeometry::HEADER_BYTES + length) as usize)? {
                break;
            }
            self.started = self.started.wrapping_add(1);
        }
        Ok(before != (self.started, self.finished))
    }
}

pub fn damaged(what: &str, word: u64) -> Error {
    Error::internal(format_args!(
        "damaged state: a FIFO's {what} holds {word:#x}; if no other code wrote out of bounds"
    ))
}
