// Sums and copies over an LSA team's buffers. Sums go in rank order, and narrow floats add in fp32.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "coop.h"
#include "pointers.h"

namespace oxccl {

// The narrow floats are classes. Programs may turn their conversions off, so those that have
// functions use them.
template <typename T, bool = __is_class(T)>
struct Accumulator {
    NCCL_DEVICE_INLINE static T widen(T value) { return value; }
    NCCL_DEVICE_INLINE static T narrow(T sum) { return sum; }
};
template <typename T>
struct Accumulator<T, true> {
    static_assert(sizeof(T) <= 2, "only numbers can be summed");
    NCCL_DEVICE_INLINE static float widen(T value) { return static_cast<float>(value); }
    NCCL_DEVICE_INLINE static T narrow(float sum) { return static_cast<T>(sum); }
};
#if (defined(__CUDACC__) || defined(__HIP__)) && !defined(OXCCL_NO_GPU_SDK)
template <>
struct Accumulator<__half> {
    NCCL_DEVICE_INLINE static float widen(__half value) { return __half2float(value); }
    NCCL_DEVICE_INLINE static __half narrow(float sum) { return __float2half(sum); }
};
#endif
#if defined(__CUDACC__) && defined(__CUDA_BF16_TYPES_EXIST__)
template <>
struct Accumulator<__nv_bfloat16> {
    NCCL_DEVICE_INLINE static float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
    NCCL_DEVICE_INLINE static __nv_bfloat16 narrow(float sum) { return __float2bfloat16(sum); }
};
#endif

template <typename T, int Count>
struct alignas(Count == 1 ? alignof(T) : 16) Pack {
    T elements[Count];
};

// Reads one buffer.
template <typename T>
struct Single {
    const T* buffer;

    NCCL_DEVICE_INLINE uintptr_t address() const { return uintptr_t(buffer); }
    template <int Count>
    NCCL_DEVICE_INLINE Pack<T, Count> read(size_t at) const {
        return *(const Pack<T, Count>*)(buffer + at);
    }
    template <int Count>
    NCCL_DEVICE_INLINE void write(size_t at, Pack<T, Count> pack) const {
        *(Pack<T, Count>*)(buffer + at) = pack;
    }
};

// Reads the sum of a team's buffers, and writes to them all.
template <typename T>
struct TeamBuffers {
    ncclSymPtr<T> place;
    ncclTeam team;

    NCCL_DEVICE_INLINE Single<T> of(int rank) const { return {place.peerPtr(team, rank)}; }
    NCCL_DEVICE_INLINE uintptr_t address() const {
        uintptr_t bits = 0;
        for (int rank = 0; rank < team.nRanks; ++rank) bits |= of(rank).address();
        return bits;
    }
    template <int Count>
    NCCL_DEVICE_INLINE Pack<T, Count> read(size_t at) const {
        Pack<T, Count> pack = of(0).template read<Count>(at);
        decltype(Accumulator<T>::widen(pack.elements[0])) sums[Count];
        for (int i = 0; i < Count; ++i) sums[i] = Accumulator<T>::widen(pack.elements[i]);
        for (int rank = 1; rank < team.nRanks; ++rank) {
            pack = of(rank).template read<Count>(at);
            for (int i = 0; i < Count; ++i) sums[i] += Accumulator<T>::widen(pack.elements[i]);
        }
        for (int i = 0; i < Count; ++i) pack.elements[i] = Accumulator<T>::narrow(sums[i]);
        return pack;
    }
    template <int Count>
    NCCL_DEVICE_INLINE void write(size_t at, Pack<T, Count> pack) const {
        for (int rank = 0; rank < team.nRanks; ++rank) of(rank).write(at, pack);
    }
};

template <typename T, typename Coop, typename Source, typename Target>
NCCL_DEVICE_INLINE void transfer(Coop coop, Source source, Target target, size_t count) {
    constexpr int kCount = 16 % sizeof(T) == 0 ? 16 / sizeof(T) : 1;
    const size_t thread = size_t(coop.thread_rank()), threads = size_t(coop.size());
    const size_t packed = (source.address() | target.address()) % 16 ? 0 : count - count % kCount;
    for (size_t at = thread * kCount; at < packed; at += threads * kCount) {
        target.write(at, source.template read<kCount>(at));
    }
    for (size_t at = packed + thread; at < count; at += threads)
        target.write(at, source.template read<1>(at));
}

// The calls below take a team, or a device communicator for its LSA team.
NCCL_DEVICE_INLINE ncclTeam teamOf(ncclTeam team) { return team; }
NCCL_DEVICE_INLINE ncclTeam teamOf(const ncclDevComm& comm) { return ncclTeamLsa(comm); }

}  // namespace oxccl

// The sum of the team's buffers, into local memory.
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaReduceSum(Coop coop, ncclSymPtr<T> source, T* target, Count count,
                                         const Team& team) {
    oxccl::transfer<T>(coop, oxccl::TeamBuffers<T>{source, oxccl::teamOf(team)},
                       oxccl::Single<T>{target}, size_t(count));
}
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaReduceSum(Coop coop, ncclWindow_t window, size_t offset, T* target,
                                         Count count, const Team& team) {
    ncclLsaReduceSum(coop, ncclSymPtr<T>(window, offset), target, count, team);
}

// Local memory, into each of the team's buffers.
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaCopy(Coop coop, T* source, ncclSymPtr<T> target, Count count,
                                    const Team& team) {
    oxccl::transfer<T>(coop, oxccl::Single<T>{source},
                       oxccl::TeamBuffers<T>{target, oxccl::teamOf(team)}, size_t(count));
}
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaCopy(Coop coop, T* source, ncclWindow_t window, size_t offset,
                                    Count count, const Team& team) {
    ncclLsaCopy(coop, source, ncclSymPtr<T>(window, offset), count, team);
}

// The sum, into each of the team's buffers.
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaReduceSumCopy(Coop coop, ncclSymPtr<T> source, ncclSymPtr<T> target,
                                             Count count, const Team& team) {
    using Buffers = oxccl::TeamBuffers<T>;
    oxccl::transfer<T>(coop, Buffers{source, oxccl::teamOf(team)},
                       Buffers{target, oxccl::teamOf(team)}, size_t(count));
}
template <typename T, typename Coop, typename Count, typename Team>
NCCL_DEVICE_INLINE void ncclLsaReduceSumCopy(Coop coop, ncclWindow_t source, size_t sourceOffset,
                                             ncclWindow_t target, size_t targetOffset, Count count,
                                             const Team& team) {
    ncclLsaReduceSumCopy(coop, ncclSymPtr<T>(source, sourceOffset),
                         ncclSymPtr<T>(target, targetOffset), count, team);
}

// There is no multimem. These let kernels compile that a program launches only where there is.
template <typename T, typename Coop, typename Count>
NCCL_DEVICE_INLINE void ncclMultimemReduceSum(Coop, ncclWindow_t, size_t, T*, Count,
                                              ncclMultimemHandle) {
    oxccl::trap();
}
template <typename T, typename Coop, typename Count>
NCCL_DEVICE_INLINE void ncclMultimemCopy(Coop, T*, ncclWindow_t, size_t, Count,
                                         ncclMultimemHandle) {
    oxccl::trap();
}
