// A collective on the ranks' own buffers, with no staging.
//
// Registration is local, so each lane first asks whether every rank offers its buffers. That is the
// round of headers with which a staged call starts too, and a rank with no offer need not wait for
// it. If all do, each reads its part from the others' inputs and writes it to their outputs, and
// says so in a second round.
#pragma once

#include "job.h"
#include "mailbox.h"

namespace ox {

struct DirectState {
    // The call as it runs directly.
    Collective op;
    // Every rank's buffers, as this one sees them.
    View views[kMaxLinks];
    u64 round;
};

class Direct {
    Block& block;
    Moves& moves;
    DirectState& state;
    const Collective& op;
    const u32& lane;

public:
    OX_FN Direct(Block& block, Moves& moves, DirectState& state, const u32& lane)
        : block(block), moves(moves), state(state), op(state.op), lane(lane) {}

    // `offer` is the direct descriptor, and a view for each rank follows it. The round stays open,
    // in case the call is staged after all.
    OX_FN bool ask(const Collective& staged, const Collective* offer) const {
        block.copy_in(state.op, *offer);
        if (block.is_messenger()) {
            const Mailbox box(block, staged.signature, lane);
            const u64 operand = own_operand(staged);
            block.thread.fence_launches();
            box.send_views((const View*)(offer + 1));
            box.send_headers(operand);
            if (box.check_headers(&operand)) receive_views(box, {staged.input, staged.output});
            if (block.reverse_id() == 0) state.round = box.round();
        }
        return block.sync();
    }

    OX_FN bool is_unanimous() const {
        bool all = true;
        for (u32 rank = 0; rank < block.geometry.ranks; ++rank)
            all &= (state.views[rank].input | state.views[rank].output) != 0;
        return all;
    }

    OX_FN void start() const { mailbox(0).scrub_if_due(); }

    // Enters the lane's chunk number `number` in the moves, unless there is none.
    OX_FN bool prepare(u32 number, Job& job) const {
        const u64 offset = (u64(number) * op.lanes + lane) * op.chunk_bytes;
        if (!has_chunk_at(op, offset)) return false;
        const Step step = op.steps[0];
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.thread.id(); peer < ranks; peer += block.thread.count())
            enter(step, offset, peer);
        if (block.is_messenger()) check_offers();

        const u32 targets = count_of(named(step.to));
        const bool per_peer = step.shape == kPerPeer;
        job = {.duty = reduces(op, step) ? kFinish : kMove,
               .is_chained = false,
               .sources = per_peer ? targets : count_of(named(step.from)),
               .targets = per_peer ? 1 : targets,
               .own = block.geometry.rank,
               .longest = op.chunk_bytes};
        return true;
    }

    // After a barrier that follows the last chunk.
    OX_FN bool finish() const {
        const Mailbox box = mailbox(1);
        if (lane == 0 && block.is_middle_thread()) block.count_direct_call();
        // What was read is good only if all the offers still stood after that.
        if (block.is_messenger()) check_offers();
        if (!block.sync()) return false;
        if (block.is_messenger()) {
            const bool wrote_to_peers = op.steps[0].to;
            if (wrote_to_peers) block.thread.fence();
            box.send_headers(0);
            box.check_headers();
            block.thread.fence_launches();
        }
        if (!block.sync()) return false;
        box.count_round();
        box.scrub_if_due();
        return true;
    }

    // After any failure of a call in which this rank made an offer: its caller may go on to use the
    // buffers for something else.
    OX_FN void withdraw() const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.thread.id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            block.thread.store_relaxed(withdrawal_in(block.common.links[peer].outbox), 1);
            block.thread.fence();
        }
    }

private:
    OX_FN Mailbox mailbox(u32 later) const {
        return Mailbox(block, op.signature, lane, state.round + later);
    }

    OX_FN Address withdrawal_in(Address end) const {
        return end + block.lane_at(lane) + kWithdrawnAt;
    }

    // A direct step's `from` and `to` may name this rank, and name it alone if they are empty.
    OX_FN u64 named(u8 peers) const {
        return peers ? ranks_in(peers, op, block.geometry) : u64(1) << block.geometry.rank;
    }

    OX_FN void receive_views(const Mailbox& box, View own) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            View view = own;
            if (peer != block.geometry.rank && !box.receive_view(peer, view)) return;
            state.views[peer] = view;
        }
    }

    // Outputs count as slots here, since there are several.
    OX_FN void enter(const Step step, u64 offset, u32 peer) const {
        const u32 rank = block.geometry.rank;
        const u64 from = named(step.from);
        const u64 to = named(step.to);
        const bool per_peer = step.shape == kPerPeer;
        const bool is_copy = !reduces(op, step);
        const View& source = state.views[is_copy ? __builtin_ctzll(from) : peer];
        const Part part = {locate(op, source.input, step.input, per_peer ? peer : rank),
                           locate(op, state.views[peer].output, step.output, rank),
                           length_of(op, op.total_bytes, rank)};
        const Chunk chunk(op, part, offset);
        moves.sources[peer] = chunk.input;
        moves.outputs[peer] = 0;
        moves.bytes[peer] = chunk.bytes;
        const bool is_there = is_copy && chunk.output == chunk.input;
        if (has(to, peer)) moves.slots[position_in(to, peer)] = is_there ? 0 : chunk.output;
    }

    // Its acquire also makes the peers' inputs safe to read. After a withdrawal it waits until the
    // host has learnt why, and fails.
    OX_FN void check_offers() const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            const Address withdrawal = withdrawal_in(block.common.links[peer].inbox);
            if (OX_LIKELY(!block.thread.load_acquire(withdrawal))) continue;
            const u64 word = Awaited::word_for(peer, false, lane, ~state.round);
            const auto never = []() OX_LAMBDA { return false; };
            while (block.may_still_come({word, op.signature, kCollectives, 0}, never))
                block.thread.sleep();
            return;
        }
    }
};

}  // namespace ox
