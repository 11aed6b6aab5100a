// Loads and stores on user buffers: any alignment, any length, and never a byte beyond. The one
// exception reads the whole of the aligned pack in which a peer's registered buffer ends.
#pragma once

#include "prims/formats.h"

namespace ox {

template <class T>
OX_FN T load(Address at) {
    return *(const OX_GLOBAL T*)at;
}
template <class T>
OX_FN void store(Address at, T value) {
    *(OX_GLOBAL T*)at = value;
}

template <class, u32... Indices>
struct Each {
    template <class Body>
    OX_FN static void run(Body& body) {
        (body(Indices), ...);
    }
};

// A loop over registers.
template <u32 Count, class Body>
OX_FN void for_each(Body body) {
#ifdef OX_EXPANDS_LOOPS
    __make_integer_seq<Each, u32, Count>::run(body);
#else
    OX_UNROLL
    for (u32 i = 0; i < Count; ++i) body(i);
#endif
}

template <u32 Words>
OX_FN void copy_words(u32* to, const u32* from) {
    for_each<Words>([&](u32 i) OX_LAMBDA { to[i] = from[i]; });
}

// Bits `shift` to `shift + 31` of `high:low`, for a shift of 0 to 32.
OX_FN u32 funnel(u32 low, u32 high, u32 shift) { return u32((u64(high) << 32 | low) >> shift); }

// Takes values: a choice between two array elements would put the array in scratch memory.
OX_FN u32 pick(bool first, u32 a, u32 b) { return first ? a : b; }

// An unaligned run of words is a head of 1 to 4 bytes, aligned words, and a tail of 0 to 3 bytes.
template <u32 Words>
OX_FN void load_words(Address at, u32* words) {
    const u32 tail = at & 3;
    const u32 head = 4 - tail;
    const Address body = at + head;
    const Address end = body + 4 * (Words - 1);
    u32 aligned[Words + 1];
    aligned[0] = (head & 4 ? load<u32>(at) : 0) | (head & 1 ? u32(load<u8>(at)) << 8 * tail : 0) |
                 (head & 2 ? u32(load<u16>(body - 2)) << 16 : 0);
    OX_UNROLL
    for (u32 i = 1; i < Words; ++i) aligned[i] = load<u32>(body + 4 * (i - 1));
    aligned[Words] = (tail & 2 ? load<u16>(end) : 0) |
                     (tail & 1 ? u32(load<u8>(end + tail - 1)) << 8 * (tail - 1) : 0);
    OX_UNROLL
    for (u32 i = 0; i < Words; ++i) words[i] = funnel(aligned[i], aligned[i + 1], 8 * tail);
}

template <u32 Words>
OX_FN void store_words(Address at, const u32* words) {
    const u32 tail = at & 3;
    const u32 head = 4 - tail;
    const Address body = at + head;
    const Address end = body + 4 * (Words - 1);
    if (head & 4) store<u32>(at, words[0]);
    if (head & 1) store<u8>(at, u8(words[0]));
    if (head & 2) store<u16>(body - 2, u16(words[0] >> 8 * (head & 1)));
    OX_UNROLL
    for (u32 i = 1; i < Words; ++i) {
        store<u32>(body + 4 * (i - 1), funnel(words[i - 1], words[i], 8 * head));
    }
    if (tail & 2) store<u16>(end, u16(words[Words - 1] >> 8 * head));
    if (tail & 1) store<u8>(end + tail - 1, u8(words[Words - 1] >> 24));
}

// Loads `Words` words, of which only `bytes` bytes exist; the rest read as zero.
template <u32 Words>
OX_FN void load_clipped(Address at, u32 bytes, u32* words) {
    if (bytes >= 4 * Words) return load_words<Words>(at, words);
    OX_UNROLL
    for (u32 i = 0; i < Words; ++i) words[i] = 0;
    OX_NO_UNROLL
    while (bytes-- > 0) {
        OX_UNROLL
        for (u32 i = Words - 1; i > 0; --i) words[i] = funnel(words[i - 1], words[i], 24);
        words[0] = words[0] << 8 | load<u8>(at + bytes);
    }
}

template <u32 Words>
OX_FN void store_clipped(Address at, u32 bytes, const u32* words) {
    if (bytes >= 4 * Words) return store_words<Words>(at, words);
    u32 rest[Words + 1] = {};
    copy_words<Words>(rest, words);
    OX_NO_UNROLL
    for (u32 byte = 0; byte < bytes; ++byte) {
        store<u8>(at + byte, u8(rest[0]));
        OX_UNROLL
        for (u32 i = 0; i < Words; ++i) rest[i] = funnel(rest[i], rest[i + 1], 8);
    }
}

// One thread's share of a tile of a chunk: `Packs` packs, interleaved with its wave's.
template <u32 Packs>
struct Tile {
    static constexpr u32 kGap = kWave * sizeof(Pack);
    static constexpr u32 kBytes = Packs * kGap;
    static constexpr u32 kWords = 4 * Packs;

    // From the start of the chunk to this thread's first pack, and from there to the chunk's end.
    u32 offset;
    i32 left;

    OX_FN Tile(u32 index, u32 thread, u32 chunk_bytes)
        : offset(index * kBytes + thread % kWave * u32(sizeof(Pack))), left(chunk_bytes - offset) {}

    // Whether every pack of this thread is either whole or absent.
    OX_FN bool is_even() const { return left % sizeof(Pack) == 0 || left >= i32(kBytes); }
    OX_FN static bool is_aligned(Address chunk) {
        return kUnalignedPacks || chunk % sizeof(Pack) == 0;
    }

