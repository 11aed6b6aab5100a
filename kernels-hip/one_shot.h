// The commonest small call, a one-shot sum of floats among a few ranks, by the shortest way. It
// sends exactly what flagged.h would, so ranks need not agree on which of the two runs.
//
// Such a call is bound by one wave's chain of instructions and loads. So no thread waits for
// another before it sends, and all that it needs is loaded at once.
#pragma once

#include "mailbox.h"

namespace ox {

template <u32 Ranks>
class OneShot {
    Block& block;
    const Collective& op;
    const u32 lane;

public:
    OX_FN OneShot(Block& block, const Collective& op, u32 lane)
        : block(block), op(op), lane(lane) {}

    // The lane has one chunk, of whole and aligned 8-byte words.
    OX_FN bool run() {
        const u32 id = block.thread.id();
        if (id == 0) block.common.halted[0] = block.common.halted[1] = 0;
        block.thread.barrier();
        block.begin_alone(lane, op.signature);

        const u32 offset = lane * op.chunk_bytes;
        const u32 bytes = least(op.chunk_bytes, u32(op.part_bytes) - offset);
        const u64 first = 8 * id < bytes ? load<u64>(op.input + offset + 8 * id) : 0;
        for (u32 at = 8 * block.thread.count() + 128 * id; kPrefetches && at < bytes;
             at += 128 * block.thread.count())
            prefetch(op.input + offset + at);
        const bool halted = block.thread.load_relaxed(OX_FIELD(block.home, Home, halted));
        Link links[Ranks];
        OX_UNROLL
        for (u32 peer = 0; peer < Ranks; ++peer) links[peer] = block.load_link(peer);
        const Mailbox box(block, op.signature, lane);

        if (halted) {
            block.common.halted[0] = 1;
        } else {
            send(box, links, offset, bytes, first);
            if (exchange_headers(box)) receive(box, links, offset, bytes, first);
        }
        if (!block.sync()) return false;
        box.count_round();
        box.scrub_if_due();
        return true;
    }

private:
    OX_FN bool is_peer(u32 rank) const {
        return rank < block.geometry.ranks && rank != block.geometry.rank;
    }

    OX_FN u64 own_word(u32 offset, u32 byte, u64 first) const {
        return byte < 8 * block.thread.count() ? first : load<u64>(op.input + offset + byte);
    }

    OX_FN void send(const Mailbox& box, const Link* links, u32 offset, u32 bytes, u64 first) const {
        OX_NO_UNROLL
        for (u32 byte = 8 * block.thread.id(); byte < bytes; byte += 8 * block.thread.count()) {
            const u64 word = own_word(offset, byte, first);
            OX_UNROLL
            for (u32 peer = 0; peer < Ranks; ++peer) {
                const Address at = box.in(links[peer].outbox) + box.line_at(0, byte);
                if (is_peer(peer)) box.send(at, u32(word), u32(word >> 32));
            }
        }
    }

    // Each peer's header is one thread's job, which also enters the link that this needs.
    OX_FN bool exchange_headers(const Mailbox& box) const {
        const u32 ranks = block.geometry.ranks;
        if (block.reverse_id() >= ranks) return true;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            block.common.links[peer] = block.load_link(peer);
        }
        box.send_headers(op.operand);
        return box.check_headers(op.operand);
    }

    OX_FN void receive(const Mailbox& box, const Link* links, u32 offset, u32 bytes,
                       u64 first) const {
        OX_NO_UNROLL
        for (u32 byte = 8 * block.thread.id(); byte < bytes; byte += 8 * block.thread.count()) {
            const u64 word = own_word(offset, byte, first);
            Batch<2, Ranks> batch = {{}, {}, block.geometry.ranks, true, true};
            Address at[Ranks];
            u32 peers[Ranks];
            OX_UNROLL
            for (u32 peer = 0; peer < Ranks; ++peer) {
                peers[peer] = peer;
                at[peer] = is_peer(peer) ? box.in(links[peer].inbox) + box.line_at(0, byte) : 0;
                put_element<u64, 8>(batch.words[peer], 0, word);
                batch.operands[peer] = op.operand;
            }
            if (!box.receive(at, peers, batch.words)) return;
            Partial<2> sum = {};
            if (op.reduction.format == kF32) {
                fold(Sum<F32>{}, sum, batch, 0);
            } else if (op.reduction.format == kBf16) {
                fold(Sum<Bf16>{}, sum, batch, 0);
            } else {
                fold(Sum<F16>{}, sum, batch, 0);
            }
            store<u64>(op.output + offset + byte, element<u64, 8>(sum.words, 0));
        }
    }
};

}  // namespace ox
