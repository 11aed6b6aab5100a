//! The frame numbers that let a control connection resume on a new socket. It does no I/O.
//!
//! Numbers rise from 1 over all of a process's connections, so an end that has forgotten a
//! connection can start it again with one that has not.

use std::collections::VecDeque;

#[derive(Default)]
pub struct FrameSequence {
    /// Encoded frames, with their numbers.
    unacknowledged: VecDeque<(u64, Vec<u8>)>,
    /// How many of those are on the present socket.
    written: usize,
    /// The last number that came in, or 0 if the peer can repeat nothing.
    received: u64,
    acknowledged: u64,
}

impl FrameSequence {
    pub fn add(&mut self, number: u64, frame: Vec<u8>) {
        self.unacknowledged.push_back((number, frame));
    }

    /// Begins on a new socket, and gives the number to acknowledge on it first.
    pub fn restart(&mut self) -> u64 {
        (self.written, self.acknowledged) = (0, self.received);
        self.received
    }

    pub fn take_unwritten(&mut self) -> impl Iterator<Item = &[u8]> {
        let first = std::mem::replace(&mut self.written, self.unacknowledged.len());
        self.unacknowledged.range(first..).map(|(_, frame)| &frame[..])
    }

    /// Drops the frames up to `number`, and says whether there were any.
    pub fn acknowledge(&mut self, number: u64) -> bool {
        let count = self.unacknowledged.partition_point(|frame| frame.0 <= number);
        self.unacknowledged.drain(..count);
        self.written = self.written.saturating_sub(count);
        count > 0
    }

    /// Says whether the frame is new.
    pub fn receive(&mut self, number: u64) -> bool {
        let is_new = number > self.received;
        self.received = self.received.max(number);
        is_new
    }

    pub fn take_acknowledgement(&mut self) -> Option<u64> {
        let before = std::mem::replace(&mut self.acknowledged, self.received);
        (before < self.received).then_some(self.received)
    }

    /// The peer has had all its acknowledgements.
    pub fn forget_received(&mut self) {
        (self.received, self.acknowledged) = (0, 0);
    }

    pub fn has_frames_in_flight(&self) -> bool {
        self.written > 0
    }

    pub fn is_delivered(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    /// Whether it can be dropped with no frame lost or taken twice.
    pub fn is_settled(&self) -> bool {
        self.is_delivered() && self.received == 0
    }
}
