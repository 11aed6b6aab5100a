// The stand-in itself: the other checks mean something only while it refuses and notices.
#include <rccl/rccl.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "abi.h"
#include "check.h"

namespace {

void in_a_process(const std::function<void()>& body) {
    run_processes(1, [&](int) { body(); });
}

hipStream_t new_stream() {
    hipStream_t stream;
    HIP(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    return stream;
}

hipEvent_t new_event() {
    hipEvent_t event;
    HIP(hipEventCreateWithFlags(&event, hipEventDisableTiming));
    return event;
}

hipError_t try_to_allocate() {
    void* address;
    return hipMalloc(&address, 8);
}

hipError_t on_another_thread(hipError_t (*call)()) {
    hipError_t error;
    std::thread([&] { error = call(); }).join();
    return error;
}

// What `call` returns during a capture, which it must spoil exactly if it fails.
hipError_t during_capture(hipStreamCaptureMode mode,
                          const std::function<hipError_t(hipStream_t)>& call) {
    const hipStream_t stream = new_stream();
    hipGraph_t graph;
    HIP(hipStreamBeginCapture(stream, mode));
    const hipError_t error = call(stream);
    EXPECT(hipStreamEndCapture(stream, &graph) ==
           (error == hipSuccess ? hipSuccess : hipErrorStreamCaptureInvalidated));
    return error;
}

std::string read_file(const char* variable) {
    std::string bytes(1 << 20, '\0');
    FILE* file = std::fopen(std::getenv(variable), "rb");
    EXPECT(file, variable);
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
    std::fclose(file);
    return bytes;
}

}  // namespace

CHECK(the_stand_in_keeps_the_last_error_until_it_is_read) {
    in_a_process([] {
        void* address;
        EXPECT(hipExtMallocWithFlags(&address, 8, 7) == hipErrorInvalidValue);
        HIP(hipSetDevice(0));
        EXPECT(hipGetLastError() == hipErrorInvalidValue);
        HIP(hipGetLastError());
    });
}

CHECK(the_stand_in_lists_live_objects) {
    in_a_process([] {
        const hipEvent_t event = new_event();
        HIP(try_to_allocate());
        EXPECT(standInLiveObjects() == std::string("1 allocations, 1 events"));
        HIP(hipEventDestroy(event));
        EXPECT(standInLiveObjects() == std::string("1 allocations"));
    });
}

CHECK(the_stand_in_crashes_on_stale_handles_and_freed_memory) {
    const Outcome stale = try_processes(1, [](int) {
        const hipEvent_t event = new_event();
        HIP(hipEventDestroy(event));
        hipEventQuery(event);
    });
    EXPECT(occurrences(stale.output, "hipEventQuery crashes"), stale.output);
    const Outcome freed = try_processes(1, [](int) {
        void* address;
        HIP(hipMalloc(&address, 8));
        HIP(hipFree(address));
        *static_cast<volatile char*>(address) = 1;
    });
    EXPECT(occurrences(freed.output, "Segmentation"), freed.output);
}

CHECK(the_stand_in_refuses_misused_memory_and_devices) {
    in_a_process([] {
        void *address, *opened;
        hipIpcMemHandle_t handle;
        HIP(hipExtMallocWithFlags(&address, 64, hipDeviceMallocUncached));
        HIP(hipIpcGetMemHandle(&handle, address));
        EXPECT(hipIpcOpenMemHandle(&opened, handle, 0) == hipErrorInvalidValue);
        EXPECT(hipIpcOpenMemHandle(&opened, handle, 1) == hipErrorInvalidContext);
        EXPECT(hipMemsetD8Async(address, 0, 65, nullptr) == hipErrorInvalidValue);
        EXPECT(hipFree(static_cast<char*>(address) + 8) == hipErrorInvalidValue);
        EXPECT(hipHostUnregister(&handle) == hipErrorHostMemoryNotRegistered);
        HIP(hipHostRegister(&handle, sizeof handle, 0));
        EXPECT(hipHostRegister(handle.reserved + 8, 8, 0) == hipErrorHostMemoryAlreadyRegistered);

        const hipEvent_t event = new_event();
        HIP(hipSetDevice(1));
        EXPECT(hipEventRecord(event, new_stream()) == hipErrorInvalidHandle);
        EXPECT(hipDeviceEnablePeerAccess(1, 0) == hipErrorInvalidDevice);
        HIP(hipDeviceEnablePeerAccess(0, 0));
        EXPECT(hipDeviceEnablePeerAccess(0, 0) == hipErrorPeerAccessAlreadyEnabled);
    });
}

CHECK(the_stand_in_follows_the_three_capture_modes) {
    in_a_process([] {
        constexpr hipError_t kRefused = hipErrorStreamCaptureUnsupported;
        const auto here = [](hipStream_t) { return try_to_allocate(); };
        const auto elsewhere = [](hipStream_t) { return on_another_thread(try_to_allocate); };
        EXPECT(during_capture(hipStreamCaptureModeGlobal, here) == kRefused);
        EXPECT(during_capture(hipStreamCaptureModeGlobal, elsewhere) == kRefused);
        EXPECT(during_capture(hipStreamCaptureModeThreadLocal, here) == kRefused);
        HIP(during_capture(hipStreamCaptureModeThreadLocal, elsewhere));
        HIP(during_capture(hipStreamCaptureModeRelaxed, here));
        EXPECT(during_capture(hipStreamCaptureModeRelaxed, hipStreamSynchronize) == kRefused);

        hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
        HIP(hipThreadExchangeStreamCaptureMode(&mode));
        HIP(during_capture(hipStreamCaptureModeGlobal, here));
    });
}

CHECK(the_stand_in_refuses_a_capture_with_a_loose_stream) {
    in_a_process([] {
        const hipStream_t origin = new_stream(), forked = new_stream();
        const hipEvent_t event = new_event();
        void* address;
        hipGraph_t graph;
        HIP(hipMalloc(&address, 8));
        HIP(hipStreamBeginCapture(origin, hipStreamCaptureModeGlobal));
        HIP(hipEventRecord(event, origin));
        HIP(hipStreamWaitEvent(forked, event, 0));
        HIP(hipMemsetD8Async(address, 0, 8, forked));
        EXPECT(hipStreamEndCapture(forked, &graph) == hipErrorStreamCaptureUnmatched);
        EXPECT(hipStreamEndCapture(origin, &graph) == hipErrorStreamCaptureUnjoined);
    });
}

// The code object has one empty kernel, under the name of the library's smallest.
CHECK(the_stand_in_refuses_bad_code_objects_and_launches) {
    const std::string image = read_file("OXCCL_TEST_CODE_OBJECT");
    hipModule_t module;
    setenv("OXCCL_TEST_HIP_ARCH", "gfx1100", 1);
    in_a_process(
        [&] { EXPECT(hipModuleLoadData(&module, image.data()) == hipErrorNoBinaryForGpu); });
    setenv("OXCCL_TEST_HIP_ARCH", "gfx90a", 1);
    in_a_process([&] {
        hipFunction_t function;
        EXPECT(hipModuleLoadData(&module, image.data() + 64) == hipErrorInvalidImage);
        HIP(hipModuleLoadData(&module, image.data()));
        EXPECT(hipModuleGetFunction(&function, module, "ncclKernel_Generic") == hipErrorNotFound);
        HIP(hipModuleGetFunction(&function, module, "ncclKernel_AddBias"));
        const auto launch = [&](size_t bytes, uintptr_t end, hipStream_t stream) {
            ox::AddArguments nothing = {};
            uintptr_t extra[] = {1, uintptr_t(&nothing), 2, uintptr_t(&bytes), end};
            return hipModuleLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, stream, nullptr,
                                         reinterpret_cast<void**>(extra));
        };
        constexpr size_t kBytes = sizeof(ox::AddArguments);
        const hipStream_t stream = new_stream();
        HIP(launch(kBytes, 3, stream));
        EXPECT(launch(kBytes - 8, 3, stream) == hipErrorInvalidValue);
        EXPECT(launch(kBytes, 0, stream) == hipErrorInvalidValue);
        HIP(hipSetDevice(1));
        EXPECT(launch(kBytes, 3, stream) == hipErrorInvalidHandle);
        EXPECT(launch(kBytes, 3, new_stream()) == hipErrorInvalidDevice);
    });
}

CHECK(the_stand_in_fails_the_calls_that_a_variable_names) {
    for (const char* plan : {"hipDeviceGetUuid", "hipDeviceGetUuid:1", ":1"}) {
        setenv("OXCCL_TEST_HIP_FAIL", plan, 1);
        in_a_process([&] {
            ncclComm_t comm;
            EXPECT(ncclCommInitAll(&comm, 1, nullptr) != ncclSuccess);
            EXPECT(occurrences(standInFailedCall(), *plan == ':' ? "hipInit" : "hipDeviceGetUuid"));
        });
    }
}
