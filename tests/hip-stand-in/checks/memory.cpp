// Memory is reused while it cannot be freed, and a free never deadlocks with a launch.
#include <unistd.h>

#include <utility>

#include "app.h"
#include "footprint.h"

namespace {

// Makes and destroys one communicator after another. Each must work, on memory that is not fresh.
void expect_bounded_lives(App& app, Ids& ids) {
    Footprint before = footprint(app), with_one;
    for (int life = 0; life < kLives; ++life) {
        app.init(ids);
        app.sum_both_sizes();
        if (life == 0) with_one = footprint(app);
        app.destroy();
    }
    expect_bounded_growth(app, before, with_one);
}

// Rank 1's receive waits all the while.
void live_beside_a_receive(const std::vector<int>& own, Ids& ids, const Countdown& has_lived) {
    {
        App waiting(2, own);
        waiting.init(ids);
        if (own.back() == 1) receive(waiting.members.back());
        App app(2, own);
        expect_bounded_lives(app, ids);
        has_lived.arrive();
        has_lived.wait();
        if (own.front() == 0) send(waiting.members.front());
        waiting.wait();
        waiting.destroy();
    }
    await_no_leaks(int(own.size()));
}

void live_beside_a_receive_in_two_processes(bool on_two_hosts) {
    Ids ids;
    const Countdown has_lived(2);
    run_processes(2, [&](int rank) {
        if (on_two_hosts) set("NCCL_HOSTID", rank ? "one" : "zero");
        live_beside_a_receive({rank}, ids, has_lived);
    });
}

// One small all-reduce for each member.
class Graphs {
public:
    explicit Graphs(App& app) : app(app) {
        for (const Member& member : app.members) {
            HIP(hipStreamBeginCapture(member.stream, hipStreamCaptureModeGlobal));
        }
        app.enqueue_sum(kSmall);
        for (const Member& member : app.members) {
            hipGraph_t graph;
            HIP(hipStreamEndCapture(member.stream, &graph));
            HIP(hipGraphInstantiateWithFlags(&executables.emplace_back(), graph, 0));
            HIP(hipGraphDestroy(graph));
        }
    }
    ~Graphs() {
        for (const hipGraphExec_t executable : executables) HIP(hipGraphExecDestroy(executable));
    }

    void replay(int rank) const {
        HIP(hipGraphLaunch(executables[rank], app.members[rank].stream));
    }

private:
    App& app;
    std::vector<hipGraphExec_t> executables;
};

// Runs `body` in a process with two ranks that have captured a call, and a second application.
void with_live_graphs(const std::function<void(const Graphs&, App&, Ids&)>& body) {
    Ids ids;
    run_processes(1, [&](int) {
        {
            App captured(2, {0, 1});
            captured.init(ids);
            App other(2, {0, 1});
            const Graphs graphs(captured);
            body(graphs, other, ids);
            captured.finish_sum(kSmall);
            captured.destroy();
        }
        await_no_leaks(2);
    });
}

}  // namespace

CHECK(memory_is_bounded_while_a_sibling_waits) {
    Ids ids;
    const Countdown has_lived(1);
    run_processes(1, [&](int) { live_beside_a_receive({0, 1}, ids, has_lived); });
}

CHECK(memory_is_bounded_while_another_process_waits) {
    live_beside_a_receive_in_two_processes(false);
}

CHECK(memory_is_bounded_with_inboxes_on_the_host) {
    set("NCCL_P2P_DISABLE", "1");
    live_beside_a_receive_in_two_processes(false);
}

CHECK(memory_is_bounded_with_remote_links) { live_beside_a_receive_in_two_processes(true); }

// Rank 1 cannot unmap while its receive waits, and each mapping keeps a freed buffer alive.
CHECK(mappings_of_freed_buffers_are_bounded_while_a_peer_waits) {
    constexpr long kBuffers = 12, kMostHeld = 9;
    Ids ids;
    const Countdown is_waiting(2), has_registered(2), has_looked(2);
    run_processes(2, [&](int rank) {
        App waiting(2, {rank}), app(2, {rank});
        waiting.init(ids);
        app.init(ids);
        Footprint before = footprint(app);
        if (rank == 1) receive(waiting.members[0]);
        is_waiting.arrive_and_wait();
        for (long count = 0; rank == 0 && count < kBuffers; ++count) {
            void *buffer, *handle;
            nccl(ncclMemAlloc(&buffer, 1 << 20));
            nccl(ncclCommRegister(app.members[0].comm, buffer, 1 << 20, &handle));
            nccl(ncclCommDeregister(app.members[0].comm, handle));
            nccl(ncclMemFree(buffer));
            usleep(20'000);
        }
        has_registered.arrive_and_wait();
        for (const auto& [kind, count] : footprint(app)) {
            if (rank == 1 && !kind.starts_with("KiB"))
                EXPECT(count - before[kind] <= kMostHeld, std::to_string(count) + " " + kind);
        }
        has_looked.arrive_and_wait();
        if (rank == 0) send(waiting.members[0]);
        waiting.wait();
    });
}

CHECK(memory_is_bounded_while_graphs_live) {
    with_live_graphs([](const Graphs& graphs, App& other, Ids& ids) {
        expect_bounded_lives(other, ids);
        graphs.replay(0);
        graphs.replay(1);
    });
}

// A free that began between the replays would wait for the first, and hold up the second.
CHECK(memory_is_not_freed_between_two_ranks_replays) {
    with_live_graphs([](const Graphs& graphs, App& other, Ids& ids) {
        other.init(ids);
        standInDelayFrees(true);
        other.destroy();
        usleep(300'000);
        graphs.replay(0);
        standInDelayFrees(false);
        usleep(100'000);
        graphs.replay(1);
    });
}

// Rank 0 always has receives enqueued, for which rank 1 sends at its own pace.
CHECK(memory_is_freed_in_a_process_that_is_never_idle) {
    struct Shared {
        std::atomic<int> receives, sends;
        std::atomic<bool> is_freed;
    };
    Shared& shared = *static_cast<Shared*>(shared_memory(sizeof(Shared)));
    Ids ids;
    run_processes(2, [&](int rank) {
        App busy(2, {rank});
        busy.init(ids);
        App other(2, {rank});
        const long allocations = footprint(busy)["allocations"];
        other.init(ids);
        const auto stay_ahead = [&] {
            for (; shared.receives < shared.sends + 8; ++shared.receives) receive(busy.members[0]);
        };
        if (rank == 0) stay_ahead();
        other.destroy();
        if (rank == 0) {
            await([&] { return stay_ahead(), footprint(busy)["allocations"] == allocations; },
                  standInLiveObjects);
            shared.is_freed = true;
        }
        while (rank == 1 && (!shared.is_freed || shared.sends < shared.receives)) {
            usleep(4000);
            if (shared.sends == shared.receives) continue;
            send(busy.members[0]);
            ++shared.sends;
        }
        busy.wait();
        busy.destroy();
    });
}
