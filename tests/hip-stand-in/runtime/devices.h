// The GPUs, as one process sees them.
#pragma once

#include <atomic>
#include <semaphore>
#include <set>

#include "options.h"
#include "queues.h"

namespace stand_in {

struct Device {
    explicit Device(int ordinal) : ordinal(ordinal) {}

    // Waits for all that was submitted so far.
    void synchronize() const;

    // As in the machines of src/topo/fixtures. No real one has these domains.
    int pci_domain() const { return 0xf000 + options().gpus[ordinal] / 8; }
    int pci_bus() const { return options().gpus[ordinal] % 8 * 0x20 + 8; }

    const int ordinal;
    // Each of the three priorities has its own, highest first.
    std::vector<Queue> queues = std::vector<Queue>(3 * options().queues);
    // A block takes a whole compute unit until it ends.
    std::counting_semaphore<> free_units{options().compute_units};
    std::set<int> enabled_peers;
    bool has_dirty_caches = false;
    size_t used_bytes = 0;
    // As this process maps it. Kernels write it.
    std::atomic<uint32_t> flush_register = 0;
};

Device& device_at(int ordinal);
Device& current_device();

}  // namespace stand_in
