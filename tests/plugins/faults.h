// What the test plugin is to get wrong. Each copy reads that from its own file name, where options
// stand between plus signs: "v10+retry+fail=isend@3+.so".
//
//   retry         most calls that may answer "not yet" do so
//   block         accept waits for the peer's connect, and that for the accept
//   slow          the first connect takes a second, and all that open comms must be on one thread
//   gpu           takes "GPU" memory, in which a receive shows only once it has been flushed
//   direct        refuses host memory, unless it is as short as the slots of small calls
//   hip           waits for the GPU when it connects and closes, as vendors' plugins do: see hip.h
//   rails         connects only to a listener on the same device
//   anp           has the name of AMD's plugin, and wants channel numbers as that does
//   impostor      has the name of the built-in TCP transport
//   fragile       a close under requests breaks every comm that the same thread made
//   empty         has no devices
//   small         carries at most 64 bytes a message
//   fail=CALL@N   that member fails from its Nth call on
//   absurd=WHAT   reports nonsense there
//   null=CALL     lacks that member

#pragma once

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

static Logger logger;
static const char* options;
static char failing[32];
static int calls_before_failure;
static bool retries;

static bool has(const char* option) {
    char marked[64];
    snprintf(marked, sizeof marked, "+%s+", option);
    return strstr(options, marked) != NULL;
}

static void read_options(void) {
    Dl_info self;
    REQUIRE(dladdr(&options, &self));
    options = strrchr(self.dli_fname, '/');
    retries = has("retry");
    const char* fail = strstr(options, "+fail=");
    if (fail) REQUIRE(sscanf(fail, "+fail=%31[^@]@%d", failing, &calls_before_failure) == 2);
}

static bool fails(const char* member) {
    static atomic_int calls;
    if (strcmp(member, failing) != 0 || ++calls < calls_before_failure) return false;
    logger(WARN, 0, __FILE__, __LINE__, "injected into %s at %.1f%% of %d", member, 99.5, VERSION);
    return true;
}

#define MAY_FAIL(member) \
    if (fails(member)) return SYSTEM_ERROR

// Two calls in three stall, in no rhythm that a caller's loop could fall in step with.
static bool stalls(void) {
    static _Thread_local unsigned seed = 1;
    return retries && rand_r(&seed) % 3 != 0;
}

#define MAY_STALL() \
    if (stalls()) return SUCCESS
