//! Across hosts: the tree of the hosts along one rail. It is for a call whose whole result fits in
//! one small slot, and for an all-gather of short parts.

use crate::algo::schedule::ScheduleBuilder;
use crate::algo::tree_builder::TreeBuilder;
use crate::algo::tree_layout::TreeLayout;
use crate::algo::{
    Algorithm, Call, Class, Collective, DataType, Operator, Plan, PlanContext, reduction,
};
use crate::kernel_abi::Place::{Part, Zeros};
use crate::kernel_abi::{Protocol, ScheduleStep};
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"TREE",
    number: 0,
    nccl_algo: Some(settings::AlgoChoice::Tree),
    keeps_rank_order: false,
    applies,
    cost: |call, context| TreeLayout::new(call, context, 1).cost,
    plan,
};

fn applies(call: &Call, context: &PlanContext) -> bool {
    context.placement.spans_hosts()
        && !call.collective.is_pairwise()
        && (call.collective == Collective::AllGather
            || context.class_for(context.whole_bytes(call)) == Class::Small)
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let layout = TreeLayout::new(call, context, 1);
    let mut plan = layout.builder(call, context).build(1, |builder, _| match call.collective {
        Collective::AllGather => {
            pad_with_zeros(builder);
            TreeBuilder::push(builder, layout, call.output);
        }
        _ => TreeBuilder::push(builder, layout, call.input),
    });
    if layout.cuts == 0 && !call.collective.has_rank_parts() {
        plan.note_one_trip(call, context);
    }
    plan
}

/// Short parts take a step each if they travel one by one. But a sum of bytes, with zeros in the
/// place of the other ranks' parts, gathers them all at once.
fn pad_with_zeros(builder: &mut ScheduleBuilder) {
    let (call, total) = (builder.call, builder.op.total_bytes);
    let start = builder.context.rank as u64 * call.bytes();
    let (end, input) = (start + call.bytes(), call.input.wrapping_sub(start));
    let fill = builder.step(0, 0).during(0..1).writing(call.output, Part);
    for (step, first_byte, total_bytes) in [
        (fill.reading(input, Part), start, end),
        (fill.reading(0, Zeros), 0, start),
        (fill.reading(0, Zeros), end, total),
    ] {
        builder.push(ScheduleStep { first_byte, total_bytes, ..step });
    }
    let (collective, data_type) = (Collective::AllReduce, DataType::U8);
    let sum = Call { collective, data_type, operator: Operator::Sum, ..*call };
    (builder.op.reduction, builder.op.operand) = reduction::encode(&sum, 2);
    builder.schedule.header.merged_operand = reduction::merged_operand(&sum);
}
