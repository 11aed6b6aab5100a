// A put of more blocks than run at once.
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "app.h"

namespace {

constexpr size_t kBytes = 128 << 20;

// Both ranks have it on the same GPU.
struct LongWindow {
    LongWindow(int rank, Ids& ids) : app(2, {rank}), own(app.members[0]) {
        app.init(ids);
        nccl(ncclMemAlloc(reinterpret_cast<void**>(&bytes), kBytes));
        nccl(ncclCommWindowRegister(own.comm, bytes, kBytes, &window, 0));
        if (rank == 0) std::memset(bytes, 1, kBytes);
    }

    static void share_gpu(int rank) { set("OXCCL_TEST_HIP_VISIBLE", rank == 0 ? "0,1" : "1,0"); }

    void put() const {
        nccl(ncclPutSignal(bytes, kBytes, ncclUint8, 1, window, 0, 0, 0, 0, own.comm, own.stream));
    }

    size_t landed() const { return std::count(bytes, bytes + kBytes, 1); }

    App app;
    Member& own;
    char* bytes = nullptr;
    ncclWindow_t window = nullptr;
};

// Holds the kernel at its first read of the source, until `goes_on`.
void hold_readers(char* source, std::atomic<bool>& has_begun, const Countdown& goes_on) {
    static const auto wait = [source, &has_begun, &goes_on] {
        has_begun = true;
        goes_on.wait();
        mprotect(source, kBytes, PROT_READ);
    };
    signal(SIGSEGV, [](int) { wait(); });
    EXPECT(mprotect(source, kBytes, PROT_NONE) == 0);
}

}  // namespace

CHECK(a_long_put_within_a_gpu_lands_whole) {
    Ids ids;
    run_processes(2, [&](int rank) {
        LongWindow::share_gpu(rank);
        LongWindow job(rank, ids);
        ncclWaitSignalDesc_t one = {1, 0, 0, 0};
        rank == 0 ? job.put() : nccl(ncclWaitSignal(1, &one, job.own.comm, job.own.stream));
        job.app.wait();
        EXPECT(job.landed() == kBytes);
        job.app.destroy();
    });
}

CHECK(the_later_blocks_of_a_put_notice_an_abort) {
    Ids ids;
    auto& has_begun = *static_cast<std::atomic<bool>*>(shared_memory(1));
    const Countdown has_aborted(1), has_stopped(2);
    run_processes(2, [&](int rank) {
        LongWindow::share_gpu(rank);
        LongWindow job(rank, ids);
        if (rank == 0) {
            hold_readers(job.bytes, has_begun, has_aborted);
            job.put();
            has_aborted.wait();
            ncclResult_t state = ncclSuccess;
            await([&] { return ncclCommGetAsyncError(job.own.comm, &state) || state; });
            EXPECT(state == ncclRemoteError);
        } else {
            await([&] { return has_begun.load(); });
        }
        nccl(ncclCommAbort(std::exchange(job.own.comm, nullptr)));
        if (rank == 1) has_aborted.arrive();
        HIP(hipStreamSynchronize(job.own.stream));
        has_stopped.arrive_and_wait();
        EXPECT(rank == 0 || job.landed() < kBytes, "the whole put landed");
    });
}
