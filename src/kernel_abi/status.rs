//! Word numbers in the status page, the values of `FAULT`, and how to read the words.

pub const STOP: usize = 0;
pub const GONE: usize = 1;
pub const FAULT: usize = 2;
pub const FAULT_PEER: usize = 3;
pub const OUR_SIGNATURE: usize = 4;
pub const THEIR_SIGNATURE: usize = 5;

/// The number of the latest collective that a kernel began.
pub const COLLECTIVES_BEGUN: usize = 6;
/// Counts the launches whose sends and receives a kernel began.
pub const TRANSFERS_BEGUN: usize = 7;
/// A [`Wait`] and its signature for collectives, then the same for transfers.
/// A thread that has waited a while writes them again and again, and never clears them.
pub const WAITS: usize = 8;
/// Counts the collectives that ran with no staging.
pub const DIRECT_CALLS: usize = 12;
/// A word for collectives and one for transfers, which change now and then while a long one gets on.
pub const PROGRESS: usize = 13;
/// Collective `n` writes its signature, and that xor `n`, to pair `n % RECENT_CALLS`.
pub const RECENT: usize = 16;
pub const RECENT_CALLS: usize = 64;
/// The host's own words may begin here.
pub const KERNEL_WORDS: usize = RECENT + 2 * RECENT_CALLS;

pub const NO_FAULT: u64 = 0;
pub const PEER_GONE: u64 = 1;
pub const MISMATCH: u64 = 2;
/// Also what `DeviceComm::halted` holds while the links are gone.
pub const SUSPENDED: u64 = 3;
/// The peer sent this for another collective of the same signature.
pub const OUT_OF_STEP: u64 = 5;
// Any other fault is damage: `THEIR_SIGNATURE` has a control word that no peer would write.

/// How a kernel names a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// By its place among the ranks that share memory with this one.
    Local(usize),
    /// By its rank.
    Remote(usize),
}

impl Peer {
    pub fn from_code(code: u64) -> Self {
        let code = code as u16 as usize;
        code.checked_sub(super::MAX_LINKS).map_or(Self::Local(code), Self::Remote)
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
}
