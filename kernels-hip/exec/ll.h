// The LL protocol: runs a template through LL buffers, for small messages. Each chunk is one round.
#pragma once

#include "exec/addressing.h"
#include "prims/ll_buffer.h"

namespace ox {

// The bytes of part `part` that a step works on. This and the next are pure, for the verifier.
OX_FN Chunk ll_chunk(const CollectiveOp& op, const TemplateStep& step, const Geometry& geometry,
                     u32 part, u64 offset) {
    return Chunk(op, part_of(op, expand(step, op, geometry), part), offset);
}

// The ranks whose data a fused step takes, in the order of the reduction. It may be among them.
OX_FN u64 ll_sources(const CollectiveOp& op, const TemplateStep& step, const Geometry& geometry) {
    const u64 own = u64(step.input != kNowhere) << geometry.rank;
    return peers_in(step.from, op, geometry) | own;
}

class Ll {
    static constexpr u32 kRoundsPerReport = 1024;

    Block& block;
    const CollectiveOp& op;
    const u32 channel;
    u64 offset;

public:
    OX_FN Ll(Block& block, const CollectiveOp& op, u32 channel)
        : block(block), op(op), channel(channel), offset(chunk_offset(op, channel, 0)) {}

    OX_FN bool run(auto family) {
        const u64 operand = own_operand(op);
        for (; has_chunk_at(op, offset); offset += chunk_stride(op)) {
            const LlBuffer buffer(block, op.signature, channel);
            buffer.send_headers(operand);
            if (op.access == kUnregistered) buffer.send_views(nullptr);
            u32 index = 0;
            OX_NO_UNROLL
            for (u32 stage = 0; stage < 2 || index < op.step_count; ++stage) {
                bool alive = true;
                if (stage == 1) {
                    buffer.count_round();
                    alive = buffer.check_headers(&operand);
                    if (op.reduction.operand != kCommon && !block.sync()) return false;
                }
                OX_NO_UNROLL
                for (; index < op.step_count && op.steps[index].stage == stage; ++index) {
                    const TemplateStep step = op.steps[index];
                    alive = alive && (step.shape == kFused ? run_fused(family, buffer, step)
                                                           : run_per_peer(buffer, step));
                }
                if (!block.sync()) return false;
            }
            buffer.clear_if_due();
            if (!OX_LIKELY(~buffer.round() % kRoundsPerReport) && block.is_middle_thread())
                block.report_progress(kCollectives, channel, buffer.round());
        }
        return true;
    }

private:
    OX_FN bool run_fused(auto family, const LlBuffer& buffer, const TemplateStep step) const {
        const Chunk chunk = ll_chunk(op, step, block.geometry, block.geometry.rank, offset);
        const u64 to = peers_in(step.to, op, block.geometry);
        const u64 sources = ll_sources(op, step, block.geometry);
        for (u32 byte = 8 * block.thread.id(); byte < chunk.bytes;
             byte += 8 * block.thread.count()) {
            Partial<2> result = {};
            if (step.input) load_clipped<2>(chunk.input + byte, chunk.bytes - byte, result.words);
            if ((step.from || reduces(op, step)) &&
                !gather(family, buffer, step, sources, byte, result))
                return false;
            for (u64 rest = to; rest; rest &= rest - 1) {
                const Address at =
                    buffer.outbox(__builtin_ctzll(rest)) + buffer.line_at(step.stage, byte);
                buffer.send(at, result.words[0], result.words[1]);
            }
            if (chunk.output)
                store_clipped<2>(chunk.output + byte, chunk.bytes - byte, result.words);
        }
        return true;
    }

    // Replaces this rank's input in `result` by the reduction of all sources, or by the only one.
    OX_FN bool gather(auto family, const LlBuffer& buffer, const TemplateStep step, u64 sources,
                      u32 byte, Partial<2>& result) const {
        const u32 own[2] = {result.words[0], result.words[1]};
        OX_NO_UNROLL
        for (u64 rest = sources; rest;) {
            Batch<2, kLlSources> batch;
            batch.first = rest == sources;
            batch.count = least(kLlSources, count_of(rest));
            Address at[kLlSources];
            u32 peers[kLlSources];
            OX_UNROLL
            for (u32 i = 0; i < kLlSources; ++i, rest &= rest - 1) {
                peers[i] = rest ? __builtin_ctzll(rest) : block.geometry.rank;
                const bool is_peer = peers[i] != block.geometry.rank;
                at[i] = is_peer ? buffer.inbox(peers[i]) + buffer.line_at(step.stage - 1, byte) : 0;
                batch.words[i][0] = own[0];
                batch.words[i][1] = own[1];
                batch.operands[i] =
                    op.reduction.operand == kCommon ? op.operand : operand_of(peers[i]);
            }
            batch.last = !rest;
            if (!buffer.receive(at, peers, batch.words)) return false;
            if (reduces(op, step)) {
                with_operator(family, op.reduction, [&](auto kind) OX_LAMBDA {
                    reduce_batch(kind, result, batch, op.reduction.divisor);
                });
            } else {
                result.words[0] = batch.words[0][0];
                result.words[1] = batch.words[0][1];
            }
        }
        return true;
    }

    OX_FN u64 operand_of(u32 rank) const { return block.common.operands[rank]; }

    // Each peer gets a team of threads. Each rank starts at a different peer.
    OX_FN bool run_per_peer(const LlBuffer& buffer, const TemplateStep step) const {
        const u32 others = block.geometry.ranks - 1;
        const u64 linked = peers_in(step.from | step.to, op, block.geometry);
        const u32 teams = least(others, block.thread.count());
        const u32 team_size = block.thread.count() / teams;
        const u32 team = block.thread.id() / team_size;
        if (team >= teams) return true;
        OX_NO_UNROLL
        for (u32 turn = team; turn < others; turn += teams) {
            const u32 ahead = block.geometry.rank + 1 + turn;
            const u32 peer = ahead > others ? ahead - others - 1 : ahead;
            const u32 first = 8 * (block.thread.id() - team * team_size);
            if (has(linked, peer) && !move_part(buffer, step, peer, first, 8 * team_size))
                return false;
        }
        return true;
    }

    OX_FN bool move_part(const LlBuffer& buffer, const TemplateStep step, u32 peer, u32 first,
                         u32 gap) const {
        const Chunk chunk = ll_chunk(op, step, block.geometry, peer, offset);
        OX_NO_UNROLL
        for (; first < chunk.bytes; first += kBatch * gap) {
            u32 words[kBatch][2] = {};
            Address at[kBatch];
            OX_UNROLL
            for (u32 i = 0; i < kBatch; ++i) {
                const u32 byte = first + i * gap;
                const bool exists = byte < chunk.bytes;
                at[i] = exists && step.from
                            ? buffer.inbox(peer) + buffer.line_at(step.stage - 1, byte)
                            : 0;
                if (exists && step.to)
                    load_clipped<2>(chunk.input + byte, chunk.bytes - byte, words[i]);
            }
            if (step.from && !buffer.receive(at, {peer, peer, peer, peer}, words)) return false;
            OX_UNROLL
            for (u32 i = 0; i < kBatch; ++i) {
                const u32 byte = first + i * gap;
                if (byte >= chunk.bytes) break;
                if (step.to)
                    buffer.send(buffer.outbox(peer) + buffer.line_at(step.stage, byte), words[i][0],
                                words[i][1]);
                if (chunk.output)
                    store_clipped<2>(chunk.output + byte, chunk.bytes - byte, words[i]);
            }
        }
        return true;
    }
};

}  // namespace ox
