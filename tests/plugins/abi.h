// Version VERSION of the net plugin interface, declared apart from the library's Rust tables so
// that each checks the other.

#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define KEEP(...) __VA_ARGS__
#define DROP(...)
#if VERSION >= 7
#define SINCE_7 KEEP
#else
#define SINCE_7 DROP
#endif
#if VERSION >= 8
#define SINCE_8 KEEP
typedef size_t RegionSize;
#else
#define SINCE_8 DROP
typedef int RegionSize;
#endif
#if VERSION >= 9
#define SINCE_9 KEEP
typedef size_t MessageSize;
#else
#define SINCE_9 DROP
typedef int MessageSize;
#endif
#if VERSION >= 10
#define SINCE_10 KEEP
#else
#define SINCE_10 DROP
#endif
#if VERSION == 10
#define ONLY_10 KEEP
#else
#define ONLY_10 DROP
#endif
#if VERSION >= 11
#define SINCE_11 KEEP
#else
#define SINCE_11 DROP
#endif
#if VERSION >= 12
#define SINCE_12 KEEP
#else
#define SINCE_12 DROP
#endif

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define TEXT_NOW(a) #a
#define TEXT(a) TEXT_NOW(a)
#define TABLE JOIN(ncclNetPlugin_v, VERSION)

#define REQUIRE(condition)                                                          \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "%s:%d: broken: %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                                \
        }                                                                           \
    } while (0)

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { HOST = 1, GPU = 2, DMA_BUF = 4 };
enum { WARN = 2, INFO = 3 };
enum { HANDLE_BYTES = 128, MAX_REQUESTS = VERSION < 8 ? 8 : 32 };

typedef void (*Logger)(int level, unsigned long subsystems, const char* file, int line,
                       const char* format, ...);
typedef int (*Profiler)(void** event, int type, void* parent, int64_t plugin, void* data);

typedef struct {
    int trafficClass;
} Config;

// clang-format off
typedef struct {
    const char* name;
    const char* pciPath;
    uint64_t guid;
    int ptrSupport;
    SINCE_8(int regIsGlobal;)
    SINCE_9(int forceFlush;)
    int speed;
    int port;
    float latency;
    int maxComms;
    int maxRecvs;
    SINCE_7(int netDeviceType, netDeviceVersion;)
    SINCE_9(struct { int ndevs, devs[VERSION < 12 ? 4 : 8]; } vProps;)
    SINCE_9(size_t maxP2pBytes, maxCollBytes;)
    SINCE_11(int maxMultiRequestSize;)
    SINCE_12(int16_t railId, planeId;)
} Properties;

typedef struct {
    const char* name;
    int (*init)(SINCE_11(void** context, uint64_t id, Config*,) Logger SINCE_10(, Profiler));
    int (*devices)(int* count);
    int (*getProperties)(int device, Properties*);
    int (*listen)(SINCE_11(void* context,) int device, void* handle, void** listener);
    int (*connect)(SINCE_11(void* context,) int device, ONLY_10(Config*,) void* handle, void** comm
                   SINCE_7(, void** offload));
    int (*accept)(void* listener, void** comm SINCE_7(, void** offload));
    int (*regMr)(void* comm, void* data, RegionSize, int kind, void** region);
    int (*regMrDmaBuf)(void* comm, void* data, size_t, int kind, uint64_t offset, int file,
                       void** region);
    int (*deregMr)(void* comm, void* region);
    int (*isend)(void* comm, void* data, MessageSize, int tag, void* region,
                 SINCE_10(void* profile,) void** request);
    int (*irecv)(void* comm, int count, void** data, MessageSize*, int* tags, void** regions,
                 SINCE_10(void** profiles,) void** request);
    int (*iflush)(void* comm, int count, void** data, int* sizes, void** regions, void** request);
    int (*test)(void* request, int* done, int* sizes);
    int (*closeSend)(void* comm);
    int (*closeRecv)(void* comm);
    int (*closeListen)(void* listener);
    SINCE_7(void (*getDeviceMr)(void);)
    SINCE_7(int (*irecvConsumed)(void* comm, int count, void* request);)
    SINCE_9(void (*makeVDevice)(void);)
    SINCE_11(int (*finalize)(void* context);)
    SINCE_11(void (*setNetAttr)(void);)
} Table;
// clang-format on
