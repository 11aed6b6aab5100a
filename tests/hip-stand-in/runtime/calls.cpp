#include "calls.h"

#include <unistd.h>

#include <cstdio>
#include <string_view>
#include <utility>
#include <vector>

#include "injection.h"
#include "options.h"

namespace stand_in {

std::mutex big_lock;

namespace {

thread_local hipError_t last_error = hipSuccess;
thread_local const char* current_call = "a queue";
thread_local bool is_in_callback = false;
// A pointer, since a thread may still call while its locals are being destroyed.
thread_local std::vector<std::function<void()>>* deferred = nullptr;

// These are answers to a fair question.
bool is_answer(hipError_t error) {
    return error == hipErrorNotReady || error == hipErrorPeerAccessAlreadyEnabled;
}

void report(const char* verdict, const char* reason) {
    std::fprintf(stderr, "HIP stand-in [%d]: %s %s%s\n", getpid(), current_call, verdict, reason);
}

hipError_t outcome(Call call, Injection injection, const std::function<void()>& body) {
    const std::lock_guard guard(big_lock);
    if (options().traces) report("is called", "");
    if (is_due_to_hang(call.name)) {
        report("is made to hang", "");
        for (;;) pause();
    }
    const bool fails = is_from_library(call.caller) && is_due_to_fail(call.name);
    try {
        if (!fails || injection == Injection::kAfter) body();
    } catch (const Refusal& refusal) {
        if (!is_answer(refusal.error)) report("is refused: ", refusal.reason);
        if (!fails) return refusal.error;
    }
    if (fails) report("is made to fail", "");
    return fails ? hipErrorUnknown : hipSuccess;
}

}  // namespace

void crash(const char* reason) {
    report("crashes: ", reason);
    std::abort();
}

hipError_t run_call(Call call, Injection injection, const std::function<void()>& body) {
    current_call = call.name;
    if (is_in_callback) crash("a user object's destructor may not call HIP");
    const hipError_t error = outcome(call, injection, body);
    run_deferred();
    // As in ROCm 7, a later success does not clear it.
    const bool is_hips = std::string_view(call.name).starts_with("hip");
    if (is_hips && error != hipSuccess && error != hipErrorNotReady) last_error = error;
    return error;
}

void defer(std::function<void()> callback) {
    if (!deferred) deferred = new std::vector<std::function<void()>>;
    deferred->push_back(std::move(callback));
}

void run_deferred() {
    if (!deferred) return;
    is_in_callback = true;
    for (const auto& callback : *deferred) callback();
    is_in_callback = false;
    delete std::exchange(deferred, nullptr);
}

}  // namespace stand_in

using namespace stand_in;

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipPeekAtLastError() { return last_error; }

const char* hipGetErrorString(hipError_t error) {
    switch (error) {
        case hipSuccess:
            return "no error";
        case hipErrorOutOfMemory:
            return "out of memory";
        case hipErrorNoDevice:
            return "no device";
        case hipErrorUnknown:
            return "an injected failure";
        default:
            return "a refusal by the stand-in";
    }
}

hipError_t hipDrvGetErrorName(hipError_t error, const char** name) {
    *name = hipGetErrorString(error);
    return hipSuccess;
}
