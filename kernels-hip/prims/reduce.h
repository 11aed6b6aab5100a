// The loops that reduce a block's bulk data.
#pragma once

#include "prims/copy.h"
#include "prims/fp8_sum.h"
#include "prims/red_op.h"

namespace ox {

// Reduces the sources in order into every target.
struct Reducer {
    const Thread& thread;
    const Moves& moves;
    Reduction reduction;
    u32 sources;
    u32 own;
    u32 slot_count;

    OX_FN void run(auto family) const {
#ifdef OX_HOST_LOOPS
        if (thread.count() == 1) {
            const Address first =
                moves.outputs[0] || !slot_count ? moves.outputs[0] : moves.slots[0];
            HostReduction{reduction, moves.sources, moves.operands, sources, first, moves.bytes[0]}
                .run();
            return host_copy(first, moves.slots, slot_count, moves.bytes[0]);
        }
#endif
        const Format format = reduction.format;
        const bool is_sum = reduction.op == kSum && moves.sources[own];
        const bool is_common = is_sum && (format == kF32 || format == kBf16 || format == kF16);
        // Either way a thread has as many loads in flight.
        u32 done = !is_common     ? 0
                   : sources <= 2 ? sum_whole_tiles<2 * kReducePacks, 2>()
                                  : sum_whole_tiles<kReducePacks, kBatch>();
#ifdef OX_NATIVE_FP8
        if ((family & kWithAnyRedOp) && is_sum && (format == kE4m3 || format == kE5m2) &&
            sources <= Fp8Sum::kMostSources && Tile<1>::is_aligned(moves.sources[own]))
            done = Fp8Sum{thread, moves, sources, slot_count}.sum_whole_tiles(format);
#endif
        if (OX_LIKELY(done == moves.bytes[0])) return;
        if ((family & kWithAnyRedOp) && (format == kInt8 || format == kE4m3 || format == kE5m2))
            return reduce_from<true>(family, done);
        reduce_from<false>(family, done);
    }

private:
    // Sums of floats are most of all traffic, so they have a loop with few instructions.
    // Returns how many bytes it has done.
    template <u32 Packs, u32 Sources>
    OX_FN u32 sum_whole_tiles() const {
        using ThreadTile = Tile<Packs>;
        constexpr bool kIsPair = Sources == 2;
        const u32 tiles = moves.bytes[0] / ThreadTile::kBytes;
        const Address output = moves.outputs[0];
        const u32 unaligned = ThreadTile::is_aligned(moves.sources[own]) ? ~0u : own;
        for (u32 index = thread.id() / kWave; index < tiles; index += thread.count() / kWave) {
            const ThreadTile tile(index, thread.id(), tiles * ThreadTile::kBytes);
            Partial<ThreadTile::kWords> partial = {};
            OX_NO_UNROLL
            for (u32 first = 0; first < (kIsPair ? 1 : sources); first += Sources) {
                Batch<ThreadTile::kWords, Sources> batch = {};
                batch.count = least(Sources, sources - first);
                batch.first = first == 0;
                batch.last = kIsPair || first + Sources >= sources;
                for_each<Sources>([&](u32 i) OX_LAMBDA {
                    if (i < batch.count && first + i != unaligned)
                        tile.load_straight(moves.sources[first + i], batch.words[i]);
                    batch.operands[i] = moves.operands[first + i];
                });
                if (!OX_LIKELY(unaligned - first >= Sources)) {
                    u32 input[ThreadTile::kWords];
                    tile.load_shifted(moves.sources[own], input);
                    put_own(batch, first, input);
                }
                with_common_sum(reduction.format,
                                [&](auto op) OX_LAMBDA { reduce_batch(op, partial, batch, 0); });
            }
            store_whole(tile, partial.words, moves.slots, slot_count, output);
        }
        return tiles * ThreadTile::kBytes;
    }

