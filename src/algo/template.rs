//! Templates: algorithms for the ranks of one host, as up to three steps that a rank takes for each
//! chunk. They run on either protocol. What a step sends at one stage is received at the next.
//!
//! Only stages 0 and 1 may send, so a step that reduces also sends its result on. It must read the
//! input too. A collective with no root has rank 0 for it.

use super::chunks::{self, Cut, P2P_GRAIN, Parts, SIMPLE_GRAIN};
use super::cost::Cost;
use super::{Call, Plan, PlanContext, direct};
use crate::kernel_abi::Peers::{self, All, Nobody};
use crate::kernel_abi::Place::{self, Nowhere, Part};
use crate::kernel_abi::{self, Access, MAX_TEMPLATE_STEPS, Protocol, Shape, TemplateStep, Traffic};

/// The least that is worth another block with LL.
const LL_GRAIN: u64 = 1 << 10;
/// Lagging hides a link's latency, and keeps a chunk in flight for each stage. Past this many bytes
/// on one GPU they leave its cache before they are read, and the many channels hide the latency
/// anyway. Inboxes on xGMI are not cached.
const CACHED_BYTES: u64 = 24 << 20;
/// With no FIFO to fit, a chunk only has to be long enough to hide a barrier.
const LOCAL_CHUNK: u32 = 1 << 20;

/// The root's steps and the other ranks', each in the order of their stages.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    pub parts: Parts,
    pub root: &'static [TemplateStep],
    pub others: &'static [TemplateStep],
}

/// All ranks take the same steps.
pub const fn symmetric(parts: Parts, steps: &'static [TemplateStep]) -> Template {
    Template { parts, root: steps, others: steps }
}

/// Works on this rank's part: reduces what `from` sends with the input, or copies the one source,
/// and writes the result to the ranks `to` and to the output.
pub const fn fused(stage: u8, from: Peers, input: Place, to: Peers, output: Place) -> TemplateStep {
    TemplateStep { shape: Shape::Fused, stage, from, to, input, output }
}

/// Sends each peer its part of the input.
pub const fn send_parts(output: Place) -> TemplateStep {
    TemplateStep { shape: Shape::PerPeer, ..fused(0, Nobody, Part, All, output) }
}

/// Puts each peer's part in the output.
pub const fn receive_parts(stage: u8) -> TemplateStep {
    TemplateStep { shape: Shape::PerPeer, ..fused(stage, All, Nowhere, Nobody, Part) }
}

/// The cost of a template that sends `bytes` to each peer in each trip. On a partial mesh, all
/// that passes between two halves of the host shares the links that the rings have between them.
#[inline]
pub fn cost(call: &Call, context: &PlanContext, trips: usize, bytes: u64) -> Cost {
    let placement = &context.placement;
    let pairs = || {
        let (half, rest) = (placement.ranks() / 2, placement.ranks().div_ceil(2));
        // In one trip of a call with a root, only the root sends or receives.
        let senders =
            if call.collective.has_root() { 1 + (trips - 1) * half } else { trips * half };
        (senders * rest) as f64 / (trips * placement.rings().len()) as f64
    };
    let pairs = if placement.is_partial_mesh() { pairs() } else { 1.0 };
    cost_with(call, context, trips, bytes, pairs, context.choices.avoids_ll)
}

/// Whether the call would run by LL on a full mesh in GPU memory.
pub fn suits_ll(call: &Call, context: &PlanContext) -> bool {
    let one = cost_with(call, context, 1, call.bytes(), 1.0, false);
    let part = call.bytes() / u64::from(context.local.ranks);
    let two = cost_with(call, context, 2, part, 1.0, false);
    let has_one_trip = call.collective.has_rank_parts() || one.transfer <= two.transfer;
    (if has_one_trip { one } else { two }).protocol == Protocol::Ll
}

/// By the cheaper protocol, unless `NCCL_PROTO` names one. `pairs` of ranks share the busiest link.
#[inline]
fn cost_with(
    call: &Call,
    context: &PlanContext,
    trips: usize,
    bytes: u64,
    pairs: f64,
    avoids_ll: bool,
) -> Cost {
    let (costs, peers) = (&context.costs, u64::from(context.local.ranks - 1));
    let load = bytes as f64 * pairs.max(if costs.shares_port { peers as f64 } else { 1.0 });
    let by = |protocol| costs.local(trips, trips as f64 * load, protocol);
    let is_ll_cheaper = by(Protocol::Ll).signalling <= by(Protocol::Simple).signalling;
    let sent = bytes.saturating_mul(peers);
    let is_light = sent <= u64::from(context.local.channels) * costs.ll_bytes_a_channel;
    let cheaper =
        if is_light && is_ll_cheaper && !avoids_ll { Protocol::Ll } else { Protocol::Simple };
    by(context.choices.protocols[call.collective as usize].unwrap_or(cheaper))
}

impl Template {
    pub fn plan(&self, call: &Call, context: &PlanContext, protocol: Protocol) -> Plan {
        let local = &context.local;
        let cut = Cut::new(self.parts, call.bytes(), local.ranks as usize);
        let (grain, longest) = match protocol {
            Protocol::Ll => (LL_GRAIN, local.ll_buffer_payload),
            Protocol::Simple if local.ranks == 1 => (P2P_GRAIN, LOCAL_CHUNK),
            Protocol::Simple => (SIMPLE_GRAIN, local.slot_bytes[Traffic::Collectives as usize]),
        };
        let most = context.tuned.get(call).map_or(local.channels, |it| it.channels.into());
        let split @ (chunk_bytes, channels) = chunks::split(cut.part_bytes, most, grain, longest);
        let chunks = context.choices.ranks_a_gpu * u32::from(channels) * (local.ranks - 1);
        let in_flight = u64::from(chunks) * u64::from(chunk_bytes) * MAX_TEMPLATE_STEPS as u64;
        let own = if context.rank == call.root { self.root } else { self.others };
        let op = chunks::descriptor(call, local.ranks as usize, cut, split, protocol);
        let asks = direct::is_tuned_to_ask(call, &op, context)
            .unwrap_or_else(|| direct::is_worth_asking(call, &op, context));
        let op = kernel_abi::CollectiveOp {
            access: if asks { Access::Unregistered } else { Access::Staged },
            root: call.root as u8,
            step_count: own.len() as u8,
            steps: std::array::from_fn(|index| own[index.min(own.len() - 1)]),
            lag: (in_flight < CACHED_BYTES || context.choices.hardware.has_xgmi()).into(),
            ..op
        };
        Plan { op, schedule: None, direct: None, p2p: None, one_trip: None }
    }
}
