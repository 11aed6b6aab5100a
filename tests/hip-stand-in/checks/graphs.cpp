// What the library's launches do to the application's graphs and captures.
#include <signal.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "app.h"

namespace {

hipGraph_t capture(hipStream_t stream, const std::function<void()>& enqueue) {
    hipGraph_t graph;
    HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    enqueue();
    HIP(hipStreamEndCapture(stream, &graph));
    return graph;
}

void replay(hipGraph_t graph, hipStream_t stream) {
    hipGraphExec_t executable;
    HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
    HIP(hipGraphLaunch(executable, stream));
    HIP(hipGraphExecDestroy(executable));
}

// Sums the first element of the member's input in place.
void double_first(const Member& member, ncclComm_t comm, hipStream_t stream) {
    nccl(ncclAllReduce(member.input, member.input, 1, ncclInt32, ncclSum, comm, stream));
}

void copy_first(const Member& member, int to, hipStream_t stream) {
    HIP(hipMemcpyDtoDAsync(member.output + to, member.input, sizeof(int), stream));
}

// An allocation that is large enough to share, with a sum over its start that needs no staging.
struct SharedSum {
    static constexpr size_t kCount = 1 << 20, kBytes = 4 * kCount;

    // At `address`, if that is given.
    explicit SharedSum(App& app, void* address = nullptr) : app(app), own(app.members[0]) {
        if (address) standInReuseAddress(address);
        HIP(hipMalloc(&buffer, kBytes));
    }

    void enqueue() const {
        nccl(ncclAllReduce(buffer, buffer, kCount, ncclInt32, ncclSum, own.comm, own.stream));
    }

    hipGraph_t captured() const {
        return capture(own.stream, [&] { enqueue(); });
    }

    // `run` must sum once on two ranks. No two checks have the same values.
    void check(const std::function<void()>& run) const {
        static int salt = 0;
        std::vector<int> values(kCount, ++salt + own.rank);
        HIP(hipMemcpyHtoDAsync(buffer, values.data(), kBytes, own.stream));
        run();
        app.wait();
        HIP(hipMemcpyDtoHAsync(values.data(), buffer, kBytes, own.stream));
        app.wait();
        EXPECT(values == std::vector<int>(kCount, 2 * salt + 1), "the sum is wrong");
    }

    void check(hipGraph_t graph) const {
        check([&] { replay(graph, own.stream); });
    }

    App& app;
    const Member& own;
    void* buffer;
};

void pause_process(pid_t process) {
    kill(process, SIGSTOP);
    await([&] {
        std::string line;
        std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
        return occurrences(line, ") T ") > 0;
    });
}

void await_mappings(long count) {
    await([&] { return live_count("IPC mappings") == count; }, standInLiveObjects);
}

void expect_direct_calls(const std::string& output, int count) {
    EXPECT(occurrences(output, " " + std::to_string(count) + " with no staging") == 2, output);
}

}  // namespace

CHECK(a_linear_capture_stays_linear_and_grows_by_a_constant) {
    constexpr int kCalls = 9;
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        const Member& own = app.members[0];
        app.init(ids);
        other.init(ids);
        for (const int communicators : {1, 2}) {
            const int first = rank == 0;
            HIP(hipMemcpyHtoDAsync(own.input, &first, sizeof first, own.stream));
            const hipGraph_t graph = capture(own.stream, [&] {
                own.clear_output();
                for (int call = 0; call < kCalls; ++call) {
                    const App& used = call % communicators ? other : app;
                    double_first(own, used.members[0].comm, own.stream);
                    // Some calls follow each other directly.
                    if (call % 3 == 2) copy_first(own, call / 3, own.stream);
                }
            });
            const StandInGraphShape shape = standInGraphShape(graph);
            EXPECT(shape.is_linear);
            EXPECT(shape.event_nodes == 3 * communicators, std::to_string(shape.event_nodes));
            EXPECT(shape.work_nodes == 4 + kCalls + communicators);
            replay(graph, own.stream);
            own.expect_output(3, [](int index) { return 4 << 3 * index; });
        }
        EXPECT(standInCostlyRecords() == 0);
    });
}

