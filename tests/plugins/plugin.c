// A net plugin of version VERSION that carries data over Unix sockets, and aborts if it is called
// in a way that NCCL would not call it. faults.h says how to make it misbehave.

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "hip.h"

// Listeners, comms and regions that are open. Tests read it.
atomic_int open_objects;

// From version 11 on, a context is a copy of its config.
static Config contexts[4];
static atomic_int context_count;

static const Config* config_of(void* context) {
    const Config* config = context;
    REQUIRE(config >= contexts && config < contexts + context_count);
    return config;
}

static void report_class(const Config* config) {
    if (config->trafficClass == -1) return;
    logger(INFO, 1, __FILE__, __LINE__, "connect with traffic class %d", config->trafficClass);
}

typedef struct {
    char name[16];
    socklen_t length;
    int device;
    // As real plugins do, connect keeps its progress in the handle.
    void* first_seen_at;
} Handle;

typedef struct {
    struct Comm* comm;
    char *start, *landing;
    size_t bytes;
} Region;

typedef struct {
    struct Comm* comm;
    char *data, *flush_from;
    uint64_t room, length, moved;
} Request;

typedef struct {
    Request ring[MAX_REQUESTS];
    unsigned posted, ended;
} Queue;

typedef struct Comm {
    int socket, regions, unconsumed;
    bool sends;
    // Shared by the comms that one thread made.
    atomic_bool* broken;
    Queue messages, flushes;
    void* on_gpu;
} Comm;

static void* make(size_t bytes) {
    open_objects++;
    return calloc(1, bytes);
}

static void unmake(void* object) {
    open_objects--;
    free(object);
}

static int complain(int result, const char* what) {
    logger(WARN, 0, __FILE__, __LINE__, "%s", what);
    return result;
}

static Comm* make_comm(int socket, bool sends) {
    Comm* comm = make(sizeof *comm);
    comm->socket = socket;
    comm->sends = sends;
    static atomic_bool endpoints[4096];
    static atomic_int threads;
    static _Thread_local atomic_bool* endpoint;
    if (endpoint == NULL) endpoint = &endpoints[threads++ % 4096];
    REQUIRE(threads == 1 || !has("slow"));
    comm->broken = endpoint;
    return comm;
}

static Comm* make_connection(int socket, bool sends) {
    Comm* comm = make_comm(socket, sends);
    comm->on_gpu = allocate_zeroed();
    return comm;
}

static int init(SINCE_11(void** context, uint64_t id, Config* config, )
                    Logger given SINCE_10(, Profiler profiler)) {
    REQUIRE(logger == NULL SINCE_11(|| config->trafficClass != -1));
    logger = given;
    SINCE_10(REQUIRE(profiler(NULL, 0, NULL, 0, NULL) == SUCCESS);)
    SINCE_11(REQUIRE(context_count < 4); contexts[context_count] = *config;)
    SINCE_11(*context = &contexts[context_count++];)
    MAY_FAIL("init");
    logger(INFO, 1, __FILE__, __LINE__, "the %s plugin is ready", "test");
    return SUCCESS;
}

static int devices(int* count) {
    MAY_FAIL("devices");
    *count = has("absurd=many") ? INT_MAX : has("absurd=negative") ? -1 : has("empty") ? 0 : 2;
    return SUCCESS;
}

static int get_properties(int device, Properties* properties) {
    MAY_FAIL("getProperties");
    *properties = (Properties){
        .name = has("absurd=name") ? NULL : (const char*[]){"test0", "test1"}[device],
        .pciPath = device ? "/sys/devices/pci0000:00/0000:00:07.0" : NULL,
        .guid = 0x1122334455667700 + device,
        .ptrSupport = has("absurd=memory") ? 0 : HOST | (has("gpu") ? GPU | DMA_BUF : 0),
        .speed = has("absurd=speed") ? INT_MIN : 25000,
        .port = 3,
        .maxComms = has("absurd=comms") ? 0 : 1000,
        .maxRecvs = has("absurd=recvs") ? -4 : 8,
    };
    SINCE_7(properties->netDeviceType = has("absurd=offload");)
    SINCE_9(properties->maxP2pBytes = has("absurd=limit") ? 0 : has("small") ? 64 : 1L << 40;)
    return SUCCESS;
}

// How many threads have listened. Tests read it.
atomic_int listening_threads;

static int listen_(SINCE_11(void* context, ) int device, void* opaque, void** listener) {
    SINCE_11(config_of(context);)
    REQUIRE(device == 0 || device == 1);
    static _Thread_local int calls;
    listening_threads += calls++ == 0;
    MAY_FAIL("listen");
    int file = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | (has("block") ? 0 : SOCK_NONBLOCK), 0);
    // Given no name, the kernel picks an abstract one.
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    REQUIRE(bind(file, (void*)&address, sizeof address.sun_family) == 0 && listen(file, 1) == 0);
    Handle* handle = opaque;
    *handle = (Handle){.length = sizeof address, .device = device};
    REQUIRE(getsockname(file, (void*)&address, &handle->length) == 0);
    memcpy(handle->name, address.sun_path, sizeof handle->name);
    *listener = make_comm(file, false);
    return SUCCESS;
}

