// The bodies of the kernels. Include a platform header first.
#pragma once

#include "exec/direct.h"
#include "exec/ll.h"
#include "exec/one_shot.h"
#include "exec/p2p.h"
#include "exec/short_p2p.h"
#include "exec/simple.h"

namespace ox {

struct Shared {
    // Here and not in registers, where all that follows from them would crowd out the data.
    Task task;
    const u8* list;
    u32 channel;
    Common common;
    union {
        struct {
            Collective op;
            // One is carried out while the other is filled.
            Moves moves[2];
            PipelineState staged;
            DirectState direct;
        } collective;
        Queues queues;
    };
};

// Moves a channel's chunks, directly or through FIFOs.
OX_FN bool run_jobs(Block& block, Shared& shared, bool is_direct, const ScheduleHeader* route,
                    const u32& channel) {
    auto& [op, moves, staged_state, direct_state] = shared.collective;
    const Direct direct(block, moves[0], direct_state, channel);
    Pipeline pipeline(block, moves, staged_state, op, channel);
    is_direct ? direct.start() : pipeline.start(route);
    u32 number = 0;
    for (; is_direct ? direct.prepare(number) : pipeline.prepare(number); ++number) {
        const Reduction reduction = op.reduction;
        if (!block.sync()) return false;
        // Read only now: held over the waits above, it would be spilled.
        const Job job = is_direct ? direct_state.job : staged_state.plans[number % 2].job;
        carry_out(block, moves[is_direct ? 0 : number % 2], job, reduction,
                  staged_state.route.widening);
        block.thread.barrier();
        if (!is_direct) pipeline.post();
    }
    return is_direct ? direct.finish(number) : pipeline.finish();
}

// `appendix` is the call's route or its offer, if it has either.
OX_FN bool run_channel(Block& block, Shared& shared, const u8* appendix, const u32& channel) {
    const Collective& op = shared.collective.op;
    if ((channel == 0 || op.protocol == kSimple) && block.is_middle_thread())
        shared.collective.staged.call = u32(block.begin_collective(channel, op.signature));
    const Direct direct(block, shared.collective.moves[0], shared.collective.direct, channel);
    const bool offers = op.access == kRegistered;
    bool done = !offers || direct.ask(op, (const Collective*)appendix);
    if (done) {
        const bool is_direct = offers && direct.is_unanimous();
        const ScheduleHeader* route = offers ? nullptr : (const ScheduleHeader*)appendix;
        done = op.protocol == kLl && !is_direct
                   ? Ll(block, op, channel).run()
                   : run_jobs(block, shared, is_direct, route, channel);
    }
    if (!done && op.access == kRegistered) direct.withdraw();
    return done;
}

// A block may serve several channels. Every rank takes them in rising order, operation by
// operation, so ranks may give the same operations different numbers of blocks.
OX_FN bool run_collectives(Block& block, Shared& shared, u32 first_channel) {
    Collective& op = shared.collective.op;
    const auto at = [&](u32 index) OX_LAMBDA { return (const Collective*)shared.list + index; };
    for (u32 index = 0; index < shared.task.count; ++index) {
        for (u32 channel = first_channel; channel < at(index)->channels;
             channel += shared.task.blocks) {
            block.copy_in(op, *at(index));
            if (block.thread.id() == 0) shared.channel = channel;
            block.thread.barrier();
            const u8* appendix =
                op.appendix ? (const u8*)at(shared.task.count) + op.appendix - 1 : nullptr;
            if (!run_channel(block, shared, appendix, shared.channel)) return false;
            block.thread.barrier();
        }
    }
    return true;
}

// Any group: a list of tasks, each with its own blocks, followed by their operations.
OX_FN void run_group(Thread thread, Shared& shared, const GroupArguments& arguments, u32 index) {
    const u8* bytes =
        (const u8*)(arguments.spilled ? (const u64*)arguments.spilled : arguments.inline_words);
    const Task* found = (const Task*)bytes;
    for (; index >= found->blocks; ++found) index -= found->blocks;
    Block starting{thread, shared.common, found->device_comm, found->geometry};
    if (starting.is_middle_thread()) {
        shared.task = *found;
        shared.list = bytes + found->offset;
        if (found->counts_launch && index == 0) starting.begin_p2p();
    }
    const bool is_sound = starting.start();

    const Task& task = shared.task;
    const P2pOp* transfers = (const P2pOp*)shared.list;
    Block block{thread, shared.common, task.device_comm, task.geometry, starting.parity};
    const bool done =
        is_sound && (task.traffic == kCollectives
                         ? run_collectives(block, shared, index)
                         : Transfers(block, shared.queues, task, transfers, index).run());
    if (!done) block.hold();
}

// One small collective with a block for each channel, or a few short transfers: few arguments,
// little code, few registers.
OX_FN void run_single(Thread thread, Common& common, const SingleArguments& arguments,
                      u32 channel) {
    Block block{thread, common, arguments.task.device_comm, arguments.task.geometry};
    const Collective& op = arguments.collective;
    const Pattern& pattern = arguments.pattern;
    bool done;
    if (OX_LIKELY(pattern.shortcut == kAllReduceShortcut)) {
        done = run_one_shot<true>(block, op, pattern, channel);
    } else if (pattern.shortcut == kPatternShortcut) {
        done = run_one_shot<false>(block, op, pattern, channel);
    } else if (arguments.task.traffic == kP2p) {
        done = run_lone_transfer(block, arguments.transfers, channel);
    } else {
        block.begin_alone(channel, op.signature);
        done = block.start() && Ll(block, op, channel).run();
    }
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
