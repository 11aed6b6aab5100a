// Sends to another rail go through the memory of the local GPU that is near that rail's port (PXN).
// There are two hosts, with ranks 0 and 1 and ranks 2 and 3. GPU n is near port n % 2 alone.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <utility>

#include "../hip-stand-in/checks/app.h"

namespace {

namespace fs = std::filesystem;
using std::to_string;

constexpr int kRanks = 4, kPart = kLarge / kRanks;
constexpr const char* kWarning = "is staged through host memory, which is slower";

struct Cluster {
    // The ports have subnets of their own, which do not reach each other.
    Cluster() {
        std::string topology = "<system version='1'>";
        for (const int rail : {0, 1}) {
            const std::string n = to_string(rail), port = "sys/class/infiniband/mlx5_" + n;
            put(port + "/ports/1/state", "4: ACTIVE");
            put(port + "/ports/1/link_layer", "Ethernet");
            put(port + "/ports/1/gids/0", rail ? "::ffff:198.51.100.1" : "::ffff:192.0.2.1");
            put(port + "/ports/1/gid_attrs/types/0", "RoCE v2");
            put(port + "/ports/1/network", n);
            topology += "<cpu numaid='" + n + "'><pci busid='ffff:ff:0" + n + ".0'>";
            for (const char* bus : {rail ? "28" : "08", rail ? "68" : "48"}) {
                topology += std::string("<pci busid='f000:") + bus + ":00.0'/>";
            }
            topology += "<pci busid='010" + n + ":00:00.0'><nic><net name='mlx5_" + n +
                        "'/><net name='test" + n + "'/></nic></pci></pci></cpu>";
        }
        put("topology.xml", topology + "</system>");
        set("NCCL_TOPO_FILE", (root / "topology.xml").c_str());
        set("OXCCL_SYSFS_ROOT", root.c_str());
        set("OXCCL_RECORD_DIR", root.c_str());
        set("NCCL_NET", "IB");
        set("NCCL_DEBUG", "INFO");
        set("NCCL_CROSS_NIC", "0");
        unsetenv("NCCL_NET_GDR_LEVEL");
    }
    ~Cluster() { fs::remove_all(root); }

    void put(const std::string& path, const std::string& text = "") const {
        fs::create_directories((root / path).parent_path());
        std::ofstream(root / path) << text << "\n";
    }

    void mark_ports(const std::string& file) const {
        for (const std::string n : {"0", "1"}) put("sys/class/infiniband/mlx5_" + n + "/" + file);
    }

    // A process for each rank, which sees none of its peers' GPUs unless `sees_all`.
    std::string run(const std::function<void(App&)>& body, bool sees_all = false) const {
        fs::remove(root / "journal");
        Ids ids;
        return run_processes(kRanks, [&](int rank) {
            const std::string unused = std::string("4,5,6,").substr(0, 2 * rank);
            if (!sees_all) set("OXCCL_TEST_HIP_VISIBLE", (unused + to_string(rank)).c_str());
            set("NCCL_HOSTID", rank < on_first_host ? "first" : "second");
            {
                App app(kRanks, {rank});
                app.init(ids);
                body(app);
            }
            await_no_leaks(1);
        });
    }

    // A process for each host.
    std::string run_threads(const std::function<void(App&)>& body) const {
        fs::remove(root / "journal");
        Ids ids;
        return run_processes(2, [&](int host) {
            set("NCCL_HOSTID", host == 0 ? "first" : "second");
            {
                App app(kRanks, {2 * host, 2 * host + 1});
                app.init(ids);
                body(app);
            }
            await_no_leaks(2);
        });
    }

    // What each port has read in bulk, as in "mlx5_0 gpu=0 gpu=2 mlx5_1 host".
    std::string reads() const {
        std::set<std::pair<std::string, std::string>> all;
        std::ifstream journal(root / "journal");
        for (std::string line; std::getline(journal, line);) {
            if (!occurrences(line, " read ")) continue;
            const bool is_host = occurrences(line, " read host");
            all.emplace(line.substr(0, 6), is_host ? "host" : line.substr(line.rfind(' ') + 1));
        }
        std::string text;
        for (const auto& [port, memory] : all) {
            text += (occurrences(text, port) ? "" : " " + port) + " " + memory;
        }
        return text.empty() ? text : text.substr(1);
    }

    void expect_relayed(const std::string& output, int links) const {
        EXPECT(reads() == "mlx5_0 gpu=0 gpu=2 mlx5_1 gpu=1 gpu=3", reads() + "\n" + output);
        EXPECT(occurrences(output, "(PXN)") == links && !occurrences(output, "WARN"), output);
    }

