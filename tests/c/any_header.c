/* Uses the structs and constants of whichever header it is built against, ours or a vendor's from
 * 2.18 on, and checks their effect on the host back end. It is valid C99 and C++, and includes
 * rccl/rccl.h when USE_RCCL is defined, else nccl.h. */

#ifdef USE_RCCL
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#if NCCL_VERSION_CODE != NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) || \
    NCCL_VERSION(2, 8, 4) != 2804
#error "the header's version macros disagree"
#endif

/* What each library reports, and each of our headers declares. */
#ifdef USE_RCCL
#define LIBRARY_VERSION NCCL_VERSION(2, 30, 4)
#else
#define LIBRARY_VERSION NCCL_VERSION(2, 32, 7)
#endif

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, ncclGetLastError(NULL)); \
            exit(1);                                                                            \
        }                                                                                       \
    } while (0)

#define CALL(call) CHECK((call) == ncclSuccess)

enum { RANKS = 3, COUNT = 100003 };

static ncclUniqueId id, id_for_polling;
static float inputs[RANKS][COUNT];
static float outputs[RANKS][COUNT];

static void reduce_with_each_operator(ncclComm_t comm, int rank) {
    const ncclRedOp_t operators[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};
    const int64_t expected[] = {9, 24, 4, 2, 3};
    int64_t own = rank + 2, result = 0;
    ncclRedOp_t scaled_sum;

    for (int i = 0; i < 5; i++) {
        CALL(ncclAllReduce(&own, &result, 1, ncclInt64, operators[i], comm, NULL));
        CHECK(result == expected[i]);
    }
    CALL(ncclRedOpCreatePreMulSum(&scaled_sum, &own, ncclInt64, ncclScalarHostImmediate, comm));
    CALL(ncclAllReduce(&own, &result, 1, ncclInt64, scaled_sum, comm, NULL));
    CHECK(result == 4 + 9 + 16);
    CALL(ncclRedOpDestroy(scaled_sum, comm));

    for (int i = 0; i < COUNT; i++) {
        inputs[rank][i] = (float)((i + 1) * (rank + 1));
    }
    CALL(ncclAllReduce(inputs[rank], outputs[rank], COUNT, ncclFloat, ncclSum, comm, NULL));
    for (int i = 0; i < COUNT; i++) {
        CHECK(outputs[rank][i] == (float)((i + 1) * RANKS * (RANKS + 1) / 2));
    }
}

static void pass_round_a_ring(ncclComm_t comm, int rank) {
    const int previous = (rank + RANKS - 1) % RANKS;
    int received = -1;

    CALL(ncclGroupStart());
    CALL(ncclSend(&rank, 1, ncclInt, (rank + 1) % RANKS, comm, NULL));
    CALL(ncclRecv(&received, 1, ncclInt, previous, comm, NULL));
    CALL(ncclGroupEnd());
    CHECK(received == previous);
}

static void split_off_rank_0(ncclComm_t comm, int rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t rest = comm;
    int members[2] = {0, 0};

    CALL(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &rest, &config));
    if (rank == 0) {
        CHECK(rest == NCCL_COMM_NULL);
        return;
    }
    CALL(ncclAllGather(&rank, members, 1, ncclInt, rest, NULL));
    CHECK(members[0] == 2 && members[1] == 1);
    CALL(ncclCommDestroy(rest));
}

/* Each field that oxccl reads must be found where this header puts it. */
static void configure(int rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NCCL_COMM_NULL;
    ncclResult_t state = ncclInProgress;

    config.minCTAs = 3;
    config.maxCTAs = 2;
    CHECK(ncclCommInitRankConfig(&comm, RANKS, id_for_polling, rank, &config) ==
          ncclInvalidArgument);

    config.minCTAs = 2;
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&comm, RANKS, id_for_polling, rank, &config) == ncclInProgress);
    while (state == ncclInProgress) {
        sched_yield();
        CALL(ncclCommGetAsyncError(comm, &state));
    }
    CHECK(state == ncclSuccess);
    pass_round_a_ring(comm, rank);
    CALL(ncclCommDestroy(comm));
}

static void use_optional_calls(ncclComm_t comm, int rank) {
    int parts[RANKS] = {rank, rank, rank}, received[RANKS] = {0, 0, 0};

#ifdef NCCL_SIM_INFO_INITIALIZER
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    CALL(ncclGroupStart());
    CALL(ncclAllReduce(parts, received, RANKS, ncclInt, ncclSum, comm, NULL));
    CALL(ncclGroupSimulateEnd(&info));
    CHECK(info.estimatedTime > 0 && received[0] == 0);
#endif
#ifdef NCCL_COLLCONFIG_INITIALIZER
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "ring";
    CHECK(ncclAllReduceConfig(parts, received, 1, ncclInt, ncclSum, comm, NULL, &config) ==
          ncclInvalidArgument);
    config.forceAlgSelection = 0;
    CALL(ncclAllReduceConfig(parts, received, 1, ncclInt, ncclSum, comm, NULL, &config));
    CHECK(received[0] == 3);
#endif
#ifdef RCCL_ALLTOALLV
    const size_t counts[RANKS] = {1, 1, 1}, rising[RANKS] = {0, 1, 2}, falling[RANKS] = {2, 1, 0};
    CALL(ncclAllToAllv(parts, counts, rising, received, counts, falling, ncclInt, comm, NULL));
    CHECK(received[0] == 2 && received[1] == 1 && received[2] == 0);
#endif
    CALL(ncclBroadcast(parts, received, RANKS, ncclInt, 1, comm, NULL));
    CHECK(received[0] == 1 && received[2] == 1);
}

static void* run_rank(void* argument) {
    const int rank = *(const int*)argument;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NCCL_COMM_NULL;
    int ranks = 0;

    CALL(ncclCommInitRankConfig(&comm, RANKS, id, rank, &config));
    CALL(pncclCommCount(comm, &ranks));
    CHECK(ranks == RANKS);
    reduce_with_each_operator(comm, rank);
    pass_round_a_ring(comm, rank);
    split_off_rank_0(comm, rank);
    use_optional_calls(comm, rank);
    configure(rank);
    CALL(ncclCommFinalize(comm));
    CALL(ncclCommDestroy(comm));
    return NULL;
}

int main(void) {
    pthread_t threads[RANKS];
    int ranks[RANKS];
    int version = 0;

    CALL(ncclGetVersion(&version));
    CHECK(version == LIBRARY_VERSION);
#if defined(OXCCL_API_H_) && NCCL_MINOR > 27
    CHECK(version == NCCL_VERSION_CODE);
#endif
    CALL(ncclGetUniqueId(&id));
    CALL(ncclGetUniqueId(&id_for_polling));
    for (int rank = 0; rank < RANKS; rank++) {
        ranks[rank] = rank;
        CHECK(pthread_create(&threads[rank], NULL, run_rank, &ranks[rank]) == 0);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK(pthread_join(threads[rank], NULL) == 0);
    }
    return 0;
}
