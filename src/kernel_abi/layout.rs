//! Where things lie in the memory of a rank and of its links.

use zerocopy::{Immutable, IntoBytes};

use super::{Address, MAX_CHANNELS, MAX_LINKS, SLOTS};

/// A rank reads its inbox and writes its outbox, which is the peer's inbox.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct Link {
    pub inbox: Address,
    pub outbox: Address,
    /// A register to write between the data and the counter, or 0.
    pub flush: Address,
}

/// The start of a rank's private device state. Its tallies and the channels' counters follow.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub struct DeviceComm {
    pub status: Address,
    pub halted: u64,
    pub links: [Link; MAX_LINKS],
}

/// The counts of what the kernels have begun: direct calls, transfers, and collectives on each
/// channel.
pub const TALLY_WORDS: usize = 2 + MAX_CHANNELS as usize;

/// The sizes from which every offset in an inbox follows. `rank` and `ranks` count the ranks
/// that are local to each other; the rest is the same in the whole communicator.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct Geometry {
    pub rank: u32,
    pub ranks: u32,
    pub channels: u32,
    /// The largest chunk of the LL protocol.
    pub ll_buffer_payload: u32,
    /// By `Traffic`.
    pub slot_bytes: [u32; 2],
}

/// Each channel of an inbox starts with a control block for each kind of traffic.
pub const CONTROL_BYTES: u64 = 256;
/// The counters in a control block.
pub const CONTROL_COUNTERS_AT: [u64; 2] = [0, 128];
/// A word of the first control block that the kernels leave alone.
pub const PROBE_AT: u64 = 192;
const LL_BUFFER_HEADER_BYTES: u64 = 128;

impl Geometry {
    pub fn channel_bytes(&self) -> u64 {
        let ll_buffer = LL_BUFFER_HEADER_BYTES + 4 * u64::from(self.ll_buffer_payload);
        let slots = u64::from(SLOTS * (self.slot_bytes[0] + self.slot_bytes[1]));
        2 * CONTROL_BYTES + 2 * ll_buffer + slots
    }

    /// All that one peer writes for this rank, in whole pages of any size in use.
    pub fn inbox_bytes(&self) -> u64 {
        (u64::from(self.channels) * self.channel_bytes()).next_multiple_of(64 << 10)
    }

    /// Counters that follow the tallies.
    pub fn counter_words(&self) -> usize {
        (self.channels * (1 + 4 * self.ranks)) as usize
    }
}

/// Word numbers in the control block of a remote link's channel.
pub mod remote_control {
    pub const POSTED: usize = 0;
    /// The length of the chunk in each slot.
    pub const LENGTHS: usize = 2;
    pub const FREED: usize = 16;
    /// Set once nothing more will cross.
    pub const BROKEN: usize = 17;
    /// The proxy's own: how many chunks have reached the process, once their sender has left.
    pub const LANDED: usize = 24;
}

/// The sizes of one direction of a remote link.
#[derive(Clone, Copy, Debug)]
pub struct RemoteGeometry {
    pub channels: u32,
    pub slot_bytes: u32,
}

impl RemoteGeometry {
    /// A message is a header of this size, then a chunk.
    pub const HEADER_BYTES: u64 = 128;

    pub fn control_bytes(&self) -> u64 {
        u64::from(self.channels) * CONTROL_BYTES
    }

    pub fn message_bytes(&self) -> u64 {
        Self::HEADER_BYTES + u64::from(self.slot_bytes)
    }

    pub fn channel_bytes(&self) -> u64 {
        u64::from(SLOTS) * self.message_bytes()
    }
}

const _: () = assert!(size_of::<DeviceComm>() + 8 * TALLY_WORDS == 2080);
