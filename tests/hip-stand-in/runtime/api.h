// What the stand-in exports: the part of HIP's C ABI that it has, and its own controls.
#pragma once

#include <cstddef>
#include <cstdint>

enum hipError_t : int {
    hipSuccess = 0,
    hipErrorInvalidValue = 1,
    hipErrorOutOfMemory = 2,
    hipErrorInvalidDevicePointer = 17,
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipErrorInvalidImage = 200,
    hipErrorInvalidContext = 201,
    hipErrorNoBinaryForGpu = 209,
    hipErrorInvalidHandle = 400,
    hipErrorIllegalState = 401,
    hipErrorNotFound = 500,
    hipErrorNotReady = 600,
    hipErrorPeerAccessAlreadyEnabled = 704,
    hipErrorHostMemoryAlreadyRegistered = 712,
    hipErrorHostMemoryNotRegistered = 713,
    hipErrorLaunchFailure = 719,
    hipErrorStreamCaptureUnsupported = 900,
    hipErrorStreamCaptureInvalidated = 901,
    hipErrorStreamCaptureMerge = 902,
    hipErrorStreamCaptureUnmatched = 903,
    hipErrorStreamCaptureUnjoined = 904,
    hipErrorStreamCaptureIsolation = 905,
    hipErrorStreamCaptureImplicit = 906,
    hipErrorCapturedEvent = 907,
    hipErrorStreamCaptureWrongThread = 908,
    hipErrorUnknown = 999,
};

enum hipStreamCaptureMode : int {
    hipStreamCaptureModeGlobal,
    hipStreamCaptureModeThreadLocal,
    hipStreamCaptureModeRelaxed,
};

enum hipStreamCaptureStatus : int {
    hipStreamCaptureStatusNone,
    hipStreamCaptureStatusActive,
    hipStreamCaptureStatusInvalidated,
};

constexpr unsigned hipStreamNonBlocking = 1;
constexpr unsigned hipEventDisableTiming = 2;
constexpr unsigned hipEventDisableSystemFence = 0x2000'0000;
constexpr unsigned hipDeviceMallocUncached = 3;
constexpr unsigned hipIpcMemLazyEnablePeerAccess = 1;

using hipStream_t = struct ihipStream_t*;
using hipEvent_t = struct ihipEvent_t*;
using hipModule_t = struct ihipModule_t*;
using hipFunction_t = struct ihipModuleSymbol_t*;
using hipGraph_t = struct ihipGraph*;
using hipGraphNode_t = struct hipGraphNode*;
using hipGraphExec_t = struct hipGraphExec*;
using hipUserObject_t = struct hipUserObject*;
using hipMemGenericAllocationHandle_t = struct ihipMemGenericAllocationHandle*;

struct hipIpcMemHandle_t {
    char reserved[64];
};

struct HsaIpcHandle {
    char bytes[32];
};

struct hipMemLocation {
    int type;
    int id;
};

struct hipMemAllocationProp {
    int type;
    int requestedHandleType;
    hipMemLocation location;
    void* unused[2];
};

struct hipMemAccessDesc {
    hipMemLocation location;
    int flags;
};

// The stand-in fills in `extra` alone.
struct hipKernelNodeParams {
    unsigned blockDim[3];
    void* extra;
    void* func;
    unsigned gridDim[3];
    void** kernelParams;
    unsigned sharedMemBytes;
};

struct StandInGraphShape {
    // Whether it is one chain. HIP launches the kernels of any other graph one by one.
    bool is_linear;
    int work_nodes;
    int event_nodes;
};

struct hipMemcpyAttributes {
    int srcAccessOrder;
    hipMemLocation srcLocHint;
    hipMemLocation dstLocHint;
    unsigned flags;
};

// What has run on a process's copy engines. Other copies within the GPUs are kernels of HIP's.
struct StandInEngineWork {
    size_t bytes;
    long batches;
};

