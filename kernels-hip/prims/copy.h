// The loops that copy a block's bulk data, to many places at once.
#pragma once

#include "abi.h"
#include "prims/access.h"
#ifdef OX_PLAIN_LOOPS
#include "prims/host_loops.h"
#endif

namespace ox {

// Filled in by a few threads before a barrier, and carried out by all after it.
template <u32 Entries>
struct MovesOf {
    Address sources[Entries];
    // The targets: the peers', in FIFOs or in their own buffers, and this rank's. 0 is skipped.
    Address slots[Entries];
    Address outputs[Entries];
    u32 bytes[Entries];
};
using Moves = MovesOf<kMaxLinks>;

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

// One row of `copy_all`, in pieces so small that their slow ways are little code.
template <u32 Entries>
OX_FN void copy_ragged(const Thread& thread, const MovesOf<Entries>& moves, u32 copy, u32 fan,
                       u32 row) {
    constexpr u32 kPieces = kCopyPacks / 2;
    OX_NO_UNROLL
    for (u32 piece = row * kPieces; piece < (row + 1) * kPieces; ++piece) {
        const Tile<2> tile(piece, thread.id(), moves.bytes[copy]);
        if (tile.left <= 0) return;
        u32 words[Tile<2>::kWords];
        tile.load_any(moves.sources[copy], words);
        deliver(tile, words, moves.slots + copy * fan, fan, moves.outputs[copy]);
    }
}

// Copy `i` goes from source `i` to output `i`, and to `fan` slots. None exceeds `longest`.
// Neighbouring waves take different copies, so that every link is fed at once.
template <u32 Entries>
OX_FN void copy_all(const Thread& thread, const MovesOf<Entries>& moves, u32 copies, u32 fan,
                    u32 longest) {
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
        } else if (moves.bytes[copy] % sizeof(Pack) == 0 && tile.is_aligned(source | output)) {
            tile.load_rounded(source, words);
            OX_NO_UNROLL
            for (u32 slot = 0; slot <= fan; ++slot) {
                const Address target = slot < fan ? slots[slot] : output;
                if (target) tile.store_rounded(target, words);
            }
        } else {
            copy_ragged(thread, moves, copy, fan, index / copies);
        }
    }
}

}  // namespace ox
