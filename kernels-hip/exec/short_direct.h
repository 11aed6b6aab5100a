// A shortcut for a direct call of one chunk a channel that is launched alone, among a few ranks.
//
// It asks as exec/direct.h does, and votes in the low bits of the views. If all ranks can, they
// read what they need in one step, or in two with a signal between, and signal that they are done.
// Both signals are lines of the same LL round. Otherwise exec/work_list.h asks again and runs the
// call.
#pragma once

#include "exec/direct.h"

namespace ox {

enum ShortOutcome { kFinished, kFailed, kOutvoted };

struct ShortDirect {
    Block& block;
    const ShortDirectArguments& arguments;
    View* views;
    u32 channel;

    OX_FN ShortOutcome run() const {
        const u32 id = block.thread.id();
        // With no branch between them, these loads are in flight together.
        const Link link = block.load_link_early(least(block.reverse_id(), ranks() - 1));
        const bool halted =
            block.thread.load_early(OX_FIELD(block.device_comm, DeviceComm, halted));
        const u64 round = block.thread.load_early(block.sequence_at(channel));
        if (id == 0) block.common.halted[0] = block.common.halted[1] = 0;
        block.thread.barrier();
        const LlBuffer buffer(block, op().signature, channel, round);
        if (block.is_middle_thread()) begin();
        if (block.handles_header()) ask(buffer, link, halted);
        if (!block.sync()) return kFailed;

        u32 votes = kVoteBits;
        for_each<kMaxShortRanks>([&](u32 rank) OX_LAMBDA {
            if (rank < ranks()) votes &= u32(views[rank].input);
        });
        if (!OX_LIKELY(votes)) {
            if (channel == 0 && block.is_middle_thread()) block.count_direct_calls(-1);
            return kOutvoted;
        }
        // A store at the end would hold up the launch until it had landed.
        buffer.count_round();

        const bool has_two_steps = !(votes & kVoteOneStep);
        const bool holds = !has_two_steps && plan().is_in_place;
        Held held = {};
        if (plan().work == kAddUp && (plan().from || has_two_steps))
            by_ranks([&](auto ranks) OX_LAMBDA { add_up(ranks, has_two_steps, holds, held); });
        if (plan().work == kCopyRoot && plan().from) copy_root(has_two_steps);
        if (has_two_steps && !meet(buffer, false)) return kFailed;
        if (has_two_steps ? plan().parts_from : plan().work == kCollect)
            by_ranks([&](auto ranks) OX_LAMBDA { collect(ranks, has_two_steps); });
        if (!meet(buffer, true)) return kFailed;

        if (holds) {
            for_each<kMostPacks>([&](u32 i) OX_LAMBDA {
                if (i32(i * kGap) < held.left)
                    store_pack<kNotByUs>(held.at + i * kGap, held.packs[i]);
            });
        }
        block.end_single(channel, id);
        buffer.clear_if_due();
        return kFinished;
    }

private:
    static constexpr u32 kMostPacks = kShortLoads / 2, kGap = Tile<1>::kGap;

    // Sums that replace an input, and so must wait until the peers have read that.
    struct Held {
        Pack packs[kMostPacks];
        Address at;
        i32 left;
    };

    template <u32 Ranks>
    struct RankCount {
        static constexpr u32 kRanks = Ranks, kPacks = kShortLoads / Ranks;
    };

    OX_FN const CollectiveOp& op() const { return arguments.op; }
    OX_FN const ShortDirectPlan& plan() const { return arguments.plan; }
    OX_FN u32 ranks() const { return block.geometry.ranks; }
    OX_FN Address input_of(u32 rank) const { return views[rank].input & ~Address(kVoteBits); }

    template <class Visit>
    OX_FN void by_ranks(Visit visit) const {
        if (ranks() <= 2) return visit(RankCount<2>{});
        if (ranks() <= 4) return visit(RankCount<4>{});
        visit(RankCount<8>{});
    }

