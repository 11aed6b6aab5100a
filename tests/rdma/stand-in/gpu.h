// Asks the stand-in HIP runtime, if the process has one, what is GPU memory.
#pragma once

#include <dlfcn.h>

#include <cinttypes>
#include <cstddef>
#include <cstdio>
#include <fstream>
#include <string>

#include "dma_buf.h"

// Where an address lies in a GPU's memory, be it an allocation or a mapping of another process's.
inline GpuPlace gpu_place(uint64_t address) {
    if (void* hip = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD)) {
        dlclose(hip);
        std::ifstream maps("/proc/self/maps");
        for (std::string line; std::getline(maps, line);) {
            uint64_t start, end;
            GpuPlace place;
            int fields =
                std::sscanf(line.c_str(),
                            "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64 " %*s %" SCNu64
                            " /memfd:hip-stand-in-gpu-%" SCNd64 "-of-%" SCNd64,
                            &start, &end, &place.offset, &place.inode, &place.gpu, &place.process);
            if (fields == 6 && address >= start && address < end) {
                place.offset += address - start;
                return place;
            }
        }
    }
    return {};
}

inline bool is_in_one_gpu_allocation(const void* address, size_t bytes) {
    void* hip = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD);
    if (!hip) return false;
    // As hipPointerAttribute_t, in which 2 is device memory.
    struct {
        int type, rest[7];
    } attributes{};
    auto* describe =
        reinterpret_cast<int (*)(void*, const void*)>(dlsym(hip, "hipPointerGetAttributes"));
    auto* find = reinterpret_cast<int (*)(char**, size_t*, const void*)>(
        dlsym(hip, "hipMemGetAddressRange"));
    char* base = nullptr;
    size_t size = 0;
    bool found = describe(&attributes, address) == 0 && attributes.type == 2 &&
                 find(&base, &size, address) == 0;
    dlclose(hip);
    return found && static_cast<const char*>(address) + bytes <= base + size;
}
