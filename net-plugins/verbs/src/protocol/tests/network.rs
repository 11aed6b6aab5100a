//! A network in virtual time, whose packets may land long after their sender has given up.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::protocol::{ControlMessage, Event, Grant, MAX_RAILS, RailIo, Signal, Span};

/// A receive buffer in GPU memory. A message's content is the address that it is sent from.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// The content that may land here now.
    pub awaits: Option<u64>,
    /// It stays on the bus until its rail is read through, or halted.
    pub posted: Option<(usize, u64)>,
    pub visible: Option<u64>,
}

#[derive(Clone, Copy)]
enum Packet {
    Signal(Signal),
    Write { tag: u8, source: Span, slot: usize },
}

#[derive(Default)]
struct Pair {
    rail: usize,
    peer: Option<usize>,
    stopped: bool,
    halted: bool,
    unacknowledged: VecDeque<Packet>,
    /// How many of those have left.
    launched: usize,
    /// How many of those have landed.
    landed: usize,
    in_transit: VecDeque<Packet>,
    reads: VecDeque<u32>,
    events: VecDeque<Event>,
}

#[derive(Default)]
pub struct Network {
    pairs: Vec<Pair>,
    pub cut: [bool; MAX_RAILS],
    /// Writes of this size or more vanish, and take their rail with them.
    pub black_hole: Option<u32>,
    pub slots: Vec<Slot>,
    /// By the end that is to read them.
    pub controls: [VecDeque<ControlMessage>; 2],
    pub writes: [usize; MAX_RAILS],
    /// Packets that landed after their sender had stopped.
    pub late_writes: usize,
    pub lost_acknowledgements: usize,
}

impl Network {
    /// Lets one thing happen on each pair that is still in play.
    pub fn step(&mut self, random: &mut fastrand::Rng) {
        for index in 0..self.pairs.len() {
            let pair = &self.pairs[index];
            if pair.stopped && pair.in_transit.is_empty() {
                continue;
            }
            // A cut rail holds what is on it for a long time.
            let slow = self.cut[pair.rail] && random.u8(..8) > 0;
            match random.u8(..5) {
                0 | 1 if !slow => self.land(index),
                2 => self.launch(index),
                3 => self.acknowledge(index),
                _ if random.u8(..4) == 0 => self.time_out(index),
                _ => self.read(index),
            }
        }
    }

    fn launch(&mut self, index: usize) {
        let pair = &mut self.pairs[index];
        while let Some(&packet) = pair.unacknowledged.get(pair.launched)
            && !self.cut[pair.rail]
            && !swallowed(packet, self.black_hole)
        {
            pair.in_transit.push_back(packet);
            pair.launched += 1;
        }
    }

    fn land(&mut self, index: usize) {
        let Some(peer) = self.pairs[index].peer else { return };
        if self.pairs[peer].peer.is_none() && !self.pairs[peer].stopped {
            return;
        }
        let Some(packet) = self.pairs[index].in_transit.pop_front() else { return };
        if self.pairs[peer].stopped {
            return;
        }
        self.pairs[index].landed += 1;
        let event = match packet {
            Packet::Signal(signal) => Event::Received(signal),
            Packet::Write { tag, source, slot } => {
                let (rail, slot) = (self.pairs[peer].rail, &mut self.slots[slot]);
                assert_eq!(slot.awaits.take(), Some(source.address), "a stray write has landed");
                slot.posted = Some((rail, source.address));
                self.writes[rail] += 1;
                self.late_writes += usize::from(self.pairs[index].stopped);
                Event::Arrived { tag, bytes: source.bytes }
            }
        };
        self.pairs[peer].events.push_back(event);
    }

    fn acknowledge(&mut self, index: usize) {
        let pair = &mut self.pairs[index];
        while pair.landed > 0 && !self.cut[pair.rail] && !pair.stopped {
            (pair.landed, pair.launched) = (pair.landed - 1, pair.launched - 1);
            pair.events.push_back(match pair.unacknowledged.pop_front().unwrap() {
                Packet::Signal(_) => Event::Signalled,
                Packet::Write { tag, .. } => Event::Written { tag },
            });
        }
    }

