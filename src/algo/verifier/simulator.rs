//! The ranks' blocks, and the FIFOs and LL buffers between them.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::iter::Peekable;

use super::model::{Memory, Value, link_of};
use super::program::{Action, Program};
use super::steps::{Move, Step};
use crate::algo::{Class, Placement};
use crate::kernel_abi::{Format, Protocol, ReducePhase};

#[derive(Debug, PartialEq, Eq)]
pub enum Flaw {
    Deadlock,
    /// An access outside any buffer or slot, or a write to another rank's.
    OutOfBounds,
    /// A step takes a message that was meant for another.
    WrongMessage,
    /// An LL buffer is written again before it was read.
    Overwritten,
    Unread,
    WrongResult,
    /// The results are right but for their order or rounding, which differ where they must not.
    WrongBits,
    /// The kernels cannot run this step.
    Malformed,
}

struct Block<'a> {
    rank: usize,
    channel: u32,
    actions: Peekable<Box<dyn Iterator<Item = (usize, Action)> + 'a>>,
}

/// The channel, the sender, the receiver, and the class of a remote link.
type Edge = (u32, usize, usize, Option<Class>);

#[derive(Clone)]
struct Message {
    operand: u64,
    cells: Vec<Value>,
}

/// The standard hasher would take much of the verifier's time.
#[derive(Default)]
pub struct QuickHasher(u64);
type QuickMap<K, V> = HashMap<K, V, BuildHasherDefault<QuickHasher>>;

impl Hasher for QuickHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, word: usize) {
        self.0 = (self.0 ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// The bytes that each sender has sent to each receiver.
pub type Loads = QuickMap<(usize, usize), u64>;

pub struct Simulator<'a> {
    credits: usize,
    placement: &'a Placement,
    /// Each rank's calls.
    programs: &'a [Vec<Program>],
    pub memory: Memory,
    pub loads: Loads,
    /// Header rounds begun, by channel and rank.
    rounds: QuickMap<(u32, usize), u64>,
    fifos: QuickMap<Edge, VecDeque<Message>>,
    /// By edge, parity of the round, and stage; each message has its round.
    ll_buffers: QuickMap<(Edge, u64, u32), (u64, Message)>,
}

/// One block's step on one chunk.
struct Turn<'a> {
    program: &'a Program,
    /// Which of the rank's calls it is in.
    call: usize,
    step: &'a Step,
    rank: usize,
    channel: u32,
}

impl Turn<'_> {
    fn edge(&self, link: usize, sending: bool) -> Edge {
        let (peer, class) = self.program.links[link];
        let (from, to) = if sending { (self.rank, peer) } else { (peer, self.rank) };
        (self.channel, from, to, class)
    }
}

impl<'a> Simulator<'a> {
    pub fn new(
        placement: &'a Placement,
        programs: &'a [Vec<Program>],
        memory: Memory,
        credits: usize,
    ) -> Self {
        let (loads, rounds, fifos, ll_buffers) = Default::default();
        Self { credits, placement, programs, memory, loads, rounds, fifos, ll_buffers }
    }

    pub fn run(&mut self, seed: u64) -> Result<(), Flaw> {
        if !self.programs.iter().flatten().all(Program::is_well_formed) {
            return Err(Flaw::Malformed);
        }
        let mut blocks = Vec::new();
        for (rank, calls) in self.programs.iter().enumerate() {
            for channel in 0..calls.iter().map(|call| call.op.channels.into()).max().unwrap_or(0) {
                let own =
                    (0..calls.len()).filter(move |&at| channel < calls[at].op.channels.into());
                let actions =
                    own.flat_map(move |at| calls[at].actions(channel).map(move |a| (at, a)));
                let actions: Box<dyn Iterator<Item = _>> = Box::new(actions);
                blocks.push(Block { rank, channel, actions: actions.peekable() });
            }
        }
        let mut random = fastrand::Rng::with_seed(seed);
        for pass in 0.. {
            blocks.retain_mut(|block| block.actions.peek().is_some());
            if blocks.is_empty() {
                break;
            }
            // A long chain would take a random order as many passes as it has ranks.
            match pass % 3 {
                0 => random.shuffle(&mut blocks),
                1 => blocks.sort_by_key(|block| block.rank),
                _ => blocks.reverse(),
            }
            let mut moved = false;
            for block in &mut blocks {
                // Some turns let a block run as far ahead as it can.
                for _ in 0..2 << random.u32(..8) {
                    if !self.advance(block)? {
                        break;
                    }
                    moved = true;
                }
            }
            if !moved {
                return Err(Flaw::Deadlock);
            }
        }
        let drained = self.ll_buffers.is_empty() && self.fifos.values().all(VecDeque::is_empty);
        if drained { Ok(()) } else { Err(Flaw::Unread) }
    }

    fn rounds(&self, channel: u32, rank: usize) -> u64 {
        self.rounds.get(&(channel, rank)).copied().unwrap_or(0)
    }

    /// Takes the block's next action, unless it must wait.
    fn advance(&mut self, block: &mut Block) -> Result<bool, Flaw> {
        let (rank, channel) = (block.rank, block.channel);
        match block.actions.peek() {
            None => return Ok(false),
            Some((_, Action::SendHeaders)) => *self.rounds.entry((channel, rank)).or_default() += 1,
            Some((_, Action::AwaitHeaders)) => {
                let local = self.placement.members(self.placement.local_rank_of(rank).0);
                let own = self.rounds(channel, rank);
                if local.iter().any(|&peer| self.rounds(channel, peer.into()) < own) {
                    return Ok(false);
                }
            }
            Some(&(call, Action::Run(ref step))) => {
                let turn = Turn { program: &self.programs[rank][call], call, step, rank, channel };
                if !self.is_ready(&turn) {
                    return Ok(false);
                }
                step.moves.iter().try_for_each(|moved| self.carry_out(&turn, moved))?;
            }
        }
        block.actions.next();
        Ok(true)
    }

