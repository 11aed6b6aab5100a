//! Direct calls, which read the ranks' registered buffers: `kernels-hip/exec/direct.h` runs them.
//!
//! A rank only reads its peers' buffers, and `from` may hold the rank itself. The first step takes
//! from their inputs. If ranks share the work, a second takes the parts that they have made.

use super::chunks::{self, COPY_STEP, Cut, Parts, SIMPLE_GRAIN};
use super::{Call, Collective, DirectForm, Fabric, PlanContext, short_direct};
use crate::kernel_abi::Peers::{All, Nobody, Root};
use crate::kernel_abi::Place::{Flat, Nowhere, Part};
use crate::kernel_abi::{Access, CollectiveOp, Protocol, SLOTS, Shape, TemplateStep, Traffic};

/// Long enough to hide a round. A rank notices between chunks that a peer has given up.
const CHUNK_BYTES: u32 = 512 << 10;
/// The kernels reach a peer's buffer in whole packs.
const ALIGNMENT: u64 = 16;

fn parts_of(collective: Collective, ranks: u32) -> Parts {
    match collective {
        // The one other rank has nobody to share the work with.
        Collective::Broadcast if ranks == 2 => Parts::Whole,
        Collective::AllReduce | Collective::Reduce | Collective::Broadcast => Parts::Cut,
        _ => Parts::Counted,
    }
}

/// `Nowhere` stands for the slots of the link to the root.
fn steps_of(call: &Call, parts: Parts, is_root: bool) -> (TemplateStep, Option<TemplateStep>) {
    // Makes this rank's part from the inputs of `from`.
    let take = |from, output| TemplateStep { from, input: Part, output, ..COPY_STEP };
    // Puts a part from each of `from` in the output.
    let shape = Shape::PerPeer;
    let collect = |stage, from, input| TemplateStep { shape, stage, input, ..take(from, Part) };
    let all_if = |is_needed: bool| if is_needed { All } else { Nobody };
    match call.collective {
        Collective::AllReduce => (take(All, Part), Some(collect(1, All, Part))),
        Collective::Reduce => {
            let output = if is_root { Part } else { Nowhere };
            (take(All, output), Some(collect(1, all_if(is_root), Nowhere)))
        }
        Collective::Broadcast => {
            let has_all = is_root && call.input == call.output;
            (take(Root, Part), (parts == Parts::Cut).then(|| collect(1, all_if(!has_all), Part)))
        }
        Collective::ReduceScatter => (take(All, Flat), None),
        Collective::Scatter => (take(Root, Flat), None),
        Collective::AllGather => (collect(0, All, Flat), None),
        Collective::Gather => (collect(0, all_if(is_root), Flat), None),
        Collective::AllToAll => (collect(0, All, Part), None),
    }
}

/// Whether ranks should ask if all buffers are registered before they run `staged`. It is the same
/// on every rank.
pub fn is_worth_asking(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> bool {
    let parts = parts_of(call.collective, context.local.ranks);
    let (costs, channels) = (&context.costs, u64::from(context.local.channels));
    allows_direct(context)
        && costs.favours_direct(context.whole_bytes(call))
        && (parts != Parts::Counted || call.bytes().is_multiple_of(ALIGNMENT))
        && (beats_ll(call, staged, context)
            || call.bytes() > channels * costs.short_direct_bytes_a_channel
                && short_direct::forms(call, staged, context) != 0)
}

/// Whether the staged call is Simple, or sends so much that it is slower even with no shortcut.
pub fn beats_ll(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> bool {
    let parts = parts_of(call.collective, context.local.ranks);
    let sends_twice = staged.stride != 0 && parts == Parts::Cut && call.collective.reduces();
    let trips = 1 + u64::from(sends_twice);
    let sent = staged.part_bytes.saturating_mul(trips * u64::from(context.local.ranks - 1));
    let most = u64::from(staged.channels) * context.costs.ll_bytes_a_channel;
    staged.protocol == Protocol::Simple || sent > most
}

/// Whether any call of the communicator could be direct. Reads over PCIe are too slow for it.
pub fn allows_direct(context: &PlanContext) -> bool {
    let PlanContext { placement, choices, .. } = context;
    choices.shares_buffers && choices.fabric != Fabric::Pcie && placement.has_only_local_peers()
}

/// What a tuned choice answers in the place of [`is_worth_asking`], unless the call lacks its form.
pub fn is_tuned_to_ask(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> Option<bool> {
    let form = context.tuned.form(call)?;
    let is_aligned = !call.collective.has_rank_parts() || call.bytes().is_multiple_of(ALIGNMENT);
    if form == DirectForm::Staged || !is_aligned || !allows_direct(context) {
        return Some(false);
    }
    (form == DirectForm::Chunked || short_direct::forms(call, staged, context) != 0).then_some(true)
}

/// The direct form of a call that is worth asking about, if this rank's buffers allow one.
/// It keeps the channels of `staged`, on which the ranks ask.
pub fn form_of(call: &Call, staged: &CollectiveOp, context: &PlanContext) -> Option<CollectiveOp> {
    let ranks = context.placement.ranks();
    let (inputs, outputs) = call.collective.extents(ranks as u64, call.root == context.rank);
    let is_aligned = |buffer: u64, extent| extent == 0 || buffer.is_multiple_of(ALIGNMENT);
    // A rank would overwrite parts that its peers have yet to read.
    let swaps_in_place = call.collective == Collective::AllToAll && call.input == call.output;
    if !is_aligned(call.input, inputs) || !is_aligned(call.output, outputs) || swaps_in_place {
        return None;
    }
    let parts = parts_of(call.collective, context.local.ranks);
    let (first, second) = steps_of(call, parts, call.root == context.rank);
    let cut = Cut::new(parts, call.bytes(), ranks);
    let half_a_fifo = context.local.slot_bytes[Traffic::Collectives as usize] * SLOTS / 2;
    let longest = if call.collective == Collective::Reduce { half_a_fifo } else { CHUNK_BYTES };
    let (chunk_bytes, _) =
        chunks::split(cut.part_bytes, staged.channels.into(), SIMPLE_GRAIN, longest);
    Some(CollectiveOp {
        root: staged.root,
        step_count: 1 + u8::from(second.is_some()),
        steps: [first, second.unwrap_or(first), first],
        access: Access::Direct,
        ..chunks::descriptor(call, ranks, cut, (chunk_bytes, staged.channels), Protocol::Simple)
    })
}
