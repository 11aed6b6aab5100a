// Copies and fills on a stream.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "address_space.h"
#include "streams.h"

using namespace stand_in;

namespace {

constexpr unsigned kDeviceToDevice = 3, kWithoutComputeUnits = 1024;
constexpr unsigned kOverlapWithCompute = 1, kPreferCopyEngine = 0x100;
constexpr int kInStreamOrder = 1;

std::atomic<size_t> engine_bytes = 0;
std::atomic<long> batches = 0;
std::atomic<bool> are_engines_paused = false;

void require_device_memory(const void* address, size_t bytes) {
    const char* end = static_cast<const char*>(address) + bytes;
    // Virtual mappings may lie side by side.
    for (const char* next = static_cast<const char*>(address); next < end;) {
        const Range* range = find_range(next);
        require(range && range->is_known_to_hip, "the bytes are not all in device memory");
        next = range->start + range->bytes;
    }
}

Ticket copy(void* target, const void* source, size_t bytes, hipStream_t stream) {
    return enqueue(*stream_at(stream), [=] { std::memmove(target, source, bytes); });
}

void copy_within_devices(void* target, const void* source, size_t bytes, hipStream_t stream,
                         bool is_on_engine) {
    require(&stream_at(stream)->device == &current_device(), "the stream is of another device");
    enqueue(*stream_at(stream), [=] {
        while (is_on_engine && are_engines_paused) usleep(1000);
        std::memmove(target, source, bytes);
        if (is_on_engine) engine_bytes += bytes;
    });
}

// HIP finishes a copy with pageable memory before it returns.
void copy_with_host(void* target, const void* source, size_t bytes, hipStream_t stream,
                    const void* host) {
    wait_for_frees();
    const Ticket ticket = copy(target, source, bytes, stream);
    if (!find_range(host)) wait_for(ticket);
}

void fill(void* target, unsigned char value, size_t bytes) {
    // Dropping whole pages zeroes them, and most are never touched afterwards.
    const bool is_pages = (uintptr_t(target) | bytes) % getpagesize() == 0;
    if (value == 0 && is_pages && madvise(target, bytes, MADV_REMOVE) == 0) return;
    std::memset(target, value, bytes);
}

}  // namespace

hipError_t hipMemsetD8Async(void* target, unsigned char value, size_t bytes, hipStream_t stream) {
    return serve([&] {
        require_device_memory(target, bytes);
        enqueue(*stream_at(stream), [=] { fill(target, value, bytes); });
    });
}

hipError_t hipMemcpyHtoDAsync(void* target, const void* source, size_t bytes, hipStream_t stream) {
    return serve([&] {
        require_device_memory(target, bytes);
        copy_with_host(target, source, bytes, stream, source);
    });
}

hipError_t hipMemcpyDtoHAsync(void* target, const void* source, size_t bytes, hipStream_t stream) {
    return serve([&] {
        require_device_memory(source, bytes);
        copy_with_host(target, source, bytes, stream, target);
        static int downloads = 0;
        if (bytes > 0 && ++downloads == options().spoilt_download) {
            *static_cast<char*>(target) ^= 1;
        }
    });
}

hipError_t hipMemcpyDtoDAsync(void* target, const void* source, size_t bytes, hipStream_t stream) {
    return serve([&] {
        require_device_memory(target, bytes);
        require_device_memory(source, bytes);
        copy(target, source, bytes, stream);
    });
}

hipError_t hipMemcpyAsync(void* target, const void* source, size_t bytes, unsigned kind,
                          hipStream_t stream) {
    return serve([&] {
        const bool is_on_engine = kind == kWithoutComputeUnits && !options().is_before(6, 1);
        require(is_on_engine || kind == kDeviceToDevice, "the stand-in lacks that kind");
        require_device_memory(target, bytes);
        require_device_memory(source, bytes);
        copy_within_devices(target, source, bytes, stream, is_on_engine);
    });
}

// The copies run last to first, since they have no order.
hipError_t hipMemcpyBatchAsync(void** targets, void** sources, size_t* sizes, size_t count,
                               hipMemcpyAttributes* attributes, size_t* firsts,
                               size_t attribute_count, size_t*, hipStream_t stream) {
    return serve([&] {
        if (options().is_before(7, 12)) crash("not even RCCL trusts this release's batches");
        if (stream_at(stream)->capture) crash("a batch is not captured, and would run at once");
        require(count > 0 && attribute_count == 1 && firsts[0] == 0, "bad arguments");
        const unsigned flags = attributes->flags;
        require(attributes->srcAccessOrder == kInStreamOrder &&
                    (flags & ~(kOverlapWithCompute | kPreferCopyEngine)) == 0,
                "the stand-in lacks those attributes");
        for (size_t index = 0; index < count; ++index) {
            require(sizes[index] > 0, "a copy is empty");
            require_device_memory(targets[index], sizes[index]);
            require_device_memory(sources[index], sizes[index]);
        }
        ++batches;
        while (count-- > 0) {
            copy_within_devices(targets[count], sources[count], sizes[count], stream,
                                flags & kPreferCopyEngine);
        }
    });
}

StandInEngineWork standInEngineWork() { return {engine_bytes, batches}; }

void standInPauseEngines(bool is_on) { are_engines_paused = is_on; }
