// A direct call: a collective that reads the ranks' own buffers, with no staging.
//
// Registration is local, so each channel first asks whether every rank's buffers are registered. It
// asks in the round of headers with which a staged call starts too, and an unregistered rank need
// not wait for the answers. If all are registered, each rank reads what it needs from the others'
// buffers, and tells them in a last round that it is done.
//
// A rank never writes a peer's buffers, so one that has aborted may reuse them at once. Where ranks
// share the work, each chunk takes two steps with a round between: a rank makes its own part of
// the result, and then reads the others' parts.
#pragma once

#include "exec/addressing.h"
#include "prims/data_op.h"
#include "prims/ll_buffer.h"

namespace ox {

// All that precedes `DirectState` is pure, and the verifier calls it too.

// A channel's step on one of its chunks.
struct DirectItem {
    u32 stage;
    u32 chunk;
};

OX_FN bool has_two_steps(const CollectiveOp& op) { return op.step_count == 2; }

OX_FN DirectItem direct_item(const CollectiveOp& op, u32 number) {
    return {has_two_steps(op) ? number % 2 : 0, has_two_steps(op) ? number / 2 : number};
}

// A reduce has no output but the root's, so the other ranks' parts go there through the slots of
// their FIFOs. The round after a chunk proves that the root has read the one before, so chunks can
// take the two halves of the slots in turn.
OX_FN u32 relay_offset(u32 fifo_bytes, u32 chunk) { return chunk % 2 * (fifo_bytes / 2); }

// Fills the entries of the moves for what this rank takes from `peer`, which may be itself.
// `inbox(rank)` and `outbox(rank)` are where the chunk is relayed. Targets count as slots here,
// since peers may read them soon.
template <class Inbox, class Outbox>
OX_FN void fill_direct_moves(Moves& moves, const CollectiveOp& op, const TemplateStep step,
                             const Geometry& geometry, const View* views, u64 offset, u32 peer,
                             Inbox inbox, Outbox outbox) {
    const u32 rank = geometry.rank;
    const u64 from = ranks_in(step.from, op, geometry);
    if (!has(from, peer)) return;
    const View& view = views[peer];
    const u32 part = step.shape == kPerPeer ? peer : rank;
    const Address source = step.stage ? locate(op, view.output, step.input, peer)
                                      : locate(op, view.input, step.input, rank);
    const Address target = locate(op, views[rank].output, step.output, part);
    Chunk moved(op, {source, target, length_of(op, op.total_bytes, part)}, offset);
    if (!step.input) moved.input = peer == rank ? moved.output : inbox(peer);
    if (!step.output) moved.output = outbox(op.root);

    const u32 index = position_in(from, peer);
    const bool is_there = !reduces(op, step) && moved.output == moved.input;
    moves.sources[index] = moved.input;
    moves.slots[index] = moved.output;
    moves.outputs[index] = 0;
    moves.bytes[index] = is_there ? 0 : moved.bytes;
}

OX_FN DataOp direct_data_op(const CollectiveOp& op, const TemplateStep step,
                            const Geometry& geometry) {
    return {.phase = reduces(op, step) ? kFinish : kMove,
            .is_chained = false,
            .sources = count_of(ranks_in(step.from, op, geometry)),
            .targets = 1,
            .own = geometry.rank,
            .longest = op.chunk_bytes};
}

// The word in one end of a link by which the sender withdraws its buffers.
OX_FN Address withdrawal_in(const Block& block, Address end, u32 channel) {
    return end + block.channel_at(channel) + kWithdrawnAt;
}

// Tells the peers, after any failure of a registered call, that they must not trust this rank's
// buffers: its caller may go on to use them for something else.
OX_FN void withdraw(const Block& block, u32 channel) {
    for (u32 peer = block.thread.id(); peer < block.geometry.ranks; peer += block.thread.count()) {
        if (peer == block.geometry.rank) continue;
        block.thread.store_relaxed(withdrawal_in(block, block.common.links[peer].outbox, channel),
                                   1);
        block.thread.fence();
    }
}

struct DirectState {
    // The call as it runs directly.
    CollectiveOp op;
    // Every rank's buffers, as this one sees them.
    View views[kMaxLinks];
    u64 round;
    DataOp data_op;
};

class Direct {
    static constexpr u32 kDataOpsPerReport = 32;

    Block& block;
    Moves& moves;
    DirectState& state;
    const CollectiveOp& op;
    const u32& channel;

public:
    OX_FN Direct(Block& block, Moves& moves, DirectState& state, const u32& channel)
        : block(block), moves(moves), state(state), op(state.op), channel(channel) {}

