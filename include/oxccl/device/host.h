/* The device API's structs, and its calls on the host. Include nccl_device.h, not this file.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef OXCCL_DEVICE_HOST_H_
#define OXCCL_DEVICE_HOST_H_

#include <stdbool.h>

/* Whether the layouts are those of NCCL 2.32, or else of RCCL 2.30. */
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
#define OXCCL_LAYOUT_2_32 1
#else
#define OXCCL_LAYOUT_2_32 0
#endif

/* In what is padding to RCCL, it tells the library that the kernels come from this header. Those
 * can use windows on plain memory. */
#define OXCCL_OWN_HEADER 0x0cc1de71u

#ifdef __cplusplus
extern "C" {
#endif

/* ---- What kernels read ---- */

/* The ranks at a fixed stride from this one, of which it is number `rank`. */
typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam_t;

/* A place in a device communicator's resource window, in units of 128 bytes. */
typedef uint32_t ncclDevResourceHandle;
typedef ncclDevResourceHandle ncclDevResourceHandle_t;

typedef uint32_t ncclGinSignal_t;
typedef uint32_t ncclGinCounter_t;
typedef void* ncclGinWindow_t;
#define NCCL_GIN_MAX_CONNECTIONS 4

/* Always NULL: there is no multimem. */
typedef struct ncclMultimemHandle {
    void* mcBasePtr;
} ncclMultimemHandle_t;

typedef struct ncclLsaBarrierHandle {
    ncclDevResourceHandle_t bufHandle;
    int nBarriers;
} ncclLsaBarrierHandle_t;

typedef struct ncclGinBarrierHandle {
    ncclGinSignal_t signal0;
    ncclDevResourceHandle_t unused;
} ncclGinBarrierHandle_t;

typedef struct ncclLLA2AHandle {
    ncclDevResourceHandle_t bufHandle;
    uint32_t nSlots;
} ncclLLA2AHandle_t;

/* What an ncclWindow_t points to, in device memory. */
typedef struct ncclWindow_vidmem {
    void* winHost;
    char* lsaFlatBase; /* The buffer of LSA rank 0, or NULL on plain memory. */
    int lsaRank;
    int worldRank;
    uint32_t stride4G; /* From one rank's buffer to the next, in units of 4 GiB. */
    uint32_t mcOffset4K;
    uint32_t ginOffset4K;
    uint32_t winFlags;
    ncclGinWindow_t ginWins[NCCL_GIN_MAX_CONNECTIONS];
    char oxcclUnused[176];
    char* const* oxcclBuffers; /* By LSA rank, where lsaFlatBase is NULL. */
} ncclWindow_vidmem_t;

typedef struct ncclResourceWindow_vidmem {
#if OXCCL_LAYOUT_2_32
    char* lsaFlatBase;
    uint32_t stride4G;
    uint32_t mcOffset4K;
#else
    char reserved1[8];
    char* lsaFlatBase;
    char reserved2[8];
    uint32_t stride4G;
    uint32_t mcOffset4K;
    char reserved3[40];
#endif
} ncclResourceWindow_vidmem_t;

typedef struct ncclDevCommWindowTable {
    struct {
        uintptr_t base, size;
        ncclWindow_t window;
    } entries[32];
    struct ncclDevCommWindowTable* next;
}* ncclDevCommWindowTable_t;

/* Kernels take it by value. */
typedef struct ncclDevComm {
    unsigned int magic;
    unsigned int version;
    int rank, nRanks;
    uint32_t nRanks_rcp32;
    int lsaRank, lsaSize;
    uint32_t lsaSize_rcp32;
    ncclDevCommWindowTable_t windowTable;
    ncclWindow_t resourceWindow;
    ncclResourceWindow_vidmem_t resourceWindow_inlined;
#if OXCCL_LAYOUT_2_32
    ncclGinBarrierHandle_t hybridDenseGinBarrier;
#endif
    ncclMultimemHandle_t lsaMultimem;
    ncclLsaBarrierHandle_t lsaBarrier;
    ncclGinBarrierHandle_t railGinBarrier;
    uint8_t ginConnectionCount;
#if OXCCL_LAYOUT_2_32
    uint8_t backendIndex;
#endif
    uint8_t ginNetDeviceTypes[NCCL_GIN_MAX_CONNECTIONS];
    void* ginHandles[NCCL_GIN_MAX_CONNECTIONS];
    int ginSignalCount;
    int ginCounterCount;
    uint64_t* ginSignalShadows;
    uint32_t ginContextCount;
#if OXCCL_LAYOUT_2_32
    int ginConnectionStride;
    int ginContextStride;
    bool ginStrongLegacySignals;
#else
    bool ginIsRailed;
#endif
    uint32_t* abortFlag; /* Waits give up once it is set, by an abort or a revoke. */
    ncclLsaBarrierHandle_t hybridLsaBarrier;
    ncclGinBarrierHandle_t hybridRailGinBarrier;
    ncclGinBarrierHandle_t worldGinBarrier;
#if OXCCL_LAYOUT_2_32
    uint32_t ginConnectionStride_rcp32;
    uint32_t oxcclUnused[11];
#endif
} ncclDevComm_t;

/* ---- Asking a communicator ---- */

typedef enum {
    NCCL_GIN_CONNECTION_NONE = 0,
    NCCL_GIN_CONNECTION_FULL = 1,
    NCCL_GIN_CONNECTION_RAIL = 2,
    NCCL_GIN_CONNECTION_CUSTOM_STRIDE = 3,
    NCCL_GIN_CONNECTION_CUSTOM_ARRAY = 4
} ncclGinConnectionType_t;

/* The library has the proxy alone. */
typedef enum {
    NCCL_GIN_TYPE_NONE = 0,
    NCCL_GIN_TYPE_PROXY = 2,
    NCCL_GIN_TYPE_GDAKI = 3
} ncclGinType_t;

typedef struct ncclCommProperties {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int rank;
    int nRanks;
    int cudaDev;
    int nvmlDev;
    bool deviceApiSupport;
    bool multimemSupport;
    ncclGinType_t ginType;
    int nLsaTeams;
    bool hostRmaSupport;
    ncclGinType_t railedGinType;
#if OXCCL_LAYOUT_2_32
    uint64_t commHash;
    int ginMinStride;
    ncclGinConnectionType_t ginConnectionType;
    bool ginSupport[64]; /* By ncclGinType_t. */
    size_t devCommRuntimeVersionSize;
    bool cftSupport;
    bool cftMulticastSupport;
    bool cftCountedSupport;
#define OXCCL_LAST_PROPERTIES 0, 0, NCCL_GIN_CONNECTION_NONE, {false}, 0, false, false, false
#else
    unsigned int oxcclHeader;
#define OXCCL_LAST_PROPERTIES OXCCL_OWN_HEADER
#endif
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER \
    {sizeof(ncclCommProperties_t),       \
     NCCL_API_MAGIC,                     \
     NCCL_VERSION_CODE,                  \
     0,                                  \
     0,                                  \
     0,                                  \
     0,                                  \
     false,                              \
     false,                              \
     NCCL_GIN_TYPE_NONE,                 \
     0,                                  \
     false,                              \
     NCCL_GIN_TYPE_NONE,                 \
     OXCCL_LAST_PROPERTIES}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties);

/* All ranks; those that reach each other by loads and stores (LSA); and one of each such team. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* Where this rank's kernels see a byte of a peer's buffer. The multimem calls give NULL. */
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank,
                                     void** pointer);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** pointer);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** pointer);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset,
                                          ncclMultimemHandle_t multimem, void** pointer);

