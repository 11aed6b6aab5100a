// What the stand-ins take for a dma-buf: a file that holds this description of GPU memory.
#pragma once

#include <cstdint>

struct GpuPlace {
    // The GPU's number on its machine, or -1 for other memory.
    int64_t gpu = -1;
    // The process that allocated it.
    int64_t process = 0;
    uint64_t inode = 0, offset = 0;
};

struct DmaBuf {
    // The address of offset 0, and the offsets that were exported.
    uint64_t base, begin, end;
    // What lies at `begin`. A file for made-up GPU memory ends before this.
    GpuPlace place;
};
