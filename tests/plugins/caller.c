// Usage: caller PLUGIN
// Calls version VERSION of a plugin as NCCL's init and its proxy threads do, and checks the data.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

#define OK(call) REQUIRE((call) == SUCCESS)

enum { WINDOW = 32, SLOT = 70000, MESSAGES = 200, LINKS = 3 };

static const Table* net;
static void* context;
static Config config = {-1};
static atomic_int warnings;

typedef struct {
    void *comm, *region, *requests[WINDOW];
    char* buffer;
    int posted, ended;
} End;

typedef struct {
    End sender, receiver;
} Link;

static void logger(int level, unsigned long subsystems, const char* file, int line,
                   const char* format, ...) {
    REQUIRE(file != NULL && (subsystems & 16));
    warnings += level == WARN;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
}

static void* load(const char* path) {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library != NULL);
    net = dlsym(library, TEXT(TABLE));
    REQUIRE(net != NULL && net->name != NULL);
    if (net->init(SINCE_11(&context, 7, &config, ) logger SINCE_10(, NULL)) != SUCCESS) exit(3);
    return library;
}

static void check_devices(void) {
    int count = 0;
    OK(net->devices(&count));
    REQUIRE(count > 0);
    for (int device = 0; device < count; device++) {
        // NCCL does not clear the struct, and a longer one would overwrite its stack.
        struct {
            Properties is;
            unsigned char after[64];
        } got;
        memset(&got, 0xAB, sizeof got);
        OK(net->getProperties(device, &got.is));
        for (size_t i = 0; i < sizeof got.after; i++) REQUIRE(got.after[i] == 0xAB);
        Properties is = got.is;
        REQUIRE(is.speed > 0 && is.port >= 0 && is.latency == 0);
        REQUIRE(is.maxComms > 0 && is.maxRecvs == 1);
        SINCE_7(REQUIRE(is.netDeviceType == 0 && is.netDeviceVersion == 0);)
        SINCE_8(REQUIRE(is.regIsGlobal == 0);)
        SINCE_9(REQUIRE(is.forceFlush == 0 && is.vProps.ndevs == 1 && is.vProps.devs[0] == device);)
        SINCE_9(REQUIRE(is.maxP2pBytes > 0 && is.maxP2pBytes <= 1L << 40 && !net->makeVDevice);)
        SINCE_11(REQUIRE(is.maxMultiRequestSize == 1 && !net->setNetAttr);)
        SINCE_12(REQUIRE(is.railId == -1 && is.planeId == -1);)
        printf("device %s of %s takes memory %d\n", is.name, net->name, is.ptrSupport);
    }
    Properties none;
    REQUIRE(net->getProperties(count, &none) == INVALID_ARGUMENT && warnings-- == 1);
}

// All links are begun before any is finished, and each listener is closed once it has accepted.
static void open_links(Link* links, int count) {
    char handles[LINKS][HANDLE_BYTES];
    void *listeners[LINKS], *offload = NULL;
    memset(handles, 0xCD, sizeof handles);
    memset(links, 0, (size_t)count * sizeof *links);
    for (int i = 0; i < count; i++)
        OK(net->listen(SINCE_11(context, ) 0, handles[i], &listeners[i]));
    for (int left = 2 * count; left > 0; sched_yield()) {
        for (int i = 0; i < count; i++) {
            void **sender = &links[i].sender.comm, **receiver = &links[i].receiver.comm;
            if (*sender == NULL) {
                OK(net->connect(SINCE_11(context, ) 0, ONLY_10(&config, ) handles[i],
                                sender SINCE_7(, i ? &offload : NULL)));
                left -= *sender != NULL;
            }
            if (*receiver == NULL) {
                OK(net->accept(listeners[i], receiver SINCE_7(, i ? &offload : NULL)));
                if (*receiver != NULL) OK(net->closeListen(listeners[i]));
                left -= *receiver != NULL;
            }
        }
    }
    REQUIRE(offload == NULL);
    for (int i = 0; i < 2 * count; i++) {
        End* end = i % 2 ? &links[i / 2].sender : &links[i / 2].receiver;
        end->buffer = malloc(WINDOW * SLOT);
        OK(net->regMr(end->comm, end->buffer, WINDOW * SLOT, HOST, &end->region));
    }
}

static void close_end(End* end, int (*close)(void*)) {
    OK(net->deregMr(end->comm, end->region));
    free(end->buffer);
    OK(close(end->comm));
}

static int length_of(int message) { return message % 5 == 1 ? 0 : message * 7919 % SLOT + 1; }
static char byte_of(int message, int at) { return (char)(message * 31 + at * 7 + at / 251); }
static char* slot_of(End* end, int message) { return end->buffer + message % WINDOW * SLOT; }

