/* The device API: what a program's own kernels need to reach other ranks. See docs/device-api.md.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * The structs take the layout of the release that nccl.h or rccl/rccl.h declares. The kernels' part
 * needs C++14, and a HIP or CUDA compiler. With OXCCL_HOST_KERNELS defined, any C++ compiler gets
 * it as host functions, for the host back end. */

#ifndef OXCCL_NCCL_DEVICE_H_
#define OXCCL_NCCL_DEVICE_H_

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#include "rccl/rccl.h"
#else
#include "nccl.h"
#endif

#include "oxccl/device/host.h"

#if defined(__HIP__) || defined(__CUDACC__) || defined(OXCCL_HOST_KERNELS)
#include "oxccl/device/barrier.h"
#include "oxccl/device/ll_a2a.h"
#include "oxccl/device/reduce_copy.h"
#endif

#endif
