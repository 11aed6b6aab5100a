// The order in which a channel runs its steps. It works through items: an item is one round on one
// of its chunks. In each tick, stage 0 begins a new item. With a lag of 1, stage s works on the
// item that was begun s ticks ago, so that its data has arrived by the time it is needed.
#pragma once

#include "exec/addressing.h"

namespace ox {

struct Item {
    u64 offset;
    u32 chunk;  // Counts the channel's.
    u32 round;
};

struct StepOrder {
    const CollectiveOp& op;
    const ScheduleHeader& header;
    const ScheduleStep* const steps;
    const u32& channel;
    u32 tick = 0;
    u32 next = 0;

    // Moves on to the next step that has an item to work on. Returns false at the end.
    OX_FN bool advance(u32& index, Item& item, bool is_schedule) {
        for (;;) {
            while (next == header.step_count) {
                const u32 span = header.last_stage * op.lag;
                if (++tick > span && !has_item(tick - span, is_schedule)) return false;
                next = 0;
            }
            // `&` and not `&&`: each branch would wait for one more load from shared memory.
            index = next++;
            const ScheduleStep& step = steps[index];
            const u32 delay = step.stage * op.lag;
            item = item_at(tick - delay, is_schedule);
            const bool exists = has_chunk_at(op, item.offset) & (tick >= delay);
            if (exists & (!is_schedule || is_due(step, item.round))) return true;
        }
    }

private:
    OX_FN static bool is_due(const ScheduleStep& step, u32 round) {
        return (round >= step.first_round) & (round < step.end_round) &&
               (step.period == 1 || round % step.period == 0);
    }

    // Chunks go through the rounds in groups, so that one travels while the next is worked on.
    OX_FN Item item_at(u32 number, bool is_schedule) const {
        if (!is_schedule) return {chunk_offset(op, channel, number), number, 0};
        const u32 shift = header.interleave_shift;
        const u32 rounds = header.rounds;
        const u32 group = OX_LIKELY(rounds == 1) ? number >> shift : (number >> shift) / rounds;
        const u32 chunk = (group << shift) + (number & ((1u << shift) - 1));
        return {chunk_offset(op, channel, chunk), chunk, (number >> shift) - group * rounds};
    }

    // Whether this item's group has any chunk.
    OX_FN bool has_item(u32 number, bool is_schedule) const {
        const u32 shift = is_schedule ? header.interleave_shift : 0;
        return has_chunk_at(op, item_at(number >> shift << shift, is_schedule).offset);
    }
};

}  // namespace ox