    // Any operator and any tile. The accumulators of bytes leave registers for small tiles only.
    template <bool OfBytes>
    OX_FN void reduce_from(auto family, u32 start) const {
        using ThreadTile = Tile<OfBytes ? 1 : kReducePacks>;
        for (u32 index = start / ThreadTile::kBytes + thread.id() / kWave;;
             index += thread.count() / kWave) {
            const ThreadTile tile(index, thread.id(), moves.bytes[0]);
            if (tile.left <= 0) return;
            u32 input[ThreadTile::kWords];
            u32 result[ThreadTile::kWords];
            if (tile.is_whole() && !tile.is_aligned(moves.sources[own])) {
                tile.load_shifted(moves.sources[own], input);
            } else {
                tile.load_any(moves.sources[own], input);
            }
            with_operator(family, reduction, [&](auto op) OX_LAMBDA {
                if constexpr ((op.kBytes == 1) != OfBytes)
                    __builtin_unreachable();
                else
                    reduce(op, tile, input, result);
            });
            if (tile.is_whole()) {
                store_whole(tile, result, moves.slots, slot_count, moves.outputs[0]);
            } else {
                store_tile(tile, result, moves.slots, slot_count, moves.outputs[0]);
            }
        }
    }

    template <class Operator, u32 Packs>
    OX_FN void reduce(Operator op, const Tile<Packs>& tile, const u32* input, u32* result) const {
        constexpr u32 kWords = Tile<Packs>::kWords;
        Partial<kWords> partial = {};
        OX_NO_UNROLL
        for (u32 first = 0; first < sources; first += kBatch) {
            Batch<kWords> batch;
            batch.count = least(kBatch, sources - first);
            batch.first = first == 0;
            batch.last = first + kBatch >= sources;
            for_each<kBatch>([&](u32 i) OX_LAMBDA {
                const bool is_peer = i < batch.count && first + i != own;
                tile.load_rounded(is_peer ? moves.sources[first + i] : 0, batch.words[i]);
                batch.operands[i] = moves.operands[first + i];
            });
            put_own(batch, first, input);
            reduce_batch(op, partial, batch, reduction.divisor);
        }
        copy_words<kWords>(result, partial.words);
    }

    template <u32 Words, u32 Sources>
    OX_FN void put_own(Batch<Words, Sources>& batch, u32 first, const u32* input) const {
        for_each<Sources>([&](u32 i) OX_LAMBDA {
            if (first + i == own) copy_words<Words>(batch.words[i], input);
        });
    }
};

// Adds `input` to the accumulators in `carry`, or starts them if that is 0. They go on unrounded,
// at `widening` times the input's size, unless this `finishes` them.
OX_FN void accumulate(auto family, const Thread& thread, const Moves& moves, Address carry,
                      Address input, u64 operand, Reduction reduction, u32 widening, bool finishes,
                      u32 slot_count) {
    const u32 bytes = moves.bytes[0];
    for (u32 byte = 8 * thread.id(); byte < bytes; byte += 8 * thread.count()) {
        Batch<2, 1> batch = {{}, {operand}, 1, !carry, finishes};
        load_clipped<2>(input + byte, bytes - byte, batch.words[0]);
        Partial<2> partial = {};
        for_each<4>([&](u32 i) OX_LAMBDA {
            if (carry && i < widening)
                put_element<u64, 8>(partial.words, i, load<u64>(carry + byte * widening + 8 * i));
        });
        with_operator(family, reduction, [&](auto op) OX_LAMBDA {
            reduce_batch(op, partial, batch, reduction.divisor);
        });
        const u32 width = finishes ? 1 : widening;
        for_each<4>([&](u32 i) OX_LAMBDA {
            if (slot_count && i < width)
                store<u64>(moves.slots[0] + byte * width + 8 * i,
                           element<u64, 8>(partial.words, i));
        });
        if (moves.outputs[0])
            store_clipped<2>(moves.outputs[0] + byte, bytes - byte, partial.words);
    }
}

}  // namespace ox