    void expect_staged(const std::string& output, int warnings) const {
        EXPECT(reads() == "mlx5_0 gpu=0 gpu=2 host mlx5_1 gpu=1 gpu=3 host", reads());
        EXPECT(occurrences(output, "goes through host memory and mlx5_") == kRanks, output);
        EXPECT(occurrences(output, kWarning) == warnings, output);
    }

    int on_first_host = 2;
    const fs::path root = fs::temp_directory_path() / ("oxccl-relay-" + to_string(getpid()));
};

// Often enough for the FIFOs to wrap.
void all_to_all(App& app) {
    for (int round = 0; round < 5; ++round) {
        app.each([](Member& own) {
            nccl(ncclAllToAll(own.input, own.output, kPart, ncclInt32, own.comm, own.stream));
        });
        app.wait();
        for (const Member& own : app.members) {
            own.expect_output(
                kLarge, [&](int at) { return own.rank * kPart + at % kPart + at / kPart * 1000; });
            own.clear_output();
        }
    }
    app.destroy();
}

// From rank 0 to rank 3, so through the GPU of rank 1.
void send_across(App& app) {
    const Member& own = app.members[0];
    if (own.rank == 0) nccl(ncclSend(own.input, kLarge, ncclInt32, 3, own.comm, own.stream));
    if (own.rank == 3) nccl(ncclRecv(own.output, kLarge, ncclInt32, 0, own.comm, own.stream));
    app.wait();
    if (own.rank == 3) own.expect_output(kLarge, [](int at) { return at; }), own.clear_output();
}

}  // namespace

CHECK(an_all_to_all_reads_only_near_gpus) {
    const Cluster cluster;
    for (const char* cross_nic : {"0", "2"}) {
        set("NCCL_CROSS_NIC", cross_nic);
        const std::string output = cluster.run(all_to_all);
        cluster.expect_relayed(output, kRanks);
        EXPECT(occurrences(output,
                           "rank 0: the P2p link to rank 3 goes through the GPU of rank 1 "
                           "(f000:28:00.0) by dma-buf (PXN) and mlx5_1"),
               output);
    }
    cluster.expect_relayed(cluster.run_threads(all_to_all), kRanks);
}

CHECK(long_sends_take_their_slots_from_a_pool_on_the_near_gpu) {
    const Cluster cluster;
    set("NCCL_BUFFSIZE", "16384");
    const std::string output = cluster.run(all_to_all);
    cluster.expect_relayed(output, 2 * kRanks);
    EXPECT(occurrences(output, "the Pooled link to rank 3 goes through the GPU of rank 1"), output);
}

CHECK(peer_memory_serves_without_dma_buf) {
    const Cluster cluster;
    cluster.mark_ports("lacks_dma_buf");
    cluster.put("sys/kernel/mm/memory_peers/amdkfd/version", "1.0");
    const std::string output = cluster.run(all_to_all);
    cluster.expect_relayed(output, kRanks);
    EXPECT(occurrences(output, "by peer memory (PXN)") == kRanks, output);
}

CHECK(a_ring_leaves_its_rail_through_the_near_gpu) {
    const Cluster cluster;
    set("NCCL_ALGO", "Ring");
    // The hosts are uneven, so one ring passes from rank 1 to rank 2.
    Ids ids;
    const std::string output = run_processes(3, [&](int rank) {
        set("NCCL_HOSTID", rank < 2 ? "first" : "second");
        App app(3, {rank});
        app.init(ids);
        app.sum_both_sizes();
        app.destroy();
    });
    EXPECT(occurrences(output, "rank 1: the Bulk link to rank 2 goes through the GPU of rank 0"),
           output);
    EXPECT(cluster.reads() == "mlx5_0 gpu=0 gpu=2", cluster.reads());
}

// Ranks 0 and 2 both need rank 1's port. Rank 3 is alone, so nobody can relay for it.
CHECK(senders_have_their_own_shares_of_a_block) {
    Cluster cluster;
    cluster.on_first_host = 3;
    const std::string output = cluster.run(all_to_all);
    EXPECT(cluster.reads() == "mlx5_0 host mlx5_1 gpu=1 gpu=3", cluster.reads());
    EXPECT(occurrences(output, "link to rank 3 goes through the GPU of rank 1") == 2, output);
    EXPECT(occurrences(output, kWarning) == 1, output);
}

