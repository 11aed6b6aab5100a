// The bodies of the kernels. Include a platform header first.
#pragma once

#include "flagged.h"
#include "one_shot.h"
#include "pipeline.h"
#include "transfer.h"

namespace ox {

struct Shared {
    Common common;
    Moves moves;
    union {
        struct {
            Collective op;
            PipelineState state;
        } collective;
        Queues queues;
    };
};

// A block may serve several lanes. Every rank takes them in rising order, operation by operation,
// so ranks may give the same operations different numbers of blocks.
OX_FN bool run_collectives(Block& block, Shared& shared, const Collective* list, u32 length,
                           u32 first_lane, u32 lane_gap) {
    Collective& op = shared.collective.op;
    for (u32 index = 0; index < length; ++index) {
        const u32 lanes = list[index].lanes;
        if (first_lane >= lanes) continue;
        for (u32 word = block.thread.id(); word < sizeof op / 8; word += block.thread.count()) {
            ((u64*)&op)[word] = ((const u64*)&list[index])[word];
        }
        block.thread.barrier();
        const u8* route = op.route ? (const u8*)(list + length) + op.route - 1 : nullptr;
        for (u32 lane = first_lane; lane < lanes; lane += lane_gap) {
            if (op.protocol == kFlagged && lane == 0 && block.is_middle_thread())
                block.begin_collective(lane, op.signature);
            const bool done =
                op.protocol == kFlagged
                    ? Flagged(block, op, lane).run()
                    : Pipeline(block, shared.moves, shared.collective.state, op, route, lane).run();
            if (!done) return false;
        }
        block.thread.barrier();
    }
    return true;
}

// Any group: a list of tasks, each with its own blocks, followed by their operations.
OX_FN void run_group(Thread thread, Shared& shared, const GroupArguments& arguments, u32 index) {
    const u8* bytes =
        (const u8*)(arguments.spilled ? (const u64*)arguments.spilled : arguments.inline_words);
    const Task* task = (const Task*)bytes;
    for (; index >= task->blocks; ++task) index -= task->blocks;

    Block block{thread, shared.common, task->home, task->geometry};
    const u8* list = bytes + task->offset;
    if (task->counts_launch && index == 0 && block.is_middle_thread()) block.begin_transfers();
    const bool done =
        block.start() &&
        (task->traffic == kCollectives
             ? run_collectives(block, shared, (const Collective*)list, task->count, index,
                               task->blocks)
             : Transfers(block, shared.moves, shared.queues, *task, (const Transfer*)list, index)
                   .run());
    if (!done) block.hold();
}

// One small collective with a block for each lane: few arguments, little code, few registers.
OX_FN void run_single(Thread thread, Common& common, const SingleArguments& arguments, u32 lane) {
    Block block{thread, common, arguments.task.home, arguments.task.geometry};
    const Collective& op = arguments.collective;
    if (!op.is_plain_sum) block.begin_alone(lane, op.signature);
    const u32 ranks = block.geometry.ranks;
    const bool done = !op.is_plain_sum ? block.start() && Flagged(block, op, lane).run()
                      : ranks <= 2     ? OneShot<2>(block, op, lane).run()
                      : ranks <= 4     ? OneShot<4>(block, op, lane).run()
                                       : OneShot<8>(block, op, lane).run();
    if (!done) block.hold();
}

OX_FN void run_add(Thread thread, const AddArguments& arguments, u32 block) {
    const u64 gap = u64(arguments.blocks) * thread.count() * sizeof(Pack);
    for (u64 at = (u64(block) * thread.count() + thread.id()) * sizeof(Pack); at < arguments.bytes;
         at += gap) {
        const u32 bytes = u32(least<u64>(sizeof(Pack), arguments.bytes - at));
        Batch<4> batch = {{}, {arguments.one, arguments.one}, 2, true, true};
        load_clipped<4>(arguments.sum + at, bytes, batch.words[0]);
        load_clipped<4>(arguments.addend + at, bytes, batch.words[1]);
        Partial<4> sum = {};
        with_format(arguments.format,
                    [&](auto format) OX_LAMBDA { fold(Sum<decltype(format)>{}, sum, batch, 0); });
        store_clipped<4>(arguments.sum + at, bytes, sum.words);
    }
}

// Writes its arguments to memory. Unlike a copy from the host, a graph can replay it on its own.
OX_FN void run_store(Thread thread, const StoreArguments& arguments) {
    for (u32 word = thread.id(); word < arguments.count; word += thread.count()) {
        thread.store_relaxed(arguments.target + 8 * word, arguments.words[word]);
    }
    thread.fence();
}

}  // namespace ox
