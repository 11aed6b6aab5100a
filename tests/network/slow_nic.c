// A net plugin (ABI v8) that models one RDMA NIC for each process, in slow motion.
//
//     cc -O2 -shared -fPIC slow_nic.c -o libnccl-net-slow.so
//     NCCL_NET_PLUGIN=$PWD/libnccl-net-slow.so NCCL_NET=slow NCCL_HOSTID=... program
//
// It carries real data through shared memory, and holds each message back until a NIC would have
// delivered it. It reports 400 Gb/s, so a library plans as it would on such a card, but runs 50
// times slower than one: SLOW_NIC_GBPS (1) gigabytes a second each way, and SLOW_NIC_US (150)
// microseconds one way. Processor time then hardly counts, and what is left is the algorithm: the
// bytes through each NIC, the hops in sequence, and the bytes kept in flight. A send starts once
// its receive is known to be posted, and ends with an acknowledgement. There is no congestion in
// switches, and no GPUDirect.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, SLOTS = 32, HOST_MEMORY = 1 };
static const size_t RING_BYTES = 256 << 20;

typedef struct {
    double posted_at, arrives_at;
    size_t offset;
    int room, size;
} Slot;

typedef struct {
    atomic_ulong posted, sent, taken;
    atomic_int connected;
    Slot slots[SLOTS];
    char ring[];
} Wire;

typedef struct Request {
    struct End* end;
    unsigned long number;
    void* data;
    double done_at;
    int size, busy;
} Request;

typedef struct End {
    Wire* wire;
    int sending;
    unsigned long next;
    size_t head;
    Request requests[SLOTS];
} End;

typedef struct {
    int file;
    Wire* wire;
} Listener;
typedef struct {
    int process, file;
} Handle;

static double bytes_a_us, latency, egress_free, ingress_free;
static pthread_mutex_t clocks = PTHREAD_MUTEX_INITIALIZER;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

// Takes the port for `size` bytes, from `earliest` on. Returns when the last byte has passed.
static double occupy(double* port, double earliest, int size) {
    pthread_mutex_lock(&clocks);
    const double end = *port = (*port > earliest ? *port : earliest) + (size + 64) / bytes_a_us;
    pthread_mutex_unlock(&clocks);
    return end;
}

static double setting(const char* name, double otherwise) {
    return getenv(name) ? atof(getenv(name)) : otherwise;
}

static Wire* map(int file) {
    void* at = mmap(NULL, sizeof(Wire) + RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return at == MAP_FAILED ? NULL : at;
}

static End* end_of(Wire* wire, int sending) {
    End* end = calloc(1, sizeof *end);
    end->wire = wire, end->sending = sending;
    return end;
}

static int init(void* logger) {
    bytes_a_us = setting("SLOW_NIC_GBPS", 1) * 1e3, latency = setting("SLOW_NIC_US", 150);
    return OK;
}

static int devices(int* count) { return *count = 1, OK; }

typedef struct {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, global_registration, megabits, port;
    float latency;
    int most_connections, most_receives, device_type, device_version;
} Properties;

static int properties(int device, Properties* out) {
    return *out = (Properties){"slow0", NULL, 1, HOST_MEMORY, 1, 400000, 1, 0, 65536, 1, 0, 0}, OK;
}

static int listen_for(int device, Handle* handle, Listener** out) {
    const int file = memfd_create("slow-nic", MFD_CLOEXEC);
    Wire* wire = file < 0 || ftruncate(file, sizeof(Wire) + RING_BYTES) ? NULL : map(file);
    if (!wire) return SYSTEM_ERROR;
    *handle = (Handle){getpid(), file};
    *out = malloc(sizeof **out);
    return **out = (Listener){file, wire}, OK;
}

static int connect_to(int device, Handle* handle, End** out, void** offload) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->process, handle->file);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    Wire* wire = file < 0 ? NULL : map(file);
    if (file >= 0) close(file);
    if (!wire) return SYSTEM_ERROR;
    wire->connected = 1;
    return *out = end_of(wire, 1), OK;
}

