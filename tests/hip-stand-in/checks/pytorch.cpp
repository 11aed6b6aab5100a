// The calls of PyTorch's ProcessGroupNCCL in a ROCm build, in the order of
// torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp and torch/csrc/cuda/nccl.cpp.
#include <future>
#include <mutex>
#include <thread>

#include "app.h"

namespace {

constexpr int kRanks = 3;

hipEvent_t recorded_on(hipStream_t stream) {
    hipEvent_t event;
    HIP(hipEventCreateWithFlags(&event, hipEventDisableTiming));
    HIP(hipEventRecord(event, stream));
    return event;
}

// Has a communicator, a stream of its own, and a watchdog thread that polls unfinished work.
class ProcessGroup {
public:
    using Create = std::function<ncclResult_t(ncclComm_t*, ncclConfig_t*)>;
    using Call = std::function<ncclResult_t(ncclComm_t, hipStream_t)>;

    ProcessGroup(const Member& member, bool blocks, const Create& create) : member(member) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = blocks;
        const ncclResult_t result = create(&comm, &config);
        await([&] { return __atomic_load_n(&comm, __ATOMIC_ACQUIRE) != nullptr; });
        settle(result == ncclSuccess ? ncclInProgress : result);
        HIP(hipStreamCreateWithFlags(&own_stream, hipStreamNonBlocking));
        // The caching allocator's segments.
        nccl(ncclCommRegister(comm, member.input, 4 * kLarge, &segment));
        watchdog = std::jthread([this](std::stop_token stop) { watch(stop); });
    }

    // `collective`, then `Work::wait`. A call that is not asynchronous runs on the current stream.
    void run(hipStream_t current, bool is_async, const Call& call) {
        const hipStream_t stream = is_async ? own_stream : current;
        hipStreamCaptureStatus capture;
        HIP(hipStreamGetCaptureInfo_v2(current, &capture, nullptr, nullptr, nullptr, nullptr));
        if (is_async) {
            const hipEvent_t inputs_are_ready = recorded_on(current);
            HIP(hipStreamWaitEvent(stream, inputs_are_ready, 0));
            HIP(hipEventDestroy(inputs_are_ready));
        }
        settle(call(comm, stream));
        const hipEvent_t end = recorded_on(stream);
        if (is_async) HIP(hipStreamWaitEvent(current, end, 0));
        if (capture != hipStreamCaptureStatusNone) return HIP(hipEventDestroy(end));
        const std::lock_guard guard(lock);
        unfinished.push_back(end);
    }

    // The watchdog's own query of a call's event would spoil a capture of that call's stream.
    void await_watchdog() {
        await([&] {
            const std::lock_guard guard(lock);
            return unfinished.empty();
        });
    }

    void shutdown() {
        const ncclResult_t result = ncclCommFinalize(comm);
        settle(result == ncclSuccess ? ncclInProgress : result);
        nccl(ncclCommDeregister(comm, segment));
        watchdog = {};
        nccl(ncclCommDestroy(comm));
        release();
    }

    // The abort runs on a new thread, in a group, while Python's thread has a group open too.
    void abort() {
        watchdog = {};
        nccl(ncclGroupStart());
        std::async(std::launch::async, [&] {
            nccl(ncclGroupStart());
            HIP(hipSetDevice(member.rank));
            nccl(ncclCommDeregister(comm, segment));
            nccl(ncclCommAbort(comm));
            nccl(ncclGroupEnd());
            nccl(ncclGroupStart());
            nccl(ncclGroupEnd());
        }).get();
        nccl(ncclGroupEnd());
        release();
    }

    ncclComm_t comm = nullptr;
    // What the watchdog saw.
    std::atomic<ncclResult_t> error = ncclSuccess;

private:
    void settle(ncclResult_t result) const {
        await([&] {
            if (result == ncclInProgress) nccl(ncclCommGetAsyncError(comm, &result));
            return result != ncclInProgress;
        });
        nccl(result);
    }

    void watch(std::stop_token stop) {
        hipStreamCaptureMode mode = hipStreamCaptureModeThreadLocal;
        HIP(hipThreadExchangeStreamCaptureMode(&mode));
        for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
            const std::lock_guard guard(lock);
            std::erase_if(unfinished, [&](hipEvent_t end) {
                ncclResult_t state;
                nccl(ncclCommGetAsyncError(comm, &state));
                if (state != ncclSuccess && state != ncclInProgress) error = state;
                return hipEventQuery(end) == hipSuccess && hipEventDestroy(end) == hipSuccess;
            });
        }
    }

    void release() {
        for (const hipEvent_t end : unfinished) HIP(hipEventDestroy(end));
        HIP(hipStreamDestroy(own_stream));
    }

    const Member& member;
    hipStream_t own_stream = nullptr;
    void* segment = nullptr;
    std::mutex lock;
    std::vector<hipEvent_t> unfinished;
    std::jthread watchdog;
};

ProcessGroup make_world(const Member& own, bool blocks, Ids& ids) {
    const ncclUniqueId id = ids.next(own.rank == 0);
    return {own, blocks, [&](ncclComm_t* comm, ncclConfig_t* config) {
                return ncclCommInitRankConfig(comm, kRanks, id, own.rank, config);
            }};
}

