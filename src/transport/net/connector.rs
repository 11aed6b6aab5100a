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

use super::channel::Channel;
use super::drain_timer::DrainTimer;
use super::links::RemoteLinks;
use super::net_fifo::{FifoKey, NetFifo};
use super::proxy::Proxy;
use crate::algo::Class;
use crate::control::{self, Handler, Loss};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::{self, PerProcess};
use crate::transport::net::plugin::{Kind, Pipe};

#[derive(Serialize, Deserialize)]
enum LinkMessage {
    Wanted(Class),
    /// A handle for each channel, one after another.
    Listening(Class, Vec<u8>),
}

enum ConnectorTask {
    Open(Arc<RemoteLinks>, Arc<NetFifo>),
    Deliver(Arc<RemoteLinks>, usize, LinkMessage),
    Close(Vec<Channel>),
}

static TASKS: PerProcess<Mutex<Option<Sender<ConnectorTask>>>> = PerProcess::new();

pub fn start() -> Result<()> {
    let mut tasks = TASKS.get().lock();
    if tasks.is_none() {
        let (sender, receiver) = mpsc::channel();
        os::spawn("connector", move || Connector::default().run(&receiver))?;
        *tasks = Some(sender);
    }
    Ok(())
}

fn send(task: ConnectorTask) {
    if let Some(tasks) = &*TASKS.get().lock() {
        let _ = tasks.send(task);
    }
}

/// The device's proxy, which is started if need be.
pub fn proxy_of(device: &dyn Device) -> Result<Arc<Proxy>> {
    Proxy::of(device.info(), |channels| send(ConnectorTask::Close(channels)))
}

/// Finds a FIFO, or makes it and begins to connect it. That makes the peer open its end too.
pub fn fifo(links: &Arc<RemoteLinks>, key: FifoKey) -> Result<Arc<NetFifo>> {
    if let Some(known) = links.fifos.lock().get(&key) {
        return Ok(known.clone());
    }
    // Made with no lock held, since that may take long.
    let fresh = Arc::new(links.new_fifo(key)?);
    let known = links.fifos.lock().entry(key).or_insert_with(|| fresh.clone()).clone();
    if Arc::ptr_eq(&known, &fresh) {
        links.health.follow(key.peer);
        send(ConnectorTask::Open(links.clone(), fresh));
    }
    Ok(known)
}

impl Handler for RemoteLinks {
    fn receive(&self, from: usize, message: &[u8]) {
        if let (Some(links), Some(message)) = (self.this.upgrade(), control::decode(message))
            && from < self.ranks
        {
            send(ConnectorTask::Deliver(links, from, message));
        }
    }

    /// The watchdog follows every peer that has a FIFO, and reports its loss.
    fn lost(&self, _: usize, _: Loss) {}
}

fn write_to(links: &RemoteLinks, peer: usize, message: &LinkMessage) {
    links.endpoint.get().inspect(|endpoint| endpoint.send(peer, message));
}

fn fail_to_link(links: &RemoteLinks, peer: usize, cause: Error) {
    links.health.fail(cause.within(format_args!("cannot link rank {peer}")));
}

/// A FIFO with channels that are not yet connected.
struct PendingFifo {
    links: Arc<RemoteLinks>,
    net_fifo: Arc<NetFifo>,
    /// By index, each with its attempt to connect once that has begun.
    channels: Vec<(u32, Option<Box<dyn Opening>>)>,
    drain: DrainTimer,
}

impl PendingFifo {
    fn begin(&mut self, handles: Option<&[u8]>) -> Result<()> {
        let (links, FifoKey { peer, class, sending }) = (&self.links, self.net_fifo.key);
        let (net, nic) = (&links.transport.net, links.nic);
        if !sending {
            let mut handles = Vec::new();
            for (_, opening) in &mut self.channels {
                let (listener, handle) =
                    if class == Class::P2p { net.listen_for_p2p(nic) } else { net.listen(nic) }?;
                *opening = Some(listener);
                handles.extend(handle);
            }
            write_to(links, peer, &LinkMessage::Listening(class, handles));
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
            write_to(links, peer, &LinkMessage::Wanted(class));
        }
        Ok(())
    }

