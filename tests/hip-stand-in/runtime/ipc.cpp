// Plain memory of other processes, through HIP and through the HSA runtime under it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>

#include "address_space.h"
#include "streams.h"

using namespace stand_in;

namespace {

// Agent 1 is the CPU, and the GPUs follow it.
constexpr uint64_t kCpuAgent = 1;
constexpr uint64_t kFirstGpuAgent = 2;
constexpr int kAgentKind = 17;
constexpr int kAgentPlace = 0xa006;
constexpr int kAgentDomain = 0xa00f;

struct Export {
    uint64_t process, file, inode, device;
};

struct HipExport {
    Export exported;
    uint64_t unused[4];
};

Export export_of(const Range& range) {
    require(range.bytes < kUnshareableBytes, "the stand-in cannot share so much");
    const int file = range.storage->file;
    struct stat status;
    if (fstat(file, &status) != 0) crash("a memory file is gone");
    return {uint64_t(getpid()), uint64_t(file), status.st_ino, uint64_t(range.device.ordinal)};
}

Range& import(const Export& exported, Device& device) {
    require(exported.process != uint64_t(getpid()), "this process exported it",
            hipErrorInvalidContext);
    require(!options().refuses_ipc, "IPC is off", hipErrorInvalidDevicePointer);
    const std::string path =
        "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file);
    struct stat status;
    require(stat(path.c_str(), &status) == 0 && status.st_ino == exported.inode,
            "the exporter has freed it, or is gone", hipErrorInvalidDevicePointer);
    const Storage storage(open(path.c_str(), O_RDWR | O_CLOEXEC));
    require(storage.file >= 0, "the exporter is gone", hipErrorInvalidDevicePointer);

    char* start = reserve_addresses(storage.bytes);
    map_file(start, storage.bytes, storage.file, PROT_READ | PROT_WRITE,
             options().loses_peer_writes ? MAP_PRIVATE : MAP_SHARED);
    return add_range(Range::kImport, start, storage.bytes, device);
}

Range& import_at(void* address, bool is_known_to_hip) {
    Range& range = range_at(address, Range::kImport);
    require(range.is_known_to_hip == is_known_to_hip, "the other runtime mapped it");
    return range;
}

}  // namespace

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
    return serve([&] {
        const Range& range = range_at(address, Range::kAllocation);
        // HIP would put the current device in the handle, whoever owns the memory.
        require(&range.device == &current_device(), "the memory is of another device");
        *handle = std::bit_cast<hipIpcMemHandle_t>(HipExport{export_of(range), {}});
    });
}

hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
    return serve([&] {
        const Export exported = std::bit_cast<HipExport>(handle).exported;
        require(flags == hipIpcMemLazyEnablePeerAccess, "bad flags");
        require(exported.device < uint64_t(options().devices), "its device is not visible here");
        *address = import(exported, current_device()).start;
    });
}

hipError_t hipIpcCloseMemHandle(void* address) {
    return serve_release([&] {
        run_on_null_stream();
        remove_range(import_at(address, true));
    });
}

int hsa_status_string(int status, const char** text) {
    *text = hipGetErrorString(hipError_t(status));
    return 0;
}

int hsa_iterate_agents(int (*visit)(uint64_t, void*), void* context) {
    return serve([&] {
        for (uint64_t agent = kCpuAgent; agent < kFirstGpuAgent + options().devices; ++agent) {
            visit(agent, context);
        }
    });
}

int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t* value) {
    return serve([&] {
        *value = agent != kCpuAgent;
        if (attribute == kAgentKind) return;
        require(attribute == kAgentPlace || attribute == kAgentDomain, "the stand-in lacks it");
        const Device& device = device_at(int(agent - kFirstGpuAgent));
        *value = attribute == kAgentDomain ? device.pci_domain() : device.pci_bus() << 8;
    });
}

int hsa_amd_ipc_memory_create(void* address, size_t bytes, HsaIpcHandle* handle) {
    return serve([&] {
        const Range& range = range_at(address, Range::kAllocation);
        require(bytes == range.bytes, "it is not the whole allocation");
        *handle = std::bit_cast<HsaIpcHandle>(export_of(range));
    });
}

int hsa_amd_ipc_memory_attach(const HsaIpcHandle* handle, size_t bytes, uint32_t count,
                              const uint64_t* agents, void** address) {
    return serve([&] {
        require(count == 1, "the stand-in maps it for one GPU");
        Range& range =
            import(std::bit_cast<Export>(*handle), device_at(int(*agents - kFirstGpuAgent)));
        if (bytes != range.bytes) crash("it is not the whole allocation");
        range.is_known_to_hip = false;
        *address = range.start;
    });
}

// It waits for no kernel, so one that still uses the memory faults.
int hsa_amd_ipc_memory_detach(void* address) {
    return serve_release([&] { remove_range_at_once(import_at(address, false)); });
}
