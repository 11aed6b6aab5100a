//! Plans calls for every rank, runs them, and judges what they leave.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::model::{self, Memory, Value};
use super::program::Program;
use super::simulator::{Flaw, Loads, Simulator};
use crate::algo::template::Template;
use crate::algo::{
    Algorithm, Call, Choices, Class, Collective, DataType, HostRings, Operator, Placement,
    PlanContext, Scalar, TunedRanges, host_rings, select, tuned_table,
};
use crate::kernel_abi::{Access, Address, Protocol, RedOp, SLOTS, Shortcut, View};
use crate::settings::AlgoChoice;

#[derive(Clone, Copy, Debug)]
pub enum Planner {
    Selection,
    Forced(&'static Algorithm, Protocol),
    Planted(Template, Protocol),
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub planner: Planner,
    pub cells: u64,
    pub root: usize,
    pub in_place: bool,
    /// Overrides a template's.
    pub lag: Option<u8>,
    /// The ranks whose buffers are registered, as bits. They must get a direct form.
    pub registered: u64,
    /// The ranks that launch the call alone. They take the one-shot shortcut if it has one.
    pub alone: u64,
    /// Whether the type is as wide as its accumulator.
    pub wide: bool,
}

impl Case {
    pub fn new(collective: Collective, cells: u64) -> Self {
        let (planner, lag) = (Planner::Selection, None);
        Self {
            collective,
            planner,
            cells,
            root: 0,
            in_place: false,
            lag,
            registered: 0,
            alone: 0,
            wide: false,
        }
    }

    /// What a rank scales its input by. The shortcut takes only plain sums of floats.
    fn factor(&self, rank: usize) -> u64 {
        if self.alone == 0 { 2 * rank as u64 + 3 } else { 1 }
    }

    /// It has no buffers yet.
    pub fn call(&self, rank: usize, cell: u64) -> Call {
        let (collective, scalar) = (self.collective, Scalar::Value(self.factor(rank)));
        let integer = if self.wide { DataType::U32 } else { DataType::U8 };
        let data_type = if self.alone == 0 { integer } else { DataType::F32 };
        let scales = collective.reduces() && self.alone == 0;
        let operator = if scales { Operator::PreMulSum(scalar) } else { Operator::Sum };
        let root = if collective.has_root() { self.root } else { 0 };
        let count = self.cells * cell / data_type.bytes();
        Call { collective, input: 0, output: 0, count, data_type, operator, root }
    }
}

pub struct Cluster {
    pub placement: Arc<Placement>,
    pub channels: u32,
    pub fifo_bytes: Option<u64>,
    pub choices: Choices,
    pub tuned: TunedRanges,
    /// By host; those after the last have none.
    pub host_rings: Vec<HostRings>,
    /// Scales what trips and steps cost across hosts, so that small calls take large ones' plans.
    pub trip_factor: f64,
    pub credits: usize,
    /// The bytes that a cell stands for.
    pub cell: u64,
    pub seed: u64,
}

impl Cluster {
    /// `hosts` has a label for each rank. The FIFOs are so small that they wrap many times.
    pub fn new(hosts: impl IntoIterator<Item = usize>, channels: u32) -> Self {
        let placement = Arc::new(Placement::new(Vec::from_iter(hosts).into_iter()));
        let (choices, credits) = (Choices::default(), SLOTS as usize);
        Self {
            placement,
            channels,
            fifo_bytes: Some(0),
            choices,
            tuned: TunedRanges::default(),
            host_rings: Vec::new(),
            trip_factor: 1.0,
            credits,
            cell: 128,
            seed: 0,
        }
    }

    pub fn context(&self, rank: usize) -> PlanContext {
        let mut context = PlanContext::new(
            rank,
            self.placement.clone(),
            self.channels,
            self.fifo_bytes,
            self.choices,
        );
        let host = self.placement.local_rank_of(rank).0;
        context.host_rings = self.host_rings.get(host).cloned().unwrap_or_default();
        context.tuned = tuned_table(&self.tuned, &context).into();
        let costs = &mut context.costs;
        costs.network_trip_microseconds.iter_mut().for_each(|time| *time *= self.trip_factor);
        costs.step_microseconds *= self.trip_factor;
        context
    }

    /// Runs `cases` back to back.
    pub fn verify(&self, cases: &[Case]) -> Result<Loads, Flaw> {
        let (mut memory, mut tables) = (Memory::new(self.cell), HashMap::new());
        let registers = cases.iter().any(|case| case.registered != 0);
        let mut judges: Vec<_> = cases.iter().map(|_| Judge::default()).collect();
        let (mut programs, mut relays) = (Vec::<Vec<_>>::new(), Vec::new());
        for rank in 0..self.placement.ranks() {
            let mut context = self.context(rank);
            let tables = tables.entry(context.host_rings.rings().len());
            context.rings = tables.or_insert_with(|| context.order_tables()).as_ptr() as u64;
            let channels = context.remote[Class::Bulk as usize].channels;
            let scratch = memory.allocate(rank, (channels * context.scratch_bytes).into());
            (context.choices.shares_buffers, context.costs.staging_factor) = (registers, 1e9);
            let slots = context.local.channels * SLOTS * context.local.slot_bytes[0];
            relays.push(memory.allocate(rank, if registers { slots.into() } else { 0 }));
            let program =
                |(case, judge)| self.program(case, &context, (&mut memory, scratch), judge);
            programs.push(cases.iter().zip(&mut judges).map(program).collect());
        }
        for (index, judge) in judges.iter().enumerate() {
            if programs.iter().all(|own| own[index].direct.is_some()) {
                let views =
                    judge.calls.iter().map(|it| View { input: it.input, output: it.output });
                let peers = Rc::new((views.collect(), relays.clone()));
                programs.iter_mut().for_each(|own| own[index].peers = Some(peers.clone()));
            }
        }
        let mut simulator = Simulator::new(&self.placement, &programs, memory, self.credits);
        simulator.run(self.seed)?;
        for mut judge in judges {
            (0..programs.len())
                .try_for_each(|rank| judge.check(&mut simulator.memory, &self.placement, rank))?;
        }
        Ok(simulator.loads)
    }

