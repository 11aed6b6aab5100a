// Bulk data for a block that is one CPU thread: plain loops, which the compiler vectorises. They
// take the place of the tiles of prims/copy.h and prims/reduce.h, and share their arithmetic.
#pragma once

#include "prims/red_op.h"

extern "C" bool oxccl_host_has_avx2();

namespace ox {

// A source of 0 reads as zeros, and a target of 0 is skipped.
inline void host_copy(Address source, const Address* targets, u32 count, u32 bytes) {
    for (u32 index = 0; index < count; ++index) {
        const Address target = targets[index];
        if (!target || target == source) continue;
        if (source) {
            __builtin_memmove((void*)target, (const void*)source, bytes);
        } else {
            __builtin_memset((void*)target, 0, bytes);
        }
    }
}

// An element at any address.
template <u32 Bytes>
struct __attribute__((packed)) Unaligned {
    u64 bits : 8 * Bytes;
};

struct HostReduction {
    Reduction reduction;
    const Address* sources;
    const u64* operands;
    u32 count;
    Address target;
    u32 bytes;

    void run() const {
#if defined(__x86_64__)
        if (oxccl_host_has_avx2()) return run_with_avx2();
#endif
        run_here();
    }

private:
    // Few enough elements for their accumulators to stay in registers.
    static constexpr u32 kStrip = 32;

#if defined(__x86_64__)
    __attribute__((target("avx2"))) void run_with_avx2() const { run_here(); }
#endif

    OX_FN void run_here() const {
        // A copy, which the stores cannot alias.
        const HostReduction self = *this;
        with_operator(Family<kWithAnyRedOp>{}, reduction, [&](auto op) OX_LAMBDA {
            constexpr u32 kBytes = decltype(op)::kBytes;
            u32 at = 0;
            for (; self.bytes - at >= kStrip * kBytes; at += kStrip * kBytes)
                self.reduce_at<kStrip>(op, at);
            for (; at < self.bytes; at += kBytes) self.reduce_at<1>(op, at);
        });
    }

    template <u32 Elements, class F, template <class> class Operator>
    OX_FN void reduce_at(Operator<F>, u32 at) const {
        using Op = Operator<F>;
        using Stored = Unaligned<F::kBytes>;
        typename F::Bits wide[Elements];
        for (u32 i = 0; i < Elements; ++i) wide[i] = Op::identity();
        for (u32 source = 0; source < count; ++source) {
            const Stored* from = (const Stored*)(sources[source] + at);
            const u64 operand = operands[source];
            for (u32 i = 0; i < Elements; ++i)
                wide[i] = Op::merge(wide[i], Op::lift(from[i].bits, operand));
        }
        if constexpr (!F::kFloat && __is_same(Op, Sum<F>)) {
            for (u32 i = 0; reduction.divisor != 0 && i < Elements; ++i)
                wide[i] = divide<F>(wide[i], reduction.divisor);
        }
        const u64 operand = operands[0];
        Stored* to = (Stored*)(target + at);
        for (u32 i = 0; i < Elements; ++i) to[i].bits = Op::finish(wide[i], operand);
    }
};

}  // namespace ox
