// Reduction arithmetic on registers. Only this code exists once for each type and operator.
#pragma once

#include "abi.h"
#include "prims/access.h"
#include "prims/family.h"
#include "prims/formats.h"

namespace ox {

// Each operator lifts an element into the accumulator, merges two, and finishes the last.
// `operand` is the source's own; see src/algo/reduction.rs for what the host passes.

// Also avg and PreMulSum: the operand is a factor, and 1 for a plain sum.
template <class F>
struct Sum {
    using Bits = typename F::Bits;
    using Wide = typename F::Wide;
    static constexpr u32 kBytes = F::kBytes;

    OX_FN static Bits identity() { return bit_cast<Bits>(Wide(-Wide(0))); }
    OX_FN static Bits lift(Bits bits, u64 operand) {
        return bit_cast<Bits>(F::widen(bits) * bit_cast<Wide>(Bits(operand)));
    }
    OX_FN static Bits merge(Bits a, Bits b) {
        return bit_cast<Bits>(bit_cast<Wide>(a) + bit_cast<Wide>(b));
    }
    OX_FN static Bits finish(Bits sum, u64) { return F::narrow(bit_cast<Wide>(sum)); }
};

template <class F>
struct Product : Sum<F> {
    using Bits = typename F::Bits;
    using Wide = typename F::Wide;

    OX_FN static Bits identity() { return bit_cast<Bits>(Wide(1)); }
    OX_FN static Bits lift(Bits bits, u64) { return bit_cast<Bits>(F::widen(bits)); }
    OX_FN static Bits merge(Bits a, Bits b) {
        return bit_cast<Bits>(bit_cast<Wide>(a) * bit_cast<Wide>(b));
    }
};

// Min and max, as the least unsigned key. The operand is a mask that turns the order as needed.
// A float's key follows its value, with -0 below +0; NaN has key 0, which no number has.
template <class F>
struct Least {
    using Bits = typename F::Bits;
    static constexpr u32 kBytes = F::kBytes;

    OX_FN static Bits identity() { return ~Bits(0); }
    OX_FN static Bits lift(Bits bits, u64 operand) {
        if constexpr (F::kFloat) {
            const Bits key =
                bits ^ (bits & F::kSign ? F::kSign | F::kNan : F::kSign) ^ Bits(operand);
            return (bits & F::kNan) > F::kLargestNumber ? 0 : key;
        } else {
            return bits ^ Bits(operand);
        }
    }
    OX_FN static Bits merge(Bits a, Bits b) { return least(a, b); }
    OX_FN static Bits finish(Bits key, u64 operand) {
        const Bits ordered = key ^ Bits(operand);
        if constexpr (F::kFloat) {
            const Bits sign = ~ordered & F::kSign;
            const Bits magnitude = (sign ? ~ordered : ordered) & F::kNan;
            return key == 0 ? F::kNan : sign | least(magnitude, F::kLargestResult);
        } else {
            return ordered;
        }
    }
};

// FNUZ numbers reach both ends of a byte, so their keys move up by one to leave 0 for NaN.
template <u32 Exponent, u32 Fraction>
struct Least<Fnuz<Exponent, Fraction>> {
    using F = Fnuz<Exponent, Fraction>;
    static constexpr u32 kBytes = F::kBytes;

    OX_FN static u32 identity() { return ~0u; }
    OX_FN static u32 lift(u32 bits, u64 operand) {
        const u32 ordered = bits ^ (bits & F::kSign ? 0xff : F::kSign);
        return bits == F::kNan ? 0 : (ordered ^ u32(operand)) + 1;
    }
    OX_FN static u32 merge(u32 a, u32 b) { return least(a, b); }
    OX_FN static u32 finish(u32 key, u64 operand) {
        const u32 ordered = (key - 1) ^ u32(operand);
        return key == 0 ? F::kNan : ordered ^ (ordered & F::kSign ? F::kSign : 0xff);
    }
};

// How many sources are loaded together, so that their latencies overlap.
constexpr u32 kBatch = 4;

// Up to `Sources` consecutive sources of `Words` words each.
template <u32 Words, u32 Sources = kBatch>
struct Batch {
    u32 words[Sources][Words];
    u64 operands[Sources];
    u32 count;
    bool first;
    bool last;

