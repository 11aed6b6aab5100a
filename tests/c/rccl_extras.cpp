// What rccl.h declares beyond nccl.h.

#include <rccl/rccl.h>

#include <cassert>

#if !(RCCL_BFLOAT16 && RCCL_FLOAT8 && RCCL_GATHER_SCATTER && RCCL_ALLTOALLV && \
      RCCL_ALLREDUCE_WITH_BIAS && defined(NCCL_COMM_DUMP))
#error "a feature macro is missing"
#endif

static_assert(ncclFp8E4M3 == 10 && ncclFp8E5M2 == 11, "the old fp8 spellings");

using State = std::unordered_map<std::string, std::string>;

// The library writes the map without libstdc++'s code, which must then be able to do all with it.
static void check_dump(ncclComm_t comm, int entries_before) {
    State state;
    for (int entry = 0; entry < entries_before; ++entry) state[std::to_string(entry)] = "kept";
    if (entries_before) state["rank"] = "stale";
    assert(ncclCommDump(comm, state) == ncclSuccess);
    const size_t size = state.size();
    assert(ncclCommDump(comm, state) == ncclSuccess && state.size() == size);

    assert(state.at("rank") == "0" && state.at("communicator").substr(0, 3) == "\"0x");
    assert(state.at("snapshots").find("allreduce(1 x int32, sum)") != std::string::npos);
    const State copy(state.begin(), state.end());
    assert(copy.size() == size && copy == state && state == copy);
    for (int entry = 0; entry < 100; ++entry) state[std::to_string(entry)] += " and grown";
    for (const auto& entry : copy) assert(state.erase(entry.first) == 1);
    assert(state.size() == size_t(100 - entries_before));
}

int main() {
    State state{{"key", "value"}};
    const State before = state;
    assert(ncclCommDump(nullptr, state) == ncclSuccess && state == before);

    ncclComm_t comm;
    int element = 1;
    assert(ncclCommInitAll(&comm, 1, nullptr) == ncclSuccess);
    assert(ncclAllReduce(&element, &element, 1, ncclInt32, ncclSum, comm, nullptr) == ncclSuccess);
    for (int entries_before : {0, 1, 12, 40}) check_dump(comm, entries_before);
    return ncclCommDestroy(comm);
}
