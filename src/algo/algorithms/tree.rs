//! Across hosts, for large calls: a binary tree along each rail. Odd channels use the mirror image
//! of the even channels' trees.

use crate::algo::chunks::{Cut, Parts};
use crate::algo::cost::Cost;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::tree_builder::{self, TreeBuilder};
use crate::algo::{Algorithm, Call, Class, Plan, PlanContext};
use crate::kernel_abi::Protocol;
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"TREE",
    number: 0,
    nccl_algo: Some(settings::AlgoChoice::Tree),
    keeps_rank_order: false,
    applies: |call, context| context.placement.spans_hosts() && !call.collective.has_rank_parts(),
    cost,
    plan,
};

const RADIX: usize = 2;

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let part = call.bytes() as f64 / context.placement.rails() as f64;
    context.costs.remote(tree_builder::trips(context, RADIX), 2.0 * part, Class::Bulk)
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let rails = context.placement.rails();
    let cut = Cut::new(Parts::Cut, call.bytes(), rails);
    ScheduleBuilder::new(call, context, cut, Class::Bulk, 1)
        .build(2, |builder, variant| TreeBuilder::new(builder, rails, RADIX, variant == 1).push())
}