CHECK(joined_rails_need_no_relay) {
    const Cluster cluster;
    cluster.mark_ports("ports/1/network");
    set("NCCL_CROSS_NIC", "1");
    cluster.expect_relayed(cluster.run(all_to_all), 0);
}

CHECK(pxn_disable_stages_in_silence) {
    const Cluster cluster;
    set("NCCL_PXN_DISABLE", "1");
    const std::string output = cluster.run(all_to_all);
    cluster.expect_staged(output, 0);
    EXPECT(!occurrences(output, "WARN"), output);
}

CHECK(a_refused_registration_stages_with_a_warning) {
    const Cluster cluster;
    cluster.mark_ports("refuses_imports");
    const std::string output = cluster.run(all_to_all);
    cluster.expect_staged(output, kRanks);
    EXPECT(occurrences(output, "no GPU can relay: the GPU of rank 1: dma-buf was refused"), output);
}

CHECK(gpus_without_peer_memory_stage_with_a_warning) {
    const Cluster cluster;
    set("OXCCL_TEST_HIP_LOSE_PEER_WRITES", "1");
    cluster.expect_staged(cluster.run(all_to_all), kRanks);
}

CHECK(the_relaying_rank_may_leave_first) {
    const Cluster cluster;
    for (const bool exits : {false, true}) {
        for (const bool is_link_made : {false, true}) {
            const Countdown has_left(1), is_done(2);
            auto* relay = static_cast<pid_t*>(shared_memory(sizeof(pid_t)));
            const std::string output = cluster.run([&](App& app) {
                const int rank = app.members[0].rank;
                if (is_link_made) send_across(app);
                if (rank == 1) {
                    app.destroy();
                    // Time for its reaper to free the block, if that is going to.
                    usleep(300'000);
                    *relay = getpid(), has_left.arrive();
                    if (exits) _exit(0);
                    return is_done.wait();
                }
                has_left.wait();
                const fs::path descriptor = "/proc/" + to_string(*relay) + "/fd/1";
                if (exits) await([&] { return !fs::exists(descriptor); });
                send_across(app);
                if (rank != 2) is_done.arrive();
                app.destroy();
            });
            EXPECT(cluster.reads() == "mlx5_1 gpu=1" && !occurrences(output, "WARN"), output);
        }
    }
}

// Here a free would take the block away from under the sender.
CHECK(a_relaying_rank_in_the_same_process_may_leave_first) {
    const Cluster cluster;
    cluster.run_threads([](App& app) {
        if (app.members[0].rank == 0) {
            nccl(ncclCommDestroy(std::exchange(app.members[1].comm, nullptr)));
            app.members.pop_back();
            usleep(500'000);
        } else {
            nccl(ncclCommDestroy(std::exchange(app.members[0].comm, nullptr)));
            app.members.pop_front();
        }
        send_across(app);
        app.destroy();
    });
    EXPECT(cluster.reads() == "mlx5_1 gpu=1", cluster.reads());
}

CHECK(the_relaying_gpus_hdp_is_flushed) {
    const Cluster cluster;
    set("OXCCL_TEST_HIP_ARCH", "gfx908");
    const auto body = [](App& app) {
        standInTakeFlush(0), standInTakeFlush(1);
        send_across(app);
        if (app.members[0].rank == 0) EXPECT(standInTakeFlush(1) == 1 && standInTakeFlush(0) == 0);
        app.destroy();
    };
    cluster.run(body, true);
    EXPECT(cluster.reads() == "mlx5_1 gpu=1", cluster.reads());

    set("OXCCL_TEST_HIP_HDP", "0");
    const std::string output = cluster.run(all_to_all, true);
    EXPECT(cluster.reads() == "mlx5_0 host mlx5_1 host", cluster.reads());
    EXPECT(occurrences(output, "GPUDirect is off") == kRanks, output);
}

CHECK(a_plugin_connects_from_the_receivers_rail) {
    const Cluster cluster;
    const fs::path file = cluster.root / "v10+hip+gpu+rails+null=regMrDmaBuf+.so";
    const std::string build = "cc -std=gnu11 -shared -fPIC -DVERSION=10 ../plugins/plugin.c -o ";
    EXPECT(std::system((build + "'" + file.string() + "'").c_str()) == 0);
    set("NCCL_NET_PLUGIN", file.c_str());
    set("NCCL_NET", "Test");
    const std::string output = cluster.run(all_to_all);
    EXPECT(occurrences(output, "by peer memory (PXN) and test") == kRanks, output);
    set("NCCL_PXN_DISABLE", "1");
    EXPECT(occurrences(cluster.run(all_to_all), "through host memory and test") == kRanks);
}
