#include "kernels.h"

#include <atomic>
#include <cstring>
#include <span>
#include <thread>

#include "abi.h"
#include "address_space.h"

static_assert(ox::kHoldsOnFailure, "a failed kernel must hold its stream, as on a GPU");

// From kernels_cpu.cpp.
extern "C" void oxccl_host_with_default_floats(void (*run)(void*), void* context);

namespace stand_in {
namespace {

// A GPU's local memory.
constexpr size_t kSharedBytes = 64 << 10;

std::atomic<int> running_blocks = 0;

// There are far more blocks than cores, so spinning would only keep the peer from running.
void pause(void*, unsigned spins) {
    if (spins < 4) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(spins, 200u) * 10));
}

struct Block {
    const Kernel& kernel;
    const void* arguments;
    unsigned index;

    static void run(void* context) {
        const Block& block = *static_cast<Block*>(context);
        const ox::Hooks hooks{0, 1, nullptr, pause, nullptr, nullptr};
        alignas(64) char shared[kSharedBytes];
        std::memset(shared, 0xa5, sizeof shared / 4);
        block.kernel.run(&hooks, shared, block.arguments, block.index);
    }
};

// Blocks start in order, each when a compute unit is free.
void run_blocks(const Kernel& kernel, Device& device, unsigned blocks, const void* arguments) {
    const auto run = [&](unsigned index) {
        Block block{kernel, arguments, index};
        ++running_blocks;
        oxccl_host_with_default_floats(Block::run, &block);
        --running_blocks;
        device.free_units.release();
    };
    std::vector<std::jthread> threads;
    for (unsigned index = 0; index < blocks; ++index) {
        device.free_units.acquire();
        if (index + 1 == blocks) return run(index);
        threads.emplace_back(run, index);
    }
}

// The GPUs of a process share its address space, so the pages cannot tell them apart. The store
// and probe kernels are the first to cross any link, and here meet what a page table and the link
// would do.
bool store_arrives(ox::Address target, const Device& device) {
    const std::lock_guard guard(big_lock);
    const Range* range = find_range(reinterpret_cast<void*>(target));
    if (!range || !range->is_reachable_from(device)) crash("a kernel wrote where it has no access");
    if (range->kind != Range::kAllocation || &range->device == &device) return true;
    return !options().loses_peer_writes;
}

// The probe is the first kernel to poll any inbox. In ordinary memory it goes on seeing what it
// found at its start, which `cache` holds.
void poll_cached_lines(ox::ProbeArguments& probe, std::vector<ox::Line>& cache) {
    const std::lock_guard guard(big_lock);
    cache.reserve(probe.count);
    for (ox::ProbeLink& link : std::span(probe.links, probe.count)) {
        const auto* line = reinterpret_cast<const ox::Line*>(link.inbox);
        const Range* range = find_range(line);
        if (range && !range->is_coherent) link.inbox = ox::Address(&cache.emplace_back(*line));
    }
}

}  // namespace

const Kernel* find_kernel(std::string_view name) {
    for (const Kernel* kernel = ox::oxccl_host_kernels; kernel->name; ++kernel) {
        if (kernel->name == name) return kernel;
    }
    return nullptr;
}

Work kernel_work(const Kernel& kernel, Device& device, unsigned blocks, const void* arguments) {
    const std::shared_ptr<char[]> copy(new char[kernel.argument_bytes]);
    std::memcpy(copy.get(), arguments, kernel.argument_bytes);
    return [&kernel, &device, blocks, copy] {
        if (&kernel == find_kernel("ncclKernel_Store") &&
            !store_arrives(reinterpret_cast<ox::StoreArguments*>(copy.get())->target, device)) {
            return;
        }
        std::vector<ox::Line> cache;
        ox::Line lost;
        if (&kernel == find_kernel("ncclKernel_Probe")) {
            auto& probe = *reinterpret_cast<ox::ProbeArguments*>(copy.get());
            poll_cached_lines(probe, cache);
            for (ox::ProbeLink& link : std::span(probe.links, probe.count)) {
                if (!store_arrives(link.outbox, device)) link.outbox = ox::Address(&lost);
            }
        }
        run_blocks(kernel, device, blocks, copy.get());
    };
}

}  // namespace stand_in

int standInRunningBlocks() { return stand_in::running_blocks; }
