// Puts, signals and waits for signals. Block 0 sees that the targets are still there, and all
// blocks copy into local peers' windows. The last to finish signals, hands the other puts to the
// proxy, and waits. Meanwhile it makes the proxy's copies between windows and host memory, since
// the runtime may take no call of the proxy's until this kernel has ended.
#pragma once

#include "prims/block.h"
#include "prims/copy.h"

namespace ox {

struct OneSidedShared {
    BlockShared common;
    u64 pending_at;       // The latest round of polls that found a wait unfinished.
    u64 copies_asked[2];  // By the round's parity.
    ProxyCopy copy;
    u32 is_last;
};

class OneSided {
    // A block looks this often whether it must stop.
    static constexpr u64 kBytesPerCheck = 4 << 20;
    // A long put has more blocks than run at once. Of the later ones, one in so many looks too.
    static constexpr u32 kBlocksPerCheck = 256;
    static constexpr u64 kMayWrite = 1, kMustStop = 2;

    Block& block;
    const Thread& thread;
    OneSidedShared& shared;
    const OneSidedArguments& arguments;

public:
    OX_FN OneSided(Block& block, OneSidedShared& shared, const OneSidedArguments& arguments)
        : block(block), thread(block.thread), shared(shared), arguments(arguments) {}

    // Reads of one word of host memory take turns, so few blocks make them.
    OX_FN bool enter(u32 index) {
        const Address verdict = OX_FIELD(arguments.state, OneSidedState, verdict);
        if (thread.id() == 0)
            shared.pending_at = block.common.halted[0] = block.common.halted[1] = 0;
        thread.barrier();
        if (index == 0) {
            OX_NO_UNROLL
            for (u32 at = thread.id(); at < arguments.direct_puts; at += thread.count())
                mark(arguments.ops[at]);
            if (thread.id() == block.last_thread() && end_of_ops()) is_halted();
        } else if (thread.id() == 0) {
            u64 word;
            for (u32 spins = 0; !(word = thread.load_relaxed(verdict)); ++spins)
                thread.pause(spins);
            block.common.halted[block.parity] = word == kMustStop;
            if (index >= kBlocksPerCheck && !is_halted() && index % kBlocksPerCheck == 0) {
                OX_NO_UNROLL
                for (u32 at = 0; at < arguments.direct_puts && is_there(arguments.ops[at]);) ++at;
            }
        }
        const bool may_write = block.sync();
        if ((index | thread.id()) == 0 && arguments.blocks > 1)
            thread.store_relaxed(verdict, may_write ? kMayWrite : kMustStop);
        return may_write;
    }

    // The blocks take a put's pieces in turn.
    OX_FN bool copy(u32 index) {
        const u64 piece = arguments.piece_bytes;
        u64 unchecked = 0;
        OX_NO_UNROLL
        for (u32 at = 0; at < arguments.direct_puts; ++at) {
            const OneSidedOp& op = arguments.ops[at];
            const u32 turn = index - op.first_block + (index < op.first_block) * arguments.blocks;
            OX_NO_UNROLL
            for (u64 from = turn * piece; from < op.bytes; from += arguments.blocks * piece) {
                if ((unchecked += piece) > kBytesPerCheck) {
                    unchecked = 0;
                    if (thread.id() == 0 && !is_halted() && index == 0) is_there(op);
                    if (!block.sync()) return false;
                }
                copy_piece(op.source + from, op.target + from, u32(least(piece, op.bytes - from)));
            }
        }
        return true;
    }

    // Whether every other block has finished.
    OX_FN bool is_last() {
        if (arguments.blocks == 1) return true;
        thread.barrier();
        if (thread.id() == 0) {
            thread.fence_device();
            shared.is_last = thread.is_last_to_count(
                OX_FIELD(arguments.state, OneSidedState, blocks_ended), arguments.blocks);
            if (shared.is_last) {
                thread.fence_device();
                thread.store_relaxed(OX_FIELD(arguments.state, OneSidedState, verdict), 0);
                is_halted();
            }
        }
        thread.barrier();
        return shared.is_last;
    }

    OX_FN void leave(bool has_copied) const {
        OX_NO_UNROLL
        for (u32 at = thread.id(); at < arguments.direct_puts; at += thread.count()) {
            const OneSidedOp& op = arguments.ops[at];
            const bool signals = has_copied && op.signals;
            const u64 sent = signals ? thread.load_early(op.count) + op.signals : 0;
            thread.fence();
            if (signals) {
                thread.store_relaxed(op.signal, sent);
                store<u64>(op.count, sent);
            }
            thread.store_relaxed(op.mark, kHasWritten);
        }
    }

