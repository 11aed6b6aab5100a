// Ranks on several hosts, over the test plugin, which waits for the GPU as vendors' plugins do.
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include "app.h"

namespace {

namespace fs = std::filesystem;

// Builds the plugin, with the options that tests/plugins/faults.h lists, in a made-up root.
struct Cluster {
    explicit Cluster(const std::string& options) {
        fs::create_directory(root);
        const fs::path file = root / ("v10+" + options + "+.so");
        const std::string build =
            "cc -std=gnu11 -shared -fPIC -DVERSION=10 ../plugins/plugin.c -o ";
        EXPECT(std::system((build + "'" + file.string() + "'").c_str()) == 0);
        set("NCCL_NET_PLUGIN", file.c_str());
        set("NCCL_NET", "Test");
        set("NCCL_NET_GDR_LEVEL", "SYS");
        set("OXCCL_SYSFS_ROOT", root.c_str());
        set("OXCCL_RECORD_DIR", root.c_str());
    }
    ~Cluster() { fs::remove_all(root); }

    // Each process is a host.
    std::string run(int hosts, const std::function<void(int host, Ids&)>& body) const {
        Ids ids;
        return run_processes(hosts, [&](int host) {
            set("NCCL_HOSTID", ("host" + std::to_string(host)).c_str());
            body(host, ids);
        });
    }

    const fs::path root = fs::temp_directory_path() / ("oxccl-network-" + std::to_string(getpid()));
};

std::atomic<int>& plugin_variable(const char* name) {
    void* variable = dlsym(dlopen(std::getenv("NCCL_NET_PLUGIN"), RTLD_NOW | RTLD_NOLOAD), name);
    EXPECT(variable, name);
    return *static_cast<std::atomic<int>*>(variable);
}

void await_closes() {
    await([] { return plugin_variable("open_objects") == 0; }, [] { return "links stay open"; });
}

void finish_receive(App& app) {
    app.wait();
    const Member& member = app.members[0];
    member.expect_output(kSmall, [&](int index) { return index + 1000 * (1 - member.rank); });
    member.clear_output();
}

// Rank 0 sends, or rank 1 does.
void pass_message(App& app, int sender) {
    if (app.members[0].rank == sender) return send(app.members[0]), app.wait();
    receive(app.members[0]);
    finish_receive(app);
}

ncclResult_t state_of(const Member& member) {
    ncclResult_t state;
    nccl(ncclCommGetAsyncError(member.comm, &state));
    return state;
}

void await_progress(const Member& member) {
    await([&] { return state_of(member) != ncclInProgress; });
    nccl(state_of(member));
}

ncclResult_t try_send(const Member& member) {
    return ncclSend(member.input, kSmall, ncclInt32, 1, member.comm, member.stream);
}

void all_to_all_and_sum(int host, Ids& ids) {
    constexpr int kHosts = 4, kPart = kLarge / kHosts;
    App app(kHosts, {host});
    app.init(ids);
    const Member& own = app.members[0];
    nccl(ncclAllToAll(own.input, own.output, kPart, ncclInt32, own.comm, own.stream));
    app.wait();
    own.expect_output(kLarge,
                      [&](int at) { return host * kPart + at % kPart + at / kPart * 1000; });
    app.sum_both_sizes();
    app.destroy();
}

}  // namespace

CHECK(network_plugin_connects_before_the_launch) {
    set("OXCCL_TEST_HIP_QUEUES", "1");
    const Cluster cluster("hip+gpu");
    for (const int each : {1, 2}) {
        const std::string output = cluster.run(2, [&](int host, Ids& ids) {
            App app(2 * each, each == 1 ? std::vector{host} : std::vector{2 * host, 2 * host + 1});
            app.init(ids);
            app.sum_both_sizes();
            app.destroy();
            await_closes();
            EXPECT(plugin_variable("gpus_seen") == (each == 1 ? 1 << host : 3 << 2 * host));
        });
        EXPECT(output.empty(), output);
    }
}

