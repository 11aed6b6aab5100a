/* The C API that nccl.h and rccl/rccl.h share. Include one of those, not this file.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * A call that the library does not support answers as NCCL does where it lacks the feature, and
 * ncclGetLastError names it.
 */

#ifndef OXCCL_API_H_
#define OXCCL_API_H_

#ifndef NCCL_H_
#error "include <nccl.h> or <rccl/rccl.h> instead"
#endif

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* From 2.28 on, programs expect a C++ device API beside this header. So it declares 2.27.7, and
 * the newer host calls too. ncclGetVersion reports what the library itself provides. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22707

/* A version as one number. The major version weighed less up to 2.8. */
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

/* Declares a call, and the alias with a leading `p` by which a profiler reaches the real one. */
#define OXCCL_CALL(result, name, parameters) \
    result name parameters;                  \
    result p##name parameters

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Types ---- */

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1, /* The GPU runtime, CUDA or HIP, refused a call. */
    ncclSystemError = 2,        /* The operating system refused a call. */
    ncclInternalError = 3,      /* A bug in the library. */
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5, /* The calls do not fit together, or one is unsupported. */
    ncclRemoteError = 6,  /* Another rank died, failed or left. */
    ncclInProgress = 7,   /* Poll ncclCommGetAsyncError for the outcome. */
    ncclTimeout = 8,
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10, /* Both fp8 types are FNUZ on gfx942, and OCP elsewhere. */
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,

    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX /* Leaves room for operators made at run time. */
} ncclRedOp_t;

/* One rank's handle on a communicator. */
typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

/* Tells ranks where to meet. Copy its bytes to every rank by any means. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* Structs that grow begin with their size, a magic number and a version, which their initializer
 * fills in. A field left at one of the UNDEF values takes its default. */
#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

/* The version of the structs that 2.27.7 does not have. */
#define OXCCL_NEWER_STRUCTS NCCL_VERSION(2, 32, 3)

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* A communicator's options. Environment variables override them. */
typedef struct ncclConfig_v22700 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking; /* 0 lets calls return ncclInProgress. */
    int cgaClusterSize;
    int minCTAs; /* Bounds on the blocks of one launch. */
    int maxCTAs;
    const char* netName;
    int splitShare;
    int trafficClass;
    const char* commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                  \
    {sizeof(ncclConfig_t),  NCCL_API_MAGIC,        NCCL_VERSION_CODE,     NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT}

/* ---- The library ---- */

OXCCL_CALL(ncclResult_t, ncclGetVersion, (int* version));

/* A fixed description of a result code. */
OXCCL_CALL(const char*, ncclGetErrorString, (ncclResult_t result));

/* The cause of the process's latest failure, in words. `comm` may be NULL. */
OXCCL_CALL(const char*, ncclGetLastError, (ncclComm_t comm));

OXCCL_CALL(void, ncclResetDebugInit, (void));

/* Memory on the current device, of the kind that suits communication best. */
OXCCL_CALL(ncclResult_t, ncclMemAlloc, (void** pointer, size_t bytes));
OXCCL_CALL(ncclResult_t, ncclMemFree, (void* pointer));

/* ---- Making communicators ---- */

/* Called by one rank, which then hands `id` to the others. */
OXCCL_CALL(ncclResult_t, ncclGetUniqueId, (ncclUniqueId* id));

/* Joins as `rank` of `ranks` on the current device, and waits for the others. A thread that joins
 * as several ranks must make the calls in one group. */
OXCCL_CALL(ncclResult_t, ncclCommInitRank,
           (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank));
OXCCL_CALL(ncclResult_t, ncclCommInitRankConfig,
           (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config));

/* The same, with the rendezvous spread over several ids. */
OXCCL_CALL(ncclResult_t, ncclCommInitRankScalable,
           (ncclComm_t* comm, int ranks, int rank, int idCount, ncclUniqueId* ids,
            ncclConfig_t* config));

