// The queues through which a kernel hands GIN's operations to the library's proxy thread.
// SPDX-License-Identifier: MIT OR Apache-2.0

#pragma once

#include "platform.h"

namespace oxccl {

// Bit 0 of each word says that it has been written. src/comm/dev_comm/descriptor.rs reads them.
struct GinDescriptor {
    enum Operation : uint64_t {
        kPut = 1,
        kInline = 2,
        kCounter = 4,
        kSignalAdd = 16,
        kSignalInWindow = 32,
        kGet = 64,
    };
    // A slot always has 16 words, and the older format flags them all.
    static constexpr int kFormat = OXCCL_LAYOUT_2_32 ? 3 : 1;
    static constexpr int kWords = OXCCL_LAYOUT_2_32 ? 8 : 16;

    uint64_t words[8] = {kFormat << 1};

    NCCL_DEVICE_INLINE GinDescriptor(uint64_t operation, size_t bytes) {
        words[0] |= bytes << 7;
        add(operation);
    }
    NCCL_DEVICE_INLINE bool isEmpty() const { return words[0] >> 7 == 0 && words[7] == kPut << 8; }
    NCCL_DEVICE_INLINE void add(uint64_t operation) { words[7] |= operation << 8; }
    NCCL_DEVICE_INLINE void setSource(ncclWindow_t window, size_t offset) {
        setPlace(1, window, offset);
    }
    NCCL_DEVICE_INLINE void setTarget(ncclWindow_t window, size_t offset) {
        setPlace(3, window, offset);
    }
    NCCL_DEVICE_INLINE void setValue(uint64_t value) {
        add(kInline);
        words[1] = value << 16 >> 8;
        words[2] = value >> 48 << 8;
    }
    NCCL_DEVICE_INLINE void setCounter(ncclGinCounter_t counter) {
        add(kCounter);
        words[5] |= uint64_t(clamp(counter, 23)) << 1;
    }
    NCCL_DEVICE_INLINE void setSignal(ncclGinSignal_t signal, uint64_t addend) {
        constexpr uint64_t kStrong = OXCCL_LAYOUT_2_32 ? 2 : 0;
        add(kSignalAdd);
        words[5] |= uint64_t(clamp(signal, 24)) << 24 | addend << 48;
        words[6] = addend >> 16 << 8 | kStrong;
    }

private:
    // A number that is too wide stays one that the proxy refuses.
    NCCL_DEVICE_INLINE static uint32_t clamp(uint32_t number, int bits) {
        return number >> bits ? (1u << bits) - 1 : number;
    }
    NCCL_DEVICE_INLINE void setPlace(int at, ncclWindow_t window, size_t offset) {
        words[at] = (size_t(loadFixed(&window->ginOffset4K)) * 4096 + offset) << 1;
        words[at + 1] = uint64_t(loadFixed(&window->ginWins[0])) << 1;
    }
};

// One context, with a queue for each connected rank.
struct GinContext {
    int queueCount;
    uint32_t queueSize;
    uint64_t (*slots)[16];
    // By queue: how many slots were claimed, and how many operations are complete.
    uint32_t* claimed;
    uint32_t* completed;
    uint64_t* counters;
    uint64_t* signals;
#if OXCCL_LAYOUT_2_32
    // A reset notes a signal's value here, since only the proxy may write the signal.
    uint64_t* signalZeros;
    uint64_t unused[3];
#endif

    NCCL_DEVICE_INLINE void post(const ncclDevComm& comm, int queue,
                                 const GinDescriptor& descriptor) const {
        const uint32_t size = loadFixed(&queueSize);
        const uint32_t number = fetchAdd(loadFixed(&claimed) + queue, 1u);
#if OXCCL_LAYOUT_2_32
        // `completed` is in host memory, so a copy of it follows `claimed`.
        uint32_t* copy = loadFixed(&claimed) + loadFixed(&queueCount) + queue;
        if (number - load(copy, true) >= size) {
            if (!awaitRoom(comm, queue, number)) return;
            const uint32_t seen = load(loadFixed(&completed) + queue, true);
            release();
            store(copy, seen);
        }
#else
        if (!awaitRoom(comm, queue, number)) return;
#endif
        uint64_t* slot = loadFixed(&slots)[uint32_t(queue) * size + (number & (size - 1))];
        for (int i = 0; i < GinDescriptor::kWords; i += 2) {
            storePair(slot + i, i < 8 ? descriptor.words[i] | 1 : 1,
                      i < 8 ? descriptor.words[i + 1] | 1 : 1);
        }
    }

    NCCL_DEVICE_INLINE uint32_t posted(int queue) const {
        return load(loadFixed(&claimed) + queue, false);
    }

    NCCL_DEVICE_INLINE bool awaitCompleted(const ncclDevComm& comm, int queue, uint32_t count,
                                           bool acquire) const {
        uint32_t* word = loadFixed(&completed) + queue;
        return await(comm, [&] { return hasReached(load(word, acquire), count, 32); });
    }

private:
    NCCL_DEVICE_INLINE bool awaitRoom(const ncclDevComm& comm, int queue, uint32_t number) const {
        return awaitCompleted(comm, queue, number + 1 - loadFixed(&queueSize), true);
    }
};

}  // namespace oxccl
