// What the stand-ins take for a dma-buf: a file that holds this description of GPU memory.
#pragma once

#include <cstdint>

struct DmaBuf {
    // The address of offset 0, and the offsets that were exported.
    uint64_t base, begin, end;
};