static int accept_from(Listener* listener, End** out, void** offload) {
    *out = listener->wire && listener->wire->connected ? end_of(listener->wire, 0) : NULL;
    if (*out) listener->wire = NULL;
    return OK;
}

static int add_region(End* end, void* data, size_t size, int kind, void** region) {
    return *region = data, kind == HOST_MEMORY ? OK : INVALID_USAGE;
}

static int remove_region(End* end, void* region) { return OK; }

static int isend(End* end, void* data, int size, int tag, void* region, Request** out) {
    Wire* wire = end->wire;
    Request* request = &end->requests[end->next % SLOTS];
    Slot* slot = &wire->slots[end->next % SLOTS];
    *out = NULL;
    if (request->busy || wire->posted <= end->next || now() < slot->posted_at + latency) return OK;
    if (size > slot->room || (size_t)size > RING_BYTES) return INVALID_USAGE;

    // Go back to the ring's start as soon as that is free, so that few pages are ever touched.
    const int is_empty = wire->taken == end->next;
    const size_t tail = wire->slots[wire->taken % SLOTS].offset;
    if (is_empty || (tail < end->head && (size_t)size < tail)) end->head = 0;
    if (end->head + size >= (!is_empty && tail > end->head ? tail : RING_BYTES + 1)) return OK;

    slot->arrives_at = occupy(&egress_free, now(), size) + latency;
    slot->offset = end->head, slot->size = size;
    memcpy(wire->ring + end->head, data, size);
    end->head += size;
    *request = (Request){end, end->next, data, slot->arrives_at + latency, size, 1};
    wire->sent = ++end->next;
    return *out = request, OK;
}

static int irecv(End* end, int count, void** data, int* sizes, int* tags, void** regions,
                 Request** out) {
    Request* request = &end->requests[end->next % SLOTS];
    Slot* slot = &end->wire->slots[end->next % SLOTS];
    *out = NULL;
    if (count != 1) return INVALID_USAGE;
    if (request->busy) return OK;
    slot->posted_at = now(), slot->room = sizes[0];
    *request = (Request){end, end->next, data[0], 0, 0, 1};
    end->wire->posted = ++end->next;
    return *out = request, OK;
}

static int iflush(End* end, int count, void** data, int* sizes, void** regions, void** out) {
    return *out = NULL, OK;
}

// Receives complete in order. A message also takes its turn at the receiver's port.
static void deliver(End* end) {
    Wire* wire = end->wire;
    while (wire->taken < wire->sent) {
        Request* request = &end->requests[wire->taken % SLOTS];
        const Slot* slot = &wire->slots[wire->taken % SLOTS];
        if (now() < slot->arrives_at) return;
        const double first_byte = slot->arrives_at - (slot->size + 64) / bytes_a_us;
        if (!request->done_at) request->done_at = occupy(&ingress_free, first_byte, slot->size);
        if (now() < request->done_at) return;
        memcpy(request->data, wire->ring + slot->offset, request->size = slot->size);
        ++wire->taken;
    }
}

static int test(Request* request, int* done, int* size) {
    End* end = request->end;
    if (!end->sending) deliver(end);
    *done = end->sending ? now() >= request->done_at : request->number < end->wire->taken;
    if (*done && size) *size = request->size;
    if (*done) request->busy = 0;
    return OK;
}

static int close_end(End* end) {
    munmap(end->wire, sizeof(Wire) + RING_BYTES);
    return free(end), OK;
}

static int close_listener(Listener* listener) {
    if (listener->wire) munmap(listener->wire, sizeof(Wire) + RING_BYTES);
    close(listener->file);
    return free(listener), OK;
}

// clang-format off
const void* ncclNetPlugin_v8[] = {
    "slow", init, devices, properties, listen_for, connect_to, accept_from,
    add_region, NULL, remove_region, isend, irecv, iflush, test,
    close_end, close_end, close_listener, NULL, NULL,
};
// clang-format on
