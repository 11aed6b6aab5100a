//! Ordered messages over rails that may fail, as a state machine with no I/O and no clock.
//!
//! The receiver grants a buffer for each message, and the sender fills it with one write with
//! immediate. When a rail fails, the sender cannot tell a lost write from a lost acknowledgement,
//! and a write may yet be on its way. So it repeats nothing until the receiver has halted its end
//! of the rail, drained it, and said what arrived. That exchange runs on the other rails and on the
//! side channel at once. A rail returns as a new generation, arranged on the side channel.

#![forbid(unsafe_code)]

mod end;
mod messages;
mod rails;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

pub use end::{End, Limits, Role, Ticket};
pub use messages::{Grant, LONGEST_SIGNAL, Note, Signal};

pub const MAX_RAILS: usize = 4;
/// Messages in flight on a connection.
pub const WINDOW: usize = 32;
/// Just below the immediate's wrap, so that every connection crosses it at once.
pub const FIRST_SEQUENCE: u64 = (1 << 32) - 5;

/// Part of a local registration.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub region: usize,
    pub address: u64,
    pub bytes: u32,
}

#[derive(Debug)]
pub enum Event {
    Arrived {
        immediate: u32,
        bytes: u32,
    },
    Written {
        immediate: u32,
    },
    ReadBack {
        flush: u32,
    },
    Heard(Signal),
    /// The peer has acknowledged a signal.
    Signalled,
    Failed(String),
    /// The last event of a halted rail: nothing more can land through it.
    Drained,
}

/// What the machine needs of a network. Work that cannot be started ends in [`Event::Failed`].
pub trait Wire {
    /// Makes this end of a rail, and gives its address.
    fn open(&mut self, rail: usize) -> Result<Vec<u8>, String>;
    fn connect(&mut self, rail: usize, peer: &[u8]);
    fn halt(&mut self, rail: usize);
    fn poll(&mut self, rail: usize) -> Option<Event>;
    fn signal(&mut self, rail: usize, signal: Signal);
    fn write(&mut self, rail: usize, immediate: u32, source: Span, grant: &Grant);
    /// Reads a byte of `span` through the rail's own device.
    fn read_back(&mut self, rail: usize, flush: u32, span: Span);
    fn remote_keys(&self, span: Span) -> [u32; MAX_RAILS];
    /// Sends on the side channel, which keeps order but may stall or end.
    fn tell(&mut self, note: Note);
    fn log(&mut self, level: oxccl_net::Level, message: &str);
}

/// Where in a window that begins at `base` the message with this immediate is. The window is far
/// narrower than 2^32, so the answer is unique, and an old message falls outside it.
fn window_index(base: u64, immediate: u32) -> usize {
    immediate.wrapping_sub(base as u32) as usize
}
