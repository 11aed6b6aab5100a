// GIN: puts, gets and signals that a kernel issues to any rank, on any host.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "coop.h"
#include "gin_queue.h"
#include "pointers.h"

struct ncclGin_None {};

// What follows a put at the peer: an addition to one of the context's signals, or to a 64-bit word
// of a window. Every signal here is strong: it follows the context's earlier puts to that peer too.
struct ncclGin_SignalInc {
    ncclGinSignal_t signal;
};
struct ncclGin_SignalAdd {
    ncclGinSignal_t signal;
    uint64_t value;
};
struct ncclGin_VASignalInc {
    ncclWindow_t signalWindow;
    size_t signalOffset;
};
struct ncclGin_VASignalAdd {
    ncclWindow_t signalWindow;
    size_t signalOffset;
    uint64_t value;
};
using ncclGin_StrongSignalInc = ncclGin_SignalInc;
using ncclGin_WeakSignalInc = ncclGin_SignalInc;
using ncclGin_StrongSignalAdd = ncclGin_SignalAdd;
using ncclGin_WeakSignalAdd = ncclGin_SignalAdd;
using ncclGin_StrongVASignalInc = ncclGin_VASignalInc;
using ncclGin_WeakVASignalInc = ncclGin_VASignalInc;
using ncclGin_StrongVASignalAdd = ncclGin_VASignalAdd;
using ncclGin_WeakVASignalAdd = ncclGin_VASignalAdd;

// What follows a put at this rank, once its source may be reused.
struct ncclGin_CounterInc {
    ncclGinCounter_t counter;
};
using ncclGin_WeakCounterInc = ncclGin_CounterInc;

struct ncclGinRequest_t {
    int queue;
    uint32_t posted;
};

// One context of a device communicator. A call that takes a `coop` is made by all its threads.
//
// `given` is the scope to which the caller has released what the operation reads or signals.
class ncclGin {
public:
    const ncclDevComm& comm;

    NCCL_DEVICE_INLINE ncclGin(const ncclDevComm& devComm, int index)
        : comm(devComm),
          context_((const oxccl::GinContext*)devComm.ginHandles[0] + index),
          shadows_(devComm.ginSignalShadows + index * devComm.ginSignalCount) {}

    // ---- Issuing ----

    template <typename Remote = ncclGin_None, typename Local = ncclGin_None,
              typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void put(ncclTeam team, int peer, ncclWindow_t target, size_t targetOffset,
                                ncclWindow_t source, size_t sourceOffset, size_t bytes,
                                Remote remote = {}, Local local = {}, Coop coop = {},
                                ncclGin_None = {},
                                cuda::thread_scope given = cuda::thread_scope_thread,
                                cuda::thread_scope = cuda::thread_scope_device) const {
        Descriptor descriptor(Descriptor::kPut, bytes);
        descriptor.setSource(source, sourceOffset);
        descriptor.setTarget(target, targetOffset);
        addCounter(descriptor, local);
        issue(coop, team, peer, descriptor, remote, given);
    }

    template <typename T, typename Remote = ncclGin_None, typename Local = ncclGin_None,
              typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void put(ncclTeam team, int peer, ncclSymPtr<T> target, ncclSymPtr<T> source,
                                size_t count, Remote remote = {}, Local local = {},
                                Coop coop = {}) const {
        put(team, peer, target.window, target.offset, source.window, source.offset,
            count * sizeof(T), remote, local, coop);
    }

    template <typename T, typename Remote = ncclGin_None, typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void putValue(ncclTeam team, int peer, ncclWindow_t target,
                                     size_t targetOffset, T value, Remote remote = {},
                                     Coop coop = {}) const {
        static_assert(sizeof(T) <= 8, "a value has at most 8 bytes");
        uint64_t bits = 0;
        __builtin_memcpy(&bits, &value, sizeof(T));
        Descriptor descriptor(Descriptor::kPut, sizeof(T));
        descriptor.setValue(bits);
        descriptor.setTarget(target, targetOffset);
        issue(coop, team, peer, descriptor, remote, cuda::thread_scope_thread);
    }

    template <typename T, typename Remote = ncclGin_None, typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void putValue(ncclTeam team, int peer, ncclSymPtr<T> target, T value,
                                     Remote remote = {}, Coop coop = {}) const {
        putValue(team, peer, target.window, target.offset, value, remote, coop);
    }

    template <typename Remote, typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void signal(ncclTeam team, int peer, Remote remote, Coop coop = {},
                                   ncclGin_None = {},
                                   cuda::thread_scope given = cuda::thread_scope_thread,
                                   cuda::thread_scope = cuda::thread_scope_device) const {
        issue(coop, team, peer, Descriptor(Descriptor::kPut, 0), remote, given);
    }