    /// Hands the channels that have connected to the proxy.
    fn poll(&mut self) -> Result<()> {
        if self.links.health.has_left() {
            self.give_up();
        }
        let links = &self.links;
        for at in (0..self.channels.len()).rev() {
            let (index, Some(opening)) = &mut self.channels[at] else { continue };
            let Some(connection) = opening.poll()? else { continue };
            let pipe = Pipe::new(connection, self.net_fifo.buffer(*index, &*links.device)?)?;
            let channel = Channel::new(self.net_fifo.clone(), *index, pipe, links.first_sequence);
            proxy_of(&*links.device)?.adopt(links.clone(), channel);
            self.channels.swap_remove(at);
            if self.channels.is_empty() {
                log::info!(Net, "connected {:?}", self.net_fifo.key);
            }
        }
        if self.drain.is_over(links, self.net_fifo.key, false) {
            self.give_up();
        }
        Ok(())
    }

    fn attempt(&mut self, work: impl Fn(&mut Self) -> Result<()>) {
        let (links, mut outcome) = (self.links.clone(), Ok(()));
        let mut run = || outcome = work(self);
        // A plugin may ask the thread's current GPU about the memory that it registers.
        if links.transport.kind == Kind::Plugin {
            links.device.bind_thread(&mut run);
        } else {
            run();
        }
        if let Err(cause) = outcome {
            let peer = self.net_fifo.key.peer;
            match cause.kind() {
                // The fault is on this rank, so the peer must not be blamed.
                ErrorKind::System => fail_to_link(&links, peer, cause),
                _ => links.health.link_failed(peer, cause.within("cannot connect")),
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
    pending: Vec<PendingFifo>,
    /// Handles for FIFOs whose own task is still in the queue.
    early: Vec<(Weak<NetFifo>, Vec<u8>)>,
}

impl Connector {
    fn run(mut self, tasks: &Receiver<ConnectorTask>) {
        let mut last_task = Instant::now();
        loop {
            let pause = (last_task.elapsed() / 8)
                .clamp(Duration::from_micros(50), Duration::from_millis(20));
            let first = match self.pending.is_empty() {
                true => tasks.recv().ok(),
                false => tasks.recv_timeout(pause).ok(),
            };
            for task in first.into_iter().chain(tasks.try_iter()) {
                self.take(task);
                last_task = Instant::now();
            }
            self.pending.iter_mut().for_each(|pending| pending.attempt(PendingFifo::poll));
            self.pending.retain(|pending| !pending.channels.is_empty());
        }
    }

    fn take(&mut self, task: ConnectorTask) {
        match task {
            ConnectorTask::Open(links, net_fifo) => {
                self.early.retain(|early| early.0.strong_count() > 0);
                let early = self.early.extract_if(.., |early| early.0.as_ptr() == &*net_fifo);
                let handles = early.last().map(|early| early.1);
                let channels =
                    (0..net_fifo.geometry.channels).map(|channel| (channel, None)).collect();
                let mut pending =
                    PendingFifo { links, net_fifo, channels, drain: DrainTimer::default() };
                pending.attempt(|pending| pending.begin(handles.as_deref()));
                self.pending.push(pending);
            }
            ConnectorTask::Deliver(links, peer, message) if !links.health.has_left() => {
                let (class, handles) = match message {
                    LinkMessage::Wanted(class) => (class, None),
                    LinkMessage::Listening(class, handles) => (class, Some(handles)),
                };
                match fifo(&links, FifoKey { peer, class, sending: handles.is_some() }) {
                    Ok(net_fifo) => handles.into_iter().for_each(|each| self.dial(&net_fifo, each)),
                    // Handles come only once, so the link could never be made.
                    Err(cause) => fail_to_link(&links, peer, cause),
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
