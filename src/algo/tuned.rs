//! Which measured choices a communicator may take. None of them changes a result's bits.

use std::ffi::CStr;
use std::fmt;

use super::cost::Cost;
use super::tuned_table::{DirectForm, TunedChoice, TunedRange, TunedRanges, TunedTable};
use super::{
    ALGORITHMS, Algorithm, Call, Collective, DataType, Operator, Plan, PlanContext, short_direct,
};
use crate::kernel_abi::{Protocol, VOTE_ONE_STEP};
use crate::settings::AlgoChoice;

fn algorithm_of(choice: TunedChoice) -> Option<&'static Algorithm> {
    ALGORITHMS.iter().copied().find(|it| it.number == choice.algorithm)
}

/// The algorithms for several ranks on one host.
fn tunable() -> impl Iterator<Item = &'static Algorithm> {
    let is_tunable =
        |it: &&Algorithm| matches!(it.nccl_algo, Some(AlgoChoice::Mesh | AlgoChoice::Ring));
    ALGORITHMS.iter().copied().filter(is_tunable)
}

impl TunedChoice {
    /// Every algorithm and protocol, staged.
    pub fn all_with(channels: u8) -> impl Iterator<Item = Self> {
        let form = DirectForm::Staged;
        tunable().flat_map(move |it| {
            [true, false].map(|is_ll| Self { algorithm: it.number, is_ll, channels, form })
        })
    }

    pub fn algorithm_name(self) -> &'static str {
        let name = algorithm_of(self).map(|it| it.name);
        name.and_then(|name| CStr::to_str(name).ok()).unwrap_or_default()
    }

    pub fn protocol_name(self) -> &'static str {
        if self.is_ll { "LL" } else { "Simple" }
    }

    /// What `plan` does, on the channels that it really takes.
    pub(crate) fn of(
        algorithm: &Algorithm,
        plan: &Plan,
        call: &Call,
        context: &PlanContext,
    ) -> Self {
        let form = match plan.can_be_direct().then(|| short_direct::forms(call, &plan.op, context))
        {
            None => DirectForm::Staged,
            Some(0) => DirectForm::Chunked,
            Some(votes) if votes & VOTE_ONE_STEP != 0 => DirectForm::OneStep,
            Some(_) => DirectForm::TwoStep,
        };
        let is_ll = plan.op.protocol == Protocol::Ll;
        Self { algorithm: algorithm.number, is_ll, channels: plan.op.channels, form }
    }

    /// Whether it can run the collective, keeps its bits, and agrees with the user's variables.
    fn is_permitted(self, collective: Collective, context: &PlanContext) -> bool {
        let Some(algorithm) = tunable().find(|it| it.number == self.algorithm) else {
            return false;
        };
        // An empty call, since the sizes to which an algorithm limits itself are estimates too.
        let (data_type, operator) = (DataType::U8, Operator::Sum);
        let call = Call { collective, input: 0, output: 0, count: 0, data_type, operator, root: 0 };
        let (is_ring, choices) = (algorithm.nccl_algo == Some(AlgoChoice::Ring), &context.choices);
        context.placement.has_only_local_peers()
            && (algorithm.applies)(&call, context)
            && (algorithm.keeps_rank_order || !collective.reduces())
            && (!is_ring || (!self.is_ll && self.form == DirectForm::Staged))
            && (self.form != DirectForm::TwoStep || !collective.has_rank_parts())
            && (1..=context.local.channels).contains(&self.channels.into())
            && choices.rings[collective as usize] != Some(!is_ring)
            && choices.protocols[collective as usize].is_none_or(|it| it == self.protocol())
    }
}

impl fmt::Display for TunedChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (algorithm, protocol) = (self.algorithm_name(), self.protocol_name());
        f.pad(&format!("{algorithm} {protocol} {} {}", self.channels, self.form.name()))
    }
}

/// Keeps the permitted ranges. Their sizes are those of a call's largest buffer.
pub fn tuned_table(ranges: &TunedRanges, context: &PlanContext) -> TunedTable {
    TunedTable::new(Collective::ALL.map(|collective| {
        let parts = if collective.has_rank_parts() { context.placement.ranks() as u64 } else { 1 };
        // An empty call has no buffers to ask about.
        let by_part = |it: &TunedRange| TunedRange {
            from: it.from.div_ceil(parts).max(1),
            to: it.to / parts,
            ..*it
        };
        let permitted = |it: &TunedRange| it.choice.is_permitted(collective, context);
        ranges[collective as usize].iter().map(by_part).filter(permitted).collect()
    }))
}

/// Makes calls like `call` take `choice`, if that is permitted. All ranks must do the same.
pub fn force_choice(call: &Call, choice: Option<TunedChoice>, context: &PlanContext) {
    let is_permitted =
        |it: &TunedChoice| call.count > 0 && it.is_permitted(call.collective, context);
    context.tuned.force(call, choice.filter(is_permitted));
}

/// `rings` is what [`super::algorithms::needs_rings`] says. A reduction that it gives to rings
/// stays there, and rings take nothing from the table.
#[inline]
pub fn selection(
    call: &Call,
    context: &PlanContext,
    rings: Option<bool>,
) -> Option<(&'static Algorithm, Cost)> {
    let choice = context.tuned.get(call)?;
    if call.collective.reduces() && rings != Some(false) && !context.choices.reproducible {
        return None;
    }
    let algorithm = algorithm_of(choice)?;
    Some((algorithm, Cost { protocol: choice.protocol(), ..(algorithm.cost)(call, context) }))
}
