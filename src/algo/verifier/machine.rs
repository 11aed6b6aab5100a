//! The ranks' blocks, and the FIFOs and LL buffers between them.

use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;

use super::model::{Memory, Value};
use super::program::{Action, Program};
use crate::algo::{Class, Placement};
use crate::kernel_abi::{Place, Protocol, ReducePhase, ScheduleStep, Shape};

#[derive(Debug, PartialEq, Eq)]
pub enum Flaw {
    Deadlock,
    OutOfBounds,
    /// A hop takes a message that was meant for another.
    WrongMessage,
    /// An LL buffer is written again before it was read.
    Overwritten,
    Unread,
    WrongResult,
    /// The results are right but for their order or rounding, which differ where they must not.
    WrongBits,
    /// The kernels cannot run this hop.
    Malformed,
}

struct Block<'a> {
    rank: usize,
    channel: u64,
    actions: Peekable<Box<dyn Iterator<Item = (&'a Program, Action)> + 'a>>,
}

/// The channel, the sender, the receiver, and the class of a remote link.
type Edge = (u64, usize, usize, Option<Class>);

#[derive(Clone)]
struct Message {
    operand: u64,
    cells: Vec<Value>,
}

pub struct Machine<'a> {
    credits: usize,
    placement: &'a Placement,
    pub memories: Vec<Memory>,
    /// The bytes that each sender has sent to each receiver.
    pub loads: HashMap<(usize, usize), u64>,
    /// Header rounds begun, by channel and rank.
    rounds: HashMap<(u64, usize), u64>,
    fifos: HashMap<Edge, VecDeque<Message>>,
    /// By edge, parity of the round, and stage; each message has its round.
    ll_buffers: HashMap<(Edge, u64, u16), (u64, Message)>,
}

/// One block's hop on one chunk.
#[derive(Clone, Copy)]
struct Turn<'a> {
    program: &'a Program,
    hop: ScheduleStep,
    offset: u64,
    round: u32,
    rank: usize,
    channel: u64,
}

impl Turn<'_> {
    fn edge(&self, link: u32, sending: bool) -> Edge {
        let (peer, class) = self.program.links[link as usize];
        if sending {
            (self.channel, self.rank, peer, class)
        } else {
            (self.channel, peer, self.rank, class)
        }
    }
}

