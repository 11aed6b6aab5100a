// The platform layer for AMD GPUs. platform_cpu.h documents the interface.
#pragma once

#include "base.h"

#define OX_FN __attribute__((device, always_inline)) inline
#define OX_GLOBAL __attribute__((address_space(1)))
#define OX_UNROLL _Pragma("unroll")
#define OX_UNROLL_BY(count) OX_PRAGMA(clang loop unroll_count(count))
#define OX_NO_UNROLL _Pragma("nounroll")

#include "lines_amd.h"

namespace ox {

// src/algo/hardware.rs must agree.
#if defined(__GFX9__)
constexpr u32 kWave = 64;
#else
constexpr u32 kWave = 32;
#endif
constexpr u32 kCopyPacks = 8;
// With two, the wave32 targets run out of registers and spill to scratch memory.
constexpr u32 kReducePacks = kWave == 64 ? 2 : 1;
constexpr u32 kLlSources = 4;
constexpr u32 kSpinsPerCheck = 1024;
// 250 us at the 100 MHz of most of these GPUs.
constexpr u64 kLongCallTicks = 25'000;
constexpr bool kHoldsOnFailure = true;
constexpr bool kUnalignedPacks = false;
constexpr bool kFlushesPorts = true;
// On gfx12 the runtime may give cached memory for inboxes, where RCCL saw stale counters and LL
// lines that never left. So every poll acquires, and every line is released.
#if defined(__GFX12__)
constexpr bool kFencesPolls = true;
#else
constexpr bool kFencesPolls = false;
#endif
constexpr bool kCheapAcquire = kFencesPolls;
constexpr bool kBarrierAwaitsStores = true;
constexpr bool kPrefetches = false;
// It spares the compiler a quarter of its time, for each target.
#define OX_EXPANDS_LOOPS
#define OX_NATIVE_HALF
// src/device/gpu/hip_targets.rs must name the same targets.
#if defined(__gfx942__)
#define OX_FNUZ_FP8
#endif

struct Thread {
    // Opaque, or all that derives from it is hoisted out of the outer loops and then spilled.
    OX_FN u32 id() const {
        u32 id = __builtin_amdgcn_workitem_id_x();
        asm volatile("" : "+v"(id));
        return id;
    }
    OX_FN u32 count() const { return __builtin_amdgcn_workgroup_size_x(); }

    OX_FN void barrier() const {
        // A workgroup fence on gfx9 leaves accesses in flight, and another wave posts for them.
        drain_on_gfx9();
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
        __builtin_amdgcn_s_barrier();
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    }

    OX_FN void pause(u32) const { __builtin_amdgcn_s_sleep(1); }
    OX_FN void sleep() const { __builtin_amdgcn_s_sleep(127); }

    // HIP's wall_clock64.
    OX_FN u64 now() const {
#if defined(__GFX9__) || defined(__GFX10__)
        return __builtin_amdgcn_s_memrealtime();
#else
        constexpr u32 kGetRealTime = 0x83;
        return __builtin_amdgcn_s_sendmsg_rtnl(kGetRealTime);
#endif
    }

    OX_FN u64 load_early(Address at) const { return *word(at); }
    OX_FN u64 load_relaxed(Address at) const {
        return kFencesPolls ? load_acquire(at) : __atomic_load_n(word(at), __ATOMIC_RELAXED);
    }
    OX_FN u64 load_acquire(Address at) const { return __atomic_load_n(word(at), __ATOMIC_ACQUIRE); }
    OX_FN void store_relaxed(Address at, u64 value) const {
        __atomic_store_n(word(at), value, __ATOMIC_RELAXED);
    }
    OX_FN void store_release(Address at, u64 value) const {
        write_back();
        store_relaxed(at, value);
    }
    OX_FN void store_after_reads(Address at, u64 value) const { store_relaxed(at, value); }
    OX_FN void flush_port(Address at) const {
        write_back();
        __atomic_store_n((OX_GLOBAL u32*)at, 1, __ATOMIC_RELAXED);
    }
    OX_FN void fence() const {
        write_back();
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
    }
    OX_FN void fence_device() const { fence(); }
    OX_FN void fence_all() const { fence(); }
    // The runtime may order launches for their own device alone.
    OX_FN void fence_launches() const { fence(); }

