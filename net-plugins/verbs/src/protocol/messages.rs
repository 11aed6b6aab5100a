//! What the two ends say to each other. `opening::VERSION` covers these formats.

use serde::{Deserialize, Serialize};

pub const MAX_RAILS: usize = 4;
/// Messages in flight on a connection.
pub const WINDOW: usize = 32;
/// A write names its message by a tag, which is the sequence number modulo this.
pub const TAGS: usize = 4 * WINDOW;
/// Just below a wrap of the tags and of 32 bits, so that every connection crosses both at once.
pub const FIRST_SEQUENCE: u64 = (1 << 32) - 5;

pub fn tag_of(sequence: u64) -> u8 {
    (sequence % TAGS as u64) as u8
}

/// The index of the message with this tag in a window that begins at `base`. A window is narrower
/// than the tags, so the answer is unique.
pub fn window_index(base: u64, tag: u8) -> usize {
    usize::from(tag.wrapping_sub(base as u8)) % TAGS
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
