// A block that waits keeps its compute unit from the application. So in a launch that only receives
// from one local peer, most blocks end at once if the sender has not begun, and the others take
// their channels. A second launch could do better, but would hold up all streams that share its
// hardware queue.
#pragma once

#include "prims/fifo.h"

namespace ox {

// How many of the task's blocks stay. The first decides for all. `index` counts them.
OX_FN u32 blocks_that_stay(const Block& block, const Task& task, const P2pOp& first, u32 index) {
    // About 15 us on a GPU.
    constexpr u32 kPatience = kSpinsPerCheck / 32;
    const Thread& thread = block.thread;
    const Address decision = OX_FIELD(block.device_comm, DeviceComm, staying_blocks);
    u64& blocks = block.common.operands[0];
    if (thread.id() == 0) {
        if (index == 0) {
            const u64 count = load<u64>(block.counter_at(first.first_channel, kP2p, first.port));
            const FifoEnd end(block, kP2p, first.first_channel, first.port, count);
            u32 spins = 0;
            while (spins < kPatience && !end.looks_ready()) thread.pause(++spins);
            thread.store_relaxed(decision, spins < kPatience ? task.blocks : task.waiting_blocks);
        }
        for (u32 spins = 1; !(blocks = thread.load_acquire(decision)); ++spins) {
            thread.pause(spins);
            if (spins % kSpinsPerCheck == 0 && block.must_stop()) break;
        }
        const Address readers = OX_FIELD(block.device_comm, DeviceComm, blocks_told);
        if (thread.is_last_to_count(readers, task.blocks)) thread.store_relaxed(decision, 0);
    }
    thread.barrier();
    return u32(blocks);
}

}  // namespace ox
