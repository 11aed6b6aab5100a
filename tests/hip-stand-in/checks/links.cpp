// The library on machines whose GPUs are no xGMI mesh.
#include <array>
#include <numeric>
#include <set>

#include "life_cycle.h"

namespace {

// Each process sums. `prepare` gives the devices whose flush registers its kernels must write.
std::string expect_flushes(const std::function<std::set<int>(int rank)>& prepare, int ranks = 2) {
    Ids ids;
    return run_processes(ranks, [&](int rank) {
        const std::set<int> wanted = prepare(rank);
        App app(ranks, {rank});
        app.init(ids);
        int devices = 0;
        HIP(hipGetDeviceCount(&devices));
        for (int device = 0; device < devices; ++device) standInTakeFlush(device);
        app.sum_both_sizes();
        for (int device = 0; device < devices; ++device) {
            EXPECT(standInTakeFlush(device) == wanted.contains(device),
                   "from " + std::to_string(rank) + " to " + std::to_string(device));
        }
        app.destroy();
    });
}

std::set<int> none(int) { return {}; }

void use_radeons() {
    set("NCCL_PROTO", "Simple");
    set("OXCCL_TEST_HIP_ARCH", "gfx1100");
    set("OXCCL_TEST_HIP_XGMI", "0");
}

// With the ranks in one process.
void live_on(const char* machine, int ranks) {
    use_machine(machine);
    set("NCCL_PROTO", "Simple");
    set("NCCL_DEBUG", "INFO");
    std::vector<int> own(ranks);
    std::iota(own.begin(), own.end(), 0);
    Ids ids;
    const std::string output = run_processes(1, [&](int) { run_life_cycle(ranks, own, ids); });
    EXPECT(occurrences(output, "take the rings"), output);
}

}  // namespace

// Rank 1 has the machine's third GPU, under another ordinal than in rank 0's process.
CHECK(writes_over_pcie_flush_the_peers_register) {
    use_radeons();
    const std::string output = expect_flushes([](int rank) {
        set("OXCCL_TEST_HIP_VISIBLE", rank == 0 ? "0,1,2" : "1,2,0");
        return std::set{2};
    });
    EXPECT(output.empty(), output);
}

CHECK(no_flush_on_xgmi_on_gfx942_or_through_host_memory) {
    for (const auto& [variable, value] : {std::pair{"OXCCL_TEST_HIP_XGMI", "1"},
                                          {"OXCCL_TEST_HIP_ARCH", "gfx942"},
                                          {"NCCL_P2P_DISABLE", "1"}}) {
        use_radeons();
        set(variable, value);
        const std::string output = expect_flushes(none);
        EXPECT(output.empty(), output);
    }
}

CHECK(a_peer_that_cannot_be_flushed_is_reached_through_host_memory) {
    use_radeons();
    std::string output = expect_flushes([](int rank) {
        set("OXCCL_TEST_HIP_VISIBLE", rank == 0 ? "0,1" : "0,2");
        return none(rank);
    });
    EXPECT(occurrences(output, "f000:48:00.0 is hidden") == 1, output);
    set("OXCCL_TEST_HIP_HDP", "0");
    output = expect_flushes(none);
    EXPECT(occurrences(output, "no HDP flush register") == 1, output);
}

// A copy would find the peer's word there, but a kernel that polls never does.
CHECK(inboxes_in_cached_memory_are_found_out) {
    use_radeons();
    set("OXCCL_TEST_HIP_ARCH", "gfx1201");
    std::string output = expect_flushes(none);
    EXPECT(occurrences(output, "a running kernel does not see") == 1, output);
    set("OXCCL_TEST_HIP_VERSION", "70200000");
    output = expect_flushes([](int rank) { return std::set{1 - rank}; });
    EXPECT(output.empty(), output);
}

CHECK(rings_carry_a_life_on_four_mi250x) { live_on("mi250x", 8); }

// The flushes show where each GPU really wrote.
CHECK(a_ring_of_radeons_crosses_between_numa_nodes_twice) {
    use_radeons();
    use_machine("four-radeons");
    expect_flushes([](int rank) { return std::set{std::array{2, 3, 1, 0}[rank]}; }, 4);
}
