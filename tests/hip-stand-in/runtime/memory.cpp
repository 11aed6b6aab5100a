// Device allocations and host registration.
#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "address_space.h"
#include "capture.h"

using namespace stand_in;

namespace {

constexpr unsigned kFineGrained = 1;
constexpr int kMemoryType = 2;
constexpr int kBufferId = 7;
constexpr int kDeviceOrdinal = 9;
constexpr unsigned kPortableAndMapped = 3;
// New memory is not zero on a GPU. Spoiling its start shows that, and costs few page faults.
constexpr size_t kSpoiltBytes = 64 << 10;

// The device's address of each registration, by the host's.
auto& registrations = *new std::map<char*, Range*>;

char* next_address = nullptr;

void* allocate(size_t bytes, bool is_coherent) {
    if (bytes == 0) return nullptr;
    const auto storage = std::make_shared<Storage>(current_device(), bytes);
    char* start = next_address ? std::exchange(next_address, nullptr) : reserve_addresses(bytes);
    Range& range = add_range(Range::kAllocation, start, bytes, current_device());
    range.storage = storage;
    range.is_coherent = is_coherent;
    if (bytes < kUnshareableBytes) {
        map_file(range.start, bytes, storage->file, PROT_READ | PROT_WRITE, MAP_SHARED);
    } else {
        mprotect(range.start, bytes, PROT_READ | PROT_WRITE);
        madvise(range.start, bytes, MADV_HUGEPAGE);
    }
    std::memset(range.start, 0xa5, std::min(bytes, kSpoiltBytes));
    return range.start;
}

Range* registration_overlapping(char* host, size_t bytes) {
    const auto next = registrations.lower_bound(host + bytes);
    if (next == registrations.begin()) return nullptr;
    Range* range = std::prev(next)->second;
    return host < range->host + range->bytes ? range : nullptr;
}

// A GPU may see host memory at another address. Only shared memory can be given a second one.
char* second_address(char* host, size_t bytes) {
    void* twin = mremap(host, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, reserve_addresses(bytes));
    return twin == MAP_FAILED ? host : static_cast<char*>(twin);
}

}  // namespace

hipError_t hipMalloc(void** address, size_t bytes) {
    return serve([&] {
        refuse_if_unsafe_for_capture();
        *address = allocate(bytes, false);
    });
}

hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
    return serve([&] {
        refuse_if_unsafe_for_capture();
        require(flags <= kFineGrained || flags == hipDeviceMallocUncached, "bad flags");
        // There HIP gives ordinary memory instead, and no error.
        const bool has_none =
            options().architecture.starts_with("gfx120") && options().is_before(7, 2);
        *address = allocate(bytes, flags != 0 && !has_none);
    });
}

hipError_t hipFree(void* address) {
    return serve_release([&] {
        refuse_if_unsafe_for_capture();
        if (address) remove_range(range_at(address, Range::kAllocation));
    });
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
    return serve([&] {
        *total = options().memory_bytes;
        *free = *total - current_device().used_bytes;
    });
}

hipError_t hipMemGetAddressRange(void** start, size_t* bytes, void* address) {
    return serve([&] {
        const Range* range = find_range(address);
        require(range, "it is not a device address", hipErrorNotFound);
        if (start) *start = range->start;
        if (bytes) *bytes = range->bytes;
    });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* address) {
    return serve([&] {
        *attributes = {hipMemoryTypeUnregistered, -2, nullptr, nullptr, 0, 0};
        const Range* range = find_range(address);
        if (!range) return;
        attributes->type = range->host ? hipMemoryTypeHost : hipMemoryTypeDevice;
        attributes->device = range->device.ordinal;
        attributes->devicePointer = const_cast<void*>(address);
    });
}

hipError_t hipPointerGetAttribute(uint64_t* value, int attribute, void* address) {
    return serve([&] {
        const Range* range = find_range(address);
        require(range, "it is not a device address");
        if (attribute == kBufferId) {
            *value = range->id;
        } else if (attribute == kMemoryType) {
            *value = range->host ? hipMemoryTypeHost : hipMemoryTypeDevice;
        } else if (attribute == kDeviceOrdinal) {
            *value = range->device.ordinal;
        } else {
            crash("the stand-in lacks that attribute");
        }
    });
}

void standInReuseAddress(void* address) {
    const std::lock_guard guard(big_lock);
    next_address = static_cast<char*>(address);
}

hipError_t hipHostRegister(void* address, size_t bytes, unsigned flags) {
    return serve([&] {
        char* host = static_cast<char*>(address);
        refuse_if_unsafe_for_capture();
        require(host && bytes > 0 && flags <= kPortableAndMapped, "bad arguments");
        require(!registration_overlapping(host, bytes), "it overlaps a registration",
                hipErrorHostMemoryAlreadyRegistered);
        char* start = second_address(host, bytes);
        Range& range = add_range(Range::kRegistration, start, bytes, current_device());
        registrations[range.host = host] = &range;
    });
}

hipError_t hipHostUnregister(void* host) {
    return serve_release([&] {
        refuse_if_unsafe_for_capture();
        const auto entry = registrations.extract(static_cast<char*>(host));
        require(!entry.empty(), "it is not registered", hipErrorHostMemoryNotRegistered);
        remove_range(*entry.mapped());
    });
}

hipError_t hipHostGetDevicePointer(void** address, void* host, unsigned flags) {
    return serve([&] {
        const Range* range = registration_overlapping(static_cast<char*>(host), 1);
        require(range && flags == 0, "it is not registered, or the flags are bad");
        *address = range->start + (static_cast<char*>(host) - range->host);
    });
}