    fn time_out(&mut self, index: usize) {
        let pair = &self.pairs[index];
        let Some(&first) = pair.unacknowledged.front() else { return };
        let deaf = pair.peer.is_some_and(|peer| self.pairs[peer].stopped);
        if self.cut[pair.rail] || deaf || swallowed(first, self.black_hole) {
            self.stop(index);
            self.pairs[index].events.push_back(Event::Failed("no answer".into()));
        }
    }

    fn read(&mut self, index: usize) {
        if let Some(flush) = self.pairs[index].reads.pop_front() {
            self.empty_bus(self.pairs[index].rail);
            self.pairs[index].events.push_back(Event::ReadBack { flush });
        }
    }

    fn empty_bus(&mut self, rail: usize) {
        for slot in &mut self.slots {
            if let Some((_, content)) = slot.posted.take_if(|posted| posted.0 == rail) {
                slot.visible = Some(content);
            }
        }
    }

    fn stop(&mut self, index: usize) {
        let pair = &mut self.pairs[index];
        let landed = pair.unacknowledged.drain(..).take(pair.landed);
        self.lost_acknowledgements +=
            landed.filter(|it| matches!(it, Packet::Write { .. })).count();
        pair.reads.clear();
        pair.stopped = true;
    }
}

fn swallowed(packet: Packet, black_hole: Option<u32>) -> bool {
    matches!((packet, black_hole), (Packet::Write { source, .. }, Some(n)) if source.bytes >= n)
}

pub struct Port {
    pub network: Rc<RefCell<Network>>,
    /// 0 sends, and 1 receives.
    pub end: usize,
    pub pairs: [Option<usize>; MAX_RAILS],
}

impl Port {
    fn with(&self, rail: usize, act: impl FnOnce(&mut Pair)) {
        let pair = &mut self.network.borrow_mut().pairs[self.pairs[rail].unwrap()];
        assert!(!pair.halted, "a halted rail is used");
        if !pair.stopped {
            act(pair);
        }
    }
}

impl RailIo for Port {
    fn open(&mut self, rail: usize, peer: Option<&[u8]>) -> Result<Vec<u8>, String> {
        let index = self.network.borrow().pairs.len();
        assert!(self.pairs[rail].replace(index).is_none(), "a rail is opened twice");
        self.network.borrow_mut().pairs.push(Pair { rail, ..Pair::default() });
        peer.inspect(|peer| self.connect(rail, peer));
        Ok(index.to_le_bytes().into())
    }

    fn connect(&mut self, rail: usize, peer: &[u8]) {
        self.with(rail, |pair| pair.peer = Some(usize::from_le_bytes(peer.try_into().unwrap())));
    }

    fn halt(&mut self, rail: usize) {
        let (index, network) = (self.pairs[rail].unwrap(), &mut *self.network.borrow_mut());
        network.stop(index);
        network.pairs[index].halted = true;
        network.pairs[index].events.push_back(Event::Drained);
        if self.end == 1 {
            network.empty_bus(rail);
        }
    }

    fn poll(&mut self, rail: usize) -> Option<Event> {
        let event = self.network.borrow_mut().pairs[self.pairs[rail]?].events.pop_front()?;
        self.pairs[rail].take_if(|_| matches!(event, Event::Drained));
        Some(event)
    }

    fn signal(&mut self, rail: usize, signal: Signal) {
        self.with(rail, |pair| pair.unacknowledged.push_back(Packet::Signal(signal)));
    }

    fn write(&mut self, rail: usize, tag: u8, source: Span, grant: &Grant) {
        let write = Packet::Write { tag, source, slot: grant.address as usize };
        self.with(rail, |pair| pair.unacknowledged.push_back(write));
    }

    fn read_back(&mut self, rail: usize, flush: u32, _: Span) {
        self.with(rail, |pair| pair.reads.push_back(flush));
    }

    fn remote_keys(&self, _: Span) -> [u32; MAX_RAILS] {
        [0; MAX_RAILS]
    }

    fn send_control(&mut self, control: ControlMessage) {
        self.network.borrow_mut().controls[1 - self.end].push_back(control);
    }

    fn log(&mut self, _: oxccl_net::Level, _: &str) {}
}
