// A collective on the ranks' own buffers, with no staging.
//
// Registration is local, so each channel first asks whether every rank offers its buffers. That is
// the round of headers with which a staged call starts too, and a rank with no offer need not wait
// for it. If all do, each reads what it needs from the others' buffers, and says so in a last
// round.
//
// A rank never writes a peer's buffers, so one that has aborted may reuse them at once. Where ranks
// share the work, each chunk takes two steps with a round between: a rank makes its own part of
// the result, and then reads the others' parts.
#pragma once

#include "prims/data_op.h"
#include "prims/ll_buffer.h"

namespace ox {

struct DirectState {
    // The call as it runs directly.
    Collective op;
    // Every rank's buffers, as this one sees them.
    View views[kMaxLinks];
    u64 round;
    Job job;
};

class Direct {
    static constexpr u32 kJobsPerReport = 32;

    Block& block;
    Moves& moves;
    DirectState& state;
    const Collective& op;
    const u32& channel;

public:
    OX_FN Direct(Block& block, Moves& moves, DirectState& state, const u32& channel)
        : block(block), moves(moves), state(state), op(state.op), channel(channel) {}

    // `offer` is the direct descriptor, and a view for each rank follows it. The round stays open,
    // in case the call is staged after all.
    OX_FN bool ask(const Collective& staged, const Collective* offer) const {
        block.copy_in(state.op, *offer);
        if (block.is_messenger()) {
            const LlBuffer box(block, staged.signature, channel);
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

    OX_FN void start() const { ll_buffer(0).scrub_if_due(); }

    // Enters the channel's job number `number` in the moves, unless there is none.
    OX_FN bool prepare(u32 number) const {
        const u32 stage = has_two_steps() ? number % 2 : 0;
        const u32 chunk = has_two_steps() ? number / 2 : number;
        if (stage == 0 && rounds_before(number)) ll_buffer(rounds_before(number)).scrub_if_due();
        const u64 offset = (u64(chunk) * op.channels + channel) * op.chunk_bytes;
        if (!has_chunk_at(op, offset)) return false;
        if (!OX_LIKELY(~number % kJobsPerReport) && block.is_middle_thread())
            block.report_progress(kCollectives, channel, number);
        const TemplateStep step = op.steps[stage];
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.thread.id(); peer < ranks; peer += block.thread.count())
            enter(step, chunk, offset, peer);
        if (block.is_messenger()) {
            if (stage == 1) exchange_headers(ll_buffer(chunk + 1));
            check_offers();
        }
        if (block.thread.id() == 0) {
            state.job = {.phase = reduces(op, step) ? kFinish : kMove,
                         .is_chained = false,
                         .sources = count_of(named(step.from)),
                         .targets = 1,
                         .own = block.geometry.rank,
                         .longest = op.chunk_bytes};
        }
        return true;
    }

    // After a barrier that follows the last of the channel's `jobs`.
    OX_FN bool finish(u32 jobs) const {
        const LlBuffer box = ll_buffer(rounds_before(jobs) + 1);
        if (channel == 0 && block.is_middle_thread()) block.count_direct_call();
        // What was read is good only if all the offers still stood after that.
        if (block.is_messenger()) check_offers();
        if (!block.sync()) return false;
        if (block.is_messenger()) {
            exchange_headers(box);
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
    OX_FN LlBuffer ll_buffer(u32 later) const {
        return LlBuffer(block, op.signature, channel, state.round + later);
    }

    OX_FN Address withdrawal_in(Address end) const {
        return end + block.channel_at(channel) + kWithdrawnAt;
    }

    OX_FN bool has_two_steps() const { return op.step_count == 2; }
    OX_FN u32 rounds_before(u32 job) const { return has_two_steps() ? job / 2 : 0; }

    // Tells the peers that the block's reads and writes so far are done.
    OX_FN void exchange_headers(const LlBuffer& box) const {
        block.thread.fence();
        box.send_headers(0);
        box.check_headers();
    }

    // A direct step's `from` may name this rank.
    OX_FN u64 named(u8 peers) const { return ranks_in(peers, op, block.geometry); }

    // A reduce has no output but the root's, so the parts go there through the collectives' slots.
    // The round after a chunk proves that the root has read the one before, so two halves will do.
    OX_FN Address relay_in(Address end, u32 chunk) const {
        const u32 half = block.fifo_bytes(kCollectives) / 2;
        return end + block.channel_at(channel) + block.slots_at(kCollectives) + chunk % 2 * half;
    }

    OX_FN void receive_views(const LlBuffer& box, View own) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            View view = own;
            if (peer != block.geometry.rank && !box.receive_view(peer, view)) return;
            state.views[peer] = view;
        }
    }

    // Targets count as slots here, since peers may read them soon.
    OX_FN void enter(const TemplateStep step, u32 chunk, u64 offset, u32 peer) const {
        const u32 rank = block.geometry.rank;
        const u64 from = named(step.from);
        if (!has(from, peer)) return;
        const View& view = state.views[peer];
        const u32 part = step.shape == kPerPeer ? peer : rank;
        const Address source = step.stage ? locate(op, view.output, step.input, peer)
                                          : locate(op, view.input, step.input, rank);
        const Address target = locate(op, state.views[rank].output, step.output, part);
        Chunk moved(op, {source, target, length_of(op, op.total_bytes, part)}, offset);
        if (!step.input) {
            moved.input =
                peer == rank ? moved.output : relay_in(block.common.links[peer].inbox, chunk);
        }
        if (!step.output) moved.output = relay_in(block.common.links[op.root].outbox, chunk);

        const u32 index = position_in(from, peer);
        const bool is_there = !reduces(op, step) && moved.output == moved.input;
        moves.sources[index] = moved.input;
        moves.slots[index] = moved.output;
        moves.outputs[index] = 0;
        moves.bytes[index] = is_there ? 0 : moved.bytes;
    }

    // Its acquire also makes the peers' buffers safe to read. After a withdrawal it waits until the
    // host has learnt why, and fails.
    OX_FN void check_offers() const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            const Address withdrawal = withdrawal_in(block.common.links[peer].inbox);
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