    template <u32 Count>
    OX_FN void load_lines(const Address (&at)[Count], Line (&lines)[Count]) const {
        Pack packs[Count];
        load_present(at, packs);
        if (kFencesPolls) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
        OX_UNROLL
        for (u32 i = 0; i < Count; ++i) lines[i] = __builtin_bit_cast(Line, packs[i]);
    }
    OX_FN void store_line(Address at, Line line) const {
        if (kFencesPolls) write_back();
        store_at_once(at, __builtin_bit_cast(Pack, line));
    }

    // Device scope, so that it needs no PCIe atomics.
    OX_FN u64 exchange_local(Address at, u64 value) const {
        return __scoped_atomic_exchange_n(word(at), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    }
    OX_FN void add_release(Address at, u64 value) const {
        write_back();
        __scoped_atomic_fetch_add(word(at), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    }
    OX_FN bool is_last_to_count(Address at, u32 blocks) const {
        u32* counter = (u32*)(OX_GLOBAL u32*)at;
        const u32 last = blocks - 1;
        return __builtin_amdgcn_atomic_inc32(counter, last, __ATOMIC_RELAXED, "agent") == last;
    }
    OX_FN u32 fetch_increment(u32& shared) const {
        return __scoped_atomic_fetch_add(&shared, 1u, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
    }

private:
    OX_FN static OX_GLOBAL u64* word(Address at) { return (OX_GLOBAL u64*)at; }

    OX_FN static void drain_on_gfx9() {
#if defined(__GFX9__)
        asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
    }

    // clang drops its own wait for buffer_wbl2 wherever the wave has no other access in flight.
    OX_FN static void write_back() {
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
        drain_on_gfx9();
#if defined(__GFX10__) || defined(__GFX11__)
        // The compiler drops its own after a barrier, where no check could see that it is safe.
        asm volatile("s_waitcnt_vscnt null, 0x0" ::: "memory");
#endif
    }
};

#if defined(__gfx950__)
#define OX_NATIVE_BF16
OX_FN u32 narrow_to_bf16(float low, float high) {
    const auto narrow = [](float wide) OX_LAMBDA -> u32 {
        return wide != wide ? 0x7fff : __builtin_bit_cast(u16, __bf16(wide));
    };
    return narrow(low) | narrow(high) << 16;
}
#endif

// Each of these converts its own encoding.
#if defined(__gfx942__) || defined(__gfx950__) || defined(__gfx1200__) || defined(__gfx1201__)
#define OX_NATIVE_FP8

template <bool IsE4m3, bool IsUpper>
OX_FN FloatPair widen_fp8(u32 word) {
    const auto pair = IsE4m3 ? __builtin_amdgcn_cvt_pk_f32_fp8(word, IsUpper)
                             : __builtin_amdgcn_cvt_pk_f32_bf8(word, IsUpper);
    return {pair[0], pair[1]};
}

template <bool IsE4m3>
OX_FN u16 narrow_to_fp8(float low, float high) {
#ifdef OX_FNUZ_FP8
    constexpr float kLargest = IsE4m3 ? 240 : 57344;
#else
    constexpr float kLargest = IsE4m3 ? 448 : 57344;
#endif
    // The instructions do not saturate.
    low = __builtin_amdgcn_fmed3f(low, kLargest, -kLargest);
    high = __builtin_amdgcn_fmed3f(high, kLargest, -kLargest);
    return IsE4m3 ? __builtin_amdgcn_cvt_pk_fp8_f32(low, high, 0, false)
                  : __builtin_amdgcn_cvt_pk_bf8_f32(low, high, 0, false);
}
#endif

OX_FN void prefetch(Address) {}

OX_FN u32 from_thread(u32 word, u32 thread) {
    return __builtin_amdgcn_ds_bpermute(4 * (thread % kWave), word);
}

OX_FN Pack load_pack(Address at) { return __builtin_nontemporal_load((OX_GLOBAL Pack*)at); }
template <Reuse>
OX_FN void store_pack(Address at, Pack pack) {
    __builtin_nontemporal_store(pack, (OX_GLOBAL Pack*)at);
}

}  // namespace ox
