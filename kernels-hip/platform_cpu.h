// The platform layer for the host back end, and the description of what every platform gives.
#pragma once

#include "base.h"

#define OX_FN __attribute__((always_inline)) inline
#define OX_GLOBAL
#define OX_UNROLL
#define OX_UNROLL_BY(count)
#define OX_NO_UNROLL

namespace ox {

// Threads that should touch neighbouring addresses. It never shows in the wire format.
constexpr u32 kWave = 1;
// Packs that one thread keeps in flight: in a copy, and for each source of a reduction.
constexpr u32 kCopyPacks = 16;
constexpr u32 kReducePacks = 16;
// Ranks whose lines one thread polls together in a reduction.
constexpr u32 kLlSources = 4;
// Polls between two looks at the status page.
constexpr u32 kSpinsPerCheck = 32;
// A block that has run this long, by Thread::now, can afford a store to host memory at its end.
constexpr u64 kLongCallTicks = 0;
// Whether a failed launch keeps running until the host stops it, and so holds its stream.
#ifndef OX_HOLDS_ON_FAILURE
#define OX_HOLDS_ON_FAILURE false
#endif
constexpr bool kHoldsOnFailure = OX_HOLDS_ON_FAILURE;
// Whether load_pack and store_pack take any address.
constexpr bool kUnalignedPacks = true;
// Whether a link may have a register that must be written before its counter.
constexpr bool kFlushesPorts = true;
// Whether polling with an acquire costs no more than polling without.
constexpr bool kCheapAcquire = false;
// Whether a barrier holds the block until every store before it has landed.
constexpr bool kBarrierAwaitsStores = true;
// Whether prefetch does anything.
constexpr bool kPrefetches = false;
// If OX_EXPANDS_LOOPS is defined, for_each is unrolled by templates and not by the optimiser.
// With OX_NATIVE_BF16 a platform has narrow_to_bf16, and with OX_NATIVE_FP8 widen_fp8 and
// narrow_to_fp8. Each converts two neighbours, to the bits that prims/formats.h computes, but the
// last may turn a NaN into anything.
// fp8 is OCP unless OX_FNUZ_FP8 is defined, as it is when this build stands in for gfx942.

// The C library's clock_gettime, under a name that its header does not declare.
extern "C" int read_clock(int clock, i64 (*seconds_and_nanoseconds)[2]) asm("clock_gettime");

// Filled in by src/device/host/.
struct Hooks {
    u32 id;
    u32 count;
    void* context;
    void (*pause)(void* context, u32 spins);
    // Both are null when a block is one thread.
    void (*barrier)(void* context);
    void (*interleave)(void* context);
};

// An entry point. It runs one thread of one block.
struct CpuKernel {
    const char* name;
    u64 argument_bytes;
    void (*run)(const Hooks* hooks, void* shared, const void* arguments, u32 block);
};

// In the order of exec/kernels.h. The last has no name.
extern "C" const CpuKernel oxccl_host_kernels[];

// One thread of a block. Its atomics have system scope unless they say otherwise.
struct Thread {
    Hooks hooks;

    OX_FN u32 id() const { return hooks.id; }
    OX_FN u32 count() const { return hooks.count; }

    // Also completes every access that the block made before it.
    OX_FN void barrier() const {
        if (hooks.barrier) hooks.barrier(hooks.context);
    }

    // Between polls; `spins` counts those that failed.
    OX_FN void pause(u32 spins) const { hooks.pause(hooks.context, spins); }
    OX_FN void sleep() const { pause(~0u); }

    // A clock of constant rate that all blocks of the device share. Here it is CLOCK_MONOTONIC.
    OX_FN u64 now() const {
        i64 time[2];
        read_clock(1, &time);
        return u64(time[0]) * 1'000'000'000 + time[1];
    }

    // A plain load that a GPU's compiler does not put off until its first use.
    OX_FN u64 load_early(Address at) const { return *(const u64*)at; }
    OX_FN u64 load_relaxed(Address at) const { return __atomic_load_n(word(at), __ATOMIC_RELAXED); }
    OX_FN u64 load_acquire(Address at) const { return __atomic_load_n(word(at), __ATOMIC_ACQUIRE); }
    OX_FN void store_relaxed(Address at, u64 value) const {
        __atomic_store_n(word(at), value, __ATOMIC_RELAXED);
    }
    OX_FN void store_release(Address at, u64 value) const {
        __atomic_store_n(word(at), value, __ATOMIC_RELEASE);
    }
    // Ordered after the block's loads before the last barrier; it publishes no store.
    OX_FN void store_after_reads(Address at, u64 value) const { store_release(at, value); }
    // Pushes the stores before the last barrier through a peer's PCIe port (HDP), by its register.
    OX_FN void flush_port(Address at) const { __atomic_store_n((u32*)at, 1, __ATOMIC_RELEASE); }
    OX_FN void fence() const { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
    // The same, and it also keeps later loads behind earlier stores.
    OX_FN void fence_all() const { fence(); }
    // A fence among the blocks of one device.
    OX_FN void fence_device() const { fence(); }
    // A fence for what earlier launches wrote and later ones read, unless launches imply one.
    OX_FN void fence_launches() const {}

    // Has all the lines in flight together. Where an address is 0, the line may hold anything.
    template <u32 Count>
    OX_FN void load_lines(const Address (&at)[Count], Line (&lines)[Count]) const {
        for (u32 i = 0; i < Count; ++i)
            lines[i] = at[i] ? Line{load_acquire(at[i]), load_acquire(at[i] + 8)} : Line{};
    }
    // Like store_after_reads, a line is ordered after the loads before the last barrier.
    OX_FN void store_line(Address at, Line line) const {
        store_release(at, line.low);
        store_release(at + 8, line.high);
    }

    // Atomic among the blocks of one device.
    OX_FN u64 exchange_local(Address at, u64 value) const {
        return __atomic_exchange_n(word(at), value, __ATOMIC_RELAXED);
    }
    // The same, and it publishes what the block did before the last barrier, as store_release does.
    OX_FN void add_release(Address at, u64 value) const {
        __atomic_fetch_add(word(at), value, __ATOMIC_RELEASE);
    }
    // True for the last of `blocks` that count in the word, which is then 0 again.
    OX_FN bool is_last_to_count(Address at, u32 blocks) const {
        const bool is_last = __atomic_add_fetch(word(at), 1, __ATOMIC_RELAXED) == blocks;
        if (is_last) store_relaxed(at, 0);
        return is_last;
    }
    // Counts up a word of shared memory. A block's threads are cooperative here.
    OX_FN u32 fetch_increment(u32& shared) const { return shared++; }

private:
    // The seeded scheduler may switch threads before every atomic.
    OX_FN u64* word(Address at) const {
        if (hooks.interleave) hooks.interleave(hooks.context);
        return (u64*)at;
    }
};

// Starts to bring the 128 bytes round an address into the device's cache.
OX_FN void prefetch(Address) {}

// The word that another thread of the wave passes. All of the wave must call this.
OX_FN u32 from_thread(u32 word, u32) { return word; }

OX_FN Pack load_pack(Address at) {
    Pack pack;
    __builtin_memcpy(&pack, (const void*)at, sizeof pack);
    return pack;
}

template <Reuse>
OX_FN void store_pack(Address at, Pack pack) {
    __builtin_memcpy((void*)at, &pack, sizeof pack);
}

}  // namespace ox
