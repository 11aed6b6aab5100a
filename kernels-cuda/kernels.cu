// Entry points for NVIDIA GPUs.
#include "platform_nvidia.h"

#include "exec/kernels.h"

using namespace ox;

// The arguments are read in place: otherwise every thread would copy them to its stack.
#define OX_ENTRY(name, Arguments, Shared, features)                                     \
    extern "C" __attribute__((global, launch_bounds(512, 1))) void name(                \
        __attribute__((grid_constant)) const Arguments arguments) {                     \
        __attribute__((shared)) Shared shared;                                          \
        run(Family<features>{}, {}, shared, arguments, __nvvm_read_ptx_sreg_ctaid_x()); \
    }

OX_KERNELS(OX_ENTRY)
