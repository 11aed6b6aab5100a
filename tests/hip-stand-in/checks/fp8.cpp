// fp8 between a gfx942, where it is FNUZ, and the host, where it is OCP.
#include <cstdlib>

#include "app.h"

namespace {

constexpr int kHostRank = 1;

// A byte each of input and bias, and two of output, in the memory of the rank's back end.
class Bytes {
public:
    Bytes(int rank, uint8_t input) : is_on_gpu(rank != kHostRank), copy{input} {
        if (!is_on_gpu) return;
        HIP(hipMalloc(reinterpret_cast<void**>(&start), sizeof copy));
        HIP(hipMemcpyHtoDAsync(start, copy, sizeof copy, nullptr));
    }

    uint8_t* input() { return start; }
    uint8_t* bias() { return start + 1; }
    uint8_t* output() { return start + 2; }

    uint8_t result(int index) {
        if (is_on_gpu) {
            HIP(hipMemcpyDtoHAsync(copy, start, sizeof copy, nullptr));
            HIP(hipStreamSynchronize(nullptr));
        }
        return copy[2 + index];
    }

private:
    const bool is_on_gpu;
    uint8_t copy[4];
    uint8_t* start = copy;
};

void expect_refusal(ncclResult_t result) {
    const std::string message = ncclGetLastError(nullptr);
    EXPECT(result == ncclInvalidArgument, message);
    EXPECT(occurrences(message, "rank 0 encodes fp8 as FNUZ and rank 1 as OCP"), message);
    EXPECT(occurrences(message, "reduce in a wider type"), message);
}

}  // namespace

CHECK(ranks_that_differ_in_fp8_copy_it_but_refuse_to_reduce_it) {
    Ids ids;
    run_processes(2, [&](int rank) {
        if (rank == kHostRank) setenv("OXCCL_BACKEND", "host", 1);
        Bytes bytes(rank, rank == 0 ? 0x80 : 0x7f);
        uint8_t *input = bytes.input(), *output = bytes.output();
        ncclComm_t comm;
        nccl(ncclCommInitRank(&comm, 2, ids.next(rank == 0), rank));
        for (const ncclDataType_t type : {ncclFloat8e4m3, ncclFloat8e5m2}) {
            expect_refusal(ncclAllReduce(input, output, 1, type, ncclSum, comm, nullptr));
            expect_refusal(ncclReduce(input, output, 1, type, ncclMax, 0, comm, nullptr));
            expect_refusal(ncclReduceScatter(input, output, 1, type, ncclAvg, comm, nullptr));
            expect_refusal(ncclAllReduceWithBias(input, output, 1, type, ncclSum, comm, nullptr,
                                                 bytes.bias()));
            nccl(ncclAllGather(input, output, 1, type, comm, nullptr));
            EXPECT(bytes.result(0) == 0x80 && bytes.result(1) == 0x7f);
            nccl(ncclAllReduce(input, output, 1, ncclUint8, ncclSum, comm, nullptr));
            EXPECT(bytes.result(0) == 0xff);
        }
        nccl(ncclCommDestroy(comm));
    });
}
