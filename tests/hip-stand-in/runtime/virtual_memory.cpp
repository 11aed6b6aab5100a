// The calls that keep addresses and the memory behind them apart.
#include <fcntl.h>
#include <sys/mman.h>

#include <bit>

#include "address_space.h"
#include "streams.h"

using namespace stand_in;

namespace {

constexpr size_t kGranule = 4096;
constexpr int kPinned = 1;
constexpr int kOnDevice = 1;
constexpr int kFileDescriptor = 1;
constexpr int kReadWrite = 3;
constexpr int kFirstVersionToImportByValue = 70'100'000;

struct Memory {
    std::shared_ptr<Storage> storage;
    Device& device;
};

struct Reservation {
    explicit Reservation(size_t bytes) : bytes(bytes) {}
    size_t bytes;
    Counted counted{"address reservations"};
};

auto& handles = Table<hipMemGenericAllocationHandle_t, Memory>::make("memory handles");
auto& reservations = *new std::map<char*, Reservation>;

Device& device_of(const hipMemAllocationProp& properties) {
    require(properties.type == kPinned && properties.location.type == kOnDevice &&
                properties.requestedHandleType == kFileDescriptor,
            "bad properties");
    return device_at(properties.location.id);
}

void require_granules(size_t bytes) {
    require(bytes > 0 && bytes % kGranule == 0, "the size is not in whole granules");
}

bool is_reserved(char* start, size_t bytes) {
    const auto next = reservations.upper_bound(start);
    if (next == reservations.begin()) return false;
    return start + bytes <= std::prev(next)->first + std::prev(next)->second.bytes;
}

// Such a HIP maps and unmaps by a command on the NULL stream, and ignores its outcome.
bool maps_on_null_stream() { return options().is_before(7, 14); }

// The mappings that make up exactly these bytes.
std::vector<Range*> mappings_of(void* address, size_t bytes) {
    std::vector<Range*> mappings;
    size_t covered = 0;
    for (; covered < bytes; covered += mappings.back()->bytes) {
        mappings.push_back(&range_at(static_cast<char*>(address) + covered, Range::kMapping));
    }
    require(bytes > 0 && covered == bytes, "the bytes are not whole mappings");
    return mappings;
}

}  // namespace

hipError_t hipMemGetAllocationGranularity(size_t* bytes, const hipMemAllocationProp* properties,
                                          unsigned option) {
    return serve([&] {
        device_of(*properties);
        require(option <= 1, "bad option");
        *bytes = kGranule;
    });
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t bytes,
                        const hipMemAllocationProp* properties, uint64_t flags) {
    return serve([&] {
        Device& device = device_of(*properties);
        require_granules(bytes);
        require(flags == 0, "bad flags");
        const auto storage = std::make_shared<Storage>(device, bytes);
        *handle = handles.add(std::make_shared<Memory>(storage, device));
    });
}

hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t* handle, void* address) {
    return serve([&] {
        const Range* range = find_range(address);
        require(range && range->kind == Range::kMapping, "it is not in a virtual mapping");
        *handle = handles.add(std::make_shared<Memory>(range->storage, range->device));
    });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
    return serve_release([&] { handles.take(handle); });
}

hipError_t hipMemExportToShareableHandle(int* descriptor, hipMemGenericAllocationHandle_t handle,
                                         int type, uint64_t flags) {
    return serve([&] {
        require(type == kFileDescriptor && flags == 0, "bad type or flags");
        *descriptor = fcntl(handles.at(handle)->storage->file, F_DUPFD_CLOEXEC, 0);
    });
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* shared,
                                           int type) {
    return serve([&] {
        require(type == kFileDescriptor, "bad type");
        require(!options().refuses_ipc, "IPC is off");
        const bool is_value = uintptr_t(shared) < (1 << 20);
        require(is_value == (options().version >= kFirstVersionToImportByValue),
                "this version takes the descriptor in the other form");
        const int given = is_value ? int(uintptr_t(shared)) : *static_cast<int*>(shared);
        const int file = fcntl(given, F_DUPFD_CLOEXEC, 0);
        require(file >= 0, "it is not a descriptor");
        const auto storage = std::make_shared<Storage>(file);
        *handle = handles.add(std::make_shared<Memory>(storage, current_device()));
    });
}

hipError_t hipMemAddressReserve(void** address, size_t bytes, size_t alignment, void*,
                                uint64_t flags) {
    return serve([&] {
        require_granules(bytes);
        require(flags == 0 && std::popcount(alignment) <= 1, "bad flags or alignment");
        char* start = reserve_addresses(bytes, std::max(alignment, kGranule));
        reservations.try_emplace(start, bytes);
        *address = start;
    });
}

hipError_t hipMemAddressFree(void* address, size_t bytes) {
    return serve_release([&] {
        const auto entry = reservations.find(static_cast<char*>(address));
        require(entry != reservations.end() && entry->second.bytes == bytes,
                "it is not a whole reservation");
        require(is_unmapped(entry->first, bytes), "a part is still mapped");
        reservations.erase(entry);
    });
}

hipError_t hipMemMap(void* address, size_t bytes, size_t offset,
                     hipMemGenericAllocationHandle_t handle, uint64_t flags) {
    return serve([&] {
        char* start = static_cast<char*>(address);
        const auto memory = handles.at(handle);
        require_granules(bytes);
        require(offset == 0 && flags == 0 && bytes <= memory->storage->bytes, "bad arguments");
        require(uintptr_t(start) % kGranule == 0 && is_reserved(start, bytes) &&
                    is_unmapped(start, bytes),
                "the addresses are not reserved and free");
        if (maps_on_null_stream()) run_on_null_stream();
        if (options().fails_maps && maps_on_null_stream()) return;
        require(!options().fails_maps, "the driver cannot map it", hipErrorOutOfMemory);
        map_file(start, bytes, memory->storage->file, PROT_NONE, MAP_SHARED);
        add_range(Range::kMapping, start, bytes, memory->device).storage = memory->storage;
    });
}

hipError_t hipMemUnmap(void* address, size_t bytes) {
    return serve_release([&] {
        if (maps_on_null_stream() && !find_range(address)) crash("nothing is mapped there");
        if (maps_on_null_stream()) run_on_null_stream();
        for (Range* mapping : mappings_of(address, bytes)) remove_range(*mapping);
    });
}

hipError_t hipMemSetAccess(void* address, size_t bytes, const hipMemAccessDesc* list,
                           size_t count) {
    return serve([&] {
        require(count > 0, "the list is empty");
        for (Range* mapping : mappings_of(address, bytes)) {
            for (const hipMemAccessDesc* access = list; access < list + count; ++access) {
                require(access->location.type == kOnDevice && access->flags == kReadWrite,
                        "bad access");
                const Device& user = device_at(access->location.id);
                require(&user == &mapping->device || !options().refuses_peers, "no path to it");
                mapping->users.insert(user.ordinal);
            }
        }
        mprotect(address, bytes, PROT_READ | PROT_WRITE);
    });
}
