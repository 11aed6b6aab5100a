//! Operations as frameworks make them: on whole tensors, and some as groups of others.

use anyhow::Result;
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Collective, Operator};

use crate::case::{Generator, Kind, Op, OperatorKind, Placement, Shape};
use crate::fixture::{Comm, Context};

/// An operation on whole tensors. Frameworks pass NULL for a buffer that a rank lacks.
pub fn on_tensors(generator: &mut Generator, kind: Kind, data_type: DataType, count: usize) -> Op {
    let operator = generator.pick(&[RedOp::Sum, RedOp::Prod, RedOp::Max, RedOp::Min]);
    let op = generator.op_with(kind, OperatorKind::BuiltIn(operator), data_type, count);
    Op { null_if_unused: true, ..op.aligned().out_of_place() }
}

/// A broadcast whose root passes one buffer twice, while the others pass no send buffer.
pub fn in_place_at_root(cx: &Context, op: Op) -> Op {
    match op.shape {
        Shape::Collective(Collective::Broadcast { root }) if root == cx.rank() => {
            Op { placement: Placement::InPlace, ..op }
        }
        _ => op,
    }
}

/// The sum of one float that serves as a barrier, or to warm a communicator up.
pub fn token(generator: &mut Generator, placement: Placement) -> Op {
    let sum = generator.op_with(Kind::AllReduce, OperatorKind::SUM, DataType::Float32, 1);
    Op { placement, ..sum.aligned() }
}

/// An all-gather and then a reduce-scatter, each as a group with a call for each root.
pub fn by_roots(
    comm: &Comm,
    generator: &mut Generator,
    data_type: DataType,
    null_if_unused: bool,
    count: impl Fn(usize) -> usize,
) -> Result<()> {
    let gather = |root| Collective::Broadcast { root };
    let scatter = |root| Collective::Reduce { operator: Operator::Sum, root };
    for collective in [gather, scatter] {
        comm.cx.case(format_args!("a group like {:?} of {data_type}", collective(0)));
        let part = |root| {
            let op = generator.op_with(Kind::Reduce, OperatorKind::SUM, data_type, count(root));
            let shape = Shape::Collective(collective(root));
            Op { shape, null_if_unused, ..op.aligned().out_of_place() }
        };
        comm.run_as_group((0..comm.cx.ranks).map(part).collect())?;
    }
    Ok(())
}

/// An all-to-all as a group of sends and receives, a rank's own part among them. A pair of ranks
/// whose `bytes` are `None` makes no call.
pub fn by_transfers(
    comm: &Comm,
    generator: &mut Generator,
    bytes: impl Fn(usize, usize) -> Option<usize>,
) -> Result<()> {
    let ranks = comm.cx.ranks;
    comm.cx.case("a group with a send to each rank and a receive from each");
    let pairs = (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks));
    let transfer = |(from, to)| Some(generator.transfer(from, to, bytes(from, to)?).aligned());
    comm.run_as_group(pairs.filter_map(transfer).collect())
}
