// Sums of fp8 on GPUs that convert it in hardware. They have the bits of Sum in prims/red_op.h.
#pragma once

#include "prims/copy.h"

#ifdef OX_NATIVE_FP8
namespace ox {

// Of aligned sources, each times its operand.
struct Fp8Sum {
    static constexpr u32 kMostSources = 8;

    const Thread& thread;
    const Moves& moves;
    u32 sources;
    u32 slot_count;

    // Returns how many bytes it has done.
    OX_FN u32 sum_whole_tiles(Format format) const {
        return sources <= 2 ? sum_tiles<2>(format) : sum_tiles<kMostSources>(format);
    }

private:
    // A thread loads all its sources at once, so it needs accumulators for only one word.
    template <u32 Sources>
    OX_FN u32 sum_tiles(Format format) const {
        using ThreadTile = Tile<kMostSources / Sources>;
        const u32 tiles = moves.bytes[0] / ThreadTile::kBytes;
        for (u32 index = thread.id() / kWave; index < tiles; index += thread.count() / kWave) {
            const ThreadTile tile(index, thread.id(), tiles * ThreadTile::kBytes);
            u32 words[Sources][ThreadTile::kWords] = {};
            for_each<Sources>([&](u32 i) OX_LAMBDA {
                if (i < sources) tile.load_straight(moves.sources[i], words[i]);
            });
            format == kE4m3 ? add_up<E4m3>(words) : add_up<E5m2>(words);
            store_whole(tile, words[0], moves.slots, slot_count, moves.outputs[0]);
        }
        return tiles * ThreadTile::kBytes;
    }

    // Leaves the sums in place of the first source.
    template <class F, u32 Sources, u32 Words>
    OX_FN void add_up(u32 (&words)[Sources][Words]) const {
        constexpr bool kIsE4m3 = __is_same(F, E4m3);
        for_each<Words>([&](u32 word) OX_LAMBDA {
            float sums[4] = {-0.f, -0.f, -0.f, -0.f};
            for_each<Sources>([&](u32 i) OX_LAMBDA {
                if (i > 0 && i >= sources) return;
                const FloatPair lower = widen_fp8<kIsE4m3, false>(words[i][word]);
                const FloatPair upper = widen_fp8<kIsE4m3, true>(words[i][word]);
                const float terms[4] = {lower.low, lower.high, upper.low, upper.high};
                const float factor = bit_cast<float>(u32(moves.operands[i]));
                for_each<4>([&](u32 byte) OX_LAMBDA { sums[byte] += terms[byte] * factor; });
            });
            u32 result = narrow_to_fp8<kIsE4m3>(sums[0], sums[1]) |
                         u32(narrow_to_fp8<kIsE4m3>(sums[2], sums[3])) << 16;
            for_each<4>([&](u32 byte) OX_LAMBDA {
                if (sums[byte] != sums[byte])
                    result = (result & ~(0xffu << 8 * byte)) | F::kNan << 8 * byte;
            });
            words[0][word] = result;
        });
    }
};

}  // namespace ox
#endif
