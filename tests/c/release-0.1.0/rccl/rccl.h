/* oxccl under RCCL's name, for programs that use HIP. Link with -lrccl.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef NCCL_H_
#define NCCL_H_

/* Programs count on this header for HIP's own. The host back end needs none of them, and they
 * compile only once a HIP platform is chosen. */
#ifdef __has_include
#if !__has_include(<hip/hip_runtime.h>)
#define OXCCL_NO_GPU_SDK
#endif
#endif

#if defined(OXCCL_NO_GPU_SDK) ||                                                            \
    !(defined(__HIP__) || defined(__HIP_PLATFORM_AMD__) || defined(__HIP_PLATFORM_HCC__) || \
      defined(__HIP_PLATFORM_NVIDIA__))
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
#else
#include <hip/hip_runtime.h>
#ifdef __cplusplus
#include <hip/hip_fp16.h>
#endif
#endif

typedef hipStream_t oxcclStream_t;
typedef hipEvent_t oxcclEvent_t;

/* The struct here, and a pointer to it in nccl.h. */
typedef struct ncclParamHandle ncclParamHandle_t;

#include "../oxccl/api.h"

/* Programs test these to learn what the header declares. */
#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1
#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_SUSPEND_RESUME 1

/* The fp8 types as RCCL spelled them before 2.24. */
#define ncclFp8E4M3 ncclFloat8e4m3
#define ncclFp8E5M2 ncclFloat8e5m2

#ifdef __cplusplus
extern "C" {
#endif

/* MSCCL is retired; these only refuse. */
typedef int mscclAlgoHandle_t;
ncclResult_t mscclLoadAlgo(const char* path, mscclAlgoHandle_t* algorithm, int rank);
ncclResult_t mscclRunAlgo(const void* send, const size_t sendCounts[], const size_t sendOffsets[],
                          void* recv, const size_t recvCounts[], const size_t recvOffsets[],
                          size_t count, ncclDataType_t type, int root, int peer, ncclRedOp_t op,
                          mscclAlgoHandle_t algorithm, ncclComm_t comm, hipStream_t stream);
ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t algorithm);

#ifdef __cplusplus
}

extern "C++" {
#include <string>
#include <unordered_map>

/* The exported name is mangled for libstdc++'s current string. */
#if defined(_GLIBCXX_USE_CXX11_ABI) && _GLIBCXX_USE_CXX11_ABI
#define NCCL_COMM_DUMP
/* Succeeds and leaves `state` as it is. */
ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string>& state);
#endif
}
#endif

#endif