/* Makes every rank in this process. NULL `devices` means 0 to `count` - 1. */
OXCCL_CALL(ncclResult_t, ncclCommInitAll, (ncclComm_t* comms, int count, const int* devices));

/* Called by every rank. Those of one color form a communicator, ordered by key and then by their
 * rank in `comm`. A rank without a color gets NULL. */
#define NCCL_SPLIT_NOCOLOR (-1)
OXCCL_CALL(ncclResult_t, ncclCommSplit,
           (ncclComm_t comm, int color, int key, ncclComm_t* newComm, ncclConfig_t* config));

/* Called by the ranks that stay. NCCL_SHRINK_ABORT first stops the work of `comm`. */
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
OXCCL_CALL(ncclResult_t, ncclCommShrink,
           (ncclComm_t comm, int* excluded, int excludedCount, ncclComm_t* newComm,
            ncclConfig_t* config, int flags));

/* Growing: one member makes an id, and newcomers join with it and a NULL `comm`. */
OXCCL_CALL(ncclResult_t, ncclCommGetUniqueId, (ncclComm_t comm, ncclUniqueId* id));
OXCCL_CALL(ncclResult_t, ncclCommGrow,
           (ncclComm_t comm, int ranks, const ncclUniqueId* id, int rank, ncclComm_t* newComm,
            ncclConfig_t* config));

/* ---- Ending communicators ---- */

/* Completes the operations issued so far, ahead of ncclCommDestroy. */
OXCCL_CALL(ncclResult_t, ncclCommFinalize, (ncclComm_t comm));

/* Finalizes if that has not been done, and gives up the handle. */
OXCCL_CALL(ncclResult_t, ncclCommDestroy, (ncclComm_t comm));

/* Stops what is running and gives up the handle. Any thread may call it; it needs no peer. */
OXCCL_CALL(ncclResult_t, ncclCommAbort, (ncclComm_t comm));

/* Stops what is running but keeps the handle, to split, shrink or destroy. */
#define NCCL_REVOKE_DEFAULT 0
OXCCL_CALL(ncclResult_t, ncclCommRevoke, (ncclComm_t comm, int flags));

/* ---- Asking a communicator ---- */

OXCCL_CALL(ncclResult_t, ncclCommCount, (const ncclComm_t comm, int* ranks));
OXCCL_CALL(ncclResult_t, ncclCommUserRank, (const ncclComm_t comm, int* rank));
OXCCL_CALL(ncclResult_t, ncclCommCuDevice, (const ncclComm_t comm, int* device));

/* Reports a failure that came after its call returned. Any thread may poll it. */
OXCCL_CALL(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* error));

/* ---- A communicator's memory ---- */

/* Gives device memory back while the communicator is idle, and takes it again. */
#define NCCL_SUSPEND_MEM 1
OXCCL_CALL(ncclResult_t, ncclCommSuspend, (ncclComm_t comm, int flags));
OXCCL_CALL(ncclResult_t, ncclCommResume, (ncclComm_t comm));

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* Bytes that suspending gives back. */
    ncclStatGpuMemSuspended = 1, /* 1 while suspended, else 0. */
    ncclStatGpuMemPersist = 2,   /* Bytes that it keeps. */
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;
OXCCL_CALL(ncclResult_t, ncclCommMemStats,
           (ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value));

/* Not collective. Collectives need no staging where every rank has registered its buffers, and
 * they come from ncclMemAlloc. Deregister a buffer before freeing it. */
OXCCL_CALL(ncclResult_t, ncclCommRegister,
           (const ncclComm_t comm, void* buffer, size_t bytes, void** handle));
OXCCL_CALL(ncclResult_t, ncclCommDeregister, (const ncclComm_t comm, void* handle));

/* A window is a buffer that all ranks register together and can then reach directly. */
typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
OXCCL_CALL(ncclResult_t, ncclCommWindowRegister,
           (ncclComm_t comm, void* buffer, size_t bytes, ncclWindow_t* window, int flags));