// Some messages come with no memory handle, and the empty ones with no pointer either.
static void* region_of(End* end, int message) { return message % 3 == 1 ? NULL : end->region; }

static void post_send(End* end) {
    int message = end->posted, length = length_of(message);
    char* data = length ? slot_of(end, message) : NULL;
    for (int at = 0; at < length; at++) data[at] = byte_of(message, at);
    void** request = &end->requests[message % WINDOW];
    OK(net->isend(end->comm, data, (MessageSize)length, 5, region_of(end, message),
                  SINCE_10(end, ) request));
    end->posted += *request != NULL;
}

static void post_receive(End* end) {
    int message = end->posted, tag = 5;
    MessageSize room = message % 10 == 1 ? 0 : SLOT;
    void *data = slot_of(end, message), *region = region_of(end, message), *profile = end;
    void** request = &end->requests[message % WINDOW];
    // With its LL protocols, NCCL says in this way that it could do without the completion.
    *request = (void*)1;
    OK(net->irecv(end->comm, 1, &data, &room, &tag, &region, SINCE_10(&profile, ) request));
    REQUIRE(*request != (void*)1);
    end->posted += *request != NULL;
}

static void test_oldest(End* end, bool receives) {
    int message = end->ended, done = 1, sizes[2] = {-1, -1};
    OK(net->test(end->requests[message % WINDOW], &done, message % 7 ? sizes : NULL));
    if (!done) return;
    end->ended++;
    REQUIRE(sizes[0] == (message % 7 ? length_of(message) : -1) && sizes[1] == -1);
    if (!receives) return;
    void *data = slot_of(end, message), *flush = &flush;
    int length = length_of(message);
    OK(net->iflush(end->comm, 1, &data, &length, &end->region, &flush));
    REQUIRE(flush == NULL);
    for (int at = 0; at < length; at++) REQUIRE(((char*)data)[at] == byte_of(message, at));
}

// Fills the window as far as the plugin lets it. False once every message has ended.
static bool progress(End* end, bool receives) {
    for (int before = -1; before != end->posted;) {
        before = end->posted;
        if (end->posted == MESSAGES || end->posted - end->ended == WINDOW) break;
        (receives ? post_receive : post_send)(end);
    }
    if (end->ended < end->posted) test_oldest(end, receives);
    return end->ended < MESSAGES;
}

static atomic_bool progressing;

static void* progress_thread(void* opaque) {
    for (bool busy = true; busy; sched_yield()) {
        busy = false;
        for (Link* link = opaque; link < (Link*)opaque + LINKS; link++) {
            busy |= progress(&link->receiver, true);
            busy |= progress(&link->sender, false);
        }
    }
    progressing = false;
    return NULL;
}

// The service thread registers users' buffers while the progress thread moves data.
static void carry_traffic(void) {
    Link links[LINKS];
    open_links(links, LINKS);
    pthread_t thread;
    progressing = true;
    REQUIRE(pthread_create(&thread, NULL, progress_thread, links) == 0);
    for (; progressing; sched_yield()) {
        static char users[4096];
        void* region;
        OK(net->regMr(links[0].sender.comm, users, sizeof users, HOST, &region));
        OK(net->deregMr(links[0].sender.comm, region));
    }
    REQUIRE(pthread_join(thread, NULL) == 0);
    for (int i = 0; i < LINKS; i++) {
        close_end(&links[i].sender, net->closeSend);
        close_end(&links[i].receiver, net->closeRecv);
    }
    REQUIRE(warnings == 0);
}

// One end is torn down under its requests, as by an abort; the other is told so.
static void abort_one_end(void) {
    Link link;
    open_links(&link, 1);
    while (link.receiver.posted < 1) post_receive(&link.receiver);
    close_end(&link.receiver, net->closeRecv);
    close_end(&link.sender, net->closeSend);

    open_links(&link, 1);
    while (link.receiver.posted < 1) post_receive(&link.receiver);
    close_end(&link.sender, net->closeSend);
    int done = 0, result;
    while ((result = net->test(link.receiver.requests[0], &done, NULL)) == SUCCESS) REQUIRE(!done);
    REQUIRE(result == REMOTE_ERROR && warnings > 0);
    close_end(&link.receiver, net->closeRecv);
    warnings = 0;
}

int main(int count, char** arguments) {
    REQUIRE(count == 2);
    // NCCL unloads a plugin with its last communicator, and loads it again for the next.
    for (int round = 0; round < 2; round++) {
        void* library = load(arguments[1]);
        check_devices();
        carry_traffic();
        abort_one_end();
        SINCE_11(OK(net->finalize(context));)
        REQUIRE(dlclose(library) == 0);
    }
    puts("all checked");
}