// Bit N is set once ANP has been given channel N. Tests read it.
atomic_int channels_seen;

static void check_offload(void** offload) {
    if (!has("anp")) REQUIRE(*offload == NULL);
    uint32_t channel;
    memcpy(&channel, offload, sizeof channel);
    REQUIRE(channel < 32);
    channels_seen |= 1u << channel;
}

// While a test has this set, connect answers "not yet".
atomic_int holds_connects;
// While it is set, no send ends.
atomic_int holds_sends;

static int connect_(SINCE_11(void* context, ) int device, ONLY_10(Config* config, ) void* opaque,
                    void** comm SINCE_7(, void** offload)) {
    Handle* handle = opaque;
    REQUIRE((uintptr_t)opaque % 8 == 0 && (device == 0 || device == 1) && *comm == NULL);
    SINCE_11(report_class(config_of(context));)
    ONLY_10(report_class(config);)
    SINCE_7(check_offload(offload);)
    if (handle->first_seen_at == NULL) handle->first_seen_at = handle;
    REQUIRE(handle->first_seen_at == handle);
    REQUIRE(!has("rails") || handle->device == device);
    MAY_FAIL("connect");
    if (holds_connects) return SUCCESS;
    static atomic_int calls;
    if (calls++ == 0 && has("slow")) sleep(1);
    MAY_STALL();
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, handle->name, sizeof handle->name);
    int file = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(file, (void*)&address, handle->length) != 0) {
        close(file);
        return complain(REMOTE_ERROR, "the peer no longer listens");
    }
    char welcome;
    if (has("block")) recv(file, &welcome, 1, 0);
    *comm = make_connection(file, true);
    return SUCCESS;
}

static int accept_(void* listener, void** comm SINCE_7(, void** offload)) {
    REQUIRE(*comm == NULL);
    SINCE_7(check_offload(offload);)
    MAY_FAIL("accept");
    MAY_STALL();
    int file = accept4(((Comm*)listener)->socket, NULL, NULL, SOCK_CLOEXEC);
    if (file < 0) return SUCCESS;
    if (has("block")) send(file, "", 1, MSG_NOSIGNAL);
    *comm = make_connection(file, false);
    return SUCCESS;
}

static int add_region(Comm* comm, void* data, size_t bytes, int kind, void** made) {
    if (kind != HOST && !has("gpu")) return complain(INVALID_USAGE, "this NIC cannot reach a GPU");
    if (kind == HOST && has("direct") && bytes > 256 << 10) {
        return complain(INVALID_USAGE, "a large buffer is in host memory");
    }
    Region* region = *made = make(sizeof *region);
    *region = (Region){comm, data, kind == GPU && !comm->sends ? malloc(bytes) : data, bytes};
    comm->regions++;
    return SUCCESS;
}

static int reg_mr(void* comm, void* data, RegionSize bytes, int kind, void** region) {
    MAY_FAIL("regMr");
    return add_region(comm, data, (size_t)bytes, kind, region);
}

static int reg_mr_dma_buf(void* comm, void* data, size_t bytes, int kind, uint64_t offset, int file,
                          void** region) {
    MAY_FAIL("regMrDmaBuf");
    // The file must hold, at the offset, what the address holds.
    char start[256];
    REQUIRE(kind == GPU && (uintptr_t)data % (uintptr_t)getpagesize() == 0);
    REQUIRE(pread(file, start, sizeof start, (off_t)offset) == sizeof start);
    REQUIRE(memcmp(start, data, sizeof start) == 0);
    return add_region(comm, data, bytes, kind, region);
}

static int dereg_mr(void* comm, void* opaque) {
    Region* region = opaque;
    REQUIRE(region->comm == comm);
    region->comm->regions--;
    if (region->landing != region->start) free(region->landing);
    unmake(region);
    MAY_FAIL("deregMr");
    return SUCCESS;
}

// Where the NIC reads or writes the range.
static char* locate(Comm* comm, Region* region, char* data, size_t bytes) {
    REQUIRE(region->comm == comm);
    REQUIRE(data >= region->start && data + bytes <= region->start + region->bytes);
    return region->landing + (data - region->start);
}

static void* push(Queue* queue, Request request) {
    REQUIRE(queue->posted - queue->ended < MAX_REQUESTS);
    Request* slot = &queue->ring[queue->posted++ % MAX_REQUESTS];
    *slot = request;
    return slot;
}

static int isend(void* opaque, void* data, MessageSize size, int tag, void* region,
                 SINCE_10(void* profile, ) void** request) {
    Comm* comm = opaque;
    size_t bytes = (size_t)size;
    REQUIRE(comm->sends && tag == 0 && *request == NULL && !(has("small") && bytes > 64));
    MAY_FAIL("isend");
    current_gpu();
    check_hdp_flush();
    MAY_STALL();
    data = locate(comm, region, data, bytes);
    *request = push(&comm->messages, (Request){comm, data, .room = bytes, .length = bytes});
    return SUCCESS;
}

