// Entry points for AMD GPUs.
#include "platform_amd.h"

#include "exec/kernels.h"

using namespace ox;

// The arguments are read in place: naming the parameter would copy it to scratch memory.
#define OX_ENTRY(name, Arguments, Shared, features)                                        \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(64, 512))) void name(    \
        Arguments) {                                                                       \
        __attribute__((shared)) Shared shared;                                             \
        const auto& arguments = *(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr(); \
        run(Family<features>{}, {}, shared, arguments, __builtin_amdgcn_workgroup_id_x()); \
    }

OX_KERNELS(OX_ENTRY)
