// What the standard headers would give: the kernels include none, so they need no SDK.
#pragma once

// A call would need a stack, which the GPU kernels must do without.
#define OX_LAMBDA __attribute__((always_inline))
// Keeps rare code out of the instruction cache's way.
#define OX_LIKELY(condition) __builtin_expect(bool(condition), 1)
#define OX_PRAGMA(text) _Pragma(#text)

namespace ox {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// Memory is named by address, since descriptors arrive as plain numbers.
using Address = u64;

// The widest access of one thread.
typedef u32 Pack __attribute__((vector_size(16)));

struct FloatPair {
    float low;
    float high;
};

// When stored data will be read: a FIFO slot soon, a user's output not by these kernels.
enum Reuse { kSoon, kNotByUs };

// Eight bytes of payload: each half holds four of them below a flag, and arrives whole.
// GPUs move a line in one access, so it must be aligned to 16 bytes.
struct Line {
    u64 low;
    u64 high;
};

}  // namespace ox
