// The channels, slots and protocol that each kind of GPU gets.
#include "app.h"

namespace {

constexpr int kGpus = 8;

// Runs `body` on ranks of one process, and returns the log.
std::string run_on(int ranks, const std::function<void(App&)>& body) {
    set("NCCL_DEBUG", "INFO");
    set("NCCL_DEBUG_SUBSYS", "INIT,TUNING");
    Ids ids;
    return run_processes(1, [&](int) {
        std::vector<int> own;
        for (int rank = 0; rank < ranks; ++rank) own.push_back(rank);
        App app(ranks, own);
        app.init(ids);
        body(app);
        app.destroy();
    });
}

std::string sizes(int channels, int slot_kib, int p2p_slot_kib, int p2p_channels) {
    return "has " + std::to_string(channels) + " coll channels with slots of " +
           std::to_string(slot_kib) + " KiB, " + std::to_string(p2p_channels) +
           " p2p channels per peer with slots of " + std::to_string(p2p_slot_kib) +
           " KiB, and LL buffers of 5120 bytes";
}

int filler(int rank, size_t index) { return int(index) + 1000 * rank; }

// A large buffer on each rank, whose elements are those of `filler`.
struct Buffers {
    Buffers(App& app, size_t count) : count(count) {
        std::vector<int> values(count);
        for (const Member& member : app.members) {
            for (size_t at = 0; at < count; ++at) values[at] = filler(member.rank, at);
            HIP(hipSetDevice(member.rank));
            HIP(hipMalloc(reinterpret_cast<void**>(&of[member.rank]), 4 * count));
            HIP(hipMemcpyHtoDAsync(of[member.rank], values.data(), 4 * count, member.stream));
        }
    }
    ~Buffers() {
        for (int* buffer : of) HIP(hipFree(buffer));
    }

    void expect(const Member& member, const std::function<int(size_t)>& wanted) const {
        std::vector<int> got(count);
        HIP(hipMemcpyDtoHAsync(got.data(), of[member.rank], 4 * count, member.stream));
        for (size_t at = 0; at < count; ++at) EXPECT(got[at] == wanted(at), std::to_string(at));
    }

    const size_t count;
    int* of[kGpus] = {};
};

// Each rank's part has a chunk for every channel.
void sum_on_all_channels(App& app) {
    const Buffers data(app, kGpus * 60 * 2048);
    app.each([&](Member& member) {
        int* buffer = data.of[member.rank];
        nccl(ncclAllReduce(buffer, buffer, data.count, ncclInt32, ncclSum, member.comm,
                           member.stream));
    });
    app.wait();
    for (const Member& member : app.members)
        data.expect(member, [](size_t at) { return kGpus * (int(at) + 500 * (kGpus - 1)); });
}

// Sends fill a slot on each of every link's channels, and stay there over a suspension.
void exchange_with_all(App& app) {
    constexpr size_t kPart = 8 * 4096;
    const Buffers sent(app, kGpus * kPart), received(app, kGpus * kPart);
    const auto with_each_peer = [&](auto call, const Buffers& data) {
        app.each([&](Member& member) {
            for (int peer = 0; peer < kGpus; ++peer) {
                if (peer == member.rank) continue;
                nccl(call(data.of[member.rank] + peer * kPart, kPart, ncclInt32, peer, member.comm,
                          member.stream));
            }
        });
        app.wait();
    };
    with_each_peer(ncclSend, sent);
    app.each([](Member& member) { nccl(ncclCommSuspend(member.comm, NCCL_SUSPEND_MEM)); });
    app.each([](Member& member) { nccl(ncclCommResume(member.comm)); });
    with_each_peer(ncclRecv, received);
    for (const Member& member : app.members) {
        received.expect(member, [&](size_t at) {
            return filler(at / kPart, member.rank * kPart + at % kPart);
        });
    }
}

std::string run_on_mi300x(const std::function<void(App&)>& body) {
    use_machine("mi300x");
    set("OXCCL_TEST_HIP_UNITS", "304");
    return run_on(kGpus, body);
}

}  // namespace

CHECK(eight_mi300x_get_eight_blocks_a_link_and_large_slots) {
    const std::string log = run_on_mi300x([](App& app) {
        sum_on_all_channels(app);
        exchange_with_all(app);
    });
    EXPECT(occurrences(log, sizes(56, 128, 128, 8)) == kGpus && !occurrences(log, "WARN"), log);
}

CHECK(eight_mi300x_keep_their_slots_when_asked_for_112_channels) {
    set("NCCL_MIN_NCHANNELS", "112");
    const std::string log = run_on_mi300x([](App& app) {
        app.enqueue_sum(kSmall);
        app.finish_sum(kSmall);
        sum_on_all_channels(app);
    });
    EXPECT(occurrences(log, sizes(60, 128, 128, 8)) == kGpus, log);
    EXPECT(occurrences(log, "112 channels, and a communicator has 60: its inboxes") == 1, log);
}

// The kernels that run are the CPU's, whatever the architecture.
CHECK(gfx12_takes_ll_only_through_gpu_memory) {
    set("OXCCL_TEST_HIP_ARCH", "gfx1201");
    // The first release with uncached memory there. Before, the stand-in's polls never see a peer.
    set("OXCCL_TEST_HIP_VERSION", "70200000");
    const auto runs_by = [](const char* protocol) {
        const std::string log = run_on(2, [](App& app) {
            app.enqueue_sum(kSmall);
            app.finish_sum(kSmall);
        });
        EXPECT(occurrences(log, std::string(" proto ") + protocol) == 2, log);
    };
    runs_by("LL");
    set("OXCCL_TEST_HIP_REFUSE_PEERS", "1");
    runs_by("SIMPLE");
    set("OXCCL_TEST_HIP_REFUSE_PEERS", "0");
    set("NCCL_P2P_DISABLE", "1");
    runs_by("SIMPLE");
}