    // Whether the tile lies within the chunk, for every thread of the wave.
    OX_FN bool is_whole() const { return left + i32(offset % kGap) >= i32(kBytes); }

    // For a whole tile of an aligned chunk.
    OX_FN void load_straight(Address chunk, u32* words) const {
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            const Pack pack = load_pack(chunk + offset + i * kGap);
            for_each<4>([&](u32 j) OX_LAMBDA { words[4 * i + j] = pack[j]; });
        });
    }

    template <Reuse reuse>
    OX_FN void store_straight(Address chunk, const u32* words) const {
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            const Pack pack = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
            store_pack<reuse>(chunk + offset + i * kGap, pack);
        });
    }

    // Rounds the chunk up to whole packs, as a FIFO slot allows. A chunk at 0 reads as zeros.
    OX_FN void load_rounded(Address chunk, u32* words) const {
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            const Pack pack =
                chunk && i32(i * kGap) < left ? load_pack(chunk + offset + i * kGap) : Pack{};
            for_each<4>([&](u32 j) OX_LAMBDA { words[4 * i + j] = pack[j]; });
        });
    }

    OX_FN void load_any(Address chunk, u32* words) const {
        if (!chunk || (is_even() && is_aligned(chunk))) return load_rounded(chunk, words);
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            load_clipped<4>(chunk + offset + i * kGap, bytes_from(i), words + 4 * i);
        });
    }

    template <Reuse reuse = kSoon>
    OX_FN void store_rounded(Address chunk, const u32* words) const {
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            const Pack pack = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
            if (i32(i * kGap) < left) store_pack<reuse>(chunk + offset + i * kGap, pack);
        });
    }

    OX_FN void store_any(Address chunk, const u32* words) const {
        if (is_even() && is_aligned(chunk)) return store_rounded<kNotByUs>(chunk, words);
        for_each<Packs>([&](u32 i) OX_LAMBDA {
            store_clipped<4>(chunk + offset + i * kGap, bytes_from(i), words + 4 * i);
        });
    }

    // For a whole tile of an unaligned chunk, as is `store_shifted`.
    // Aligned loads, all in flight at once, and then each thread takes the next one's first bytes.
    // The packs at the tile's two ends are loaded as they lie.
    OX_FN void load_shifted(Address chunk, u32* words) const {
        const u32 skew = chunk % sizeof(Pack);
        const u32 thread = offset % kGap / sizeof(Pack);
        const Address start = chunk + offset;
        Pack packs[Packs];
        OX_UNROLL
        for (u32 i = 0; i < Packs; ++i)
            packs[i] = i > 0 || thread > 0 ? load_pack(start + i * kGap - skew) : Pack{};
        u32 edge[4] = {};
        if (thread == 0 || thread == kWave - 1)
            load_words<4>(start + (thread ? kBytes - kGap : 0), edge);
        OX_UNROLL
        for (u32 i = 0; i < Packs; ++i) {
            u32 both[8];
            OX_UNROLL
            for (u32 j = 0; j < 4; ++j) {
                both[j] = packs[i][j];
                const u32 passed = pick(thread == 0, packs[least(i + 1, Packs - 1)][j], both[j]);
                both[4 + j] = from_thread(passed, thread + 1);
            }
            const Pack pack = pack_at(both, skew);
            const bool is_edge = (i == 0 && thread == 0) || (i == Packs - 1 && thread == kWave - 1);
            OX_UNROLL
            for (u32 j = 0; j < 4; ++j) words[4 * i + j] = pick(is_edge, edge[j], pack[j]);
        }
    }

    // Narrow stores would each write a part of every cache line. So a thread takes the last bytes
    // of the pack before its own, and only the tile's two ends are unaligned.
    OX_FN void store_shifted(Address chunk, const u32* words) const {
        const u32 skew = chunk % sizeof(Pack);
        const u32 thread = offset % kGap / sizeof(Pack);
        const Address start = chunk + offset;
        OX_UNROLL
        for (u32 i = 0; i < Packs; ++i) {
            const u32* own = words + 4 * i;
            u32 both[8];
            OX_UNROLL
            for (u32 j = 0; j < 4; ++j) {
                const u32 passed =
                    pick(thread == kWave - 1, words[4 * (i ? i - 1 : 0) + j], own[j]);
                both[j] = from_thread(passed, thread - 1);
                both[4 + j] = own[j];
            }
            const Pack pack = pack_at(both, sizeof(Pack) - skew);
            if (i > 0 || thread > 0) store_pack<kNotByUs>(start + i * kGap - skew, pack);
        }
        if (thread != 0 && thread != kWave - 1) return;
        u32 edge[4];
        OX_UNROLL
        for (u32 j = 0; j < 4; ++j) edge[j] = pick(thread, words[kWords - 4 + j], words[j]);
        store_words<4>(start + (thread ? kBytes - kGap : 0), edge);
    }

private:
    // Bytes `skip` to `skip + 15` of eight words. Registers cannot be indexed at run time.
    OX_FN static Pack pack_at(u32 (&words)[8], u32 skip) {
        OX_UNROLL
        for (u32 j = 0; j < 6; ++j) words[j] = pick(skip & 8, words[j + 2], words[j]);
        OX_UNROLL
        for (u32 j = 0; j < 5; ++j) words[j] = pick(skip & 4, words[j + 1], words[j]);
        const u32 shift = 8 * (skip & 3);
        return Pack{funnel(words[0], words[1], shift), funnel(words[1], words[2], shift),
                    funnel(words[2], words[3], shift), funnel(words[3], words[4], shift)};
    }

    OX_FN u32 bytes_from(u32 pack) const {
        return i32(pack * kGap) < left ? left - pack * kGap : 0;
    }
};

}  // namespace ox