    fn ll_buffer(&self, turn: &Turn, link: usize, sending: bool) -> (Edge, u64, u32) {
        let stage = turn.step.stage - u32::from(!sending);
        (turn.edge(link, sending), self.rounds(turn.channel, turn.rank) % 2, stage)
    }

    fn is_ready(&self, turn: &Turn) -> bool {
        let queued =
            |link, sending| self.fifos.get(&turn.edge(link, sending)).map_or(0, VecDeque::len);
        let moves = turn.step.moves.iter();
        let mut from = moves.clone().flat_map(|it| &it.sources).filter_map(|&at| link_of(at));
        let mut to = moves.flat_map(|it| &it.targets).filter_map(|&at| link_of(at));
        match turn.program.op.protocol {
            Protocol::Simple => {
                from.all(|link| queued(link, false) > 0)
                    && to.all(|link| queued(link, true) < self.credits)
            }
            Protocol::Ll => from.all(|link| {
                let message = self.ll_buffers.get(&self.ll_buffer(turn, link, false));
                message.is_some_and(|message| message.0 == self.rounds(turn.channel, turn.rank))
            }),
        }
    }

    fn carry_out(&mut self, turn: &Turn, moved: &Move) -> Result<(), Flaw> {
        let (op, count) = (&turn.program.op, (moved.bytes / self.memory.cell) as usize);
        let sources = moved.sources.iter().map(|&at| self.read(turn, at, moved.bytes));
        let mut sources = sources.collect::<Option<Vec<_>>>().ok_or(Flaw::OutOfBounds)?;
        if sources.iter().any(|source| source.cells.len() != count) {
            return Err(Flaw::WrongMessage);
        }
        let result = match turn.step.phase {
            ReducePhase::Move => {
                Message { operand: self.operand(turn, turn.rank), ..sources.swap_remove(0) }
            }
            _ => Message {
                // A template's results travel with the sender's operand, which nobody uses.
                operand: if op.step_count > 0 {
                    op.operand
                } else {
                    turn.program.header.merged_operand
                },
                cells: (0..count).map(|cell| reduce(turn, &sources, cell)).collect(),
            },
        };
        moved.targets.iter().try_for_each(|&at| match link_of(at) {
            Some(link) => self.send(turn, link, result.clone(), moved.bytes),
            None => {
                let is_own = moved.bytes == 0 || self.memory.owner(at) == Some(turn.rank);
                let target = self.memory.cells(at, moved.bytes).filter(|_| is_own);
                target.map(|it| it.copy_from_slice(&result.cells)).ok_or(Flaw::OutOfBounds)
            }
        })
    }

    /// What goes with data from a buffer of `rank`.
    fn operand(&self, turn: &Turn, rank: usize) -> u64 {
        let program = &self.programs[rank][turn.call];
        if turn.step.input_is_merged { program.header.merged_operand } else { program.op.operand }
    }

    fn read(&mut self, turn: &Turn, at: u64, bytes: u64) -> Option<Message> {
        let (rank, cells) = match link_of(at) {
            Some(link) => return Some(self.receive(turn, link)),
            None if at == 0 || bytes == 0 => {
                (turn.rank, vec![Value::default(); (bytes / self.memory.cell) as usize])
            }
            None => (self.memory.owner(at)?, self.memory.cells(at, bytes)?.to_vec()),
        };
        Some(Message { operand: self.operand(turn, rank), cells })
    }

    fn receive(&mut self, turn: &Turn, link: usize) -> Message {
        match turn.program.op.protocol {
            Protocol::Simple => {
                self.fifos.get_mut(&turn.edge(link, false)).unwrap().pop_front().unwrap()
            }
            Protocol::Ll => self.ll_buffers.remove(&self.ll_buffer(turn, link, false)).unwrap().1,
        }
    }

    fn send(&mut self, turn: &Turn, link: usize, message: Message, bytes: u64) -> Result<(), Flaw> {
        let (edge, (local, remote)) = (turn.edge(link, true), turn.program.slot_bytes);
        if bytes > edge.3.map_or(local, |class| remote[class as usize]).into() {
            return Err(Flaw::OutOfBounds);
        }
        *self.loads.entry((edge.1, edge.2)).or_default() += bytes;
        if turn.program.op.protocol == Protocol::Simple {
            self.fifos.entry(edge).or_default().push_back(message);
            return Ok(());
        }
        let round = self.rounds(turn.channel, turn.rank);
        let unread = self.ll_buffers.insert(self.ll_buffer(turn, link, true), (round, message));
        unread.map_or(Ok(()), |_| Err(Flaw::Overwritten))
    }
}

fn reduce(turn: &Turn, sources: &[Message], cell: usize) -> Value {
    let (step, wide) = (turn.step, turn.program.op.reduction.format == Format::Int32);
    let terms = sources.iter().map(|source| source.cells[cell].scaled(source.operand));
    let sum = terms.reduce(Value::plus).unwrap();
    match (step.phase, step.is_chained) {
        (ReducePhase::Finish, _) => sum.finished().rounded(wide),
        (_, true) => sum,
        _ => sum.rounded(wide),
    }
}
