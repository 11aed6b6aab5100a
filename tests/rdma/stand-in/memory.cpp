// Protection domains and registrations.

#include <unistd.h>

#include <filesystem>

#include "dma_buf.h"
#include "gpu.h"
#include "objects.h"

#undef ibv_reg_mr

namespace {

ibv_mr* refuse(int error) {
    errno = error;
    return nullptr;
}

// Whether the device's files forbid this GPU memory.
bool is_refused(ibv_pd* domain, const GpuPlace& place, size_t bytes) {
    Context& context = context_of(domain->context);
    return has_file(context, "refuses_gpu") ||
           (has_file(context, "refuses_windows") && domain->handle > 0) ||
           (has_file(context, "refuses_over_8_mib") && bytes > 8 << 20) ||
           (has_file(context, "refuses_imports") && place.process != getpid());
}

ibv_mr* add(ibv_pd* domain, const char* kind, void* address, size_t bytes, uint64_t iova,
            uint64_t offset, unsigned access, int64_t gpu) {
    bool writable = access & IBV_ACCESS_LOCAL_WRITE;
    if (bytes == 0 || (access & IBV_ACCESS_REMOTE_WRITE && !writable)) return refuse(EINVAL);
    std::lock_guard held(world().lock);
    // Unique in the process, so that one device's key is no good on another.
    static uint32_t next_key = 0x100;
    uint32_t key = next_key += 2;
    Context& context = context_of(domain->context);
    auto* region = new Region{
        {&context, domain, address, bytes, 0, key, key + 1}, kind, iova, offset, 0, 0, access, gpu};
    context.regions[key] = region;
    ++world().objects;
    return region;
}

}  // namespace

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
    std::lock_guard held(world().lock);
    ++context_of(context).children;
    return new ibv_pd{context, context_of(context).domains++};
}

int ibv_dealloc_pd(ibv_pd* domain) {
    std::lock_guard held(world().lock);
    Context& context = context_of(domain->context);
    for (const auto& [key, region] : context.regions)
        require(region->pd != domain, "a domain is freed after its registrations");
    for (const auto& [number, pair] : world().pairs)
        require(pair->pd != domain, "a domain is freed after its pairs");
    --context.children;
    delete domain;
    return 0;
}

// The provider's own call, which is in the same library as its data path.
int ionic_dv_pd_set_udma_mask(ibv_pd* domain, uint8_t mask) {
    std::lock_guard held(world().lock);
    Context& context = context_of(domain->context);
    if (!has_file(context, "ionic")) return EPERM;
    context.pipelines = mask;
    return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t bytes, uint64_t iova,
                         unsigned access) {
    if (!is_in_one_gpu_allocation(address, bytes)) {
        return add(domain, "host", address, bytes, iova, 0, access, -1);
    }
    const GpuPlace place = gpu_place(reinterpret_cast<uint64_t>(address));
    std::string client = context_of(domain->context).where.root + "/sys/kernel/mm/memory_peers";
    if (!std::filesystem::exists(client) || is_refused(domain, place, bytes)) return refuse(EFAULT);
    return add(domain, "peer-memory", address, bytes, iova, 0, access, place.gpu);
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t bytes, int access) {
    return ibv_reg_mr_iova2(domain, address, bytes, reinterpret_cast<uint64_t>(address),
                            static_cast<unsigned>(access));
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t iova, int file,
                          int access) {
    if (has_file(context_of(domain->context), "lacks_dma_buf")) return refuse(EOPNOTSUPP);
    DmaBuf buffer;
    if (pread(file, &buffer, sizeof buffer, 0) < ssize_t{offsetof(DmaBuf, place)})
        return refuse(EBADF);
    // Another process may have exported it, so the bytes are reached through this one's mapping.
    const GpuPlace& exported = buffer.place;
    auto* address = reinterpret_cast<void*>(exported.gpu < 0 ? buffer.base + offset : iova);
    if (is_refused(domain, exported, bytes) || (offset ^ iova) % 4096) return refuse(EINVAL);
    require(offset >= buffer.begin && offset + bytes <= buffer.end,
            "a dma-buf is registered at the offset that its export gave");
    const GpuPlace mapped = gpu_place(iova);
    require(exported.gpu < 0 || (mapped.inode == exported.inode &&
                                 mapped.offset == exported.offset + offset - buffer.begin),
            "a dma-buf's offset names the memory that kernels use");
    return add(domain, "dma-buf", address, bytes, iova, offset, static_cast<unsigned>(access),
               exported.gpu);
}

int ibv_dereg_mr(ibv_mr* handle) {
    std::lock_guard held(world().lock);
    auto* region = static_cast<Region*>(handle);
    Context& context = context_of(region->context);
    std::erase_if(context.posted, [&](const PostedWrite& write) { return write.region == region; });
    context.regions.erase(region->lkey);
    --world().objects;
    delete region;
    return 0;
}
}
