// The loops that move a block's bulk data: many copies at once, or one reduction.
#pragma once

#include "access.h"
#include "fold.h"
#ifdef OX_PLAIN_LOOPS
#include "plain.h"
#endif

namespace ox {

// Filled in by a few threads before a barrier, and carried out by all after it.
struct Moves {
    Address sources[kMaxQueues];
    // The targets, in FIFOs and in user buffers. One of 0 is skipped.
    Address slots[kMaxQueues];
    Address outputs[kMaxQueues];
    u32 bytes[kMaxQueues];
};

template <u32 Packs>
OX_FN void deliver(const Tile<Packs>& tile, const u32* words, const Address* slots, u32 fan,
                   Address output) {
    OX_NO_UNROLL
    for (u32 slot = 0; slot < fan; ++slot) {
        if (slots[slot]) tile.store_whole(slots[slot], words);
    }
    if (output) tile.store_any(output, words);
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
        const Share tile(index / copies, thread.id(), moves.bytes[copy]);
        if (tile.left <= 0) continue;
        u32 words[Share::kWords];
        tile.load_any(moves.sources[copy], words);
        deliver(tile, words, moves.slots + copy * fan, fan, moves.outputs[copy]);
    }
}

// Reduces the sources in order into every target. All but source `own` are FIFO slots.
OX_FN void reduce_all(const Thread& thread, const Moves& moves, const u64* operands,
                      Reduction reduction, u32 sources, u32 own, u32 fan) {
#ifdef OX_PLAIN_LOOPS
    if (thread.count() == 1) {
        const Address first = moves.outputs[0] || !fan ? moves.outputs[0] : moves.slots[0];
        PlainReduction{reduction, moves.sources, operands, sources, first, moves.bytes[0]}.run();
        return copy_plainly(first, moves.slots, fan, moves.bytes[0]);
    }
#endif
    using Share = Tile<kReducePacks>;
    for (u32 index = thread.id() / kWave;; index += thread.count() / kWave) {
        const Share tile(index, thread.id(), moves.bytes[0]);
        if (tile.left <= 0) return;
        u32 input[Share::kWords];
        u32 result[Share::kWords];
        tile.load_any(moves.sources[own], input);
        with_operator(reduction, [&](auto op) OX_LAMBDA {
            // The accumulators of bytes leave registers for fewer sources.
            constexpr u32 kSources = decltype(op)::kBytes == 1 ? kBatch / 2 : kBatch;
            Partial<Share::kWords> partial = {};
            OX_NO_UNROLL
            for (u32 first = 0; first < sources; first += kSources) {
                Batch<Share::kWords, kSources> batch;
                batch.count = least(kSources, sources - first);
                batch.first = first == 0;
                batch.last = first + kSources >= sources;
                OX_UNROLL
                for (u32 i = 0; i < kSources; ++i) {
                    const bool remote = i < batch.count && first + i != own;
                    tile.load_whole(remote ? moves.sources[first + i] : 0, batch.words[i]);
                    batch.operands[i] = operands[first + i];
                }
                OX_UNROLL
                for (u32 i = 0; i < kSources; ++i) {
                    if (first + i == own) copy_words<Share::kWords>(batch.words[i], input);
                }
                fold(op, partial, batch, reduction.divisor);
            }
            copy_words<Share::kWords>(result, partial.words);
        });
        deliver(tile, result, moves.slots, fan, moves.outputs[0]);
    }
}

// Adds `input` to the accumulators in `carry`, or starts them if that is 0. They go on unrounded,
// at `widening` times the input's size, unless this `finishes` them.
OX_FN void carry_on(const Thread& thread, const Moves& moves, Address carry, Address input,
                    u64 operand, Reduction reduction, u32 widening, bool finishes, u32 fan) {
    const u32 bytes = moves.bytes[0];
    for (u32 byte = 8 * thread.id(); byte < bytes; byte += 8 * thread.count()) {
        Batch<2, 1> batch = {{}, {operand}, 1, !carry, finishes};
        load_clipped<2>(input + byte, bytes - byte, batch.words[0]);
        Partial<2> partial = {};
        OX_UNROLL
        for (u32 i = 0; i < 4; ++i) {
            if (carry && i < widening)
                put_element<u64, 8>(partial.words, i, load<u64>(carry + byte * widening + 8 * i));
        }
        with_operator(reduction,
                      [&](auto op) OX_LAMBDA { fold(op, partial, batch, reduction.divisor); });
        const u32 width = finishes ? 1 : widening;
        OX_UNROLL
        for (u32 i = 0; i < 4; ++i) {
            if (fan && i < width)
                store<u64>(moves.slots[0] + byte * width + 8 * i,
                           element<u64, 8>(partial.words, i));
        }
        if (moves.outputs[0])
            store_clipped<2>(moves.outputs[0] + byte, bytes - byte, partial.words);
    }
}

}  // namespace ox
