// Stands in for an NVTX tool, for roctx and for rocprofiler-register, and prints what each is told.

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SAY(...) dprintf(STDERR_FILENO, __VA_ARGS__)

int roctxRangePushA(const char* message) { return SAY("roctx push %s\n", message); }
int roctxRangePop(void) { return SAY("roctx pop\n"); }

typedef struct {
    uint16_t version, size;
    uint32_t category, color_type, color;
    int32_t payload_type, reserved;
    uint64_t payload;
    int32_t message_type;
    const char* message;
} Attributes;

// A domain is its name here.
static const char* create_domain(const char* name) { return name; }

static void name_category(const char* domain, uint32_t category, const char* name) {
    SAY("nvtx category %" PRIu32 " of %s is %s\n", category, domain, name);
}

static int push(const char* domain, const Attributes* range) {
    assert(range->version == 3 && range->size == sizeof *range && range->message_type == 1);
    if (range->payload_type == 0) return SAY("nvtx push %s %s\n", domain, range->message);
    return SAY("nvtx push %s %s %" PRIu64 " in %" PRIu32 "\n", domain, range->message,
               range->payload, range->category);
}

static int pop(const char* domain) { return SAY("nvtx pop %s\n", domain); }

int InitializeInjectionNvtx2(const void* (*get_export)(uint32_t)) {
    const struct {
        size_t size;
        int (*get_module)(int, void****, unsigned*);
    }* modules = get_export(1);
    void*** table;
    unsigned size;
    assert(modules->size == sizeof *modules && !modules->get_module(7, &table, &size));
    // A real tool fills every module.
    for (int module = 1; module <= 6; ++module) {
        assert(modules->get_module(module, &table, &size));
        for (unsigned entry = 1; entry < size; ++entry) *table[entry] = NULL;
    }
    assert(modules->get_module(5, &table, &size) && size == 16);
    *table[4] = push, *table[5] = pop, *table[8] = name_category, *table[12] = create_domain;
    return 1;
}

// Each of these entries takes only words, and a function ignores those after its own.
typedef int (*Entry)(size_t, size_t, size_t, size_t, size_t, size_t, size_t, size_t);

static struct Table {
    uint64_t size;
    Entry entries[43];
} real;

#define TRACED(X)   \
    X(1, AllReduce) \
    X(4, Broadcast) \
    X(9, Send) X(10, Recv) X(13, GroupStart) X(14, GroupEnd) X(21, CommDestroy) X(41, AlltoAll)

#define DEFINE(index, name)                                                               \
    static int name(size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g, \
                    size_t h) {                                                           \
        SAY("traced " #name "\n");                                                        \
        return real.entries[index](a, b, c, d, e, f, g, h);                               \
    }
TRACED(DEFINE)

int rocprofiler_register_library_api_table(const char* name, uint32_t (*version_of)(void),
                                           uint32_t version, struct Table** tables, uint64_t count,
                                           uint64_t* id) {
    assert(!real.size && strcmp(name, "rccl") == 0 && version_of() == version && count == 1);
    assert(tables[0]->size == sizeof real);
    real = *tables[0], *id = 1;
#define REPLACE(index, name) tables[0]->entries[index] = name;
    TRACED(REPLACE)
    return 0;
}
