//! Sizes and offsets that follow from the generated declarations.

use std::mem::offset_of;

use super::generated::*;

pub const ARGUMENT_WORDS: usize = ARGUMENT_BYTES as usize / 8;
pub const CALL_COUNT_WORDS: usize = size_of::<CallCounts>() / 8;
/// From the start of a rank's device state: the word that has every launch tell of its end.
pub const REPORTS_ENDS_AT: u64 =
    (size_of::<DeviceComm>() + offset_of!(CallCounts, reports_ends)) as u64;
pub const CONTROL_COUNTERS_AT: [u64; 2] = [POSTED_AT, FREED_AT];
/// Where init writes across a local link, to see that it arrives.
pub const PROBE_AT: u64 = HOST_WORD_AT;

/// Word numbers in [`SingleArguments`].
pub mod single {
    use std::mem::offset_of;

    use crate::kernel_abi::generated::SingleArguments;

    pub const PATTERN: usize = offset_of!(SingleArguments, pattern) / 8;
    pub const COLLECTIVE: usize = offset_of!(SingleArguments, collective) / 8;
    pub const P2P_OPS: usize = offset_of!(SingleArguments, p2p_ops) / 8;
    pub const WORDS: usize = size_of::<SingleArguments>() / 8;
}

/// Word numbers in `ShortDirectArguments`.
pub mod short_direct {
    use std::mem::offset_of;

    use crate::kernel_abi::generated::ShortDirectArguments;

    pub const OP: usize = offset_of!(ShortDirectArguments, op) / 8;
}

/// Word numbers in [`ShortRemoteArguments`].
pub mod short_remote {
    use std::mem::offset_of;

    use crate::kernel_abi::generated::ShortRemoteArguments;

    pub const MESSAGES: usize = offset_of!(ShortRemoteArguments, messages) / 8;
    pub const ENDS: usize = offset_of!(ShortRemoteArguments, ends) / 8;
    pub const WORDS: usize = size_of::<ShortRemoteArguments>() / 8;
}

/// Word numbers in the control block of a remote link's channel.
pub mod remote_control {
    use crate::kernel_abi::generated::*;

    pub const POSTED: usize = POSTED_AT as usize / 8;
    /// The length of the chunk in each slot.
    pub const LENGTHS: usize = HEADERS_AT as usize / 8;
    pub const FREED: usize = FREED_AT as usize / 8;
    pub const BROKEN: usize = BROKEN_AT as usize / 8;
    pub const WITHDRAWN: usize = WITHDRAWN_AT as usize / 8;
    pub const EXPOSED: usize = EXPOSED_AT as usize / 8;
    pub const LATEST_LAUNCH: usize = LATEST_LAUNCH_AT as usize / 8;
    /// Once the sender has left, the proxy counts here the chunks that reached this process.
    pub const LANDED: usize = HOST_WORD_AT as usize / 8;
}

/// The words of [`CallCounts`] before any call.
pub fn first_counts(first_sequence: u64) -> [u64; CALL_COUNT_WORDS] {
    let mut words = [first_sequence; CALL_COUNT_WORDS];
    let arrivals = first_sequence - first_sequence % u64::from(MAX_CHANNEL_BLOCKS);
    words[offset_of!(CallCounts, arrivals) / 8..].fill(arrivals);
    words[offset_of!(CallCounts, reports_ends) / 8..].fill(0);
    words
}

/// One direction of one peer.
pub fn port(peer: usize, sending: bool) -> u16 {
    2 * peer as u16 + u16::from(sending)
}

impl Reduction {
    /// Whether the kernels without `kWithAnyRedOp` can do it: a copy, or a sum of the usual floats.
    pub fn is_common(&self) -> bool {
        let is_usual = matches!(self.format, Format::F32 | Format::F16 | Format::Bf16);
        self.op == RedOp::Copy || (self.op == RedOp::Sum && is_usual)
    }
}

impl CollectiveOp {
    /// What a kernel needs to run it.
    pub fn features(&self) -> u32 {
        let protocol = if self.protocol == Protocol::Ll { WITH_LL } else { WITH_SIMPLE };
        let access = if self.access == Access::Registered { WITH_DIRECT } else { 0 };
        let schedule = if self.step_count == 0 { WITH_SCHEDULE } else { 0 };
        protocol | access | schedule | if self.reduction.is_common() { 0 } else { WITH_ANY_RED_OP }
    }
}

impl P2pOp {
    pub fn peer(&self) -> usize {
        usize::from(self.port / 2)
    }

    pub fn is_send(&self) -> bool {
        self.port % 2 == 1
    }
}

impl Geometry {
    /// Of a channel that has both FIFOs.
    pub fn channel_bytes(&self) -> u64 {
        let ll_buffer = LL_BUFFER_HEADER_BYTES + 4 * u64::from(self.ll_buffer_payload);
        let slots = u64::from(SLOTS * (self.slot_bytes[0] + self.slot_bytes[1]));
        2 * CONTROL_BYTES + 2 * ll_buffer + slots
    }

    /// How many channels have a FIFO for sends and receives.
    pub fn p2p_fifos(&self) -> u32 {
        self.channels.min(self.p2p_channels)
    }

    /// Where a channel begins in an inbox, as in `Block::channel_at`.
    pub fn channel_at(&self, channel: u32) -> u64 {
        let p2p_fifo = u64::from(SLOTS * self.slot_bytes[Traffic::P2p as usize]);
        let without = u64::from(channel.saturating_sub(self.p2p_channels));
        u64::from(channel) * self.channel_bytes() - without * p2p_fifo
    }

    /// All that one peer writes for this rank, in whole pages of any size in use.
    pub fn inbox_bytes(&self) -> u64 {
        self.channel_at(self.channels).next_multiple_of(64 << 10)
    }

    /// The channels' counters, which follow [`CallCounts`].
    pub fn counter_words(&self) -> usize {
        (self.channels * (1 + 4 * self.ranks)) as usize
    }
}

/// The sizes of one direction of a remote link.
#[derive(Clone, Copy, Debug)]
pub struct RemoteGeometry {
    pub channels: u32,
    pub slot_bytes: u32,
}

impl RemoteGeometry {
    /// A message is a header of this size, then a chunk.
    pub const HEADER_BYTES: u64 = REMOTE_HEADER_BYTES;

    pub fn control_bytes(&self) -> u64 {
        u64::from(self.channels) * CONTROL_BYTES
    }

    pub fn message_bytes(&self) -> u64 {
        Self::HEADER_BYTES + u64::from(self.slot_bytes)
    }

    pub fn channel_bytes(&self) -> u64 {
        u64::from(SLOTS) * self.message_bytes()
    }

    pub fn link_bytes(&self) -> u64 {
        u64::from(self.channels) * self.channel_bytes()
    }
}
