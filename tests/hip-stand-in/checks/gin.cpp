// Frees beside the application's own kernels, which wait for copies that GIN's proxy makes.
#include <unistd.h>

#include <array>
#include <thread>

#include "footprint.h"

#define OXCCL_HOST_KERNELS
#include <nccl_device.h>

namespace {

constexpr size_t kBytes = 2 << 20;

// A communicator of two ranks, where each of this process's has GIN and a window.
struct GinApp {
    GinApp(const std::vector<int>& own, Ids& ids) : app(2, own) {
        app.init(ids);
        ncclDevCommRequirements_t asked = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
        asked.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
        asked.ginSignalCount = 1;
        app.each([&](Member& it) { nccl(ncclDevCommCreate(it.comm, &asked, &gin[it.rank])); });
        buffers = allocate();
        windows = open(buffers);
    }

    ~GinApp() {
        for (Member& it : app.members) nccl(ncclDevCommDestroy(it.comm, &gin[it.rank]));
        app.destroy();
    }

    // These are by rank.
    using Buffers = std::array<void*, 2>;
    using Windows = std::array<ncclWindow_t, 2>;

    Buffers allocate() {
        Buffers made{};
        for (Member& it : app.members) {
            HIP(hipSetDevice(it.rank));
            nccl(ncclMemAlloc(&made[it.rank], kBytes));
        }
        return made;
    }

    Windows open(const Buffers& on) {
        Windows made{};
        app.each([&](Member& it) {
            nccl(ncclCommWindowRegister(it.comm, on[it.rank], kBytes, &made[it.rank],
                                        NCCL_WIN_COLL_SYMMETRIC));
        });
        return made;
    }

    void close(const Windows& opened) {
        for (Member& it : app.members) nccl(ncclCommWindowDeregister(it.comm, opened[it.rank]));
        // The peer lets go a moment later.
        usleep(20'000);
    }

    // As a kernel of rank 0 would.
    void put() const {
        ncclGin(gin[0], 0).put(ncclTeamWorld(gin[0]), 1, windows[0], 0, windows[0], 0, 1024,
                               ncclGin_SignalInc{0});
    }

    // Rank 1 launches a kernel that waits for that put.
    void launch_wait() {
        awaited = &gin[1];
        HIP(standInEnqueueWait(app.members.back().stream,
                               [] { return gives_up || ncclGin(*awaited, 0).readSignal(0) == 1; }));
    }

    App app;
    ncclDevComm_t gin[2];
    Buffers buffers;
    Windows windows;

    static inline const ncclDevComm_t* awaited;
    static inline std::atomic<bool> gives_up;
};

void expect_bounded_windows(GinApp& job, bool frees_buffers) {
    GinApp::Buffers buffers = job.allocate();
    Footprint before = footprint(job.app), with_one;
    for (int life = 0; life < kLives; ++life) {
        const GinApp::Windows windows = job.open(buffers);
        if (life == 0) with_one = footprint(job.app);
        job.close(windows);
        if (!frees_buffers) continue;
        for (void* buffer : buffers) nccl(ncclMemFree(buffer));
        buffers = job.allocate();
    }
    expect_bounded_growth(job.app, before, with_one);
}

// Rank 1 calls `behind` while its kernel waits for a put, which comes once that call waits too.
std::string run_behind_a_kernel(const std::function<void(GinApp&)>& prepare,
                                const std::function<void()>& behind) {
    Ids ids;
    const Countdown is_waiting(1), has_ended(2);
    return run_processes(2, [&](int rank) {
        GinApp job({rank}, ids);
        prepare(job);
        if (rank == 1) {
            job.launch_wait();
            const std::jthread watcher([&] {
                await([] { return standInDeviceWaits() > 0; });
                is_waiting.arrive();
            });
            behind();
            job.app.wait();
        } else {
            is_waiting.wait();
            job.put();
        }
        has_ended.arrive_and_wait();
    });
}

}  // namespace

CHECK(memory_of_ended_windows_comes_back_beside_gin) {
    use_virtual_memory();
    for (const bool frees_buffers : {true, false}) {
        Ids ids, more_ids;
        run_processes(2, [&](int rank) {
            GinApp job({rank}, ids);
            expect_bounded_windows(job, frees_buffers);
        });
        run_processes(1, [&](int) {
            GinApp job({0, 1}, more_ids);
            expect_bounded_windows(job, frees_buffers);
        });
    }
}

CHECK(a_buffer_can_be_freed_behind_a_kernel_that_waits_for_gin) {
    void* buffer;
    const auto with_peers_pointer = [&](GinApp& job) {
        const int rank = job.app.members[0].rank;
        const GinApp::Buffers buffers = job.allocate();
        const GinApp::Windows windows = job.open(buffers);
        nccl(ncclGetPeerDevicePointer(windows[rank], 0, 1 - rank, &buffer));
        job.close(windows);
        buffer = buffers[rank];
    };
    const auto free = [&] { nccl(ncclMemFree(buffer)); };
    run_behind_a_kernel(with_peers_pointer, free);
    use_virtual_memory();
    run_behind_a_kernel(with_peers_pointer, free);
}

CHECK(windows_can_end_beside_a_kernel_that_waits_for_a_later_put) {
    use_virtual_memory();
    Ids ids;
    const Countdown have_closed(2), has_ended(2);
    const std::string output = run_processes(2, [&](int rank) {
        GinApp job({rank}, ids);
        std::vector<GinApp::Windows> all;
        while (all.size() < 3 * kLives) all.push_back(job.open(job.allocate()));
        if (rank == 1) job.launch_wait();
        for (const GinApp::Windows& windows : all) job.close(windows);
        have_closed.arrive_and_wait();
        rank == 0 ? job.put() : job.app.wait();
        has_ended.arrive_and_wait();
    });
    EXPECT(occurrences(output, "ended windows and communicators stays in use") == 1, output);
}

CHECK(a_registration_beside_gin_spoils_no_capture) {
    use_virtual_memory();
    Ids ids;
    run_processes(2, [&](int rank) {
        GinApp job({rank}, ids);
        const hipStream_t stream = job.app.members[0].stream;
        for (int life = 0; life < 4; ++life) {
            hipGraph_t graph;
            HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
            const GinApp::Windows windows = job.open(job.allocate());
            HIP(hipStreamEndCapture(stream, &graph));
            job.close(windows);
        }
    });
}

CHECK(a_free_that_deadlocks_with_gin_is_named) {
    set("OXCCL_STALL_WARNING", "1");
    void* plain;
    const auto allocate = [&](GinApp&) { HIP(hipMalloc(&plain, kBytes)); };
    const std::string output = run_behind_a_kernel(allocate, [&] {
        const std::jthread later([] { sleep(5), GinApp::gives_up = true; });
        HIP(hipFree(plain));
    });
    EXPECT(occurrences(output, "rank 1: the copy of a put has waited") == 1, output);
}
