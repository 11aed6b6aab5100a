// Barriers that reach other hosts, by GIN's signals.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "gin.h"
#include "lsa_barrier.h"

// What else a barrier waits for: the team's earlier puts to this rank, and this rank's gets.
#if OXCCL_LAYOUT_2_32
enum class ncclGinFenceLevel : uint32_t { None = 0, Relaxed = 0, Put = 1, Get = 2 };

NCCL_HOST_DEVICE_INLINE constexpr ncclGinFenceLevel operator|(ncclGinFenceLevel a,
                                                              ncclGinFenceLevel b) {
    return ncclGinFenceLevel(uint32_t(a) | uint32_t(b));
}
#define OXCCL_DEFAULT_FENCE (ncclGinFenceLevel::Put | ncclGinFenceLevel::Get)
#else
enum class ncclGinFenceLevel : uint32_t { Relaxed = 0 };
#define OXCCL_DEFAULT_FENCE ncclGinFenceLevel::Relaxed
#endif

namespace oxccl {

NCCL_DEVICE_INLINE bool fencesPuts(ncclGinFenceLevel fence) { return uint32_t(fence) & 1; }
NCCL_DEVICE_INLINE bool fencesGets(ncclGinFenceLevel fence) { return uint32_t(fence) & 2; }

}  // namespace oxccl

// Each barrier has a signal for each sender, whose shadow counts the arrivals so far.
template <typename Coop>
class ncclGinBarrierSession {
public:
    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop, ncclGin gin, ncclTeam team,
                                             ncclGinBarrierHandle handle, uint32_t index)
        : gin_(gin), team_(team), first_(handle.signal0 + index * uint32_t(team.nRanks)) {}
    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop coop, ncclGin gin, ncclTeamTagRail,
                                             uint32_t index)
        : ncclGinBarrierSession(coop, gin, ncclTeamRail(gin.comm), gin.comm.railGinBarrier, index) {
    }
    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop coop, ncclGin gin, ncclTeamTagWorld,
                                             uint32_t index)
        : ncclGinBarrierSession(coop, gin, ncclTeamWorld(gin.comm), gin.comm.worldGinBarrier,
                                index) {}
    ncclGinBarrierSession(const ncclGinBarrierSession&) = delete;

    NCCL_DEVICE_INLINE void sync(Coop coop, cuda::memory_order order,
                                 ncclGinFenceLevel fence = OXCCL_DEFAULT_FENCE) {
        const auto given =
            oxccl::releases(order) ? cuda::thread_scope_thread : cuda::thread_scope_system;
        // The last is this rank itself, whose signal follows its puts to itself.
        const int peers = team_.nRanks - !oxccl::fencesPuts(fence);
        coop.sync();
        for (int i = coop.thread_rank(); i < peers; i += coop.size()) {
            const ncclGin_SignalInc arrival{first_ + uint32_t(team_.rank)};
            gin_.signal(team_, peer(i), arrival, ncclCoopThread{}, ncclGin_None{}, given);
        }
        for (int i = coop.thread_rank(); i < peers; i += coop.size()) {
            const ncclGinSignal_t signal = first_ + uint32_t(peer(i));
            gin_.waitSignal(ncclCoopThread{}, signal, ++*gin_.getSignalShadowPtr(signal), 32,
                            order);
        }
        if (oxccl::fencesGets(fence)) gin_.flush(coop, order);
        coop.sync();
    }

private:
    NCCL_DEVICE_INLINE int peer(int i) const { return (team_.rank + 1 + i) % team_.nRanks; }

    ncclGin gin_;
    ncclTeam team_;
    ncclGinSignal_t first_;
};

// A barrier of all ranks: within each LSA team, and then along the rails.
template <typename Coop>
class ncclBarrierSession {
public:
    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagWorld, ncclGin gin, uint32_t index,
                                          bool = false)
        : gin_(gin),
          index_(index),
          inner_(coop, gin.comm, ncclTeamLsa(gin.comm), gin.comm.hybridLsaBarrier, index),
          outer_(coop, gin, ncclTeamRail(gin.comm), gin.comm.hybridRailGinBarrier, index) {}

    NCCL_DEVICE_INLINE ncclLsaBarrierSession<Coop>& lsaBarrier() { return inner_; }
    NCCL_DEVICE_INLINE ncclGinBarrierSession<Coop>& ginBarrier() { return outer_; }

    NCCL_DEVICE_INLINE void sync(Coop coop, cuda::memory_order order,
                                 ncclGinFenceLevel fence = OXCCL_DEFAULT_FENCE) {
        inner_.sync(coop, order);
#if OXCCL_LAYOUT_2_32
        // Only a rank's own signal follows its puts, so every connected rank must send one.
        const ncclDevComm& comm = gin_.comm;
        if (oxccl::fencesPuts(fence) && comm.ginContextStride != comm.lsaSize) {
            const ncclTeam connected =
                ncclTeamOuterFactor(ncclTeamWorld(comm), comm.ginContextStride);
            ncclGinBarrierSession<Coop>(coop, gin_, connected, comm.hybridDenseGinBarrier, index_)
                .sync(coop, order, fence);
            return;
        }
#endif
        outer_.sync(coop, order, fence);
    }

private:
    ncclGin gin_;
    uint32_t index_;
    ncclLsaBarrierSession<Coop> inner_;
    ncclGinBarrierSession<Coop> outer_;
};