CHECK(a_captured_group_of_two_communicators_stays_linear_and_orders_both) {
    Ids ids;
    const Countdown has_issued(1);
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        const Member &own = app.members[0], &second = other.members[0];
        app.init(ids);
        other.init(ids);
        app.wait(), other.wait();
        const hipGraph_t graph = capture(own.stream, [&] {
            for (int round = 0; round < 2; ++round) {
                double_first(second, second.comm, own.stream);
                nccl(ncclGroupStart());
                double_first(own, own.comm, own.stream);
                double_first(second, second.comm, own.stream);
                nccl(ncclGroupEnd());
            }
        });
        EXPECT(standInGraphShape(graph).is_linear);
        if (rank == 1) has_issued.wait();
        replay(graph, own.side_stream);
        for (const Member* member : {&own, &second}) {
            double_first(*member, member->comm, member->stream);
            copy_first(*member, 0, member->stream);
        }
        if (rank == 0) has_issued.arrive();
        own.expect_output(1, [](int) { return 4000; });
        second.expect_output(1, [](int) { return 16000; });
    });
}

// The stand-in runs the newest node first, so the copy overtakes the second call if it may.
CHECK(work_that_follows_one_captured_call_does_not_wait_for_the_next) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        const Member& own = app.members[0];
        app.init(ids);
        hipEvent_t event;
        HIP(hipEventCreateWithFlags(&event, 0));
        const hipGraph_t graph = capture(own.stream, [&] {
            double_first(own, own.comm, own.stream);
            HIP(hipEventRecord(event, own.stream));
            double_first(own, own.comm, own.stream);
            HIP(hipStreamWaitEvent(own.side_stream, event, 0));
            copy_first(own, 0, own.side_stream);
            HIP(hipEventRecord(event, own.side_stream));
            HIP(hipStreamWaitEvent(own.stream, event, 0));
            copy_first(own, 1, own.stream);
        });
        replay(graph, own.stream);
        own.expect_output(2, [](int index) { return 1000 << index; });
    });
}

// The reaper and the application's thread both ask whether the last call has ended.
CHECK(a_capture_on_the_last_calls_stream_survives_the_librarys_queries) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        const long allocations = live_count("allocations");
        other.init(ids);
        app.sum_both_sizes();
        capture(own.stream, [&] {
            other.destroy();
            await([&] { return live_count("allocations") == allocations; }, standInLiveObjects);
            double_first(own, own.comm, own.side_stream);
            nccl(ncclCommFinalize(own.comm));
        });
    });
}

CHECK(memory_is_freed_beside_a_live_graph_without_a_query_of_its_event) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        const Member& own = app.members[0];
        app.init(ids);
        const long allocations = live_count("allocations");
        other.init(ids);
        hipGraphExec_t executable;
        const hipGraph_t graph = capture(own.stream, [&] { app.enqueue_sum(kSmall); });
        HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
        HIP(hipGraphLaunch(executable, own.stream));
        other.destroy();
        await([&] { return live_count("allocations") == allocations; }, standInLiveObjects);
        app.finish_sum(kSmall);
    });
}

CHECK(new_memory_at_a_registered_address_is_not_taken_for_the_old) {
    set("NCCL_DEBUG", "INFO");
    Ids ids;
    const Countdown has_captured(2), has_unmapped(2);
    const std::string output = run_processes(2, [&](int rank) {
        {
            App app(2, {rank});
            app.init(ids);
            const long before = live_count("IPC mappings");
            const SharedSum first(app);
            const hipGraph_t first_graph = first.captured();
            first.check(first_graph);
            HIP(hipGraphDestroy(first_graph));
            HIP(hipFree(first.buffer));

            const SharedSum second(app, first.buffer);
            const hipGraph_t second_graph = second.captured();
            has_captured.arrive_and_wait();
            second.check(second_graph);
            HIP(hipFree(second.buffer));

            // Its address is still mapped for the second graph, so it is staged.
            const SharedSum third(app, first.buffer);
            const hipGraph_t third_graph = third.captured();
            third.check(third_graph);
            for (const hipGraph_t graph : {second_graph, third_graph}) HIP(hipGraphDestroy(graph));
            await_mappings(before);
            has_unmapped.arrive_and_wait();
            HIP(hipFree(third.buffer));

            const SharedSum by_hand(app, first.buffer);
            void* handle;
            nccl(ncclCommRegister(by_hand.own.comm, by_hand.buffer, SharedSum::kBytes, &handle));
            by_hand.check([&] { by_hand.enqueue(); });
            HIP(hipFree(by_hand.buffer));
            const SharedSum last(app, first.buffer);
            last.check([&] { last.enqueue(); });
            HIP(hipFree(last.buffer));
            app.destroy();
        }
        await_no_leaks(1);
    });
    expect_direct_calls(output, 3);
}

