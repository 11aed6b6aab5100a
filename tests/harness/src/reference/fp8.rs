//! The two 8-bit float formats, in the OCP specification's encoding and in FNUZ.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a device takes the bits of both fp8 types to mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Encoding {
    Ocp,
    /// Finite, with one NaN and an unsigned zero.
    Fnuz,
}

static FNUZ_IS_ADOPTED: AtomicBool = AtomicBool::new(false);

impl Fp8Encoding {
    /// Makes this the model's encoding, in place of OCP. One serves the whole process, since ranks
    /// that differ cannot reduce fp8 together.
    pub fn adopt(self) {
        FNUZ_IS_ADOPTED.store(self == Self::Fnuz, Relaxed);
    }

    pub(super) fn adopted() -> Self {
        if FNUZ_IS_ADOPTED.load(Relaxed) { Self::Fnuz } else { Self::Ocp }
    }

    pub(super) fn e4m3(self) -> Fp8 {
        if self == Self::Fnuz { Fp8::E4M3_FNUZ } else { Fp8::E4M3 }
    }

    pub(super) fn e5m2(self) -> Fp8 {
        if self == Self::Fnuz { Fp8::E5M2_FNUZ } else { Fp8::E5M2 }
    }
}

/// An 8-bit float format: a sign bit, then the exponent, then the mantissa.
#[derive(Clone, Copy, Debug)]
pub struct Fp8 {
    mantissa_bits: i32,
    /// The exponent of the smallest normal number, which the denormals share.
    min_exponent: i32,
    largest_finite: u8,
    infinity: Option<u8>,
    /// The NaN that a result has.
    nan: u8,
}

const SIGN: u8 = 0x80;

impl Fp8 {
    /// `e4m3fn`: up to 448, with no infinity.
    pub const E4M3: Self = Self {
        mantissa_bits: 3,
        min_exponent: -6,
        largest_finite: 0x7e,
        infinity: None,
        nan: 0x7f,
    };
    /// `e5m2`: up to 57,344.
    pub const E5M2: Self = Self {
        mantissa_bits: 2,
        min_exponent: -14,
        largest_finite: 0x7b,
        infinity: Some(0x7c),
        nan: 0x7f,
    };
    /// `e4m3fnuz`: a bias of 8, up to 240.
    pub const E4M3_FNUZ: Self = Self {
        mantissa_bits: 3,
        min_exponent: -7,
        largest_finite: 0x7f,
        infinity: None,
        nan: SIGN,
    };
    /// `e5m2fnuz`: a bias of 16, up to 57,344.
    pub const E5M2_FNUZ: Self = Self {
        mantissa_bits: 2,
        min_exponent: -15,
        largest_finite: 0x7f,
        infinity: None,
        nan: SIGN,
    };

    /// The exact value of `byte`.
    pub fn decode(self, byte: u8) -> f32 {
        let code = byte & !SIGN;
        let magnitude = if Some(code) == self.infinity {
            f32::INFINITY
        } else if code > self.largest_finite || byte == self.nan {
            f32::NAN
        } else {
            let binade = (i32::from(code) >> self.mantissa_bits).max(1) - 1;
            let steps = i32::from(code) - (binade << self.mantissa_bits);
            steps as f32 * power_of_two(self.min_exponent + binade - self.mantissa_bits)
        };
        if byte & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to nearest even, and saturates anything too large, infinity included.
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return self.nan;
        }
        let magnitude = value.abs().min(self.decode(self.largest_finite));
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(self.min_exponent);
        let steps = (magnitude * power_of_two(self.mantissa_bits - exponent)).round_ties_even();
        // Codes rise with the value, so rounding up out of a binade carries into the next.
        let code = ((exponent - self.min_exponent) << self.mantissa_bits) + steps as i32;
        let byte = code as u8 | if value.is_sign_negative() { SIGN } else { 0 };
        // FNUZ has its NaN where -0 would be.
        if byte == self.nan { 0 } else { byte }
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_the_notable_values_of_the_specification() {
        let e4m3 = [0x01, 0x08, 0x38, 0x7e, 0xfe].map(|byte| Fp8::E4M3.decode(byte));
        assert_eq!(e4m3, [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0]);
        assert!(Fp8::E4M3.decode(0x7f).is_nan() && Fp8::E4M3.decode(0xff).is_nan());
    }

    #[test]
    fn decodes_the_notable_values_of_fnuz() {
        let e4m3 = [0x01, 0x08, 0x40, 0x7f, 0xff].map(|byte| Fp8::E4M3_FNUZ.decode(byte));
        assert_eq!(e4m3, [1.0 / 1024.0, 1.0 / 128.0, 1.0, 240.0, -240.0]);
        let e5m2 = [0x01, 0x04, 0x40, 0x7c, 0xff].map(|byte| Fp8::E5M2_FNUZ.decode(byte));
        assert_eq!(e5m2, [1.0 / 131_072.0, 1.0 / 32_768.0, 1.0, 32_768.0, -57_344.0]);
    }

    #[test]
    fn fnuz_has_its_only_nan_where_ocp_has_negative_zero() {
        let values = [-0.0, -1e-9, f32::NAN];
        for format in [Fp8::E4M3_FNUZ, Fp8::E5M2_FNUZ] {
            let odd_ones = (0..=u8::MAX).filter(|&byte| !format.decode(byte).is_finite());
            assert_eq!(Vec::from_iter(odd_ones), [0x80]);
            assert_eq!(values.map(|value| format.encode(value)), [0, 0, 0x80]);
        }
        for format in [Fp8::E4M3, Fp8::E5M2] {
            assert_eq!(values.map(|value| format.encode(value)), [0x80, 0x80, 0x7f]);
        }
    }

    #[test]
    fn e5m2_is_the_top_byte_of_a_half() {
        for byte in 0..=u8::MAX {
            let got = Fp8::E5M2.decode(byte);
            let want = half::f16::from_bits(u16::from(byte) << 8).to_f32();
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{byte}");
        }
    }

    #[test]
    fn rounds_to_the_nearest_code_and_ties_to_the_even_one() {
        for format in [Fp8::E4M3, Fp8::E5M2, Fp8::E4M3_FNUZ, Fp8::E5M2_FNUZ] {
            for low in 0..format.largest_finite {
                let middle = (format.decode(low) + format.decode(low + 1)) / 2.0;
                assert_eq!(format.encode(format.decode(low)), low);
                assert_eq!(format.encode(-format.decode(low + 1)), (low + 1) | SIGN);
                assert_eq!(format.encode(middle.next_down()), low);
                assert_eq!(format.encode(middle), low + low % 2);
                assert_eq!(format.encode(middle.next_up()), low + 1);
            }
        }
    }

    #[test]
    fn saturates() {
        assert_eq!([465.0, f32::NEG_INFINITY].map(|value| Fp8::E4M3.encode(value)), [0x7e, 0xfe]);
        assert_eq!([1e9, f32::NEG_INFINITY].map(|value| Fp8::E5M2.encode(value)), [0x7b, 0xfb]);
        for format in [Fp8::E4M3_FNUZ, Fp8::E5M2_FNUZ] {
            assert_eq!([1e9, f32::NEG_INFINITY].map(|value| format.encode(value)), [0x7f, 0xff]);
        }
    }
}
