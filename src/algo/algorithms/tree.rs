//! Across hosts: the tree of the hosts along every rail. A reduce-scatter runs as an all-reduce, of
//! which each rank keeps its part.

use crate::algo::cost::Cost;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::tree_builder::TreeBuilder;
use crate::algo::tree_layout::TreeLayout;
use crate::algo::{Algorithm, Call, Collective, Plan, PlanContext, host_rings};
use crate::kernel_abi::Protocol;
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

fn applies(call: &Call, context: &PlanContext) -> bool {
    let collective = call.collective;
    context.placement.spans_hosts() && (collective.reduces() || collective == Collective::Broadcast)
}

/// Several rails wait for the slowest of them, and connect more links.
fn cost(call: &Call, context: &PlanContext) -> Cost {
    let rails = context.placement.rails();
    let cost = TreeLayout::new(call, context, rails).cost;
    let waiting = if rails > 1 { context.costs.step_microseconds } else { 0.0 };
    Cost { transfer: cost.transfer + waiting, ..cost }
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let layout = TreeLayout::new(call, context, context.placement.rails());
    let fill = |builder: &mut ScheduleBuilder| TreeBuilder::push(builder, layout, call.input);
    match call.collective {
        // It has too many steps for the host's rings.
        Collective::ReduceScatter => {
            layout.builder(call, context).build(1, |builder, _| fill(builder))
        }
        _ => host_rings::build(layout.builder(call, context), fill),
    }
}
