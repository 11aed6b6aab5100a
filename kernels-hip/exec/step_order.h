// The order of a channel's hops. It works through items: each is one round on one of its chunks.
// With a lag of 1, a hop of stage s works on the item that stage 0 began s ticks ago, so that its
// data has arrived by the time it is needed.
#pragma once

#include "exec/addressing.h"

namespace ox {

struct Item {
    u64 offset;
    u32 round;
};

class StepOrder {
    const Collective& op;
    const ScheduleHeader& route;
    const ScheduleStep* const hops;
    const u32& channel;
    u32 tick = 0;
    u32 next = 0;

public:
    OX_FN StepOrder(const Collective& op, const ScheduleHeader& route, const ScheduleStep* hops,
                    const u32& channel)
        : op(op), route(route), hops(hops), channel(channel) {}

    // Moves on to the next hop that has an item, if any has.
    OX_FN bool advance(u32& index, Item& item) {
        for (;;) {
            while (next == route.step_count) {
                const u32 span = route.last_stage * op.lag;
                if (++tick > span && !has_item(tick - span)) return false;
                next = 0;
            }
            // No short cuts: each would be one more trip to shared memory.
            index = next++;
            const ScheduleStep& hop = hops[index];
            const u32 delay = hop.stage * op.lag;
            item = item_at(tick - delay);
            const bool exists = has_chunk_at(op, item.offset);
            if (exists & (tick >= delay) & (item.round >= hop.first_round) &
                (item.round < hop.end_round))
                return true;
        }
    }

private:
    // A braid's chunks take each round in turn, so that one travels while the next is worked on.
    OX_FN Item item_at(u32 number) const {
        const u32 shift = route.interleave_shift;
        const u32 rounds = route.rounds;
        const u32 braid = OX_LIKELY(rounds == 1) ? number >> shift : (number >> shift) / rounds;
        const u32 chunk = (braid << shift) + (number & ((1u << shift) - 1));
        return {(u64(chunk) * op.channels + channel) * op.chunk_bytes,
                (number >> shift) - braid * rounds};
    }

    // Whether the braid of this item has any chunk.
    OX_FN bool has_item(u32 number) const {
        const u32 shift = route.interleave_shift;
        return has_chunk_at(op, item_at(number >> shift << shift).offset);
    }
};

}  // namespace ox
