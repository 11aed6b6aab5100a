//! One channel of one direction of a remote link, as the proxy sees it.

use std::sync::Arc;

use super::drain_timer::DrainTimer;
use super::fifo_channel::FifoChannel;
use super::net_fifo::NetFifo;
use super::plugin::Pipe;
use super::pooled_channel::PooledChannel;
use crate::algo::Class;
use crate::error::Result;

pub struct Channel {
    pub net_fifo: Arc<NetFifo>,
    pub index: u32,
    kind: ChannelKind,
    /// The peer will take nothing more, though the connection might.
    pub is_refused: bool,
    /// Runs once the peer has gone, while its last chunks may still arrive.
    pub drain: DrainTimer,
    /// The number of the call during which it last moved.
    pub last_call: u64,
}

enum ChannelKind {
    Fifo(FifoChannel),
    Pooled(PooledChannel),
}

impl Channel {
    pub fn new(net_fifo: Arc<NetFifo>, index: u32, pipe: Pipe, first_sequence: u64) -> Self {
        let own = net_fifo.clone();
        let kind = match net_fifo.key.class {
            Class::Pooled => {
                ChannelKind::Pooled(PooledChannel::new(own, index, pipe, first_sequence))
            }
            _ => ChannelKind::Fifo(FifoChannel::new(own, index, pipe, first_sequence)),
        };
        Self {
            net_fifo,
            index,
            kind,
            is_refused: false,
            drain: DrainTimer::default(),
            last_call: 0,
        }
    }

    /// Whether it receives, and nothing more can arrive until this rank's own kernel acts.
    pub fn is_full(&self) -> bool {
        match &self.kind {
            ChannelKind::Fifo(it) => it.is_full(),
            ChannelKind::Pooled(it) => it.is_full(),
        }
    }

    /// Buffers all that a departed peer has sent, so that this rank can receive it however late.
    /// Returns whether more has arrived.
    pub fn read_ahead(&mut self) -> bool {
        match &mut self.kind {
            ChannelKind::Fifo(it) => it.read_ahead(),
            ChannelKind::Pooled(it) => it.read_ahead(),
        }
    }

    /// Whether a kernel has posted a chunk that can never be sent, or has taken its buffers back.
    pub fn is_in_vain(&self) -> bool {
        match &self.kind {
            ChannelKind::Fifo(it) => self.is_refused && it.has_unstarted(),
            ChannelKind::Pooled(it) => (self.is_refused && it.has_unstarted()) || it.is_withdrawn(),
        }
    }

    /// Whether chunks that a kernel has asked for wait, or are on their way.
    pub fn is_busy(&self) -> bool {
        match &self.kind {
            ChannelKind::Fifo(it) => it.is_busy(),
            ChannelKind::Pooled(it) => it.is_busy(),
        }
    }

    /// For a sender: notes what the kernel has posted. Gives the first new chunk's length, if any.
    pub fn look(&mut self) -> Option<u64> {
        match &mut self.kind {
            ChannelKind::Fifo(it) => it.look(),
            ChannelKind::Pooled(it) => it.look(),
        }
    }

    /// Whether anything moved.
    pub fn advance(&mut self) -> Result<bool> {
        match &mut self.kind {
            ChannelKind::Fifo(it) => it.advance(!self.is_refused),
            ChannelKind::Pooled(it) => it.advance(!self.is_refused),
        }
    }
}
