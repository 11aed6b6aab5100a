// Kernels that use nccl_device.h, with each rank a process: device_api [RANKS RANKS_A_HOST]...
//
// nvcc builds it for a GPU, against our header or NCCL's from 2.30. A C++ compiler builds it for
// the host back end, with OXCCL_HOST_KERNELS; a kernel is then one call of a function.

#ifdef USE_RCCL
#include <rccl/rccl.h>
#endif
#include <nccl_device.h>

#include <sys/wait.h>
#include <unistd.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, ncclGetLastError(nullptr)); \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define CALL(call) CHECK((call) == ncclSuccess)

constexpr int kMostRanks = 8, kCount = 1003, kRounds = 5, kSignalsInFlight = 300;

// Each rank's window.
struct Memory {
    int failedLine;
    uint64_t word;
    uint64_t wide[kMostRanks];
    uint16_t narrow[kMostRanks];
    alignas(16) int sent[kCount];
    alignas(16) int sums[kCount];
    alignas(16) int received[kMostRanks][kCount];
};

struct Job {
    ncclDevComm comm;
    ncclWindow_t window;
    Memory* own;
    ncclLLA2AHandle lines;
};

#ifdef __CUDACC__
#define KERNEL __global__ void
#define DEVICE __device__
#else
#define KERNEL static void
#define DEVICE static
#endif
#define EXPECT(condition) ((condition) ? 0 : job.own->failedLine = __LINE__)
#define FOR_EACH(i, count) for (int i = cta.thread_rank(); i < (count); i += cta.size())
#define AT(field) offsetof(Memory, field)

DEVICE int valueOf(int rank, int round, int i) { return 1000000 * round + 10000 * rank + i; }
DEVICE size_t rowOf(int rank) { return AT(received) + size_t(rank) * sizeof(Memory::sent); }

DEVICE void fill(const Job& job, int round) {
    ncclCoopCta cta;
    FOR_EACH(i, kCount) job.own->sent[i] = valueOf(job.comm.rank, round, i);
}

KERNEL loadsAndStores(Job job) {
    ncclCoopCta cta;
    const ncclTeam team = ncclTeamLsa(job.comm);
    const int first = ncclTeamRankToWorld(job.comm, team, 0);
    EXPECT(ncclFindWindow(cta, job.comm, job.own->sums) == job.window);
    ncclLsaBarrierSession<ncclCoopCta> barrier(cta, job.comm, ncclTeamTagLsa(), 1);
    for (int round = 0; round < kRounds; ++round) {
        fill(job, round);
        for (int peer = 0; peer < team.nRanks; ++peer) {
            int* row = (int*)ncclGetPeerPointer(job.window, rowOf(team.rank), first + peer);
            FOR_EACH(i, kCount) row[i] = job.own->sent[i];
        }
        barrier.sync(cta, cuda::memory_order_acq_rel);
        // Every other round starts off the 16-byte boundaries.
        const int skipped = round % 2;
        ncclLsaReduceSum(cta, job.window, AT(sent) + sizeof(int) * size_t(skipped),
                         job.own->sums + skipped, kCount - skipped, job.comm);
        cta.sync();
        FOR_EACH(i, kCount) {
            int sum = 0;
            for (int peer = 0; peer < team.nRanks; ++peer) {
                EXPECT(job.own->received[peer][i] == valueOf(first + peer, round, i));
                sum += valueOf(first + peer, round, i);
            }
            EXPECT(i < skipped || job.own->sums[i] == sum);
        }
        barrier.sync(cta, cuda::memory_order_acq_rel);
    }
}

struct Triple {
    int round, sender, receiver;
};

KERNEL exchangeLines(Job job) {
    ncclCoopCta cta;
    const ncclTeam team = ncclTeamLsa(job.comm);
    ncclLLA2ASession<ncclCoopCta> session(cta, job.comm, team, job.lines, 1, kMostRanks);
    for (int round = 0; round < kRounds; ++round) {
        FOR_EACH(peer, team.nRanks) session.send(peer, team.rank, Triple{round, team.rank, peer});
        FOR_EACH(peer, team.nRanks) {
            const Triple got = session.recv<Triple>(peer);
            EXPECT(got.round == round && got.sender == peer && got.receiver == team.rank);
        }
        session.endEpoch(cta);
    }
}

