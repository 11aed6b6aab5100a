// The library among the application's streams and errors.
#include <cstdlib>
#include <utility>

#include "app.h"

// Rank 0 issues everything before the others issue anything, so its one queue is full meanwhile.
CHECK(three_communicators_on_three_streams_share_one_hardware_queue) {
    setenv("OXCCL_TEST_HIP_QUEUES", "1", 1);
    Ids ids;
    const Countdown has_issued(1);
    run_processes(3, [&](int rank) {
        std::deque<App> apps;
        for (int index = 0; index < 3; ++index) apps.emplace_back(3, std::vector{rank}).init(ids);
        if (rank != 0) has_issued.wait();
        for (const size_t count : {kSmall, kLarge, kSmall, kLarge}) {
            for (const int index : {2, 0, 1}) apps[index].enqueue_sum(count);
        }
        // The queue is really shared: an idle stream's work is stuck behind the first call.
        if (rank == 0) {
            const Member& own = apps[0].members[0];
            hipEvent_t event;
            HIP(hipEventCreateWithFlags(&event, 0));
            HIP(hipEventRecord(event, own.side_stream));
            EXPECT(hipEventQuery(event) == hipErrorNotReady);
        }
        if (rank == 0) has_issued.arrive();
        for (App& app : apps) app.finish_sum(kLarge);
        for (App& app : apps) app.destroy();
    });
}

// With one hardware queue for each priority, any stream of those two would be stuck.
CHECK(init_does_not_queue_behind_a_receive) {
    set("OXCCL_TEST_HIP_QUEUES", "1");
    for (const int priority : {0, -1}) {
        Ids ids;
        run_processes(2, [&](int rank) {
            App waiting(2, {rank}), late(2, {rank});
            Member& own = waiting.members[0];
            waiting.init(ids);
            HIP(hipStreamDestroy(own.stream));
            HIP(hipStreamCreateWithPriority(&own.stream, hipStreamNonBlocking, priority));
            if (rank == 1) receive(own);
            late.init(ids);
            if (rank == 0) send(own);
            waiting.wait();
            late.sum_both_sizes();
        });
    }
}

CHECK(launches_record_no_event_and_flush_no_cache) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank}), other(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        other.init(ids);
        for (int round = 0; round < 4; ++round) {
            app.sum_both_sizes();
            nccl(ncclGroupStart());
            app.enqueue_sum(kSmall);
            nccl(ncclAllReduce(own.input, other.members[0].output, 1, ncclInt32, ncclSum,
                               other.members[0].comm, own.stream));
            nccl(ncclGroupEnd());
            app.finish_sum(kSmall);
            HIP(hipStreamSynchronize(own.stream));
            std::swap(own.stream, own.side_stream);
        }
        EXPECT(standInCostlyRecords() == 0, std::to_string(standInCostlyRecords()));
        // After a wait of the library's own, the application may copy on any stream.
        app.enqueue_sum(kSmall);
        EXPECT(standInHasDirtyCaches());
        nccl(ncclCommFinalize(own.comm));
        EXPECT(!standInHasDirtyCaches());
    });
}

// HIP refuses to wait for an event whose stream has begun a capture since the event was recorded.
CHECK(an_eager_call_works_while_the_last_calls_stream_is_captured) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& member = app.members[0];
        app.init(ids);
        app.sum_both_sizes();
        HIP(hipStreamSynchronize(member.stream));

        hipGraph_t graph;
        std::swap(member.stream, member.side_stream);
        HIP(hipStreamBeginCapture(member.side_stream, hipStreamCaptureModeRelaxed));
        EXPECT(ncclAllReduce(member.input, member.output, kSmall, ncclInt32, ncclSum, member.comm,
                             member.stream) == ncclSuccess);
        HIP(hipStreamEndCapture(member.side_stream, &graph));
        app.finish_sum(kSmall);
        app.destroy();
    });
}

CHECK(a_released_communicator_spoils_no_capture) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        app.sum_both_sizes();
        const hipStream_t stream = app.members[0].side_stream;
        hipGraph_t graph;
        HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
        app.destroy();
        const std::string left = "2 allocations, 1 graphs, 1 modules, 3 streams";
        await([&] { return standInLiveObjects() == left; }, standInLiveObjects);
        HIP(hipStreamEndCapture(stream, &graph));
    });
}

// Rank 1 holds back, so rank 0's replay still waits when the eager call is made.
CHECK(an_eager_call_follows_a_replay_though_the_last_eager_stream_is_gone) {
    Ids ids;
    const Countdown has_issued(1);
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        hipGraph_t graph;
        hipGraphExec_t executable;
        HIP(hipStreamBeginCapture(own.stream, hipStreamCaptureModeGlobal));
        app.enqueue_sum(kLarge);
        HIP(hipStreamEndCapture(own.stream, &graph));
        HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
        app.sum_both_sizes();
        HIP(hipStreamDestroy(own.stream));
        HIP(hipStreamCreateWithFlags(&own.stream, hipStreamNonBlocking));

        if (rank == 1) has_issued.wait();
        HIP(hipGraphLaunch(executable, own.side_stream));
        // It reads what the replay writes.
        nccl(ncclAllReduce(own.output + kLarge - 1, own.input, 1, ncclInt32, ncclSum, own.comm,
                           own.stream));
        if (rank == 0) has_issued.arrive();
        app.wait();
        int sum = 0;
        HIP(hipMemcpyDtoHAsync(&sum, own.input, sizeof sum, own.stream));
        EXPECT(sum == 4 * (kLarge - 1 + 500));
    });
}

CHECK(the_applications_last_error_survives_our_calls) {
    // So that probes of ours fail.
    setenv("OXCCL_TEST_HIP_REFUSE_IPC", "1", 1);
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& own = app.members[0];
        EXPECT(hipSetDevice(-1) == hipErrorInvalidDevice);
        EXPECT(ncclCommInitRank(&own.comm, 2, ids.next(rank == 0), rank) == ncclSuccess);
        const auto sum_on = [&](hipStream_t stream) {
            EXPECT(ncclAllReduce(own.input, own.output, kSmall, ncclInt32, ncclSum, own.comm,
                                 stream) == ncclSuccess);
        };
        // HIP would refuse a wait for an event that had been recorded after the first call.
        hipGraph_t graph;
        sum_on(own.side_stream);
        HIP(hipStreamBeginCapture(own.side_stream, hipStreamCaptureModeRelaxed));
        sum_on(own.stream);
        HIP(hipStreamEndCapture(own.side_stream, &graph));
        EXPECT(hipGetLastError() == hipErrorInvalidDevice);
        app.finish_sum(kSmall);
        app.destroy();
    });
}

CHECK(a_failed_call_holds_its_stream_until_abort) {
    Ids ids;
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        app.enqueue_sum(kSmall + rank);
        ncclResult_t state = ncclSuccess;
        await([&] { return ncclCommGetAsyncError(own.comm, &state), state != ncclSuccess; });
        EXPECT(hipStreamQuery(own.stream) == hipErrorNotReady);
        nccl(ncclCommAbort(std::exchange(own.comm, nullptr)));
        HIP(hipStreamSynchronize(own.stream));
    });
}
