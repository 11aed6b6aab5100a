// What a profiler plugin sees of streams and graphs, and `oxccl bench` with several ranks a
// process.
#include <cstdlib>
#include <sstream>

#include "app.h"

namespace {

// Rank 0's kernel events, as their calls' names, sequence numbers and counts.
std::string kernels_in(const std::string& output) {
    std::istringstream lines(output);
    std::string all, line;
    while (std::getline(lines, line)) {
        if (!line.starts_with("kernel 0: ")) continue;
        EXPECT(!line.ends_with("; 0 ticks"), line);
        all += line.substr(10, line.find(" x ") - 10) + ", ";
    }
    return all;
}

std::string run_profiled(
    const std::function<
        void(App&, const std::function<hipGraphExec_t(const std::function<void()>&)>&)>& body) {
    set("NCCL_PROFILER_PLUGIN", "test");
    Ids ids;
    return run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        std::vector<hipGraphExec_t> executables;
        body(app, [&](const std::function<void()>& enqueue) {
            hipGraph_t graph;
            HIP(hipStreamBeginCapture(app.members[0].stream, hipStreamCaptureModeGlobal));
            enqueue();
            HIP(hipStreamEndCapture(app.members[0].stream, &graph));
            HIP(hipGraphInstantiateWithFlags(&executables.emplace_back(), graph, 0));
            HIP(hipGraphDestroy(graph));
            return executables.back();
        });
        app.wait();
        for (hipGraphExec_t executable : executables) HIP(hipGraphExecDestroy(executable));
        app.destroy();
    });
}

}  // namespace

CHECK(a_profiler_sees_each_replay_and_eager_call_in_the_order_in_which_they_ran) {
    const std::string output = run_profiled([](App& app, auto capture) {
        const hipStream_t stream = app.members[0].stream;
        app.enqueue_sum(1);
        const hipGraphExec_t pair = capture([&] { app.enqueue_sum(2), app.enqueue_sum(kLarge); });
        const hipGraphExec_t single = capture([&] { app.enqueue_sum(3); });
        capture([&] { app.enqueue_sum(4); });
        HIP(hipGraphLaunch(single, stream));
        HIP(hipGraphLaunch(pair, stream));
        app.enqueue_sum(5);
        HIP(hipGraphLaunch(pair, stream));
    });
    EXPECT(kernels_in(output) ==
               "AllReduce #0 1, AllReduce #1 3, AllReduce #2 2, AllReduce #3 98304, "
               "AllReduce #4 5, AllReduce #5 2, AllReduce #6 98304, ",
           output);
    EXPECT(
        occurrences(output, "event 0: CollApi") == 6 && occurrences(output, "root 0 captured") == 8,
        output);
}

CHECK(a_profiler_sees_replayed_sends_and_receives) {
    const std::string output = run_profiled([](App& app, auto capture) {
        const Member& own = app.members[0];
        const auto exchange = [&](size_t count) {
            nccl(ncclGroupStart());
            nccl(ncclSend(own.input, count, ncclInt32, 1 - own.rank, own.comm, own.stream));
            nccl(ncclRecv(own.output, count, ncclInt32, 1 - own.rank, own.comm, own.stream));
            nccl(ncclGroupEnd());
        };
        const hipGraphExec_t graph = capture([&] { exchange(2); });
        HIP(hipGraphLaunch(graph, own.stream));
        exchange(kLarge);
        HIP(hipGraphLaunch(graph, own.stream));
    });
    EXPECT(kernels_in(output) == "Send 2, Recv 2, Send 98304, Recv 98304, Send 2, Recv 2, ",
           output);
}

CHECK(the_benchmark_replays_graphs_with_several_ranks_in_a_process) {
    run_supervisors(1, [](int) {
        const std::string command = std::string(getenv("OXCCL_TEST_COMMAND")) +
                                    " bench -g 2 -t 2 -G 1 -n 2 -w 1 --repeats 1 -T 60 --sizes 1K "
                                    "--collective all_reduce,alltoallv";
        EXPECT(std::system(command.c_str()) == 0);
    });
}
