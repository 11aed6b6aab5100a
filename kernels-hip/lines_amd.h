// How each family of AMD GPUs moves a line in one 16-byte access of system scope.
//
// Atomics end at 8 bytes, and the compiler waits after each volatile access, so that a thread would
// reach its peers one after another. Hence assembly, which the compiler does not count among the
// accesses in flight: a statement that loads must also wait.
#pragma once

#include "base.h"

#if defined(__gfx940__) || defined(__gfx941__) || defined(__gfx942__) || defined(__gfx950__) || \
    defined(__gfx9_4_generic__)
#define OX_STORES_NAME_SCOPE
#define OX_LOAD(to, from) "global_load_dwordx4 %" #to ", %" #from ", off sc0 sc1\n"
#elif defined(__GFX9__)
#define OX_LOAD(to, from) "global_load_dwordx4 %" #to ", %" #from ", off glc\n"
#elif defined(__GFX10__)
#define OX_LOAD(to, from) "global_load_dwordx4 %" #to ", %" #from ", off glc dlc\n"
#elif defined(__GFX11__)
#define OX_LOAD(to, from) "global_load_b128 %" #to ", %" #from ", off glc\n"
#else
#define OX_LOAD(to, from) "global_load_b128 %" #to ", %" #from ", off scope:SCOPE_SYS\n"
#endif

#if defined(__GFX12__)
#define OX_AWAIT(loads) loads "s_wait_loadcnt 0x0"
#elif defined(__gfx1010__) || defined(__gfx1011__) || defined(__gfx1012__) || \
    defined(__gfx1013__) || defined(__gfx10_1_generic__)
// These need the first wait after an access to shared memory and a branch.
#define OX_AWAIT(loads) "s_waitcnt_vscnt null, 0x0\n" loads "s_waitcnt vmcnt(0)"
#else
#define OX_AWAIT(loads) loads "s_waitcnt vmcnt(0)"
#endif

namespace ox {

// No address may be 0. A load may return before the next has read its address, hence `&`.
template <u32 Count>
OX_FN void load_together(const Address* at, Pack* to) {
    // clang-format off
    if constexpr (Count == 1) {
        asm volatile(OX_AWAIT(OX_LOAD(0, 1)) : "=&v"(to[0]) : "v"(at[0]) : "memory");
    } else if constexpr (Count == 2) {
        asm volatile(OX_AWAIT(OX_LOAD(0, 2) OX_LOAD(1, 3))
                     : "=&v"(to[0]), "=&v"(to[1]) : "v"(at[0]), "v"(at[1]) : "memory");
    } else if constexpr (Count == 4) {
        asm volatile(OX_AWAIT(OX_LOAD(0, 4) OX_LOAD(1, 5) OX_LOAD(2, 6) OX_LOAD(3, 7))
                     : "=&v"(to[0]), "=&v"(to[1]), "=&v"(to[2]), "=&v"(to[3])
                     : "v"(at[0]), "v"(at[1]), "v"(at[2]), "v"(at[3]) : "memory");
    } else {
        static_assert(Count == 8);
        asm volatile(OX_AWAIT(OX_LOAD(0, 8) OX_LOAD(1, 9) OX_LOAD(2, 10) OX_LOAD(3, 11)
                              OX_LOAD(4, 12) OX_LOAD(5, 13) OX_LOAD(6, 14) OX_LOAD(7, 15))
                     : "=&v"(to[0]), "=&v"(to[1]), "=&v"(to[2]), "=&v"(to[3]),
                       "=&v"(to[4]), "=&v"(to[5]), "=&v"(to[6]), "=&v"(to[7])
                     : "v"(at[0]), "v"(at[1]), "v"(at[2]), "v"(at[3]),
                       "v"(at[4]), "v"(at[5]), "v"(at[6]), "v"(at[7]) : "memory");
    }
    // clang-format on
}

// A statement cannot skip a load, so in the place of an address of 0 it loads another line again.
template <u32 Count>
OX_FN void load_present(const Address (&at)[Count], Pack (&to)[Count]) {
    Address any = 0, all[Count];
    u32 present = 0;
    OX_UNROLL
    for (u32 i = 0; i < Count; ++i) {
        any = at[i] ? at[i] : any;
        present += at[i] != 0;
    }
    if (present > 1) {
        OX_UNROLL
        for (u32 i = 0; i < Count; ++i) all[i] = at[i] ? at[i] : any;
        return load_together<Count>(all, to);
    }
    Pack only = {};
    if (present) load_together<1>(&any, &only);
    OX_UNROLL
    for (u32 i = 0; i < Count; ++i) to[i] = only;
}

OX_FN void store_at_once(Address at, Pack pack) {
#if defined(OX_STORES_NAME_SCOPE)
    // The data registers of a wide store must be left alone for two cycles. Every barrier and
    // fence of this family waits for stores by assembly, so none overlooks this one.
    asm volatile("global_store_dwordx4 %0, %1, off sc0 sc1\ns_nop 1" ::"v"(at), "v"(pack)
                 : "memory");
#elif defined(__GFX12__)
    // The release before the next line waits for this one anyway.
    *(volatile OX_GLOBAL Pack*)at = pack;
#else
    // A store of system scope is a plain one here. It may be neither split, merged nor put off.
    asm volatile("" : "+v"(pack)::"memory");
    *(OX_GLOBAL Pack*)at = pack;
    asm volatile("" ::: "memory");
#endif
}

}  // namespace ox
