// A barrier among ranks that reach each other by loads and stores.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "coop.h"
#include "pointers.h"

// One use of barrier `index` by one group of threads on each rank. The multimem arguments are
// ignored.
//
// The buffer is of 32-bit words. With B barriers, word B + index keeps the epoch between sessions,
// and from word 3B each barrier has a word for each sender, which holds that sender's latest epoch.
template <typename Coop>
class ncclLsaBarrierSession {
public:
    NCCL_DEVICE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeam team,
                                             ncclLsaBarrierHandle handle, uint32_t index,
                                             bool = false, ncclMultimemHandle = {})
        : coop_(coop),
          comm_(comm),
          team_(team),
          handle_(handle),
          index_(int(index)),
          epoch_(*savedEpoch()) {}
    NCCL_DEVICE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeamTagLsa,
                                             uint32_t index, bool = false)
        : ncclLsaBarrierSession(coop, comm, ncclTeamLsa(comm), comm.lsaBarrier, index) {}
    ncclLsaBarrierSession(const ncclLsaBarrierSession&) = delete;

    NCCL_DEVICE_INLINE ~ncclLsaBarrierSession() {
        if (isUsed_ && coop_.thread_rank() == 0) *savedEpoch() = epoch_;
        coop_.sync();
    }

    NCCL_DEVICE_INLINE void arrive(Coop, cuda::memory_order order) {
        coop_.sync();
        if (coop_.thread_rank() < team_.nRanks - 1 && oxccl::releases(order)) oxccl::release();
        for (int i = coop_.thread_rank(); i < team_.nRanks - 1; i += coop_.size()) {
            oxccl::store(inbox(peer(i), team_.rank), epoch_ + 1);
        }
    }

    NCCL_DEVICE_INLINE void wait(Coop, cuda::memory_order order) {
        ++epoch_;
        isUsed_ = true;
        for (int i = coop_.thread_rank(); i < team_.nRanks - 1; i += coop_.size()) {
            uint32_t* word = inbox(team_.rank, peer(i));
            oxccl::await(comm_, [&] {
                return oxccl::hasReached(oxccl::load(word, oxccl::acquires(order)), epoch_, 32);
            });
        }
        coop_.sync();
    }

    NCCL_DEVICE_INLINE void sync(Coop coop, cuda::memory_order order) {
        arrive(coop, order);
        wait(coop, order);
    }

private:
    NCCL_DEVICE_INLINE int peer(int i) const { return i + (i >= team_.rank); }
    NCCL_DEVICE_INLINE uint32_t* words(int owner) const {
        return (uint32_t*)ncclGetResourceBufferPeerPointer(comm_, handle_.bufHandle, team_, owner);
    }
    NCCL_DEVICE_INLINE uint32_t* savedEpoch() const {
        return words(team_.rank) + handle_.nBarriers + index_;
    }
    NCCL_DEVICE_INLINE uint32_t* inbox(int owner, int sender) const {
        return words(owner) + 3 * handle_.nBarriers + index_ * team_.nRanks + sender;
    }

    Coop coop_;
    const ncclDevComm& comm_;
    ncclTeam team_;
    ncclLsaBarrierHandle handle_;
    int index_;
    uint32_t epoch_;
    bool isUsed_ = false;
};
