// Runs a launch that needs no work list: one small collective with a block for each channel, or a
// few short sends and receives. Its few arguments make it quick to launch.
#pragma once

#include "exec/ll.h"
#include "exec/one_shot.h"
#include "exec/short_p2p.h"

namespace ox {

OX_FN void run(auto family, Thread thread, BlockShared& common, const SingleArguments& arguments,
               u32 channel) {
    Block block{thread, common, arguments.task.device_comm, arguments.task.geometry};
    const CollectiveOp& op = arguments.collective;
    const Pattern& pattern = arguments.pattern;
    bool done;
    if (family & kWithP2p) {
        const bool is_timer = block.reverse_id() == 0;
        if (is_timer) block.begin_task(arguments.task, channel, arguments.p2p_ops);
        done = run_short_p2p(block, arguments.p2p_ops, channel);
        u32 blocks = 0;
        OX_UNROLL
        for (u32 i = 0; i < kMaxShortOps; ++i)
            blocks += i < arguments.task.count ? arguments.p2p_ops[i].channels : 0;
        if (done && is_timer) block.end_task(arguments.task, blocks, channel == 0);
    } else if (family & kWithLl) {
        // The first sends must not wait for the writes to the host.
        if (!kBarrierAwaitsStores) block.begin_single(channel, op.signature);
        const bool may_run = block.start();
        if (kBarrierAwaitsStores) block.begin_single(channel, op.signature);
        done = may_run && Ll(block, op, channel).run(family);
        if (done) block.end_single(channel, thread.id());
    } else if (OX_LIKELY(pattern.shortcut == kAllReduceShortcut)) {
        done = run_one_shot<true>(block, op, pattern, channel);
    } else {
        done = run_one_shot<false>(block, op, pattern, channel);
    }
    if (!done) block.hold();
}

}  // namespace ox
