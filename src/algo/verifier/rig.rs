//! Plans calls for every rank, runs them, and judges what they leave.

use std::collections::HashMap;
use std::sync::Arc;

use super::machine::{Flaw, Machine};
use super::model::{self, Memory, Value};
use super::program::Program;
use crate::algo::{
    Algorithm, Call, Choices, Collective, DataType, Operator, Placement, Plan, PlanContext, Scalar,
};
use crate::kernel_abi::{Access, SLOTS};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    /// `None` leaves it to the selection.
    pub algorithm: Option<Algorithm>,
    pub cells: u64,
    pub root: usize,
    pub in_place: bool,
    /// Overrides a template's.
    pub lag: Option<u8>,
}

impl Case {
    pub fn new(collective: Collective, cells: u64) -> Self {
        Self { collective, algorithm: None, cells, root: 0, in_place: false, lag: None }
    }
}

pub struct Rig {
    pub placement: Arc<Placement>,
    pub channels: u32,
    pub fifo_bytes: Option<u64>,
    pub choices: Choices,
    pub credits: usize,
    /// The bytes that a cell stands for.
    pub cell: u64,
    pub seed: u64,
}

/// The bytes that each sender has sent to each receiver.
pub type Loads = HashMap<(usize, usize), u64>;

impl Rig {
    /// `hosts` has a label for each rank. The FIFOs are so small that they wrap many times.
    pub fn new(hosts: impl IntoIterator<Item = usize>, channels: u32) -> Self {
        let placement = Arc::new(Placement::new(Vec::from_iter(hosts).into_iter()));
        let (choices, credits) = (Choices::default(), SLOTS as usize);
        Self { placement, channels, fifo_bytes: Some(0), choices, credits, cell: 128, seed: 0 }
    }

    pub fn context(&self, rank: usize) -> PlanContext {
        PlanContext::new(rank, self.placement.clone(), self.channels, self.fifo_bytes, self.choices)
    }

    /// Runs `cases` back to back.
    pub fn verify(&self, cases: &[Case]) -> Result<Loads, Flaw> {
        let ranks = self.placement.ranks();
        let (mut programs, mut calls, mut memories) = (Vec::new(), Vec::new(), Vec::new());
        for rank in 0..ranks {
            let (mut memory, mut context) = (Memory::new(self.cell), self.context(rank));
            let scatters = cases.iter().any(|case| case.collective == Collective::ReduceScatter);
            let scratch = if scatters { context.remote[0].slot_bytes.into() } else { 0 };
            (context.scratch, context.rings) = (memory.allocate(scratch), 1);
            let own: Vec<_> =
                cases.iter().map(|case| self.call(case, &context, &mut memory)).collect();
            let program = |(case, (call, algorithm)): (&Case, &(Call, Algorithm))| {
                let mut program = Program::new(Plan::new(call, *algorithm, &context), &context);
                program.op.lag = case.lag.unwrap_or(program.op.lag);
                if program.op.step_count > 0 && self.seed % 2 == 1 {
                    program.op.access = Access::Unregistered;
                }
                program
            };
            programs.push(cases.iter().zip(&own).map(program).collect());
            calls.push(own);
            memories.push(memory);
        }
        let mut machine = Machine::new(&self.placement, memories, self.credits);
        machine.run(&programs, self.seed)?;
        let judge = |_| Judge { ranks, reductions: HashMap::new() };
        let mut judges: Vec<_> = cases.iter().map(judge).collect();
        for (rank, (memory, own)) in machine.memories.iter_mut().zip(calls).enumerate() {
            judges
                .iter_mut()
                .zip(own)
                .try_for_each(|(judge, call)| judge.check(memory, rank, call))?;
        }
        Ok(machine.loads)
    }

    fn call(&self, case: &Case, context: &PlanContext, memory: &mut Memory) -> (Call, Algorithm) {
        let (collective, factor) = (case.collective, model::factor(context.rank));
        let call = Call {
            collective,
            input: 0,
            output: 0,
            count: case.cells * self.cell,
            data_type: DataType::U8,
            operator: match collective.reduces() {
                true => Operator::PreMulSum(Scalar::Value(factor)),
                false => Operator::Sum,
            },
            root: if collective.has_root() { case.root } else { 0 },
        };
        let call = memory.place(call, context.rank, self.placement.ranks(), case.in_place);
        (call, case.algorithm.unwrap_or_else(|| crate::algo::select(&call, context)))
    }
}

/// Of one call.
struct Judge {
    ranks: usize,
    /// By offset in the inputs: the reduction in rank order, and the bits that a rank first got.
    reductions: HashMap<u64, (Value, u32)>,
}

impl Judge {
    fn check(
        &mut self,
        memory: &mut Memory,
        rank: usize,
        (call, algorithm): (Call, Algorithm),
    ) -> Result<(), Flaw> {
        if !model::is_input_intact(memory, &call, rank, self.ranks) {
            return Err(Flaw::WrongResult);
        }
        let keeps_order = matches!(algorithm, Algorithm::Mesh(..) | Algorithm::Chain);
        let is_summed =
            matches!(algorithm, Algorithm::SmallTree) && call.collective == Collective::AllGather;
        let outputs = call.collective.extents(self.ranks as u64, rank == call.root).1;
        let offsets = (0..).step_by(memory.cell as usize);
        let cells = memory.cells(call.output, outputs * call.bytes()).unwrap();
        for (&got, offset) in cells.iter().zip(offsets) {
            let (sum, bits) = match model::origin(&call, rank, offset) {
                // Adding zeros to bytes is exact.
                (Some(copy), _) if is_summed => (copy.finished().sum, got.bits),
                (Some(copy), _) => (copy.sum, copy.bits),
                (None, at) => {
                    let first = || (model::reduced(self.ranks, at), got.bits);
                    let (ordered, first) = *self.reductions.entry(at).or_insert_with(first);
                    (ordered.sum, if keeps_order { ordered.bits } else { first })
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
