// Entry points for the host back end. Each call is one thread of one block.
#include "platform_cpu.h"

#include "exec/launch.h"

namespace {

// The caller may flush denormals or round another way; the results must not depend on it.
class DefaultFloatMode {
#if defined(__x86_64__)
    static constexpr ox::u32 kDefault = 0x1f80;
    ox::u32 saved = __builtin_ia32_stmxcsr();

public:
    DefaultFloatMode() { __builtin_ia32_ldmxcsr(kDefault); }
    ~DefaultFloatMode() { __builtin_ia32_ldmxcsr(saved); }
#elif defined(__aarch64__)
    ox::u64 saved;

public:
    DefaultFloatMode() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved)::"memory"); }
    ~DefaultFloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved) : "memory"); }
#else
#error "the host back end knows the floating-point modes of x86-64 and AArch64 only"
#endif
};

}  // namespace

static_assert(sizeof(ox::Shared) <= 24576 && alignof(ox::Shared) <= 16,
              "src/device/host/kernels.rs sets this much aside");

extern "C" {

void oxccl_host_group(const ox::Hooks* hooks, ox::Shared* shared,
                      const ox::GroupArguments* arguments, ox::u32 block) {
    ox::run_group({*hooks}, *shared, *arguments, block);
}

void oxccl_host_single(const ox::Hooks* hooks, ox::Shared* shared,
                       const ox::SingleArguments* arguments, ox::u32 block) {
    ox::run_single({*hooks}, shared->common, *arguments, block);
}

void oxccl_host_store(const ox::Hooks* hooks, ox::Shared*, const ox::StoreArguments* arguments,
                      ox::u32) {
    ox::run_store({*hooks}, *arguments);
}

void oxccl_host_add(const ox::Hooks* hooks, ox::Shared*, const ox::AddArguments* arguments,
                    ox::u32 block) {
    ox::run_add({*hooks}, *arguments, block);
}

// Wraps a whole launch, since cooperative threads share the mode of the thread that runs them.
void oxccl_host_with_default_floats(void (*run)(void*), void* context) {
    const DefaultFloatMode mode;
    run(context);
}
}
