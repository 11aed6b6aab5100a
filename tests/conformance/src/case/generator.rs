//! Makes operations, choosing at random whatever a test leaves open.

use fastrand::Rng;
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Collective, Operator};

use super::values::EXACT_TERMS;
use super::{Kind, Op, Placement, Shape, Values, Variant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperatorKind {
    BuiltIn(RedOp),
    PreMulSum { on_device: bool },
}

impl OperatorKind {
    pub const SUM: Self = Self::BuiltIn(RedOp::Sum);
    pub const ALL: [Self; 7] = [
        Self::SUM,
        Self::BuiltIn(RedOp::Prod),
        Self::BuiltIn(RedOp::Max),
        Self::BuiltIn(RedOp::Min),
        Self::BuiltIn(RedOp::Avg),
        Self::PreMulSum { on_device: false },
        Self::PreMulSum { on_device: true },
    ];
}

/// What a test may expect of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promises {
    /// Everything that oxccl promises on one host.
    RankOrder,
    /// The same, but floats may be summed and multiplied in any order, and rounded on the way.
    AnyOrder,
    /// Only what NCCL and RCCL also promise.
    Common,
}

/// Every rank holds one with the same seed, and must ask it the same questions.
pub struct Generator {
    pub rng: Rng,
    ranks: usize,
    promises: Promises,
}

impl Generator {
    pub fn new(seed: u64, ranks: usize, promises: Promises) -> Self {
        Self { rng: Rng::with_seed(seed), ranks, promises }
    }

