/* oxccl under NCCL's name, for programs that use CUDA. Link with -lnccl.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef NCCL_H_
#define NCCL_H_

/* Programs count on this header for CUDA's own. The host back end needs none of them. */
#ifdef __has_include
#if !__has_include(<cuda_runtime.h>)
#define OXCCL_NO_GPU_SDK
#endif
#endif

#ifdef OXCCL_NO_GPU_SDK
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#else
#include <cuda_runtime.h>

#include <cuda_fp16.h>
#if CUDART_VERSION >= 11000
#include <cuda_bf16.h>
#endif
#if CUDART_VERSION >= 11080 && defined(__cplusplus)
#include <cuda_fp8.h>
#endif
#endif

typedef cudaStream_t oxcclStream_t;
typedef cudaEvent_t oxcclEvent_t;

/* A pointer here, and the struct itself in rccl.h. */
typedef struct ncclParamHandle* ncclParamHandle_t;

#include "oxccl/api.h"

#endif