CHECK(network_plugin_connects_during_a_capture) {
    set("OXCCL_TEST_HIP_QUEUES", "1");
    Cluster("hip").run(2, [](int host, Ids& ids) {
        App app(2, {host});
        app.init(ids);
        const hipStream_t stream = app.members[0].stream;
        hipGraph_t graph;
        hipGraphExec_t executable;
        HIP(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
        app.enqueue_sum(kLarge);
        HIP(hipStreamEndCapture(stream, &graph));
        HIP(hipGraphInstantiateWithFlags(&executable, graph, 0));
        HIP(hipGraphLaunch(executable, stream));
        app.finish_sum(kLarge);
        HIP(hipGraphExecDestroy(executable));
        HIP(hipGraphDestroy(graph));
        app.destroy();
    });
}

CHECK(network_plugin_connects_a_lone_call_before_the_peer_calls) {
    set("OXCCL_TEST_HIP_QUEUES", "1");
    const Countdown has_received(1), has_sent(1);
    Cluster("hip").run(2, [&](int host, Ids& ids) {
        App app(2, {host});
        app.init(ids);
        const Member& member = app.members[0];
        if (host == 0) {
            receive(member), has_received.arrive(), finish_receive(app);
            send(member), has_sent.arrive(), app.wait();
        } else {
            has_received.wait(), send(member), app.wait();
            has_sent.wait(), receive(member), finish_receive(app);
        }
        app.destroy();
    });
}

// A close that frees would wait for the receive, and hold up the send that the peer's one needs.
CHECK(network_plugin_closes_only_when_no_kernel_waits) {
    set("OXCCL_TEST_HIP_QUEUES", "32");
    Cluster("hip+gpu").run(2, [](int host, Ids& ids) {
        App ending(2, {host}), up(2, {host}), down(2, {host});
        for (App* app : {&ending, &up, &down}) app->init(ids), pass_message(*app, app == &down);
        App &receiving = host == 1 ? up : down, &sending = host == 1 ? down : up;
        receive(receiving.members[0]);
        ending.destroy();
        // Time for a close to begin, if one is going to.
        usleep(500'000);
        send(sending.members[0]);
        finish_receive(receiving);
        sending.wait();
        up.destroy(), down.destroy();
        await_closes();
    });
}

CHECK(network_plugin_that_never_connects_ends_in_an_abort_or_a_timeout) {
    const Cluster cluster("hip");
    for (const bool aborts : {true, false}) {
        if (!aborts) set("OXCCL_TIMEOUT", "2");
        const Countdown has_returned(1);
        const std::string output = cluster.run(2, [&](int host, Ids& ids) {
            App app(2, {host});
            app.init(ids);
            if (host == 1) return has_returned.wait();
            Member& member = app.members[0];
            plugin_variable("holds_connects") = 1;
            std::thread other([&] {
                if (aborts) usleep(500'000), nccl(ncclCommAbort(member.comm));
            });
            EXPECT(try_send(member) != ncclSuccess);
            other.join();
            if (aborts) member.comm = nullptr;
            has_returned.arrive();
        });
        EXPECT(occurrences(output, aborts ? "aborted" : "timed out"), output);
        EXPECT(aborts || occurrences(output, "net plugin to connect it with rank 1") == 1, output);
    }
}

CHECK(network_plugin_leaves_a_non_blocking_call_in_progress) {
    set("NCCL_COMM_BLOCKING", "0");
    const Cluster cluster("hip");
    enum End { kConnects, kAbort, kRevoke };
    for (const End end : {kConnects, kAbort, kRevoke}) {
        const bool aborts = end != kConnects;
        const Countdown is_done(1);
        cluster.run(2, [&](int host, Ids& ids) {
            App app(2, {host});
            Member& member = app.members[0];
            EXPECT(ncclCommInitRank(&member.comm, 2, ids.next(host == 0), host) == ncclInProgress);
            await_progress(member);
            if (host == 1 && aborts) return is_done.wait();
            if (host == 1) {
                ncclRecv(member.output, kSmall, ncclInt32, 0, member.comm, member.stream);
                return await_progress(member), finish_receive(app), is_done.arrive();
            }
            plugin_variable("holds_connects") = 1;
            EXPECT(try_send(member) == ncclInProgress && state_of(member) == ncclInProgress);
            if (end == kRevoke) nccl(ncclCommRevoke(member.comm, 0));
            if (aborts) {
                nccl(ncclCommAbort(std::exchange(member.comm, nullptr)));
                return is_done.arrive();
            }
            plugin_variable("holds_connects") = 0;
            await_progress(member);
            // A link that exists puts nothing off.
            is_done.wait();
            EXPECT(hipStreamSynchronize(member.stream) == hipSuccess);
            EXPECT(try_send(member) == ncclSuccess);
        });
    }
}

CHECK(network_threads_run_near_their_gpu) {
    const Cluster cluster("hip");
    cpu_set_t allowed;
    EXPECT(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    int near = 0;
    while (!CPU_ISSET(near, &allowed)) ++near;
    const fs::path gpu = cluster.root / "sys/bus/pci/devices/f000:08:00.0";
    fs::create_directories(gpu);
    std::ofstream(gpu / "local_cpulist") << near << ",5000-5003\n";
    for (const char* transport : {"Test", "Socket"}) {
        set("NCCL_NET", transport);
        cluster.run(2, [&](int host, Ids& ids) {
            App app(2, {host});
            app.init(ids);
            app.sum_both_sizes();
            int found = 0;
            for (const fs::path& task : fs::directory_iterator("/proc/self/task")) {
                std::string name;
                std::ifstream(task / "comm") >> name;
                if (name != "oxccl-proxy" && name != "oxccl-connector") continue;
                cpu_set_t cpus;
                EXPECT(sched_getaffinity(std::stoi(task.filename()), sizeof cpus, &cpus) == 0);
                EXPECT(CPU_ISSET(near, &cpus), name);
                EXPECT(CPU_COUNT(&cpus) == (host == 0 ? 1 : CPU_COUNT(&allowed)), name);
                ++found;
            }
            EXPECT(found == 2);
            app.destroy();
        });
    }
}

CHECK(network_sends_from_a_radeon_follow_a_flush_of_its_hdp) {
    const Cluster cluster("hip+gpu");
    set("NCCL_DEBUG", "INFO");
    const auto run = [&](bool flushes) {
        return cluster.run(2, [&](int host, Ids& ids) {
            App app(2, {host});
            app.init(ids);
            for (int round = 0; round < 3; ++round) {
                plugin_variable("expects_hdp_flush") = flushes && host == 0;
                pass_message(app, 0);
                EXPECT(plugin_variable("expects_hdp_flush") == 0 && standInTakeFlush(host) == 0);
            }
            app.destroy();
        });
    };
    EXPECT(occurrences(run(false), "GPUDirect by") == 2);
    set("OXCCL_TEST_HIP_ARCH", "gfx1100");
    EXPECT(occurrences(run(true), "GPUDirect by") == 2);
    set("OXCCL_TEST_HIP_HDP", "0");
    const std::string output = run(false);
    EXPECT(occurrences(output, "host memory: the driver offers no HDP flush") == 2, output);
}

// The all-to-all's links alone take more than init has allocated.
CHECK(network_links_get_gpu_memory_after_an_all_to_all) {
    set("NCCL_BUFFSIZE", "4194304");
    set("OXCCL_TEST_HIP_QUEUES", "1");
    const std::string output = Cluster("hip+gpu+direct").run(4, all_to_all_and_sum);
    EXPECT(output.empty(), output);
}

CHECK(network_links_on_a_full_gpu_get_host_memory_and_a_warning) {
    set("NCCL_BUFFSIZE", "4194304");
    set("OXCCL_TEST_HIP_MEMORY_MIB", "70");
    const std::string output = Cluster("gpu").run(4, all_to_all_and_sum);
    EXPECT(occurrences(output, "is staged through host memory") == 4, output);
}

CHECK(network_partial_sums_on_a_full_gpu_get_host_memory_and_a_warning) {
    set("OXCCL_TEST_HIP_MEMORY_MIB", "100");
    const std::string output = Cluster("plain").run(2, [](int host, Ids& ids) {
        App app(4, {2 * host, 2 * host + 1});
        app.init(ids);
        app.each([](Member& own) {
            HIP(hipSetDevice(own.rank));
            for (void* taken; hipMalloc(&taken, 1 << 20) == hipSuccess;) {
            }
            EXPECT(hipGetLastError() == hipErrorOutOfMemory);
            nccl(ncclReduceScatter(own.input, own.output, kLarge / 4, ncclInt32, ncclSum, own.comm,
                                   own.stream));
        });
        app.wait();
        for (const Member& member : app.members) {
            const int first = member.rank * kLarge / 4;
            member.expect_output(kLarge / 4, [&](int index) { return 4 * (first + index) + 6000; });
        }
        app.destroy();
    });
    EXPECT(occurrences(output, "keeps partial sums in host memory") == 2, output);
}

// Host 0's ranks share a process with a graph, so it never allocates for a peer, whose call waits.
CHECK(network_links_that_a_peer_asks_for_open_beside_a_graph) {
    set("NCCL_BUFFSIZE", "4194304");
    const Countdown has_captured(2), has_called(1), is_done(2);
    const std::string output = Cluster("hip+gpu").run(2, [&](int host, Ids& ids) {
        App app(4, {2 * host, 2 * host + 1});
        app.init(ids);
        hipGraph_t graph;
        for (const Member& member : app.members) {
            HIP(hipStreamBeginCapture(member.stream, hipStreamCaptureModeGlobal));
        }
        app.enqueue_sum(kLarge);
        for (const Member& member : app.members) HIP(hipStreamEndCapture(member.stream, &graph));
        has_captured.arrive_and_wait();
        if (host == 0) has_called.wait();
        app.each([&](Member& own) {
            for (const int peer : {2 - 2 * host, 3 - 2 * host}) {
                nccl(ncclSend(own.input, 1, ncclInt32, peer, own.comm, own.stream));
                nccl(ncclRecv(own.output + peer % 2, 1, ncclInt32, peer, own.comm, own.stream));
            }
        });
        if (host == 1) has_called.arrive();
        app.wait();
        for (const Member& member : app.members) {
            member.expect_output(2, [&](int index) { return 1000 * (2 - 2 * host + index); });
        }
        is_done.arrive_and_wait();
    });
    EXPECT(occurrences(output, "cannot allocate for a peer") == 1, output);
}

// A process may exit once its last launch has ended, so that one waits for all the sends before it.
CHECK(network_launch_leaves_its_wait_only_to_a_later_one_on_the_same_link) {
    Cluster("hip").run(3, [](int host, Ids& ids) {
        App app(3, {host});
        app.init(ids);
        const Member& own = app.members[0];
        const auto pass = [&](int to) {
            if (host == 0) nccl(ncclSend(own.input, kSmall, ncclInt32, to, own.comm, own.stream));
            if (host == to) nccl(ncclRecv(own.output, kSmall, ncclInt32, 0, own.comm, own.stream));
        };
        pass(1), pass(2), app.wait();
        hipEvent_t first;
        HIP(hipEventCreateWithFlags(&first, 0));
        for (const int second : {1, 2}) {
            plugin_variable("holds_sends") = 1;
            pass(1);
            HIP(hipEventRecord(first, own.stream));
            pass(second);
            if (host == 0) {
                if (second == 1) await([&] { return hipEventQuery(first) == hipSuccess; });
                usleep(200'000);
                EXPECT((hipEventQuery(first) == hipSuccess) == (second == 1));
                EXPECT(hipStreamQuery(own.stream) == hipErrorNotReady);
            }
            plugin_variable("holds_sends") = 0;
            app.wait();
        }
        HIP(hipEventDestroy(first));
        app.destroy();
    });
}
