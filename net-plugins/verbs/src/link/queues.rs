//! The queue pairs of one generation of one rail. Signals use the first; data uses all in turn.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pieces::{Assembly, Layout, Piece};
use super::qp_setup::{Address, QpSetup};
use super::region::FlushTarget;
use crate::discovery::LinkLayer;
use crate::fabric::{Fabric, Source};
use crate::ibv::abi::{self, ibv_qp_attr, ibv_sge};
use crate::ibv::{Completion, CompletionQueue, Device, PairUse, QueuePair, SignalBuffers, Work};
use crate::protocol::{Event, Grant, LONGEST_SIGNAL, Role, Signal, WINDOW};

/// Receives on a pair, and signals in flight: a window of messages or grants, and a few others.
const DEPTH: usize = WINDOW + 16;
/// On a pair: a plain write and a notice for each message of a window.
const WRITES: usize = 2 * WINDOW;
const FLUSHES: usize = 2 * WINDOW;
/// The signal buffers for receiving come first, then those for sending, then this one for flushes.
const FLUSH_BUFFER: usize = 2 * DEPTH;
/// A device that has failed may never give its work back.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

// The high half of a work request's id. A failed completion has no valid opcode.
const RECEIVE: u64 = 0;
const SIGNAL: u64 = 1;
const WRITE: u64 = 2;
const READ: u64 = 3;
/// A write that gives a completion only if it fails, and so is not counted as in flight.
const UNSIGNALLED: u64 = 4;

pub struct Queues {
    // The pairs come first, so that they are destroyed before the buffers.
    pairs: Vec<QueuePair>,
    /// Connected to itself, on the first flush.
    loopback: Option<QueuePair>,
    buffers: SignalBuffers<LONGEST_SIGNAL>,
    completions: Arc<CompletionQueue>,
    fabric: Arc<Fabric>,
    port: usize,
    role: Role,
    pub source: Source,
    pub address: Address,
    layout: Layout,
    /// The pair that took the last piece.
    turn: usize,
    assembly: Assembly,
    backlog: VecDeque<Signal>,
    signals_sent: usize,
    signals_done: usize,
    in_flight: usize,
    failure: Option<String>,
    halted_at: Option<Instant>,
}

impl Queues {
    pub fn new(
        fabric: &Arc<Fabric>,
        (port, device): (usize, &Arc<Device>),
        role: Role,
        pairs: usize,
    ) -> Result<Self, String> {
        let source = fabric.ports[port].source(&fabric.settings)?;
        let settings = &fabric.settings;
        let adaptive =
            settings.adaptive_routing.unwrap_or(fabric.ports[port].layer == LinkLayer::InfiniBand);
        let plain_above = adaptive.then_some(settings.adaptive_threshold);
        let mut queues = Self {
            pairs: Vec::new(),
            loopback: None,
            buffers: SignalBuffers::new(device, FLUSH_BUFFER + 1)?,
            completions: CompletionQueue::new(device, pairs * WRITES + 2 * (DEPTH + FLUSHES))?,
            fabric: fabric.clone(),
            port,
            role,
            address: Address {
                gid: source.gid.address.octets(),
                lid: source.lid,
                mtu: source.mtu,
                first_packet: RandomState::new().hash_one(()) as u32 & 0xff_ffff,
                pairs: Vec::new(),
                ece: None,
            },
            source,
            layout: Layout { pairs, splits: settings.splits_messages, plain_above },
            turn: 0,
            assembly: Assembly::default(),
            backlog: VecDeque::new(),
            signals_sent: 0,
            signals_done: 0,
            in_flight: 0,
            failure: None,
            halted_at: None,
        };
        (0..pairs).try_for_each(|index| queues.add_pair(index))?;
        if settings.ece {
            queues.address.ece = queues.pairs.first().and_then(QpSetup::usable_ece);
        }
        Ok(queues)
    }

