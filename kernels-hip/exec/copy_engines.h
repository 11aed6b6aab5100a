// The two small kernels around a collective that the copy engines run. docs/copy-engines.md has the
// whole sequence.
//
// A rank's copies are enqueued before it knows where its peers' buffers are, so it assumes that
// they lie where its own do. The first kernel states that as a claim. The second compares the
// claims, and leaves a work list for the kernel that follows: an empty one if all agree, and
// otherwise the call itself. Every rank sees the same claims, and neither kernel touches the links,
// so that call runs as if no copy had been tried.
//
// The waits between them are on gates in the status pages, which src/health/copy_gates.rs opens
// where a peer never will.
#pragma once

#include "prims/block.h"

namespace ox {

class CopyCall {
    Block& block;
    const CopyArguments& arguments;
    const Thread& thread;

public:
    OX_FN CopyCall(Block& block, const CopyArguments& arguments)
        : block(block), arguments(arguments), thread(block.thread) {}

    OX_FN void begin() const {
        const bool halted = is_halted();
        const u64 tag = tag_of(block.collectives_begun(0) + 1);
        // A rank that has failed waits for nobody, and claims nothing.
        each_peer([&](u32 peer) OX_LAMBDA {
            set(done(rank(), peer), halted);
            if (halted) set(ready(rank(), peer), true);
        });
        thread.barrier();
        if (thread.id() == 0) {
            if (!halted) claim(tag);
            // It also covers what earlier launches wrote to the buffers.
            thread.fence();
            block.begin_collective(0, arguments.signature);
        }
        thread.barrier();
        if (!halted) each_peer([&](u32 peer) OX_LAMBDA { set(ready(peer, rank()), true); });
        if (!arguments.waits) return;
        each_peer([&](u32 peer) OX_LAMBDA {
            await(ready(rank(), peer));
            set(ready(rank(), peer), false);
        });
        thread.fence();
    }

    OX_FN void end() const {
        const bool halted = is_halted();
        const u64 tag = tag_of(block.collectives_begun(0));
        if (thread.id() == 0) block.common.halted[0] = block.common.halted[1] = differs() = 0;
        thread.barrier();
        if (!halted) {
            if (arguments.waits) {
                each_peer([&](u32 peer) OX_LAMBDA { set(done(peer, rank()), true); });
                each_peer([&](u32 peer) OX_LAMBDA { await(done(rank(), peer)); });
                thread.barrier();
                thread.fence();
            }
            OX_NO_UNROLL
            for (u32 other = thread.id(); other < ranks(); other += thread.count())
                check(other, tag);
        }
        const bool is_valid = block.sync() && !halted;
        const bool runs_again = is_valid && differs();

        OX_NO_UNROLL
        for (u32 word = thread.id(); word < arguments.words; word += thread.count())
            store<u64>(arguments.spill + 8 * word, ((const u64*)&arguments.task)[word]);
        // A peer that ran a kernel has not closed its gate.
        if (runs_again) each_peer([&](u32 peer) OX_LAMBDA { set(ready(peer, rank()), false); });
        thread.barrier();
        if (thread.id() == 0) {
            store<u32>(OX_FIELD(arguments.spill, Task, count), runs_again);
            thread.store_relaxed(OX_FIELD(state(rank()), CopyState, current), 0);
            if (is_valid) runs_again ? take_back() : count();
        }
        runs_again ? thread.fence() : thread.fence_launches();
    }

private:
    OX_FN u32 rank() const { return block.geometry.rank; }
    OX_FN u32 ranks() const { return block.geometry.ranks; }
    OX_FN u64& differs() const { return block.common.operands[0]; }

    OX_FN static u64 tag_of(u64 number) { return 2 * number + 1; }
    OX_FN Address state(u32 rank) const { return arguments.states[rank]; }
    OX_FN Address claim_of(u32 rank, u64 tag) const {
        return OX_FIELD(state(rank), CopyState, claims) + tag / 2 % 2 * sizeof(CopyClaim);
    }
    OX_FN Address word_of(u32 rank, u32 peer) const {
        return OX_FIELD(state(rank), CopyState, gates) + peer / kGatesInWord * sizeof(GateWord);
    }
    OX_FN Address ready(u32 waiter, u32 peer) const {
        return OX_FIELD(word_of(waiter, peer), GateWord, ready) + peer % kGatesInWord;
    }
    OX_FN Address done(u32 waiter, u32 peer) const {
        return OX_FIELD(word_of(peer, waiter), GateWord, done) + waiter % kGatesInWord;
    }