enum hipMemoryType : int { hipMemoryTypeUnregistered, hipMemoryTypeHost, hipMemoryTypeDevice };

struct hipPointerAttribute_t {
    hipMemoryType type;
    int device;
    void* devicePointer;
    void* hostPointer;
    int isManaged;
    unsigned allocationFlags;
};

#pragma GCC visibility push(default)
extern "C" {

// Fails the `nth` call from now, counting from 1. Only calls from shared libraries count, and only
// the first time that their call stack is seen.
void standInFailAtNewStack(long nth);
void standInStopFailing();
// The name of the call that was last made to fail, or NULL.
const char* standInFailedCall();
// What the whole process holds, as in "2 events, 1 streams". It lasts until the thread's next call.
const char* standInLiveObjects();
// While this is on, a thread that is about to free memory pauses, as if it were descheduled.
void standInDelayFrees(bool is_on);
// Makes the next allocation take the address of one that has been freed, as HIP often does.
void standInReuseAddress(void* address);
// What this process has stored in a device's HDP flush register since it last asked, or 0.
uint32_t standInTakeFlush(int device);
// How often this process has recorded an event by a call of its own, or with a flush of the caches.
long standInCostlyRecords();
// Whether a kernel has ended with no flush of the caches, and no stream was waited for since.
bool standInHasDirtyCaches();
StandInGraphShape standInGraphShape(hipGraph_t graph);
// How many blocks of this process are on a compute unit now.
int standInRunningBlocks();
// How many calls are waiting for a whole device.
int standInDeviceWaits();
StandInEngineWork standInEngineWork();
// While this is on, no copy on a copy engine begins.
void standInPauseEngines(bool is_on);
// Enqueues work of the application's own, which lasts until `is_over` returns true.
hipError_t standInEnqueueWait(hipStream_t stream, bool (*is_over)());

hipError_t hipGetLastError();
hipError_t hipPeekAtLastError();
const char* hipGetErrorString(hipError_t error);
hipError_t hipDrvGetErrorName(hipError_t error, const char** name);

hipError_t hipInit(unsigned flags);
hipError_t hipRuntimeGetVersion(int* version);
hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDevice(int* device);
hipError_t hipSetDevice(int device);
hipError_t hipDeviceGet(int* device, int ordinal);
hipError_t hipDeviceGetName(char* name, int room, int device);
hipError_t hipDeviceGetPCIBusId(char* text, int room, int device);
hipError_t hipDeviceGetUuid(char* uuid, int device);
hipError_t hipDeviceGetAttribute(int* value, int attribute, int device);
hipError_t hipGetDevicePropertiesR0600(char* properties, int device);
hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer);
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags);
hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* type, uint32_t* hops);
hipError_t hipDeviceSynchronize();

hipError_t hipMalloc(void** address, size_t bytes);
hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags);
hipError_t hipFree(void* address);
hipError_t hipMemGetInfo(size_t* free, size_t* total);
hipError_t hipMemGetAddressRange(void** start, size_t* bytes, void* address);
hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* address);
hipError_t hipPointerGetAttribute(uint64_t* value, int attribute, void* address);
hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags);
hipError_t hipHostUnregister(void* host);
hipError_t hipHostGetDevicePointer(void** address, void* host, unsigned flags);
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address);
hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags);
hipError_t hipIpcCloseMemHandle(void* address);

// Real HIP has these from the HSA runtime that it needs. An agent is a word, and 0 is success.
int hsa_status_string(int status, const char** text);
int hsa_iterate_agents(int (*visit)(uint64_t agent, void* context), void* context);
int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t* value);
int hsa_amd_ipc_memory_create(void* address, size_t bytes, HsaIpcHandle* handle);
int hsa_amd_ipc_memory_attach(const HsaIpcHandle* handle, size_t bytes, uint32_t count,
                              const uint64_t* agents, void** address);
int hsa_amd_ipc_memory_detach(void* address);

