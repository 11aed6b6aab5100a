// Pointers into windows. A peer must be in this rank's LSA team.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "teams.h"

namespace oxccl {

// Only HIP has windows on plain memory.
#if defined(__HIP__)
constexpr bool kMayLackStride = true;
#else
constexpr bool kMayLackStride = false;
#endif

NCCL_DEVICE_INLINE char* bufferOf(ncclWindow_t window, char* base, uint32_t stride4G, int lsaRank) {
    if (kMayLackStride && !base) return loadFixed(loadFixed(&window->oxcclBuffers) + lsaRank);
    return base + (uint64_t(uint32_t(lsaRank) * stride4G) << 32);
}

}  // namespace oxccl

NCCL_DEVICE_INLINE void* ncclGetLsaPointer(ncclWindow_t window, size_t offset, int lsaRank) {
    char* base = oxccl::loadFixed(&window->lsaFlatBase);
    return oxccl::bufferOf(window, base, oxccl::loadFixed(&window->stride4G), lsaRank) + offset;
}
NCCL_DEVICE_INLINE void* ncclGetLocalPointer(ncclWindow_t window, size_t offset) {
    return ncclGetLsaPointer(window, offset, oxccl::loadFixed(&window->lsaRank));
}
NCCL_DEVICE_INLINE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, ncclTeam team,
                                            int peer) {
    const int own = oxccl::loadFixed(&window->lsaRank);
    return ncclGetLsaPointer(window, offset, own + (peer - team.rank) * team.stride);
}
// By world rank.
NCCL_DEVICE_INLINE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer) {
    return ncclGetPeerPointer(window, offset, {0, oxccl::loadFixed(&window->worldRank), 1}, peer);
}
NCCL_DEVICE_INLINE bool ncclDevCommCanGetPeerPointer(const ncclDevComm& comm, int peer) {
    return ncclTeamRankIsMember(ncclTeamLsa(comm), ncclTeamWorld(comm), peer);
}

// There is no multimem. These let kernels compile that a program launches only where there is.
NCCL_DEVICE_INLINE void* ncclGetMultimemPointer(ncclWindow_t, size_t, ncclMultimemHandle) {
    oxccl::trap();
    return nullptr;
}
NCCL_DEVICE_INLINE void* ncclGetLsaMultimemPointer(ncclWindow_t window, size_t offset,
                                                   const ncclDevComm& comm) {
    return ncclGetMultimemPointer(window, offset, comm.lsaMultimem);
}

// The window that holds an address of this rank's, or NULL.
template <typename Coop>
NCCL_DEVICE_INLINE ncclWindow_t ncclFindWindow(Coop, const ncclDevComm& comm, const void* pointer) {
    for (ncclDevCommWindowTable* table = comm.windowTable; table; table = table->next) {
        for (const auto& entry : table->entries) {
            if (uintptr_t(pointer) - entry.base < entry.size) return entry.window;
        }
    }
    return nullptr;
}

// The same place in every rank's buffer.
template <typename T>
struct ncclSymPtr {
    using ElementType = T;

    ncclWindow_t window;
    size_t offset;  // In bytes.

    NCCL_HOST_DEVICE_INLINE constexpr ncclSymPtr(ncclWindow_t in = nullptr, size_t at = 0)
        : window(in), offset(at) {}
    template <typename U>
    NCCL_HOST_DEVICE_INLINE operator ncclSymPtr<U>() const {
        return {window, offset};
    }

    NCCL_HOST_DEVICE_INLINE ncclSymPtr operator+(ptrdiff_t elements) const {
        return {window, offset + size_t(elements) * sizeof(T)};
    }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr operator-(ptrdiff_t elements) const {
        return *this + -elements;
    }
    NCCL_HOST_DEVICE_INLINE ptrdiff_t operator-(ncclSymPtr other) const {
        return ptrdiff_t(offset - other.offset) / ptrdiff_t(sizeof(T));
    }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr& operator+=(ptrdiff_t elements) {
        return *this = *this + elements;
    }
    NCCL_HOST_DEVICE_INLINE ncclSymPtr& operator-=(ptrdiff_t elements) {
        return *this = *this - elements;
    }

    NCCL_DEVICE_INLINE T* localPtr() const { return (T*)ncclGetLocalPointer(window, offset); }
    NCCL_DEVICE_INLINE T* lsaPtr(int peer) const {
        return (T*)ncclGetLsaPointer(window, offset, peer);
    }
    NCCL_DEVICE_INLINE T* peerPtr(int peer) const {
        return (T*)ncclGetPeerPointer(window, offset, peer);
    }
    NCCL_DEVICE_INLINE T* peerPtr(ncclTeam team, int peer) const {
        return (T*)ncclGetPeerPointer(window, offset, team, peer);
    }
};

// ---- The buffers that a device communicator's requirements asked for ----

NCCL_HOST_DEVICE_INLINE size_t ncclGetResourceBufferOffset(ncclDevResourceHandle handle) {
    return size_t(handle) * 128;
}
NCCL_DEVICE_INLINE ncclSymPtr<char> ncclGetResourceBuffer(const ncclDevComm& comm,
                                                          ncclDevResourceHandle handle) {
    return {comm.resourceWindow, ncclGetResourceBufferOffset(handle)};
}
NCCL_DEVICE_INLINE void* ncclGetResourceBufferLsaPointer(const ncclDevComm& comm,
                                                         ncclDevResourceHandle handle,
                                                         int lsaRank) {
    const auto& copy = comm.resourceWindow_inlined;
    return oxccl::bufferOf(comm.resourceWindow, copy.lsaFlatBase, copy.stride4G, lsaRank) +
           ncclGetResourceBufferOffset(handle);
}
NCCL_DEVICE_INLINE void* ncclGetResourceBufferLocalPointer(const ncclDevComm& comm,
                                                           ncclDevResourceHandle handle) {
    return ncclGetResourceBufferLsaPointer(comm, handle, comm.lsaRank);
}
NCCL_DEVICE_INLINE void* ncclGetResourceBufferPeerPointer(const ncclDevComm& comm,
                                                          ncclDevResourceHandle handle,
                                                          ncclTeam team, int peer) {
    return ncclGetResourceBufferLsaPointer(comm, handle, ncclTeamRankToLsa(comm, team, peer));
}
