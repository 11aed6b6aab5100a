// The list of kernels, from which each platform makes its entry points. Include a platform header
// first. src/device/kernel.rs names the same kernels in the same order.
#pragma once

#include "exec/local.h"
#include "exec/single.h"
#include "exec/work_list.h"

// A name, the arguments, the shared memory and the family. Trace tools count a kernel as
// communication if its name starts with ncclKernel. A registered call turns into a staged one if
// a peer has not registered, so the direct kernel can run those too.
#define OX_KERNELS(X)                                                                            \
    X(ncclKernel_OneShot, SingleArguments, BlockShared, 0)                                       \
    X(ncclKernel_Ll, SingleArguments, BlockShared, kWithLl | kWithAnyRedOp)                      \
    X(ncclKernel_ShortP2p, SingleArguments, BlockShared, kWithP2p)                               \
    X(ncclKernel_Simple, WorkListArguments, WorkListShared, kWithSimple)                         \
    X(ncclKernel_Direct, WorkListArguments, WorkListShared, kWithDirect | kWithSimple | kWithLl) \
    X(ncclKernel_P2p, WorkListArguments, WorkListShared, kWithP2p)                               \
    X(ncclKernel_Generic, WorkListArguments, WorkListShared, kWithAll)                           \
    X(ncclKernel_AddBias, AddArguments, NothingShared, 0)                                        \
    X(ncclKernel_Store, StoreArguments, NothingShared, 0)
