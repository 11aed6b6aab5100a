//! The buffers and flushes of a receiving end.

use std::collections::VecDeque;

use oxccl_net::{Error, ErrorKind, Result};

use super::io::{RailIo, Span};
use super::messages::{Arrivals, Grant, MAX_RAILS, Signal, WINDOW, window_index};
use super::rails::{Phase, Rails};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReceiveState {
    Posted,
    Granted { rail: usize },
    Filled { bytes: u32 },
    Reported,
}

struct Buffer {
    span: Span,
    state: ReceiveState,
}

/// A read flushes only the writes that came through its own device, so each rail in use needs one.
struct Flush {
    id: u32,
    span: Span,
    owed: [bool; MAX_RAILS],
    reading: [bool; MAX_RAILS],
    failures: u32,
}

impl Flush {
    fn has_ended(&self) -> bool {
        !self.owed.contains(&true) && !self.reading.contains(&true)
    }
}

pub struct Receiver {
    base: u64,
    buffers: VecDeque<Buffer>,
    /// The highest sequence that each rail has brought.
    latest: [Option<u64>; MAX_RAILS],
    flushes: Vec<Flush>,
    next_flush: u32,
}

impl Receiver {
    pub fn new(base: u64) -> Self {
        let buffers = VecDeque::with_capacity(WINDOW);
        Self { base, buffers, latest: [None; MAX_RAILS], flushes: Vec::new(), next_flush: 0 }
    }

    pub fn is_busy(&self) -> bool {
        let empty = |buffer: &Buffer| {
            matches!(buffer.state, ReceiveState::Posted | ReceiveState::Granted { .. })
        };
        self.buffers.iter().any(empty) || !self.flushes.iter().all(Flush::has_ended)
    }

    pub fn post(&mut self, span: Span) -> Option<u64> {
        let count = self.buffers.len();
        (count < WINDOW).then(|| {
            self.buffers.push_back(Buffer { span, state: ReceiveState::Posted });
            self.base + count as u64
        })
    }

    pub fn take(&mut self, sequence: u64) -> Option<u32> {
        let buffer = self.buffers.get_mut(sequence.wrapping_sub(self.base) as usize)?;
        let ReceiveState::Filled { bytes } = buffer.state else { return None };
        buffer.state = ReceiveState::Reported;
        while self.buffers.front().is_some_and(|buffer| buffer.state == ReceiveState::Reported) {
            self.buffers.pop_front();
            self.base += 1;
        }
        Some(bytes)
    }

    pub fn arrived(&mut self, rail: usize, tag: u8, bytes: u32) -> Result<()> {
        let index = window_index(self.base, tag);
        match self.buffers.get_mut(index) {
            Some(Buffer {
                span,
                state: state @ (ReceiveState::Posted | ReceiveState::Granted { .. }),
            }) if bytes <= span.bytes => {
                *state = ReceiveState::Filled { bytes };
                self.latest[rail] = self.latest[rail].max(Some(self.base + index as u64));
                Ok(())
            }
            _ => {
                let text =
                    format!("a message of {bytes} bytes, tagged {tag}, came without a grant");
                Err(Error::new(ErrorKind::Internal, text))
            }
        }
    }

    pub fn arrivals(&self) -> Arrivals {
        let filled = |state| matches!(state, ReceiveState::Filled { .. } | ReceiveState::Reported);
        let bits = self.buffers.iter().rfold(0, |bits, b| bits << 1 | u64::from(filled(b.state)));
        Arrivals { base: self.base, bits }
    }

    /// Covers the last two windows of messages.
    pub fn flush(&mut self, span: Span) -> Option<u32> {
        if self.flushes.len() == 2 * WINDOW {
            return None;
        }
        let recent = |sequence| sequence + 2 * WINDOW as u64 >= self.base;
        let owed = self.latest.map(|latest| latest.is_some_and(recent));
        let id = self.next_flush;
        self.next_flush = id.wrapping_add(1);
        self.flushes.push(Flush { id, span, owed, reading: [false; MAX_RAILS], failures: 0 });
        Some(id)
    }

    pub fn read_back(&mut self, rail: usize, id: u32) {
        if let Some(flush) = self.flushes.iter_mut().find(|flush| flush.id == id) {
            flush.reading[rail] = false;
        }
    }

    pub fn has_flush(&self, id: u32) -> bool {
        self.flushes.iter().any(|flush| flush.id == id)
    }

    pub fn take_flush(&mut self, id: u32) -> Option<u32> {
        let index = self.flushes.iter().position(|flush| flush.id == id && flush.has_ended())?;
        Some(self.flushes.swap_remove(index).span.bytes)
    }

    /// Grants and reads that were on the rail may be lost.
    pub fn forget(&mut self, rail: usize) {
        for buffer in &mut self.buffers {
            if buffer.state == (ReceiveState::Granted { rail }) {
                buffer.state = ReceiveState::Posted;
            }
        }
        for flush in &mut self.flushes {
            if std::mem::take(&mut flush.reading[rail]) {
                (flush.owed[rail], flush.failures) = (true, flush.failures + 1);
            }
        }
    }

    pub fn dispatch(&mut self, io: &mut impl RailIo, rails: &Rails, attempts: u32) -> Result<()> {
        if self.flushes.iter().any(|flush| flush.failures >= attempts) {
            self.flushes.retain(|flush| flush.failures < attempts);
            let text = format!(
                "the read that flushes GPU memory failed {attempts} times on the link {}; set \
                 NCCL_NET_GDR_LEVEL=LOC to stage through host memory",
                rails.describe()
            );
            return Err(Error::new(ErrorKind::System, text));
        }
        let Some(best) = rails.best() else { return Ok(()) };
        for (sequence, buffer) in (self.base..).zip(&mut self.buffers) {
            if buffer.state == ReceiveState::Posted {
                let Span { address, bytes, .. } = buffer.span;
                let keys = io.remote_keys(buffer.span);
                io.signal(best.rail, Signal::Grant(Grant { sequence, address, bytes, keys }));
                buffer.state = ReceiveState::Granted { rail: best.rail };
            }
        }
        for flush in &mut self.flushes {
            for (index, rail) in rails.0.iter().enumerate() {
                // A dead port cannot read, so the best that is left stands in.
                let reader = if rail.phase == Phase::Up { index } else { best.rail };
                if std::mem::take(&mut flush.owed[index]) && !flush.reading[reader] {
                    flush.reading[reader] = true;
                    io.read_back(reader, flush.id, flush.span);
                }
            }
        }
        Ok(())
    }
}
