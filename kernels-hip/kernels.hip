// Entry points for AMD GPUs.
#include "platform_amd.h"

#include "exec/launch.h"

#define OX_KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(64, 512))) void

// Read in place: naming the parameter would copy it to scratch memory.
template <class Arguments>
OX_FN const Arguments& arguments() {
    return *(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr();
}

OX_KERNEL ncclKernel_Group(ox::GroupArguments) {
    __attribute__((shared)) ox::Shared shared;
    ox::run_group({}, shared, arguments<ox::GroupArguments>(), __builtin_amdgcn_workgroup_id_x());
}

OX_KERNEL ncclKernel_Ll(ox::SingleArguments) {
    __attribute__((shared)) ox::Common shared;
    ox::run_single({}, shared, arguments<ox::SingleArguments>(), __builtin_amdgcn_workgroup_id_x());
}

OX_KERNEL oxccl_store(ox::StoreArguments) { ox::run_store({}, arguments<ox::StoreArguments>()); }

OX_KERNEL oxccl_add(ox::AddArguments) {
    ox::run_add({}, arguments<ox::AddArguments>(), __builtin_amdgcn_workgroup_id_x());
}