OXCCL_CALL(ncclResult_t, ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t window));
OXCCL_CALL(ncclResult_t, ncclWinGetUserPtr, (ncclComm_t comm, ncclWindow_t window, void** buffer));

/* ---- Operators made at run time ---- */

typedef enum {
    ncclScalarDevice = 0,       /* Read from device memory when the operation runs. */
    ncclScalarHostImmediate = 1 /* Copied from host memory at once. */
} ncclScalarResidence_t;

/* A sum for which each rank first multiplies its input by its own scalar. It is valid for this
 * communicator and type alone. */
OXCCL_CALL(ncclResult_t, ncclRedOpCreatePreMulSum,
           (ncclRedOp_t* op, void* scalar, ncclDataType_t type, ncclScalarResidence_t residence,
            ncclComm_t comm));
OXCCL_CALL(ncclResult_t, ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm));

/* ---- Collectives ----
 *
 * Every rank makes the same calls in the same order. A call queues its work on `stream` and
 * returns; on the host back end a NULL stream makes it wait instead. Counts and offsets are in
 * elements. A buffer that only the root uses may be NULL elsewhere. */

/* Every rank gets the reduction of all inputs. In place: send == recv. */
OXCCL_CALL(ncclResult_t, ncclAllReduce,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            ncclComm_t comm, oxcclStream_t stream));

/* The same, with `bias` added to the result. */
OXCCL_CALL(ncclResult_t, ncclAllReduceWithBias,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            ncclComm_t comm, oxcclStream_t stream, const void* bias));

/* The root gets the reduction of all inputs. In place: send == recv. */
OXCCL_CALL(ncclResult_t, ncclReduce,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            int root, ncclComm_t comm, oxcclStream_t stream));

/* Rank r gets part r of the reduction, `count` long. In place: recv == send + r * count. */
OXCCL_CALL(ncclResult_t, ncclReduceScatter,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            ncclComm_t comm, oxcclStream_t stream));

/* Every rank gets the root's input. In place: send == recv, which ncclBcast always is. */
OXCCL_CALL(ncclResult_t, ncclBroadcast,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclBcast,
           (void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
            oxcclStream_t stream));

/* Every rank gets rank r's `count` elements as part r. In place: send == recv + r * count. */
OXCCL_CALL(ncclResult_t, ncclAllGather,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
            oxcclStream_t stream));

/* The same, for the root alone. */
OXCCL_CALL(ncclResult_t, ncclGather,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream));

/* Rank r gets part r of the root's input, `count` long. In place: recv == send + r * count. */
OXCCL_CALL(ncclResult_t, ncclScatter,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream));

/* Part j of rank i's input, `count` long, becomes part i of rank j's output. Never in place. Both
 * spellings are one call. */
OXCCL_CALL(ncclResult_t, ncclAlltoAll,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
            oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclAllToAll,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
            oxcclStream_t stream));

/* The same, with a count and an offset for each peer, in host arrays. */
OXCCL_CALL(ncclResult_t, ncclAlltoAllv,
           (const void* send, const size_t sendCounts[], const size_t sendOffsets[], void* recv,
            const size_t recvCounts[], const size_t recvOffsets[], ncclDataType_t type,
            ncclComm_t comm, oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclAllToAllv,
           (const void* send, const size_t sendCounts[], const size_t sendOffsets[], void* recv,
            const size_t recvCounts[], const size_t recvOffsets[], ncclDataType_t type,
            ncclComm_t comm, oxcclStream_t stream));

/* ---- Collectives with options for one call ---- */

/* A list of vendors' own options. */
typedef struct ncclConfigExt {
    struct ncclConfigExt* next;
    struct {
        int vendorId;
        int optionId;
    } key;
    union {
        int i;
        const char* s;
        void* raw;
    } val;
} ncclConfigExt_t;

typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    ncclConfigExt_t* ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char* algSelection;
    int forceAlgSelection;
    int CTAPolicy;
    uint64_t userProfilerTag;
    oxcclEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                   \
    {sizeof(ncclCollConfig_t), NCCL_API_MAGIC,        \
     OXCCL_NEWER_STRUCTS,      NCCL_CONFIG_UNDEF_PTR, \
     NCCL_CONFIG_UNDEF_INT,    NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_INT,    NCCL_CONFIG_UNDEF_INT, \
     NCCL_CONFIG_UNDEF_PTR,    1,                     \
     NCCL_CONFIG_UNDEF_INT,    0,                     \
     NCCL_CONFIG_UNDEF_PTR}

OXCCL_CALL(ncclResult_t, ncclAllReduceConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclReduceConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            int root, ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclReduceScatterConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclBroadcastConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclAllGatherConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
            oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclGatherConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclScatterConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, oxcclStream_t stream, const ncclCollConfig_t* config));
