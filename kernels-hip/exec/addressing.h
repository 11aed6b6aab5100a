// Which ranks and which bytes a step works on, whatever the protocol. These functions are pure,
// and the verifier in src/algo/ calls them through addressing_cpu.cpp.
#pragma once

#include "prims/block.h"
#include "prims/red_op.h"

namespace ox {

// The ranks that a step's `from` or `to` names.
OX_FN u64 ranks_in(u8 peers, const CollectiveOp& op, const Geometry& geometry) {
    const u64 root = u64(1) << op.root;
    const u64 all = ~u64(0) >> (kMaxLinks - geometry.ranks);
    return (peers & kRoot ? root : 0) | (peers & kNonRoots ? all & ~root : 0);
}

// The same, without this rank.
OX_FN u64 peers_in(u8 peers, const CollectiveOp& op, const Geometry& geometry) {
    return ranks_in(peers, op, geometry) & ~(u64(1) << geometry.rank);
}

// Inputs are sent unreduced. A step reduces if it reads the input and does more than send it.
OX_FN bool reduces(const CollectiveOp& op, const TemplateStep& step) {
    return op.reduction.op != kCopy && step.shape == kFused && step.input &&
           (step.from || step.output);
}

// A template's step as this rank runs it.
OX_FN ScheduleStep expand(const TemplateStep& step, const CollectiveOp& op,
                          const Geometry& geometry) {
    const u64 from = peers_in(step.from, op, geometry);
    return {.from = from,
            .to = peers_in(step.to, op, geometry),
            .input = op.input,
            .output = op.output,
            .first_byte = 0,
            .total_bytes = op.total_bytes,
            .pieces = {0, op.chunk_bytes, op.chunk_bytes},
            .input_ring = {},
            .output_ring = {},
            .position = u16(step.shape == kFused ? geometry.rank : 0),
            .spacing = 1,
            .first_round = 0,
            .end_round = 1,
            .period = 1,
            .stage = step.stage,
            .shape = step.shape,
            .phase = reduces(op, step) ? kFinish : kMove,
            .input_place = step.input,
            .output_place = step.output,
            .piece_by = kNothing,
            .own_position = u8(position_in(from, geometry.rank)),
            .input_is_merged = false,
            .first_is_last = false};
}

// A template's steps run in the order of a schedule of one round and one variant.
OX_FN ScheduleHeader template_header(const CollectiveOp& op) {
    const u16 last_stage = op.steps[op.step_count - 1].stage;
    return {0, 0, 0, 0, kMaxLinks, 0, 1, last_stage, 0, 1, 1, op.step_count, 0, 0, 0};
}

// Channels take a part's chunks in turn. This is where the channel's chunk `number` begins.
OX_FN u64 chunk_offset(const CollectiveOp& op, u32 channel, u32 number) {
    return (u64(number) * op.channels + channel) * op.chunk_bytes;
}

// From one of a channel's chunks to its next.
OX_FN u64 chunk_stride(const CollectiveOp& op) { return u64(op.channels) * op.chunk_bytes; }

// An empty call has one empty chunk, so that it too is compared with the peers' calls.
OX_FN bool has_chunk_at(const CollectiveOp& op, u64 offset) {
    return (offset < op.part_bytes) | (offset == 0);
}

// Where part `part` begins in a buffer, or 0 if it is not in one.
OX_FN Address locate(const CollectiveOp& op, Address buffer, Place place, u32 part) {
    return place == kPart ? buffer + part * op.stride : place == kFlat ? buffer : 0;
}

OX_FN u64 length_of(const CollectiveOp& op, u64 total_bytes, u32 part) {
    const u64 start = part * op.stride;
    return start < total_bytes ? least(op.part_bytes, total_bytes - start) : 0;
}

// A part of the buffers. `input` and `output` are 0 where a step does not touch them.
struct Part {
    Address input;
    Address output;
    u64 length;
};

OX_FN Part part_of(const CollectiveOp& op, const ScheduleStep& step, u32 part) {
    const Address input = locate(op, step.input, step.input_place, part);
    const Address output = locate(op, step.output, step.output_place, part);
    return {input, output == input && step.phase == kMove ? 0 : output,
            length_of(op, step.total_bytes, part)};
}

// The bytes of a part that one channel moves at a time. It may be empty.
struct Chunk {
    Address input;
    Address output;
    u32 bytes;

    OX_FN Chunk(const Part& part, u64 offset, u32 longest)
        : input(part.input ? part.input + offset : 0),
          output(part.output ? part.output + offset : 0),
          bytes(offset < part.length ? u32(least<u64>(longest, part.length - offset)) : 0) {}
    OX_FN Chunk(const CollectiveOp& op, const Part& part, u64 offset)
        : Chunk(part, offset, op.chunk_bytes) {}
};

// This rank's operand as the accumulator's bits.
OX_FN u64 own_operand(const CollectiveOp& op) {
    if (op.reduction.operand == kCommon) return op.operand;
    u64 operand = op.operand;
    with_format(op.reduction.format, [&](auto format) OX_LAMBDA {
        using F = decltype(format);
        using Bits = typename F::Bits;
        if (op.reduction.operand == kOwnPointer) {
            operand = F::kBytes == 1   ? load<u8>(op.operand)
                      : F::kBytes == 2 ? load<u16>(op.operand)
                                       : load<Bits>(op.operand);
        }
        operand = bit_cast<Bits>(F::widen(Bits(operand)));
    });
    return operand;
}

}  // namespace ox
