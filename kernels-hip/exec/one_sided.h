// Puts, signals and waits for signals. All blocks copy into local peers' windows. The last to
// finish then signals, hands the other puts to the proxy, and waits. No block waits for another.
#pragma once

#include "prims/block.h"
#include "prims/copy.h"

namespace ox {

struct OneSidedShared {
    BlockShared common;
    u32 is_last;
};

class OneSided {
    // A block looks this often whether its target has left.
    static constexpr u64 kBytesPerCheck = 4 << 20;

    Block& block;
    const Thread& thread;
    const OneSidedArguments& arguments;

public:
    OX_FN OneSided(Block& block, const OneSidedArguments& arguments)
        : block(block), thread(block.thread), arguments(arguments) {}

    // A target that leaves says so, and then waits for the marks. So either it sees this block's
    // mark, or this block sees that it has left.
    OX_FN bool enter() {
        if (thread.id() == 0) block.common.halted[0] = block.common.halted[1] = 0;
        thread.barrier();
        OX_NO_UNROLL
        for (u32 at = thread.id(); at < arguments.direct_puts; at += thread.count()) {
            const OneSidedOp& op = arguments.ops[at];
            if (op.bytes) {
                thread.store_relaxed(op.mark, 1);
                thread.fence_all();
            }
            const u64 signals = thread.load_relaxed(op.signal);
            check_target(op);
            block.common.operands[at] = signals;
        }
        if (thread.id() == block.last_thread()) check_halted(true);
        return block.sync();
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
                    if (thread.id() == 0) check_target(op);
                    if (!block.sync()) return false;
                }
                copy_piece(op.source + from, op.target + from, u32(least(piece, op.bytes - from)));
            }
        }
        return true;
    }

    // Whether every other block has finished. All that they wrote has then landed.
    OX_FN bool is_last(u32& shared) {
        thread.barrier();
        if (thread.id() == 0) {
            // Launches run one after another, so the collectives' counter is free.
            const Address counter = OX_FIELD(arguments.device_comm, DeviceComm, blocks_ended);
            const bool is_alone = arguments.blocks == 1;
            if (!is_alone) thread.fence();
            shared = is_alone || thread.is_last_to_count(counter, arguments.blocks);
            if (shared && !is_alone) {
                thread.fence();
                check_halted(false);
            }
        }
        thread.barrier();
        return shared;
    }

    OX_FN void leave(bool has_copied) const {
        OX_NO_UNROLL
        for (u32 at = thread.id(); at < arguments.direct_puts; at += thread.count()) {
            const OneSidedOp& op = arguments.ops[at];
            thread.fence();
            if (has_copied && op.signals)
                thread.store_relaxed(op.signal, block.common.operands[at] + op.signals);
            thread.store_relaxed(op.mark, 0);
        }
    }

    OX_FN void post() const {
        if (!arguments.proxied_puts) return;
        const OneSidedOp* ops = arguments.ops + arguments.direct_puts;
        OX_NO_UNROLL
        for (u32 word = thread.id(); word < arguments.proxied_puts * (sizeof *ops / 8);
             word += thread.count())
            thread.store_relaxed(arguments.requests + 8 * word, ((const u64*)ops)[word]);
        OX_NO_UNROLL
        for (u32 at = thread.id(); at < arguments.proxied_puts; at += thread.count())
            thread.store_relaxed(ops[at].signal, 0);
        thread.barrier();
        if (thread.id() == 0) thread.store_release(arguments.posted, arguments.proxied_puts);
        thread.barrier();
    }

    // For the proxy to finish with each source, and for the peers' signals.
    OX_FN bool wait() {
        const u32 first_wait = arguments.direct_puts + arguments.proxied_puts;
        OX_NO_UNROLL
        for (u32 at = arguments.direct_puts + thread.id(); at < first_wait + arguments.waits;
             at += thread.count()) {
            const OneSidedOp& op = arguments.ops[at];
            const bool is_put = at < first_wait;
            const u64 wanted = is_put ? 1 : thread.load_relaxed(op.mark) + op.bytes;
            const u64 signature =
                kOneSided | (op.gone ? kByProxy : 0) | (is_put ? 0 : kWaitsForSignals) | op.bytes;
            const Awaited awaited = {Awaited::word_for(op.peer, is_put, 0, wanted), signature, kP2p,
                                     op.gone};
            if (!poll(awaited, op.signal, wanted)) break;
            if (!is_put) thread.store_relaxed(op.mark, wanted);
        }
        return block.sync();
    }

private:
    OX_FN void check_target(const OneSidedOp& op) const {
        const u64 has_left = thread.load_relaxed(op.gone);
        const u64 gone = thread.load_relaxed(OX_FIELD(arguments.status, Status, gone));
        if (has_left || has(gone, op.peer)) block.fail(kPeerGone, op.peer, kOneSided | op.bytes, 0);
    }

    // `must_stop` alone would overwrite the word that tells of a suspension.
    OX_FN void check_halted(bool asks_host) const {
        if (thread.load_relaxed(OX_FIELD(arguments.device_comm, DeviceComm, halted))) {
            block.common.halted[block.parity] = 1;
        } else if (asks_host) {
            block.must_stop();
        }
    }

    OX_FN bool poll(const Awaited& awaited, Address signal, u64 wanted) const {
        const auto is_ready = [&]() OX_LAMBDA {
            return (kCheapAcquire ? thread.load_acquire(signal) : thread.load_relaxed(signal)) >=
                   wanted;
        };
        for (u32 spins = 1; !is_ready(); ++spins) {
            if (spins % kSpinsPerCheck == 0 && !block.may_still_come(awaited, is_ready))
                return false;
            thread.pause(spins);
        }
        if (!kCheapAcquire) thread.fence();
        return true;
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
    OneSided calls(block, arguments);
    const bool has_worked = calls.enter() && calls.copy(index);
    if (!calls.is_last(shared.is_last)) return;
    const bool has_copied = block.sync() && has_worked;
    calls.leave(has_copied);
    if (has_copied) calls.post();
    if (!has_copied || !calls.wait()) return block.hold();
    // These calls are not numbered, so this alone tells the watchdog that their waits have ended.
    if (thread.id() == 0) block.report_progress(kP2p, 0, thread.now());
}

}  // namespace ox
