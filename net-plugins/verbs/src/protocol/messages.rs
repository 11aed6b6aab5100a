//! What the two ends say to each other. `opening::VERSION` covers these formats.

use serde::{Deserialize, Serialize};

use super::MAX_RAILS;

/// Of the encoding, with every number at its longest.
pub const LONGEST_SIGNAL: usize = 64;

/// Leave to write one message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub sequence: u64,
    pub address: u64,
    pub bytes: u32,
    pub keys: [u32; MAX_RAILS],
}

/// One life of one rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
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
    /// The sender has given the route up.
    Closed(Route),
    /// Nothing more will land by the route.
    Fenced(Route, Arrivals),
}

/// Travels on the side channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Offer(Route, Vec<u8>),
    Answer(Route, Result<Vec<u8>, String>),
    Signal(Signal),
    /// With the error, if one is the cause.
    Farewell(Arrivals, Option<String>),
}

impl Note {
    /// The rail that it asks to be connected, and to where.
    pub fn address(&self) -> Option<(usize, &[u8])> {
        match self {
            Self::Offer(route, peer) | Self::Answer(route, Ok(peer)) => Some((route.rail, peer)),
            _ => None,
        }
    }
}
