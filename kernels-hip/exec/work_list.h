// Runs a work list: the calls of one group. It starts with tasks, each with blocks of its own and
// one kind of traffic of one communicator. The tasks' operations follow.
#pragma once

#include "exec/direct.h"
#include "exec/ll.h"
#include "exec/lone_receive.h"
#include "exec/p2p.h"
#include "exec/pooled.h"
#include "exec/rails.h"
#include "exec/short_direct.h"
#include "exec/simple.h"

namespace ox {

struct WorkListShared {
    // In shared memory, since in registers the values derived from them would cause spills. The
    // blocks that share a channel count as one in this task.
    Task task;
    const u8* list;
    u32 first_channel;
    // The operation and the channel that ran last.
    u32 index;
    u32 channel;
    ChannelBlocks channel_blocks;
    BlockShared common;
    union {
        struct {
            CollectiveOp op;
            // One is carried out while the other is filled.
            Moves moves[2];
            SimpleState staged;
            DirectState direct;
            RailSlots rails;
        } collective;
        Queues queues;
        PoolState pool;
    };
};

// Moves a channel's chunks, directly or through FIFOs. One loop serves both, so that the large code
// of run_data_op is there once.
OX_FN bool run_chunks(auto family, Block& block, WorkListShared& shared, bool all_registered,
                      const ScheduleHeader* schedule, const u32& channel) {
    const bool is_direct = (family & kWithDirect) && all_registered;
    auto& [op, moves, staged_state, direct_state, rails] = shared.collective;
    const Direct direct(block, moves[0], direct_state, channel);
    Simple simple(block, moves, staged_state, op, channel, shared.channel_blocks);
    is_direct ? direct.start() : simple.start(schedule);
    u32 number = 0;
    for (; is_direct ? direct.prepare(number) : simple.prepare(number); ++number) {
        if ((is_direct || simple.has_waited()) && !block.sync()) return false;
        if (!is_direct) simple.claim_early(number + 1);
        // Read only now: held over the waits above, it would be spilled.
        const DataOp data_op =
            is_direct ? direct_state.data_op : staged_state.setups[number % 2].data_op;
        run_data_op(family, block, moves[is_direct ? 0 : number % 2], data_op, op.reduction,
                    staged_state.schedule.widening);
        block.thread.barrier();
        if (!is_direct) simple.post(number);
    }
    return is_direct ? direct.finish(number) : simple.finish(shared.task.launch);
}

OX_FN bool tries_shortcut(auto family, const Thread& thread, const Task& task) {
#ifdef OX_HOST_LOOPS
    // Its loops are slower than the host's own.
    if (thread.count() == 1) return false;
#endif
    (void)thread;
    return family == kDirectFeatures && task.is_short_direct;
}

// Returns false if the work list must run the call after all.
OX_FN bool run_short_direct(Thread thread, WorkListShared& shared,
                            const ShortDirectArguments& arguments, u32 channel) {
    Block block{thread, shared.common, arguments.task.device_comm, arguments.task.geometry};
    const ShortOutcome outcome =
        ShortDirect{block, arguments, shared.collective.direct.views, channel}.run();
    if (OX_LIKELY(outcome == kFinished)) return true;
    thread.barrier();
    if (outcome == kOutvoted) return false;
    withdraw(block, channel);
    block.hold();
    return true;
}

// `appendix` is the call's schedule or its direct descriptor, if it has either.
OX_FN bool run_channel(auto family, Block& block, WorkListShared& shared, const u8* appendix,
                       const u32& channel) {
    const CollectiveOp& op = shared.collective.op;
    const bool is_shared = (family & kWithSchedule) && shared.channel_blocks.count > 1;
    const bool follows = is_shared && shared.channel_blocks.index > 0;
    u32& call = shared.collective.staged.call;
    const bool is_counted = follows || tries_shortcut(family, block.thread, shared.task);
    if ((channel == 0 || op.protocol == kSimple) && !is_counted && block.is_middle_thread())
        call = u32(block.begin_collective(channel, op.signature));
    if (is_shared && !ChannelBarrier{block, shared.channel_blocks, channel}.start()) return false;
    if (is_counted && block.is_middle_thread()) call = u32(block.collectives_begun(channel));
    const Direct direct(block, shared.collective.moves[0], shared.collective.direct, channel);
    const bool is_registered = (family & kWithDirect) && op.access == kRegistered;
    bool done = !is_registered || direct.ask(op, (const CollectiveOp*)appendix);
    if (done) {
        const bool is_direct = is_registered && direct.all_registered();
        const bool has_schedule = (family & kWithSchedule) && !is_registered;
        const ScheduleHeader* schedule = has_schedule ? (const ScheduleHeader*)appendix : nullptr;
        done = (family & kWithLl) && op.protocol == kLl && !is_direct
                   ? Ll(block, op, channel).run(family)
                   : run_chunks(family, block, shared, is_direct, schedule, channel);
    }
    if ((family & kWithDirect) && !done && op.access == kRegistered) withdraw(block, channel);
    return done;
}

OX_FN const CollectiveOp* collective_at(const WorkListShared& shared, u32 index) {
    return (const CollectiveOp*)shared.list + index;
}

// Loads the block's next operation and channel, if it has any. A block may serve several channels.
// Every rank takes them in rising order, operation by operation, so ranks may give the same
// operations different numbers of blocks.
OX_FN bool load_next(const Block& block, WorkListShared& shared) {
    u32 index = shared.index;
    u32 channel = shared.channel + shared.task.blocks;
    for (; index < shared.task.count && channel >= collective_at(shared, index)->channels; ++index)
        channel = shared.first_channel;
    if (index == shared.task.count) return false;
    block.thread.barrier();
    block.copy_in(shared.collective.op, *collective_at(shared, index));
    if (block.thread.id() == 0) {
        shared.index = index;
        shared.channel = channel;
    }
    block.thread.barrier();
    return true;
}

OX_FN const u8* appendix_of(const WorkListShared& shared) {
    const u32 appendix = shared.collective.op.appendix;
    return appendix ? (const u8*)collective_at(shared, shared.task.count) + appendix - 1 : nullptr;
}

// Follows the call's schedule, which has no steps.
OX_FN bool run_rails(Block& block, WorkListShared& shared) {
    const auto header = (const ScheduleHeader*)appendix_of(shared);
    auto& collective = shared.collective;
    if (collective.op.step_count > 0 || !header->rail_hosts) return true;
    const RailLayout layout{collective.op, collective.staged.schedule, block.geometry,
                            shared.channel};
    return RailExchange{block,
                        layout,
                        (const RemoteEnd*)(header + 1),
                        collective.rails,
                        collective.staged.call,
                        shared.task.launch}
        .run();
}

OX_FN bool run_collectives(auto family, Block& block, WorkListShared& shared) {
    while (load_next(block, shared)) {
        if (!run_channel(family, block, shared, appendix_of(shared), shared.channel)) return false;
        if ((family & kWithRails) && !run_rails(block, shared)) return false;
    }
    return true;
}

OX_FN bool run_p2p(Block& block, WorkListShared& shared, u32 index) {
    const Task& task = shared.task;
    const P2pOp* list = (const P2pOp*)shared.list;
    const u32 blocks =
        task.waiting_blocks ? blocks_that_stay(block, task, *list, index) : task.blocks;
    if (index >= blocks) return block.sync();
    return P2p(block, shared.queues, task, list, index, blocks).run();
}

OX_FN void run(auto family, Thread thread, WorkListShared& shared,
               const WorkListArguments& arguments, u32 index) {
    const auto& single = (const ShortDirectArguments&)arguments;
    if (!arguments.spilled && tries_shortcut(family, thread, single.task) &&
        run_short_direct(thread, shared, single, index))
        return;
    const u8* bytes =
        (const u8*)(arguments.spilled ? (const u64*)arguments.spilled : arguments.inline_words);
    const Task* found = (const Task*)bytes;
    for (; index >= found->blocks; ++found) index -= found->blocks;
    Block starting{thread, shared.common, found->device_comm, found->geometry};
    if (starting.is_middle_thread()) {
        const u32 sharing = family & kWithSchedule ? found->blocks_a_channel : 1;
        shared.task = *found;
        shared.task.blocks /= sharing;
        shared.channel_blocks.count = sharing;
        shared.channel_blocks.index = index % sharing;
        shared.first_channel = index / sharing;
        shared.index = 0;
        shared.channel = shared.first_channel - shared.task.blocks;
        shared.list = bytes + found->offset;
        starting.begin_task(*found, index, family & kWithP2p ? (const P2pOp*)shared.list : nullptr);
    }
    const bool may_run = starting.start();

    const Task& task = shared.task;
    Block block{thread, shared.common, task.device_comm, task.geometry, starting.parity};
    const bool is_p2p = !(family & kWithSimple) || ((family & kWithP2p) && task.traffic == kP2p);
    const bool is_pooled = (family & kWithP2p) && task.pool_slots;
    const bool done =
        may_run &&
        (is_pooled ? Pooled{block, shared.pool, task, (const PooledOp*)shared.list, index}.run()
         : is_p2p  ? run_p2p(block, shared, index)
                   : run_collectives(family, block, shared));
    if (!done) block.hold();
    if (done && block.is_middle_thread())
        block.end_task(task, task.blocks * shared.channel_blocks.count, shared.first_channel == 0);
}

}  // namespace ox
