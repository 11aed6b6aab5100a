#include "devices.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "calls.h"
#include "capture.h"

namespace stand_in {
namespace {

constexpr int kMultiprocessorCount = 63;
constexpr int kWarpSize = 87;
constexpr int kHdpMemFlushCntl = 10005;
constexpr int kWallClockRate = 10017;
constexpr uint32_t kLinkPcie = 2;
constexpr uint32_t kLinkXgmi = 4;
constexpr size_t kPropertiesBytes = 1472;
constexpr size_t kArchitectureAt = 1160;

thread_local int current_ordinal = 0;

void require_devices() { require(options().devices > 0, "there is no GPU", hipErrorNoDevice); }

bool can_reach(const Device& device, const Device& peer) {
    return &device != &peer && !options().refuses_peers;
}

int gpu_number(int ordinal) { return options().gpus[device_at(ordinal).ordinal]; }

}  // namespace

static std::atomic<int> device_waits = 0;

void Device::synchronize() const {
    std::vector<Ticket> tickets;
    for (const Queue& queue : queues) tickets.push_back(queue.latest);
    ++device_waits;
    for (const Ticket& ticket : tickets) wait_for(ticket);
    --device_waits;
}

Device& device_at(int ordinal) {
    static auto& devices = *new std::deque<Device>;
    require_devices();
    require(ordinal >= 0 && ordinal < options().devices, "no such device", hipErrorInvalidDevice);
    while (int(devices.size()) <= ordinal) devices.emplace_back(int(devices.size()));
    return devices[ordinal];
}

Device& current_device() { return device_at(current_ordinal); }

}  // namespace stand_in

using namespace stand_in;

uint32_t standInTakeFlush(int device) {
    const std::lock_guard guard(big_lock);
    return device_at(device).flush_register.exchange(0);
}

bool standInHasDirtyCaches() {
    const std::lock_guard guard(big_lock);
    return current_device().has_dirty_caches;
}

hipError_t hipInit(unsigned flags) {
    // HIP brings HSA into the process. Only some tests supply one.
    dlopen("libhsa-runtime64.so.1", RTLD_LAZY);
    return serve([&] {
        require(flags == 0, "bad flags");
        require_devices();
    });
}

hipError_t hipRuntimeGetVersion(int* version) {
    return serve([&] { *version = options().version; });
}

hipError_t hipGetDeviceCount(int* count) {
    return serve([&] {
        *count = options().devices;
        require_devices();
    });
}

hipError_t hipGetDevice(int* device) {
    return serve([&] { *device = current_device().ordinal; });
}

hipError_t hipSetDevice(int device) {
    return serve([&] { current_ordinal = device_at(device).ordinal; });
}

hipError_t hipDeviceGet(int* device, int ordinal) {
    return serve([&] { *device = device_at(ordinal).ordinal; });
}

hipError_t hipDeviceGetName(char* name, int room, int device) {
    return serve([&] {
        device_at(device);
        require(room > 0, "there is no room");
        std::snprintf(name, room, "stand-in %s", options().architecture.c_str());
    });
}

hipError_t hipDeviceGetPCIBusId(char* text, int room, int device) {
    return serve([&] {
        require(room >= 13, "there is no room");
        const Device& gpu = device_at(device);
        std::snprintf(text, room, "%04x:%02x:00.0", gpu.pci_domain(), gpu.pci_bus());
    });
}

hipError_t hipDeviceGetUuid(char* uuid, int device) {
    return serve([&] {
        char text[17];
        std::snprintf(text, sizeof text, "%016x", gpu_number(device) + 1);
        std::memcpy(uuid, text, 16);
    });
}

hipError_t hipDeviceGetAttribute(int* value, int attribute, int device) {
    return serve([&] {
        device_at(device);
        switch (attribute) {
            case kMultiprocessorCount:
                *value = options().compute_units;
                break;
            case kWallClockRate:
                *value = 1'000'000;
                break;
            case kWarpSize:
                *value = options().architecture.starts_with("gfx9") ? 64 : 32;
                break;
            case kHdpMemFlushCntl: {
                const void* address = &device_at(device).flush_register;
                if (!options().has_flush_register) address = nullptr;
                std::memcpy(value, &address, sizeof address);
                break;
            }
            default:
                require(false, "the stand-in has no such attribute");
        }
    });
}

hipError_t hipGetDevicePropertiesR0600(char* properties, int device) {
    return serve([&] {
        device_at(device);
        std::memset(properties, 0, kPropertiesBytes);
        const std::string& name = options().architecture;
        const char* features = name.starts_with("gfx9") ? ":sramecc+:xnack-" : "";
        std::snprintf(properties + kArchitectureAt, 256, "%s%s", name.c_str(), features);
    });
}

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
    return serve([&] { *can = can_reach(device_at(device), device_at(peer)); });
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    return serve([&] {
        Device& device = current_device();
        require(flags == 0, "bad flags");
        require(can_reach(device, device_at(peer)), "no path to that peer", hipErrorInvalidDevice);
        require(device.enabled_peers.insert(peer).second, "it is enabled already",
                hipErrorPeerAccessAlreadyEnabled);
    });
}

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* type, uint32_t* hops) {
    return serve([&] {
        require(&device_at(device) != &device_at(peer), "a device has no link to itself");
        *type = options().has_xgmi ? kLinkXgmi : kLinkPcie;
        *hops = options().has_xgmi ? 1 : 2;
    });
}

hipError_t hipDeviceSynchronize() {
    return serve([&] {
        refuse_during_any_capture();
        current_device().synchronize();
    });
}

int standInDeviceWaits() { return device_waits; }