    // The data is there after a flush.
    template <typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void get(ncclTeam team, int peer, ncclWindow_t remote, size_t remoteOffset,
                                ncclWindow_t local, size_t localOffset, size_t bytes,
                                Coop coop = {}) const {
        Descriptor descriptor(Descriptor::kGet, bytes);
        descriptor.setSource(remote, remoteOffset);
        descriptor.setTarget(local, localOffset);
        issue(coop, team, peer, descriptor, ncclGin_None{}, cuda::thread_scope_thread);
    }

    // ---- Waiting for this rank's operations: sources may be reused, and gets have landed ----

    template <typename Coop>
    NCCL_DEVICE_INLINE void flush(Coop coop,
                                  cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        const int queues = oxccl::loadFixed(&context_->queueCount);
        for (int queue = coop.thread_rank(); queue < queues; queue += coop.size()) {
            context_->awaitCompleted(comm, queue, context_->posted(queue), oxccl::acquires(order));
        }
        coop.sync();
    }

    template <typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void flushAsync(ncclTeam team, uint32_t peer, ncclGinRequest_t* request,
                                       Coop coop = {}) const {
        coop.sync();
        const int queue = queueOf(team, int(peer));
        if (coop.thread_rank() == 0) *request = {queue, context_->posted(queue)};
        coop.sync();
    }

    template <typename Coop = ncclCoopThread>
    NCCL_DEVICE_INLINE void wait(ncclGinRequest_t& request, Coop coop = {}, ncclGin_None = {},
                                 cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        if (coop.thread_rank() == 0)
            context_->awaitCompleted(comm, request.queue, request.posted, oxccl::acquires(order));
        coop.sync();
    }

    // ---- Signals and counters. Waits compare `bits` bits, which may wrap ----

    NCCL_DEVICE_INLINE uint64_t
    readSignal(ncclGinSignal_t signal, int bits = 64,
               cuda::memory_order order = cuda::memory_order_acquire) const {
        return read(signalWord(signal), zeroOf(signal), bits, order);
    }
    NCCL_DEVICE_INLINE uint64_t
    readSignal(ncclWindow_t window, size_t offset, int bits = 64,
               cuda::memory_order order = cuda::memory_order_acquire) const {
        return read((uint64_t*)ncclGetLocalPointer(window, offset), 0, bits, order);
    }
    NCCL_DEVICE_INLINE uint64_t
    readCounter(ncclGinCounter_t counter, int bits = 56,
                cuda::memory_order order = cuda::memory_order_acquire) const {
        return read(counterWord(counter), 0, bits, order);
    }

    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignal(
        Coop coop, ncclGinSignal_t signal, uint64_t least, int bits = 64,
        cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        awaitWord(coop, signalWord(signal), zeroOf(signal) + least, bits, order);
    }
    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignal(
        Coop coop, ncclWindow_t window, size_t offset, uint64_t least, int bits = 64,
        cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        awaitWord(coop, (uint64_t*)ncclGetLocalPointer(window, offset), least, bits, order);
    }
    template <typename Coop>
    NCCL_DEVICE_INLINE void waitCounter(
        Coop coop, ncclGinCounter_t counter, uint64_t least, int bits = 56,
        cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        awaitWord(coop, counterWord(counter), least, bits, order);
    }

    // A shadow is a word beside each signal, in which kernels keep what they expect of it.
    NCCL_DEVICE_INLINE uint64_t* getSignalShadowPtr(ncclGinSignal_t signal) const {
        return shadows_ + signal;
    }
    NCCL_DEVICE_INLINE void increaseSignalShadow(ncclGinSignal_t signal, uint64_t addend) const {
        oxccl::fetchAdd(shadows_ + signal, addend);
    }
    template <typename Coop>
    NCCL_DEVICE_INLINE void waitSignalMeetShadow(
        Coop coop, ncclGinSignal_t signal, int bits = 64,
        cuda::memory_order order = cuda::memory_order_acquire) const {
        coop.sync();
        awaitWord(coop, signalWord(signal), zeroOf(signal) + shadows_[signal], bits, order);
    }

