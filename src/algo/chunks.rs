//! Cuts a call into chunks and deals them to channels. Nothing here depends on the call's group,
//! because ranks may group the same calls differently.

use super::call::{Call, Operator};
use super::templates::{Parts, Template};
use super::{PlanContext, direct, reduction};
use crate::kernel_abi::{self, Access, Address, Protocol, Traffic};

/// Parts and chunks begin on a cache line of their buffer.
const LINE_BYTES: u64 = 128;
/// The least that is worth another block, for each protocol.
const LL_GRAIN: u64 = 1 << 10;
pub const FIFO_GRAIN: u64 = 4 << 10;
pub const TRANSFER_GRAIN: u64 = 16 << 10;
/// Lagging hides a link's latency, and keeps a chunk in flight for each stage. Past this many bytes
/// on one GPU they leave its cache before they are read, and the many channels hide the latency
/// anyway.
const CACHED_BYTES: u64 = 24 << 20;
/// With no FIFO to fit, a chunk only has to be long enough to hide a barrier.
const LOCAL_CHUNK: u32 = 1 << 20;

/// How a call's bytes become parts; see [`kernel_abi::Collective`].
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
) -> kernel_abi::Collective {
    let (reduction, operand) = reduction::encode(call, ranks as u32);
    kernel_abi::Collective {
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
        steps: [super::templates::LOCAL.root[0]; kernel_abi::MAX_TEMPLATE_STEPS],
        lag: 1,
        appendix: 0,
        access: Access::Staged,
        unused: [0; 2],
    }
}

/// For ranks that are all local.
pub fn instantiate(
    call: &Call,
    context: &PlanContext,
    template: &Template,
    protocol: Protocol,
) -> kernel_abi::Collective {
    let local = &context.local;
    let cut = Cut::new(template.parts, call.bytes(), local.ranks as usize);
    let (grain, longest) = match protocol {
        Protocol::Ll => (LL_GRAIN, local.ll_buffer_payload),
        Protocol::Simple if local.ranks == 1 => (TRANSFER_GRAIN, LOCAL_CHUNK),
        Protocol::Simple => (FIFO_GRAIN, local.slot_bytes[Traffic::Collectives as usize]),
    };
    let (chunk_bytes, channels) = deal(cut.part_bytes, local.channels, grain, longest);
    let chunks = context.choices.ranks_a_gpu * u32::from(channels) * (local.ranks - 1);
    let in_flight =
        u64::from(chunks) * u64::from(chunk_bytes) * kernel_abi::MAX_TEMPLATE_STEPS as u64;
    let own = if context.rank == call.root { template.root } else { template.others };
    let op = descriptor(call, local.ranks as usize, cut, (chunk_bytes, channels), protocol);
    let asks = direct::is_worth_asking(call, &op, context);
    kernel_abi::Collective {
        access: if asks { Access::Unregistered } else { Access::Staged },
        root: call.root as u8,
        step_count: own.len() as u8,
        steps: std::array::from_fn(|index| own[index.min(own.len() - 1)]),
        lag: (in_flight < CACHED_BYTES).into(),
        ..op
    }
}

/// The arguments of the kernel that adds `bias` to the output of `call`.
pub fn addition(call: &Call, bias: Address, most_blocks: u32) -> kernel_abi::AddArguments {
    let (reduction, one) = reduction::encode(&Call { operator: Operator::Sum, ..*call }, 2);
    let blocks = call.bytes().div_ceil(TRANSFER_GRAIN).clamp(1, most_blocks.into()) as u32;
    let (sum, bytes, format) = (call.output, call.bytes(), reduction.format);
    kernel_abi::AddArguments { sum, addend: bias, bytes, one, format, unused: [0; 3], blocks }
}

/// A chunk size and channel count that spread `bytes` evenly, in the fewest rounds.
pub fn deal(bytes: u64, channels: u32, grain: u64, longest: u32) -> (u32, u8) {
    let (bytes, channels, longest) = (bytes.max(1), u64::from(channels), u64::from(longest));
    let rounds = bytes.div_ceil(channels * longest);
    let chunk = bytes.div_ceil(channels * rounds).next_multiple_of(grain.min(longest));
    (chunk as u32, bytes.div_ceil(chunk).min(channels) as u8)
}
