//! The process's thread that connects, registers and closes, all of which may be slow.
//!
//! The receiver listens and writes its handles to the sender, who connects. A sender that comes
//! first asks for them, so a receiver need not have made any call.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_net::{Handle, Opening};
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::Network;
use super::drain_timer::DrainTimer;
use super::lane::Lane;
use super::strand::{Key, Strand};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::net::Pipe;
use crate::os::{self, PerProcess};
use crate::plan::Class;

#[derive(Serialize, Deserialize)]
pub enum Letter {
    Wanted(Class),
    /// A handle for each lane, one after another.
    Listening(Class, Vec<u8>),
}

enum Errand {
    Open(Arc<Network>, Arc<Strand>),
    Deliver(Arc<Network>, usize, Letter),
    Close(Vec<Lane>),
}

static ERRANDS: PerProcess<Mutex<Option<Sender<Errand>>>> = PerProcess::new();

pub fn start() -> Result<()> {
    let mut errands = ERRANDS.get().lock();
    if errands.is_none() {
        let (sender, receiver) = mpsc::channel();
        os::spawn("connector", move || Connector::default().run(&receiver))?;
        *errands = Some(sender);
    }
    Ok(())
}

fn send(errand: Errand) {
    if let Some(errands) = &*ERRANDS.get().lock() {
        let _ = errands.send(errand);
    }
}

pub fn open(network: Arc<Network>, strand: Arc<Strand>) {
    send(Errand::Open(network, strand));
}

pub fn deliver(network: Arc<Network>, from: usize, letter: Letter) {
    send(Errand::Deliver(network, from, letter));
}

pub fn close(lanes: Vec<Lane>) {
    send(Errand::Close(lanes));
}

fn fail_to_link(network: &Network, peer: usize, cause: Error) {
    network.health.fail(cause.within(format_args!("cannot link rank {peer}")));
}

/// A strand with lanes that are not yet connected.
struct Pending {
    network: Arc<Network>,
    strand: Arc<Strand>,
    /// Each has no opening until this end has begun.
    lanes: Vec<(u32, Option<Box<dyn Opening>>)>,
    drain: DrainTimer,
}

impl Pending {
    fn begin(&mut self, handles: Option<&[u8]>) -> Result<()> {
        let (network, Key { peer, class, sending }) = (&self.network, self.strand.key);
        let (net, nic) = (&network.transport.net, network.nic);
        if !sending {
            let mut handles = Vec::new();
            for (_, opening) in &mut self.lanes {
                let (listener, handle) = net.listen(nic)?;
                *opening = Some(listener);
                handles.extend(handle);
            }
            network.write_to(peer, &Letter::Listening(class, handles));
        } else if let Some(handles) = handles {
            for (lane, opening) in self.lanes.iter_mut().filter(|lane| lane.1.is_none()) {
                let handle = handles.chunks(size_of::<Handle>()).nth(*lane as usize);
                let handle = handle.and_then(|handle| handle.try_into().ok());
                let handle =
                    handle.ok_or_else(|| Error::internal("a peer sent too few handles"))?;
                *opening = Some(net.connect(nic, handle)?);
            }
        } else {
            network.write_to(peer, &Letter::Wanted(class));
        }
        Ok(())
    }

    /// Hands the lanes that have connected to the proxy.
    fn poll(&mut self) -> Result<()> {
        if self.network.health.has_left() {
            self.give_up();
        }
        let network = &self.network;
        for at in (0..self.lanes.len()).rev() {
            let (index, Some(opening)) = &mut self.lanes[at] else { continue };
            let Some(connection) = opening.poll()? else { continue };
            let pipe = Pipe::new(connection, self.strand.buffer(*index, &*network.device)?)?;
            let lane = Lane::new(self.strand.clone(), *index, pipe, network.first_sequence);
            network.proxy.adopt(network.clone(), lane);
            self.lanes.swap_remove(at);
            if self.lanes.is_empty() {
                log::info!(Net, "connected {:?}", self.strand.key);
            }
        }
        if self.drain.is_over(network, self.strand.key, false) {
            self.give_up();
        }
        Ok(())
    }

    fn attempt(&mut self, work: impl Fn(&mut Self) -> Result<()>) {
        let (network, mut outcome) = (self.network.clone(), Ok(()));
        let mut run = || outcome = work(self);
        // A plugin may ask the thread's current GPU about the memory that it registers.
        if network.transport.is_plugin() {
            network.device.bind_thread(&mut run);
        } else {
            run();
        }
        if let Err(cause) = outcome {
            let peer = self.strand.key.peer;
            match cause.kind() {
                // This rank's own trouble, which the peer's view of it must not hide.
                ErrorKind::System => fail_to_link(&network, peer, cause),
                _ => network.health.link_failed(peer, cause.within("cannot connect")),
            }
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.lanes.drain(..).for_each(|(lane, _)| self.strand.give_up(lane));
    }
}

#[derive(Default)]
struct Connector {
    pending: Vec<Pending>,
    /// Handles for strands whose own errand is still in the queue.
    early: Vec<(Weak<Strand>, Vec<u8>)>,
}

impl Connector {
    fn run(mut self, errands: &Receiver<Errand>) {
        let mut last_errand = Instant::now();
        loop {
            let nap = (last_errand.elapsed() / 8)
                .clamp(Duration::from_micros(50), Duration::from_millis(20));
            let first = match self.pending.is_empty() {
                true => errands.recv().ok(),
                false => errands.recv_timeout(nap).ok(),
            };
            for errand in first.into_iter().chain(errands.try_iter()) {
                self.take(errand);
                last_errand = Instant::now();
            }
            self.pending.iter_mut().for_each(|pending| pending.attempt(Pending::poll));
            self.pending.retain(|pending| !pending.lanes.is_empty());
        }
    }

    fn take(&mut self, errand: Errand) {
        match errand {
            Errand::Open(network, strand) => {
                self.early.retain(|early| early.0.strong_count() > 0);
                let early = self.early.extract_if(.., |early| early.0.as_ptr() == &*strand);
                let handles = early.last().map(|early| early.1);
                let lanes = (0..strand.geometry.lanes).map(|lane| (lane, None)).collect();
                let mut pending = Pending { network, strand, lanes, drain: DrainTimer::default() };
                pending.attempt(|pending| pending.begin(handles.as_deref()));
                self.pending.push(pending);
            }
            Errand::Deliver(network, peer, letter) if !network.health.has_left() => {
                let (class, handles) = match letter {
                    Letter::Wanted(class) => (class, None),
                    Letter::Listening(class, handles) => (class, Some(handles)),
                };
                match network.strand(Key { peer, class, sending: handles.is_some() }) {
                    Ok(strand) => handles.into_iter().for_each(|each| self.dial(&strand, each)),
                    // Handles come only once, so the link could never be made.
                    Err(cause) => fail_to_link(&network, peer, cause),
                }
            }
            Errand::Deliver(..) => {}
            Errand::Close(lanes) => drop(lanes),
        }
    }

    fn dial(&mut self, strand: &Arc<Strand>, handles: Vec<u8>) {
        match self.pending.iter_mut().find(|pending| Arc::ptr_eq(&pending.strand, strand)) {
            Some(pending) => pending.attempt(|pending| pending.begin(Some(&handles))),
            None => self.early.push((Arc::downgrade(strand), handles)),
        }
    }
}