KERNEL putToAll(Job job) {
    ncclCoopCta cta;
    const ncclTeam world = ncclTeamWorld(job.comm);
    const uint64_t ranks = uint64_t(world.nRanks), wide = 0xfedc'ba98'7654'3210;
    const ncclGin gin(job.comm, 1);
    ncclBarrierSession<ncclCoopCta> barrier(cta, ncclTeamTagWorld(), gin, 1);
    for (int round = 0; round < kRounds; ++round) {
        fill(job, round);
        if (cta.thread_rank() == 0) {
            gin.resetSignal(0);
            gin.resetSignal(job.window, AT(word));
            gin.resetCounter(1);
        }
        barrier.sync(cta, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);
        FOR_EACH(peer, world.nRanks) {
            gin.put(world, peer, job.window, rowOf(world.rank), job.window, AT(sent),
                    sizeof(Memory::sent), ncclGin_SignalInc{0}, ncclGin_CounterInc{1});
            gin.putValue(world, peer, job.window, AT(wide) + 8 * size_t(world.rank),
                         wide + uint64_t(round));
            gin.putValue(world, peer, job.window, AT(narrow) + 2 * size_t(world.rank),
                         uint16_t(round + world.rank),
                         ncclGin_VASignalAdd{job.window, AT(word), 1ull << 50 | 1 << 20 | 1});
        }
        gin.waitSignal(cta, 0, ranks);
        FOR_EACH(i, kCount * world.nRanks) {
            EXPECT(job.own->received[i / kCount][i % kCount] ==
                   valueOf(i / kCount, round, i % kCount));
        }
        gin.waitSignal(cta, job.window, AT(word), ranks * (1ull << 50 | 1 << 20 | 1));
        FOR_EACH(peer, world.nRanks) {
            EXPECT(job.own->wide[peer] == wide + uint64_t(round) &&
                   job.own->narrow[peer] == round + peer);
        }
        gin.waitCounter(cta, 1, ranks);
        EXPECT(gin.readSignal(0) == ranks && gin.readCounter(1) == ranks &&
               gin.readCounter(0) == 0);
        EXPECT(ncclGin(job.comm, 0).readSignal(0) == 0);
        cta.sync();
    }
}

KERNEL getFromAll(Job job) {
    ncclCoopCta cta;
    const ncclTeam world = ncclTeamWorld(job.comm);
    const ncclGin gin(job.comm, 0);
    ncclGinBarrierSession<ncclCoopCta> barrier(cta, gin, ncclTeamTagWorld(), 0);
    fill(job, kRounds);
    barrier.sync(cta, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);
    FOR_EACH(peer, world.nRanks) {
        gin.get(world, peer, job.window, AT(sent), job.window, rowOf(peer), sizeof(Memory::sent));
    }
    gin.flush(cta);
    FOR_EACH(i, kCount * world.nRanks) {
        EXPECT(job.own->received[i / kCount][i % kCount] ==
               valueOf(i / kCount, kRounds, i % kCount));
    }
    barrier.sync(cta, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);
}

// More than a queue holds, along the rail. It ends with some of them not yet sent.
KERNEL signalRail(Job job) {
    ncclCoopCta cta;
    const ncclTeam rail = ncclTeamRail(job.comm);
    const ncclGin gin(job.comm, 0);
    ncclGinBarrierSession<ncclCoopCta> barrier(cta, gin, ncclTeamTagRail(), 0);
    barrier.sync(cta, cuda::memory_order_relaxed, ncclGinFenceLevel::Relaxed);
    FOR_EACH(i, kSignalsInFlight) {
        gin.signal(rail, (rail.rank + 1) % rail.nRanks,
                   ncclGin_SignalAdd{0, uint64_t(job.comm.rank + 1)});
    }
    const int sender =
        ncclTeamRankToWorld(job.comm, rail, (rail.rank + rail.nRanks - 1) % rail.nRanks);
    gin.waitSignal(cta, 0, uint64_t(kSignalsInFlight * (sender + 1)));
    EXPECT(gin.readSignal(0) == uint64_t(kSignalsInFlight * (sender + 1)));
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0)
// No signal but the barrier's own says that the data has come.
KERNEL fencePuts(Job job) {
    ncclCoopCta cta;
    const ncclTeam world = ncclTeamWorld(job.comm);
    const ncclGin gin(job.comm, 0);
    ncclBarrierSession<ncclCoopCta> barrier(cta, ncclTeamTagWorld(), gin, 0);
    fill(job, kRounds + 1);
    barrier.sync(cta, cuda::memory_order_acq_rel);
    FOR_EACH(peer, world.nRanks) {
        gin.put(world, peer, job.window, rowOf(world.rank), job.window, AT(sent),
                sizeof(Memory::sent));
    }
    barrier.sync(cta, cuda::memory_order_acq_rel);
    FOR_EACH(i, kCount * world.nRanks) {
        EXPECT(job.own->received[i / kCount][i % kCount] ==
               valueOf(i / kCount, kRounds + 1, i % kCount));
    }
}
#endif