CHECK(replays_fail_soon_after_their_buffer_was_replaced) {
    Ids ids;
    const Countdown has_failed(1);
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        SharedSum sum(app);
        const hipGraph_t graph = sum.captured();
        sum.check(graph);
        if (rank == 0) {
            HIP(hipFree(sum.buffer));
            standInReuseAddress(sum.buffer);
            HIP(hipMalloc(&sum.buffer, SharedSum::kBytes));
        }
        try {
            for (;; usleep(20'000)) {
                replay(graph, sum.own.stream);
                app.wait();
            }
        } catch (const Failure& failure) {
            EXPECT(failure.result == (rank == 0 ? ncclInvalidUsage : ncclRemoteError) &&
                       occurrences(failure.message, "a graph was replayed after its buffer"),
                   failure.message);
        }
        if (rank == 1) has_failed.arrive();
        has_failed.wait();
        nccl(ncclCommAbort(std::exchange(app.members[0].comm, nullptr)));
    });
}

// Its successor makes the very same call, first from a graph and then eagerly.
CHECK(a_graph_whose_buffer_was_freed_fails_nobody_while_it_is_not_replayed) {
    for (const bool is_captured : {true, false}) {
        Ids ids;
        run_processes(2, [&](int rank) {
            App app(2, {rank});
            app.init(ids);
            const SharedSum first(app), second(app);
            first.check(first.captured());
            HIP(hipFree(first.buffer));
            const hipGraph_t graph = is_captured ? second.captured() : nullptr;
            void* handle;
            nccl(ncclCommRegister(second.own.comm, second.buffer, SharedSum::kBytes, &handle));
            // The library looks two or three times meanwhile.
            for (int round = 0; round < 10; ++round, usleep(100'000)) {
                is_captured ? second.check(graph) : second.check([&] { second.enqueue(); });
            }
        });
    }
}

CHECK(an_updated_executable_keeps_its_buffers_mapped_until_they_are_freed) {
    set("NCCL_DEBUG", "INFO");
    Ids ids;
    const Countdown has_counted(2), is_done(2);
    const std::string output = run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        const long before = live_count("IPC mappings");
        const SharedSum first(app), second(app);
        const hipGraph_t graphs[] = {first.captured(), second.captured()};
        hipGraphExec_t executable;
        hipGraphNode_t culprit;
        int outcome;
        HIP(hipGraphInstantiateWithFlags(&executable, graphs[0], 0));
        HIP(hipGraphExecUpdate(executable, graphs[1], &culprit, &outcome));
        for (const hipGraph_t graph : graphs) HIP(hipGraphDestroy(graph));
        // Time for the library to unmap whatever it thinks is no longer needed.
        usleep(100'000);
        second.check([&] { HIP(hipGraphLaunch(executable, second.own.stream)); });
        HIP(hipFree(second.buffer));
        await_mappings(before + 1);
        has_counted.arrive_and_wait();
        HIP(hipGraphExecDestroy(executable));
        await_mappings(before);
        is_done.arrive_and_wait();
        app.destroy();
    });
    expect_direct_calls(output, 1);
}

CHECK(communicators_open_a_handle_once_between_them) {
    Ids ids;
    const Countdown has_captured(2), has_counted(2);
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        app.init(ids);
        other.init(ids);
        const long before = live_count("IPC mappings");
        const SharedSum sum(app);
        const hipGraph_t graph = sum.captured();
        void* handle;
        nccl(ncclCommRegister(other.members[0].comm, sum.buffer, SharedSum::kBytes, &handle));
        has_captured.arrive_and_wait();
        EXPECT(live_count("IPC mappings") == before + 1, standInLiveObjects());
        nccl(ncclCommDeregister(other.members[0].comm, handle));
        usleep(100'000);
        sum.check(graph);
        has_counted.arrive_and_wait();
    });
}

// The first call waits for the peer, and the others do not.
CHECK(a_capture_goes_on_without_a_peer_that_does_not_answer) {
    set("NCCL_DEBUG", "INFO");
    Ids ids;
    const Countdown is_ready(2);
    auto& peer = *static_cast<std::atomic<pid_t>*>(shared_memory(sizeof(pid_t)));
    const std::string output = run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        const SharedSum sum(app);
        hipGraph_t graph = rank == 1 ? sum.captured() : nullptr;
        if (rank == 1) peer = getpid();
        is_ready.arrive_and_wait();
        if (rank == 0) {
            pause_process(peer);
            // A second for each call would count as a hang.
            const hipGraph_t many = capture(sum.own.stream, [&] {
                for (int call = 0; call < 300; ++call) sum.enqueue();
            });
            graph = sum.captured();
            kill(peer, SIGCONT);
            HIP(hipGraphDestroy(many));
        }
        sum.check(graph);
        app.destroy();
    });
    expect_direct_calls(output, 0);
}
