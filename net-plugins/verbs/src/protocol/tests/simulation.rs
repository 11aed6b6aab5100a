//! A sender and a receiver that check every message, and reuse their buffers at once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use oxccl_net::Result;

use super::network::{Network, Port, Slot};
use crate::protocol::{End, Limits, MAX_RAILS, RailPlan, Role, Span, Ticket};

pub const STEP: Duration = Duration::from_millis(5);
pub const ROOM: u32 = 100;

pub struct Simulation {
    pub network: Rc<RefCell<Network>>,
    pub ends: [End<Port>; 2],
    pub random: fastrand::Rng,
    pub now: Duration,
    /// How many messages each end is to post.
    pub goal: [u64; 2],
    pub paused: [bool; 2],
    pub side_channel_stalled: bool,
    pub sizes: fn(u64) -> u32,
    pub finished: [u64; 2],
    tickets: [VecDeque<Ticket>; 2],
}

impl Simulation {
    pub fn new(seed: u64, rails: usize, depth: usize, limits: Limits) -> Self {
        Self::merged(seed, rails, 1, depth, limits)
    }

    /// With `merged` rails in each tier.
    pub fn merged(seed: u64, rails: usize, merged: usize, depth: usize, limits: Limits) -> Self {
        let plan = |rail| RailPlan {
            name: format!("rail{rail}"),
            tier: rail / merged,
            is_route_unknown: false,
            is_deferred: false,
        };
        let network = Rc::new(RefCell::new(Network::default()));
        network.borrow_mut().slots = vec![Slot::default(); depth];
        let end = |end, role| {
            let port = Port { network: network.clone(), end, pairs: [None; MAX_RAILS] };
            End::new(port, role, (0..rails).map(plan).collect(), limits)
        };
        Self {
            ends: [end(0, Role::Sender), end(1, Role::Receiver)],
            network,
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            goal: [0; 2],
            paused: [false; 2],
            side_channel_stalled: false,
            sizes: |number| (number * 7 % u64::from(ROOM + 1)) as u32,
            finished: [0; 2],
            tickets: Default::default(),
        }
    }

    pub fn step(&mut self) -> Result<()> {
        self.now += STEP;
        self.network.borrow_mut().step(&mut self.random);
        for end in 0..2 {
            if self.paused[end] {
                continue;
            }
            if self.random.u8(..4) == 0 {
                self.service(end);
            }
            for _ in 0..self.random.u8(..4) {
                self.post(end)?;
                self.test(end)?;
            }
        }
        Ok(())
    }

    pub fn run_for(&mut self, seconds: u64) -> Result<()> {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.step()?;
        }
        Ok(())
    }

    /// Panics if the goal is not met in a long time.
    pub fn finish(&mut self) -> Result<()> {
        let deadline = self.now + Duration::from_secs(300);
        while self.finished != self.goal {
            assert!(self.now < deadline, "stuck at {:?} of {:?}", self.finished, self.goal);
            self.step()?;
        }
        Ok(())
    }

    fn service(&mut self, end: usize) {
        while !self.side_channel_stalled {
            let Some(control) = self.network.borrow_mut().controls[end].pop_front() else { break };
            self.ends[end].read(control, self.now);
        }
        self.ends[end].tick(self.now);
    }

    fn slot(&self, number: u64) -> Span {
        let address = number % self.network.borrow().slots.len() as u64;
        Span { region: 0, address, bytes: ROOM }
    }

    fn post(&mut self, end: usize) -> Result<()> {
        let in_flight = self.tickets[end].len();
        let number = self.finished[end] + in_flight as u64;
        if number == self.goal[end] || in_flight == self.network.borrow().slots.len() {
            return Ok(());
        }
        let source = Span { region: 0, address: number, bytes: (self.sizes)(number) };
        let span = [source, self.slot(number)][end];
        let Some(ticket) = self.ends[end].post(span)? else { return Ok(()) };
        self.tickets[end].push_back(ticket);
        if end == 1 {
            self.network.borrow_mut().slots[span.address as usize].awaits = Some(number);
        }
        Ok(())
    }

    fn test(&mut self, end: usize) -> Result<()> {
        let Some(&ticket) = self.tickets[end].front() else { return Ok(()) };
        let Some(bytes) = self.ends[end].test(ticket)? else { return Ok(()) };
        let number = self.finished[end];
        let slot = self.slot(number);
        match ticket {
            Ticket::Message(_) => assert_eq!(bytes, (self.sizes)(number)),
            Ticket::Flush(_) => {
                let visible = self.network.borrow().slots[slot.address as usize].visible;
                assert_eq!(visible, Some(number), "the flush ended before the data was there");
            }
        }
        if let (1, Ticket::Message(_)) = (end, ticket) {
            self.tickets[end][0] = self.ends[end].flush(slot)?;
        } else {
            self.tickets[end].pop_front();
            self.finished[end] += 1;
        }
        Ok(())
    }
}
