// What each port does in a step of the Simple protocol. Working that out is a long chain of
// instructions that the whole block would wait for, so a template's roles are worked out once and
// serve all its chunks. These functions are pure, and the verifier calls them too.
#pragma once

#include "exec/addressing.h"
#include "prims/data_op.h"

namespace ox {

constexpr u8 kNoEntry = 255;

struct alignas(16) Role {
    Part part;
    // Which entries of the moves the port fills: a source, a slot, and an output with its length.
    u8 source;
    u8 slot;
    u8 copy;
    // Whether it takes a slot of its FIFO.
    bool linked;

    OX_FN static Role idle(const Part& part) { return {part, kNoEntry, kNoEntry, kNoEntry, false}; }
};

// Where in a reduction the source at `position` comes.
OX_FN u32 turn_of(const ScheduleStep& step, u32 position) {
    return !step.first_is_last ? position : position ? position - 1 : count_of(step.from);
}

// This rank's own two ports stand for its input and its output.
OX_FN Role role_in(const ScheduleStep& step, const Part& part, u32 rank, u32 port) {
    const u32 link = peer_of(port);
    const bool sending = is_sending(port);
    Role role = Role::idle(part);
    role.linked = has(sending ? step.to : step.from, link);
    if (step.shape == kPerPeer) {
        if (role.linked)
            role.source = role.slot = role.copy = position_in(step.from | step.to, link);
    } else if (role.linked && sending) {
        role.slot = position_in(step.to, link);
    } else if (role.linked) {
        const u32 before = position_in(step.from, link);
        role.source = turn_of(step, before + (step.input_place && before >= step.own_position));
    } else if (link == rank && sending) {
        role.copy = 0;
        if (!step.to && !part.output) role.part.length = 0;
    } else if (link == rank && step.input_place) {
        role.source = turn_of(step, step.own_position);
    }
    return role;
}

OX_FN Role template_role(const CollectiveOp& op, const ScheduleStep& step, u32 rank, u32 port) {
    const u32 part = step.position + (step.shape == kPerPeer ? peer_of(port) : 0);
    return role_in(step, part_of(op, step, part), rank, port);
}

// Fills the port's entries of the moves. `slot` is the next one in its FIFO.
OX_FN void fill_moves(Moves& moves, const Role& role, const Chunk& chunk, Address slot,
                      bool sending) {
    if (role.source != kNoEntry)
        moves.sources[role.source] = role.linked && !sending ? slot : chunk.input;
    if (role.slot != kNoEntry) moves.slots[role.slot] = sending ? slot : 0;
    if (role.copy != kNoEntry) {
        moves.outputs[role.copy] = chunk.output;
        moves.bytes[role.copy] = chunk.bytes;
    }
}

OX_FN DataOp data_op_of(const ScheduleStep& step, u32 longest) {
    const bool per_peer = step.shape == kPerPeer;
    return {.phase = step.phase,
            .is_chained = step.shape == kChained,
            .sources = per_peer              ? count_of(step.from | step.to)
                       : step.phase == kMove ? 1
                                             : count_of(step.from) + 1,
            .targets = per_peer ? 1 : count_of(step.to),
            .own = turn_of(step, step.own_position),
            .longest = longest};
}

}  // namespace ox
