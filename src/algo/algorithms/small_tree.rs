//! Across hosts, for a call whose whole result fits in one small slot: one tree, one channel and
//! one chunk.

use crate::algo::chunks::{Cut, Parts};
use crate::algo::cost::Cost;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::tree_builder::{self, TreeBuilder};
use crate::algo::{
    Algorithm, Call, Class, Collective, DataType, Operator, Plan, PlanContext, reduction,
};
use crate::kernel_abi::Place::{Flat, Zeros};
use crate::kernel_abi::{Protocol, ScheduleStep};
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"TREE",
    number: 0,
    nccl_algo: Some(settings::AlgoChoice::Tree),
    keeps_rank_order: false,
    applies,
    cost,
    plan,
};

/// A small message costs trips and not bytes, so the tree is wide.
const RADIX: usize = 8;

fn applies(call: &Call, context: &PlanContext) -> bool {
    context.placement.spans_hosts()
        && !call.collective.is_pairwise()
        && context.whole_bytes(call) <= context.remote[Class::Small as usize].slot_bytes.into()
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let bytes = 2.0 * context.whole_bytes(call) as f64;
    context.costs.remote(tree_builder::trips(context, RADIX), bytes, Class::Small)
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let (part, total) = (call.bytes(), context.whole_bytes(call));
    let (own_start, own_end) = (context.rank as u64 * part, (context.rank as u64 + 1) * part);
    let copy = |builder: &mut ScheduleBuilder, (input, place), output, total_bytes| {
        let step = ScheduleStep { total_bytes, ..builder.step(0, 0) };
        builder.push(step.reading(input, place).writing(output, Flat));
    };
    let builder =
        ScheduleBuilder::new(call, context, Cut::new(Parts::Whole, total, 1), Class::Small, 1);
    builder.build(1, |builder, _| match call.collective {
        // Parts of a few bytes cannot travel one by one in logarithmic time. But a sum of bytes,
        // with zeros in the place of the other ranks' parts, gathers them all at once.
        Collective::AllGather => {
            copy(builder, (call.input, Flat), call.output + own_start, part);
            copy(builder, (0, Zeros), call.output, own_start);
            copy(builder, (0, Zeros), call.output + own_end, total - own_end);
            let (collective, data_type) = (Collective::AllReduce, DataType::U8);
            let sum = Call { collective, data_type, operator: Operator::Sum, ..*call };
            (builder.op.reduction, builder.op.operand) = reduction::encode(&sum, 2);
            builder.schedule.header.merged_operand = reduction::merged_operand(&sum);
            TreeBuilder::new(builder, 1, RADIX, false).all_reduce(call.output, call.output);
        }
        Collective::ReduceScatter => {
            TreeBuilder::new(builder, 1, RADIX, false).all_reduce(call.input, context.scratch);
            copy(builder, (context.scratch + own_start, Flat), call.output, part);
        }
        _ => TreeBuilder::new(builder, 1, RADIX, false).push(),
    })
}
