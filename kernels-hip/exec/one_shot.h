// A shortcut for the commonest small calls: those of one round among a few ranks. It sends exactly
// what exec/ll.h would, so ranks need not agree on which of the two runs.
//
// The time of such a call is that of one wave's chain of instructions and loads. So no thread waits
// for another before it sends, and all that it needs is loaded at once.
#pragma once

#include "prims/ll_buffer.h"

namespace ox {

// Which bytes a channel sends to each rank, and where it puts what it receives. It is pure, and
// the verifier calls it too. An all-reduce's pattern is a constant, which makes it shorter still.
template <bool IsAllReduce>
struct OneShotChunk {
    const CollectiveOp& op;
    const Pattern& pattern;
    const Geometry& geometry;
    const u32 offset;
    const u32 bytes;

    // The channel has one chunk, of whole and aligned 8-byte words.
    OX_FN OneShotChunk(const CollectiveOp& op, const Pattern& pattern, const Geometry& geometry,
                       u32 channel)
        : op(op),
          pattern(pattern),
          geometry(geometry),
          offset(channel * op.chunk_bytes),
          bytes(least(op.chunk_bytes, u32(op.part_bytes) - offset)) {}

    OX_FN bool goes_to(u32 rank) const {
        return IsAllReduce ? rank < geometry.ranks : pattern.to >> rank & 1;
    }
    OX_FN bool comes_from(u32 rank) const {
        return IsAllReduce ? rank < geometry.ranks : pattern.from >> rank & 1;
    }
    OX_FN bool sums() const { return IsAllReduce || op.reduction.op != kCopy; }
    OX_FN Address input_for(u32 rank) const {
        return op.input + offset + (IsAllReduce ? 0 : rank * pattern.input_stride);
    }
    // A sum goes where rank 0's data would.
    OX_FN Address output_for(u32 rank, u32 byte) const {
        return op.output + offset + byte + rank * pattern.output_stride;
    }
};

template <u32 Ranks, bool IsAllReduce>
class OneShot {
    Block& block;
    const CollectiveOp& op;
    const Pattern& pattern;
    const u32 channel;
    const OneShotChunk<IsAllReduce> chunk;

    static constexpr u32 kInputs = IsAllReduce ? 1 : Ranks;
    // The word that goes to each rank.
    struct Words {
        u64 all[kInputs];
        OX_FN u64 to(u32 rank) const { return all[IsAllReduce ? 0 : rank]; }
    };

public:
    OX_FN OneShot(Block& block, const CollectiveOp& op, const Pattern& pattern, u32 channel)
        : block(block),
          op(op),
          pattern(pattern),
          channel(channel),
          chunk(op, pattern, block.geometry, channel) {}

    OX_FN bool run() {
        const u32 id = block.thread.id();
        if (id == 0) block.common.halted[0] = block.common.halted[1] = 0;
        block.thread.barrier();
        block.begin_single(channel, op.signature);

        const Words first = 8 * id < chunk.bytes ? load_inputs(8 * id) : Words{};
        for (u32 at = 8 * block.thread.count() + 128 * id; kPrefetches && at < chunk.bytes;
             at += 128 * block.thread.count()) {
            OX_UNROLL
            for (u32 rank = 0; rank < kInputs; ++rank) {
                if (chunk.goes_to(rank)) prefetch(chunk.input_for(rank) + at);
            }
        }
        const bool halted =
            block.thread.load_relaxed(OX_FIELD(block.device_comm, DeviceComm, halted));
        Link links[Ranks];
        OX_UNROLL
        for (u32 peer = 0; peer < Ranks; ++peer) links[peer] = block.load_link_early(peer);
        const LlBuffer buffer(block, op.signature, channel);
        // One thread handles each peer's header, and needs that peer's link in shared memory.
        OX_NO_UNROLL
        for (u32 peer = block.reverse_id(); peer < block.geometry.ranks;
             peer += block.thread.count()) {
            block.common.links[peer] = block.load_link_early(peer);
        }

        if (halted) {
            block.common.halted[0] = 1;
        } else {
            send(buffer, links, first);
            if (exchange_headers(buffer) && (IsAllReduce || pattern.from))
                receive(buffer, links, first);
        }
        if (!block.sync()) return false;
        buffer.count_round();
        block.end_single(channel, id);
        buffer.clear_if_due();
        return true;
    }

private:
    OX_FN bool is_own(u32 rank) const { return rank == block.geometry.rank; }

