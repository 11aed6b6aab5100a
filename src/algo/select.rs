//! Which algorithm serves a call. The choice depends only on what all ranks share.

use super::cost::Cost;
use super::{Algorithm, Call, Plan, PlanContext, algorithms, tuned};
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

/// The cheapest algorithm that applies, among those that the settings and the numerics allow.
#[inline]
pub fn select(call: &Call, context: &PlanContext) -> Result<Selection> {
    let rings = algorithms::needs_rings(call, context);
    if let Some((algorithm, cost)) = tuned::selection(call, context, rings) {
        return Ok(Selection { algorithm, cost });
    }
    // If no algorithm of the wanted kind may run, one of the other kind does.
    cheapest(call, context, rings)
        .or_else(|| cheapest(call, context, None))
        .ok_or_else(|| Error::internal(format_args!("no algorithm applies to {call:?}")))
}

#[inline]
fn cheapest(call: &Call, context: &PlanContext, rings: Option<bool>) -> Option<Selection> {
    let needs_rank_order = context.choices.reproducible && call.collective.reduces();
    let (mut best, mut least) = (None, context.costs.local(0, f64::INFINITY, Protocol::Simple));
    algorithms::for_each(
        #[inline(always)]
        |algorithm| {
            let is_ring = algorithm.nccl_algo == Some(settings::AlgoChoice::Ring);
            let is_allowed =
                rings != Some(!is_ring) && (algorithm.keeps_rank_order || !needs_rank_order);
            if is_allowed && (algorithm.applies)(call, context) {
                let cost = (algorithm.cost)(call, context);
                if cost.transfer < least.transfer {
                    (best, least) = (Some(algorithm), cost);
                }
            }
        },
    );
    best.map(|algorithm| Selection { algorithm, cost: least })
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
    fn on_a_partial_mesh_costs_move_a_copy_to_rings_but_never_a_reduction() {
        let takes_rings = |collective, kib: u64, slower: f64| {
            let placement =
                Placement::new([0; 8].into_iter()).with_rings(&vec![Vec::from_iter(0..8); 4], 2.0);
            let mut context = PlanContext::new(0, placement.into(), 32, None, Choices::default());
            context.costs.trip_bytes *= slower;
            let (count, data_type, operator) = (kib << 10, DataType::U8, Operator::Sum);
            let call =
                Call { collective, input: 0, output: 0, count, data_type, operator, root: 0 };
            select(&call, &context).unwrap().algorithm.name == c"RING"
        };
        let sizes = [(64, 1.0), (1024, 1.0), (1024, 100.0)];
        let choices = |collective| sizes.map(|(kib, trip)| takes_rings(collective, kib, trip));
        assert_eq!(choices(Collective::AllGather), [false, true, false]);
        assert_eq!(choices(Collective::ReduceScatter), [false, true, true]);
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
