//! What the state machine asks of a network, and the events that it gets back.

use super::messages::{ControlMessage, Grant, MAX_RAILS, Signal};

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
        tag: u8,
        bytes: u32,
    },
    Written {
        tag: u8,
    },
    ReadBack {
        flush: u32,
    },
    Received(Signal),
    /// A part of a message has been written or has arrived, and others are to come.
    Partial,
    /// The peer has acknowledged a signal.
    Signalled,
    Failed(String),
    /// The last event of a halted rail: nothing more can land through it.
    Drained,
}

/// What the machine needs of a network. Work that cannot be started ends in [`Event::Failed`].
pub trait RailIo {
    /// Makes this end of a rail, and gives its address. With the peer's, it connects first, so that
    /// the address can say what the two have agreed on.
    fn open(&mut self, rail: usize, peer: Option<&[u8]>) -> Result<Vec<u8>, String>;
    fn connect(&mut self, rail: usize, peer: &[u8]);
    fn halt(&mut self, rail: usize);
    fn poll(&mut self, rail: usize) -> Option<Event>;
    fn signal(&mut self, rail: usize, signal: Signal);
    fn write(&mut self, rail: usize, tag: u8, source: Span, grant: &Grant);
    /// Ends once all that the rail's device has written to `span` is in the GPU's memory.
    fn read_back(&mut self, rail: usize, flush: u32, span: Span);
    fn remote_keys(&self, span: Span) -> [u32; MAX_RAILS];
    /// Sends on the side channel, which keeps order but may stall or end.
    fn send_control(&mut self, control: ControlMessage);
    fn log(&mut self, level: oxccl_net::Level, message: &str);
}
