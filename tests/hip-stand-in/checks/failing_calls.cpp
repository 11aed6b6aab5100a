// Each HIP call of a life cycle fails in turn. Calls with the same call stack count as one.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <thread>

#include "life_cycle.h"

namespace {

constexpr int kRanks = 2;
// Trials mostly sleep, so several run at once.
constexpr int kTrialsAtOnce = 4;
constexpr int kMostFailedTrials = 8;

// Written by the process whose call fails.
struct Verdict {
    char call[64];
    bool gave_error;
    // It failed before it could reach its peer, to whom it is only late.
    std::atomic<bool> never_joined;
};

std::optional<Failure> try_life_cycle(const std::vector<int>& own, Ids& ids) {
    try {
        run_life_cycle(kRanks, own, ids);
        return {};
    } catch (const Failure& failure) {
        return failure;
    }
}

// A call that fails to restore the thread's mode cannot be made up for, so a thread that has seen
// one is not judged.
void expect_thread_unchanged(const char* failed_call) {
    hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
    HIP(hipThreadExchangeStreamCaptureMode(&mode));
    EXPECT(mode == hipStreamCaptureModeGlobal ||
           std::strcmp(failed_call, "hipThreadExchangeStreamCaptureMode") == 0);
}

void be_the_victim(const std::vector<int>& own, Ids& ids, long nth, Verdict& verdict) {
    standInFailAtNewStack(nth);
    const std::optional<Failure> failure = try_life_cycle(own, ids);
    verdict.never_joined = failure && failure->message.starts_with("ncclCommInitRank:");
    await_no_leaks(int(own.size()));
    standInStopFailing();
    const char* call = standInFailedCall();
    if (failure) {
        EXPECT(call && occurrences(failure->message, call), failure->message);
        EXPECT(failure->result == ncclUnhandledCudaError || failure->result == ncclRemoteError,
               failure->message);
    }
    expect_thread_unchanged(call ? call : "");
    std::snprintf(verdict.call, sizeof verdict.call, "%s", call ? call : "");
    verdict.gave_error = failure.has_value();
}

void be_the_peer(Ids& ids, const Verdict& verdict) {
    // Only a launcher can end the wait for a rank that never came.
    std::thread([&] {
        while (!verdict.never_joined) std::this_thread::sleep_for(std::chrono::milliseconds(20));
        std::_Exit(0);
    }).detach();
    if (const auto failure = try_life_cycle({0}, ids)) {
        EXPECT(occurrences(failure->message, "rank 1"), failure->message);
    }
    await_no_leaks(1);
}

struct Tally {
    std::atomic<long> started, errors, fallbacks, failed;
    std::atomic<bool> is_past_the_end;
};

// The last process drives the ranks `own`, and has the failure.
void run_trials(int processes, const std::vector<int>& own, Tally& tally) {
    Verdict& verdict = *static_cast<Verdict*>(shared_memory(sizeof(Verdict)));
    while (!tally.is_past_the_end && tally.failed < kMostFailedTrials) {
        const long nth = ++tally.started;
        Ids ids;
        verdict.never_joined = false;
        const Outcome outcome = try_processes(processes, [&](int index) {
            index + 1 == processes ? be_the_victim(own, ids, nth, verdict)
                                   : be_the_peer(ids, verdict);
        });
        if (!outcome.has_passed) {
            ++tally.failed;
            std::printf("---- with call %ld failing:\n%s", nth, outcome.output.c_str());
        } else if (!*verdict.call) {
            tally.is_past_the_end = true;
        } else {
            ++(verdict.gave_error ? tally.errors : tally.fallbacks);
        }
    }
}

void fail_each_call(int processes, const std::vector<int>& own) {
    Tally& tally = *static_cast<Tally*>(shared_memory(sizeof(Tally)));
    const std::string reports =
        run_supervisors(kTrialsAtOnce, [&](int) { run_trials(processes, own, tally); });
    std::printf("    %ld calls gave an error, and %ld a fallback\n", tally.errors.load(),
                tally.fallbacks.load());
    EXPECT(tally.failed == 0, reports);
    EXPECT(tally.errors > 0 && tally.fallbacks > 0);
}

}  // namespace

CHECK(each_call_fails_in_turn_in_one_of_two_processes) { fail_each_call(2, {1}); }

CHECK(each_call_fails_in_turn_in_a_process_with_two_gpus) { fail_each_call(1, {0, 1}); }
