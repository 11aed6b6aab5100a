//! What the host and the kernels both read: the Rust view of `kernels-hip/abi.h`.

#![forbid(unsafe_code)]

mod layout;
mod route;
pub mod status;

use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes};

pub use layout::*;
pub use route::*;
pub use status::{Peer, Wait};

/// An address that a kernel can use.
pub type Address = u64;

/// As many as a signature can name.
pub const MAX_RANKS: usize = 1 << 14;
/// Ranks that share memory are local to each other; all others are remote, and reached by the
/// network. This bounds the local ranks together with the remote ones that one collective uses.
pub const MAX_LINKS: usize = 64;
pub const MAX_CHANNELS: u32 = 64;
/// Slots in a FIFO.
pub const SLOTS: u32 = 4;
pub const MAX_TEMPLATE_STEPS: usize = 3;
/// Ports times channels that one block can serve in transfers.
pub const MAX_QUEUES: u32 = 256;
/// Words of payload that fit in a kernel's arguments.
pub const ARGUMENT_WORDS: usize = 500;
/// Transfers that one launch of the small kernel can run.
pub const LONE_TRANSFERS: usize = 4;
/// Threads in a block, at most.
pub const BLOCK_THREADS: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Shape {
    /// Reduces all sources of this rank's part in rank order, and writes every destination.
    Fused,
    /// Copies each named peer's part, to that peer or from it.
    PerPeer,
    /// Adds this rank's input to accumulators that travel unrounded.
    Chained,
}

/// A set of ranks that never includes the one that runs the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Peers {
    Nobody,
    Root,
    NonRoots,
    All,
}

/// Where a part lies in a user buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Place {
    Nowhere,
    /// The buffer holds that part alone.
    Flat,
    /// The buffer holds every rank's part.
    Part,
    /// No buffer: the input is all zeros.
    Zeros,
}

/// One step of a template. What a step sends at one stage is received at the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(C)]
pub struct TemplateStep {
    pub shape: Shape,
    pub stage: u8,
    pub from: Peers,
    pub to: Peers,
    pub input: Place,
    pub output: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes, Serialize, Deserialize)]
#[repr(u8)]
pub enum Protocol {
    Ll,
    Simple,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Format {
    Int8,
    Int32,
    Int64,
    F16,
    Bf16,
    F32,
    F64,
    E4m3,
    E5m2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum RedOp {
    Copy,
    Sum,
    Product,
    Least,
}

/// What `Collective::operand` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Operand {
    /// Accumulator bits that all ranks share.
    Common,
    /// This rank's own element.
    OwnValue,
    /// The address of this rank's own element.
    OwnPointer,
}

#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct Reduction {
    pub format: Format,
    pub op: RedOp,
    pub operand: Operand,
    pub unused: u8,
    /// An integer sum is divided by this many ranks, negated for a signed type; 0 for none.
    pub divisor: i16,
}

/// Whether a call may run on the ranks' own buffers, and whether this rank offers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Access {
    /// No rank asks.
    Staged,
    Unregistered,
    Registered,
    /// The descriptor that takes the staged one's place if all ranks offer.
    Direct,
}

/// A rank's buffers, at the addresses that one peer has for them.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct View {
    pub input: Address,
    pub output: Address,
}

/// Part `p` begins at `p * stride`, and ends after `part_bytes` or at `total_bytes`.
/// The channels take its chunks in turn.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct Collective {
    pub input: Address,
    pub output: Address,
    pub part_bytes: u64,
    pub stride: u64,
    pub total_bytes: u64,
    pub operand: u64,
    pub signature: u64,
    pub chunk_bytes: u32,
    /// 0 to run the steps. Otherwise 1 more than the bytes from the end of the task's list to the
    /// [`ScheduleHeader`] that runs in their place; or, with an offer, to the direct descriptor and
    /// the [`View`] for each rank.
    pub appendix: u32,
    pub reduction: Reduction,
    pub protocol: Protocol,
    pub channels: u8,
    pub root: u8,
    pub step_count: u8,
    pub steps: [TemplateStep; MAX_TEMPLATE_STEPS],
    /// Ticks by which each stage runs behind the one before, on FIFOs: 0 or 1.
    pub lag: u8,
    pub access: Access,
    pub unused: [u8; 2],
}

/// A send, a receive, or on a rank's own port a local copy.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct P2pOp {
    pub source: Address,
    pub target: Address,
    pub bytes: u64,
    pub signature: u64,
    pub chunk_bytes: u32,
    pub port: u16,
    pub first_channel: u8,
    pub channels: u8,
}

/// One direction of one peer.
pub fn port(peer: usize, sending: bool) -> u16 {
    2 * peer as u16 + u16::from(sending)
}

impl P2pOp {
    pub fn peer(&self) -> usize {
        usize::from(self.port / 2)
    }

    pub fn is_send(&self) -> bool {
        self.port % 2 == 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u32)]
pub enum Traffic {
    Collectives,
    P2p,
}

/// One kind of one rank's traffic in a launch.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct Task {
    pub device_comm: Address,
    pub geometry: Geometry,
    pub traffic: Traffic,
    /// Bytes from the first task to this one's operations.
    pub offset: u32,
    pub count: u32,
    pub blocks: u32,
    /// For remote transfers: how many [`RemoteEnd`]s follow the list, one for each of its ports.
    pub remote_ports: u32,
    /// 1 in the first of a rank's tasks with transfers.
    pub counts_launch: u32,
}

/// Which form of `kernels-hip/exec/one_shot.h` runs a call that is launched alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum Shortcut {
    #[default]
    None,
    AllReduce,
    Pattern,
}

/// A call of one round. Both sets may hold this rank, whose word then goes from input to output.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct Pattern {
    pub shortcut: Shortcut,
    pub to: u8,
    pub from: u8,
    pub unused: [u8; 5],
    /// From one rank's part to the next.
    pub input_stride: u64,
    pub output_stride: u64,
}

/// Word numbers in the small kernel's arguments: a task, then a collective or a few transfers.
pub mod single {
    use super::{Collective, LONE_TRANSFERS, P2pOp, Pattern, Task};

    pub const PATTERN: usize = size_of::<Task>() / 8;
    pub const COLLECTIVE: usize = PATTERN + size_of::<Pattern>() / 8;
    pub const TRANSFERS: usize = COLLECTIVE + size_of::<Collective>() / 8;
    pub const WORDS: usize = TRANSFERS + LONE_TRANSFERS * size_of::<P2pOp>() / 8;
}

/// Adds `addend` to `sum`, element by element.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct AddArguments {
    pub sum: Address,
    pub addend: Address,
    pub bytes: u64,
    /// 1, as the accumulator's bits.
    pub one: u64,
    pub format: Format,
    pub unused: [u8; 3],
    pub blocks: u32,
}

const _: () = {
    assert!(size_of::<Collective>() == 96 && size_of::<P2pOp>() == 40);
    assert!(size_of::<Task>() == 56);
};
