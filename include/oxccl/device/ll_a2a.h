// Small exchanges within an LSA team that need no fence: each 4 bytes travel beside a flag.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "coop.h"
#include "pointers.h"

// In each epoch a rank must send to every peer and receive from every peer, and then end the epoch.
// `maxElts` bounds the slots' numbers. The multimem arguments are ignored.
//
// A block has a line of 16 bytes that keeps its epoch, and then two sets of lines, which take
// turns.
template <typename Coop>
class ncclLLA2ASession {
public:
    NCCL_DEVICE_INLINE ncclLLA2ASession(Coop coop, const ncclDevComm& comm, ncclTeam team,
                                        ncclLLA2AHandle handle, uint32_t block, int maxElts,
                                        bool = false, ncclMultimemHandle = {})
        : coop_(coop),
          comm_(comm),
          team_(team),
          handle_(handle),
          block_(block),
          pitch_(maxElts),
          epoch_(*savedEpoch() + kFirstEpoch) {}
    ncclLLA2ASession(const ncclLLA2ASession&) = delete;

    NCCL_DEVICE_INLINE ~ncclLLA2ASession() {
        if (coop_.thread_rank() == 0) *savedEpoch() = epoch_ - kFirstEpoch;
        coop_.sync();
    }

    template <typename T>
    NCCL_DEVICE_INLINE void send(int peer, int slot, T data) {
        uint32_t words[2 * linesOf<T>()] = {};
        __builtin_memcpy(words, &data, sizeof(T));
        const uint64_t flag = uint64_t(epoch_) << 32;
        for (int i = 0; i < 2 * linesOf<T>(); i += 2) {
            oxccl::storePair(half(peer, slot, i), flag | words[i], flag | words[i + 1]);
        }
    }

    template <typename T>
    NCCL_DEVICE_INLINE void bcast(int slot, T data) {
        for (int i = 0; i < team_.nRanks; ++i) send((team_.rank + i) % team_.nRanks, slot, data);
    }

    template <typename T>
    NCCL_DEVICE_INLINE T recv(int slot) {
        uint32_t words[2 * linesOf<T>()];
        oxccl::await(comm_, [&] {
            bool isWhole = true;
            for (int i = 0; i < 2 * linesOf<T>(); ++i) {
                const uint64_t got = oxccl::load(half(team_.rank, slot, i), false);
                words[i] = uint32_t(got);
                isWhole &= got >> 32 == epoch_;
            }
            return isWhole;
        });
        T data;
        __builtin_memcpy((void*)&data, words, sizeof(T));
        return data;
    }

    template <int MinCount, int MaxCount, typename T>
    NCCL_DEVICE_INLINE void recvUnrolled(int first, int count, int stride, T (&values)[MaxCount]) {
        for (int i = 0; i < MaxCount; ++i) {
            if (i < MinCount || i < count) values[i] = recv<T>(first + i * stride);
        }
    }

    // Folds `count` slots, which must be 1 or more, in their order.
    template <int Unroll, typename T, typename ToAccumulator, typename Reduce>
    NCCL_DEVICE_INLINE auto recvReduce(int first, int count, int stride,
                                       ToAccumulator toAccumulator, Reduce reduce) {
        auto result = toAccumulator(recv<T>(first));
        for (int i = 1; i < count; ++i)
            result = reduce(result, toAccumulator(recv<T>(first + i * stride)));
        return result;
    }

    NCCL_DEVICE_INLINE void endEpoch(Coop) {
        coop_.sync();
        // Before the epochs repeat, each set forgets its old flags.
        if (epoch_ >= ~1u) {
            for (uint32_t i = uint32_t(coop_.thread_rank()); i < 2 * handle_.nSlots;
                 i += uint32_t(coop_.size())) {
                oxccl::store(set(team_.rank) + i, uint64_t(0));
            }
            coop_.sync();
            oxccl::release();
        }
        epoch_ = epoch_ == ~0u ? uint32_t(kFirstEpoch) : epoch_ + 1;
    }

private:
    // Never 0, which fresh memory holds, and even, so that the sets still take turns at the wrap.
    static constexpr uint32_t kFirstEpoch = 2;

    template <typename T>
    NCCL_HOST_DEVICE_INLINE static constexpr int linesOf() {
        return int(sizeof(T) + 7) / 8;
    }
    NCCL_DEVICE_INLINE uint64_t* start(int owner) const {
        void* buffer = ncclGetResourceBufferPeerPointer(comm_, handle_.bufHandle, team_, owner);
        return (uint64_t*)buffer + 2 * size_t(block_) * (1 + 2 * handle_.nSlots);
    }
    NCCL_DEVICE_INLINE uint32_t* savedEpoch() const { return (uint32_t*)start(team_.rank); }
    NCCL_DEVICE_INLINE uint64_t* set(int owner) const {
        return start(owner) + 2 * (1 + (epoch_ & 1) * handle_.nSlots);
    }
    NCCL_DEVICE_INLINE uint64_t* half(int owner, int slot, int i) const {
        return set(owner) + 2 * (slot + i / 2 * pitch_) + i % 2;
    }

    Coop coop_;
    const ncclDevComm& comm_;
    ncclTeam team_;
    ncclLLA2AHandle handle_;
    uint32_t block_;
    int pitch_;
    uint32_t epoch_;
};
