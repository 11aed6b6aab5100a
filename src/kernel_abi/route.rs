//! Algorithms that no template can express: rings, trees and chains, over local and remote links.

use zerocopy::{Immutable, IntoBytes};

use super::{Address, Place, Shape};

pub const MAX_SCHEDULE_STEPS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum ReducePhase {
    Move,
    /// Reduces its sources, and another hop will reduce the result further.
    Merge,
    Finish,
}

/// A step with its links and buffers spelled out.
///
/// Links are bits: first the local ranks by local rank, then the route's remote links. The hop
/// works on the part at `position`, or with [`Shape::PerPeer`] at `position` plus each link's
/// number.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct ScheduleStep {
    pub from: u64,
    pub to: u64,
    pub input: Address,
    pub output: Address,
    /// Where the buffers' last part ends.
    pub total_bytes: u64,
    pub position: u32,
    pub first_round: u16,
    pub end_round: u16,
    pub stage: u16,
    pub shape: Shape,
    pub phase: ReducePhase,
    pub input_place: Place,
    pub output_place: Place,
    /// How many of the links' chunks are reduced before the input.
    pub own_position: u8,
    /// Whether the input is an earlier hop's result, and so has been scaled.
    pub input_is_merged: bool,
}

/// Each variant's hops follow this, and then a receiving and a sending end for each remote link.
/// Channels take the variants in turn.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct ScheduleHeader {
    /// For each variant, the part at each position, in 16 bits. With 0, positions are parts.
    pub order: Address,
    /// The operand that goes with a partial result.
    pub merged_operand: u64,
    pub parts: u16,
    /// What each round adds to a hop's position, modulo `parts`.
    pub rotation: u16,
    pub rounds: u16,
    pub last_stage: u16,
    /// Two to this power of a channel's chunks go through the rounds together.
    pub interleave_shift: u8,
    /// How many times larger accumulators are than elements.
    pub widening: u8,
    pub variants: u8,
    pub step_count: u8,
    pub remote_links: u32,
}

/// One direction of a remote link. It is all zeros where that direction is not in use.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct RemoteEnd {
    pub control: Address,
    pub slots: Address,
    pub slot_bytes: u32,
    pub rank: u16,
    pub sending: u16,
}

const _: () = assert!(
    size_of::<ScheduleStep>() == 56
        && size_of::<ScheduleHeader>() == 32
        && size_of::<RemoteEnd>() == 24
);
