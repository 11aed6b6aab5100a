// What a step of a template means, whichever protocol carries it. src/algo/ has the templates.
#pragma once

#include "prims/block.h"
#include "prims/red_op.h"

namespace ox {

OX_FN bool has(u64 ranks, u32 rank) { return ranks >> rank & 1; }
OX_FN u32 count_of(u64 ranks) { return __builtin_popcountll(ranks); }
OX_FN u32 position_in(u64 ranks, u32 rank) { return count_of(ranks & ((u64(1) << rank) - 1)); }

// The ranks that a step's `from` or `to` names.
OX_FN u64 ranks_in(u8 peers, const Collective& op, const Geometry& geometry) {
    const u64 root = u64(1) << op.root;
    const u64 all = ~u64(0) >> (kMaxLinks - geometry.ranks);
    return (peers & kRoot ? root : 0) | (peers & kNonRoots ? all & ~root : 0);
}

// The same, but never this one.
OX_FN u64 peers_in(u8 peers, const Collective& op, const Geometry& geometry) {
    return ranks_in(peers, op, geometry) & ~(u64(1) << geometry.rank);
}

// Inputs travel as they are; the step that holds its own input last does the arithmetic.
OX_FN bool reduces(const Collective& op, const TemplateStep& step) {
    return op.reduction.op != kCopy && step.shape == kFused && step.input &&
           (step.from || step.output);
}

OX_FN ScheduleStep hop_of(const TemplateStep& step, const Collective& op,
                          const Geometry& geometry) {
    const u64 from = peers_in(step.from, op, geometry);
    return {.from = from,
            .to = peers_in(step.to, op, geometry),
            .input = op.input,
            .output = op.output,
            .total_bytes = op.total_bytes,
            .position = step.shape == kFused ? geometry.rank : 0,
            .first_round = 0,
            .end_round = 1,
            .stage = step.stage,
            .shape = step.shape,
            .phase = reduces(op, step) ? kFinish : kMove,
            .input_place = step.input,
            .output_place = step.output,
            .own_position = u8(position_in(from, geometry.rank)),
            .input_is_merged = false};
}

// An empty call has one empty chunk, so that it too is compared with the peers' calls.
OX_FN bool has_chunk_at(const Collective& op, u64 offset) {
    return (offset < op.part_bytes) | (offset == 0);
}

// Where part `part` begins in a buffer, or 0 if it is not in one.
OX_FN Address locate(const Collective& op, Address buffer, Place place, u32 part) {
    return place == kPart ? buffer + part * op.stride : place == kFlat ? buffer : 0;
}

OX_FN u64 length_of(const Collective& op, u64 total_bytes, u32 part) {
    const u64 start = part * op.stride;
    return start < total_bytes ? least(op.part_bytes, total_bytes - start) : 0;
}

// A part of the buffers. `input` and `output` are 0 where a hop does not touch them.
struct Part {
    Address input;
    Address output;
    u64 length;
};

OX_FN Part part_of(const Collective& op, const ScheduleStep& hop, u32 part) {
    const Address input = locate(op, hop.input, hop.input_place, part);
    const Address output = locate(op, hop.output, hop.output_place, part);
    return {input, output == input && hop.phase == kMove ? 0 : output,
            length_of(op, hop.total_bytes, part)};
}

// The bytes of a part that one channel moves at a time. It may be empty.
struct Chunk {
    Address input;
    Address output;
    u32 bytes;

    OX_FN Chunk(const Collective& op, const Part& part, u64 offset)
        : input(part.input ? part.input + offset : 0),
          output(part.output ? part.output + offset : 0),
          bytes(offset < part.length ? u32(least<u64>(op.chunk_bytes, part.length - offset)) : 0) {}
};

// This rank's operand as the accumulator's bits.
OX_FN u64 own_operand(const Collective& op) {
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
