//! What every collective must leave in every rank's output, bit for bit.
//!
//! The model shares no code with the library, so that the two can check each other. Its rules:
//!
//! - Reductions go in rank order. Floats narrower than `f32` accumulate in `f32` and round once,
//!   to nearest even. Nothing is fused and denormals are kept.
//! - fp8 saturates; `f16` and `bf16` overflow to infinity.
//! - fp8 has the encoding that the process [adopted](Fp8Encoding::adopt). FNUZ has one zero and one
//!   NaN, `0x80`, whatever the next rule says.
//! - A NaN result has its sign clear and every other bit set. NaN wins min and max; -0 < +0.
//! - A float average scales each input by 1/n in the accumulator, as PreMulSum does by its scalar.
//! - Integers wrap, and their average is the wrapped sum divided toward zero.
//! - With one rank every operator but PreMulSum copies bits, as the calls that do not reduce do.

mod element;
mod fp8;
mod numerics;

use std::ops::Range;

pub use fp8::Fp8Encoding;
pub use numerics::{Operator, reduce};

use crate::api::DataType;

/// A collective, with the arguments that decide its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce(Operator),
    Reduce { operator: Operator, root: usize },
    ReduceScatter(Operator),
    Broadcast { root: usize },
    AllGather,
    AllToAll,
    Gather { root: usize },
    Scatter { root: usize },
}

/// One collective as all ranks call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub collective: Collective,
    pub data_type: DataType,
    /// The `count` argument of the C ABI.
    pub count: usize,
    pub ranks: usize,
}

impl Call {
    /// How many elements `rank` supplies; `None` where its send buffer is unused.
    pub fn input_count(&self, rank: usize) -> Option<usize> {
        use Collective::*;
        match self.collective {
            Broadcast { root } | Scatter { root } if rank != root => None,
            ReduceScatter(_) | AllToAll | Scatter { .. } => Some(self.count * self.ranks),
            _ => Some(self.count),
        }
    }

    /// How many elements `rank` receives; `None` where its receive buffer is unused.
    pub fn output_count(&self, rank: usize) -> Option<usize> {
        use Collective::*;
        match self.collective {
            Reduce { root, .. } | Gather { root } if rank != root => None,
            AllGather | AllToAll | Gather { .. } => Some(self.count * self.ranks),
            _ => Some(self.count),
        }
    }

    /// The bytes that the call leaves in `rank`'s receive buffer; `None` where it is unused.
    ///
    /// `input(source, range)` gives that range of elements of the input of rank `source`. It is
    /// asked only for what this output depends on.
    pub fn output(
        &self,
        rank: usize,
        mut input: impl FnMut(usize, Range<usize>) -> Vec<u8>,
    ) -> Option<Vec<u8>> {
        use Collective::*;
        self.output_count(rank)?;
        let part = match self.collective {
            ReduceScatter(_) | AllToAll | Scatter { .. } => rank,
            _ => 0,
        };
        let mut from = |source| input(source, part * self.count..(part + 1) * self.count);
        Some(match &self.collective {
            AllReduce(operator) | Reduce { operator, .. } | ReduceScatter(operator) => {
                reduce(self.data_type, operator, self.ranks, from)
            }
            Broadcast { root } | Scatter { root } => from(*root),
            AllGather | AllToAll | Gather { .. } => {
                (0..self.ranks).map(from).collect::<Vec<_>>().concat()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Collective::*;
    use super::*;

    /// Rank 1's output of three, where element `i` of rank `r` is `10 * r + i`.
    fn output(collective: Collective) -> Option<Vec<u8>> {
        let call = Call { collective, data_type: DataType::Uint8, count: 2, ranks: 3 };
        call.output(1, |source, range| range.map(|index| (10 * source + index) as u8).collect())
    }

    #[test]
    fn each_collective_moves_the_right_part() {
        assert_eq!(output(AllReduce(Operator::Sum)), Some(vec![30, 33]));
        assert_eq!(output(Reduce { operator: Operator::Max, root: 1 }), Some(vec![20, 21]));
        assert_eq!(output(ReduceScatter(Operator::Sum)), Some(vec![36, 39]));
        assert_eq!(output(Broadcast { root: 2 }), Some(vec![20, 21]));
        assert_eq!(output(AllGather), Some(vec![0, 1, 10, 11, 20, 21]));
        assert_eq!(output(AllToAll), Some(vec![2, 3, 12, 13, 22, 23]));
        assert_eq!(output(Gather { root: 1 }), output(AllGather));
        assert_eq!(output(Scatter { root: 2 }), Some(vec![22, 23]));
    }

    #[test]
    fn only_the_root_has_an_output() {
        assert_eq!(output(Reduce { operator: Operator::Sum, root: 0 }), None);
        assert_eq!(output(Gather { root: 2 }), None);
    }
}
