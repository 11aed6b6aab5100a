// Entry points for the host back end. Each call is one thread of one block.
#include "platform_cpu.h"

#include "exec/kernels.h"

using namespace ox;

namespace {

// The caller may flush denormals or round another way; the results must not depend on it.
class DefaultFloatMode {
#if defined(__x86_64__)
    static constexpr u32 kDefault = 0x1f80;
    u32 saved = __builtin_ia32_stmxcsr();

public:
    DefaultFloatMode() { __builtin_ia32_ldmxcsr(kDefault); }
    ~DefaultFloatMode() { __builtin_ia32_ldmxcsr(saved); }
#elif defined(__aarch64__)
    u64 saved;

public:
    DefaultFloatMode() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved)::"memory"); }
    ~DefaultFloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved) : "memory"); }
#else
#error "the host back end knows the floating-point modes of x86-64 and AArch64 only"
#endif
};

// Not inlined, so that the kernels which share their arguments share their code, and it compiles
// once. The family is then tested at run time, with the same effect.
template <class Arguments, class Shared>
__attribute__((noinline)) void run_thread(u32 family, const Hooks* hooks, void* shared,
                                          const void* arguments, u32 block) {
    static_assert(sizeof(Shared) <= 28672 && alignof(Shared) <= 16,
                  "src/device/host/kernels.rs sets this much aside");
    ox::run(family, {*hooks}, *(Shared*)shared, *(const Arguments*)arguments, block);
}

}  // namespace

#define OX_ENTRY(name, Arguments, Shared, features)                                \
    {#name, sizeof(Arguments),                                                     \
     [](const Hooks* hooks, void* shared, const void* arguments, u32 block) {      \
         run_thread<Arguments, Shared>(features, hooks, shared, arguments, block); \
     }},

const CpuKernel ox::oxccl_host_kernels[] = {OX_KERNELS(OX_ENTRY){}};

// Wraps a whole launch, since cooperative threads share the mode of the thread that runs them.
extern "C" void oxccl_host_with_default_floats(void (*run)(void*), void* context) {
    const DefaultFloatMode mode;
    run(context);
}
