// The values that src/device/gpu takes from AMD's headers, under the names that it gives them.
// tests/rocm/bindings.py checks that ROCm 6.0 and 7.1 agree on each.
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#include <stddef.h>

// CUDA's driver has the same values for these, so both back ends use them.
const int SUCCESS = hipSuccess;
const int INVALID_VALUE = hipErrorInvalidValue;
const int OUT_OF_MEMORY = hipErrorOutOfMemory;
const int NO_DEVICE = hipErrorNoDevice;
const int NOT_READY = hipErrorNotReady;
const int PEER_ACCESS_ALREADY_ENABLED = hipErrorPeerAccessAlreadyEnabled;
const unsigned STREAM_NON_BLOCKING = hipStreamNonBlocking;
const unsigned EVENT_DISABLE_TIMING = hipEventDisableTiming;
const unsigned BUFFER_ID = HIP_POINTER_ATTRIBUTE_BUFFER_ID;
const unsigned MEMORY_TYPE = HIP_POINTER_ATTRIBUTE_MEMORY_TYPE;
const unsigned DEVICE_ORDINAL = HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
const unsigned DEVICE_MEMORY = hipMemoryTypeDevice;
const unsigned HOST_PORTABLE_AND_MAPPED = hipHostRegisterPortable | hipHostRegisterMapped;
const unsigned IPC_LAZY_PEER_ACCESS = hipIpcMemLazyEnablePeerAccess;
const size_t IPC_HANDLE_BYTES = sizeof(hipIpcMemHandle_t);
const int CAPTURE_MODE_RELAXED = hipStreamCaptureModeRelaxed;
const int CAPTURE_STATUS_NONE = hipStreamCaptureStatusNone;
const int CAPTURE_STATUS_ACTIVE = hipStreamCaptureStatusActive;
const unsigned ADD_DEPENDENCIES = hipStreamAddCaptureDependencies;
const unsigned SET_DEPENDENCIES = hipStreamSetCaptureDependencies;
const unsigned USER_OBJECT_NO_SYNC = hipUserObjectNoDestructorSync;
const unsigned USER_OBJECT_MOVE = hipGraphUserObjectMove;
const size_t LAUNCH_BUFFER_POINTER = (size_t)HIP_LAUNCH_PARAM_BUFFER_POINTER;
const size_t LAUNCH_BUFFER_SIZE = (size_t)HIP_LAUNCH_PARAM_BUFFER_SIZE;
const unsigned PINNED = hipMemAllocationTypePinned;
const unsigned FILE_DESCRIPTOR = hipMemHandleTypePosixFileDescriptor;
const unsigned ON_DEVICE = hipMemLocationTypeDevice;
const unsigned READ_WRITE = hipMemAccessFlagsProtReadWrite;
const unsigned MINIMUM_GRANULE = hipMemAllocationGranularityMinimum;

// These are for HIP alone.
const size_t HIP_LAUNCH_END = (size_t)HIP_LAUNCH_PARAM_END;
const unsigned HIP_MALLOC_UNCACHED = hipDeviceMallocUncached;
const unsigned HIP_EVENT_WITHOUT_FLUSH = hipEventDisableSystemFence;
const size_t HIP_KERNEL_PARAMETERS_BYTES = sizeof(hipKernelNodeParams);
const int HIP_MULTIPROCESSOR_COUNT = hipDeviceAttributeMultiprocessorCount;
const int HIP_WALL_CLOCK_RATE = hipDeviceAttributeWallClockRate;
const int HIP_HDP_FLUSH_REGISTER = hipDeviceAttributeHdpMemFlushCntl;
const unsigned HIP_LINK_XGMI = HSA_AMD_LINK_INFO_TYPE_XGMI;
const size_t HSA_IPC_HANDLE_BYTES = sizeof(hsa_amd_ipc_memory_t);
const unsigned HSA_AGENT_KIND = HSA_AGENT_INFO_DEVICE;
const unsigned HSA_GPU = HSA_DEVICE_TYPE_GPU;
const unsigned HSA_AGENT_DOMAIN = HSA_AMD_AGENT_INFO_DOMAIN;
const unsigned HSA_AGENT_PLACE = HSA_AMD_AGENT_INFO_BDFID;
// We read one of this struct's hundred fields.
const size_t HIP_PROPERTIES_BYTES = sizeof(hipDeviceProp_t);
const size_t HIP_ARCHITECTURE_AT = offsetof(hipDeviceProp_t, gcnArchName);
