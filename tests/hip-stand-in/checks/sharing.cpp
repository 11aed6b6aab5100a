// Registered buffers and windows: how peers map them, and that doing so holds up no stream.
#include <unistd.h>

#include <optional>

#include "app.h"

// Of the device API, whose header we lack.
extern "C" ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t offset, int peer, void** out);

namespace {

constexpr size_t kBufferBytes = 1 << 20;

// Direct calls use a window's mappings, so a peer keeps one for as long as its owner needs it.
// `own` is how many a rank makes of its own buffer.
void expect_one_mapping_of_a_window(const std::string& kind, long own) {
    constexpr size_t kCount = 1 << 20, kBytes = 4 * kCount;
    Ids ids;
    const Countdown has_counted(2);
    run_processes(2, [&](int rank) {
        {
            App app(2, {rank});
            app.init(ids);
            const Member& member = app.members[0];
            const auto sum_in = [&](void* buffer) {
                std::vector<int> values(kCount, 1 + rank);
                HIP(hipMemcpyHtoDAsync(buffer, values.data(), kBytes, member.stream));
                nccl(ncclAllReduce(buffer, buffer, kCount, ncclInt32, ncclSum, member.comm,
                                   member.stream));
                app.wait();
                HIP(hipMemcpyDtoHAsync(values.data(), buffer, kBytes, member.stream));
                app.wait();
                EXPECT(values == std::vector<int>(kCount, 3), "the sum is wrong");
            };
            void *buffer, *other, *handle;
            nccl(ncclMemAlloc(&buffer, kBytes));
            nccl(ncclMemAlloc(&other, kBytes));
            nccl(ncclCommRegister(member.comm, other, kBytes, &handle));
            sum_in(other);
            const long before = live_count(kind);
            ncclWindow_t window;
            nccl(ncclCommWindowRegister(member.comm, buffer, kBytes, &window, 0));
            sum_in(buffer);
            EXPECT(live_count(kind) == before + 1 + own, standInLiveObjects());
            if (rank == 1) nccl(ncclCommWindowDeregister(member.comm, window));
            if (rank == 1) {
                await([&] { return live_count(kind) == before + 1; }, standInLiveObjects);
            }
            sum_in(rank == 0 ? buffer : other);
            if (rank == 0) nccl(ncclCommWindowDeregister(member.comm, window));
            await([&] { return live_count(kind) == before; }, standInLiveObjects);
            // A free here would take one more mapping from a peer that is still counting.
            has_counted.arrive_and_wait();
            nccl(ncclMemFree(buffer));
            nccl(ncclMemFree(other));
            app.destroy();
        }
        await_no_leaks(1);
    });
}

// Two streams that are ordered with the NULL stream. The first becomes the member's.
hipStream_t use_blocking_streams(Member& member) {
    hipStream_t other;
    HIP(hipStreamDestroy(member.stream));
    HIP(hipStreamCreateWithFlags(&member.stream, 0));
    HIP(hipStreamCreateWithFlags(&other, 0));
    return other;
}

// Gives the library's threads the time to do harm first.
void expect_progress_on(hipStream_t stream, const Member& member) {
    usleep(300'000);
    HIP(hipMemsetD8Async(member.input, 0, 4, stream));
    await([&] { return hipStreamQuery(stream) == hipSuccess; },
          [] { return "work that depends on nothing is held up"; });
}

void register_and_deregister_beside_a_receive() {
    set("OXCCL_TEST_HIP_QUEUES", "16");
    Ids ids;
    const Countdown is_waiting(2), has_registered(2), has_run(2), has_deregistered(2), is_done(2);
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        const hipStream_t unrelated = use_blocking_streams(own);
        void *buffer, *handle = nullptr;
        nccl(ncclMemAlloc(&buffer, kBufferBytes));
        if (rank == 1) receive(own);
        is_waiting.arrive_and_wait();
        if (rank == 0) nccl(ncclCommRegister(own.comm, buffer, kBufferBytes, &handle));
        has_registered.arrive_and_wait();
        expect_progress_on(unrelated, own);
        has_run.arrive_and_wait();
        nccl(ncclCommDeregister(own.comm, handle));
        has_deregistered.arrive_and_wait();
        expect_progress_on(unrelated, own);
        is_done.arrive_and_wait();
        if (rank == 0) send(own);
        app.wait();
    });
}

std::atomic<int> released = 0;

// A registration and a window on each rank that this process drives.
void share_in_every_way(const std::vector<int>& own, Ids& ids) {
    std::optional<App> kept(std::in_place, 2, own);
    App& app = *kept;
    app.init(ids);
    void *buffers[2], *handles[2];
    ncclWindow_t windows[2];
    for (const Member& member : app.members) {
        HIP(hipSetDevice(member.rank));
        nccl(ncclMemAlloc(&buffers[member.rank], kBufferBytes));
        nccl(ncclCommRegister(member.comm, buffers[member.rank], 4, &handles[member.rank]));
    }
    app.each([&](Member& member) {
        nccl(ncclCommWindowRegister(member.comm, buffers[member.rank], kBufferBytes,
                                    &windows[member.rank], 0));
    });
    for (const Member& member : app.members) {
        void* peers;
        nccl(ncclGetPeerDevicePointer(windows[member.rank], 0, 1 - member.rank, &peers));
        HIP(hipMemsetD8Async(peers, 0, kBufferBytes, member.stream));
    }
    EXPECT(live_count("address reservations") == 0, standInLiveObjects());
    app.sum_both_sizes();
    app.destroy();
    for (const int rank : own) nccl(ncclMemFree(buffers[rank]));
    kept.reset();
    await_no_leaks(int(own.size()));
}

}  // namespace

