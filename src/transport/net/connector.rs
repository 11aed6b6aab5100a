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
use super::channel::Channel;
use super::drain_timer::DrainTimer;
use super::net_fifo::{Key, NetFifo};
use crate::algo::Class;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::{self, PerProcess};
use crate::transport::net::plugin::Pipe;

#[derive(Serialize, Deserialize)]
pub enum LinkMessage {
    Wanted(Class),
    /// A handle for each channel, one after another.
    Listening(Class, Vec<u8>),
}

enum ConnectorTask {
    Open(Arc<Network>, Arc<NetFifo>),
    Deliver(Arc<Network>, usize, LinkMessage),
    Close(Vec<Channel>),
}

static ERRANDS: PerProcess<Mutex<Option<Sender<ConnectorTask>>>> = PerProcess::new();

pub fn start() -> Result<()> {
    let mut errands = ERRANDS.get().lock();
    if errands.is_none() {
        let (sender, receiver) = mpsc::channel();
        os::spawn("connector", move || Connector::default().run(&receiver))?;
        *errands = Some(sender);
    }
    Ok(())
}

fn send(errand: ConnectorTask) {
    if let Some(errands) = &*ERRANDS.get().lock() {
        let _ = errands.send(errand);
    }
}

pub fn open(network: Arc<Network>, net_fifo: Arc<NetFifo>) {
    send(ConnectorTask::Open(network, net_fifo));
}

pub fn deliver(network: Arc<Network>, from: usize, letter: LinkMessage) {
    send(ConnectorTask::Deliver(network, from, letter));
}

pub fn close(channels: Vec<Channel>) {
    send(ConnectorTask::Close(channels));
}

fn fail_to_link(network: &Network, peer: usize, cause: Error) {
    network.health.fail(cause.within(format_args!("cannot link rank {peer}")));
}

/// A network FIFO with channels that are not yet connected.
struct Pending {
    network: Arc<Network>,
    net_fifo: Arc<NetFifo>,
    /// Each has no opening until this end has begun.
    channels: Vec<(u32, Option<Box<dyn Opening>>)>,
    drain: DrainTimer,
}

impl Pending {
    fn begin(&mut self, handles: Option<&[u8]>) -> Result<()> {
        let (network, Key { peer, class, sending }) = (&self.network, self.net_fifo.key);
        let (net, nic) = (&network.transport.net, network.nic);
        if !sending {
            let mut handles = Vec::new();
            for (_, opening) in &mut self.channels {
                let (listener, handle) = net.listen(nic)?;
                *opening = Some(listener);
                handles.extend(handle);
            }
            network.write_to(peer, &LinkMessage::Listening(class, handles));
        } else if let Some(handles) = handles {
            for (channel, opening) in self.channels.iter_mut().filter(|channel| channel.1.is_none())
            {
                let handle = handles.chunks(size_of::<Handle>()).nth(*channel as usize);
                let handle = handle.and_then(|handle| handle.try_into().ok());
                let handle =
                    handle.ok_or_else(|| Error::internal("a peer sent too few handles"))?;
                *opening = Some(net.connect(nic, handle)?);
            }
        } else {
            network.write_to(peer, &LinkMessage::Wanted(class));
        }
        Ok(())
    }

    /// Hands the channels that have connected to the proxy.
    fn poll(&mut self) -> Result<()> {
        if self.network.health.has_left() {
            self.give_up();
        }
        let network = &self.network;
        for at in (0..self.channels.len()).rev() {
            let (index, Some(opening)) = &mut self.channels[at] else { continue };
            let Some(connection) = opening.poll()? else { continue };
            let pipe = Pipe::new(connection, self.net_fifo.buffer(*index, &*network.device)?)?;
            let channel = Channel::new(self.net_fifo.clone(), *index, pipe, network.first_sequence);
            network.proxy.adopt(network.clone(), channel);
            self.channels.swap_remove(at);
            if self.channels.is_empty() {
                log::info!(Net, "connected {:?}", self.net_fifo.key);
            }
        }
        if self.drain.is_over(network, self.net_fifo.key, false) {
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
            let peer = self.net_fifo.key.peer;
            match cause.kind() {
                // This rank's own trouble, which the peer's view of it must not hide.
                ErrorKind::System => fail_to_link(&network, peer, cause),
                _ => network.health.link_failed(peer, cause.within("cannot connect")),
            }
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.channels.drain(..).for_each(|(channel, _)| self.net_fifo.give_up(channel));
    }
}

#[derive(Default)]
struct Connector {
    pending: Vec<Pending>,
    /// Handles for network FIFOs whose own errand is still in the queue.
    early: Vec<(Weak<NetFifo>, Vec<u8>)>,
}

impl Connector {
    fn run(mut self, errands: &Receiver<ConnectorTask>) {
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
            self.pending.retain(|pending| !pending.channels.is_empty());
        }
    }

    fn take(&mut self, errand: ConnectorTask) {
        match errand {
            ConnectorTask::Open(network, net_fifo) => {
                self.early.retain(|early| early.0.strong_count() > 0);
                let early = self.early.extract_if(.., |early| early.0.as_ptr() == &*net_fifo);
                let handles = early.last().map(|early| early.1);
                let channels =
                    (0..net_fifo.geometry.channels).map(|channel| (channel, None)).collect();
                let mut pending =
                    Pending { network, net_fifo, channels, drain: DrainTimer::default() };
                pending.attempt(|pending| pending.begin(handles.as_deref()));
                self.pending.push(pending);
            }
            ConnectorTask::Deliver(network, peer, letter) if !network.health.has_left() => {
                let (class, handles) = match letter {
                    LinkMessage::Wanted(class) => (class, None),
                    LinkMessage::Listening(class, handles) => (class, Some(handles)),
                };
                match network.net_fifo(Key { peer, class, sending: handles.is_some() }) {
                    Ok(net_fifo) => handles.into_iter().for_each(|each| self.dial(&net_fifo, each)),
                    // Handles come only once, so the link could never be made.
                    Err(cause) => fail_to_link(&network, peer, cause),
                }
            }
            ConnectorTask::Deliver(..) => {}
            ConnectorTask::Close(channels) => drop(channels),
        }
    }

    fn dial(&mut self, net_fifo: &Arc<NetFifo>, handles: Vec<u8>) {
        match self.pending.iter_mut().find(|pending| Arc::ptr_eq(&pending.net_fifo, net_fifo)) {
            Some(pending) => pending.attempt(|pending| pending.begin(Some(&handles))),
            None => self.early.push((Arc::downgrade(net_fifo), handles)),
        }
    }
}
