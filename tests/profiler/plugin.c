// A profiler plugin of the version VERSION. It prints each event, and aborts if a rule of the
// interface is broken. TEST_MASK is its mask, which it clears once it has seen TEST_EVENTS events.
// With TEST_REFUSE, its init fails.

#include <assert.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#if VERSION >= 5
#define SINCE_5(...) __VA_ARGS__
#else
#define SINCE_5(...)
#endif
#if VERSION >= 7
#define SINCE_7(...) __VA_ARGS__
#else
#define SINCE_7(...)
#endif

enum { GROUP, COLL, P2P, KERNEL = 6, GROUP_API = 8, COLL_API, P2P_API, LAUNCH };
enum { KERNEL_STOP = 22, START_API_STOP, END_API_START, LOG_INFO = 3 };

static const char* const KINDS[] = {
    "Group",   "Coll",   "P2p",         [KERNEL] = "KernelCh", [GROUP_API] = "GroupApi",
    "CollApi", "P2pApi", "KernelLaunch"};

typedef struct {
    int rank;
    bool is_open;
} Context;

// Never freed, since children come after their parent has stopped.
typedef struct Event {
    Context* context;
    struct Event* parent;
    int kind, state;
    bool is_stopped, has_kernel;
    uint64_t began, ended;
    char text[160];
} Event;

// clang-format off
typedef struct {
#if VERSION >= 5
    uint64_t type;
#else
    uint8_t type;
#endif
    Event* parent;
    int rank;
    union {
        struct { bool captured; int depth; } group_api;
        struct { const char* function; size_t count; const char* type; int root; void* stream;
                 bool captured; SINCE_7(uint64_t tag;) } coll_api;
        struct { const char* function; size_t count; const char* type; void* stream;
                 bool captured; } p2p_api;
        struct { uint64_t sequence; const char* function; const void* send; void* receive;
                 size_t count; int root; const char* type; uint8_t channels, warps;
                 const char *algorithm, *protocol; SINCE_5(Event* group;)
                 SINCE_7(const char* variant; bool symmetric; uint64_t tag;) } coll;
        struct { const char* function; void* buffer; const char* type; size_t count; int peer;
                 uint8_t channels; SINCE_5(Event* group;) } p2p;
        struct { uint8_t channel; uint64_t time; } kernel;
    };
} Descriptor;
// clang-format on

typedef void (*Logger)(int, unsigned long, const char*, int, const char*, ...);

static int* mask;
static _Atomic int events_left;

static int number(const char* name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

#define SAY(format, ...) dprintf(STDERR_FILENO, format "\n", __VA_ARGS__)

#if VERSION >= 5
static int init(Context** context, uint64_t hash, int* given_mask, const char* name, int hosts,
                int ranks, int rank, Logger log) {
#else
static int init(Context** context, int* given_mask, const char* name, uint64_t hash, int hosts,
                int ranks, int rank, Logger log) {
#endif
    log(LOG_INFO, 1, __func__, __LINE__, "v%d starts on %s %#" PRIx64 ": rank %d of %d on %d hosts",
        VERSION, name ? name : "comm", hash, rank, ranks, hosts);
    if (getenv("TEST_REFUSE")) return 2;
    *context = malloc(sizeof **context);
    **context = (Context){rank, true};
    mask = given_mask, *mask = number("TEST_MASK", 0xfff), events_left = number("TEST_EVENTS", -1);
    return 0;
}

#define DESCRIBE(...) (at += snprintf(at, event->text + sizeof event->text - at, __VA_ARGS__))

static int start(Context* context, Event** handle, Descriptor* given) {
    assert(context->is_open && given->rank == context->rank && given->type != 0);
    Event* event = *handle = malloc(sizeof *event);
    *event = (Event){context, given->parent, __builtin_ctz(given->type)};
    char* at = event->text;
    switch (event->kind) {
        case GROUP_API:
            DESCRIBE(" depth %d%s", given->group_api.depth,
                     given->group_api.captured ? " captured" : "");
            break;
        case COLL_API:
            DESCRIBE(" %s %zu x %s root %d%s", given->coll_api.function, given->coll_api.count,
                     given->coll_api.type, given->coll_api.root,
                     given->coll_api.captured ? " captured" : "");
            SINCE_7(DESCRIBE(" tag %" PRIu64, given->coll_api.tag);)
            break;
        case P2P_API:
            DESCRIBE(" %s %zu x %s%s", given->p2p_api.function, given->p2p_api.count,
                     given->p2p_api.type, given->p2p_api.captured ? " captured" : "");
            break;
        case COLL:
            assert(given->coll.channels == 1 && given->coll.warps > 0);
            SINCE_5(assert(given->coll.group->kind == GROUP && !given->coll.group->is_stopped);)
            DESCRIBE(" %s #%" PRIu64 " %zu x %s root %d to %+td by %s %s", given->coll.function,
                     given->coll.sequence, given->coll.count, given->coll.type, given->coll.root,
                     (char*)given->coll.receive - (char*)given->coll.send, given->coll.algorithm,
                     given->coll.protocol);
            SINCE_7(DESCRIBE(" tag %" PRIu64 "%s", given->coll.tag, given->coll.variant);)
            break;
        case P2P:
            assert(given->p2p.channels == 1 && given->p2p.buffer);
            SINCE_5(assert(given->p2p.group->kind == GROUP && !given->p2p.group->is_stopped);)
            DESCRIBE(" %s %zu x %s with %d", given->p2p.function, given->p2p.count, given->p2p.type,
                     given->p2p.peer);
            break;
        case KERNEL:
            assert(given->kernel.channel == 0 && given->parent->is_stopped);
            assert(!given->parent->has_kernel);
            given->parent->has_kernel = true, event->began = given->kernel.time;
            return 0;
    }
    SAY("event %d: %s in %s%s", context->rank, KINDS[event->kind],
        event->parent ? KINDS[event->parent->kind] : "nothing", event->text);
    if (--events_left == 0) *mask = 0;
    return 0;
}

static int record(Event* event, int state, uint64_t* argument) {
    assert(event->context->is_open && !event->is_stopped && state > event->state);
    event->state = state;
    if (state == KERNEL_STOP) event->ended = *argument;
    return 0;
}

static int stop(Event* event) {
    assert(event->context->is_open && !event->is_stopped);
    event->is_stopped = true;
    if (event->kind == GROUP_API) assert(event->state >= START_API_STOP);
    if (event->kind != KERNEL) return 0;
    assert(event->state == KERNEL_STOP && event->began > 0 && event->ended >= event->began);
    SAY("kernel %d:%s; %" PRIu64 " ticks", event->context->rank, event->parent->text,
        event->ended - event->began);
    return 0;
}

static int finalize(Context* context) {
    assert(context->is_open);
    context->is_open = false;
    SAY("finalize %d", context->rank);
    return 0;
}

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclProfiler_v, version)

void* TABLE(VERSION)[] = {"test", init, start, stop, record, finalize};

// The newest table must win.
#if VERSION >= 5
void* ncclProfiler_v4[6];
#endif
