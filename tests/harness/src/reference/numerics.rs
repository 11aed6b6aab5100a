//! Reduction, bit for bit.

use std::ops::{Add, Mul};

use crate::api::{DataType, RedOp};

/// A reduction operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// The sum of each rank's input times its scalar, given as the bits of one element a rank.
    PreMulSum(Vec<u64>),
}

impl From<RedOp> for Operator {
    fn from(op: RedOp) -> Self {
        match op {
            RedOp::Sum => Self::Sum,
            RedOp::Prod => Self::Prod,
            RedOp::Max => Self::Max,
            RedOp::Min => Self::Min,
            RedOp::Avg => Self::Avg,
        }
    }
}

/// Reduces `input(0)` to `input(ranks - 1)`, which are equally long, in that order.
pub fn reduce(
    data_type: DataType,
    operator: &Operator,
    ranks: usize,
    mut input: impl FnMut(usize) -> Vec<u8>,
) -> Vec<u8> {
    if ranks == 1 && !matches!(operator, Operator::PreMulSum(_)) {
        return input(0);
    }
    let reduction = Reduction { data_type, operator, ranks };
    match data_type {
        DataType::Float64 => {
            let share = 1.0 / ranks as f64;
            reduction.run(input, share, f64::from_bits, |total| data_type.bits_of(total))
        }
        _ if data_type.is_float() => {
            let share = 1.0 / ranks as f32;
            reduction.run(
                input,
                share,
                |bits| data_type.widen(bits),
                |total| data_type.round(total),
            )
        }
        _ => {
            let widen = |bits| Integer(data_type.integer(bits));
            reduction.run(input, Integer(1), widen, |Integer(total)| match operator {
                Operator::Avg => (data_type.integer(total as u64) / ranks as i128) as u64,
                _ => total as u64,
            })
        }
    }
}

struct Reduction<'a> {
    data_type: DataType,
    operator: &'a Operator,
    ranks: usize,
}

impl Reduction<'_> {
    /// `share` is what an average multiplies each input by.
    fn run<A: Accumulator>(
        &self,
        mut input: impl FnMut(usize) -> Vec<u8>,
        share: A,
        widen: impl Fn(u64) -> A,
        narrow: impl Fn(A) -> u64,
    ) -> Vec<u8> {
        let mut totals: Vec<A> = Vec::new();
        for rank in 0..self.ranks {
            let scale = match self.operator {
                Operator::Avg => Some(share),
                Operator::PreMulSum(scalars) => Some(widen(scalars[rank])),
                _ => None,
            };
            let bytes = input(rank);
            let terms = (0..bytes.len() / self.data_type.size()).map(|index| {
                let value = widen(self.data_type.load(&bytes, index));
                scale.map_or(value, |scale| value * scale)
            });
            if rank == 0 {
                // Starting from zero would turn a sum of negative zeros positive.
                totals.extend(terms);
                continue;
            }
            assert_eq!(terms.len(), totals.len(), "rank {rank}'s input has another length");
            for (total, term) in totals.iter_mut().zip(terms) {
                *total = match self.operator {
                    Operator::Prod => *total * term,
                    Operator::Max if term.is_nan() || total.is_below(term) => term,
                    Operator::Min if term.is_nan() || term.is_below(*total) => term,
                    Operator::Max | Operator::Min => *total,
                    Operator::Sum | Operator::Avg | Operator::PreMulSum(_) => *total + term,
                };
            }
        }
        self.data_type.pack(totals.into_iter().map(narrow))
    }
}

trait Accumulator: Copy + Add<Output = Self> + Mul<Output = Self> {
    fn is_nan(self) -> bool;
    /// Like `<`, so false for a NaN, except that -0 is below +0.
    fn is_below(self, other: Self) -> bool;
}

macro_rules! float_accumulator {
    ($float:ty) => {
        impl Accumulator for $float {
            fn is_nan(self) -> bool {
                <$float>::is_nan(self)
            }

            fn is_below(self, other: Self) -> bool {
                self < other || (self == other && self.total_cmp(&other).is_lt())
            }
        }
    };
}
float_accumulator!(f32);
float_accumulator!(f64);

