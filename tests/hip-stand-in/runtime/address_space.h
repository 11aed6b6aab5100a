// The ranges of addresses that a GPU can use. Memory files back them, to be shareable.
#pragma once

#include "devices.h"
#include "objects.h"

namespace stand_in {

// From here on a memory file's small pages would take most of a test's time.
constexpr size_t kUnshareableBytes = 1 << 30;

// Memory of a GPU. It counts against the device's capacity only in the process that made it.
class Storage {
public:
    Storage(Device& device, size_t bytes);
    // Takes over a file that another Storage made.
    explicit Storage(int file);
    Storage(const Storage&) = delete;
    ~Storage();

    int file = -1;
    size_t bytes;

private:
    Device* charged = nullptr;
};

struct Range {
    enum Kind { kAllocation, kImport, kRegistration, kMapping };

    Range(Kind kind, char* start, size_t bytes, Device& device);
    // Leaves the addresses inaccessible for good, so that a late access faults.
    ~Range();

    bool is_reachable_from(const Device& user) const;

    const Kind kind;
    char* const start;
    const size_t bytes;
    Device& device;
    const uint64_t id = new_handle();
    std::shared_ptr<Storage> storage;
    // Whether a running kernel sees what another GPU writes there. Copies and later kernels do.
    bool is_coherent = true;
    // HIP takes what HSA mapped behind its back for host memory.
    bool is_known_to_hip = true;
    // Of a registration.
    char* host = nullptr;
    // Of a mapping: the devices that were given access.
    std::set<int> users;

private:
    Counted counted;
};

// Inaccessible addresses, with a spare page after them.
char* reserve_addresses(size_t bytes, size_t alignment = 1);
void map_file(char* start, size_t bytes, int file, int protection, int sharing);

Range& add_range(Range::Kind kind, char* start, size_t bytes, Device& device);
// The range that holds `address`, or NULL.
Range* find_range(const void* address);
bool is_unmapped(const char* start, size_t bytes);
// The range of that kind that begins at `address`.
Range& range_at(const void* address, Range::Kind kind);
// First waits for the devices that may use it, as HIP does.
void remove_range(Range& range);
void remove_range_at_once(const Range& range);
// Launches and copies with the host begin with this, since a free may hold a lock while it waits.
void wait_for_frees();

}  // namespace stand_in
