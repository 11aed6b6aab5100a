// What a call holds of the GPU while it only waits for a peer.
#include <unistd.h>

#include <numeric>
#include <utility>

#include "app.h"

namespace {

// A message from rank 0 to rank 1 that takes several blocks, and that two move soon enough.
struct LongMessage {
    static constexpr size_t kCount = 1 << 20, kBytes = 4 * kCount;

    LongMessage(int rank, Ids& ids) : app(2, {rank}), own(app.members[0]), values(kCount) {
        app.init(ids);
        HIP(hipMalloc(&buffer, kBytes));
    }

    void enqueue() const {
        nccl(own.rank == 0 ? ncclSend(buffer, kCount, ncclInt32, 1, own.comm, own.stream)
                           : ncclRecv(buffer, kCount, ncclInt32, 0, own.comm, own.stream));
    }

    void prepare(int first) {
        std::iota(values.begin(), values.end(), first);
        if (own.rank == 0) HIP(hipMemcpyHtoDAsync(buffer, values.data(), kBytes, own.stream));
    }

    void finish() {
        app.wait();
        std::vector<int> got(kCount);
        HIP(hipMemcpyDtoHAsync(got.data(), buffer, kBytes, own.stream));
        EXPECT(got == values, "the message is wrong");
    }

    App app;
    Member& own;
    std::vector<int> values;
    void* buffer = nullptr;
};

// The others start too, and end once they have polled for a while.
void await_few_blocks() {
    const auto count = [] { return std::to_string(standInRunningBlocks()) + " blocks run"; };
    await([] { return standInRunningBlocks() > 0; }, count);
    usleep(100'000);
    await([] { return standInRunningBlocks() == 1 || standInRunningBlocks() == 2; }, count);
}

}  // namespace

CHECK(a_lone_receive_holds_at_most_two_blocks_until_its_sender_comes) {
    set("NCCL_MIN_CTAS", "8");
    Ids ids;
    const Countdown has_waited[] = {Countdown(2), Countdown(2)}, has_counted(2);
    run_processes(2, [&](int rank) {
        LongMessage message(rank, ids);
        const hipStream_t stream = message.own.stream;
        hipGraph_t graph;
        hipGraphExec_t executable;
        HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
        message.enqueue();
        HIP(hipStreamEndCapture(stream, &graph));
        HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
        for (const int is_replay : {0, 1}) {
            message.prepare(1 + is_replay);
            if (rank == 0) has_waited[is_replay].arrive_and_wait();
            is_replay ? HIP(hipGraphLaunch(executable, stream)) : message.enqueue();
            if (rank == 1) {
                await_few_blocks();
                has_waited[is_replay].arrive();
            }
            message.finish();
        }
        // The sender comes first, twice in a row.
        message.prepare(3);
        if (rank == 1) usleep(100'000);
        message.enqueue();
        message.enqueue();
        message.finish();
        expect_totals("sendrecv", 4, 4 * LongMessage::kBytes);
        has_counted.arrive_and_wait();
    });
}

CHECK(a_lone_receive_names_a_sender_that_dies_and_an_abort_frees_its_stream) {
    set("NCCL_MIN_CTAS", "8");
    Ids ids;
    const Countdown is_waiting(1);
    run_processes(2, [&](int rank) {
        LongMessage message(rank, ids);
        if (rank == 0) {
            is_waiting.wait();
            _exit(0);
        }
        message.enqueue();
        await_few_blocks();
        is_waiting.arrive();
        try {
            message.app.wait();
            EXPECT(false, "the receive succeeded");
        } catch (const Failure& failure) {
            EXPECT(failure.result == ncclRemoteError &&
                       occurrences(failure.message, "cannot finish: rank 0"),
                   failure.message);
        }
        EXPECT(standInRunningBlocks() > 0, "the stream went on");
        nccl(ncclCommAbort(std::exchange(message.own.comm, nullptr)));
        HIP(hipStreamSynchronize(message.own.stream));
    });
}
