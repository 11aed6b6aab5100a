// Kernels from our nccl_device.h, for device_api.py. A window has a row for each rank, and each
// thread has a word in each row.

#include <nccl_device.h>

#define KERNEL extern "C" __attribute__((global)) void

constexpr int kRounds = 3;

NCCL_DEVICE_INLINE int valueOf(int rank, int round) {
    return 10000 * (rank + 1) + 1000 * round + ncclCoopCta().thread_rank();
}

// Counts the right values in this rank's rows.
NCCL_DEVICE_INLINE void tally(const ncclDevComm& comm, ncclWindow_t window, int round, int* right) {
    const ncclCoopCta cta;
    const int* rows = ncclSymPtr<int>(window).localPtr();
    for (int rank = 0; rank < comm.nRanks; ++rank) {
        // Another wave's word, so that the barrier must order the whole block.
        const int thread = (cta.thread_rank() + 64) % cta.size();
        const int want = valueOf(rank, round) - cta.thread_rank() + thread;
        right[cta.thread_rank()] += rows[rank * cta.size() + thread] == want;
    }
}

KERNEL barrier_and_store(ncclDevComm comm, ncclWindow_t window, int* right) {
    const ncclCoopCta cta;
    const auto own = ncclSymPtr<int>(window) + comm.rank * cta.size() + cta.thread_rank();
    ncclLsaBarrierSession<ncclCoopCta> barrier(cta, comm, ncclTeamTagLsa(), 0);
    for (int round = 0; round < kRounds; ++round) {
        barrier.sync(cta, cuda::memory_order_acq_rel);
        for (int peer = 0; peer < comm.nRanks; ++peer)
            *own.peerPtr(peer) = valueOf(comm.rank, round);
        barrier.sync(cta, cuda::memory_order_acq_rel);
        tally(comm, window, round, right);
    }
}

KERNEL put_and_signal(ncclDevComm comm, ncclWindow_t window, int* right) {
    const ncclCoopCta cta;
    const ncclGin gin(comm, 0);
    const auto row = ncclSymPtr<int>(window) + comm.rank * cta.size();
    ncclBarrierSession<ncclCoopCta> barrier(cta, ncclTeamTagWorld(), gin, 0);
    for (int round = 0; round < kRounds; ++round) {
        barrier.sync(cta, cuda::memory_order_acq_rel);
        row.localPtr()[cta.thread_rank()] = valueOf(comm.rank, round);
        gin.put(ncclTeamWorld(comm), 1 - comm.rank, row, row, cta.size(), ncclGin_SignalInc{0},
                ncclGin_None{}, cta);
        gin.waitSignal(cta, 0, round + 1);
        tally(comm, window, round, right);
        gin.flush(cta);
    }
}
