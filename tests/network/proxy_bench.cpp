// Times the network proxy on the host back end, with each rank as a host of its own.
//
//     proxy_bench rate SLOW_NIC_PLUGIN RANKS   chunks a second over a plugin that copies nothing
//     proxy_bench links RANKS                  a round trip over TCP, beside idle links
//     proxy_bench communicators COUNT          the same, beside idle communicators
//
// The rate is measured twice. With the kernel's side played inside the plugin's calls, it is by the
// proxy's processor time, and holds on a busy machine. Played from another core, it includes the
// cache misses that a GPU's writes would cause, and needs two free cores. That figure and the round
// trips are the best of many short windows, since other programs only ever slow one down.

#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <deque>
#include <fstream>
#include <mutex>
#include <string>
#include <vector>

#include "abi.h"

namespace {

// ---- The ranks ----

struct Shared {
    ncclUniqueId id;
    std::atomic<int> arrivals;
}* shared;
int rank, ranks;

void require(bool holds, const char* otherwise) {
    if (holds) return;
    fprintf(stderr, "proxy_bench: rank %d: %s\n", rank, otherwise);
    if (rank) kill(getppid(), SIGTERM);
    _exit(1);
}

void check(ncclResult_t result) {
    if (result != ncclSuccess) require(false, ncclGetLastError(nullptr));
}

double microseconds(clockid_t clock = CLOCK_MONOTONIC) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

// Ranks that wait for long hardly ever wake.
void barrier() {
    static int passed;
    ++passed, ++shared->arrivals;
    for (int pause = 100; shared->arrivals < passed * ranks; pause = std::min(2 * pause, 200000))
        usleep(pause);
}

void start_ranks(int count) {
    require(count >= 2, "it takes 2 ranks or more");
    ranks = count;
    const int access = PROT_READ | PROT_WRITE;
    shared = (Shared*)mmap(nullptr, sizeof *shared, access, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "cannot map memory");
    for (int next = 1; next < ranks && rank == 0; next++) {
        const pid_t child = fork();
        require(child >= 0, "cannot fork");
        if (child == 0) rank = next, prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("OXCCL_BACKEND", "host", 1);
}

ncclComm_t join() {
    if (rank == 0) check(ncclGetUniqueId(&shared->id));
    barrier();
    ncclComm_t comm;
    check(ncclCommInitRank(&comm, ranks, shared->id, rank));
    return comm;
}

std::vector<char> input(4 << 20), output(4 << 20);

// Makes links of every class.
void connect_all(ncclComm_t comm) {
    for (const size_t bytes : {8, 1 << 20})
        check(ncclAllReduce(input.data(), output.data(), bytes, ncclInt8, ncclSum, comm, nullptr));
    check(ncclAlltoAll(input.data(), output.data(), 8, ncclInt8, comm, nullptr));
}

// Between rank 0 and `peer`. Other ranks do nothing.
void round_trip(ncclComm_t comm, int peer, size_t bytes) {
    if (rank != 0 && rank != peer) return;
    if (rank == 0) check(ncclSend(input.data(), bytes, ncclInt8, peer, comm, nullptr));
    check(ncclRecv(output.data(), bytes, ncclInt8, peer - rank, comm, nullptr));
    if (rank == peer) check(ncclSend(output.data(), bytes, ncclInt8, 0, comm, nullptr));
}

// ---- Round trips ----

// In microseconds. The mean shows costs that are too rare to be in the best window.
struct TripTime {
    double best, mean_on_cpu;
};

TripTime time_round_trips(ncclComm_t comm) {
    constexpr int kTrips = 10;
    barrier();
    // What has just been used is not idle yet.
    sleep(1);
    double best = 1e9, trips = 0;
    const double cpu_before = microseconds(CLOCK_PROCESS_CPUTIME_ID);
    const double end = microseconds() + 1e6;
    // Rank 0's messages say whether another window follows.
    for (bool goes_on = rank < 2; goes_on; goes_on = output[0], trips += kTrips) {
        const double start = microseconds();
        input[0] = start < end;
        for (int trip = 0; trip < kTrips; trip++) round_trip(comm, 1, 8);
        best = std::min(best, (microseconds() - start) / kTrips);
    }
    const double cpu = microseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_before;
    barrier();
    return {best, cpu / trips};
}

template <class AddIdle>
void compare_round_trips(const std::string& idle, AddIdle add_idle) {
    const ncclComm_t comm = join();
    const TripTime alone = time_round_trips(comm);
    add_idle(comm);
    const TripTime beside = time_round_trips(comm);
    if (rank > 0) return;
    const auto print = [](const char* what, double before, double after) {
        printf("  %s: %.1f and %.1f us, %.2fx\n", what, before, after, after / before);
    };
    printf("a round trip, alone and beside %s\n", idle.c_str());
    print("best window", alone.best, beside.best);
    print("mean processor time", alone.mean_on_cpu, beside.mean_on_cpu);
}

// ---- A plugin that carries real data until a connection is played, and then nothing ----

struct Connection {
    struct Request {
        Connection* connection;
        void* real;
    } requests[32];
    unsigned started = 0;
    char* slots;
    size_t bytes;
    bool sending = false;
    std::atomic<bool> was_used = false, is_played = false;
    std::atomic<ox::u64>* control;

    std::atomic<ox::u64>& word(size_t at) const { return control[at / 8]; }
    std::atomic<ox::u64>& kernels_counter() const {
        return word(sending ? ox::kPostedAt : ox::kFreedAt);
    }

    void* track(void* real) { return real ? &(requests[started++ % 32] = {this, real}) : nullptr; }
};

std::mutex registering;
std::deque<Connection> connections;

// The connection stands in for the registration, which the real plugin has no use for.
int add_region(void*, void* data, size_t bytes, int, Connection** region) {
    const std::lock_guard<std::mutex> lock(registering);
    *region = &connections.emplace_back();
    (*region)->slots = (char*)data, (*region)->bytes = bytes;
    return 0;
}

int (*real_isend)(void*, void*, int, int, Connection*, void**);
int isend(void* end, void* data, int bytes, int tag, Connection* connection, void** request) {
    void* real = connection;
    connection->sending = true;
    const int result =
        connection->is_played ? 0 : real_isend(end, data, bytes, tag, nullptr, &real);
    return *request = connection->track(real), result;
}

int (*real_irecv)(void*, int, void**, int*, int*, Connection**, void**);
int irecv(void* end, int count, void** data, int* bytes, int* tags, Connection** connection,
          void** request) {
    void* real = *connection;
    const int result =
        (*connection)->is_played ? 0 : real_irecv(end, count, data, bytes, tags, nullptr, &real);
    return *request = (*connection)->track(real), result;
}

// While this is set, the end of each request plays the kernel's side.
std::atomic<bool> plays_inline;
std::atomic<pthread_t> proxy;

int (*real_test)(Connection::Request*, int*, int*);
int test(Connection::Request* request, int* done, int* bytes) {
    Connection& connection = *request->connection;
    if (connection.is_played) {
        auto& own = connection.kernels_counter();
        if (plays_inline) own.store(own + 1, std::memory_order_release);
        return *done = 1, *bytes = 0;
    }
    const int result = real_test((Connection::Request*)request->real, done, bytes);
    if (*done) connection.was_used = true, proxy = pthread_self();
    return result;
}

void wrap_plugin(const char* path) {
    enum { kAddRegion = 7, kIsend = 10, kIrecv = 11, kTest = 13 };
    void* plugin = dlopen(path, RTLD_NOW);
    require(plugin, "cannot load the plugin");
    void** table = (void**)dlsym(plugin, "ncclNetPlugin_v8");
    require(table, "the plugin has no table of version 8");
    const auto wrap = [&](int member, auto& real, auto* wrapper) {
        real = (decltype(wrapper))table[member];
        table[member] = (void*)wrapper;
    };
    table[kAddRegion] = (void*)add_region;
    wrap(kIsend, real_isend, isend), wrap(kIrecv, real_irecv, irecv), wrap(kTest, real_test, test);
    setenv("NCCL_NET_PLUGIN", path, 1), setenv("NCCL_NET", "slow", 1);
    setenv("SLOW_NIC_GBPS", "1e6", 1), setenv("SLOW_NIC_US", "0", 1);
}

// ---- The kernel's side ----

// A FIFO in host memory is one mapping: its channels' control blocks, and then their slots.
std::atomic<ox::u64>* find_control(const Connection& connection) {
    std::ifstream maps("/proc/self/maps");
    const auto slots = (unsigned long)connection.slots;
    for (std::string line; std::getline(maps, line);) {
        unsigned long start, end;
        if (sscanf(line.c_str(), "%lx-%lx", &start, &end) != 2 || slots < start || slots >= end)
            continue;
        const size_t channel = (slots - start) / connection.bytes;
        return (std::atomic<ox::u64>*)(start + channel * ox::kControlBytes);
    }
    require(false, "a FIFO is in no mapping");
    return nullptr;
}

using Played = std::vector<Connection*>;

// Fills every free slot, and empties every full one.
void play(const Connection& it) {
    const ox::u64 limit = it.sending ? it.word(ox::kFreedAt) + ox::kSlots : +it.word(ox::kPostedAt);
    for (ox::u64 count = it.kernels_counter(); count != limit;)
        it.kernels_counter().store(++count, std::memory_order_release);
}

// The chunks that the proxy finishes in its slower direction, for each microsecond of `clock`.
template <class Work>
double chunks_a_microsecond(const Played& played, clockid_t clock, Work work) {
    double chunks[2] = {};
    const auto count = [&](double sign) {
        for (const Connection* it : played)
            chunks[it->sending] += sign * it->word(it->sending ? ox::kFreedAt : ox::kPostedAt);
    };
    const double start = microseconds(clock);
    count(-1), work(), count(1);
    return std::min(chunks[0], chunks[1]) / (microseconds(clock) - start);
}

double rate_from_this_core(const Played& played) {
    const auto window = [&] {
        for (const double end = microseconds() + 1000; microseconds() < end;)
            for (const Connection* each : played) play(*each);
    };
    double best = 0;
    for (int round = 0; round < 500; round++)
        best = std::max(best, chunks_a_microsecond(played, CLOCK_MONOTONIC, window));
    return best;
}

double rate_inline(const Played& played) {
    clockid_t clock;
    require(pthread_getcpuclockid(proxy, &clock) == 0, "the proxy has no clock");
    // Once the proxy has caught up, the senders get slots to start from, and the receivers free
    // all.
    for (const Connection* it : played) {
        const ox::u64 lead = it->sending ? 0 : ox::kSlots;
        while (it->word(ox::kPostedAt) - it->word(ox::kFreedAt) != lead) usleep(1000);
    }
    plays_inline = true;
    for (const Connection* it : played) it->kernels_counter() += ox::kSlots;
    usleep(200000);
    const double rate = chunks_a_microsecond(played, clock, [] { usleep(500000); });
    plays_inline = false;
    usleep(200000);
    return rate;
}

void measure_rate() {
    const ncclComm_t comm = join();
    connect_all(comm);
    barrier();
    sleep(1);
    for (Connection& connection : connections) connection.was_used = false;
    barrier();
    // The links of these calls are the ones to be played: two peers', where there are two.
    for (int trip = 0; trip < 20; trip++)
        round_trip(comm, 1 + trip % 2 % (ranks - 1), input.size());
    if (rank > 0) return;
    // The proxy posts receives for the slots that the last call freed.
    usleep(200000);

    Played played;
    for (Connection& connection : connections) {
        if (!connection.was_used) continue;
        connection.control = find_control(connection);
        require(connection.word(ox::kPostedAt) == connection.word(ox::kFreedAt) &&
                    connection.word(ox::kPostedAt) != 0,
                "a FIFO's counters are not where they were expected");
        connection.is_played = true;
        played.push_back(&connection);
    }
    require(!played.empty(), "the plugin was not used");
    printf("%zu channels busy, %zu idle\n", played.size(), connections.size() - played.size());
    for (const ox::u64 kib : {128, 256}) {
        // Nothing is copied, so smaller slots can stand for such chunks too.
        const ox::u64 room = played[0]->bytes / ox::kSlots - ox::kRemoteHeaderBytes;
        for (const Connection* each : played) {
            for (unsigned slot = 0; slot < ox::kSlots && each->sending; slot++)
                each->word(ox::kHeadersAt + 8 * slot) = std::min(kib << 10, room);
        }
        const auto print = [&](const char* how, double rate) {
            printf("  %d KiB, played %s: %.2f million chunks/s each way, %.0f GB/s\n", int(kib),
                   how, rate, rate * kib * 1.024);
        };
        print("in the plugin", rate_inline(played));
        print("from another core", rate_from_this_core(played));
    }
}

}  // namespace

int main(int count, char** words) {
    const std::string mode = count > 2 ? words[1] : "", number = words[count - 1];
    if (mode == "rate" && count == 4) {
        wrap_plugin(words[2]);
        start_ranks(atoi(words[3]));
        measure_rate();
    } else if (mode == "links") {
        start_ranks(atoi(words[2]));
        compare_round_trips("idle links among " + number + " ranks", connect_all);
    } else if (mode == "communicators") {
        start_ranks(2);
        compare_round_trips(number + " idle communicators", [&](ncclComm_t) {
            for (int made = 0; made < atoi(words[2]); made++) connect_all(join());
        });
    } else {
        require(false, "usage: rate PLUGIN RANKS | links RANKS | communicators COUNT");
    }
    fflush(stdout);
    barrier();
    while (rank == 0 && wait(nullptr) > 0) continue;
    // Played links could not be closed in good order.
    _exit(0);
}
