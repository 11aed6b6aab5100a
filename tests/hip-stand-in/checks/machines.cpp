// The library on machines that differ from the default one.
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "life_cycle.h"

namespace {

constexpr const char* kFallbackWarning = "cannot use each other's GPU memory";

std::string live_in_processes(int ranks) {
    Ids ids;
    return run_processes(ranks, [&](int rank) {
        run_life_cycle(ranks, {rank}, ids);
        await_no_leaks(1);
    });
}

std::string live_in_one_process() {
    Ids ids;
    return run_processes(1, [&](int) {
        run_life_cycle(3, {0, 1, 2}, ids);
        await_no_leaks(3);
    });
}

// The life cycle had two communicators, and still there is one warning.
void expect_one_warning(const std::string& output, const char* cause) {
    EXPECT(occurrences(output, kFallbackWarning) == 1, output);
    const size_t start = output.find(kFallbackWarning);
    const std::string line = output.substr(start, output.find('\n', start) - start);
    EXPECT(occurrences(line, cause) && occurrences(line, "NCCL_P2P_DISABLE"), line);
}

}  // namespace

// The stand-in prints every refusal.
CHECK(a_healthy_life_breaks_no_rule_and_prints_nothing) {
    for (const char* version : {"60342134", "70100000"}) {
        set("OXCCL_TEST_HIP_VERSION", version);
        const std::string output = live_in_processes(3) + live_in_one_process();
        EXPECT(output.empty(), output);
    }
}

CHECK(refused_ipc_falls_back_to_host_memory) {
    set("OXCCL_TEST_HIP_REFUSE_IPC", "1");
    expect_one_warning(live_in_processes(3), "hsa_amd_ipc_memory_attach");
}

CHECK(refused_peer_access_falls_back_to_host_memory) {
    set("OXCCL_TEST_HIP_REFUSE_PEERS", "1");
    expect_one_warning(live_in_one_process(), "hipDeviceEnablePeerAccess");
}

CHECK(without_peer_memory_or_host_memory_ranks_use_the_network) {
    set("OXCCL_TEST_HIP_REFUSE_IPC", "1");
    set("OXCCL_TEST_HIP_REFUSE_PEERS", "1");
    set("NCCL_SHM_DISABLE", "1");
    for (const std::vector<std::vector<int>>& processes :
         {std::vector<std::vector<int>>{{0}, {1}, {2}}, {{0, 1, 2}}}) {
        Ids ids;
        const std::string output = run_processes(processes.size(), [&](int index) {
            {
                App app(3, processes[index]);
                app.init(ids);
                app.sum_both_sizes();
                app.destroy();
            }
            await_no_leaks(processes[index].size());
        });
        EXPECT(occurrences(output, "NCCL WARN") == 1, output);
        EXPECT(occurrences(output, "which leaves the slower network") == 1, output);
    }
}

CHECK(lost_writes_fall_back_to_host_memory) {
    set("OXCCL_TEST_HIP_LOSE_PEER_WRITES", "1");
    expect_one_warning(live_in_processes(3), "lost");
    expect_one_warning(live_in_one_process(), "lost");
}

CHECK(ipc_that_fails_on_one_side_falls_back_to_host_memory) {
    Ids ids;
    const std::string output = run_processes(2, [&](int rank) {
        set("OXCCL_TEST_HIP_REFUSE_IPC", rank == 0 ? "1" : "0");
        run_life_cycle(2, {rank}, ids);
        await_no_leaks(1);
    });
    expect_one_warning(output, "hsa_amd_ipc_memory_attach");
}

// HIP itself would refuse rank 0 a handle that names device 1.
CHECK(ranks_that_see_different_devices_use_peer_memory) {
    Ids ids;
    const std::string output = run_processes(2, [&](int rank) {
        set("OXCCL_TEST_HIP_DEVICES", rank == 0 ? "1" : "2");
        run_life_cycle(2, {rank}, ids);
        await_no_leaks(1);
    });
    EXPECT(output.empty(), output);
}

CHECK(a_hung_call_holds_up_every_other) {
    set("OXCCL_TEST_HIP_HANG", "hipGetDeviceCount:2");
    const std::string output = run_processes(1, [](int) {
        static std::atomic<int> returned = 0;
        static int count;
        HIP(hipGetDeviceCount(&count));
        for (const auto call : {hipGetDeviceCount, hipGetDevice}) {
            std::thread([call] { call(&count), ++returned; }).detach();
            await([] { return lseek(STDERR_FILENO, 0, SEEK_END) > 0; });
        }
        usleep(100'000);
        EXPECT(returned == 0);
    });
    EXPECT(occurrences(output, "hipGetDeviceCount is made to hang") == 1, output);
}

CHECK(a_gpu_with_no_kernels_is_named) {
    set("OXCCL_TEST_HIP_ARCH", "gfx000");
    run_processes(1, [](int) {
        ncclComm_t comm;
        EXPECT(ncclCommInitAll(&comm, 1, nullptr) != ncclSuccess);
        EXPECT(occurrences(ncclGetLastError(nullptr), "gfx000"), ncclGetLastError(nullptr));
        HIP(hipGetLastError());
        await_no_leaks(0);
    });
}

CHECK(a_full_gpu_is_an_error_with_a_remedy) {
    set("OXCCL_TEST_HIP_MEMORY_MIB", "1");
    run_processes(1, [](int) {
        ncclComm_t comm;
        void* all;
        HIP(hipMalloc(&all, 1 << 20));
        EXPECT(ncclCommInitAll(&comm, 1, nullptr) != ncclSuccess);
        EXPECT(occurrences(ncclGetLastError(nullptr), "free some GPU memory"));
        HIP(hipGetLastError());
        HIP(hipFree(all));
        await_no_leaks(1);
    });
}
