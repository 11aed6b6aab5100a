//! What the bits of each data type mean.

use half::{bf16, f16};

use super::fp8::Fp8Encoding;
use crate::api::DataType;

impl DataType {
    /// The bits of the element nearest to `value`. Integers wrap, and for the types narrower than
    /// `f32` the value is first rounded to `f32`.
    pub fn bits_of(self, value: f64) -> u64 {
        match self {
            Self::Float64 if value.is_nan() => u64::MAX >> 1,
            Self::Float64 => value.to_bits(),
            _ if self.is_float() => self.round(value as f32),
            _ => value as i64 as u64 & self.mask(),
        }
    }

    /// The value of an element, exact except for integers past 2^53.
    pub fn value_of(self, bits: u64) -> f64 {
        match self {
            Self::Float64 => f64::from_bits(bits),
            _ if self.is_float() => self.widen(bits).into(),
            _ => self.integer(bits) as f64,
        }
    }

    /// The bits of the element at `index` of `bytes`.
    #[inline]
    pub fn load(self, bytes: &[u8], index: usize) -> u64 {
        fn nth<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
            bytes.as_chunks().0[index]
        }
        match self.size() {
            1 => bytes[index].into(),
            2 => u16::from_le_bytes(nth(bytes, index)).into(),
            4 => u32::from_le_bytes(nth(bytes, index)).into(),
            _ => u64::from_le_bytes(nth(bytes, index)),
        }
    }

    /// Lays elements out as they lie in memory.
    pub fn pack(self, elements: impl IntoIterator<Item = u64>) -> Vec<u8> {
        let elements = elements.into_iter();
        match self.size() {
            1 => elements.map(|bits| bits as u8).collect(),
            2 => elements.flat_map(|bits| (bits as u16).to_le_bytes()).collect(),
            4 => elements.flat_map(|bits| (bits as u32).to_le_bytes()).collect(),
            _ => elements.flat_map(u64::to_le_bytes).collect(),
        }
    }

    /// Every bit of one element set.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - 8 * self.size())
    }

    #[inline]
    pub(super) fn integer(self, bits: u64) -> i128 {
        match self {
            Self::Int8 => (bits as i8).into(),
            Self::Int32 => (bits as i32).into(),
            Self::Int64 => (bits as i64).into(),
            _ => (bits & self.mask()).into(),
        }
    }

    #[inline]
    pub(super) fn widen(self, bits: u64) -> f32 {
        match self {
            Self::Float16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bfloat16 => bf16::from_bits(bits as u16).to_f32(),
            Self::Float8E4M3 => Fp8Encoding::adopted().e4m3().decode(bits as u8),
            Self::Float8E5M2 => Fp8Encoding::adopted().e5m2().decode(bits as u8),
            _ => f32::from_bits(bits as u32),
        }
    }

    #[inline]
    pub(super) fn round(self, value: f32) -> u64 {
        match self {
            Self::Float8E4M3 => Fp8Encoding::adopted().e4m3().encode(value).into(),
            Self::Float8E5M2 => Fp8Encoding::adopted().e5m2().encode(value).into(),
            _ if value.is_nan() => self.mask() >> 1,
            Self::Float16 => f16::from_f32(value).to_bits().into(),
            Self::Bfloat16 => bf16::from_f32(value).to_bits().into(),
            _ => value.to_bits().into(),
        }
    }
}
