// What differs between HIP, CUDA and the host: threads, atomics and fences.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#if defined(__HIP__)
#define NCCL_DEVICE_INLINE __attribute__((device, always_inline)) inline
#define NCCL_HOST_DEVICE_INLINE __attribute__((host, device, always_inline)) inline
#elif defined(__CUDACC__)
#define NCCL_DEVICE_INLINE __device__ __forceinline__
#define NCCL_HOST_DEVICE_INLINE __host__ __device__ __forceinline__
#include <cuda/atomic>
#else
#define NCCL_DEVICE_INLINE inline
#define NCCL_HOST_DEVICE_INLINE inline
#include <sched.h>
#endif

// The API's signatures name these, under RCCL too.
#if defined(__HIP__) || !defined(__CUDACC__)
namespace cuda {
enum memory_order {
    memory_order_relaxed = __ATOMIC_RELAXED,
    memory_order_acquire = __ATOMIC_ACQUIRE,
    memory_order_release = __ATOMIC_RELEASE,
    memory_order_acq_rel = __ATOMIC_ACQ_REL,
    memory_order_seq_cst = __ATOMIC_SEQ_CST
};
enum thread_scope {
    thread_scope_system,
    thread_scope_device,
    thread_scope_block,
    thread_scope_thread
};
}  // namespace cuda
#endif

namespace oxccl {

NCCL_DEVICE_INLINE bool acquires(cuda::memory_order order) {
    return order != cuda::memory_order_relaxed && order != cuda::memory_order_release;
}
NCCL_DEVICE_INLINE bool releases(cuda::memory_order order) {
    return order != cuda::memory_order_relaxed && order != cuda::memory_order_acquire;
}

// Loads, stores and `release` act at system scope, and `fetchAdd` on this device alone.
// `loadFixed` is for what no one writes while a kernel runs, so that it can leave loops.

#if defined(__HIP__)

#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
constexpr int kWarpSize = 64;
#else
constexpr int kWarpSize = 32;
#endif
// On gfx12 a poll may read a stale cache line, and a store may stay in one.
#if defined(__GFX12__)
constexpr bool kFencesPolls = true;
#else
constexpr bool kFencesPolls = false;
#endif

// The compiler leaves this wait out of some fences, though another wave signals for these stores.
NCCL_DEVICE_INLINE void awaitStores() {
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif defined(__GFX10__) || defined(__GFX11__)
    asm volatile("s_waitcnt_vscnt null, 0x0" ::: "memory");
#endif
}

NCCL_DEVICE_INLINE int threadInBlock() { return int(__builtin_amdgcn_workitem_id_x()); }
NCCL_DEVICE_INLINE int threadsInBlock() { return int(__builtin_amdgcn_workgroup_size_x()); }
NCCL_DEVICE_INLINE int lane() {
    return int(__builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)));
}
NCCL_DEVICE_INLINE void syncBlock() {
    awaitStores();
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
NCCL_DEVICE_INLINE void syncLanes(int) {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}
NCCL_DEVICE_INLINE void pause() { __builtin_amdgcn_s_sleep(1); }
NCCL_DEVICE_INLINE void trap() { __builtin_trap(); }

NCCL_DEVICE_INLINE void release() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    awaitStores();
}
template <typename T>
NCCL_DEVICE_INLINE T loadFixed(const T* at) {
    return *(const __attribute__((address_space(4))) T*)at;
}
template <typename T>
NCCL_DEVICE_INLINE T load(T* at, bool acquire) {
    return acquire || kFencesPolls ? __atomic_load_n(at, __ATOMIC_ACQUIRE)
                                   : __atomic_load_n(at, __ATOMIC_RELAXED);
}
template <typename T>
NCCL_DEVICE_INLINE void store(T* at, T value) {
    if (kFencesPolls) release();
    __atomic_store_n(at, value, __ATOMIC_RELAXED);
}
NCCL_DEVICE_INLINE void storePair(uint64_t* at, uint64_t first, uint64_t second) {
    store(at, first);
    store(at + 1, second);
}
template <typename T>
NCCL_DEVICE_INLINE T fetchAdd(T* at, T value) {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

#elif defined(__CUDACC__)

constexpr int kWarpSize = 32;

NCCL_DEVICE_INLINE int threadInBlock() { return int(threadIdx.x); }
NCCL_DEVICE_INLINE int threadsInBlock() { return int(blockDim.x); }
NCCL_DEVICE_INLINE int lane() {
    int lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}
NCCL_DEVICE_INLINE void syncBlock() { __syncthreads(); }
NCCL_DEVICE_INLINE void syncLanes(int count) {
    __syncwarp(~0u >> (32 - count) << (lane() & -count));
}
NCCL_DEVICE_INLINE void pause() {}
NCCL_DEVICE_INLINE void trap() { __trap(); }

NCCL_DEVICE_INLINE void release() { cuda::atomic_thread_fence(cuda::memory_order_release); }
template <typename T>
NCCL_DEVICE_INLINE T loadFixed(const T* at) {
    return __ldg(at);
}
template <typename T>
NCCL_DEVICE_INLINE T* loadFixed(T* const* at) {
    return (T*)__ldg((const unsigned long long*)at);
}
template <typename T>
NCCL_DEVICE_INLINE T load(T* at, bool acquire) {
    return cuda::atomic_ref<T>(*at).load(acquire ? cuda::memory_order_acquire
                                                 : cuda::memory_order_relaxed);
}
template <typename T>
NCCL_DEVICE_INLINE void store(T* at, T value) {
    cuda::atomic_ref<T>(*at).store(value, cuda::memory_order_relaxed);
}
NCCL_DEVICE_INLINE void storePair(uint64_t* at, uint64_t first, uint64_t second) {
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(first), "l"(second)
                 : "memory");
}
template <typename T>
NCCL_DEVICE_INLINE T fetchAdd(T* at, T value) {
    return cuda::atomic_ref<T, cuda::thread_scope_device>(*at).fetch_add(
        value, cuda::memory_order_relaxed);
}

#else

// A block is one thread.
constexpr int kWarpSize = 1;

inline int threadInBlock() { return 0; }
inline int threadsInBlock() { return 1; }
inline int lane() { return 0; }
inline void syncBlock() {}
inline void syncLanes(int) {}
inline void pause() { sched_yield(); }
inline void trap() { __builtin_trap(); }

inline void release() { __atomic_thread_fence(__ATOMIC_RELEASE); }
template <typename T>
T loadFixed(const T* at) {
    return *at;
}
template <typename T>
T load(T* at, bool) {
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}
template <typename T>
void store(T* at, T value) {
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}
inline void storePair(uint64_t* at, uint64_t first, uint64_t second) {
    store(at, first);
    store(at + 1, second);
}
template <typename T>
T fetchAdd(T* at, T value) {
    return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}

#endif

// Whether a counter of this many bits, which may wrap, has reached `least`.
NCCL_DEVICE_INLINE bool hasReached(uint64_t counter, uint64_t least, int bits) {
    return ((counter - least) >> (bits - 1) & 1) == 0;
}

// Polls until `isDone`, and returns false if the communicator was aborted first. The flag lies in
// host memory, so it is read seldom.
template <typename Condition>
NCCL_DEVICE_INLINE bool await(const ncclDevComm& comm, Condition isDone) {
    for (uint32_t spins = 1; !isDone(); ++spins) {
        if (spins % 1024 == 0 && comm.abortFlag && load(comm.abortFlag, false)) return false;
        pause();
    }
    return true;
}

}  // namespace oxccl
