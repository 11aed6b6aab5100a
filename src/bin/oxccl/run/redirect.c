/* An audit module for glibc's loader (man 7 rtld-audit). Every request for RCCL or NCCL, by name
 * or by path, at start-up or through dlopen, gets the file in OXCCL_RUN_LIBRARY instead.
 *
 * It is loaded into every process of the job, so it uses no libc. */

#include <link.h>
#include <linux/limits.h>
#include <stddef.h>
#include <stdint.h>

/* Copies, since programs overwrite their environment to set their title. */
static char library[PATH_MAX];
static char bridge[PATH_MAX];

/* The rest of `text`, or NULL if it does not start with `prefix`. */
static const char* after(const char* text, const char* prefix) {
    while (*prefix != '\0') {
        if (*text++ != *prefix++) {
            return NULL;
        }
    }
    return text;
}

static const char* file_name(const char* path) {
    const char* name = path;
    for (; *path != '\0'; path++) {
        if (*path == '/') {
            name = path + 1;
        }
    }
    return name;
}

/* auditwheel renames a bundled library, as in librccl-0123abcd.so.1. */
static const char* after_hash(const char* text) {
    if (*text != '-') {
        return text;
    }
    for (int i = 1; i <= 8; i++) {
        if (!(text[i] >= '0' && text[i] <= '9') && !(text[i] >= 'a' && text[i] <= 'f')) {
            return text;
        }
    }
    return text + 9;
}

/* Plugins, such as librccl-net.so, are not. */
static int is_version_of(const char* name, const char* stem) {
    const char* rest = after(name, stem);
    rest = rest == NULL ? NULL : after(after_hash(rest), ".so");
    return rest != NULL && (*rest == '\0' || *rest == '.');
}

static void keep(char* path, const char* value) {
    for (size_t i = 0; value != NULL && value[i] != '\0' && i < PATH_MAX - 1; i++) {
        path[i] = value[i];
    }
}

__attribute__((constructor)) static void read_paths(int count, char** arguments, char** variable) {
    (void)count, (void)arguments;
    for (; *variable != NULL; variable++) {
        keep(library, after(*variable, "OXCCL_RUN_LIBRARY="));
        keep(bridge, after(*variable, "OXCCL_RUN_BRIDGE="));
    }
}

/* The two libraries report different versions. A process gets only the one that it asks for first.
 */
static void choose(int is_rccl) {
    static int has_chosen;
    char* name = (char*)file_name(library);
    if (!has_chosen++ && !is_rccl && after(name, "librccl.so.1") != NULL) {
        keep(name, "libnccl.so.2");
    }
}

unsigned la_version(unsigned version) { return version; }

char* la_objsearch(const char* path, uintptr_t* cookie, unsigned stage) {
    const char* name = file_name(path);
    const int is_rccl = is_version_of(name, "librccl");
    if (stage != LA_SER_ORIG || *library == '\0' || !(is_rccl || is_version_of(name, "libnccl"))) {
        return (char*)path;
    }
    choose(is_rccl);
    /* PyTorch calls ROCm SMI without linking it, and counts on RCCL to bring it in. */
    const char* requester = file_name(((const struct link_map*)*cookie)->l_name);
    return is_rccl && *bridge != '\0' && is_version_of(requester, "libtorch_hip") ? bridge
                                                                                  : library;
}
