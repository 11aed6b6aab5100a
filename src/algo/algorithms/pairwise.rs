//! Across hosts, an all-to-all, a gather or a scatter is plain sends and receives.

use crate::algo::chunks::{Cut, LINE_BYTES, Parts};
use crate::algo::cost::Cost;
use crate::algo::p2p::{P2pCall, P2pSide};
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::{Algorithm, Call, Class, Collective, Plan, PlanContext};
use crate::kernel_abi::Protocol;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"transfers",
    number: 11,
    nccl_algo: None,
    keeps_rank_order: true,
    applies: |call, context| context.placement.spans_hosts() && call.collective.is_pairwise(),
    cost,
    plan,
};

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let remote_ranks = context.placement.ranks() - context.placement.rails();
    context.costs.fan_out(remote_ranks, call.bytes() as f64, Class::P2p)
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let (bytes, signature) = (call.bytes(), call.signature());
    let (all, root) = (0..context.placement.ranks(), call.root..call.root + 1);
    let all_at_root = if call.root == context.rank { all.clone() } else { 0..0 };
    let (sends, receives) = match call.collective {
        Collective::Gather => ((root, 0), (all_at_root, bytes)),
        Collective::Scatter => ((all_at_root, bytes), (root, 0)),
        _ => ((all.clone(), bytes), (all, bytes)),
    };
    let side = |sending, buffer, (peers, stride)| P2pSide {
        first: P2pCall { peer: 0, sending, buffer, bytes, signature },
        peers,
        stride,
    };
    let p2p = Some([side(true, call.input, sends), side(false, call.output, receives)]);
    // A schedule with no steps still counts the call, and compares it with the local ranks'.
    let (cut, split) = (Cut::new(Parts::Whole, 0, 1), (LINE_BYTES as u32, 1));
    let builder = ScheduleBuilder::new(call, context, cut, Class::Small, split);
    Plan { p2p, ..builder.build(1, |_, _| {}) }
}
