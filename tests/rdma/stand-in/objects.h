// The objects of the stand-in libibverbs. One lock guards them all.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

using Clock = std::chrono::steady_clock;
using Gid = std::array<uint8_t, 16>;

struct Device : ibv_device {
    std::string root, folder;
};

struct Region : ibv_mr {
    // "host", "peer-memory" or "dma-buf".
    std::string kind;
    uint64_t iova, offset, written = 0, read = 0;
    unsigned access;
    // As in GpuPlace.
    int64_t gpu;
};

// A write that is not yet visible: it has not crossed the bus to the GPU, or it has been overtaken.
struct PostedWrite {
    const Region* region;
    uint32_t pair;
    char* target;
    std::string bytes;
};

// A device has one port.
struct Context : ibv_context {
    Device where;
    bool active = false, flushes = true, reorders = false, traces = false;
    // The ECE options that it has, if it has a vendor.
    ibv_ece ece{};
    // Those that the next pair may use, on an ionic device.
    unsigned pipelines = 0;
    // What does not leave the port.
    std::string loss;
    // Packets reach only the ports that have the same.
    size_t network = 0;
    std::map<int, Gid> gids;
    std::deque<ibv_event_type> events;
    std::deque<PostedWrite> posted;
    std::map<uint32_t, Region*> regions;
    uint64_t bytes_written = 0, bytes_read = 0;
    int children = 0;
    // How many were ever made. A domain's handle is its number.
    uint32_t domains = 0;
};

struct Completions : ibv_cq {
    std::deque<ibv_wc> entries;
    std::atomic<bool> any{false};
    int pairs = 0;
};

struct Send {
    ibv_send_wr request;
    ibv_sge local;
};

struct Receive {
    uint64_t id;
    ibv_sge local;
};

struct Pair : ibv_qp {
    int socket;
    ibv_qp_cap limits;
    ibv_qp_attr set;
    Gid source;
    ibv_ece ece;
    std::optional<uint32_t> asked_ece;
    // Whether the first send waits for its deadline before it is transmitted at all.
    bool delayed = false;
    std::deque<Send> sends;
    // Finished sends that hold their places in the queue until a later one gives a completion.
    uint32_t unsignalled = 0;
    std::deque<Receive> receives;
    // Of the first send. One packet is in flight at a time.
    uint32_t bytes_sent = 0;
    int retries = 0;
    Clock::time_point deadline;
};

struct World {
    std::mutex lock;
    std::set<Context*> contexts;
    std::map<uint32_t, Pair*> pairs;
    int poller, watcher;
    long objects = 0;
};

// The first call starts the thread that plays the adapters.
World& world();

inline Context& context_of(ibv_context* context) { return *static_cast<Context*>(context); }

// Ends the process when the caller breaks a rule of verbs.
void require(bool holds, const char* rule);
// Adds a line to the file "journal" in the root.
void journal(const Context&, const std::string& line);

// In the device's folder.
bool has_file(const Context&, const char* name);
void read_port(Context&);

// Gives the pair a number and a socket.
bool attach(Pair&);
void detach(Pair&);
// Begins the first send.
void begin_send(Pair&);
void enter_error(Pair&);
// Makes the posted writes that `which` picks visible.
template <typename Choice>
void land(Context& context, Choice which) {
    std::erase_if(context.posted, [&](const PostedWrite& write) {
        if (which(write)) write.bytes.copy(write.target, write.bytes.size());
        return which(write);
    });
}
