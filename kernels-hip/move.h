// The loops that copy a block's bulk data, to many places at once.
#pragma once

#include "access.h"
#include "wire.h"
#ifdef OX_PLAIN_LOOPS
#include "plain.h"
#endif

namespace ox {

// Filled in by a few threads before a barrier, and carried out by all after it.
struct Moves {
    Address sources[kMaxQueues];
    // The targets: the peers', in FIFOs or in their own buffers, and this rank's. 0 is skipped.
    Address slots[kMaxQueues];
    Address outputs[kMaxQueues];
    u32 bytes[kMaxQueues];
};

// The slots of `moves` are aligned, and so are all sources of a reduction but the rank's own.
template <u32 Packs>
OX_FN void deliver_whole(const Tile<Packs>& tile, const u32* words, const Address* slots, u32 fan,
                         Address output) {
    OX_NO_UNROLL
    for (u32 slot = 0; slot < fan; ++slot) {
        if (slots[slot]) tile.template store_straight<kSoon>(slots[slot], words);
    }
    if (!output) return;
    if (OX_LIKELY(tile.is_aligned(output)))
        return tile.template store_straight<kNotByUs>(output, words);
    tile.store_shifted(output, words);
}

// Writes no byte beyond the chunk, since a slot may be a peer's own buffer.
template <u32 Packs>
OX_FN void deliver(const Tile<Packs>& tile, const u32* words, const Address* slots, u32 fan,
                   Address output) {
    OX_NO_UNROLL
    for (u32 index = 0; index <= fan; ++index) {
        const Address target = index < fan ? slots[index] : output;
        if (!target) continue;
        if (index < fan && tile.is_even()) {
            tile.store_rounded(target, words);
        } else {
            tile.store_any(target, words);
        }
    }
}

// Copy `i` goes from source `i` to output `i`, and to `fan` slots. None exceeds `longest`.
// Neighbouring waves take different copies, so that every link is fed at once.
OX_FN void copy_all(const Thread& thread, const Moves& moves, u32 copies, u32 fan, u32 longest) {
#ifdef OX_PLAIN_LOOPS
    if (thread.count() == 1) {
        for (u32 copy = 0; copy < copies; ++copy) {
            copy_plainly(moves.sources[copy], moves.slots + copy * fan, fan, moves.bytes[copy]);
            copy_plainly(moves.sources[copy], moves.outputs + copy, 1, moves.bytes[copy]);
        }
        return;
    }
#endif
    using Share = Tile<kCopyPacks>;
    const u32 tiles = copies * ((longest + Share::kBytes - 1) / Share::kBytes);
    for (u32 index = thread.id() / kWave; index < tiles; index += thread.count() / kWave) {
        const u32 copy = index % copies;
        const Address source = moves.sources[copy];
        const Address output = moves.outputs[copy];
        const Address* slots = moves.slots + copy * fan;
        const Share tile(index / copies, thread.id(), moves.bytes[copy]);
        u32 words[Share::kWords];
        if (OX_LIKELY(tile.is_whole() && source)) {
            if (OX_LIKELY(tile.is_aligned(source))) {
                tile.load_straight(source, words);
            } else {
                tile.load_shifted(source, words);
            }
            deliver_whole(tile, words, slots, fan, output);
        } else if (tile.left > 0) {
            tile.load_any(source, words);
            deliver(tile, words, slots, fan, output);
        }
    }
}

}  // namespace ox