    OX_FN bool is_halted() const {
        return thread.load_relaxed(OX_FIELD(block.device_comm, DeviceComm, halted));
    }

    template <class Work>
    OX_FN void each_peer(Work work) const {
        OX_NO_UNROLL
        for (u32 peer = thread.id(); peer < ranks(); peer += thread.count()) {
            if (peer != rank()) work(peer);
        }
    }

    OX_FN static void set(Address gate, bool is_open) {
        __atomic_store_n((OX_GLOBAL u8*)gate, is_open, __ATOMIC_RELAXED);
    }
    OX_FN void await(Address gate) const {
        const Address word = gate - gate % sizeof(GateWord);
        for (u32 spins = 1; !u8(thread.load_relaxed(word) >> 8 * (gate - word)); ++spins)
            thread.pause(spins);
    }

    OX_FN void claim(u64 tag) const {
        const Address at = claim_of(rank(), tag);
        thread.store_relaxed(OX_FIELD(at, CopyClaim, tag), tag);
        thread.store_relaxed(OX_FIELD(at, CopyClaim, signature), arguments.signature);
        thread.store_relaxed(OX_FIELD(at, CopyClaim, place), arguments.place);
        thread.store_relaxed(OX_FIELD(state(rank()), CopyState, current), tag);
    }

    // What was copied is valid only if no rank had given up by now. If one had, this waits until
    // the host has learnt why, and fails.
    OX_FN void check(u32 other, u64 tag) const {
        const Address at = claim_of(other, tag);
        const u64 their_tag = thread.load_relaxed(OX_FIELD(at, CopyClaim, tag));
        const u64 signature = thread.load_relaxed(OX_FIELD(at, CopyClaim, signature));
        const u64 place = thread.load_relaxed(OX_FIELD(at, CopyClaim, place));
        const u64 withdrawn = thread.load_acquire(OX_FIELD(state(other), CopyState, withdrawn));
        if ((their_tag ^ tag) | (place ^ arguments.place) |
            ((signature ^ arguments.signature) & ~kTypeBits))
            differs() = 1;
        if (!withdrawn || i64(tag - withdrawn) < 0) return;
        const u32 culprit = u32(thread.load_relaxed(OX_FIELD(state(other), CopyState, culprit)));
        const u64 word = Awaited::word_for(culprit % kMaxLinks, false, 0, tag);
        const auto never = []() OX_LAMBDA { return false; };
        while (block.may_still_come({word, arguments.signature, kCollectives, 0}, never))
            thread.sleep();
    }

    OX_FN void count() const {
        const Address copied = OX_FIELD(state(rank()), CopyState, copied);
        const Address counter = OX_FIELD(block.device_comm, DeviceComm, copied_calls);
        const u64 number = load<u64>(counter) + 1;
        store<u64>(counter, number);
        thread.store_relaxed(copied, number);
        block.count_direct_calls(1);
    }

    // The kernel that follows counts the call anew.
    OX_FN void take_back() const {
        const auto subtract = [](Address at, u64 amount)
                                  OX_LAMBDA { store<u64>(at, load<u64>(at) - amount); };
        const Address sums = OX_FIELD(block.device_comm, DeviceComm, totals) +
                             sizeof(Line) * (arguments.signature >> 60);
        subtract(OX_FIELD(block.device_comm, DeviceComm, collectives_begun), 1);
        subtract(sums, 1);
        subtract(sums + 8, bytes_of_call(arguments.signature));
        thread.store_relaxed(OX_FIELD(state(rank()), CopyState, missed), arguments.place);
    }
};

OX_FN void run(u32, Thread thread, BlockShared& common, const CopyArguments& arguments, u32) {
    Block block{thread, common, arguments.task.device_comm, arguments.task.geometry};
    const CopyCall call(block, arguments);
    arguments.is_end ? call.end() : call.begin();
}

}  // namespace ox