CHECK(a_window_is_mapped_once_and_serves_a_peer_that_keeps_it) {
    expect_one_mapping_of_a_window("IPC mappings", 0);
    use_virtual_memory();
    expect_one_mapping_of_a_window("virtual mappings", 1);
}

CHECK(a_peers_registration_holds_up_no_stream_while_a_receive_waits) {
    register_and_deregister_beside_a_receive();
    use_virtual_memory();
    register_and_deregister_beside_a_receive();
}

// HIP closes an IPC mapping on the NULL stream, and here no kernel of the library runs.
CHECK(unmapping_holds_up_no_stream_while_the_applications_own_work_waits) {
    set("OXCCL_TEST_HIP_QUEUES", "16");
    Ids ids;
    const Countdown has_registered(2), is_waiting(2), is_done(2);
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        Member& own = app.members[0];
        app.init(ids);
        const hipStream_t unrelated = use_blocking_streams(own);
        const long before = live_count("IPC mappings");
        void *buffer, *handle;
        nccl(ncclMemAlloc(&buffer, kBufferBytes));
        nccl(ncclCommRegister(own.comm, buffer, kBufferBytes, &handle));
        has_registered.arrive_and_wait();
        HIP(standInEnqueueWait(own.stream, [] { return released >= 1; }));
        is_waiting.arrive_and_wait();
        nccl(ncclCommDeregister(own.comm, handle));
        expect_progress_on(unrelated, own);
        // One stream is never idle, so there is no safe moment.
        HIP(standInEnqueueWait(own.stream, [] { return released >= 2; }));
        released = 1;
        expect_progress_on(unrelated, own);
        released = 2;
        await([&] { return live_count("IPC mappings") == before; }, standInLiveObjects);
        is_done.arrive_and_wait();
    });
}

// This HIP would report such a map as done, and crash in the unmap.
CHECK(no_virtual_memory_is_used_on_a_hip_that_hides_failed_maps) {
    set("OXCCL_TEST_HIP_FAIL_MAPS", "1");
    for (const int asks : {0, 1}) {
        set("NCCL_CUMEM_ENABLE", asks ? "1" : "");
        Ids ids, more_ids;
        const std::string output =
            run_processes(2, [&](int rank) { share_in_every_way({rank}, ids); }) +
            run_processes(1, [&](int) { share_in_every_way({0, 1}, more_ids); });
        EXPECT(occurrences(output, "needs HIP 7.15") == 3 * asks, output);
    }
}

CHECK(a_failed_map_ends_in_plain_memory) {
    use_virtual_memory();
    set("OXCCL_TEST_HIP_FAIL_MAPS", "1");
    Ids ids;
    run_processes(2, [&](int rank) { share_in_every_way({rank}, ids); });
}

// Such a peer reads the allocation itself, so no mapping would keep it alive.
CHECK(memory_outlives_its_free_while_a_rank_in_the_process_may_read_it) {
    Ids ids;
    run_processes(1, [&](int) {
        {
            App app(2, {0, 1});
            app.init(ids);
            void *buffer, *handle;
            HIP(hipSetDevice(0));
            nccl(ncclMemAlloc(&buffer, kBufferBytes));
            nccl(ncclCommRegister(app.members[0].comm, buffer, kBufferBytes, &handle));
            // Rank 0 stays busy, since once it is idle its peer may rightly let go.
            receive(app.members[0]);
            nccl(ncclMemFree(buffer));
            HIP(hipMemGetAddressRange(nullptr, nullptr, buffer));
            send(app.members[1]);
            app.wait();
            app.destroy();
        }
        await_no_leaks(2);
    });
}

// RCCL's ncclMemAlloc is hipMalloc, so programs free its memory either way.
CHECK(a_buffer_that_hip_has_freed_is_not_taken_for_the_next_at_its_address) {
    constexpr size_t kBytes = 2 << 20;
    Ids ids;
    const Countdown has_registered(2), has_counted(2);
    run_processes(2, [&](int rank) {
        App app(2, {rank});
        app.init(ids);
        const long allocations = live_count("allocations"), mappings = live_count("IPC mappings");
        void *first, *buffer, *handle;
        nccl(ncclMemAlloc(&first, kBytes));
        HIP(hipFree(first));
        standInReuseAddress(first);
        nccl(ncclMemAlloc(&buffer, kBytes));
        usleep(300'000);
        HIP(hipMemGetAddressRange(nullptr, nullptr, buffer));

        HIP(hipFree(buffer));
        standInReuseAddress(first);
        HIP(hipMalloc(&buffer, kBytes));
        // Under the last buffer's handle, the peer could not map it.
        if (rank == 0) nccl(ncclCommRegister(app.members[0].comm, buffer, kBytes, &handle));
        has_registered.arrive_and_wait();
        EXPECT(live_count("IPC mappings") == mappings + rank, standInLiveObjects());
        has_counted.arrive_and_wait();
        nccl(ncclMemFree(buffer));
        EXPECT(live_count("allocations") == allocations, standInLiveObjects());
    });
}
