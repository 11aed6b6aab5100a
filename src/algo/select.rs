//! Which algorithm serves a call. The choice depends only on what all ranks share.

use super::cost::Cost;
use super::{Algorithm, Call, Plan, PlanContext, algorithms};
use crate::error::{Error, Result};
use crate::kernel_abi::Protocol;
use crate::settings;

#[derive(Clone, Copy)]
pub struct Selection {
    pub algorithm: &'static Algorithm,
    pub cost: Cost,
}

impl Selection {
    pub fn plan(&self, call: &Call, context: &PlanContext) -> Plan {
        (self.algorithm.plan)(call, context, self.cost.protocol)
    }
}

/// The cheapest algorithm that applies.
///
/// Rings are not weighed against the others, since their sums depend on an element's offset. They
/// run if nothing else applies, if `NCCL_ALGO` allows nothing else, or on a partial mesh. There a
/// call that is small enough for LL still goes straight to each peer, and the hardware forwards it.
#[inline]
pub fn select(call: &Call, context: &PlanContext) -> Result<Selection> {
    let rings = context.choices.rings[call.collective as usize];
    let mut best = cheapest(call, context, rings == Some(true));
    let is_large = best.is_some_and(|it| it.cost.protocol == Protocol::Simple);
    if is_large && context.placement.prefers_rings() && rings.is_none() {
        best = cheapest(call, context, true);
    }
    best.ok_or_else(|| Error::internal(format_args!("no algorithm applies to {call:?}")))
}

fn cheapest(call: &Call, context: &PlanContext, wants_ring: bool) -> Option<Selection> {
    let needs_rank_order = context.choices.reproducible && call.collective.reduces();
    let (mut best, mut least) = (None, (true, f64::INFINITY));
    let (mut protocol, mut signalling) = (Protocol::Simple, 0.0);
    algorithms::for_each(
        #[inline(always)]
        |algorithm| {
            let is_unwanted =
                (algorithm.nccl_algo == Some(settings::AlgoChoice::Ring)) != wants_ring;
            let may_win =
                is_unwanted <= least.0 && (algorithm.keeps_rank_order || !needs_rank_order);
            if may_win && (algorithm.applies)(call, context) {
                let cost = (algorithm.cost)(call, context);
                if (is_unwanted, cost.transfer) < least {
                    (best, least) = (Some(algorithm), (is_unwanted, cost.transfer));
                    (protocol, signalling) = (cost.protocol, cost.signalling);
                }
            }
        },
    );
    Some(Selection { algorithm: best?, cost: Cost { transfer: least.1, protocol, signalling } })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algo::{ALGORITHMS, Choices, Collective, DataType, Fabric, Operator, Placement};
    use crate::kernel_abi::Protocol::{Ll, Simple};

    #[test]
    fn each_name_has_a_number_and_ours_follow_rccls_with_no_gap() {
        for (a, b) in ALGORITHMS.iter().flat_map(|a| ALGORITHMS.iter().map(move |b| (a, b))) {
            assert_eq!(a.number == b.number, a.name == b.name, "{a:?} and {b:?}");
            assert!(
                a.number <= 7 || ALGORITHMS.iter().any(|it| it.number + 1 == a.number),
                "{a:?}"
            );
        }
    }

    #[test]
    fn slower_links_leave_one_shot_and_ll_sooner() {
        let choose = |fabric, ranks, kib: u64| {
            let placement = Placement::new(std::iter::repeat_n(0, ranks)).into();
            let choices = Choices { fabric, ..Choices::default() };
            let (collective, count) = (Collective::AllReduce, kib << 10);
            let (data_type, operator) = (DataType::U8, Operator::Sum);
            let call =
                Call { collective, input: 0, output: 0, count, data_type, operator, root: 0 };
            let it = select(&call, &PlanContext::new(0, placement, 32, None, choices)).unwrap();
            (it.algorithm.name, it.cost.protocol)
        };
        assert_eq!(choose(Fabric::Xgmi, 8, 32), (c"one-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 64), (c"two-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 1024), (c"two-shot", Ll));
        assert_eq!(choose(Fabric::Xgmi, 8, 2048), (c"two-shot", Simple));
        assert_eq!(choose(Fabric::Xgmi, 2, 1024), (c"one-shot", Simple));
        assert_eq!(choose(Fabric::NvLink, 2, 1024), (c"one-shot", Ll));
        assert_eq!(choose(Fabric::NvLink, 2, 8192), (c"two-shot", Simple));
        assert_eq!(choose(Fabric::Pcie, 8, 32), (c"two-shot", Ll));
        assert_eq!(choose(Fabric::Pcie, 8, 128), (c"two-shot", Simple));
    }
}
