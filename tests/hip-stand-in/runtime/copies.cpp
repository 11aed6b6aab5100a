// Copies and fills on a stream.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "address_space.h"
#include "streams.h"

using namespace stand_in;

namespace {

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

// HIP finishes a copy with pageable memory before it returns.
void copy_with_host(void* target, const void* source, size_t bytes, hipStream_t stream,
                    const void* host) {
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
