// Entry points for NVIDIA GPUs.
#include "platform_nvidia.h"

#include "exec/launch.h"

#define OX_KERNEL extern "C" __attribute__((global, launch_bounds(512, 1))) void
// Read in place: otherwise every thread would copy the arguments to its stack.
#define OX_ARGUMENT __attribute__((grid_constant)) const

OX_KERNEL ncclKernel_Group(OX_ARGUMENT ox::GroupArguments arguments) {
    __attribute__((shared)) ox::Shared shared;
    ox::run_group({}, shared, arguments, __nvvm_read_ptx_sreg_ctaid_x());
}

OX_KERNEL ncclKernel_Ll(OX_ARGUMENT ox::SingleArguments arguments) {
    __attribute__((shared)) ox::Common shared;
    ox::run_single({}, shared, arguments, __nvvm_read_ptx_sreg_ctaid_x());
}

OX_KERNEL oxccl_store(OX_ARGUMENT ox::StoreArguments arguments) { ox::run_store({}, arguments); }

OX_KERNEL oxccl_add(OX_ARGUMENT ox::AddArguments arguments) {
    ox::run_add({}, arguments, __nvvm_read_ptx_sreg_ctaid_x());
}
