// A library with NCCL's ABI for testing `oxccl bench`. It never communicates, so it is right for
// one rank and wrong for more. Like NCCL before 2.28, it has no all-to-all, gather or scatter,
// and like NCCL before 2.27 no windows.
// STUB_FAULT names a way for the last rank to misbehave, mostly in a float all-reduce.

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, FLOAT32 = 7 };

typedef struct {
    char bytes[128];
} UniqueId;

static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
static int is_last_rank, open_groups;
static const void* sent;
static char stale[1024];

static int has_fault(const char* name) {
    const char* fault = getenv("STUB_FAULT");
    return is_last_rank && fault && strcmp(fault, name) == 0;
}

static int copy(const void* from, void* to, size_t count, int type) {
    memmove(to, from, count * WIDTHS[type]);
    return SUCCESS;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, void* comm,
                  void* stream) {
    static int calls;
    if (type != FLOAT32 && has_fault("trace")) puts("barrier");
    if (type != FLOAT32 && has_fault("slow_barrier")) usleep(100000);
    if (type != FLOAT32) return copy(from, to, count, type);
    if (has_fault("trace")) printf("call %p %p %zu %d\n", from, to, count, open_groups);
    if (has_fault("die")) raise(SIGKILL);
    if (has_fault("refuse")) return SYSTEM_ERROR;
    while (has_fault("hang")) pause();
    if (has_fault("stale") && count * sizeof(float) == sizeof stale) {
        // Answers with the previous call's input.
        char fresh[sizeof stale];
        copy(from, fresh, count, type);
        copy(stale, to, count, type);
        return copy(fresh, stale, count, type);
    }
    copy(from, to, count - has_fault("short"), type);
    if (has_fault("flip") || (has_fault("flip_later") && ++calls > 50))
        ((char*)to)[(count - 1) * sizeof(float)] ^= 1;
    return SUCCESS;
}

int ncclReduce(const void* from, void* to, size_t count, int type, int op, int root, void* comm,
               void* stream) {
    return copy(from, to, count, type);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, void* comm,
                  void* stream) {
    return copy(from, to, count, type);
}

int ncclAllGather(const void* from, void* to, size_t count, int type, void* comm, void* stream) {
    return copy(from, to, count, type);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, void* comm,
                      void* stream) {
    return copy(from, to, count, type);
}

int ncclSend(const void* from, size_t count, int type, int peer, void* comm, void* stream) {
    sent = from;
    if (has_fault("trace")) printf("send %zu to %d\n", count, peer);
    return SUCCESS;
}

int ncclRecv(void* to, size_t count, int type, int peer, void* comm, void* stream) {
    return sent ? copy(sent, to, count, type) : SUCCESS;
}

int ncclGroupStart(void) {
    open_groups++;
    return SUCCESS;
}

int ncclGroupEnd(void) {
    open_groups--;
    return SUCCESS;
}

int ncclCommInitRank(void** comm, int ranks, UniqueId id, int rank) {
    is_last_rank = rank == ranks - 1;
    *comm = &is_last_rank;
    puts("the stub logs to stdout");
    const char *host = getenv("NCCL_HOSTID"), *interface = getenv("NCCL_SOCKET_IFNAME");
    if (host && interface) printf("rank %d %s %s\n", rank, host, interface);
    return SUCCESS;
}

int ncclMemAlloc(void** buffer, size_t bytes) {
    *buffer = aligned_alloc(4096, bytes);
    if (has_fault("trace")) printf("memory alloc %p %zu\n", *buffer, bytes);
    return SUCCESS;
}

int ncclCommRegister(void* comm, void* buffer, size_t bytes, void** handle) {
    *handle = buffer;
    if (has_fault("trace")) printf("memory register %p %zu\n", buffer, bytes);
    if (has_fault("slow_register")) sleep(1);
    return SUCCESS;
}

int ncclCommDeregister(void* comm, void* handle) {
    if (has_fault("trace")) printf("memory deregister %p\n", handle);
    return SUCCESS;
}

#ifdef NULL_WINDOWS
int ncclCommWindowRegister(void* comm, void* buffer, size_t bytes, void** window, int flags) {
    *window = NULL;
    return SUCCESS;
}
#endif

int ncclMemFree(void* buffer) {
    if (has_fault("trace")) printf("memory free %p\n", buffer);
    free(buffer);
    return SUCCESS;
}

int ncclGetVersion(int* version) {
    *version = 22105;
    return SUCCESS;
}

int ncclCommGetAsyncError(void* comm, int* error) {
    *error = has_fault("late") ? SYSTEM_ERROR : SUCCESS;
    return SUCCESS;
}

int ncclGetUniqueId(UniqueId* id) { return SUCCESS; }
int ncclCommDestroy(void* comm) { return SUCCESS; }
int ncclCommAbort(void* comm) { return SUCCESS; }
const char* ncclGetLastError(void* comm) { return "the stub's own words"; }
const char* ncclGetErrorString(int error) { return "an error"; }

#define UNSUPPORTED(name) \
    int name(void) { return INVALID_USAGE; }

UNSUPPORTED(ncclBcast)
UNSUPPORTED(ncclCommCount)
UNSUPPORTED(ncclCommCuDevice)
UNSUPPORTED(ncclCommFinalize)
UNSUPPORTED(ncclCommInitAll)
UNSUPPORTED(ncclCommInitRankConfig)
UNSUPPORTED(ncclCommUserRank)
UNSUPPORTED(ncclRedOpCreatePreMulSum)
UNSUPPORTED(ncclRedOpDestroy)