    // `direct` is the direct descriptor, and a view for each rank follows it. The round is not
    // counted yet, in case the call is staged after all.
    OX_FN bool ask(const CollectiveOp& staged, const CollectiveOp* direct) const {
        block.copy_in(state.op, *direct);
        if (block.handles_header()) {
            const LlBuffer buffer(block, staged.signature, channel);
            const u64 operand = own_operand(staged);
            block.thread.fence_launches();
            buffer.send_views((const View*)(direct + 1));
            buffer.send_headers(operand);
            if (buffer.check_headers(&operand))
                receive_views(buffer, {staged.input, staged.output});
            if (block.reverse_id() == 0) state.round = buffer.round();
        }
        return block.sync();
    }

    OX_FN bool all_registered() const {
        bool all = true;
        for (u32 rank = 0; rank < block.geometry.ranks; ++rank)
            all &= (state.views[rank].input | state.views[rank].output) != 0;
        return all;
    }

    OX_FN void start() const { ll_buffer(0).clear_if_due(); }

    // Enters the channel's data op number `number` in the moves, unless there is none.
    OX_FN bool prepare(u32 number) const {
        const auto [stage, chunk] = direct_item(op, number);
        if (stage == 0 && rounds_before(number)) ll_buffer(rounds_before(number)).clear_if_due();
        const u64 offset = chunk_offset(op, channel, chunk);
        if (!has_chunk_at(op, offset)) return false;
        if (!OX_LIKELY(~number % kDataOpsPerReport) && block.is_middle_thread())
            block.report_progress(kCollectives, channel, number);
        const TemplateStep step = op.steps[stage];
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.thread.id(); peer < ranks; peer += block.thread.count())
            enter(step, chunk, offset, peer);
        if (block.handles_header()) {
            if (stage == 1) exchange_headers(ll_buffer(chunk + 1));
            check_withdrawals();
        }
        if (block.thread.id() == 0) state.data_op = direct_data_op(op, step, block.geometry);
        return true;
    }

    // After a barrier that follows the last of the channel's `data_ops`.
    OX_FN bool finish(u32 data_ops) const {
        const LlBuffer buffer = ll_buffer(rounds_before(data_ops) + 1);
        if (channel == 0 && block.is_middle_thread()) block.count_direct_calls(1);
        // What was read is valid only if no peer had withdrawn its buffers by then.
        if (block.handles_header()) check_withdrawals();
        if (!block.sync()) return false;
        if (block.handles_header()) {
            exchange_headers(buffer);
            block.thread.fence_launches();
        }
        if (!block.sync()) return false;
        buffer.count_round();
        buffer.clear_if_due();
        return true;
    }

private:
    OX_FN LlBuffer ll_buffer(u32 later) const {
        return LlBuffer(block, op.signature, channel, state.round + later);
    }

    OX_FN u32 rounds_before(u32 data_op) const { return has_two_steps(op) ? data_op / 2 : 0; }

    // Tells the peers that the block's reads and writes so far are done.
    OX_FN void exchange_headers(const LlBuffer& buffer) const {
        block.thread.fence();
        buffer.send_headers(0);
        buffer.check_headers();
    }

    OX_FN Address relay_in(Address end, u32 chunk) const {
        return end + block.fifo_at(kCollectives, channel) +
               relay_offset(block.fifo_bytes(kCollectives), chunk);
    }

    OX_FN void receive_views(const LlBuffer& buffer, View own) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            View view = own;
            if (peer != block.geometry.rank && !buffer.receive_view(peer, view)) return;
            state.views[peer] = view;
            moves.operands[peer] = block.common.operands[peer];
        }
    }

    OX_FN void enter(const TemplateStep step, u32 chunk, u64 offset, u32 peer) const {
        const Link* links = block.common.links;
        const auto inbox = [&](u32 rank) OX_LAMBDA { return relay_in(links[rank].inbox, chunk); };
        const auto outbox = [&](u32 rank) OX_LAMBDA { return relay_in(links[rank].outbox, chunk); };
        fill_direct_moves(moves, op, step, block.geometry, state.views, offset, peer, inbox,
                          outbox);
    }

    // Its acquire also makes the peers' buffers safe to read. After a withdrawal it waits until the
    // host has learnt why, and fails.
    OX_FN void check_withdrawals() const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            const Address withdrawal =
                withdrawal_in(block, block.common.links[peer].inbox, channel);
            if (OX_LIKELY(!block.thread.load_acquire(withdrawal))) continue;
            const u64 word = Awaited::word_for(peer, false, channel, ~state.round);
            const auto never = []() OX_LAMBDA { return false; };
            while (block.may_still_come({word, op.signature, kCollectives, 0}, never))
                block.thread.sleep();
            return;
        }
    }
};

}  // namespace ox