    OX_FN void post() const {
        if (!arguments.proxied_puts) return;
        const OneSidedOp* ops = arguments.ops + arguments.direct_puts;
        const Address requests = OX_FIELD(arguments.page, OneSidedPage, requests);
        OX_NO_UNROLL
        for (u32 word = thread.id(); word < arguments.proxied_puts * (sizeof *ops / 8);
             word += thread.count())
            thread.store_relaxed(requests + 8 * word, ((const u64*)ops)[word]);
        OX_NO_UNROLL
        for (u32 at = thread.id(); at < arguments.proxied_puts; at += thread.count())
            thread.store_relaxed(ops[at].signal, 0);
        thread.barrier();
        if (thread.id() == 0)
            thread.store_release(OX_FIELD(arguments.page, OneSidedPage, posted),
                                 arguments.proxied_puts);
        thread.barrier();
    }

    // For the proxy to finish with each source, and for the peers' signals. With no operations, it
    // only makes a copy that the proxy has asked for.
    OX_FN bool wait() {
        if (end_of_ops() && end_of_ops() == arguments.direct_puts) return true;
        OX_NO_UNROLL
        for (u32 at = first_of_thread(); at < end_of_ops(); at += thread.count()) {
            const OneSidedOp& op = arguments.ops[at];
            block.common.operands[at] = op.count ? load<u64>(op.count) + op.bytes : 1;
        }
        announce_serving(1);
        u64 round = 1, copies_seen = 0;
        bool is_well;
        for (;; ++round) {
            OX_NO_UNROLL
            for (u32 at = first_of_thread(); at < end_of_ops(); at += thread.count())
                poll(arguments.ops[at], block.common.operands[at], round);
            const Address asked = OX_FIELD(arguments.page, OneSidedPage, copies_asked);
            if (thread.id() == block.last_thread())
                shared.copies_asked[round & 1] = arguments.serves ? thread.load_relaxed(asked) : 0;
            if (!(is_well = block.sync())) break;
            // A thread that has begun the next round has found this one unfinished too.
            const bool is_pending = shared.pending_at >= round;
            if (shared.copies_asked[round & 1] != copies_seen) {
                serve(copies_seen = shared.copies_asked[round & 1]);
            } else if (is_pending) {
                thread.pause(u32(round));
            }
            if (!is_pending) break;
        }
        announce_serving(0);
        if (thread.id() != 0) return is_well;
        if (arguments.number)
            thread.store_relaxed(OX_FIELD(arguments.page, OneSidedPage, ended), arguments.number);
        // These calls are not counted, so this alone tells the watchdog that a long wait has ended.
        if (round > kSpinsPerCheck) block.report_progress(kP2p, 0, thread.now());
        return is_well;
    }

    // After a failure the stream must not go on to overwrite a source that the network still reads.
    // A proxy that is held up for longer sends nothing more.
    OX_FN void await_proxy() const {
        if (!kHoldsOnFailure || thread.id() != 0) return;
        const u64 start = thread.now();
        OX_NO_UNROLL
        for (u32 at = 0; at < arguments.proxied_puts; ++at) {
            const OneSidedOp& op = arguments.ops[arguments.direct_puts + at];
            while (!thread.load_relaxed(op.signal) && !thread.load_relaxed(op.gone) &&
                   thread.now() - start < 1000 * arguments.ticks_a_millisecond)
                thread.sleep();
        }
    }

private:
    OX_FN u32 end_of_ops() const {
        return arguments.direct_puts + arguments.proxied_puts + arguments.waits;
    }
    OX_FN u32 first_of_thread() const { return arguments.direct_puts + thread.id(); }

    // A target that leaves says so, and then waits for the marks. So either it sees this mark, or
    // this thread sees that it has left. That look is slow, so a GPU trusts it for a millisecond,
    // and the target waits well over that before it reads the marks.
    OX_FN void mark(const OneSidedOp& op) const {
        thread.store_relaxed(op.mark, kWriting);
        const Address seen_at = OX_FIELD(arguments.state, OneSidedState, seen_at) + 8 * op.peer;
        const u64 now = thread.now();
        if (now - thread.load_relaxed(seen_at) < arguments.ticks_a_millisecond) return;
        thread.fence_all();
        if (!is_halted() && is_there(op)) thread.store_relaxed(seen_at, now);
    }

    // Whether this rank and the target both go on. If not, the next sync() tells the block.
    OX_FN bool is_there(const OneSidedOp& op) const {
        const u64 has_left = thread.load_relaxed(op.gone);
        const u64 gone = thread.load_relaxed(OX_FIELD(arguments.status, Status, gone));
        if (block.must_stop()) return false;
        if (!has_left && !has(gone, op.peer)) return true;
        block.fail(kPeerGone, op.peer, kOneSided | op.bytes, 0);
        return false;
    }

    // Unlike `must_stop`, it keeps the word that tells of a suspension, and reads no host memory.
    OX_FN bool is_halted() const {
        const bool is = thread.load_relaxed(OX_FIELD(arguments.device_comm, DeviceComm, halted));
        if (is) block.common.halted[block.parity] = 1;
        return is;
    }

