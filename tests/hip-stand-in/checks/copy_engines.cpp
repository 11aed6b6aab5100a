// The zero CTA policy: which of HIP's copies it uses, and what only a paused or dead rank shows.
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "app.h"

namespace {

constexpr size_t kCount = 1 << 18, kBytes = 4 * kCount;

// A rank of two, with an in-place all-gather in a window.
struct WindowGather {
    WindowGather(int rank, Ids& ids) : app(2, {rank}), own(app.members[0]) {
        app.init(ids);
        nccl(ncclMemAlloc(reinterpret_cast<void**>(&buffer), 2 * kBytes));
        ncclWindow_t window;
        nccl(ncclCommWindowRegister(own.comm, buffer, 2 * kBytes, &window, 1));
    }

    void enqueue() {
        const std::vector<int> values(kCount, ++salt + own.rank);
        HIP(hipMemcpyHtoDAsync(buffer + own.rank * kCount, values.data(), kBytes, own.stream));
        call();
    }

    void call() const {
        nccl(ncclAllGather(buffer + own.rank * kCount, buffer, kCount, ncclInt32, own.comm,
                           own.stream));
    }

    void finish() {
        app.wait();
        std::vector<int> got(2 * kCount), wanted(kCount, salt);
        wanted.resize(2 * kCount, salt + 1);
        HIP(hipMemcpyDtoHAsync(got.data(), buffer, 2 * kBytes, own.stream));
        EXPECT(got == wanted, "the all-gather is wrong");
    }

    void expect_failure(const std::string& part) {
        try {
            app.wait();
            EXPECT(false, "the call succeeded");
        } catch (const Failure& failure) {
            EXPECT(failure.result == ncclRemoteError && occurrences(failure.message, part) > 0,
                   failure.message);
        }
        EXPECT(hipStreamQuery(own.stream) == hipErrorNotReady, "the stream went on");
        hipGetLastError();
    }

    App app;
    Member& own;
    int* buffer = nullptr;
    int salt = 0;
};

// An eager call and a replay, of which the copy engines must take so many.
std::string gather_twice(size_t on_engines, long batches) {
    set("NCCL_CTA_POLICY", "2");
    Ids ids;
    const Countdown is_done(2);
    return run_processes(2, [&](int rank) {
        {
            WindowGather gather(rank, ids);
            const hipStream_t stream = gather.own.stream;
            gather.enqueue();
            gather.finish();
            hipGraph_t graph;
            hipGraphExec_t executable;
            HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
            gather.call();
            HIP(hipStreamEndCapture(stream, &graph));
            EXPECT(standInGraphShape(graph).is_linear);
            HIP(hipMemsetD8Async(gather.buffer + (1 - rank) * kCount, 0, kBytes, stream));
            HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
            HIP(hipGraphLaunch(executable, stream));
            gather.finish();
            HIP(hipGraphExecDestroy(executable));
            HIP(hipGraphDestroy(graph));
            EXPECT(standInEngineWork().bytes == on_engines * kBytes);
            EXPECT(standInEngineWork().batches == batches);
            is_done.arrive_and_wait();
            gather.app.destroy();
            nccl(ncclMemFree(gather.buffer));
        }
        await_no_leaks(1);
    });
}

constexpr const char* kExcuse = "in spite of the zero CTA policy";

}  // namespace

CHECK(the_zero_cta_policy_copies_without_compute_units) {
    EXPECT(occurrences(gather_twice(2, 0), kExcuse) == 0);
}

CHECK(a_later_hip_gets_eager_copies_in_a_batch) {
    use_virtual_memory();
    gather_twice(2, 1);
}

CHECK(a_refused_batch_is_copied_one_by_one) {
    set("OXCCL_TEST_HIP_VERSION", "71200000");
    set("OXCCL_TEST_HIP_FAIL", "hipMemcpyBatchAsync");
    gather_twice(2, 0);
}

CHECK(hip_6_0_gets_kernels_and_one_line_says_why) {
    set("OXCCL_TEST_HIP_VERSION", "60032830");
    const std::string output = gather_twice(0, 0);
    EXPECT(occurrences(output, kExcuse) == 1 && occurrences(output, "6.1 or later") == 1, output);
}

