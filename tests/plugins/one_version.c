// Exports the plugin at the path PLUGIN with one version only, so that a loader must use that one.

#include <dlfcn.h>

#include "abi.h"

Table TABLE;

__attribute__((constructor)) static void copy_table(void) {
    void* plugin = dlopen(PLUGIN, RTLD_NOW | RTLD_LOCAL);
    REQUIRE(plugin != NULL);
    const Table* table = dlsym(plugin, TEXT(TABLE));
    REQUIRE(table != NULL);
    TABLE = *table;
}