fn bits(mask: u64) -> impl Iterator<Item = u32> {
    let rests = std::iter::successors(Some(mask), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(u64::trailing_zeros)
}

impl<'a> Machine<'a> {
    pub fn new(placement: &'a Placement, memories: Vec<Memory>, credits: usize) -> Self {
        let (loads, rounds, fifos, ll_buffers) = Default::default();
        Self { credits, placement, memories, loads, rounds, fifos, ll_buffers }
    }

    /// `programs` has each rank's calls.
    pub fn run(&mut self, programs: &[Vec<Program>], seed: u64) -> Result<(), Flaw> {
        if !programs.iter().flatten().all(Program::is_well_formed) {
            return Err(Flaw::Malformed);
        }
        let mut blocks = Vec::new();
        for (rank, calls) in programs.iter().enumerate() {
            for channel in 0..calls.iter().map(|call| call.op.channels.into()).max().unwrap_or(0) {
                let own = calls.iter().filter(move |call| channel < call.op.channels.into());
                let actions =
                    own.flat_map(move |call| call.actions(channel).map(move |a| (call, a)));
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

    fn rounds(&self, channel: u64, rank: usize) -> u64 {
        self.rounds.get(&(channel, rank)).copied().unwrap_or(0)
    }

    /// Takes the block's next action, unless it must wait.
    fn advance(&mut self, block: &mut Block) -> Result<bool, Flaw> {
        let (rank, channel) = (block.rank, block.channel);
        match block.actions.peek().copied() {
            None => return Ok(false),
            Some((_, Action::SendHeaders)) => *self.rounds.entry((channel, rank)).or_default() += 1,
            Some((_, Action::AwaitHeaders)) => {
                let local = self.placement.members(self.placement.local_rank_of(rank).0);
                let own = self.rounds(channel, rank);
                if local.iter().any(|&peer| self.rounds(channel, peer.into()) < own) {
                    return Ok(false);
                }
            }
            Some((program, Action::Run(hop, offset, round))) => {
                let turn = Turn { program, hop, offset, round, rank, channel };
                if !self.is_ready(&turn) {
                    return Ok(false);
                }
                self.take(turn)?;
            }
        }
        block.actions.next();
        Ok(true)
    }

    fn ll_buffer(&self, turn: &Turn, link: u32, sending: bool) -> (Edge, u64, u16) {
        let stage = turn.hop.stage - u16::from(!sending);
        (turn.edge(link, sending), self.rounds(turn.channel, turn.rank) % 2, stage)
    }

    fn is_ready(&self, turn: &Turn) -> bool {
        let queued =
            |link, sending| self.fifos.get(&turn.edge(link, sending)).map_or(0, VecDeque::len);
        match turn.program.op.protocol {
            Protocol::Simple => {
                bits(turn.hop.from).all(|link| queued(link, false) > 0)
                    && bits(turn.hop.to).all(|link| queued(link, true) < self.credits)
            }
            Protocol::Ll => bits(turn.hop.from).all(|link| {
                let message = self.ll_buffers.get(&self.ll_buffer(turn, link, false));
                message.is_some_and(|message| message.0 == self.rounds(turn.channel, turn.rank))
            }),
        }
    }

    fn take(&mut self, turn: Turn) -> Result<(), Flaw> {
        let hop = turn.hop;
        if hop.shape != Shape::PerPeer {
            return self.fuse(&turn);
        }
        bits(hop.from | hop.to).try_for_each(|link| {
            let (from, to) = (hop.from & 1 << link, hop.to & 1 << link);
            self.fuse(&Turn {
                hop: ScheduleStep { from, to, position: hop.position + link, ..hop },
                ..turn
            })
        })
    }

    fn part(&self, turn: &Turn) -> u64 {
        let route = &turn.program.route;
        let mut position = turn.hop.position;
        if turn.round > 0 {
            position = (position + turn.round * u32::from(route.rotation)) % u32::from(route.parts);
        }
        match route.order {
            0 => position.into(),
            _ => {
                self.placement.rings()[turn.program.variant(turn.channel)][position as usize].into()
            }
        }
    }

    fn fuse(&mut self, turn: &Turn) -> Result<(), Flaw> {
        let (op, hop, merged) = (&turn.program.op, &turn.hop, turn.program.route.merged_operand);
        let start = self.part(turn) * op.stride;
        let length = op.part_bytes.min(hop.total_bytes.saturating_sub(start));
        let bytes = length.saturating_sub(turn.offset).min(op.chunk_bytes.into());
        let at =
            |buffer, place| buffer + turn.offset + if place == Place::Part { start } else { 0 };
        let count = (bytes / self.memories[turn.rank].cell) as usize;

        let mut sources: Vec<_> = bits(hop.from).map(|link| self.receive(turn, link)).collect();
        let own_operand = if hop.input_is_merged { merged } else { op.operand };
        let memory = &mut self.memories[turn.rank];
        let input = match hop.input_place {
            Place::Nowhere => None,
            Place::Zeros => Some(vec![Value::default(); count]),
            place => {
                Some(memory.cells(at(hop.input, place), bytes).ok_or(Flaw::OutOfBounds)?.to_vec())
            }
        };
        if let Some(cells) = input {
            sources.insert(hop.own_position.into(), Message { operand: own_operand, cells });
        }
        if sources.iter().any(|source| source.cells.len() != count) {
            return Err(Flaw::WrongMessage);
        }
        let result = match hop.phase {
            ReducePhase::Move => Message { operand: own_operand, ..sources.swap_remove(0) },
            _ => {
                // A template's results travel with the sender's operand, which nobody uses.
                let operand = if op.step_count > 0 { op.operand } else { merged };
                let cells = (0..count).map(|cell| reduce(hop, &sources, cell)).collect();
                Message { operand, cells }
            }
        };
        if hop.output_place != Place::Nowhere {
            let target = memory.cells(at(hop.output, hop.output_place), bytes);
            target.ok_or(Flaw::OutOfBounds)?.copy_from_slice(&result.cells);
        }
        bits(hop.to).try_for_each(|link| self.send(turn, link, result.clone(), bytes))
    }

    fn receive(&mut self, turn: &Turn, link: u32) -> Message {
        match turn.program.op.protocol {
            Protocol::Simple => {
                self.fifos.get_mut(&turn.edge(link, false)).unwrap().pop_front().unwrap()
            }
            Protocol::Ll => self.ll_buffers.remove(&self.ll_buffer(turn, link, false)).unwrap().1,
        }
    }

    fn send(&mut self, turn: &Turn, link: u32, message: Message, bytes: u64) -> Result<(), Flaw> {
        let edge = turn.edge(link, true);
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

fn reduce(hop: &ScheduleStep, sources: &[Message], cell: usize) -> Value {
    let terms = sources.iter().map(|source| source.cells[cell].scaled(source.operand));
    let sum = terms.reduce(Value::plus).unwrap();
    match (hop.phase, hop.shape) {
        (ReducePhase::Finish, _) => sum.finished().rounded(),
        (_, Shape::Chained) => sum,
        _ => sum.rounded(),
    }
}
