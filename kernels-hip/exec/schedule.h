// Which bytes each port of a schedule's step works on. These functions are pure, and the verifier
// calls them too.
#pragma once

#include "exec/role.h"
#include "exec/step_order.h"

namespace ox {

// Channels take a schedule's variants in turn.
OX_FN u32 variant_of(const ScheduleHeader& header, u32 channel) {
    return channel % header.variants;
}

// The header with the table of parts and the scratch memory that one channel uses.
OX_FN ScheduleHeader header_for(ScheduleHeader header, u32 channel) {
    if (header.order) header.order += 2 * variant_of(header, channel) * header.parts;
    header.scratch += u64(channel) * header.scratch_bytes;
    return header;
}

// One step on one item. `header` is that of the channel.
struct ScheduleTurn {
    const CollectiveOp& op;
    const ScheduleHeader& header;
    const ScheduleStep& step;
    const Geometry& geometry;
    Item item;

    // The role's part is the piece itself, so no offset is added to it.
    OX_FN Role role(u32 port) const {
        const u32 link = peer_of(port);
        const bool per_peer = step.shape == kPerPeer;
        if (!has(step.from | step.to, link) && (per_peer || link != geometry.rank))
            return Role::idle({});
        return role_in(step, piece(per_peer ? index_of(link) : 0), geometry.rank, port);
    }

private:
    // A local link's index is its local rank. The step's remote links are counted, with this rank.
    OX_FN u32 index_of(u32 link) const {
        if (link < geometry.ranks) return link;
        const u32 before = position_in(step.from | step.to, link);
        return before + (before >= step.own_position);
    }

    OX_FN Part piece(u32 index) const {
        u32 position = step.position + index * step.spacing;
        if (item.round) position = (position + item.round * header.rotation) % header.parts;
        const u32 part = header.order ? load<u16>(header.order + 2 * position) : position;
        const u32 number = step.piece_by == kRound       ? item.round
                           : step.piece_by == kLinkIndex ? index
                                                         : 0;
        // All of these count from the start of the chunk.
        const u64 chunk = part * op.stride + item.offset;
        const u64 length = length_of(op, step.total_bytes, part);
        const u32 limit = u32(least<u64>(step.pieces.end, length - least(length, item.offset)));
        const u32 first = u32(least<u64>(limit, step.first_byte - least(step.first_byte, chunk)));
        const u32 start = least(limit, step.pieces.start + number * step.pieces.bytes);
        const u32 end = least(limit, start + step.pieces.bytes);
        const u32 begin = first > start ? least(first, end) : start;

        const auto at = [&](Address buffer, Place place, ScratchRing ring) OX_LAMBDA -> Address {
            if (place == kScratch) return header.scratch + buffer + entry(ring, position) + begin;
            const bool is_buffer = place == kPart || place == kFlat;
            return is_buffer ? locate(op, buffer, place, part) + item.offset + begin : 0;
        };
        const Address input = at(step.input, step.input_place, step.input_ring);
        const Address output = at(step.output, step.output_place, step.output_ring);
        return {input, output == input && step.phase == kMove ? 0 : output, end - begin};
    }

    OX_FN u32 entry(ScratchRing ring, u32 position) const {
        const u32 earlier = item.chunk % ring.entries * (header.parts / ring.unit);
        return (earlier + position / ring.unit) % ring.entries * op.chunk_bytes;
    }
};

// The bytes of each piece that one of a channel's blocks moves.
struct Slice {
    u32 start;
    u32 bytes;

    // A template's chunks are not shared.
    OX_FN explicit Slice(const CollectiveOp& op) : start(0), bytes(op.chunk_bytes) {}

    OX_FN Slice(const ScheduleStep& step, u32 index, u32 blocks) {
        // Whole tiles have the fastest loops, but a short piece should still be shared.
        const u32 even = (step.pieces.bytes + blocks - 1) / blocks;
        const u32 grain = even > 8192 ? 2048 : 128;
        bytes = (even + grain - 1) & ~(grain - 1);
        start = index * bytes;
    }
};

}  // namespace ox