static int irecv(void* opaque, int count, void** data, MessageSize* sizes, int* tags,
                 void** regions, SINCE_10(void** profiles, ) void** request) {
    Comm* comm = opaque;
    size_t bytes = (size_t)sizes[0];
    REQUIRE(!comm->sends && count == 1 && tags[0] == 0 && *request == NULL);
    SINCE_10(REQUIRE(profiles[0] == NULL);)
    MAY_FAIL("irecv");
    MAY_STALL();
    char* landing = locate(comm, regions[0], data[0], bytes);
    *request = push(&comm->messages, (Request){comm, landing, .room = bytes});
    return SUCCESS;
}

static int iflush(void* opaque, int count, void** data, int* sizes, void** regions,
                  void** request) {
    Comm* comm = opaque;
    size_t bytes = (size_t)sizes[0];
    char* landing = locate(comm, regions[0], data[0], bytes);
    REQUIRE(!comm->sends && count == 1 && landing != data[0]);
    MAY_FAIL("iflush");
    *request = push(&comm->flushes, (Request){comm, data[0], landing, .length = bytes});
    return SUCCESS;
}

// Moves a message's length and then its bytes, as far as the socket allows.
static int move(Request* request, int* done) {
    const size_t header = sizeof request->length;
    while (request->moved < header || request->moved < header + request->length) {
        bool in_header = request->moved < header;
        if (!in_header && request->length > request->room) {
            return complain(INVALID_USAGE, "the message is longer than the receive");
        }
        char* at = in_header ? (char*)&request->length + request->moved
                             : request->data + (request->moved - header);
        size_t left = header + (in_header ? 0 : request->length) - request->moved;
        int socket = request->comm->socket;
        ssize_t moved = request->comm->sends ? send(socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                             : recv(socket, at, left, MSG_DONTWAIT);
        if (moved < 0 && errno == EAGAIN) return SUCCESS;
        if (moved <= 0) return complain(REMOTE_ERROR, "the peer has gone");
        request->moved += (size_t)moved;
    }
    *done = 1;
    return SUCCESS;
}

static int test(void* opaque, int* done, int* sizes) {
    Request* request = opaque;
    Comm* comm = request->comm;
    Queue* queue = request->flush_from ? &comm->flushes : &comm->messages;
    REQUIRE(queue->ended != queue->posted && request == &queue->ring[queue->ended % MAX_REQUESTS]);
    *done = 0;
    MAY_FAIL("test");
    if (*comm->broken) return complain(SYSTEM_ERROR, "a close has broken the endpoint");
    MAY_STALL();
    if (comm->sends && holds_sends) return SUCCESS;
    if (request->flush_from) {
        memcpy(request->data, request->flush_from, request->length);
        queue->ended++, *done = 1;
        return SUCCESS;
    }
    int result = move(request, done);
    if (!*done) return result;
    queue->ended++;
    if (comm->sends) return SUCCESS;
    SINCE_7(REQUIRE(comm->unconsumed++ == 0);)
    sizes[0] = has("absurd=length") ? (int)request->room + 1 : (int)request->length;
    return SUCCESS;
}

static int irecv_consumed(void* comm, int count, void* request) {
    REQUIRE(count == 1 && ((Request*)request)->comm == comm && ((Comm*)comm)->unconsumed-- == 1);
    MAY_FAIL("irecvConsumed");
    return SUCCESS;
}

static int close_any(Comm* comm, bool sends, const char* member) {
    REQUIRE(comm->regions == 0 && comm->sends == sends);
    if (has("fragile") && comm->messages.ended != comm->messages.posted) *comm->broken = true;
    close(comm->socket);
    free_on_gpu(comm->on_gpu);
    unmake(comm);
    MAY_FAIL(member);
    return SUCCESS;
}

static int close_send(void* comm) { return close_any(comm, true, "closeSend"); }
static int close_recv(void* comm) { return close_any(comm, false, "closeRecv"); }
static int close_listen(void* comm) { return close_any(comm, false, "closeListen"); }

static int finalize(void* context) {
    REQUIRE(config_of(context) && open_objects == 0);
    return SUCCESS;
}

Table TABLE;

__attribute__((constructor)) static void fill_table(void) {
    read_options();
    TABLE = (Table){
        .name = has("anp") ? "RCCL-ANP" : "Test",
        .init = init,
        .devices = devices,
        .getProperties = get_properties,
        .listen = listen_,
        .connect = connect_,
        .accept = accept_,
        .regMr = reg_mr,
        .regMrDmaBuf = has("null=regMrDmaBuf") ? NULL : reg_mr_dma_buf,
        .deregMr = dereg_mr,
        .isend = has("null=isend") ? NULL : isend,
        .irecv = irecv,
        .iflush = has("null=iflush") ? NULL : iflush,
        .test = test,
        .closeSend = close_send,
        .closeRecv = close_recv,
        .closeListen = close_listen,
    };
    if (has("impostor")) TABLE.name = "Socket";
    if (has("null=name")) TABLE.name = NULL;
    SINCE_7(TABLE.irecvConsumed = irecv_consumed;)
    SINCE_11(TABLE.finalize = has("null=finalize") ? NULL : finalize;)
}
