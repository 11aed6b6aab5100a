//! What a seed stands for. The test and each rank work it out alike.

use std::time::Duration;

use fastrand::Rng;

use crate::rank::Op;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Init,
    Run(Op),
    /// Into communicators of this size, which each reduce and are destroyed.
    Split(usize),
    /// This rank forks a child that outlives it, or that exits at once.
    Fork {
        rank: usize,
        lingers: bool,
    },
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Destroy,
    Exit,
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Pause(Duration),
    /// The victim's host loses the network for good.
    Cut,
    /// It does so for less than the time after which a host counts as dead.
    Outage(Duration),
}

#[derive(Debug)]
pub struct Plan {
    /// By rank, as are the endings.
    pub hosts: Vec<usize>,
    pub endings: Vec<Ending>,
    pub fifo_bytes: usize,
    /// For `NCCL_PROTO`, so that small calls reach both protocols.
    pub protocols: &'static str,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub victim: usize,
    /// The fault comes `delay` after the victim begins this step.
    pub step: usize,
    pub delay: Duration,
}

impl Plan {
    pub fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let fault = match rng.u8(..20) {
            0..9 => Fault::Kill,
            9..13 => Fault::Pause(Duration::from_millis(rng.u64(1..500))),
            13 => Fault::Pause(Duration::from_millis(rng.u64(2500..4000))),
            14..18 => Fault::Cut,
            _ => Fault::Outage(Duration::from_millis(rng.u64(10..800))),
        };
        let ranks = rng.usize(2..=4);
        let spread = fault.needs_namespaces() || rng.bool();
        let mut hosts = vec![0; ranks];
        while spread && hosts.iter().all(|&host| host == hosts[0]) {
            hosts.fill_with(|| rng.usize(..ranks));
        }
        // An abort may fail a peer that is still at work, so runs that must succeed have none.
        let kinds = if fault.is_lasting() { 3 } else { 2 };
        let ending = |_| [Ending::Destroy, Ending::Exit, Ending::Abort][rng.usize(..kinds)];
        let endings = (0..ranks).map(ending).collect();

        let mut steps = vec![Step::Init];
        steps.extend((0..rng.usize(2..10)).map(|_| traffic(rng, ranks)));
        steps.push(Step::End);
        let step = match rng.u8(..8) {
            0..2 => 0,
            2 => steps.len() - 1,
            _ => rng.usize(1..steps.len() - 1),
        };
        // Evenly spread over the orders of magnitude that the step may last.
        let (least, decades) = match steps[step] {
            Step::Init | Step::Split(_) => (100.0, 2.3),
            Step::End => (1.0, 2.7),
            _ => (2.0, 3.0),
        };
        let delay = Duration::from_secs_f64(least * 1e-6 * 10_f64.powf(decades * rng.f64()));
        let (fifo_bytes, victim) = (8192 << rng.u8(..4), rng.usize(..ranks));
        let protocols = if rng.bool() { "Simple" } else { "LL,Simple" };
        Self { hosts, endings, fifo_bytes, protocols, steps, fault, victim, step, delay }
    }

    pub fn ranks(&self) -> usize {
        self.hosts.len()
    }

    pub fn is_with_victim(&self, rank: usize) -> bool {
        self.hosts[rank] == self.hosts[self.victim]
    }
}

fn traffic(rng: &mut Rng, ranks: usize) -> Step {
    let most = [10, 1000, 12_000][rng.usize(..3)];
    let count = rng.usize(1..=most);
    match rng.u8(..10) {
        0..2 => Step::Run(Op::AllReduce(count)),
        2 => Step::Run(Op::AllGather(count)),
        3 => Step::Run(Op::ReduceScatter(count)),
        4 => Step::Run(Op::Broadcast(count, rng.usize(..ranks))),
        5..8 => Step::Run(Op::Shift(count, rng.usize(1..ranks))),
        8 => Step::Split(rng.usize(2..=ranks)),
        _ => Step::Fork { rank: rng.usize(..ranks), lingers: rng.bool() },
    }
}

impl Fault {
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Kill | Self::Cut)
    }

    pub fn needs_namespaces(self) -> bool {
        matches!(self, Self::Cut | Self::Outage(_))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::Pause(_) => "pause",
            Self::Cut => "cut",
            Self::Outage(_) => "outage",
        }
    }
}
