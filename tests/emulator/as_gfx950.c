// A libamdhip64 that wraps HIP 6.3.3, which does not know gfx950. That HIP takes the emulated
// gfx950 for a gfx90a. The caller sees a gfx950, and its code is relabelled, not translated.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kArchitectureAt = 1160, kNameBytes = 6 };
enum { kMachineMask = 0xff, kGfx90a = 0x3f, kGfx950 = 0x4f };
enum { kSuccess = 0, kOutOfMemory = 2 };

int hipGetDevicePropertiesR0600(char* properties, int device) {
    int (*real)(char*, int) = dlsym(RTLD_NEXT, __func__);
    int status = real(properties, device);
    if (status == kSuccess) memcpy(properties + kArchitectureAt, "gfx950", kNameBytes);
    return status;
}

int hipModuleLoadData(void** module, const Elf64_Ehdr* image) {
    int (*real)(void**, const Elf64_Ehdr*) = dlsym(RTLD_NEXT, __func__);
    if (memcmp(image, ELFMAG, SELFMAG) != 0 || (image->e_flags & kMachineMask) != kGfx950) {
        return real(module, image);
    }
    // The section headers come last. HIP reads the copy for as long as the module lives.
    size_t bytes = image->e_shoff + (size_t)image->e_shnum * image->e_shentsize;
    Elf64_Ehdr* copy = malloc(bytes);
    if (!copy) return kOutOfMemory;
    memcpy(copy, image, bytes);
    copy->e_flags ^= kGfx950 ^ kGfx90a;
    for (char* name; (name = memmem(copy, bytes, "gfx950", kNameBytes));) {
        memcpy(name, "gfx90a", kNameBytes);
    }
    int status = real(module, copy);
    if (status == kSuccess) fputs("as_gfx950: loaded gfx950 code\n", stderr);
    return status;
}
