// Element formats: how stored bits widen to an accumulator and round back.
#pragma once

#include "base.h"

namespace ox {

template <class To, class From>
OX_FN To bit_cast(From from) {
    return __builtin_bit_cast(To, from);
}

template <class T>
OX_FN T least(T a, T b) {
    return b < a ? b : a;
}

// `Bits` holds one element, zero-extended. Arithmetic wraps.
template <class Word, class SignedWord, u32 Bytes>
struct Integer {
    using Bits = Word;
    using Signed = SignedWord;
    using Wide = Word;
    static constexpr bool kFloat = false;
    static constexpr u32 kBytes = Bytes;

    OX_FN static Wide widen(Bits bits) { return bits; }
    OX_FN static Bits narrow(Wide wide) { return wide; }
};

template <class Word, class Accumulator, u32 Bytes, Word LargestNumber>
struct Float {
    using Bits = Word;
    using Wide = Accumulator;
    static constexpr bool kFloat = true;
    static constexpr u32 kBytes = Bytes;
    static constexpr Word kSign = Word(1) << (8 * Bytes - 1);
    static constexpr Word kNan = kSign - 1;
    // Greater magnitudes are NaN.
    static constexpr Word kLargestNumber = LargestNumber;
    // The greatest magnitude that a reduction yields.
    static constexpr Word kLargestResult = LargestNumber;
};

template <class Word, class Native, Word Infinity>
struct NativeFloat : Float<Word, Native, sizeof(Word), Infinity> {
    OX_FN static Native widen(Word bits) { return bit_cast<Native>(bits); }
    OX_FN static Word narrow(Native wide) {
        return wide != wide ? ~Word(0) >> 1 : bit_cast<Word>(wide);
    }
};

// Drops `Dropped` low bits, to nearest even.
template <u32 Dropped>
OX_FN u32 round_off(u32 bits) {
    return (bits + (1u << (Dropped - 1)) - 1 + (bits >> Dropped & 1)) >> Dropped;
}

struct Bf16 : Float<u32, float, 2, 0x7f80> {
    OX_FN static float widen(u32 bits) { return bit_cast<float>(bits << 16); }
    OX_FN static u32 narrow(float wide) {
        return wide != wide ? kNan : round_off<16>(bit_cast<u32>(wide));
    }
};

template <u32 Exponent, u32 Fraction, u32 LargestFinite, u32 LargestNumber, u32 LargestResult,
          u32 Bias = (1u << (Exponent - 1)) - 1>
struct Minifloat : Float<u32, float, (1 + Exponent + Fraction) / 8, LargestNumber> {
    static constexpr u32 kLargestResult = LargestResult;
    static constexpr u32 kSignAt = Exponent + Fraction;
    static constexpr u32 kMagnitude = (1u << kSignAt) - 1;
    static constexpr u32 kDropped = 23 - Fraction;
    static constexpr u32 kRebias = (127 - Bias) << 23;
    static constexpr u32 kSmallestNormal = kRebias + (1u << 23);

    OX_FN static float widen(u32 bits) {
        const u32 magnitude = bits & kMagnitude;
        const u32 shifted = magnitude << kDropped;
        const float subnormal =
            bit_cast<float>(shifted + kSmallestNormal) - bit_cast<float>(kSmallestNormal);
        u32 wide = magnitude >> Fraction ? shifted + kRebias : bit_cast<u32>(subnormal);
        if (magnitude > LargestFinite) wide = shifted | 0x7f800000;
        return bit_cast<float>(wide | bits >> kSignAt << 31);
    }

    OX_FN static u32 narrow(float wide) {
        const u32 bits = bit_cast<u32>(wide);
        const u32 magnitude = bits & 0x7fffffff;
        // A float whose last place is our smallest subnormal: adding it does the rounding.
        constexpr u32 kAligner = kSmallestNormal + (kDropped << 23);
        const u32 subnormal =
            bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(kAligner)) - kAligner;
        const u32 normal = least(round_off<kDropped>(magnitude - kRebias), LargestResult);
        const u32 number =
            (magnitude < kSmallestNormal ? subnormal : normal) | bits >> 31 << kSignAt;
        return magnitude > 0x7f800000 ? kMagnitude : number;
    }
};

// The fp8 of gfx942: no infinity, a bias that is greater by one, and its only NaN in place of -0.
template <u32 Exponent, u32 Fraction>
struct Fnuz : Float<u32, float, 1, 0x7f> {
    using Numbers = Minifloat<Exponent, Fraction, 0x7f, 0x7f, 0x7f, 1u << (Exponent - 1)>;
    static constexpr u32 kNan = kSign;

    OX_FN static float widen(u32 bits) {
        return bits == kNan ? __builtin_nanf("") : Numbers::widen(bits);
    }
    OX_FN static u32 narrow(float wide) {
        const u32 number = Numbers::narrow(wide);
        return wide != wide ? kNan : number == kSign ? 0 : number;
    }
};

#ifdef OX_NATIVE_HALF
struct F16 : Float<u32, float, 2, 0x7c00> {
    OX_FN static float widen(u32 bits) { return bit_cast<_Float16>(u16(bits)); }
    OX_FN static u32 narrow(float wide) {
        return wide != wide ? kNan : bit_cast<u16>(_Float16(wide));
    }
};
#else
using F16 = Minifloat<5, 10, 0x7bff, 0x7c00, 0x7c00>;
#endif

using Int8 = Integer<u32, i32, 1>;
using Int32 = Integer<u32, i32, 4>;
using Int64 = Integer<u64, i64, 8>;
using F32 = NativeFloat<u32, float, 0x7f800000>;
using F64 = NativeFloat<u64, double, 0x7ff0000000000000>;
#ifdef OX_FNUZ_FP8
using E4m3 = Fnuz<4, 3>;
using E5m2 = Fnuz<5, 2>;
#else
using E4m3 = Minifloat<4, 3, 0x7e, 0x7e, 0x7e>;
using E5m2 = Minifloat<5, 2, 0x7b, 0x7c, 0x7b>;
#endif

}  // namespace ox
