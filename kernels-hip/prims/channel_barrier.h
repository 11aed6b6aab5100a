// Several blocks may share a channel, so that the blocks need not be as few as the connections.
// Each moves a slice of every chunk, and reads the FIFOs' counters for itself. The first block
// alone writes counters and headers, once all have met here.
#pragma once

#include "prims/block.h"

namespace ox {

struct ChannelBlocks {
    u32 count;
    u32 index;
    // What the channel's `arrivals` held before this call's first meeting.
    u64 first_arrivals;
};

// Together the blocks add kMaxChannelBlocks to one word at each meeting, however many they are.
struct ChannelBarrier {
    Block& block;
    ChannelBlocks& blocks;
    u32 channel;

    // Meeting 0, for the whole block. It shows every block what the first has written so far.
    OX_FN bool start() const {
        block.thread.barrier();
        if (block.reverse_id() == 0) {
            // No meeting can end without this block, so only the lower bits may change.
            blocks.first_arrivals = block.thread.load_relaxed(word()) & ~u64(kMaxChannelBlocks - 1);
            arrive();
            wait(0);
        }
        return block.sync();
    }

    // One thread calls this. A barrier must lie between it and the block's accesses.
    OX_FN void arrive() const {
        block.thread.add_release(word(), blocks.index ? 1 : kMaxChannelBlocks + 1 - blocks.count);
    }

    // On false the thread must send nothing more, and go to the next sync().
    OX_FN bool wait(u32 meeting) const {
        const u64 end = blocks.first_arrivals + (u64(meeting) + 1) * kMaxChannelBlocks;
        const auto is_over = [&](u64 arrivals) OX_LAMBDA { return i64(arrivals - end) >= 0; };
        for (u32 spins = 0; !is_over(block.thread.load_acquire(word()));) {
            do {
                block.thread.pause(++spins);
                if (!OX_LIKELY(spins % kSpinsPerCheck) && block.must_stop()) return false;
            } while (!kCheapAcquire && !is_over(block.thread.load_relaxed(word())));
        }
        return true;
    }

private:
    OX_FN Address word() const {
        return OX_FIELD(block.device_comm, DeviceComm, arrivals) + 8 * channel;
    }
};

}  // namespace ox
