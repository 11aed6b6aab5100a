/* Stands for a framework. It prints the version of each library that its arguments name, or of
 * the one it is linked with, and makes a unique id on it. */

#include <dlfcn.h>
#include <stdio.h>

typedef int GetVersion(int* version);
typedef int GetUniqueId(void* id);

static int use(GetVersion* get_version, GetUniqueId* get_unique_id) {
    char id[128];
    int version = 0;
    return get_version(&version) != 0 || get_unique_id(id) != 0 || printf("%d\n", version) < 0;
}

#ifdef LINKED
GetVersion ncclGetVersion;
GetUniqueId ncclGetUniqueId;

int main(void) { return use(ncclGetVersion, ncclGetUniqueId); }
#else
int main(int count, char** names) {
    for (int i = 1; i < count; i++) {
        void* library = dlopen(names[i], RTLD_NOW);
        if (library == NULL) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
        if (use((GetVersion*)dlsym(library, "ncclGetVersion"),
                (GetUniqueId*)dlsym(library, "ncclGetUniqueId"))) {
            return 1;
        }
    }
    return 0;
}
#endif
