//! Cuts a call into parts and chunks. Nothing here depends on the call's group, because ranks may
//! group the same calls differently.

use super::call::{Call, Operator};
use super::reduction;
use crate::kernel_abi::{self, Access, Address, Peers, Place, Protocol, Shape, TemplateStep};

/// Parts and chunks begin on a cache line of their buffer.
pub const LINE_BYTES: u64 = 128;
/// The least that is worth another block.
pub const SIMPLE_GRAIN: u64 = 4 << 10;
pub const P2P_GRAIN: u64 = 16 << 10;
/// The same for a message on the network.
pub const REMOTE_GRAIN: u64 = 32 << 10;
/// With this many chunks on a channel, little time goes into filling and draining the levels.
const CHUNKS_IN_PIPELINE: u64 = 32;
/// With shorter ones the channels' steps would take longer than a NIC does.
const PIPELINE_GRAIN: u64 = 128 << 10;

/// Copies the input to the output. It also fills a descriptor's unused steps.
pub const COPY_STEP: TemplateStep = TemplateStep {
    shape: Shape::Fused,
    stage: 0,
    from: Peers::Nobody,
    to: Peers::Nobody,
    input: Place::Flat,
    output: Place::Flat,
};

/// How a call's bytes become one part for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parts {
    /// Every part is the whole buffer.
    Whole,
    /// The buffer is cut into nearly equal parts.
    Cut,
    /// The call's count is that of one part.
    Counted,
}

/// Where a call's parts lie; see [`kernel_abi::CollectiveOp`].
#[derive(Clone, Copy)]
pub struct Cut {
    pub part_bytes: u64,
    stride: u64,
    total_bytes: u64,
}

impl Cut {
    pub fn new(kind: Parts, bytes: u64, parts: usize) -> Self {
        let (part_bytes, stride, total_bytes) = match kind {
            Parts::Whole => (bytes, 0, bytes),
            Parts::Counted => (bytes, bytes, bytes * parts as u64),
            Parts::Cut => {
                let part = bytes.div_ceil(parts as u64).next_multiple_of(LINE_BYTES);
                (part, part, bytes)
            }
        };
        Self { part_bytes, stride, total_bytes }
    }
}

/// A descriptor with no steps.
pub fn descriptor(
    call: &Call,
    ranks: usize,
    cut: Cut,
    (chunk_bytes, channels): (u32, u8),
    protocol: Protocol,
) -> kernel_abi::CollectiveOp {
    let (reduction, operand) = reduction::encode(call, ranks as u32);
    kernel_abi::CollectiveOp {
        input: call.input,
        output: call.output,
        part_bytes: cut.part_bytes,
        stride: cut.stride,
        total_bytes: cut.total_bytes,
        operand,
        signature: call.signature(),
        chunk_bytes,
        reduction,
        protocol,
        channels,
        root: 0,
        step_count: 0,
        steps: [COPY_STEP; kernel_abi::MAX_TEMPLATE_STEPS],
        lag: 1,
        appendix: 0,
        access: Access::Staged,
        unused: [0; 2],
    }
}

/// The arguments of the kernel that adds `bias` to the output of `call`.
pub fn addition(call: &Call, bias: Address, most_blocks: u32) -> kernel_abi::AddArguments {
    let (reduction, one) = reduction::encode(&Call { operator: Operator::Sum, ..*call }, 2);
    let blocks = call.bytes().div_ceil(P2P_GRAIN).clamp(1, most_blocks.into()) as u32;
    let (sum, bytes, format) = (call.output, call.bytes(), reduction.format);
    kernel_abi::AddArguments { sum, addend: bias, bytes, one, format, unused: [0; 3], blocks }
}

/// A chunk size and channel count that spread `bytes` evenly, in the fewest chunks a channel.
/// A chunk is a multiple of `grain`, and at most `longest`.
pub fn split(bytes: u64, channels: u32, grain: u64, longest: u32) -> (u32, u8) {
    let (bytes, channels, longest) = (bytes.max(1), u64::from(channels), u64::from(longest));
    let rounds = bytes.div_ceil(channels * longest);
    let chunk = bytes.div_ceil(channels * rounds).next_multiple_of(grain.min(longest));
    (chunk as u32, bytes.div_ceil(chunk).min(channels) as u8)
}

/// The same for a tree, where a chunk becomes as many `messages` of a level, and a step sends so
/// many `chunks` to other hosts.
pub fn split_for_tree(
    bytes: u64,
    channels: u32,
    (messages, chunks): (usize, usize),
    longest: u64,
) -> (u32, u8) {
    let least = (messages as u64 * REMOTE_GRAIN).min(longest);
    let channels = bytes.div_ceil(least).clamp(1, channels.into());
    let deep = bytes / (channels * CHUNKS_IN_PIPELINE);
    let deep = deep.max(least).max(PIPELINE_GRAIN / chunks as u64);
    split(bytes, channels as u32, LINE_BYTES, (deep.min(longest) / LINE_BYTES * LINE_BYTES) as u32)
}
