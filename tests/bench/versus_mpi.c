// Usage: mpirun -np 2 versus_mpi
// Times an all-reduce of floats by the host back end and by MPI, in the same processes and on the
// same buffers, and checks both results.

#include <mpi.h>
#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { SMALLEST = 64 << 10, LARGEST = 64 << 20, REPEATS = 9, BYTES_A_LOOP = 256 << 20 };

static int rank, ranks;
static ncclComm_t comm;
static float *input, *output;

static void require(bool holds, const char* otherwise) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, otherwise);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(ncclResult_t result) {
    if (result != ncclSuccess) require(false, ncclGetLastError(comm));
}

static void by_oxccl(int count, bool in_place) {
    check(ncclAllReduce(in_place ? output : input, output, count, ncclFloat, ncclSum, comm, NULL));
}

static void by_mpi(int count, bool in_place) {
    MPI_Allreduce(in_place ? MPI_IN_PLACE : input, output, count, MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
}

static void (*const libraries[])(int, bool) = {by_oxccl, by_mpi};

// Small enough that sums are exact.
static float value(int of_rank, int index) {
    return (index * 2654435761u + of_rank * 40503u) >> 20;
}

static void verify(int library, int count, bool in_place) {
    for (int i = 0; i < count; i++) output[i] = in_place ? input[i] : -1;
    libraries[library](count, in_place);
    for (int i = 0; i < count; i++) {
        float sum = 0;
        for (int each = 0; each < ranks; each++) sum += value(each, i);
        require(output[i] == sum, "a wrong result");
    }
}

// Microseconds a call, on the slowest rank.
static double time_loop(int library, int count, bool in_place) {
    const int calls = BYTES_A_LOOP / (count * sizeof(float));
    libraries[library](count, in_place);
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int call = 0; call < calls; call++) libraries[library](count, in_place);
    double micros = (MPI_Wtime() - start) * 1e6 / calls;
    MPI_Allreduce(MPI_IN_PLACE, &micros, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return micros;
}

static int ascending(const void* a, const void* b) {
    return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

// The libraries take turns, so that a busy moment slows both.
static void compare(int count, bool in_place) {
    double times[2][REPEATS];
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        for (int library = 0; library < 2; library++)
            times[library][repeat] = time_loop(library, count, in_place);
    }
    for (int library = 0; library < 2; library++) {
        verify(library, count, in_place);
        qsort(times[library], REPEATS, sizeof(double), ascending);
    }
    const double ours = times[0][REPEATS / 2], theirs = times[1][REPEATS / 2];
    if (rank == 0) printf("  %9.1f %9.1f %5.2fx", ours, theirs, theirs / ours);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ncclUniqueId id;
    if (rank == 0) check(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    check(ncclCommInitRank(&comm, ranks, id, rank));

    input = aligned_alloc(4096, LARGEST), output = aligned_alloc(4096, LARGEST);
    require(input && output, "out of memory");
    for (size_t i = 0; i < LARGEST / sizeof(float); i++) input[i] = output[i] = value(rank, i);
    if (rank == 0)
        puts("# KiB; then us for oxccl and for MPI, and the ratio: out of place, in place");
    for (int bytes = SMALLEST; bytes <= LARGEST; bytes *= 4) {
        if (rank == 0) printf("%6d", bytes >> 10);
        compare(bytes / sizeof(float), false);
        compare(bytes / sizeof(float), true);
        if (rank == 0) puts("");
    }
    check(ncclCommDestroy(comm));
    MPI_Finalize();
}
