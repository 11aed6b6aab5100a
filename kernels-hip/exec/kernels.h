// The list of kernels, from which each platform makes its entry points. Include a platform header
// first. src/device/kernel.rs names the same kernels in the same order.
#pragma once

#include "exec/copy_engines.h"
#include "exec/local.h"
#include "exec/one_sided.h"
#include "exec/probe.h"
#include "exec/short_remote.h"
#include "exec/single.h"
#include "exec/work_list.h"

// A name, the arguments, the shared memory and the family. Trace tools count a kernel as
// communication if its name starts with ncclKernel.
#define OX_KERNELS(X)                                                            \
    X(ncclKernel_OneShot, SingleArguments, BlockShared, 0)                       \
    X(ncclKernel_Ll, SingleArguments, BlockShared, kWithLl | kWithAnyRedOp)      \
    X(ncclKernel_ShortP2p, SingleArguments, BlockShared, kWithP2p)               \
    X(ncclKernel_ShortRemote, ShortRemoteArguments, ShortRemoteShared, 0)        \
    X(ncclKernel_Simple, WorkListArguments, WorkListShared, kWithSimple)         \
    X(ncclKernel_Direct, WorkListArguments, WorkListShared, kDirectFeatures)     \
    X(ncclKernel_Schedule, WorkListArguments, WorkListShared, kScheduleFeatures) \
    X(ncclKernel_P2p, WorkListArguments, WorkListShared, kWithP2p)               \
    X(ncclKernel_Generic, WorkListArguments, WorkListShared, ~0u)                \
    X(ncclKernel_CopyEngines, CopyArguments, BlockShared, 0)                     \
    X(ncclKernel_OneSided, OneSidedArguments, OneSidedShared, 0)                 \
    X(ncclKernel_AddBias, AddArguments, NothingShared, 0)                        \
    X(ncclKernel_Store, StoreArguments, NothingShared, 0)                        \
    X(ncclKernel_Probe, ProbeArguments, ProbeShared, 0)                          \
    X(ncclKernel_Empty, EmptyArguments, NothingShared, 0)
