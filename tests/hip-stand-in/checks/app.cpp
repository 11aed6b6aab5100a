#include "app.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <utility>

void nccl(ncclResult_t result) {
    EXPECT(hipPeekAtLastError() == hipSuccess, "the library's error shows in hipGetLastError");
    if (result != ncclSuccess) throw Failure{result, ncclGetLastError(nullptr)};
}

ncclUniqueId Ids::next(bool makes_it) {
    Slot& slot = *slots++;
    if (makes_it) {
        EXPECT(ncclGetUniqueId(&slot.id) == ncclSuccess, ncclGetLastError(nullptr));
        slot.is_ready = true;
    }
    await([&] { return slot.is_ready.load(); }, [] { return "no id came"; });
    return slot.id;
}

Member::Member(int rank) : rank(rank) {
    std::vector<int> values(kLarge);
    std::iota(values.begin(), values.end(), 1000 * rank);
    HIP(hipSetDevice(rank));
    HIP(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    HIP(hipStreamCreateWithFlags(&side_stream, hipStreamNonBlocking));
    HIP(hipMalloc(reinterpret_cast<void**>(&input), 4 * kLarge));
    HIP(hipMalloc(reinterpret_cast<void**>(&output), 4 * kLarge));
    HIP(hipMemcpyHtoDAsync(input, values.data(), 4 * kLarge, stream));
}

Member::~Member() {
    HIP(hipFree(input));
    HIP(hipFree(output));
    HIP(hipStreamDestroy(stream));
    HIP(hipStreamDestroy(side_stream));
}

void Member::expect_output(size_t count, const std::function<int(int)>& wanted) const {
    std::vector<int> got(count);
    HIP(hipMemcpyDtoHAsync(got.data(), output, 4 * count, stream));
    for (int index = 0; index < int(count); ++index) {
        EXPECT(got[index] == wanted(index), "at element " + std::to_string(index));
    }
}

void Member::clear_output() const { HIP(hipMemsetD8Async(output, 0xff, 4 * kLarge, stream)); }

App::App(int ranks, const std::vector<int>& own) : ranks(ranks) {
    for (const int rank : own) members.emplace_back(rank);
}

App::~App() {
    for (const Member& member : members) nccl(ncclCommAbort(member.comm));
}

void App::each(const std::function<void(Member&)>& body) {
    if (members.size() == 1) return body(members[0]);
    nccl(ncclGroupStart());
    try {
        for (Member& member : members) body(member);
    } catch (const Failure&) {
        ncclGroupEnd();
        throw;
    }
    nccl(ncclGroupEnd());
}

void App::init(Ids& ids) {
    const ncclUniqueId id = ids.next(members[0].rank == 0);
    each([&](Member& member) {
        HIP(hipSetDevice(member.rank));
        nccl(ncclCommInitRank(&member.comm, ranks, id, member.rank));
    });
}

void App::enqueue_sum(size_t count) {
    each([&](Member& member) {
        nccl(ncclAllReduce(member.input, member.output, count, ncclInt32, ncclSum, member.comm,
                           member.stream));
    });
}

void App::wait() {
    const auto is_done = [&] {
        bool is_done = true;
        for (const Member& member : members) {
            ncclResult_t state;
            nccl(ncclCommGetAsyncError(member.comm, &state));
            if (state != ncclSuccess) throw Failure{state, ncclGetLastError(member.comm)};
            is_done &= hipStreamQuery(member.stream) == hipSuccess;
        }
        return is_done;
    };
    await(is_done, [] { return "a stream is stuck, and its communicator reports no error"; });
}

void App::finish_sum(size_t count) {
    wait();
    for (const Member& member : members) {
        member.expect_output(count, [&](int index) { return ranks * (index + 500 * (ranks - 1)); });
        member.clear_output();
    }
}

void App::sum_both_sizes() {
    for (const size_t count : {kSmall, kLarge}) {
        enqueue_sum(count);
        finish_sum(count);
    }
}

void App::destroy() {
    each([](Member& member) { nccl(ncclCommFinalize(member.comm)); });
    for (Member& member : members) nccl(ncclCommDestroy(std::exchange(member.comm, nullptr)));
}

void receive(const Member& member) {
    nccl(ncclRecv(member.output, kSmall, ncclInt32, 1 - member.rank, member.comm, member.stream));
}

void send(const Member& member) {
    nccl(ncclSend(member.input, kSmall, ncclInt32, 1 - member.rank, member.comm, member.stream));
}

long live_count(const std::string& wanted) {
    std::istringstream list(standInLiveObjects());
    std::string kind;
    for (long count; list >> count >> std::ws && std::getline(list, kind, ',');) {
        if (kind == wanted) return count;
    }
    return 0;
}

void expect_totals(const std::string& kind, size_t calls, size_t bytes) {
    const std::string command = " metrics --pid " + std::to_string(getpid());
    FILE* const pipe = popen((std::getenv("OXCCL_TEST_COMMAND") + command).c_str(), "r");
    std::string text;
    for (int letter; pipe && (letter = std::fgetc(pipe)) != EOF;) text += char(letter);
    EXPECT(pipe && pclose(pipe) == 0, text);
    const auto total = [&](const std::string& name) {
        const size_t at = text.find('"' + kind + '"', text.find("\noxccl_" + name + "_total{"));
        EXPECT(at != text.npos, text);
        return size_t(std::stod(text.substr(text.find("} ", at) + 2)));
    };
    EXPECT(total("calls") == calls && total("call_bytes") == bytes, text);
}

void use_virtual_memory() {
    set("OXCCL_TEST_HIP_VERSION", "71500000");
    set("NCCL_CUMEM_ENABLE", "1");
}

void await_no_leaks(int devices) {
    const auto is_clean = [&] {
        const std::string live = standInLiveObjects();
        for (int opened = 1; opened <= devices; ++opened) {
            const std::string count = std::to_string(opened);
            if (live == count + " modules, " + count + " streams") return true;
        }
        return live.empty();
    };
    await(is_clean, [] { return std::string("the process holds ") + standInLiveObjects(); });
}
