// The groups of threads that make a call together. Blocks must be one-dimensional.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "platform.h"

// An aligned run of lanes.
template <int Threads>
struct ncclCoopTile {
    static_assert((Threads & (Threads - 1)) == 0 && Threads <= oxccl::kWarpSize,
                  "a tile is a power of two, within a warp");

    NCCL_DEVICE_INLINE int thread_rank() const { return oxccl::lane() % Threads; }
    NCCL_DEVICE_INLINE constexpr int size() const { return Threads; }
    NCCL_DEVICE_INLINE constexpr int num_threads() const { return Threads; }
    NCCL_DEVICE_INLINE void sync() const {
        if (Threads > 1) oxccl::syncLanes(Threads);
    }
};

using ncclCoopThread = ncclCoopTile<1>;

// No alias, since HIP's passes for the host and for each target must see one name.
struct ncclCoopWarp : ncclCoopTile<oxccl::kWarpSize> {};

struct ncclCoopCta {
    NCCL_DEVICE_INLINE int thread_rank() const { return oxccl::threadInBlock(); }
    NCCL_DEVICE_INLINE int size() const { return oxccl::threadsInBlock(); }
    NCCL_DEVICE_INLINE int num_threads() const { return size(); }
    NCCL_DEVICE_INLINE void sync() const { oxccl::syncBlock(); }
};