OXCCL_CALL(ncclResult_t, ncclAlltoAllConfig,
           (const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
            oxcclStream_t stream, const ncclCollConfig_t* config));

/* ---- Point to point ---- */

/* Sends pair with the peer's receives in order. Transfers that depend on each other, and a send to
 * oneself, need a group. */
OXCCL_CALL(ncclResult_t, ncclSend,
           (const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclRecv,
           (void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            oxcclStream_t stream));

/* One-sided: write into a peer's window or only signal it, and wait for `opCnt` such signals. */
typedef struct {
    int opCnt;
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;
OXCCL_CALL(ncclResult_t, ncclPutSignal,
           (const void* send, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
            size_t byteOffset, int signalIndex, int context, unsigned int flags, ncclComm_t comm,
            oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclSignal,
           (int peer, int signalIndex, int context, unsigned int flags, ncclComm_t comm,
            oxcclStream_t stream));
OXCCL_CALL(ncclResult_t, ncclWaitSignal,
           (int count, ncclWaitSignalDesc_t* signals, ncclComm_t comm, oxcclStream_t stream));

/* ---- Groups ---- */

/* The calls that a thread makes between these two start together. Groups nest: the outermost end
 * launches the work and reports any error. */
OXCCL_CALL(ncclResult_t, ncclGroupStart, (void));
OXCCL_CALL(ncclResult_t, ncclGroupEnd, (void));

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* In microseconds. */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
    {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Ends a group by estimating its time instead of running it. */
OXCCL_CALL(ncclResult_t, ncclGroupSimulateEnd, (ncclSimInfo_t* info));

/* ---- Encryption ---- */

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                \
    {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, OXCCL_NEWER_STRUCTS, \
     NCCL_ENCRYPTION_MODE_NONE, NCCL_CONFIG_UNDEF_PTR}

OXCCL_CALL(ncclResult_t, ncclSetEncryption, (const ncclEncryptionConfig_t* config));

/* ---- Settings by name ---- */

OXCCL_CALL(ncclResult_t, ncclParamBind, (struct ncclParamHandle** param, const char* key));
OXCCL_CALL(ncclResult_t, ncclParamGetI8, (struct ncclParamHandle* param, int8_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetI16, (struct ncclParamHandle* param, int16_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetI32, (struct ncclParamHandle* param, int32_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetI64, (struct ncclParamHandle* param, int64_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetU8, (struct ncclParamHandle* param, uint8_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetU16, (struct ncclParamHandle* param, uint16_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetU32, (struct ncclParamHandle* param, uint32_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetU64, (struct ncclParamHandle* param, uint64_t* value));
OXCCL_CALL(ncclResult_t, ncclParamGetStr, (struct ncclParamHandle* param, const char** value));
OXCCL_CALL(ncclResult_t, ncclParamGet,
           (struct ncclParamHandle* param, void* value, int capacity, int* length));
OXCCL_CALL(ncclResult_t, ncclParamGetParameter, (const char* key, const char** value, int* length));
OXCCL_CALL(ncclResult_t, ncclParamGetAllParameterKeys, (const char*** keys, int* count));
OXCCL_CALL(void, ncclParamDumpAll, (void));

#ifdef __cplusplus
}
#endif

#undef OXCCL_CALL

#endif