    // Nothing may be adding to the word meanwhile.
    NCCL_DEVICE_INLINE void resetSignal(ncclGinSignal_t signal) const {
#if OXCCL_LAYOUT_2_32
        oxccl::loadFixed(&context_->signalZeros)[signal] = oxccl::load(signalWord(signal), false);
#else
        oxccl::store(signalWord(signal), uint64_t(0));
#endif
        shadows_[signal] = 0;
    }
    NCCL_DEVICE_INLINE void resetSignal(ncclWindow_t window, size_t offset) const {
        oxccl::store((uint64_t*)ncclGetLocalPointer(window, offset), uint64_t(0));
    }
    NCCL_DEVICE_INLINE void resetCounter(ncclGinCounter_t counter) const {
        oxccl::store(counterWord(counter), uint64_t(0));
    }

private:
    using Descriptor = oxccl::GinDescriptor;

    NCCL_DEVICE_INLINE int queueOf(ncclTeam team, int peer) const {
#if OXCCL_LAYOUT_2_32
        const int stride = comm.ginConnectionStride;
#else
        const int stride = comm.ginIsRailed ? comm.lsaSize : 1;
#endif
        const int rank = ncclTeamRankToWorld(comm, team, peer);
        // Such a rank has no queue, so the proxy could not refuse it.
        if (rank < 0 || rank >= comm.nRanks || (rank - comm.rank) % stride) oxccl::trap();
        return rank / stride;
    }

    template <typename Coop, typename Remote>
    NCCL_DEVICE_INLINE void issue(Coop coop, ncclTeam team, int peer, Descriptor descriptor,
                                  Remote remote, cuda::thread_scope given) const {
        coop.sync();
        if (coop.thread_rank() == 0) {
            if (given != cuda::thread_scope_system) oxccl::release();
            post(queueOf(team, peer), descriptor, remote);
        }
        coop.sync();
    }

    NCCL_DEVICE_INLINE void post(int queue, Descriptor descriptor, ncclGin_None) const {
        context_->post(comm, queue, descriptor);
    }
    NCCL_DEVICE_INLINE void post(int queue, Descriptor descriptor, ncclGin_SignalAdd remote) const {
        descriptor.setSignal(remote.signal, remote.value);
        context_->post(comm, queue, descriptor);
    }
    NCCL_DEVICE_INLINE void post(int queue, Descriptor descriptor, ncclGin_SignalInc remote) const {
        post(queue, descriptor, ncclGin_SignalAdd{remote.signal, 1});
    }
    // The word's place takes a descriptor of its own.
    NCCL_DEVICE_INLINE void post(int queue, Descriptor descriptor,
                                 ncclGin_VASignalAdd remote) const {
        if (!descriptor.isEmpty()) context_->post(comm, queue, descriptor);
        Descriptor second(Descriptor::kSignalInWindow, 0);
        second.setSource(remote.signalWindow, remote.signalOffset);
        second.setSignal(0, remote.value);
        context_->post(comm, queue, second);
    }
    NCCL_DEVICE_INLINE void post(int queue, Descriptor descriptor,
                                 ncclGin_VASignalInc remote) const {
        post(queue, descriptor, ncclGin_VASignalAdd{remote.signalWindow, remote.signalOffset, 1});
    }

    NCCL_DEVICE_INLINE static void addCounter(Descriptor&, ncclGin_None) {}
    NCCL_DEVICE_INLINE static void addCounter(Descriptor& descriptor, ncclGin_CounterInc local) {
        descriptor.setCounter(local.counter);
    }

    NCCL_DEVICE_INLINE uint64_t* signalWord(ncclGinSignal_t signal) const {
        return oxccl::loadFixed(&context_->signals) + signal;
    }
    NCCL_DEVICE_INLINE uint64_t* counterWord(ncclGinCounter_t counter) const {
        return oxccl::loadFixed(&context_->counters) + counter;
    }
    NCCL_DEVICE_INLINE uint64_t zeroOf(ncclGinSignal_t signal) const {
#if OXCCL_LAYOUT_2_32
        return oxccl::loadFixed(&context_->signalZeros)[signal];
#else
        return (void)signal, 0;
#endif
    }

    NCCL_DEVICE_INLINE static uint64_t read(uint64_t* word, uint64_t zero, int bits,
                                            cuda::memory_order order) {
        return (oxccl::load(word, oxccl::acquires(order)) - zero) & ~uint64_t(0) >> (64 - bits);
    }
    template <typename Coop>
    NCCL_DEVICE_INLINE void awaitWord(Coop coop, uint64_t* word, uint64_t least, int bits,
                                      cuda::memory_order order) const {
        if (coop.thread_rank() == 0) {
            oxccl::await(comm, [&] {
                return oxccl::hasReached(oxccl::load(word, oxccl::acquires(order)), least, bits);
            });
        }
        coop.sync();
    }

    const oxccl::GinContext* context_;
    uint64_t* shadows_;
};
