//! Reductions that round, where their order is the library's to choose.
//!
//! The bits must be the same on every rank and in every run. With `n` ranks and a unit roundoff `u`
//! of the element type, a result must also lie within `(exp(2nu) - 1) * s + n * d` of the true one,
//! where `s` is the same reduction of the terms' magnitudes and `d` the type's least positive
//! value.

use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::reference::{Collective, Operator};

use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Promises, Shape, Values};
use crate::fixture::{Comm, Context, compare, group, with_ctas};

const OPERATORS: [OperatorKind; 4] = [
    OperatorKind::SUM,
    OperatorKind::BuiltIn(RedOp::Prod),
    OperatorKind::BuiltIn(RedOp::Avg),
    OperatorKind::PreMulSum { on_device: false },
];

pub fn same_bits_within_a_bound(cx: &Context) -> Result<()> {
    same_bits_of(cx, &DataType::ALL)
}

/// The same for the floats among `types` alone.
pub fn same_bits_of(cx: &Context, types: &[DataType]) -> Result<()> {
    let comms = [Comm::new(cx)?, Comm::new(cx)?];
    // Told that any inputs will do, it keeps averages and scalars that round.
    let mut generator = Generator::new(cx.generator().rng.u64(..), cx.ranks, Promises::RankOrder);
    for &data_type in types.iter().filter(|data_type| data_type.is_float()) {
        cx.case(format_args!("inexact reductions of {data_type}"));
        let ops = inexact_reductions(&mut generator, data_type, cx.ranks);
        let first = outputs(&comms[0], &ops, false)?;
        // The second run has other connections, another timing and another grouping.
        thread::sleep(Duration::from_millis(3 * cx.rank() as u64));
        let second = outputs(&comms[1], &ops, true)?;
        let mut any_rounded = false;
        for ((op, first), second) in ops.iter().zip(first).zip(second) {
            let check = || {
                compare(data_type, &second, &first, 0).context("the second run differs")?;
                if let Shape::Collective(Collective::AllReduce(_)) = op.shape {
                    let theirs = cx.share(first.clone())?;
                    compare(data_type, &first, &theirs, 0).context("rank 0 has other bits")?;
                }
                largest_error(cx, op, &first)
            };
            any_rounded |= check().with_context(|| format!("{op:?}"))? > 0.0;
        }
        // The true results are worked out in f64, and so may round just as the library's do.
        ensure!(any_rounded || data_type == DataType::Float64, "these inputs never round");
    }
    Ok(())
}

/// An element's sum has the same bits alone and in any batch, at any offset, with any number of
/// blocks, and whether an all-reduce, a reduce or a reduce-scatter makes it.
pub fn same_bits_in_any_batch(cx: &Context, most_bytes: usize) -> Result<()> {
    // A prime, so that the row's elements fall at every offset in a chunk.
    const ROW: usize = 1021;
    let comms = [Comm::new(cx)?, Comm::with_config(cx, with_ctas(3))?];
    let mut generator = Generator::new(cx.generator().rng.u64(..), cx.ranks, Promises::RankOrder);
    let types = [DataType::Bfloat16, DataType::Float32, DataType::Float16];
    for (data_type, operator) in types.into_iter().zip([OPERATORS[0], OPERATORS[3], OPERATORS[2]]) {
        let alone = generator.op_with(Kind::AllReduce, operator, data_type, ROW).out_of_place();
        let alone = Op { values: Values::Rows { period: ROW }, ..alone };
        let operator = alone.operator().context("the operation does not reduce")?.clone();
        let row = outputs(&comms[0], std::slice::from_ref(&alone), false)?.remove(0);
        for (bytes, comm) in [20 * KIB, 100 * KIB, most_bytes].into_iter().zip(comms.iter().cycle())
        {
            let (count, root) = (bytes / data_type.size(), generator.rng.usize(..cx.ranks));
            let calls = [
                (Collective::AllReduce(operator.clone()), count, Some(0)),
                (
                    Collective::Reduce { operator: operator.clone(), root },
                    count,
                    (cx.rank() == root).then_some(0),
                ),
                (
                    Collective::ReduceScatter(operator.clone()),
                    count / cx.ranks,
                    Some(count / cx.ranks * cx.rank()),
                ),
            ];
            for (collective, count, start) in calls {
                let op = Op { shape: Shape::Collective(collective), count, ..alone.clone() };
                cx.case(format_args!("{op:?}"));
                let got = outputs(comm, &[op], false)?.remove(0);
                let Some(start) = start else { continue };
                let rows = row.iter().cycle().skip(start % ROW * data_type.size());
                let want = Vec::from_iter(rows.take(count * data_type.size()).copied());
                compare(data_type, &got, &want, 0).context("the row alone has other bits")?;
            }
        }
    }
    Ok(())
}

