//! Random inputs whose reduction is exact in any order.
//!
//! NCCL rounds at every step, in an order that depends on its algorithm. These inputs never need
//! rounding, so one bit-for-bit comparison judges every library.

use fastrand::Rng;
use oxccl_harness::api::DataType;

use super::collective::Operation;

/// Inputs repeat after this many elements, so a large result costs only a comparison. It is prime,
/// so that data misplaced by whole chunks or parts does not land on a copy of itself.
pub const PERIOD: usize = 16_381;

/// One period of every rank's input. Each rank computes the same pattern.
pub struct Pattern {
    data_type: DataType,
    inputs: Vec<Vec<u8>>,
}

impl Pattern {
    pub fn new(data_type: DataType, operation: Option<Operation>, ranks: usize) -> Self {
        let mut generator = Generator { data_type, ranks, rng: Rng::with_seed(1) };
        let mut inputs = vec![Vec::with_capacity(PERIOD * data_type.size()); ranks];
        for _ in 0..PERIOD {
            let mut column = generator.column(operation);
            // Some positions in a column are special, and every rank should get its turn.
            column.rotate_left(generator.rng.usize(..ranks));
            for (input, bits) in inputs.iter_mut().zip(column) {
                input.extend_from_slice(&bits.to_le_bytes()[..data_type.size()]);
            }
        }
        Self { data_type, inputs }
    }

    /// `count` elements of `rank`'s endless input from `start` on, but at most one period.
    pub fn input(&self, rank: usize, start: usize, count: usize) -> Vec<u8> {
        let width = self.data_type.size();
        let (before, after) = self.inputs[rank].split_at(start % PERIOD * width);
        let mut bytes = [after, before].concat();
        bytes.truncate(count * width);
        bytes
    }
}

struct Generator {
    data_type: DataType,
    ranks: usize,
    rng: Rng,
}

impl Generator {
    /// The bits that the ranks hold at one index.
    fn column(&mut self, operation: Option<Operation>) -> Vec<u64> {
        let (data_type, limit) = (self.data_type, exact_limit(self.data_type));
        let values = match operation {
            Some(Operation::Avg) if data_type.is_float() && !self.ranks.is_power_of_two() => {
                self.lone_power_of_two()
            }
            // Libraries differ in whether an integer average wraps, so it gets small terms too.
            Some(Operation::Avg) => self.terms(limit),
            // Copies keep any bits, and integers wrap the same way in any order.
            _ if operation.is_none() || !data_type.is_float() => {
                return (0..self.ranks).map(|_| self.rng.u64(..)).collect();
            }
            Some(Operation::Sum) => self.terms(limit),
            Some(Operation::MulSum) => self.terms(limit / Operation::LARGEST_SCALAR),
            Some(Operation::Prod) => self.factors(limit),
            _ => (0..self.ranks).map(|_| self.nonzero(limit)).collect(),
        };
        values.into_iter().map(|value| data_type.bits_of(value)).collect()
    }

    /// Integers whose magnitudes add up to at most `limit`, which bounds every partial sum.
    fn terms(&mut self, limit: u64) -> Vec<f64> {
        let contributors = limit.min(self.ranks as u64);
        let mut terms: Vec<_> =
            (0..contributors).map(|_| self.nonzero(limit / contributors)).collect();
        terms.resize(self.ranks, 0.0);
        terms
    }

    /// One factor uses the whole significand; the others change only the exponent or the sign.
    fn factors(&mut self, limit: u64) -> Vec<f64> {
        let positions = 0..self.ranks;
        let factor = |position| match position {
            0 => self.nonzero(limit),
            1 => self.nonzero(2),
            2 => self.nonzero(2) / 2.0,
            _ => self.nonzero(1),
        };
        positions.map(factor).collect()
    }

    /// Here 1/n is inexact. A power of two times it rounds the same way whenever the rounding
    /// happens, and zeros add nothing.
    fn lone_power_of_two(&mut self) -> Vec<f64> {
        let mut values = vec![0.0; self.ranks];
        values[0] = self.nonzero(1) * f64::from(1 << self.rng.u32(..8));
        values
    }