hipError_t hipMemsetD8Async(void* target, unsigned char value, size_t bytes, hipStream_t stream);
hipError_t hipMemcpyHtoDAsync(void* target, const void* source, size_t bytes, hipStream_t stream);
hipError_t hipMemcpyDtoHAsync(void* target, const void* source, size_t bytes, hipStream_t stream);
hipError_t hipMemcpyAsync(void* target, const void* source, size_t bytes, unsigned kind,
                          hipStream_t stream);
hipError_t hipMemcpyBatchAsync(void** targets, void** sources, size_t* sizes, size_t count,
                               hipMemcpyAttributes* attributes, size_t* firsts,
                               size_t attribute_count, size_t* failed, hipStream_t stream);
hipError_t hipMemcpyDtoDAsync(void* target, const void* source, size_t bytes, hipStream_t stream);

hipError_t hipMemGetAllocationGranularity(size_t* bytes, const hipMemAllocationProp* properties,
                                          unsigned option);
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t bytes,
                        const hipMemAllocationProp* properties, uint64_t flags);
hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t* handle, void* address);
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle);
hipError_t hipMemExportToShareableHandle(int* descriptor, hipMemGenericAllocationHandle_t handle,
                                         int type, uint64_t flags);
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* shared,
                                           int type);
hipError_t hipMemAddressReserve(void** address, size_t bytes, size_t alignment, void* hint,
                                uint64_t flags);
hipError_t hipMemAddressFree(void* address, size_t bytes);
hipError_t hipMemMap(void* address, size_t bytes, size_t offset,
                     hipMemGenericAllocationHandle_t handle, uint64_t flags);
hipError_t hipMemUnmap(void* address, size_t bytes);
hipError_t hipMemSetAccess(void* address, size_t bytes, const hipMemAccessDesc* list, size_t count);

hipError_t hipModuleLoadData(hipModule_t* module, const void* image);
hipError_t hipModuleUnload(hipModule_t module);
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name);
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y,
                                 unsigned threads_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra);
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, unsigned all_threads, unsigned all_y,
                                    unsigned all_z, unsigned threads, unsigned threads_y,
                                    unsigned threads_z, size_t shared_bytes, hipStream_t stream,
                                    void** parameters, void** extra, hipEvent_t start,
                                    hipEvent_t stop, unsigned flags);

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags);
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamQuery(hipStream_t stream);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags);
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventQuery(hipEvent_t event);
hipError_t hipEventSynchronize(hipEvent_t event);
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end);

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode);
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph);
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      uint64_t* id, hipGraph_t* graph, const hipGraphNode_t** nodes,
                                      size_t* count);
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, const hipGraphNode_t* nodes,
                                              size_t count, unsigned flags);

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* node, hipGraph_t graph,
                                    const hipGraphNode_t* after, size_t count, hipEvent_t event);
hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* node, hipGraph_t graph,
                                      const hipGraphNode_t* after, size_t count, hipEvent_t event);
hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t* from,
                                   const hipGraphNode_t* to, size_t count);
hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t* from,
                                      const hipGraphNode_t* to, size_t count);
hipError_t hipGraphNodeGetDependencies(hipGraphNode_t node, hipGraphNode_t* nodes, size_t* count);
hipError_t hipGraphKernelNodeGetParams(hipGraphNode_t node, hipKernelNodeParams* parameters);
hipError_t hipGraphKernelNodeSetParams(hipGraphNode_t node, const hipKernelNodeParams* parameters);
hipError_t hipGraphDestroyNode(hipGraphNode_t node);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        uint64_t flags);
hipError_t hipGraphExecUpdate(hipGraphExec_t executable, hipGraph_t graph, hipGraphNode_t* culprit,
                              int* outcome);
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
hipError_t hipGraphExecDestroy(hipGraphExec_t executable);
hipError_t hipUserObjectCreate(hipUserObject_t* object, void* context, void (*destroy)(void*),
                               unsigned references, unsigned flags);
hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned count);
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags);
}
#pragma GCC visibility pop
