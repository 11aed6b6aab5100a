// Runs long sends and receives with remote ranks, whose links have no slots of their own. A kernel
// asks the proxy for each chunk: in a slot of a pool, or in a registered buffer. The first chunk
// goes by exec/p2p.h, whose header tells the receiver if the sizes differ.
#pragma once

#include "prims/block.h"
#include "prims/copy.h"

namespace ox {

// What a slot does once its copy is made.
enum SlotDuty : u8 { kNoDuty, kAsk, kAdvanceAndAsk };

struct PoolState {
    MovesOf<kMaxQueues> moves;
    // For each of the block's slots: its operation, and its chunk of that.
    u32 op[kMaxQueues];
    u32 chunk[kMaxQueues];
    SlotDuty duty[kMaxQueues];
    // Which of the pass's copies the duty follows. With none, that is the first.
    u8 copy[kMaxQueues];
    static_assert(kMaxQueues <= 256);
    bool has_asked[kMaxQueues];
    // The proxy could not use this operation's buffer.
    bool was_declined[kMaxQueues];
    // By the parity of the pass, so that one set is cleared while the other is read.
    u32 copies[2];
    u32 unfinished[2];
    u32 moved[2];
};

// Blocks take the slots in turn, and never wait for one while another could move.
struct Pooled {
    Block& block;
    PoolState& state;
    const Task& task;
    const PooledOp* list;
    u32 index;

    OX_FN bool run() const {
        const u32 total = (task.pool_slots - index + task.blocks - 1) / task.blocks;
        const auto each_slot = [&](auto work) OX_LAMBDA {
            for (u32 own = block.thread.id(); own < total; own += block.thread.count()) work(own);
        };
        each_slot([&](u32 own) OX_LAMBDA { seek(own, slot_of(own).first_op); });
        if (block.thread.id() == 0) clear(0);
        block.thread.barrier();

        for (u32 pass = 0, idle = 0;; pass ^= 1) {
            each_slot([&](u32 own) OX_LAMBDA { poll(own, pass, idle); });
            if (!block.sync()) break;
            if (!state.unfinished[pass]) return true;
            const u32 copies = state.copies[pass];
            idle = state.moved[pass] ? 0 : idle + 1;
            if (block.thread.id() == 0) clear(pass ^ 1);
            if (idle) block.thread.pause(idle);
            u32 first = 0;
            do {
                const u32 end = end_of_batch(state.moves, first, copies);
                copy_all(block.thread, state.moves, first, end - first, 1, chunk_bytes());
                block.thread.barrier();
                each_slot([&](u32 own) OX_LAMBDA {
                    if (copies && state.copy[own] - first >= end - first) return;
                    if (state.duty[own] == kAdvanceAndAsk) advance(own);
                    if (state.duty[own] != kNoDuty && has_work(own)) ask(own);
                });
                first = end;
            } while (first < copies);
        }
        // Not before the caller has acted: peers should hear the cause, and not that a link closed.
        block.hold();
        block.thread.barrier();
        each_slot([&](u32 own) OX_LAMBDA { withdraw(own); });
        return false;
    }

private:
    static constexpr u32 kChunksPerReport = 64;

    OX_FN u32 chunk_bytes() const { return block.geometry.slot_bytes[kP2p]; }
    OX_FN u32 channels() const { return block.geometry.channels; }
    OX_FN const PoolSlot& slot_of(u32 own) const {
        return ((const PoolSlot*)(list + task.count))[index + own * task.blocks];
    }
    OX_FN bool has_work(u32 own) const { return state.op[own] < slot_of(own).end_op; }
    OX_FN void clear(u32 pass) const {
        state.copies[pass] = state.unfinished[pass] = state.moved[pass] = 0;
    }

    // Of the slot's chunk.
    OX_FN const PooledOp& op_of(u32 own) const { return list[state.op[own]]; }
    OX_FN u64 offset_of(u32 own) const { return u64(state.chunk[own]) * chunk_bytes(); }
    OX_FN u32 bytes_of(u32 own) const {
        return u32(least<u64>(chunk_bytes(), op_of(own).bytes - offset_of(own)));
    }
    OX_FN u32 channel_of(u32 own) const { return state.chunk[own] & (channels() - 1); }
    OX_FN Address control_of(u32 own) const {
        return op_of(own).control + channel_of(own) * kControlBytes;
    }
    OX_FN Address request_of(u32 own) const {
        const u32 number = (state.chunk[own] & (slot_of(own).turns - 1)) / channels();
        return control_of(own) + channels() * kControlBytes + number * sizeof(ChunkRequest);
    }
    // A receive needs room for a whole chunk, which a sender of another size might send.
    OX_FN bool is_in_buffer(u32 own) const {
        return op_of(own).is_registered && !state.was_declined[own] &&
               (op_of(own).sending || bytes_of(own) == chunk_bytes());
    }

