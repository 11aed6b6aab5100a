// Times puts between two processes, with whichever libnccl.so.2 the loader finds.
// Usage: put_time HOSTS [LARGEST_SIZE]     where HOSTS is 1 or 2
// Build: cc -O2 -Iinclude -I$CUDA/include put_time.c libnccl.so.2 -L$CUDA/lib64 -lcudart
#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call)                                                          \
    do {                                                                     \
        int code = (call);                                                   \
        if (code) exit((printf("rank %d: %s: %d\n", rank, #call, code), 1)); \
    } while (0)

enum Pattern { kPingPong, kExchange, kGrouped };

static int rank;
static char* buffer;
static size_t largest;
static ncclComm_t comm;
static ncclWindow_t window;
static cudaStream_t stream;

static void put(size_t bytes) {
    CHECK(
        ncclPutSignal(buffer, bytes, ncclUint8, 1 - rank, window, largest, 0, 0, 0, comm, stream));
}

static void wait_for_peer(void) {
    ncclWaitSignalDesc_t one = {1, 1 - rank, 0, 0};
    CHECK(ncclWaitSignal(1, &one, comm, stream));
}

static void run(enum Pattern pattern, size_t bytes, int rounds) {
    for (int round = 0; round < rounds; ++round) {
        const int waits_first = pattern == kPingPong && rank == 1;
        if (pattern == kGrouped) CHECK(ncclGroupStart());
        if (waits_first) wait_for_peer();
        put(bytes);
        if (!waits_first) wait_for_peer();
        if (pattern == kGrouped) CHECK(ncclGroupEnd());
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

// Microseconds for a put with its wait: the best of four, of which the first warms up.
static double measure(enum Pattern pattern, size_t bytes, int in_graph) {
    const int rounds = bytes > 1 << 20 ? 10 : 100;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    if (in_graph) {
        CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        run(pattern, bytes, rounds);
        CHECK(cudaStreamEndCapture(stream, &graph));
        CHECK(cudaGraphInstantiate(&replay, graph, 0));
    }
    double best = 1e30;
    for (int repeat = 0; repeat < 4; ++repeat) {
        run(kExchange, 1, 1);
        CHECK(cudaStreamSynchronize(stream));
        const double start = now();
        if (in_graph) {
            CHECK(cudaGraphLaunch(replay, stream));
        } else {
            run(pattern, bytes, rounds);
        }
        CHECK(cudaStreamSynchronize(stream));
        const double each = (now() - start) / rounds / (pattern == kPingPong ? 2 : 1);
        if (each < best) best = each;
    }
    if (in_graph) CHECK(cudaGraphExecDestroy(replay) || cudaGraphDestroy(graph));
    return best;
}

int main(int count, char** arguments) {
    int ends[2], devices, status = 0;
    ncclUniqueId id;
    CHECK(count < 2 || pipe(ends));
    largest = count > 2 ? strtoull(arguments[2], 0, 0) : 256 << 20;
    rank = fork() == 0;
    setvbuf(stdout, 0, _IOLBF, 0);
    if (atoi(arguments[1]) > 1) setenv("NCCL_HOSTID", rank ? "second" : "first", 1);
    if (rank == 0) CHECK(ncclGetUniqueId(&id) || write(ends[1], &id, sizeof id) != sizeof id);
    close(ends[1]);
    if (rank == 1) CHECK(read(ends[0], &id, sizeof id) != sizeof id);
    CHECK(cudaGetDeviceCount(&devices) || cudaSetDevice(rank % devices));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(ncclCommInitRank(&comm, 2, id, rank));
    CHECK(ncclMemAlloc((void**)&buffer, 2 * largest));
    CHECK(cudaMemset(buffer, 1 + rank, 2 * largest) || cudaDeviceSynchronize());
    CHECK(ncclCommWindowRegister(comm, buffer, 2 * largest, &window, NCCL_WIN_COLL_SYMMETRIC));

    if (rank == 0)
        puts("     bytes  ping-pong us (GB/s)  exchange   grouped | graph: ping-pong  exchange");
    for (size_t bytes = 256; bytes <= largest; bytes *= 16) {
        double times[5];
        for (int at = 0; at < 5; ++at) times[at] = measure(at % 3, bytes, at >= 3);
        char last;
        CHECK(cudaMemcpy(&last, buffer + largest + bytes - 1, 1, cudaMemcpyDeviceToHost));
        CHECK(last != 2 - rank);
        if (rank == 0)
            printf("%10zu %11.1f (%6.1f) %9.1f %9.1f | %16.1f %9.1f\n", bytes, times[0],
                   bytes / times[0] / 1e3, times[1], times[2], times[3], times[4]);
    }
    CHECK(ncclCommWindowDeregister(comm, window) || ncclCommDestroy(comm));
    if (rank == 0) wait(&status);
    return status != 0;
}