ProcessGroup::Call all_reduce(const Member& own, size_t count) {
    return [&own, count](ncclComm_t comm, hipStream_t stream) {
        return ncclAllReduce(own.input, own.output, count, ncclInt32, ncclSum, comm, stream);
    };
}

int total(int index) { return kRanks * (index + 500 * (kRanks - 1)); }

// The current stream is the NULL stream, as it is unless a program picks another.
void run_eagerly(ProcessGroup& group, const Member& own, bool is_async) {
    constexpr int kPart = kLarge / kRanks;
    const int rank = own.rank;
    const auto run = [&](size_t count, const std::function<int(int)>& wanted,
                         const ProcessGroup::Call& call) {
        HIP(hipMemcpyDtoDAsync(own.output, own.input, 4 * kLarge, nullptr));
        group.run(nullptr, is_async, call);
        HIP(hipStreamSynchronize(nullptr));
        own.expect_output(count, wanted);
    };
    const auto broadcast = [&](ncclComm_t comm, hipStream_t stream) {
        return ncclBcast(own.output, kLarge, ncclInt32, 1, comm, stream);
    };
    const auto all_gather = [&](ncclComm_t comm, hipStream_t stream) {
        return ncclAllGather(own.input, own.output, kPart, ncclInt32, comm, stream);
    };
    const auto reduce_scatter = [&](ncclComm_t comm, hipStream_t stream) {
        return ncclReduceScatter(own.input, own.output, kPart, ncclInt32, ncclSum, comm, stream);
    };
    // Only a ROCm build calls this name.
    const auto all_to_all = [&](ncclComm_t comm, hipStream_t stream) {
        return ncclAllToAll(own.input, own.output, kPart, ncclInt32, comm, stream);
    };
    const int before = (rank + kRanks - 1) % kRanks;
    const auto batch_isend_irecv = [&](ncclComm_t comm, hipStream_t stream) {
        nccl(ncclGroupStart());
        nccl(ncclSend(own.input, kLarge, ncclInt32, (rank + 1) % kRanks, comm, stream));
        nccl(ncclRecv(own.output, kLarge, ncclInt32, before, comm, stream));
        return ncclGroupEnd();
    };
    run(kLarge, [](int at) { return at + 1000; }, broadcast);
    run(kLarge, total, all_reduce(own, kLarge));
    run(kLarge, [](int at) { return at % kPart + at / kPart * 1000; }, all_gather);
    run(kPart, [&](int at) { return total(rank * kPart + at); }, reduce_scatter);
    run(kLarge, [&](int at) { return rank * kPart + at % kPart + at / kPart * 1000; }, all_to_all);
    run(kLarge, [&](int at) { return at + 1000 * before; }, batch_isend_irecv);
}

// `torch.cuda.graph`: it waits for the device, and captures a side stream in the global mode.
void run_in_a_graph(ProcessGroup& group, const Member& own, bool is_async) {
    hipGraph_t graph;
    hipGraphExec_t executable;
    own.clear_output();
    HIP(hipDeviceSynchronize());
    group.await_watchdog();
    HIP(hipStreamBeginCapture(own.side_stream, hipStreamCaptureModeGlobal));
    group.run(own.side_stream, is_async, all_reduce(own, kSmall));
    group.run(own.side_stream, is_async, all_reduce(own, kLarge));
    HIP(hipStreamEndCapture(own.side_stream, &graph));
    HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
    HIP(hipGraphDestroy(graph));
    HIP(hipGraphLaunch(executable, nullptr));
    HIP(hipStreamSynchronize(nullptr));
    own.expect_output(kLarge, total);
    HIP(hipGraphExecDestroy(executable));
}

void train(int rank, bool blocks, Ids& ids) {
    const Member own(rank);
    ProcessGroup world = make_world(own, blocks, ids);
    ProcessGroup child(own, blocks, [&](ncclComm_t* comm, ncclConfig_t* config) {
        return ncclCommSplit(world.comm, 0x7fff'fffe, rank, comm, config);
    });
    for (const bool is_async : {false, true}) {
        for (ProcessGroup* group : {&world, &child}) {
            run_eagerly(*group, own, is_async);
            run_in_a_graph(*group, own, is_async);
        }
    }
    // Groups go in the order of their names, so a parent may go first.
    for (ProcessGroup* group : {&world, &child}) {
        group->shutdown();
        EXPECT(group->error == ncclSuccess);
    }
}

}  // namespace

CHECK(pytorch_trains_and_shuts_down) {
    for (const bool blocks : {true, false}) {
        Ids ids;
        const std::string output = run_processes(kRanks, [&](int rank) {
            train(rank, blocks, ids);
            await_no_leaks(1);
        });
        EXPECT(output.empty(), output);
    }
}

CHECK(pytorchs_watchdog_sees_a_rank_go_and_aborts) {
    Ids ids;
    const Countdown are_ready(kRanks);
    run_processes(kRanks, [&](int rank) {
        {
            const Member own(rank);
            ProcessGroup world = make_world(own, true, ids);
            are_ready.arrive();
            are_ready.wait();
            if (rank == 1) std::_Exit(0);
            world.run(nullptr, true, all_reduce(own, kLarge));
            await([&] { return world.error != ncclSuccess; });
            EXPECT(world.error == ncclRemoteError);
            world.abort();
            HIP(hipDeviceSynchronize());
        }
        await_no_leaks(1);
    });
}