    /// A non-zero integer of magnitude at most `limit`, of either sign if the type has one.
    fn nonzero(&mut self, limit: u64) -> f64 {
        let magnitude = self.rng.u64(1..=limit) as f64;
        let signed =
            !matches!(self.data_type, DataType::Uint8 | DataType::Uint32 | DataType::Uint64);
        if signed && self.rng.bool() { -magnitude } else { magnitude }
    }
}

/// The type, and an `f64`, hold every integer up to this magnitude.
fn exact_limit(data_type: DataType) -> u64 {
    1 << match data_type {
        DataType::Float8E5M2 => 3,
        DataType::Float8E4M3 => 4,
        DataType::Int8 | DataType::Uint8 => 6,
        DataType::Bfloat16 => 8,
        DataType::Float16 => 11,
        DataType::Float32 => 24,
        DataType::Int32 | DataType::Uint32 => 30,
        DataType::Float64 | DataType::Int64 | DataType::Uint64 => 53,
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;
    use oxccl_harness::reference::reduce;

    use super::*;

    const SAMPLE: usize = 500;

    /// Reduces as a ring does: in the given order, rounding to the element type at every step.
    fn step_by_step(pattern: &Pattern, operation: Operation, order: &[usize]) -> Vec<u8> {
        let data_type = pattern.data_type;
        let round = |value| data_type.value_of(data_type.bits_of(value));
        let inputs: Vec<_> = (0..order.len()).map(|rank| pattern.input(rank, 0, SAMPLE)).collect();
        let term = |rank: usize, index| {
            let scale = match operation {
                Operation::Avg => round(1.0 / order.len() as f64),
                Operation::MulSum => data_type.value_of(Operation::scalar(data_type, rank)),
                _ => 1.0,
            };
            round(scale * data_type.value_of(data_type.load(&inputs[rank], index)))
        };
        let combine = |total: f64, term: f64| match operation {
            Operation::Prod => round(total * term),
            Operation::Max => total.max(term),
            Operation::Min => total.min(term),
            _ => round(total + term),
        };
        let total = |index| order.iter().map(|&rank| term(rank, index)).reduce(combine).unwrap();
        data_type.pack((0..SAMPLE).map(|index| data_type.bits_of(total(index))))
    }

    #[test]
    fn rounding_at_every_step_in_any_order_gives_the_reference_result() {
        let mut rng = Rng::with_seed(7);
        for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
            for &operation in Operation::value_variants() {
                for ranks in [1, 2, 3, 7, 8, 63, 64] {
                    let pattern = Pattern::new(data_type, Some(operation), ranks);
                    let operator = operation.operator(data_type, ranks);
                    let expected =
                        reduce(data_type, &operator, ranks, |rank| pattern.input(rank, 0, SAMPLE));
                    let mut order: Vec<_> = (0..ranks).collect();
                    rng.shuffle(&mut order);
                    let same = step_by_step(&pattern, operation, &order) == expected;
                    assert!(same, "{data_type:?} {operation:?} in the order {order:?}");
                }
            }
        }
    }

    #[test]
    fn every_rank_affects_the_result() {
        const RANKS: usize = 12;
        for data_type in DataType::ALL {
            for &operation in Operation::value_variants() {
                let pattern = Pattern::new(data_type, Some(operation), RANKS);
                let operator = operation.operator(data_type, RANKS);
                let result_without = |lost| {
                    let source = |rank| if rank == lost { (rank + 1) % RANKS } else { rank };
                    reduce(data_type, &operator, RANKS, |rank| {
                        pattern.input(source(rank), 0, SAMPLE)
                    })
                };
                let whole = result_without(RANKS);
                for lost in 0..RANKS {
                    assert!(result_without(lost) != whole, "{data_type:?} {operation:?} {lost}");
                }
            }
        }
    }
}
