// The calls that the test plugin makes to the stand-in HIP runtime, under the option "hip".

#pragma once

#include "faults.h"

// Bit N is set once a member has been called with GPU N current. Tests read it.
atomic_int gpus_seen;

static void* hip_function(const char* name) {
    void* function = dlsym(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD), name);
    REQUIRE(function);
    return function;
}

#define HIP(name, parameters, ...) \
    REQUIRE(((int(*) parameters)hip_function(#name))(__VA_ARGS__) == 0)

static int current_gpu(void) {
    int gpu = 0;
    if (has("hip")) HIP(hipGetDevice, (int*), &gpu);
    gpus_seen |= 1 << gpu;
    return gpu;
}

// As ANP's accept does. The stream may share a hardware queue with a kernel that is running.
static void* allocate_zeroed(void) {
    void *memory = NULL, *stream = NULL;
    if (!has("hip")) return NULL;
    current_gpu();
    HIP(hipMalloc, (void**, size_t), &memory, 4);
    HIP(hipStreamCreateWithFlags, (void**, unsigned), &stream, 1);
    HIP(hipMemsetD8Async, (void*, unsigned char, size_t, void*), memory, 0, 4, stream);
    HIP(hipStreamSynchronize, (void*), stream);
    HIP(hipStreamDestroy, (void*), stream);
    return memory;
}

// It waits for every running kernel, and holds up launches.
static void free_on_gpu(void* memory) {
    current_gpu();
    if (memory) HIP(hipFree, (void*), memory);
}

// Tests set this. It is cleared by the next send, before which the HDP must have been flushed.
atomic_int expects_hdp_flush;

static void check_hdp_flush(void) {
    if (!atomic_exchange(&expects_hdp_flush, 0)) return;
    REQUIRE(((uint32_t (*)(int))hip_function("standInTakeFlush"))(current_gpu()) == 1);
}
