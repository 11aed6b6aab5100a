//! On one host, in one trip: each rank sends its data straight to every rank that needs it.

use crate::algo::chunks::Parts::{Counted, Whole};
use crate::algo::cost::Cost;
use crate::algo::template::{self, Template, fused, receive_parts, send_parts, symmetric};
use crate::algo::{Algorithm, Call, Collective, PlanContext};
use crate::kernel_abi::Peers::{All, Nobody, Root};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};
use crate::kernel_abi::Protocol::Ll;
use crate::settings;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"one-shot",
    number: 7,
    nccl_algo: Some(settings::AlgoChoice::Mesh),
    keeps_rank_order: true,
    applies,
    cost,
    plan: |call, context, protocol| template_of(call.collective).plan(call, context, protocol),
};

fn applies(call: &Call, context: &PlanContext) -> bool {
    let is_too_large = call.collective == Collective::AllReduce
        && call.bytes() > context.costs.one_shot_all_reduce_bytes;
    context.placement.has_only_local_peers() && !is_too_large
}

/// A fence counts against it where two trips would need none.
fn cost(call: &Call, context: &PlanContext) -> Cost {
    let (cost, ranks) = (template::cost(call, context, 1, call.bytes()), context.local.ranks);
    let could_take_ll =
        || template::cost(call, context, 2, call.bytes() / u64::from(ranks)).protocol == Ll;
    match cost.protocol != Ll && ranks > 2 && !call.collective.has_rank_parts() && could_take_ll() {
        true => Cost { transfer: cost.total(), signalling: 0.0, ..cost },
        false => cost,
    }
}

fn template_of(collective: Collective) -> &'static Template {
    match collective {
        Collective::AllReduce => &ALL_REDUCE,
        Collective::Reduce => &REDUCE,
        Collective::ReduceScatter => &REDUCE_SCATTER,
        Collective::Broadcast => &BROADCAST,
        Collective::AllGather => &ALL_GATHER,
        Collective::AllToAll => &ALL_TO_ALL,
        Collective::Gather => &GATHER,
        Collective::Scatter => &SCATTER,
    }
}

const ALL_REDUCE: Template =
    symmetric(Whole, &[fused(0, Nobody, Flat, All, Nowhere), fused(1, All, Flat, Nobody, Flat)]);

const REDUCE: Template = Template {
    parts: Whole,
    root: &[fused(1, All, Flat, Nobody, Flat)],
    others: &[fused(0, Nobody, Flat, Root, Nowhere)],
};

const REDUCE_SCATTER: Template =
    symmetric(Counted, &[send_parts(Nowhere), fused(1, All, Part, Nobody, Flat)]);

const BROADCAST: Template = Template {
    parts: Whole,
    root: &[fused(0, Nobody, Flat, All, Flat)],
    others: &[fused(1, Root, Nowhere, Nobody, Flat)],
};

const ALL_GATHER: Template =
    symmetric(Counted, &[fused(0, Nobody, Flat, All, Part), receive_parts(1)]);

const ALL_TO_ALL: Template = symmetric(
    Counted,
    &[send_parts(Nowhere), fused(0, Nobody, Part, Nobody, Part), receive_parts(1)],
);

const GATHER: Template = Template {
    parts: Counted,
    root: &[fused(0, Nobody, Flat, Nobody, Part), receive_parts(1)],
    others: &[fused(0, Nobody, Flat, Root, Nowhere)],
};

const SCATTER: Template = Template {
    parts: Counted,
    root: &[send_parts(Nowhere), fused(0, Nobody, Part, Nobody, Flat)],
    others: &[fused(1, Root, Nowhere, Nobody, Flat)],
};
