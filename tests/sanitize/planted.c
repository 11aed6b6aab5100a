// Usage: planted FAULT
// Commits one fault on purpose. It returns 0 if no sanitizer stops it.

#include <limits.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 2, COUNT = 1024 };

static void check(ncclResult_t result) {
    if (result == ncclSuccess) return;
    fprintf(stderr, "%s\n", ncclGetLastError(NULL));
    exit(2);
}

// The kernels make the accesses, on buffers that are `missing` elements too short.
static void all_reduce(size_t missing) {
    ncclComm_t comms[RANKS];
    float* buffers[RANKS];
    check(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
    check(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
        float* buffer = buffers[rank] = calloc(COUNT - missing, sizeof(float));
        check(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comms[rank], NULL));
    }
    check(ncclGroupEnd());
    for (int rank = 0; rank < RANKS; rank++) {
        check(ncclCommDestroy(comms[rank]));
        free(buffers[rank]);
    }
}

static float common_output[COUNT];

static void* reduce_into_common_output(void* comm) {
    const float input[COUNT] = {0};
    check(ncclAllReduce(input, common_output, COUNT, ncclFloat, ncclSum, comm, NULL));
    return NULL;
}

// Each rank's kernel writes the one buffer, on a thread of its own.
static void race(void) {
    ncclComm_t comms[RANKS];
    pthread_t threads[RANKS];
    check(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
    for (int rank = 0; rank < RANKS; rank++)
        pthread_create(&threads[rank], NULL, reduce_into_common_output, comms[rank]);
    for (int rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
}

int main(int count, char** arguments) {
    const char* fault = count == 2 ? arguments[1] : "";
    if (strcmp(fault, "none") == 0) {
        all_reduce(0);
    } else if (strcmp(fault, "kernel-overflow") == 0) {
        all_reduce(1);
    } else if (strcmp(fault, "rust-overflow") == 0) {
        int* version = malloc(sizeof(int));
        check(ncclGetVersion(version + 1));
        free(version);
    } else if (strcmp(fault, "leak") == 0) {
        // Several, as a stale copy of the last pointer may hide it.
        for (int leak = 0; leak < 8; leak++) printf("%p\n", malloc(1));
    } else if (strcmp(fault, "undefined") == 0) {
        printf("%d\n", INT_MAX + count);
    } else if (strcmp(fault, "race") == 0) {
        race();
    } else {
        fprintf(stderr, "there is no fault called '%s'\n", fault);
        return 2;
    }
    return 0;
}
