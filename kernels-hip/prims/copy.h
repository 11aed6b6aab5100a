// The loops that copy a block's bulk data, to many places at once.
#pragma once

#include "abi.h"
#include "prims/access.h"
#ifdef OX_HOST_LOOPS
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
struct Moves : MovesOf<kMaxLinks> {
    // Each source's, in a reduction.
    u64 operands[kMaxLinks];
};

// The slots of `moves` are aligned, and so are all sources of a reduction but the rank's own.
template <u32 Packs>
OX_FN void store_whole(const Tile<Packs>& tile, const u32* words, const Address* slots,
                       u32 slot_count, Address output) {
    OX_NO_UNROLL
    for (u32 slot = 0; slot < slot_count; ++slot) {
        if (slots[slot]) tile.template store_straight<kSoon>(slots[slot], words);
    }
    if (!output) return;
    if (OX_LIKELY(tile.is_aligned(output)))
        return tile.template store_straight<kNotByUs>(output, words);
    tile.store_shifted(output, words);
}

// Writes no byte beyond the chunk, since a slot may be a peer's own buffer.
template <u32 Packs>
OX_FN void store_tile(const Tile<Packs>& tile, const u32* words, const Address* slots,
                      u32 slot_count, Address output) {
    OX_NO_UNROLL
    for (u32 index = 0; index <= slot_count; ++index) {
        const Address target = index < slot_count ? slots[index] : output;
        if (!target) continue;
        if (index < slot_count && tile.is_even()) {
            tile.store_rounded(target, words);
        } else {
            tile.store_any(target, words);
        }
    }
}

// One row of `copy_all`, in small tiles, which keep the code for unaligned data short.
template <u32 Entries>
OX_FN void copy_unaligned(const Thread& thread, const MovesOf<Entries>& moves, u32 copy,
                          u32 slot_count, u32 row) {
    constexpr u32 kPieces = kCopyPacks / 2;
    OX_NO_UNROLL
    for (u32 piece = row * kPieces; piece < (row + 1) * kPieces; ++piece) {
        const Tile<2> tile(piece, thread.id(), moves.bytes[copy]);
        if (tile.left <= 0) return;
        u32 words[Tile<2>::kWords];
        tile.load_any(moves.sources[copy], words);
        store_tile(tile, words, moves.slots + copy * slot_count, slot_count, moves.outputs[copy]);
    }
}

// Copy `i` goes from source `i` to output `i`, and to `slot_count` slots. None exceeds `longest`.
// This makes so many `copies` from number `first` on. Neighbouring waves take different ones, so
// that every link is fed at once.
template <u32 Entries>
OX_FN void copy_all(const Thread& thread, const MovesOf<Entries>& moves, u32 first, u32 copies,
                    u32 slot_count, u32 longest) {
#ifdef OX_HOST_LOOPS
    if (thread.count() == 1) {
        for (u32 copy = first; copy < first + copies; ++copy) {
            host_copy(moves.sources[copy], moves.slots + copy * slot_count, slot_count,
                      moves.bytes[copy]);
            host_copy(moves.sources[copy], moves.outputs + copy, 1, moves.bytes[copy]);
        }
        return;
    }
#endif
    using ThreadTile = Tile<kCopyPacks>;
    const u32 tiles = copies * ((longest + ThreadTile::kBytes - 1) / ThreadTile::kBytes);
    for (u32 index = thread.id() / kWave; index < tiles; index += thread.count() / kWave) {
        const u32 copy = first + index % copies;
        const Address source = moves.sources[copy];
        const Address output = moves.outputs[copy];
        const Address* slots = moves.slots + copy * slot_count;
        const ThreadTile tile(index / copies, thread.id(), moves.bytes[copy]);
        u32 words[ThreadTile::kWords];
        if (OX_LIKELY(tile.is_whole() && source)) {
            if (OX_LIKELY(tile.is_aligned(source))) {
                tile.load_straight(source, words);
            } else {
                tile.load_shifted(source, words);
            }
            store_whole(tile, words, slots, slot_count, output);
        } else if (moves.bytes[copy] % sizeof(Pack) == 0 && tile.is_aligned(source | output)) {
            tile.load_rounded(source, words);
            OX_NO_UNROLL
            for (u32 slot = 0; slot <= slot_count; ++slot) {
                const Address target = slot < slot_count ? slots[slot] : output;
                if (target) tile.store_rounded(target, words);
            }
        } else {
            copy_unaligned(thread, moves, copy, slot_count, index / copies);
        }
    }
}

// Copies for the network go in batches, and each is handed on at once. Otherwise the NIC would idle
// until the last is made. Returns where the batch that begins at `first` ends.
template <u32 Entries>
OX_FN u32 end_of_batch(const MovesOf<Entries>& moves, u32 first, u32 copies) {
    constexpr u32 kBatchBytes = 128 << 10;
    OX_NO_UNROLL
    for (u32 bytes = 0; first < copies && bytes < kBatchBytes; ++first) bytes += moves.bytes[first];
    return first;
}

}  // namespace ox