    // Moves the slot to the first operation from `next` on that has a chunk for it.
    OX_FN void seek(u32 own, u32 next) const {
        state.chunk[own] = slot_of(own).turn;
        while (next < slot_of(own).end_op && list[next].bytes <= offset_of(own)) ++next;
        state.op[own] = next;
        state.has_asked[own] = state.was_declined[own] = false;
    }

    OX_FN void advance(u32 own) const {
        const u32 before = state.chunk[own];
        state.chunk[own] += slot_of(own).turns;
        if (!OX_LIKELY((before ^ state.chunk[own]) < kChunksPerReport))
            block.report_progress(kP2p, index % kMaxChannels, before);
        if (offset_of(own) >= op_of(own).bytes) seek(own, state.op[own] + 1);
    }

    OX_FN void poll(u32 own, u32 pass, u32 idle) const {
        state.duty[own] = kNoDuty;
        state.copy[own] = 0;
        if (!has_work(own)) return;
        state.unfinished[pass] = 1;
        if (state.has_asked[own] && !take_answer(own, idle)) return;
        state.moved[pass] = 1;
        if (!has_work(own)) return;
        const bool has_arrived = state.duty[own] == kAdvanceAndAsk;
        if (!has_arrived) state.duty[own] = kAsk;
        if (!has_arrived && (!op_of(own).sending || is_in_buffer(own))) return;
        const Address buffer = op_of(own).buffer + offset_of(own);
        const u32 copy = block.thread.fetch_increment(state.copies[pass]);
        state.copy[own] = copy;
        state.moves.sources[copy] = has_arrived ? slot_of(own).address : buffer;
        state.moves.slots[copy] = has_arrived ? 0 : slot_of(own).address;
        state.moves.outputs[copy] = has_arrived ? buffer : 0;
        state.moves.bytes[copy] = bytes_of(own);
    }

    OX_FN bool take_answer(u32 own, u32 idle) const {
        const PooledOp& op = op_of(own);
        const Address request = request_of(own);
        const auto is_answered = [&]() OX_LAMBDA {
            return !(block.thread.load_relaxed(request) & kAsked);
        };
        if (!is_answered()) {
            const u64 word =
                Awaited::kPooled | Awaited::word_for(kMaxLinks + op.rank, op.sending,
                                                     channel_of(own), state.chunk[own]);
            if ((idle + 1) % kSpinsPerCheck == 0)
                block.may_still_come({word, op.signature, kP2p, control_of(own) + kBrokenAt},
                                     is_answered);
            return false;
        }
        state.has_asked[own] = false;
        if (block.thread.load_acquire(request) == kDeclined) {
            state.was_declined[own] = true;
        } else if (op.sending || is_in_buffer(own)) {
            advance(own);
        } else {
            state.duty[own] = kAdvanceAndAsk;
        }
        return true;
    }

    // A barrier must lie between this and the block's accesses to the slot.
    OX_FN void ask(u32 own) const {
        const PoolSlot& slot = slot_of(own);
        const bool in_buffer = is_in_buffer(own);
        const bool wraps = (state.chunk[own] & (slot.turns - 1)) + channels() >= slot.turns ||
                           offset_of(own) + u64(channels()) * chunk_bytes() >= op_of(own).bytes;
        const u32 bytes = op_of(own).sending ? bytes_of(own) : chunk_bytes();
        block.thread.store_relaxed(OX_FIELD(request_of(own), ChunkRequest, place),
                                   in_buffer ? op_of(own).buffer + offset_of(own) : slot.offset);
        block.thread.store_release(
            request_of(own), bytes | kAsked | (in_buffer ? kInBuffer : 0) | (wraps ? kWraps : 0));
        state.has_asked[own] = true;
    }

    // The application may reuse its buffers once the launch has ended. The proxy sets its word
    // before it reads this one, so at least one side sees the other's.
    OX_FN void withdraw(u32 own) const {
        if (!has_work(own) || !state.has_asked[own] || !is_in_buffer(own)) return;
        block.thread.store_relaxed(control_of(own) + kWithdrawnAt, 1);
        block.thread.fence();
        while (block.thread.load_acquire(control_of(own) + kExposedAt)) block.thread.sleep();
    }
};

}  // namespace ox