    fn program(
        &self,
        case: &Case,
        context: &PlanContext,
        (memory, scratch): (&mut Memory, Address),
        judge: &mut Judge,
    ) -> Program {
        let (rank, ranks) = (context.rank, self.placement.ranks());
        let call = memory.place(case.call(rank, self.cell), rank, ranks, case.in_place);
        let by = |it: &Algorithm, protocol| ((it.plan)(&call, context, protocol), SumOrder::of(it));
        let (mut plan, order) = match case.planner {
            Planner::Selection => {
                select(&call, context).map(|it| by(it.algorithm, it.cost.protocol)).unwrap()
            }
            Planner::Forced(algorithm, protocol) => by(algorithm, protocol),
            Planner::Planted(template, protocol) => {
                (template.plan(&call, context, protocol), SumOrder::Ranks)
            }
        };
        judge.calls.push(call);
        judge.factors.push(case.factor(rank));
        let is_on_rings = order == SumOrder::HostTree
            && context.host_rings.reduces()
            && host_rings::apply(&call, context);
        if is_on_rings || judge.order != SumOrder::Free {
            judge.order = if is_on_rings { SumOrder::Free } else { order };
        }
        for header in plan.schedule.iter_mut().map(|schedule| &mut schedule.header) {
            header.scratch =
                if header.rail_hosts > 0 { memory.allocate(rank, 1 << 31) } else { scratch };
        }
        judge.sums_copies = !call.collective.reduces() && plan.op.reduction.op != RedOp::Copy;

        let is_in = |ranks: u64| rank < 64 && ranks >> rank & 1 == 1;
        if is_in(case.registered) {
            plan.use_registered(&call, context);
            assert!(plan.direct.is_some(), "{case:?}");
        } else if plan.schedule.is_none() && self.seed % 2 == 1 && case.alone == 0 {
            plan.op.access = Access::Unregistered;
        }
        plan.op.lag = case.lag.filter(|_| plan.schedule.is_none()).unwrap_or(plan.op.lag);
        let mut program = Program::new(&plan, context);
        if is_in(case.alone) {
            let pattern = plan.single(context).map(|single| single.0);
            program.shortcut = pattern.filter(|it| it.shortcut != Shortcut::None);
            let must =
                matches!(case.planner, Planner::Forced(it, Protocol::Ll) if it.name == c"one-shot");
            assert!(program.shortcut.is_some() || !must, "{case:?}");
        }
        program
    }
}

/// What the bits of a sum must be those of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SumOrder {
    #[default]
    Ranks,
    HostTree,
    /// Any, so long as all ranks get the same.
    Free,
}

impl SumOrder {
    fn of(algorithm: &Algorithm) -> Self {
        match algorithm.nccl_algo {
            _ if algorithm.keeps_rank_order => Self::Ranks,
            Some(AlgoChoice::Ring) => Self::Free,
            _ => Self::HostTree,
        }
    }
}

/// Of one call.
#[derive(Default)]
struct Judge {
    /// By rank.
    calls: Vec<Call>,
    factors: Vec<u64>,
    order: SumOrder,
    /// Whether it copies bytes by adding zeros to them, which is exact.
    sums_copies: bool,
    /// By offset in the inputs: the reduction in that order, and the bits that a rank first got.
    reductions: HashMap<u64, (Value, u32)>,
}

impl Judge {
    fn check(
        &mut self,
        memory: &mut Memory,
        placement: &Placement,
        rank: usize,
    ) -> Result<(), Flaw> {
        let (call, ranks) = (self.calls[rank], self.calls.len());
        if !model::is_input_intact(memory, &call, rank, ranks) {
            return Err(Flaw::WrongResult);
        }
        let outputs = call.collective.extents(ranks as u64, rank == call.root).1;
        let offsets = (0..).step_by(memory.cell as usize);
        let cells = memory.cells(call.output, outputs * call.bytes()).unwrap();
        for (&got, offset) in cells.iter().zip(offsets) {
            let (sum, bits) = match model::origin(&call, rank, offset) {
                (Some(copy), _) if self.sums_copies => (copy.finished().sum, got.bits),
                (Some(copy), _) => (copy.sum, copy.bits),
                (None, at) => {
                    let wide = call.data_type == DataType::U32;
                    let first = || match self.order {
                        SumOrder::HostTree => {
                            (model::reduced_by_hosts(placement, &self.factors, at, wide), 0)
                        }
                        _ => (model::reduced(&self.factors, at, wide), got.bits),
                    };
                    let (ordered, first) = *self.reductions.entry(at).or_insert_with(first);
                    (ordered.sum, if self.order == SumOrder::Free { first } else { ordered.bits })
                }
            };
            if got.sum != sum {
                return Err(Flaw::WrongResult);
            }
            if got.bits != bits {
                return Err(Flaw::WrongBits);
            }
        }
        Ok(())
    }
}
