// A libhsa-runtime64 that only exports dma-bufs. As with ROCr's small allocations, each lies well
// inside a larger buffer, so its offset is never zero.

#include <sys/mman.h>
#include <unistd.h>

#include "dma_buf.h"
#include "gpu.h"

namespace {
constexpr int kInvalidAllocation = 0x1003, kOutOfResources = 0x1008;
constexpr uint64_t kPage = 4096, kBefore = 5 * kPage;
}  // namespace

extern "C" int hsa_amd_portable_export_dmabuf(const void* address, size_t bytes, int* file,
                                              uint64_t* offset) {
    if (!is_in_one_gpu_allocation(address, bytes)) return kInvalidAllocation;
    auto at = reinterpret_cast<uint64_t>(address);
    *offset = kBefore + at % kPage;
    DmaBuf buffer{at - *offset, *offset, *offset + bytes, gpu_place(at)};
    *file = memfd_create("dma-buf", MFD_CLOEXEC);
    return write(*file, &buffer, sizeof buffer) == sizeof buffer ? 0 : kOutOfResources;
}

extern "C" int hsa_status_string(int status, const char** text) {
    *text = status == kInvalidAllocation ? "The requested allocation is not valid." : "It failed.";
    return 0;
}
