//! Word numbers in the status page, the values of `FAULT`, and how to read the words.

use std::mem::offset_of;

pub use super::generated::RECENT_CALLS;
use super::generated::{CallEntry, CopyState, FaultKind, GATES_IN_WORD, MAX_LINKS, Status};

pub const STOP: usize = offset_of!(Status, stop) / 8;
pub const GONE: usize = offset_of!(Status, gone) / 8;
pub const FAULT: usize = offset_of!(Status, fault) / 8;
pub const FAULT_PEER: usize = offset_of!(Status, fault_peer) / 8;
pub const OUR_SIGNATURE: usize = offset_of!(Status, our_signature) / 8;
pub const THEIR_SIGNATURE: usize = offset_of!(Status, their_signature) / 8;
pub const COLLECTIVES_BEGUN: usize = offset_of!(Status, begun) / 8;
pub const P2P_BEGUN: usize = COLLECTIVES_BEGUN + 1;
pub const WAITS: usize = offset_of!(Status, waits) / 8;
pub const DIRECT_CALLS: usize = offset_of!(Status, direct_calls) / 8;
pub const PROGRESS: usize = offset_of!(Status, progress) / 8;
pub const ENDED: usize = offset_of!(Status, ended) / 8;
pub const TOTALS: usize = offset_of!(Status, totals) / 8;
pub const RECENT: usize = offset_of!(Status, recent) / 8;
pub const ENTRY_WORDS: usize = size_of::<CallEntry>() / 8;
pub const WAITED: usize = offset_of!(Status, waited) / 8;
/// In bytes.
pub const COPY_STATE_AT: u64 = offset_of!(Status, copies) as u64;
/// The host's own words may begin here.
pub const KERNEL_WORDS: usize = size_of::<Status>() / 8;

pub const NO_FAULT: u64 = FaultKind::NoFault as u64;
pub const PEER_GONE: u64 = FaultKind::PeerGone as u64;
pub const MISMATCH: u64 = FaultKind::Mismatch as u64;
pub const SUSPENDED: u64 = FaultKind::Suspended as u64;
pub const OUT_OF_STEP: u64 = FaultKind::OutOfStep as u64;

/// Where a [`CopyState`] has the gates with a local rank, and the bit that opens either in its half
/// of that word.
pub fn gate_of(local_rank: usize) -> (u64, u32) {
    let (word, byte) = (local_rank / GATES_IN_WORD as usize, local_rank % GATES_IN_WORD as usize);
    ((offset_of!(CopyState, gates) + 8 * word) as u64, 1 << (8 * byte))
}

/// How a kernel names a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// By its local rank.
    Local(usize),
    /// By its rank.
    Remote(usize),
}

impl Peer {
    pub fn from_code(code: u64) -> Self {
        let code = code as u16 as usize;
        code.checked_sub(MAX_LINKS).map_or(Self::Local(code), Self::Remote)
    }
}

/// What a kernel's thread waits for. The word is never 0, and stays the same only while one wait
/// lasts: its upper bits hold the channel and the place in the stream of chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait(pub u64);

impl Wait {
    pub fn peer(self) -> Peer {
        Peer::from_code(self.0)
    }

    /// Whether it waits for room to send, and not for data.
    pub fn is_sending(self) -> bool {
        self.0 >> 16 & 1 == 1
    }

    /// Whether it is one of `exec/pooled.h`.
    pub fn is_pooled(self) -> bool {
        self.0 >> 18 & 1 == 1
    }
}