    template <class Work>
    OX_FN void each_rank(Work work) const {
        OX_NO_UNROLL
        for (u32 rank = block.reverse_id(); rank < ranks(); rank += block.thread.count()) {
            // A wave has a thread for each rank, and without the loop sm_80 spills nothing.
            if (!work(rank) || kWave >= kMaxShortRanks) return;
        }
    }

    OX_FN u32 own_votes() const {
        u32 packs = 0;
        by_ranks([&](auto count) OX_LAMBDA { packs = count.kPacks; });
        const bool can_hold = plan().chunk_bytes <= packs * sizeof(Pack) * block.thread.count();
        return plan().votes & ~(plan().is_in_place && !can_hold ? kVoteOneStep : 0);
    }

    // The call counts as direct from here, since a later store to the host would hold up its end.
    OX_FN void begin() const {
        block.begin_task(arguments.task, channel, nullptr);
        if (channel == 0 || op().protocol == kSimple)
            block.begin_collective(channel, op().signature);
        if (channel == 0) block.count_direct_calls(1);
    }

    // `first` is the link to the thread's first rank.
    OX_FN void ask(const LlBuffer& buffer, const Link& first, bool halted) const {
        const u32 votes = own_votes();
        block.thread.fence_launches();
        each_rank([&](u32 rank) OX_LAMBDA {
            const Link link = rank == block.reverse_id() ? first : block.load_link(rank);
            const View view = arguments.views[rank];
            if (!halted && rank != block.geometry.rank)
                buffer.send_question(link, op().operand, {view.input | votes, view.output});
            block.common.links[rank] = link;
            views[rank] = {op().input | votes, op().output};
            return true;
        });
        if (halted) {
            block.common.halted[0] = 1;
            return;
        }
        each_rank([&](u32 rank) OX_LAMBDA {
            return rank == block.geometry.rank || buffer.receive_question(rank, views[rank]);
        });
    }

    // Tells the peers that the block's reads and writes so far are done, and waits for theirs. What
    // was read is valid only if no peer had withdrawn its buffers by then.
    OX_FN bool meet(const LlBuffer& buffer, bool is_last) const {
        block.thread.barrier();
        if (block.handles_header()) {
            if (!is_last) block.thread.fence();
            const u32 line = buffer.line_at(0, 8 * is_last);
            u32 withdrawn = kMaxShortRanks;
            each_rank([&](u32 peer) OX_LAMBDA {
                if (peer == block.geometry.rank) return true;
                const Address word = withdrawal_in(block, block.common.links[peer].inbox, channel);
                const u64 has_withdrawn = is_last ? block.thread.load_relaxed(word) : 0;
                buffer.send(buffer.outbox(peer) + line, 0, 0);
                withdrawn = has_withdrawn ? peer : withdrawn;
                return true;
            });
            each_rank([&](u32 peer) OX_LAMBDA {
                return peer == block.geometry.rank ||
                       buffer.await_signal(peer, line, peer != withdrawn);
            });
            if (is_last) block.thread.fence_launches();
        }
        return block.sync();
    }

    // What is left of `length` for this channel's chunk.
    OX_FN u32 share_of(i32 length, u32 chunk_bytes) const {
        const i32 left = length - i32(channel * chunk_bytes);
        return left > 0 ? least(u32(left), chunk_bytes) : 0;
    }

    // Of the channel's chunk of a rank's part, in two steps.
    OX_FN u32 bytes_of_part(u32 rank) const {
        const i32 left = plan().bytes - rank * plan().part_bytes;
        return share_of(least<i32>(left, plan().part_bytes), plan().part_chunk_bytes);
    }

    // What the channel takes of the inputs.
    struct Span {
        u32 start;
        u32 bytes;
    };
    OX_FN Span first_span(bool has_two_steps) const {
        const u32 rank = block.geometry.rank;
        if (!has_two_steps)
            return {channel * plan().chunk_bytes, share_of(plan().bytes, plan().chunk_bytes)};
        return {rank * plan().part_bytes + channel * plan().part_chunk_bytes, bytes_of_part(rank)};
    }

    OX_FN Address relay_in(Address end) const { return end + block.fifo_at(kCollectives, channel); }