/* ---- Making a device communicator ---- */

/* A zeroed buffer on every rank, and GIN signals and counters. The `out` pointers may be NULL. */
typedef struct ncclDevResourceRequirements {
    struct ncclDevResourceRequirements* next;
    size_t bufferSize, bufferAlign;
    ncclDevResourceHandle_t* outBufferHandle;
    int ginSignalCount;
    int ginCounterCount;
    ncclGinSignal_t* outGinSignalStart;
    ncclGinCounter_t* outGinCounterStart;
} ncclDevResourceRequirements_t;

typedef struct ncclTeamRequirements {
    struct ncclTeamRequirements* next;
    ncclTeam_t team;
    bool multimem;
    ncclMultimemHandle_t* outMultimemHandle;
} ncclTeamRequirements_t;

typedef struct ncclDevCommRequirements {
    size_t size;
    unsigned int magic;
    unsigned int version;
    ncclDevResourceRequirements_t* resourceRequirementsList;
    ncclTeamRequirements_t* teamRequirementsList;
    bool lsaMultimem;
    int barrierCount; /* For ncclBarrierSession, which needs GIN. */
    int lsaBarrierCount;
    int railGinBarrierCount;
    int lsaLLA2ABlockCount, lsaLLA2ASlotCount; /* Ignored: use ncclLLA2ACreateRequirement. */
    bool ginForceEnable;                       /* The same as NCCL_GIN_CONNECTION_FULL. */
    int ginContextCount;
    int ginSignalCount; /* These are numbered from 0, in each context. */
    int ginCounterCount;
    ncclGinConnectionType_t ginConnectionType;
    bool ginExclusiveContexts;
    int ginQueueDepth;
    int ginTrafficClass;
    int worldGinBarrierCount;
#if OXCCL_LAYOUT_2_32
    bool ginStrongSignalsRequired;
    bool ginVaSignalsRequired;
    int ginCustomStride;
    ncclGinType_t ginType;
    bool useRuntimeVersion;
    int cftCaps;
    int cftBarrierCount;
    int* ginCustomArray;
    int ginCustomArrayCount;
#define OXCCL_LAST_REQUIREMENTS true, true, 1, NCCL_GIN_TYPE_NONE, false, 0, 0, NULL, 0
#else
    unsigned int oxcclHeader;
#define OXCCL_LAST_REQUIREMENTS OXCCL_OWN_HEADER
#endif
} ncclDevCommRequirements_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER \
    {sizeof(ncclDevCommRequirements_t),        \
     NCCL_API_MAGIC,                           \
     NCCL_VERSION_CODE,                        \
     NULL,                                     \
     NULL,                                     \
     false,                                    \
     0,                                        \
     0,                                        \
     0,                                        \
     0,                                        \
     0,                                        \
     false,                                    \
     4,                                        \
     0,                                        \
     0,                                        \
     NCCL_GIN_CONNECTION_NONE,                 \
     false,                                    \
     0,                                        \
     NCCL_CONFIG_UNDEF_INT,                    \
     0,                                        \
     OXCCL_LAST_REQUIREMENTS}

/* Each fills a node for resourceRequirementsList. Its handle is complete after the creation. */
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers,
                                             ncclLsaBarrierHandle_t* handle,
                                             ncclDevResourceRequirements_t* requirement);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             ncclGinBarrierHandle_t* handle,
                                             ncclDevResourceRequirements_t* requirement);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, ncclLLA2AHandle_t* handle,
                                        ncclDevResourceRequirements_t* requirement);
int ncclLLA2ACalcSlots(int elements, int elementBytes);

/* Collective, with the same requirements on every rank. It may be part of a group. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t* requirements,
                               ncclDevComm_t* devComm);

/* Not collective. The kernels that use it must have ended. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t* devComm);

#ifdef __cplusplus
}
#endif

#endif
