#include "life_cycle.h"

#include <map>
#include <utility>

namespace {

// Runs a function at the end of a scope.
struct Finally {
    ~Finally() { body(); }
    std::function<void()> body;
};

void pass_round_the_ring(App& app) {
    const auto before = [&](const Member& member) {
        return (member.rank + app.ranks - 1) % app.ranks;
    };
    app.each([&](Member& member) {
        const int after = (member.rank + 1) % app.ranks;
        nccl(ncclGroupStart());
        ncclSend(member.input, kLarge, ncclInt32, after, member.comm, member.stream);
        ncclRecv(member.output, kLarge, ncclInt32, before(member), member.comm, member.stream);
        nccl(ncclGroupEnd());
    });
    app.wait();
    for (const Member& member : app.members) {
        member.expect_output(kLarge, [&](int index) { return index + 1000 * before(member); });
    }
}

// Too many for a kernel's arguments, and on two streams.
void sum_in_a_huge_group(App& app) {
    app.each([](Member& member) {
        const hipStream_t side = member.side_stream;
        nccl(ncclGroupStart());
        for (size_t at = 0; at < kSmall; ++at) {
            ncclAllReduce(member.input + at, member.output + at, 1, ncclInt32, ncclSum, member.comm,
                          at % 2 ? side : member.stream);
        }
        nccl(ncclGroupEnd());
    });
    app.finish_sum(kSmall);
}

void capture_and_replay(App& app) {
    std::map<int, hipGraph_t> graphs;
    std::map<int, hipGraphExec_t> executables;
    const Finally destroy_graphs{[&] {
        for (const auto& [rank, executable] : executables) HIP(hipGraphExecDestroy(executable));
        for (const auto& [rank, graph] : graphs) HIP(hipGraphDestroy(graph));
    }};
    {
        for (const Member& member : app.members) {
            HIP(hipStreamBeginCapture(member.stream, hipStreamCaptureModeGlobal));
        }
        const Finally end_captures{[&] {
            for (const Member& member : app.members) {
                HIP(hipStreamEndCapture(member.stream, &graphs[member.rank]));
            }
        }};
        app.enqueue_sum(kSmall);
        app.enqueue_sum(kLarge);
    }
    for (const Member& member : app.members) {
        HIP(hipGraphInstantiateWithFlags(&executables[member.rank], graphs[member.rank], 0));
        HIP(hipGraphLaunch(executables[member.rank], member.stream));
    }
    app.finish_sum(kLarge);
}

void register_a_window(App& app) {
    constexpr size_t kBytes = 1 << 20;
    std::map<int, void*> buffers;
    std::map<int, ncclWindow_t> windows;
    const Finally free_buffers{[&] {
        for (const auto& [rank, buffer] : buffers) nccl(ncclMemFree(buffer));
    }};
    for (const Member& member : app.members) {
        HIP(hipSetDevice(member.rank));
        nccl(ncclMemAlloc(&buffers[member.rank], kBytes));
    }
    app.each([&](Member& member) {
        nccl(ncclCommWindowRegister(member.comm, buffers[member.rank], kBytes,
                                    &windows[member.rank], NCCL_WIN_COLL_SYMMETRIC));
    });
    for (const Member& member : app.members) {
        if (windows[member.rank]) nccl(ncclCommWindowDeregister(member.comm, windows[member.rank]));
    }
}

void split_and_sum(App& app, const std::vector<int>& own) {
    App child(app.ranks, own);
    size_t index = 0;
    app.each([&](Member& member) {
        nccl(ncclCommSplit(member.comm, 0, member.rank, &child.members[index++].comm, nullptr));
    });
    child.sum_both_sizes();
    child.destroy();
}

}  // namespace

void run_life_cycle(int ranks, const std::vector<int>& own, Ids& ids) {
    App app(ranks, own);
    app.init(ids);
    app.sum_both_sizes();
    pass_round_the_ring(app);
    sum_in_a_huge_group(app);
    capture_and_replay(app);
    register_a_window(app);
    split_and_sum(app, own);
    app.destroy();
}
