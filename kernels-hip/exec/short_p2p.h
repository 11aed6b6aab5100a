// A few short sends and receives, with little set-up: a block for each chunk. It sends exactly
// what exec/p2p.h would, so ranks need not agree on which of the two runs.
#pragma once

#include "prims/fifo.h"

namespace ox {

// The operations are local, each has a port of its own, and no channel has two chunks of one.
OX_FN bool run_short_p2p(Block& block, const P2pOp* list, u32 index) {
    for (; index >= list->channels; ++list) index -= list->channels;
    const P2pOp op = *list;
    const u32 turn = op.first_channel + index;
    const u32 channel = turn < block.geometry.channels ? turn : turn - block.geometry.channels;
    const u64 offset = u64(index) * op.chunk_bytes;
    const u32 bytes = u32(least<u64>(op.chunk_bytes, op.bytes - offset));
    const bool sending = is_sending(op.port);
    const u32 id = block.thread.id();
    const auto end_at = [&](u64 count)
                            OX_LAMBDA { return FifoEnd(block, kP2p, channel, op.port, count); };

    for (u32 at = 128 * block.reverse_id(); kPrefetches && sending && at < bytes;
         at += 128 * block.thread.count())
        prefetch(op.source + offset + at);
    u64 count = 0;
    Address& slot = block.common.operands[0];
    if (id == 0) {
        const u32 halted =
            u32(block.thread.load_relaxed(OX_FIELD(block.device_comm, DeviceComm, halted)));
        count = load<u64>(block.counter_at(channel, kP2p, op.port));
        block.common.links[peer_of(op.port)] = block.load_link(peer_of(op.port));
        block.common.halted[0] = halted;
        slot = end_at(count).slot();
        FifoEnd::Label label = {op.signature, 0, bytes, 0, false};
        if (!halted) end_at(count).claim(label);
    }
    if (!block.sync()) return false;

    using ThreadTile = Tile<2>;
    for (u32 row = id / kWave;; row += block.thread.count() / kWave) {
        const ThreadTile tile(row, id, bytes);
        if (tile.left <= 0) break;
        u32 words[ThreadTile::kWords];
        tile.load_any(sending ? op.source + offset : slot, words);
        if (sending) {
            tile.store_rounded(slot, words);
        } else {
            tile.store_any(op.target + offset, words);
        }
    }
    block.thread.barrier();
    if (id == 0) {
        end_at(count).post();
        end_at(count + 1).store_count();
    }
    return true;
}

}  // namespace ox