    pub fn kinds(&self) -> Vec<Kind> {
        let is_promised =
            |&kind: &Kind| kind != Kind::AllToAllv || self.promises != Promises::Common;
        Kind::ALL.into_iter().filter(is_promised).collect()
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn op(&mut self, kind: Kind, data_type: DataType, count: usize) -> Op {
        let operator = self.pick(&OperatorKind::ALL);
        self.op_with(kind, operator, data_type, count)
    }

    /// `operator` is used by the kinds that reduce.
    pub fn op_with(
        &mut self,
        kind: Kind,
        operator: OperatorKind,
        data_type: DataType,
        count: usize,
    ) -> Op {
        let scalar_on_device = operator == OperatorKind::PreMulSum { on_device: true };
        let operator = self.operator(operator, data_type);
        let values = match Kind::REDUCING.contains(&kind) {
            true => self.values_to_reduce(&operator, data_type),
            false => Values::Noise,
        };
        let root = self.rng.usize(..self.ranks);
        let shape = match kind {
            Kind::AllReduce => Shape::Collective(Collective::AllReduce(operator)),
            Kind::Reduce => Shape::Collective(Collective::Reduce { operator, root }),
            Kind::ReduceScatter => Shape::Collective(Collective::ReduceScatter(operator)),
            Kind::Broadcast => Shape::Collective(Collective::Broadcast { root }),
            Kind::Bcast => Shape::Bcast { root },
            Kind::AllGather => Shape::Collective(Collective::AllGather),
            Kind::AllToAll => Shape::Collective(Collective::AllToAll),
            Kind::Gather => Shape::Collective(Collective::Gather { root }),
            Kind::Scatter => Shape::Collective(Collective::Scatter { root }),
            Kind::AllToAllv => Shape::AllToAllv { layout_seed: self.rng.u64(..) },
            Kind::Transfer => Shape::Transfer { from: root, to: self.rng.usize(..self.ranks) },
        };
        let op = Op {
            shape,
            variant: Variant::Plain,
            data_type,
            count,
            values,
            seed: self.rng.u64(..),
            placement: self.pick(&[
                Placement::OutOfPlace,
                Placement::InPlace,
                Placement::InPlaceOnOddRanks,
            ]),
            offsets: [self.rng.usize(..16), self.rng.usize(..16)],
            offset_step: self.rng.usize(..2),
            null_if_unused: self.rng.bool(),
            rccl_spelling: self.rng.bool() && self.promises != Promises::Common,
            scalar_on_device,
        };
        // Other libraries promise no all-to-all in place.
        let lacks_in_place = kind == Kind::AllToAll && self.promises == Promises::Common;
        let op = if lacks_in_place { op.out_of_place() } else { op };
        // Aligned buffers take other paths, and would be rare if left to chance.
        if self.rng.bool() { op.aligned() } else { op }
    }

    /// An operation of any type whose larger buffer holds about `bytes`.
    pub fn sized(&mut self, kind: Kind, bytes: usize) -> Op {
        let data_type = self.pick(&DataType::ALL);
        self.op(kind, data_type, bytes.div_ceil(data_type.size() * kind.blocks(self.ranks)))
    }

    pub fn transfer(&mut self, from: usize, to: usize, bytes: usize) -> Op {
        Op { shape: Shape::Transfer { from, to }, ..self.sized(Kind::Transfer, bytes) }
    }

    /// A size from 0 to `most`, as likely to have few digits as many.
    pub fn size_up_to(&mut self, most: usize) -> usize {
        let limit = most >> self.rng.u32(..most.ilog2());
        self.rng.usize(..=limit)
    }

    /// `length` operations, a third of them transfers, of up to `most` bytes.
    pub fn mixture(&mut self, length: usize, most: usize) -> Vec<Op> {
        let mut kinds = self.kinds();
        kinds.extend([Kind::Transfer; 4]);
        let next = |_| {
            let (kind, bytes) = (self.pick(&kinds), self.size_up_to(most));
            self.sized(kind, bytes)
        };
        (0..length).map(next).collect()
    }

    /// Every kind at each of `sizes`, in bytes, in a random order.
    pub fn every_kind(&mut self, sizes: &[usize]) -> Vec<Op> {
        let mut ops = Vec::new();
        for kind in self.kinds() {
            ops.extend(sizes.iter().map(|&bytes| self.sized(kind, bytes)));
        }
        self.rng.shuffle(&mut ops);
        ops
    }

    fn values_to_reduce(&self, operator: &Operator, data_type: DataType) -> Values {
        let only_picks = matches!(operator, Operator::Max | Operator::Min);
        let sums_too_many = !only_picks && *operator != Operator::Prod && self.ranks > EXACT_TERMS;
        match self.promises {
            _ if !data_type.is_float() => Values::Awkward,
            Promises::RankOrder => Values::Awkward,
            Promises::AnyOrder if only_picks => Values::Awkward,
            _ if sums_too_many && data_type.size() <= 2 => Values::Sparse { ranks: self.ranks },
            _ => Values::Exact,
        }
    }

    fn operator(&mut self, kind: OperatorKind, data_type: DataType) -> Operator {
        let must_be_exact = self.promises != Promises::RankOrder && data_type.is_float();
        // Every type holds 1/128.
        let share_is_exact = self.ranks.is_power_of_two() && self.ranks <= 128;
        match kind {
            OperatorKind::BuiltIn(RedOp::Avg) if must_be_exact && !share_is_exact => Operator::Sum,
            OperatorKind::BuiltIn(op) => op.into(),
            OperatorKind::PreMulSum { .. } => {
                let ranks = 0..self.ranks;
                let scalar = |_| match data_type.is_float() {
                    true if must_be_exact => data_type.bits_of(self.pick(&[-2.0, 2.0])),
                    true => data_type.bits_of(self.rng.f64() * 4.0 - 2.0),
                    false => self.rng.u64(..) & data_type.mask(),
                };
                Operator::PreMulSum(ranks.map(scalar).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_harness::reference::reduce;

    use super::*;

    /// Goes from the last rank to the first, and rounds after the scaling and after every step.
    fn reduce_backwards(op: &Op, ranks: usize, input: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
        let (data_type, operator) = (op.data_type, op.operator().unwrap());
        let scale = |rank: usize| match operator {
            Operator::Avg => Some(data_type.bits_of(1.0 / ranks as f64)),
            Operator::PreMulSum(scalars) => Some(scalars[rank]),
            _ => None,
        };
        let term = |rank| match scale(rank) {
            Some(scalar) => {
                reduce(data_type, &Operator::PreMulSum(vec![scalar]), 1, |_| input(rank))
            }
            None => input(rank),
        };
        let step = if scale(0).is_some() { &Operator::Sum } else { operator };
        let join =
            |a: Vec<u8>, b: Vec<u8>| reduce(data_type, step, 2, |side| [&a, &b][side].clone());
        (0..ranks).rev().map(term).reduce(join).unwrap()
    }

    #[test]
    fn without_rank_order_the_inputs_reduce_alike_in_another() {
        for ranks in [2, 3, 8, 17, 128, 256] {
            let mut generator = Generator::new(1, ranks, Promises::AnyOrder);
            for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_float()) {
                for operator in OperatorKind::ALL {
                    let op = generator.op_with(Kind::AllReduce, operator, data_type, 200);
                    let input = |rank| op.values.bytes(data_type, op.seed, rank, 0..op.count);
                    let in_order = reduce(data_type, op.operator().unwrap(), ranks, input);
                    assert!(reduce_backwards(&op, ranks, input) == in_order, "{ranks}: {op:?}");
                }
            }
        }
    }
}