fn inexact_reductions(generator: &mut Generator, data_type: DataType, ranks: usize) -> Vec<Op> {
    let mut cases = Vec::new();
    for kind in Kind::REDUCING {
        cases.extend(OPERATORS.map(|operator| (kind, operator, KIB)));
        cases.push((kind, generator.pick(&OPERATORS), 100 * KIB));
    }
    if data_type.size() > 1 {
        cases.push((Kind::AllReduce, generator.pick(&OPERATORS), MIB + 8));
    }
    let op = |(kind, operator, bytes): (Kind, _, usize)| {
        let count = bytes / data_type.size() / kind.blocks(ranks);
        let op = generator.op_with(kind, operator, data_type, count).out_of_place();
        Op { values: Values::NearOne, null_if_unused: true, ..op }
    };
    cases.into_iter().map(op).collect()
}

fn outputs(comm: &Comm, ops: &[Op], grouped: bool) -> Result<Vec<Vec<u8>>> {
    let batch = comm.batch(ops.to_vec())?;
    let enqueue = || comm.enqueue_all(&batch);
    if grouped { group(comm.cx.api, enqueue) } else { enqueue() }?;
    comm.wait_for(comm.cx.stream())?;
    batch.verify_guards()?;
    (0..ops.len()).map(|index| batch.received(index)).collect()
}

/// Checks every element of this rank's `output` against the bound.
fn largest_error(cx: &Context, op: &Op, output: &[u8]) -> Result<f64> {
    let (data_type, ranks) = (op.data_type, cx.ranks as f64);
    let operator = op.operator().context("the operation does not reduce")?;
    let count = output.len() / data_type.size();
    let start = match op.shape {
        Shape::Collective(Collective::ReduceScatter(_)) => cx.rank() * count,
        _ => 0,
    };
    let value = |bytes: &[u8], index| data_type.value_of(data_type.load(bytes, index));
    let input = |rank| op.values.bytes(data_type, op.seed, rank, start..start + count);
    let inputs: Vec<Vec<u8>> = (0..cx.ranks).map(input).collect();
    let scale = |rank: usize| match operator {
        Operator::Avg => 1.0 / ranks,
        Operator::PreMulSum(scalars) => data_type.value_of(scalars[rank]),
        _ => 1.0,
    };
    let roundoff = (data_type.value_of(data_type.bits_of(1.0) + 1) - 1.0) / 2.0;
    let (relative, absolute) = ((2.0 * ranks * roundoff).exp_m1(), ranks * data_type.value_of(1));
    let mut largest = 0f64;
    for index in 0..count {
        let terms = (0..cx.ranks).map(|rank| scale(rank) * value(&inputs[rank], index));
        let [exact, size] = match operator {
            Operator::Prod => [terms.clone().product(), terms.map(f64::abs).product::<f64>()],
            _ => [terms.clone().sum(), terms.map(f64::abs).sum()],
        };
        let (got, bound) = (value(output, index), relative * size + absolute);
        let error = (got - exact).abs();
        ensure!(error <= bound, "index {index}: got {got}, want {exact} within {bound}");
        largest = largest.max(error);
    }
    Ok(largest)
}