    fn add_pair(&mut self, index: usize) -> Result<(), String> {
        let signals = if index == 0 { DEPTH } else { 0 };
        let (purpose, sends, receives, access) = match self.role {
            Role::Sender => (PairUse::Sending, signals + WRITES, signals, 0),
            Role::Receiver => (PairUse::Receiving, signals, DEPTH, abi::ACCESS_REMOTE_WRITE),
        };
        let pair = QueuePair::new(&self.completions, purpose, sends, receives)?;
        self.qp_setup().prepare(&pair, access)?;
        self.address.pairs.push(pair.number);
        self.pairs.push(pair);
        (0..receives).try_for_each(|slot| self.post_receive(index * DEPTH + slot))
    }

    fn qp_setup(&self) -> QpSetup<'_> {
        let settings = &self.fabric.settings;
        QpSetup {
            settings,
            port: &self.fabric.ports[self.port],
            source: &self.source,
            traffic_class: match self.role {
                Role::Sender => settings.traffic_class,
                Role::Receiver => settings.credit_traffic_class,
            },
        }
    }

    fn post_receive(&mut self, slot: usize) -> Result<(), String> {
        let signals = slot < DEPTH;
        let buffer =
            if signals { self.buffers.entry(slot, usize::MAX) } else { ibv_sge::default() };
        self.pairs[slot / DEPTH].receive(RECEIVE << 32 | slot as u64, buffer)?;
        self.in_flight += 1;
        Ok(())
    }

    fn check(&mut self, outcome: Result<(), String>) {
        if let Err(cause) = outcome {
            self.failure.get_or_insert(cause);
        }
    }

    fn count(&mut self, posted: Result<(), String>) {
        self.in_flight += usize::from(posted.is_ok());
        self.check(posted);
    }

    pub fn connect(&mut self, peer: &[u8]) {
        let peer = postcard::from_bytes::<Address>(peer).ok();
        let outcome = match peer.filter(|peer| peer.pairs.len() == self.pairs.len()) {
            Some(peer) => self.qp_setup().connect_all(&self.pairs, &self.address, &peer, self.role),
            None => Err("the peer's address is malformed".into()),
        };
        let outcome = outcome.map(|agreed| self.address.ece = agreed);
        self.check(outcome);
    }

    pub fn halt(&mut self) {
        for pair in self.pairs.iter().chain(&self.loopback) {
            // If even this fails the device is gone, and the wait for its work runs out.
            let _ =
                pair.modify(ibv_qp_attr { qp_state: abi::QPS_ERR, ..ibv_qp_attr::default() }, 0);
        }
        self.halted_at = Some(Instant::now());
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.signals_sent - self.signals_done == DEPTH {
            return self.backlog.push_back(signal);
        }
        let (mut bytes, buffer) = ([0; LONGEST_SIGNAL], DEPTH + self.signals_sent % DEPTH);
        let length = postcard::to_slice(&signal, &mut bytes).map_or(0, |used| used.len());
        self.buffers.set(buffer, bytes);
        self.signals_sent += 1;
        let local = self.buffers.entry(buffer, length);
        let work = Work { id: SIGNAL << 32, opcode: abi::WR_SEND, local, ..Work::default() };
        self.count(self.pairs[0].send(None, work));
    }

    pub fn write(&mut self, tag: u8, source: ibv_sge, grant: &Grant, remote_key: u32) {
        for piece in self.layout.pieces(tag, source.length) {
            let work = |id, opcode, offset: u32, length| Work {
                id,
                opcode,
                local: ibv_sge { addr: source.addr + u64::from(offset), length, ..source },
                immediate: piece.immediate,
                remote_address: grant.address.wrapping_add(offset.into()),
                remote_key,
            };
            let Piece { offset, plain_bytes, notice_bytes, immediate } = piece;
            let plain = (plain_bytes > 0)
                .then(|| work(UNSIGNALLED << 32, abi::WR_RDMA_WRITE, offset, plain_bytes));
            let id = WRITE << 32 | u64::from(immediate);
            let notice = work(id, abi::WR_RDMA_WRITE_WITH_IMM, offset + plain_bytes, notice_bytes);
            self.turn = (self.turn + 1) % self.pairs.len();
            self.count(self.pairs[self.turn].send(plain, notice));
        }
    }

    pub fn read_back(&mut self, flush: u32, target: FlushTarget) {
        let work = |id, opcode| Work {
            id,
            opcode,
            local: self.buffers.entry(FLUSH_BUFFER, 1),
            immediate: 0,
            remote_address: target.address,
            remote_key: target.key,
        };
        let write = target.is_scratch.then(|| work(UNSIGNALLED << 32, abi::WR_RDMA_WRITE));
        let read = work(READ << 32 | u64::from(flush), abi::WR_RDMA_READ);
        let posted = self.loopback().and_then(|pair| pair.send(write, read));
        self.count(posted);
    }

    fn loopback(&mut self) -> Result<&QueuePair, String> {
        if let Some(pair) = self.loopback.take() {
            return Ok(self.loopback.insert(pair));
        }
        let pair = QueuePair::new(&self.completions, PairUse::Other, 2 * FLUSHES, 0)?;
        self.qp_setup().prepare(&pair, abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE)?;
        self.qp_setup().connect(&pair, &self.address, &self.address, pair.number)?;
        Ok(self.loopback.insert(pair))
    }

    /// The queues are to be dropped before [`Event::Drained`] is acted on.
    pub fn poll(&mut self) -> Option<Event> {
        if let Some(cause) = self.failure.take() {
            return Some(Event::Failed(cause));
        }
        match (self.completions.poll(), self.halted_at) {
            (Ok(Some(completion)), _) => {
                let counted = completion.0.wr_id >> 32 != UNSIGNALLED;
                self.in_flight = self.in_flight.saturating_sub(counted.into());
                Some(self.complete(&completion).unwrap_or_else(Event::Failed))
            }
            (_, Some(at)) => {
                (self.in_flight == 0 || at.elapsed() > LONGEST_DRAIN).then_some(Event::Drained)
            }
            (polled, None) => polled.err().map(Event::Failed),
        }
    }

    fn complete(&mut self, completion: &Completion) -> Result<Event, String> {
        if completion.0.status != abi::WC_SUCCESS {
            return Err(self.completions.explain(completion));
        }
        let (number, live) = (completion.0.wr_id as u32, self.halted_at.is_none());
        match completion.0.wr_id >> 32 {
            WRITE => {
                let whole = self.assembly.add(self.pairs.len(), number, 0);
                Ok(whole.map_or(Event::Partial, |(tag, _)| Event::Written { tag }))
            }
            READ => Ok(Event::ReadBack { flush: number }),
            SIGNAL => {
                self.signals_done += 1;
                if let Some(signal) = self.backlog.pop_front().filter(|_| live) {
                    self.signal(signal);
                }
                Ok(Event::Signalled)
            }
            _ => {
                let event = self.received(number as usize, completion);
                if live {
                    let posted = self.post_receive(number as usize);
                    self.check(posted);
                }
                event
            }
        }
    }

    fn received(&mut self, slot: usize, completion: &Completion) -> Result<Event, String> {
        let bytes = completion.0.byte_len;
        if completion.0.opcode == abi::WC_RECV_RDMA_WITH_IMM {
            let whole = self.assembly.add(self.pairs.len(), completion.immediate(), bytes);
            return Ok(whole.map_or(Event::Partial, |(tag, bytes)| Event::Arrived { tag, bytes }));
        }
        let buffer = (slot < DEPTH).then(|| self.buffers.get(slot));
        let signal = buffer.and_then(|it| postcard::from_bytes(it.get(..bytes as usize)?).ok());
        signal.map(Event::Received).ok_or_else(|| "the peer sent a malformed signal".into())
    }
}
