// What each port does in a hop. Working that out is a long chain of instructions that the whole
// block would wait for, so a template's roles are worked out once and serve all its chunks.
#pragma once

#include "exec/addressing.h"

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

// This rank's own two ports stand for its input and its output.
OX_FN Role role_in(const ScheduleStep& hop, const Part& part, u32 rank, u32 port) {
    const u32 link = peer_of(port);
    const bool sending = is_sending(port);
    Role role = Role::idle(part);
    role.linked = has(sending ? hop.to : hop.from, link);
    if (hop.shape == kPerPeer) {
        if (role.linked) role.source = role.slot = role.copy = position_in(hop.from | hop.to, link);
    } else if (role.linked && sending) {
        role.slot = position_in(hop.to, link);
    } else if (role.linked) {
        const u32 before = position_in(hop.from, link);
        role.source = before + (hop.input_place && before >= hop.own_position);
    } else if (link == rank && sending) {
        role.copy = 0;
        if (!hop.to && !part.output) role.part.length = 0;
    } else if (link == rank && hop.input_place) {
        role.source = hop.own_position;
    }
    return role;
}

}  // namespace ox
