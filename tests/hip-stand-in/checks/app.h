// A small application: the ranks that one process drives, each on the device of its number.
#pragma once

#include <rccl/rccl.h>

#include <atomic>
#include <deque>
#include <exception>
#include <vector>

#include "check.h"

// An error that the library returned.
struct Failure : std::exception {
    Failure(ncclResult_t result, const char* message) : result(result), message(message) {}
    const char* what() const noexcept override { return message.c_str(); }

    ncclResult_t result;
    std::string message;
};

// Throws a Failure unless `result` is success. Either way, the call must have left HIP's last
// error alone.
void nccl(ncclResult_t result);

// Make it before the processes, which each take the same ids from it in the same order.
class Ids {
public:
    ncclUniqueId next(bool makes_it);

private:
    struct Slot {
        std::atomic<bool> is_ready;
        ncclUniqueId id;
    };
    Slot* slots = static_cast<Slot*>(shared_memory(32 * sizeof(Slot)));
};

// Lets processes wait until `count` of them have got somewhere. Make it before them.
class Countdown {
public:
    explicit Countdown(int count) { *left = count; }
    void arrive() const { --*left; }
    void arrive_and_wait() const { arrive(), wait(); }
    void wait() const {
        await([&] { return *left == 0; }, [] { return "another process is stuck"; });
    }

private:
    std::atomic<int>* left = static_cast<std::atomic<int>*>(shared_memory(sizeof(int)));
};

// One size for each protocol, in 32-bit elements.
constexpr size_t kSmall = 64;
constexpr size_t kLarge = 96 << 10;

// Has two streams, and two buffers of kLarge elements. Element i of the input is i + 1000 * rank.
struct Member {
    explicit Member(int rank);
    Member(const Member&) = delete;
    ~Member();

    void expect_output(size_t count, const std::function<int(int index)>& wanted) const;
    void clear_output() const;

    const int rank;
    hipStream_t stream = nullptr;
    hipStream_t side_stream = nullptr;
    int* input = nullptr;
    int* output = nullptr;
    ncclComm_t comm = nullptr;
};

class App {
public:
    App(int ranks, const std::vector<int>& own);
    // Aborts whatever was not destroyed.
    ~App();

    // Calls `body` for each member, in a group if there are several.
    void each(const std::function<void(Member&)>& body);

    void init(Ids& ids);
    void enqueue_sum(size_t count);
    // Waits for the streams as a careful application does, and throws if a communicator fails.
    void wait();
    // Waits, checks the outputs and clears them.
    void finish_sum(size_t count);
    void sum_both_sizes();
    void destroy();

    const int ranks;
    std::deque<Member> members;
};

// A small message between ranks 0 and 1, on the member's stream.
void receive(const Member& member);
void send(const Member& member);

// How many objects of a kind the process holds, as standInLiveObjects names them.
long live_count(const std::string& kind);

// Checks what `oxccl metrics` says of the process's one rank.
void expect_totals(const std::string& kind, size_t calls, size_t bytes);

// For the processes that start later: the only HIP and setting with which the library maps memory.
void use_virtual_memory();

// Waits until the process holds only what the library keeps for good on each of `devices`.
void await_no_leaks(int devices);
