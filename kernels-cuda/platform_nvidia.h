// The platform layer for NVIDIA GPUs. kernels-hip/platform_cpu.h documents the interface.
#pragma once

#include "base.h"

#define OX_FN __attribute__((device, always_inline)) inline
#define OX_GLOBAL __attribute__((address_space(1)))
#define OX_UNROLL _Pragma("unroll")
#define OX_UNROLL_BY(count) OX_PRAGMA(clang loop unroll_count(count))
#define OX_NO_UNROLL _Pragma("nounroll")

namespace ox {

constexpr u32 kWave = 32;
constexpr u32 kCopyPacks = 8;
#ifdef OX_SMALL_BATCHES
constexpr u32 kReducePacks = 1, kLlSources = 2;
#else
constexpr u32 kReducePacks = 2, kLlSources = 4;
#endif
constexpr u32 kSpinsPerCheck = 1024;
constexpr u64 kLongCallTicks = 250'000;
constexpr bool kHoldsOnFailure = true;
constexpr bool kUnalignedPacks = false;
constexpr bool kFlushesPorts = false;
constexpr bool kCheapAcquire = true;
constexpr bool kBarrierAwaitsStores = false;
constexpr bool kPrefetches = true;
// No OX_EXPANDS_LOOPS: ptxas would then spill between two steps, at a tenth of the bandwidth.
#define OX_NATIVE_HALF

struct Thread {
    // Opaque, or all that derives from it is hoisted out of the outer loops and then spilled.
    OX_FN u32 id() const {
        u32 id;
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
        return id;
    }
    OX_FN u32 count() const { return __nvvm_read_ptx_sreg_ntid_x(); }
    OX_FN void barrier() const { __syncthreads(); }
    OX_FN void pause(u32) const {}
    OX_FN void sleep() const { asm volatile("nanosleep.u32 20000;"); }

    OX_FN u64 now() const {
        u64 nanoseconds;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
        return nanoseconds;
    }

    OX_FN u64 load_early(Address at) const {
        u64 value;
        asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(at));
        return value;
    }
    OX_FN u64 load_relaxed(Address at) const {
        u64 value;
        asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
        return value;
    }
    OX_FN u64 load_acquire(Address at) const {
        u64 value;
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
        return value;
    }
    OX_FN void store_relaxed(Address at, u64 value) const {
        asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
    }
    OX_FN void store_release(Address at, u64 value) const {
        asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
    }
    OX_FN void store_after_reads(Address at, u64 value) const { store_relaxed(at, value); }
    OX_FN void flush_port(Address) const {}
    OX_FN void fence() const { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
    OX_FN void fence_device() const { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
    OX_FN void fence_all() const { asm volatile("fence.sc.sys;" ::: "memory"); }
    OX_FN void fence_launches() const {}

    OX_FN Line load_line(Address at) const {
        Line line;
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(line.low), "=l"(line.high)
                     : "l"(at)
                     : "memory");
        return line;
    }
    template <u32 Count>
    OX_FN void load_lines(const Address (&at)[Count], Line (&lines)[Count]) const {
        OX_UNROLL
        for (u32 i = 0; i < Count; ++i) lines[i] = at[i] ? load_line(at[i]) : Line{};
    }
    OX_FN void store_line(Address at, Line line) const {
        asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(line.low),
                     "l"(line.high)
                     : "memory");
    }

    OX_FN u64 exchange_local(Address at, u64 value) const {
        u64 old;
        asm volatile("atom.relaxed.gpu.global.exch.b64 %0, [%1], %2;"
                     : "=l"(old)
                     : "l"(at), "l"(value)
                     : "memory");
        return old;
    }
    // The device's scope will do: the block that posts then releases for the system.
    OX_FN void add_release(Address at, u64 value) const {
        asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
    }
    OX_FN bool is_last_to_count(Address at, u32 blocks) const {
        u32 old;
        asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(old)
                     : "l"(at), "r"(blocks - 1)
                     : "memory");
        return old == blocks - 1;
    }
    OX_FN u32 fetch_increment(u32& shared) const {
        return __atomic_fetch_add(&shared, 1u, __ATOMIC_RELAXED);
    }
};

#if __CUDA_ARCH__ >= 900
#define OX_NATIVE_BF16
#define OX_NATIVE_FP8

OX_FN u32 narrow_to_bf16(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

template <bool IsE4m3, bool IsUpper>
OX_FN FloatPair widen_fp8(u32 word) {
    const u16 pair = IsUpper ? word >> 16 : word;
    // E5M2 is the upper half of an fp16.
    u32 halves = u32(pair >> 8) << 24 | u32(u8(pair)) << 8;
    if (IsE4m3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return {__builtin_bit_cast(_Float16, u16(halves)),
            __builtin_bit_cast(_Float16, u16(halves >> 16))};
}

template <bool IsE4m3>
OX_FN u16 narrow_to_fp8(float low, float high) {
    u16 pair;
    if (IsE4m3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
}
#endif

OX_FN void prefetch(Address at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

OX_FN u32 from_thread(u32 word, u32 thread) {
    return __nvvm_shfl_sync_idx_i32(~0u, word, thread % kWave, kWave - 1);
}

// Payload is read once, so it should be the first to leave the caches.
OX_FN Pack load_pack(Address at) {
    u32 x, y, z, w;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "l"(at));
    return Pack{x, y, z, w};
}

template <Reuse reuse>
OX_FN void store_pack(Address at, Pack pack) {
    if constexpr (reuse == kSoon) {
        *(OX_GLOBAL Pack*)at = pack;
    } else {
        asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(pack[0]),
                     "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
    }
}

}  // namespace ox