static void run(void (*kernel)(Job), const Job& job) {
    int line = 0;
#ifdef __CUDACC__
    CHECK(cudaMemset(job.own, 0, sizeof line) == cudaSuccess);
    kernel<<<1, 128>>>(job);
    CHECK(cudaMemcpy(&line, job.own, sizeof line, cudaMemcpyDeviceToHost) == cudaSuccess);
#else
    kernel(job);
    line = job.own->failedLine;
#endif
    if (line != 0) {
        fprintf(stderr, "rank %d: the check in line %d failed\n", job.comm.rank, line);
        exit(1);
    }
}

static void runRank(ncclUniqueId id, int rank, int ranks, int ranksAHost) {
    ncclComm_t comm;
    Job job = {};
    CALL(ncclCommInitRank(&comm, ranks, id, rank));
    CALL(ncclMemAlloc((void**)&job.own, sizeof(Memory)));
    CALL(ncclCommWindowRegister(comm, job.own, sizeof(Memory), &job.window,
                                NCCL_WIN_COLL_SYMMETRIC));
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    CALL(ncclCommQueryProperties(comm, &properties));
    CHECK(properties.deviceApiSupport && properties.ginType == NCCL_GIN_TYPE_PROXY);
    CHECK(properties.nLsaTeams == ranks / ranksAHost && ncclTeamLsa(comm).nRanks == ranksAHost);

    const ncclDevCommRequirements none = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevCommRequirements asked = none;
    ncclDevResourceRequirements lines;
    memset(&lines, 0xff, sizeof lines);
    CALL(ncclLLA2ACreateRequirement(2, ncclLLA2ACalcSlots(kMostRanks, sizeof(Triple)), &job.lines,
                                    &lines));
    asked.resourceRequirementsList = &lines;
    asked.lsaBarrierCount = 2;
    CALL(ncclDevCommCreate(comm, &asked, &job.comm));
    // Twice, since the epochs must outlast a kernel.
    for (auto kernel : {loadsAndStores, exchangeLines, loadsAndStores, exchangeLines})
        run(kernel, job);
    CALL(ncclDevCommDestroy(comm, &job.comm));

    asked = none;
    asked.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    asked.barrierCount = asked.ginCounterCount = 2;
    asked.worldGinBarrierCount = asked.ginSignalCount = 1;
    CALL(ncclDevCommCreate(comm, &asked, &job.comm));
    for (auto kernel : {putToAll, getFromAll}) run(kernel, job);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0)
    run(fencePuts, job);
#endif
    CALL(ncclDevCommDestroy(comm, &job.comm));

    asked = none;
    asked.ginConnectionType = NCCL_GIN_CONNECTION_RAIL;
    asked.railGinBarrierCount = asked.ginSignalCount = 1;
    CALL(ncclDevCommCreate(comm, &asked, &job.comm));
    run(signalRail, job);
    CALL(ncclDevCommDestroy(comm, &job.comm));

    CALL(ncclCommWindowDeregister(comm, job.window));
    CALL(ncclCommDestroy(comm));
}

// The parent never calls the library, since a child could not use the GPU after that.
static void runJob(int ranks, int ranksAHost) {
    int ids[2], status = 0;
    CHECK(ranks <= kMostRanks && pipe(ids) == 0);
    for (int rank = 0; rank < ranks; ++rank) {
        if (fork() != 0) continue;
        alarm(60);
        setenv("NCCL_HOSTID", std::to_string(rank / ranksAHost).c_str(), 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        ncclUniqueId id;
        if (rank == 0) CALL(ncclGetUniqueId(&id));
        for (int peer = 1; rank == 0 && peer < ranks; ++peer)
            CHECK(write(ids[1], &id, sizeof id) == sizeof id);
        CHECK(rank == 0 || read(ids[0], &id, sizeof id) == sizeof id);
        runRank(id, rank, ranks, ranksAHost);
        exit(0);
    }
    for (int each = 0; wait(&each) > 0;) status |= each;
    if (status != 0) exit(1);
    printf("%d ranks, %d a host: ok\n", ranks, ranksAHost);
    fflush(stdout);
}

int main(int count, char** arguments) {
    if (count == 1) {
        runJob(3, 3);
        runJob(4, 2);
    }
    for (int i = 1; i + 1 < count; i += 2) runJob(atoi(arguments[i]), atoi(arguments[i + 1]));
}
