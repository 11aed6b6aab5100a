#include "address_space.h"

#include <sys/mman.h>
#include <unistd.h>

namespace stand_in {
namespace {

constexpr const char* kKindNames[] = {"allocations", "IPC mappings", "host registrations",
                                      "virtual mappings"};
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& ranges = *new std::map<const char*, Range>;

int frees_in_progress = 0;
bool are_frees_delayed = false;
auto& frees_changed = *new std::condition_variable_any;

}  // namespace

Storage::Storage(Device& device, size_t bytes) : bytes(bytes), charged(&device) {
    require(bytes <= options().memory_bytes - device.used_bytes, "the device is full",
            hipErrorOutOfMemory);
    // The verbs stand-in tells by this name whose memory a mapping is, in any process.
    const std::string name = "hip-stand-in-gpu-" + std::to_string(options().gpus[device.ordinal]) +
                             "-of-" + std::to_string(getpid());
    file = memfd_create(name.c_str(), MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, off_t(bytes)) != 0) crash("cannot make a memory file");
    device.used_bytes += bytes;
}

Storage::Storage(int file) : file(file), bytes(lseek(file, 0, SEEK_END)) {}

Storage::~Storage() {
    close(file);
    if (charged) charged->used_bytes -= bytes;
}

Range::Range(Kind kind, char* start, size_t bytes, Device& device)
    : kind(kind), start(start), bytes(bytes), device(device), counted(kKindNames[kind]) {}

Range::~Range() {
    if (start != host) mmap(start, bytes, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0);
}

bool Range::is_reachable_from(const Device& user) const {
    if (kind == kMapping) return users.contains(user.ordinal);
    return kind == kRegistration || &user == &device || user.enabled_peers.contains(device.ordinal);
}

char* reserve_addresses(size_t bytes, size_t alignment) {
    void* start = mmap(nullptr, bytes + alignment + getpagesize(), PROT_NONE, kUnbacked, -1, 0);
    require(start != MAP_FAILED, "there are no addresses left", hipErrorOutOfMemory);
    return static_cast<char*>(start) + -uintptr_t(start) % alignment;
}

void map_file(char* start, size_t bytes, int file, int protection, int sharing) {
    if (mmap(start, bytes, protection, sharing | MAP_FIXED, file, 0) == MAP_FAILED) {
        crash("cannot map a memory file");
    }
}

Range& add_range(Range::Kind kind, char* start, size_t bytes, Device& device) {
    return ranges.try_emplace(start, kind, start, bytes, device).first->second;
}

Range* find_range(const void* address) {
    const auto next = ranges.upper_bound(static_cast<const char*>(address));
    if (next == ranges.begin()) return nullptr;
    Range& range = std::prev(next)->second;
    return address < range.start + range.bytes ? &range : nullptr;
}

bool is_unmapped(const char* start, size_t bytes) {
    return !find_range(start) && ranges.lower_bound(start) == ranges.lower_bound(start + bytes);
}

Range& range_at(const void* address, Range::Kind kind) {
    Range* range = find_range(address);
    require(range && range->start == address && range->kind == kind,
            "no memory of that kind starts there");
    return *range;
}

void remove_range(Range& range) {
    const char* start = range.start;
    const std::set<int> users = range.users;
    const Device& device = range.device;
    frees_changed.wait(big_lock, [] { return !are_frees_delayed; });
    ++frees_in_progress;
    device.synchronize();
    for (const int user : users) device_at(user).synchronize();
    --frees_in_progress;
    frees_changed.notify_all();
    if (!ranges.erase(start)) crash("another thread released the same memory");
}

void remove_range_at_once(const Range& range) {
    ranges.erase(static_cast<const char*>(range.start));
}

void wait_for_frees() {
    frees_changed.wait(big_lock, [] { return frees_in_progress == 0; });
}

}  // namespace stand_in

void standInDelayFrees(bool is_on) {
    using namespace stand_in;
    const std::lock_guard guard(big_lock);
    are_frees_delayed = is_on;
    frees_changed.notify_all();
}