    OX_FN void copy_root(bool has_two_steps) const {
        using ThreadTile = Tile<kShortLoads>;
        const Span span = first_span(has_two_steps);
        const Address source = input_of(op().root) + plan().source_at + span.start;
        OX_NO_UNROLL
        for (u32 index = block.thread.id() / kWave;; index += block.thread.count() / kWave) {
            const ThreadTile tile(index, block.thread.id(), span.bytes);
            if (tile.left <= 0) return;
            u32 words[ThreadTile::kWords];
            tile.load_rounded(source, words);
            tile.store_rounded(op().output + span.start, words);
        }
    }

    OX_FN void add_up(auto count, bool has_two_steps, bool holds, Held& held) const {
        using ThreadTile = Tile<count.kPacks>;
        const u32 start = first_span(has_two_steps).start, bytes = first_span(has_two_steps).bytes;
        const bool relays = plan().is_relayed && op().root != block.geometry.rank;
        const Address target =
            relays ? relay_in(block.common.links[op().root].outbox) : op().output + start;
        OX_NO_UNROLL
        for (u32 index = block.thread.id() / kWave;; index += block.thread.count() / kWave) {
            const ThreadTile tile(index, block.thread.id(), bytes);
            if (tile.left <= 0) return;
            Batch<ThreadTile::kWords, count.kRanks> batch = {{}, {}, ranks(), true, true};
            for_each<count.kRanks>([&](u32 peer) OX_LAMBDA {
                if (peer < ranks())
                    tile.load_rounded(input_of(peer) + plan().source_at + start, batch.words[peer]);
                batch.operands[peer] = op().operand;
            });
            Partial<ThreadTile::kWords> sum = {};
            with_common_sum(op().reduction.format,
                            [&](auto kind) OX_LAMBDA { reduce_batch(kind, sum, batch, 0); });
            if (!holds) {
                tile.store_rounded(target, sum.words);
                continue;
            }
            for_each<ThreadTile::kWords>(
                [&](u32 i) OX_LAMBDA { held.packs[i / 4][i % 4] = sum.words[i]; });
            // Such a barrier waits for a load only if a store depends on it.
            if (!kBarrierAwaitsStores && kWave > 1) {
                u32 any = 0;
                for_each<count.kPacks>([&](u32 i) OX_LAMBDA { any |= sum.words[4 * i]; });
                *(volatile u32*)block.common.operands = any;
            }
            held.at = target + tile.offset;
            held.left = least<i32>(tile.left, ThreadTile::kBytes);
            return;
        }
    }

    OX_FN void collect(auto count, bool has_two_steps) const {
        using ThreadTile = Tile<count.kPacks>;
        const u32 from = has_two_steps ? plan().parts_from : plan().from;
        const u32 chunk_bytes = has_two_steps ? plan().part_chunk_bytes : plan().chunk_bytes;
        const u32 start = channel * chunk_bytes;
        const auto tile_of = [&](u32 peer, u32 index) OX_LAMBDA {
            const u32 bytes = !has(from, peer) ? 0
                              : has_two_steps  ? bytes_of_part(peer)
                                               : share_of(plan().bytes, chunk_bytes);
            return ThreadTile(index, block.thread.id(), bytes);
        };
        OX_NO_UNROLL
        for (u32 index = block.thread.id() / kWave; index * ThreadTile::kBytes < chunk_bytes;
             index += block.thread.count() / kWave) {
            u32 words[count.kRanks][ThreadTile::kWords];
            for_each<count.kRanks>([&](u32 peer) OX_LAMBDA {
                const Address source = !has_two_steps ? input_of(peer) + plan().source_at + start
                                       : plan().is_relayed
                                           ? relay_in(block.common.links[peer].inbox)
                                           : views[peer].output + peer * plan().part_bytes + start;
                tile_of(peer, index).load_rounded(source, words[peer]);
            });
            for_each<count.kRanks>([&](u32 peer) OX_LAMBDA {
                const Address target = op().output + peer * plan().part_bytes + start;
                tile_of(peer, index).template store_rounded<kNotByUs>(target, words[peer]);
            });
        }
    }
};

}  // namespace ox