    // Registers cannot be indexed at run time, so a loop shifts them instead.
    OX_FN void drop_first() {
        for_each<Sources - 1>([&](u32 i) OX_LAMBDA {
            copy_words<Words>(words[i], words[i + 1]);
            operands[i] = operands[i + 1];
        });
    }
};

// One accumulator for each element. After the last batch, the first `Words` hold the result.
template <u32 Words>
struct Partial {
    u32 words[4 * Words];
};

// Element `index` of an array of `Bytes`-wide elements.
template <class Bits, u32 Bytes>
OX_FN Bits element(const u32* words, u32 index) {
    if constexpr (Bytes == 8) {
        return words[2 * index] | u64(words[2 * index + 1]) << 32;
    } else {
        return words[index * Bytes / 4] >> (index * Bytes % 4 * 8) & ~0u >> (32 - 8 * Bytes);
    }
}

// Elements must be put in rising order: the first of each word clears it.
template <class Bits, u32 Bytes>
OX_FN void put_element(u32* words, u32 index, Bits bits) {
    if constexpr (Bytes == 8) {
        words[2 * index] = u32(bits);
        words[2 * index + 1] = u32(bits >> 32);
    } else {
        const u32 shift = index * Bytes % 4 * 8;
        u32& word = words[index * Bytes / 4];
        word = (shift ? word : 0) | (bits & ~0u >> (32 - 8 * Bytes)) << shift;
    }
}

// An integer average: the wrapped sum over the rank count, toward zero.
template <class F>
OX_FN typename F::Bits divide(typename F::Bits sum, i32 divisor) {
    using Bits = typename F::Bits;
    constexpr u32 kSpare = 8 * (sizeof(Bits) - F::kBytes);
    const bool is_signed = divisor < 0;
    const Bits top = sum << kSpare;
    const Bits value = is_signed ? Bits(typename F::Signed(top) >> kSpare) : top >> kSpare;
    const bool negative = is_signed && typename F::Signed(value) < 0;
    const Bits quotient = (negative ? 0 - value : value) / Bits(is_signed ? -divisor : divisor);
    return negative ? 0 - quotient : quotient;
}

// Adds a batch to the partial result, in the order of its sources.
template <class F, template <class> class Operator, u32 Words, u32 Sources>
OX_FN void reduce_batch(Operator<F>, Partial<Words>& partial, Batch<Words, Sources> batch,
                        i32 divisor) {
    const u64 operand = batch.operands[0];
    using Op = Operator<F>;
    using Bits = typename F::Bits;
    constexpr u32 kElements = 4 * Words / F::kBytes;
    constexpr u32 kWideBytes = sizeof(Bits);

    Bits wide[kElements];
    for_each<kElements>([&](u32 i) OX_LAMBDA {
        wide[i] = batch.first ? Op::identity() : element<Bits, kWideBytes>(partial.words, i);
    });
    // Bytes take so many instructions that unrolling them would be most of the kernel's code.
    OX_UNROLL_BY(F::kBytes == 1 ? 1 : Sources)
    for (u32 source = 0; source < Sources; ++source) {
        if (source >= batch.count) break;
        for_each<kElements>([&](u32 i) OX_LAMBDA {
            const Bits bits = element<Bits, F::kBytes>(batch.words[0], i);
            wide[i] = Op::merge(wide[i], Op::lift(bits, batch.operands[0]));
        });
        batch.drop_first();
    }
    if (!batch.last) {
        for_each<kElements>(
            [&](u32 i) OX_LAMBDA { put_element<Bits, kWideBytes>(partial.words, i, wide[i]); });
        return;
    }
    if constexpr (!F::kFloat && __is_same(Op, Sum<F>)) {
        if (divisor != 0) {
            for_each<kElements>([&](u32 i) OX_LAMBDA { wide[i] = divide<F>(wide[i], divisor); });
        }
    }
#ifdef OX_NATIVE_BF16
    if constexpr (__is_same(Op, Sum<Bf16>)) {
        return for_each<Words>([&](u32 i) OX_LAMBDA {
            partial.words[i] =
                narrow_to_bf16(bit_cast<float>(wide[2 * i]), bit_cast<float>(wide[2 * i + 1]));
        });
    }
#endif
    for_each<kElements>([&](u32 i) OX_LAMBDA {
        put_element<Bits, F::kBytes>(partial.words, i, Op::finish(wide[i], operand));
    });
}

// Calls `visit` with a value of the format's type.
template <class Visit>
OX_FN void with_format(Format format, Visit visit) {
    switch (format) {
        case kInt8:
            return visit(Int8{});
        case kInt32:
            return visit(Int32{});
        case kInt64:
            return visit(Int64{});
        case kF16:
            return visit(F16{});
        case kBf16:
            return visit(Bf16{});
        case kF32:
            return visit(F32{});
        case kF64:
            return visit(F64{});
        case kE4m3:
            return visit(E4m3{});
        case kE5m2:
            return visit(E5m2{});
    }
    __builtin_unreachable();
}

// Calls `visit` with one of the sums that have fast paths: of fp32, bf16 or fp16.
template <class Visit>
OX_FN void with_common_sum(Format format, Visit visit) {
    if (format == kF32) return visit(Sum<F32>{});
    if (format == kBf16) return visit(Sum<Bf16>{});
    visit(Sum<F16>{});
}

// Calls `visit` with a value of the operator's type.
template <class Visit>
OX_FN void with_operator(auto family, Reduction reduction, Visit visit) {
    if (!(family & kWithAnyRedOp)) {
        with_common_sum(reduction.format, visit);
    } else {
        with_format(reduction.format, [&](auto format) OX_LAMBDA {
            using F = decltype(format);
            if (reduction.op == kSum) return visit(Sum<F>{});
            if (reduction.op == kProduct) return visit(Product<F>{});
            visit(Least<F>{});
        });
    }
}

}  // namespace ox
