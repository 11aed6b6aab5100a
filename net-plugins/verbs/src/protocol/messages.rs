//! What the two ends say to each other. `opening::VERSION` covers these formats.

use serde::{Deserialize, Serialize};

pub const MAX_RAILS: usize = 4;
/// Messages in flight on a connection.
pub const WINDOW: usize = 32;
/// Just below the immediate's wrap, so that every connection crosses it at once.
pub const FIRST_SEQUENCE: u64 = (1 << 32) - 5;

/// The index of the message with this immediate in a window that begins at `base`. A window is far
/// narrower than 2^32, so the answer is unique, and an old message falls outside it.
pub fn window_index(base: u64, immediate: u32) -> usize {
    immediate.wrapping_sub(base as u32) as usize
}

/// The encoded size of a signal whose numbers are all at their longest.
pub const LONGEST_SIGNAL: usize = 64;

/// The receiver's permission to write one message, and where to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub sequence: u64,
    pub address: u64,
    pub bytes: u32,
    pub keys: [u32; MAX_RAILS],
}

/// A rail, and how many times it has been opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailId {
    pub rail: usize,
    pub generation: u64,
}

/// Every message before `base` has arrived, and those after it whose bits are set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Arrivals {
    pub base: u64,
    pub bits: u64,
}

impl Arrivals {
    pub fn include(self, sequence: u64) -> bool {
        sequence.checked_sub(self.base).is_none_or(|bit| bit < 64 && self.bits >> bit & 1 == 1)
    }
}

/// Travels on a rail. Any may come twice, or late.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Signal {
    Probe,
    Grant(Grant),
    /// The sender has stopped using the rail.
    Closed(RailId),
    /// Nothing more will land through the rail.
    Fenced(RailId, Arrivals),
}

/// Travels on the side channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    Offer(RailId, Vec<u8>),
    Answer(RailId, Result<Vec<u8>, String>),
    Signal(Signal),
    /// With the error, if one is the cause.
    Disconnect(Arrivals, Option<String>),
}

impl ControlMessage {
    /// The rail that it asks to be connected, and to where.
    pub fn address(&self) -> Option<(usize, &[u8])> {
        match self {
            Self::Offer(rail_id, peer) | Self::Answer(rail_id, Ok(peer)) => {
                Some((rail_id.rail, peer))
            }
            _ => None,
        }
    }
}
