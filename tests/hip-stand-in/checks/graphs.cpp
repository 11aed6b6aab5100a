// What the library's launches do to the application's graphs and captures.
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