    OX_FN Words load_inputs(u32 byte) const {
        Words words;
        OX_UNROLL
        for (u32 rank = 0; rank < kInputs; ++rank)
            words.all[rank] =
                IsAllReduce || chunk.goes_to(rank) ? load<u64>(chunk.input_for(rank) + byte) : 0;
        return words;
    }

    OX_FN bool is_first(u32 byte) const { return byte < 8 * block.thread.count(); }

    OX_FN void send(const LlBuffer& buffer, const Link* links, Words words) const {
        OX_NO_UNROLL
        for (u32 byte = 8 * block.thread.id(); byte < chunk.bytes;
             byte += 8 * block.thread.count()) {
            if (!is_first(byte)) words = load_inputs(byte);
            OX_UNROLL
            for (u32 peer = 0; peer < Ranks; ++peer) {
                const Address at = buffer.in(links[peer].outbox) + buffer.line_at(0, byte);
                const u64 word = words.to(peer);
                if (chunk.goes_to(peer) && !is_own(peer))
                    buffer.send(at, u32(word), u32(word >> 32));
            }
        }
    }

    OX_FN bool exchange_headers(const LlBuffer& buffer) const {
        if (!block.handles_header()) return true;
        buffer.send_headers(op.operand);
        if (op.access == kUnregistered) buffer.send_views(nullptr);
        return buffer.check_headers();
    }

    OX_FN void receive(const LlBuffer& buffer, const Link* links, const Words& first) const {
        const u32 rank = block.geometry.rank;
        u64 own = first.to(0);
        OX_UNROLL
        for (u32 peer = 1; peer < kInputs; ++peer) own = is_own(peer) ? first.to(peer) : own;
        OX_NO_UNROLL
        for (u32 byte = 8 * block.thread.id(); byte < chunk.bytes;
             byte += 8 * block.thread.count()) {
            if (!is_first(byte) && chunk.comes_from(rank))
                own = load<u64>(chunk.input_for(rank) + byte);
            Batch<2, Ranks> batch = {{}, {}, block.geometry.ranks, true, true};
            Address at[Ranks];
            u32 peers[Ranks];
            OX_UNROLL
            for (u32 peer = 0; peer < Ranks; ++peer) {
                const bool is_due = chunk.comes_from(peer) && !is_own(peer);
                peers[peer] = peer;
                at[peer] = is_due ? buffer.in(links[peer].inbox) + buffer.line_at(0, byte) : 0;
                put_element<u64, 8>(batch.words[peer], 0, own);
                batch.operands[peer] = op.operand;
            }
            if (!buffer.receive(at, peers, batch.words)) return;
            store_result(batch, byte);
        }
    }

    OX_FN void store_result(const Batch<2, Ranks>& batch, u32 byte) const {
        if (chunk.sums()) {
            Partial<2> sum = {};
            with_common_sum(op.reduction.format,
                            [&](auto kind) OX_LAMBDA { reduce_batch(kind, sum, batch, 0); });
            return store<u64>(chunk.output_for(0, byte), element<u64, 8>(sum.words, 0));
        }
        OX_UNROLL
        for (u32 rank = 0; rank < Ranks; ++rank) {
            const u64 word = element<u64, 8>(batch.words[rank], 0);
            if (chunk.comes_from(rank)) store<u64>(chunk.output_for(rank, byte), word);
        }
    }
};

template <bool IsAllReduce>
OX_FN bool run_one_shot(Block& block, const CollectiveOp& op, const Pattern& pattern, u32 channel) {
    const u32 ranks = block.geometry.ranks;
    return ranks <= 2   ? OneShot<2, IsAllReduce>(block, op, pattern, channel).run()
           : ranks <= 4 ? OneShot<4, IsAllReduce>(block, op, pattern, channel).run()
                        : OneShot<8, IsAllReduce>(block, op, pattern, channel).run();
}

}  // namespace ox
