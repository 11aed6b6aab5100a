//! `ncclAllReduceWithBias`.

use std::ptr;

use anyhow::Result;
use oxccl_harness::api::{DataType, RedOp};
use oxccl_harness::runtime::CaptureMode;

use super::{KIB, MIB};
use crate::case::{Generator, Kind, Op, OperatorKind, Variant};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, exported, refuses_each};

pub fn register(catalog: &mut Catalog) {
    let ranks = catalog.typical_rank_count();
    catalog.add_own("bias", 1, &[("every_type", every_type)]);
    catalog.add_own(
        "bias",
        ranks,
        &[("every_type", every_type), ("in_a_group", in_a_group), ("bad_arguments", bad_arguments)],
    );
    catalog.add_as(Layout::OneThread, "bias::in_a_group", ranks, in_a_group);
    catalog.add("bias::in_a_graph", ranks, in_a_graph).gpu_only().oxccl_only();
}

fn biased(generator: &mut Generator, bytes: usize) -> Op {
    generator.sized(Kind::AllReduce, bytes).through(Variant::Biased)
}

fn every_type(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for data_type in DataType::ALL {
        let with = |operator| generator.op_with(Kind::AllReduce, operator, data_type, 1001);
        let mut ops = Vec::from(OperatorKind::ALL.map(with));
        let counts = [0, 1, 100_003];
        ops.extend(counts.map(|count| generator.op(Kind::AllReduce, data_type, count)));
        comm.run_each(ops.into_iter().map(|op| op.through(Variant::Biased)))?;
    }
    comm.run(biased(&mut generator, 3 * MIB))
}

/// Each bias must reach its own operation and no other.
fn in_a_group(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    for round in 0..3 {
        cx.case(format_args!("group {round}"));
        let mut ops = generator.mixture(6, 64 * KIB);
        ops.extend([10, KIB, 600 * KIB].map(|bytes| biased(&mut generator, bytes)));
        generator.rng.shuffle(&mut ops);
        comm.run_as_group(ops)?;
    }
    Ok(())
}

fn in_a_graph(cx: &Context) -> Result<()> {
    let (comm, mut generator) = (Comm::new(cx)?, cx.generator());
    let mut batch = comm.batch([KIB, MIB].map(|bytes| biased(&mut generator, bytes)).into())?;
    let graph = cx.stream().capture(CaptureMode::Global, || comm.enqueue_all(&batch))?;
    batch.verify_untouched()?;
    for round in 0..3 {
        cx.case(format_args!("replay {round}"));
        graph.launch(cx.stream())?;
        comm.finish(&batch)?;
        batch.renew_inputs()?;
    }
    Ok(())
}

fn bad_arguments(cx: &Context) -> Result<()> {
    let (buffer, comm) = (cx.runtime.alloc(4 * KIB)?, Comm::new(cx)?);
    let (all_reduce, stream) = (exported(cx.api.all_reduce_with_bias)?, cx.stream().raw());
    let (float, sum, handle) = (DataType::Float32.raw(), RedOp::Sum.raw(), comm.handle().raw);
    let (send, recv, count) = (buffer.at(0), buffer.at(2 * KIB), KIB / 4);
    // SAFETY: every range lies in the buffer, and freeing it waits for the device.
    let call = |bias| unsafe { all_reduce(send, recv, count, float, sum, handle, stream, bias) };
    if cx.rank() == 0 {
        refuses_each(
            cx,
            &[
                ("a NULL bias", &|| call(ptr::null())),
                ("the receive buffer as the bias", &|| call(recv)),
                ("a bias that ends in the receive buffer", &|| call(buffer.at(KIB + 4))),
                ("a bias that starts in the receive buffer", &|| call(buffer.at(3 * KIB - 4))),
            ],
        )?;
    }
    for (what, offset) in [("the input", 0), ("just before", KIB), ("just after", 3 * KIB)] {
        cx.api.check(&format!("a bias that is {what}"), call(buffer.at(offset)))?;
    }
    comm.wait_for(cx.stream())?;
    comm.check()
}
