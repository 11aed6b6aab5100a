// What rccl.h declares beyond nccl.h.

#include <rccl/rccl.h>

#if !(RCCL_BFLOAT16 && RCCL_FLOAT8 && RCCL_GATHER_SCATTER && RCCL_ALLTOALLV && \
      RCCL_ALLREDUCE_WITH_BIAS && defined(NCCL_COMM_DUMP))
#error "a feature macro is missing"
#endif

static_assert(ncclFp8E4M3 == 10 && ncclFp8E5M2 == 11, "the old fp8 spellings");

int main() {
    std::unordered_map<std::string, std::string> state{{"key", "value"}};
    const auto before = state;
    return ncclCommDump(nullptr, state) == ncclSuccess && state == before ? 0 : 1;
}