/// Wide enough to order every integer type; its low bits wrap as the narrow type's would.
#[derive(Clone, Copy)]
struct Integer(i128);

impl Add for Integer {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Mul for Integer {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self(self.0.wrapping_mul(other.0))
    }
}

impl Accumulator for Integer {
    fn is_nan(self) -> bool {
        false
    }

    fn is_below(self, other: Self) -> bool {
        self.0 < other.0
    }
}

#[cfg(test)]
mod tests {
    use super::Operator::*;
    use super::*;
    use crate::api::DataType::*;

    fn bits(data_type: DataType, operator: Operator, inputs: &[u64]) -> u64 {
        let result =
            reduce(data_type, &operator, inputs.len(), |rank| data_type.pack([inputs[rank]]));
        data_type.load(&result, 0)
    }

    fn value(data_type: DataType, operator: Operator, inputs: &[f64]) -> f64 {
        let inputs: Vec<u64> = inputs.iter().map(|&input| data_type.bits_of(input)).collect();
        data_type.value_of(bits(data_type, operator, &inputs))
    }

    #[test]
    fn narrow_floats_round_once() {
        assert_eq!(value(Float16, Sum, &[2048.0, 1.0, 1.0]), 2050.0);
        assert_eq!(value(Bfloat16, Sum, &[256.0, 1.0, 1.0]), 258.0);
        assert_eq!(value(Float8E4M3, Sum, &[448.0, 448.0, -448.0]), 448.0);
    }

    #[test]
    fn wide_floats_round_in_rank_order() {
        assert_eq!(value(Float32, Sum, &[16_777_216.0, 1.0, 1.0]), 16_777_216.0);
        assert_eq!(value(Float32, Sum, &[1.0, 1.0, 16_777_216.0]), 16_777_218.0);
    }

    #[test]
    fn only_fp8_saturates() {
        assert_eq!(value(Float16, Sum, &[65504.0, 65504.0]), f64::INFINITY);
        assert_eq!(bits(Float8E5M2, Max, &[0x7c, 0]), 0x7b);
    }

    #[test]
    fn nan_wins_from_any_rank_and_is_canonical() {
        for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
            let (nan, one) = (data_type.mask(), data_type.bits_of(1.0));
            for operator in RedOp::ALL.map(Operator::from) {
                assert_eq!(bits(data_type, operator.clone(), &[nan, one]), nan >> 1);
                assert_eq!(bits(data_type, operator, &[one, nan, one]), nan >> 1);
            }
        }
    }

    #[test]
    fn zeros_keep_their_sign() {
        for zeros in [[0x8000, 0], [0, 0x8000]] {
            assert_eq!([bits(Float16, Min, &zeros), bits(Float16, Max, &zeros)], [0x8000, 0]);
        }
        assert_eq!(bits(Float16, Sum, &[0x8000, 0x8000]), 0x8000);
    }

    #[test]
    fn integer_average_wraps_then_truncates() {
        assert_eq!(value(Int8, Avg, &[100.0, 100.0, 0.0]), -18.0);
        assert_eq!(value(Uint8, Avg, &[200.0, 200.0]), 72.0);
        assert_eq!(bits(Uint64, Avg, &[u64::MAX, 0]), u64::MAX / 2);
    }

    #[test]
    fn float_average_scales_before_it_sums() {
        assert_eq!(value(Float64, Avg, &[f64::MAX, f64::MAX]), f64::MAX);
    }

    #[test]
    fn one_rank_copies_unless_it_scales() {
        assert_eq!(bits(Float16, Avg, &[0xfc01]), 0xfc01);
        assert_eq!(bits(Float16, PreMulSum(vec![0x3c00]), &[0xfc01]), 0x7fff);
        assert_eq!(value(Int32, PreMulSum(vec![2, 3]), &[5.0, -7.0]), -11.0);
    }
}