    // `wanted` becomes 0 once the wait has ended.
    OX_FN void poll(const OneSidedOp& op, u64& wanted, u64 round) const {
        if (!wanted) return;
        const auto is_ready = [&]() OX_LAMBDA {
            return (kCheapAcquire ? thread.load_acquire(op.signal)
                                  : thread.load_relaxed(op.signal)) >= wanted;
        };
        if (is_ready()) {
            if (!kCheapAcquire) thread.fence();
            if (op.count) store<u64>(op.count, wanted);
            wanted = 0;
            return;
        }
        shared.pending_at = round;
        if (OX_LIKELY(round % kSpinsPerCheck)) return;
        const u64 signature =
            kOneSided | (op.gone ? kByProxy : 0) | (op.count ? kWaitsForSignals : 0) | op.bytes;
        block.may_still_come(
            {Awaited::word_for(op.peer, !op.count, 0, wanted), signature, kP2p, op.gone}, is_ready);
    }

    OX_FN void announce_serving(u64 is_serving) const {
        if (thread.id() == 0 && arguments.serves && end_of_ops())
            thread.store_relaxed(OX_FIELD(arguments.page, OneSidedPage, is_serving), is_serving);
    }

    // Makes the proxy's copy of that number, unless another kernel has, or the rank has left. The
    // proxy asks for one at a time. Once it has left, it waits for `is_copying`.
    OX_FN void serve(u64 number) const {
        const Address lock = OX_FIELD(arguments.state, OneSidedState, copy_lock);
        const Address made = OX_FIELD(arguments.state, OneSidedState, copies_made);
        const Address is_copying = OX_FIELD(arguments.page, OneSidedPage, is_copying);
        if (thread.id() == 0) {
            shared.copy.bytes = 0;
            if (thread.load_relaxed(made) < number) {
                for (u32 spins = 0; thread.exchange_local(lock, 1); ++spins) thread.pause(spins);
                thread.store_relaxed(is_copying, 1);
                thread.fence_all();
                const Address asked = OX_FIELD(arguments.page, OneSidedPage, copy);
                const ProxyCopy copy = {thread.load_relaxed(asked), thread.load_relaxed(asked + 8),
                                        thread.load_relaxed(asked + 16)};
                if (!thread.load_relaxed(arguments.left) && thread.load_relaxed(made) < number) {
                    shared.copy = copy;
                } else {
                    unlock(lock, is_copying);
                }
            }
        }
        thread.barrier();
        const ProxyCopy copy = shared.copy;
        copy_piece(copy.source, copy.target, u32(copy.bytes));
        thread.barrier();
        if (thread.id() != 0 || !copy.bytes) return;
        thread.store_relaxed(made, number);
        thread.store_release(OX_FIELD(arguments.page, OneSidedPage, copies_made), number);
        unlock(lock, is_copying);
    }

    OX_FN void unlock(Address lock, Address is_copying) const {
        thread.store_relaxed(is_copying, 0);
        thread.store_release(lock, 0);
    }

    OX_FN void copy_piece(Address source, Address target, u32 bytes) const {
#ifdef OX_HOST_LOOPS
        if (thread.count() == 1) return host_copy(source, &target, 1, bytes);
#endif
        using WideTile = Tile<kCopyPacks>;
        const u32 wave = thread.id() / kWave, waves = thread.count() / kWave;
        const u32 rows = WideTile::is_aligned(source | target) ? bytes / WideTile::kBytes : 0;
        OX_NO_UNROLL
        for (u32 row = wave; row < rows; row += waves) {
            const WideTile tile(row, thread.id(), bytes);
            u32 words[WideTile::kWords];
            tile.load_straight(source, words);
            tile.store_straight<kNotByUs>(target, words);
        }
        OX_NO_UNROLL
        for (u32 row = rows * kCopyPacks + wave;; row += waves) {
            const Tile<1> tile(row, thread.id(), bytes);
            if (tile.left <= 0) return;
            u32 words[Tile<1>::kWords];
            tile.load_any(source, words);
            tile.store_any(target, words);
        }
    }
};

OX_FN void run(u32, Thread thread, OneSidedShared& shared, const OneSidedArguments& arguments,
               u32 index) {
    Block block{thread, shared.common, arguments.device_comm, arguments.geometry};
    OneSided calls(block, shared, arguments);
    const bool has_worked = calls.enter(index) && calls.copy(index);
    if (!calls.is_last()) return;
    const bool has_copied = block.sync() && has_worked;
    calls.leave(has_copied);
    if (!has_copied) return block.hold();
    calls.post();
    if (calls.wait()) return;
    block.hold();
    calls.await_proxy();
}

}  // namespace ox