CHECK(a_window_that_hip_cannot_map_gets_kernels) {
    set("OXCCL_TEST_HIP_FAIL", "hipIpcOpenMemHandle");
    const std::string output = gather_twice(0, 0);
    EXPECT(occurrences(output, "cannot map a peer's buffer") == 1, output);
}

CHECK(a_copy_that_hip_refuses_fails_both_ranks) {
    set("NCCL_CTA_POLICY", "2");
    Ids ids;
    const Countdown has_failed(1);
    run_processes(2, [&](int rank) {
        if (rank == 0) setenv("OXCCL_TEST_HIP_FAIL", "hipMemcpyAsync", 1);
        WindowGather gather(rank, ids);
        try {
            gather.enqueue();
            EXPECT(rank == 1);
            gather.expect_failure("hipMemcpyAsync");
            has_failed.arrive();
        } catch (const Failure& failure) {
            EXPECT(rank == 0 && occurrences(failure.message, "hipMemcpyAsync"), failure.message);
            has_failed.wait();
        }
    });
}

// Rank 1 has no policy, so rank 0 begins its call twice.
CHECK(the_counters_have_each_call_once_whoever_runs_it) {
    for (const bool is_agreed : {true, false}) {
        Ids ids;
        const Countdown has_counted(2);
        run_processes(2, [&](int rank) {
            if (rank == 0 || is_agreed) setenv("NCCL_CTA_POLICY", "2", 1);
            WindowGather gather(rank, ids);
            for (int round = 0; round < 3; ++round) {
                gather.enqueue();
                gather.finish();
            }
            expect_totals("allgather", 3, 3 * kBytes);
            has_counted.arrive_and_wait();
        });
    }
}

// Rank 0 has told rank 1 that it is done, so only its withdrawal can fail that one.
CHECK(no_copy_from_a_rank_that_gave_up_counts_as_success) {
    set("NCCL_CTA_POLICY", "2");
    Ids ids;
    const Countdown has_left(1), has_failed(1);
    run_processes(2, [&](int rank) {
        WindowGather gather(rank, ids);
        standInPauseEngines(rank == 1);
        gather.enqueue();
        if (rank == 1) {
            has_left.wait();
            standInPauseEngines(false);
            gather.expect_failure("rank 0");
            return has_failed.arrive();
        }
        await([] { return standInEngineWork().bytes > 0; });
        usleep(100'000);
        nccl(ncclCommAbort(std::exchange(gather.own.comm, nullptr)));
        HIP(hipMemsetD8Async(gather.buffer, 0xff, kBytes, gather.own.stream));
        HIP(hipStreamSynchronize(gather.own.stream));
        has_left.arrive();
        has_failed.wait();
    });
}

CHECK(a_death_during_the_copies_is_named) {
    set("NCCL_CTA_POLICY", "2");
    Ids ids;
    const Countdown has_copied(1);
    run_processes(2, [&](int rank) {
        WindowGather gather(rank, ids);
        standInPauseEngines(rank == 1);
        gather.enqueue();
        if (rank == 1) {
            has_copied.wait();
            _exit(0);
        }
        await([] { return standInEngineWork().bytes > 0; });
        has_copied.arrive();
        gather.expect_failure("collective 1, allgather(262144 x int32), cannot finish: rank 1");
    });
}

CHECK(a_stall_at_the_copy_engines_names_the_rank_that_never_called) {
    set("NCCL_CTA_POLICY", "2");
    set("OXCCL_TIMEOUT", "0.5");
    Ids ids;
    const Countdown has_failed(1);
    const std::string output = run_processes(2, [&](int rank) {
        WindowGather gather(rank, ids);
        gather.enqueue();
        gather.finish();
        if (rank == 1) return has_failed.wait();
        gather.enqueue();
        gather.expect_failure(
            "rank 0 waits in collective 2, allgather(262144 x int32), for rank 1");
        has_failed.arrive();
    });
    EXPECT(occurrences(output, "never made the call") > 0, output);
}
