//! On one host, in two trips: each rank makes one part of the result, and passes it on. Each link
//! carries `2 / ranks` of the bytes that it does in one-shot.

use crate::algo::chunks::Parts::Cut;
use crate::algo::cost::Cost;
use crate::algo::template::{self, Template, fused, receive_parts, send_parts, symmetric};
use crate::algo::{Algorithm, Call, Collective, Plan, PlanContext};
use crate::kernel_abi::Peers::{All, Nobody, NonRoots, Root};
use crate::kernel_abi::Place::{Nowhere, Part};
use crate::kernel_abi::Protocol;
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"two-shot",
    number: 8,
    nccl_algo: Some(settings::AlgoChoice::Mesh),
    keeps_rank_order: true,
    applies,
    cost,
    plan,
};

fn applies(call: &Call, context: &PlanContext) -> bool {
    context.placement.has_only_local_peers() && !call.collective.has_rank_parts()
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    template::cost(call, context, 2, call.bytes() / u64::from(context.local.ranks))
}

fn plan(call: &Call, context: &PlanContext, protocol: Protocol) -> Plan {
    let template = match call.collective {
        Collective::AllReduce => &ALL_REDUCE,
        Collective::Reduce => &REDUCE,
        _ => &BROADCAST,
    };
    template.plan(call, context, protocol)
}

const ALL_REDUCE: Template =
    symmetric(Cut, &[send_parts(Nowhere), fused(1, All, Part, All, Part), receive_parts(2)]);

const REDUCE: Template = Template {
    parts: Cut,
    root: &[send_parts(Nowhere), fused(1, All, Part, Nobody, Part), receive_parts(2)],
    others: &[send_parts(Nowhere), fused(1, All, Part, Root, Nowhere)],
};

const BROADCAST: Template = Template {
    parts: Cut,
    root: &[send_parts(Part), fused(1, Nobody, Part, All, Part)],
    others: &[fused(1, Root, Nowhere, NonRoots, Part), receive_parts(2)],
};
