//! A device's thread that connects, registers and closes, all of which may be slow.
//!
//! The receiver listens and writes its handles to the sender, who connects. A sender that comes
//! first asks for them, so a receiver need not have made any call.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_net::{Handle, Opening};
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::affinity::Affinity;
use super::channel::Channel;
use super::close::close;
use super::drain_timer::DrainTimer;
use super::links::{RemoteLinks, WhenFull};
use super::log_lines;
use super::net_fifo::{FifoKey, NetFifo};
use super::proxy::Proxy;
use super::proxy_waker::ProxyWaker;
use crate::algo::Class;
use crate::control::{self, Handler, Loss};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel_abi::Traffic;
use crate::mem::{gate, reaper};
use crate::os::{self, PerProcess};
use crate::settings::Backend;
use crate::transport::net::plugin::Pipe;

#[derive(Serialize, Deserialize)]
enum LinkMessage {
    Wanted(Class),
    /// A handle for each channel, one after another.
    Listening(Class, Vec<u8>),
}

enum ConnectorTask {
    Open(Arc<RemoteLinks>, Arc<NetFifo>),
    Deliver(Arc<RemoteLinks>, usize, LinkMessage),
    Close(Affinity, Vec<Channel>),
}

#[derive(Clone)]
struct NetThreads {
    connector: Sender<ConnectorTask>,
    proxy: Proxy,
}

/// A plugin has threads of its own: it may wait for a kernel that needs a built-in transport's.
type ThreadKey = (Backend, i32, bool);

static THREADS: PerProcess<Mutex<HashMap<ThreadKey, NetThreads>>> = PerProcess::new();

fn thread_key(device: &dyn Device, affinity: &Affinity) -> ThreadKey {
    (device.info().backend, device.info().ordinal, affinity.may_wait_for_kernels())
}

/// Starts the device's connector and proxy if need be, and returns a new client's waker.
pub fn start(device: &dyn Device, affinity: &Affinity) -> Result<ProxyWaker> {
    let (mut all, key) = (THREADS.get().lock(), thread_key(device, affinity));
    if let Some(threads) = all.get(&key) {
        return Ok(threads.proxy.waker());
    }
    let (connector, tasks) = mpsc::channel();
    affinity.spawn("connector", move || Connector::default().run(&tasks))?;
    let proxy = Proxy::start(affinity, |links, channels| {
        send(links, ConnectorTask::Close(links.affinity.clone(), channels));
    })?;
    Ok(all.entry(key).or_insert(NetThreads { connector, proxy }).proxy.waker())
}

fn threads_of(links: &RemoteLinks) -> Option<NetThreads> {
    THREADS.get().lock().get(&thread_key(&*links.device, &links.affinity)).cloned()
}

fn send(links: &RemoteLinks, task: ConnectorTask) {
    if let Some(threads) = threads_of(links) {
        let _ = threads.connector.send(task);
    }
}

/// Finds a FIFO, or makes it and begins to connect it. That makes the peer open its end too.
pub fn fifo(links: &Arc<RemoteLinks>, key: FifoKey) -> Result<Arc<NetFifo>> {
    if let Some(known) = links.fifos.lock().get(&key) {
        return Ok(known.clone());
    }
    let _turn = links.wants_gpu(key).then(|| links.arena_turn.lock());
    find_or_make(links, key, WhenFull::Grow)?.ok_or_else(|| Error::internal("a link got no memory"))
}

fn find_or_make(
    links: &Arc<RemoteLinks>,
    key: FifoKey,
    when_full: WhenFull,
) -> Result<Option<Arc<NetFifo>>> {
    if let Some(known) = links.fifos.lock().get(&key) {
        return Ok(Some(known.clone()));
    }
    // Made with the list unlocked, since that may take long.
    let Some(fresh) = links.new_fifo(key, when_full)?.map(Arc::new) else { return Ok(None) };
    let known = links.fifos.lock().entry(key).or_insert_with(|| fresh.clone()).clone();
    if Arc::ptr_eq(&known, &fresh) {
        links.log_path(&fresh);
        links.health.follow(key.peer);
        send(links, ConnectorTask::Open(links.clone(), fresh));
    }
    Ok(Some(known))
}

/// Makes the FIFO that a peer asks for. An allocation may wait for a kernel that needs the
/// connector, so that is left to the reaper, or to the rank's own call if it comes first. The
/// peer's call waits meanwhile, so if there is no safe moment soon, the link gets host memory.
fn open_for_peer(links: &Arc<RemoteLinks>, key: FifoKey) -> Result<()> {
    const LONGEST_WAIT: Duration = Duration::from_millis(200);
    let without_growing = move |links: &Arc<RemoteLinks>, when_full| {
        let turn = links.wants_gpu(key).then(|| links.arena_turn.try_lock());
        Ok(!matches!(turn, Some(None)) && find_or_make(links, key, when_full)?.is_some())
    };
    if without_growing(links, WhenFull::Refuse)? {
        return Ok(());
    }
    let (links, asked) = (Arc::downgrade(links), Instant::now());
    reaper::do_later(move || {
        let Some(links) = links.upgrade().filter(|it| !it.health.has_left()) else { return true };
        let mut made = Ok(true);
        if !gate::map_if_safe(|| made = fifo(&links, key).map(|_| true)) {
            let is_overdue = asked.elapsed() > LONGEST_WAIT;
            made = without_growing(
                &links,
                if is_overdue { WhenFull::Stage } else { WhenFull::Refuse },
            );
        }
        made.map_err(|cause| fail_to_link(&links, key.peer, cause)).unwrap_or(true)
    });
    Ok(())
}

impl Handler for RemoteLinks {
    fn receive(&self, from: usize, message: &[u8]) {
        if let (Some(links), Some(message)) = (self.this.upgrade(), control::decode(message))
            && from < self.ranks
        {
            send(self, ConnectorTask::Deliver(links, from, message));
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
        let (net, nic) = (&links.transport.net, links.nic_for(self.net_fifo.key));
        if !sending {
            let mut handles = Vec::new();
            for (_, opening) in &mut self.channels {
                let (listener, handle) = if class.traffic() == Traffic::P2p {
                    net.listen_for_p2p(nic)
                } else {
                    net.listen(nic)
                }?;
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
            let pipe = pipe.with_meter(links.meter(self.net_fifo.key));
            let channel = Channel::new(self.net_fifo.clone(), *index, pipe, links.first_sequence);
            let threads = threads_of(links).ok_or_else(|| Error::internal("there is no proxy"))?;
            threads.proxy.adopt(links.clone(), channel);
            self.channels.swap_remove(at);
            self.net_fifo.set_connecting(self.channels.len());
            if self.channels.is_empty() {
                log_lines::connected(links, &self.net_fifo);
            }
        }
        if self.drain.is_over(links, self.net_fifo.key, false) {
            self.give_up();
        }
        Ok(())
    }

    fn attempt(&mut self, work: impl Fn(&mut Self) -> Result<()>) {
        if let Err(cause) = work(self) {
            let (links, peer) = (&self.links, self.net_fifo.key.peer);
            match cause.kind() {
                // The fault is on this rank, so the peer must not be blamed.
                ErrorKind::System => fail_to_link(links, peer, cause),
                _ => links.health.link_failed(peer, cause.within("cannot connect")),
            }
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.channels.iter().for_each(|(channel, _)| self.net_fifo.give_up(*channel));
        self.net_fifo.set_connecting(0);
        close(&self.links.affinity, self.channels.drain(..).filter_map(|(_, opening)| opening));
    }
}

#[derive(Default)]
struct Connector {
    pending: Vec<PendingFifo>,
    /// Handles for FIFOs that have yet to be made, or whose own task is still in the queue.
    early: Vec<(Weak<RemoteLinks>, FifoKey, Vec<u8>)>,
}

impl Connector {
    fn run(mut self, tasks: &Receiver<ConnectorTask>) {
        let mut last_task = Instant::now();
        loop {
            let pause = (last_task.elapsed() / 8)
                .clamp(Duration::from_micros(50), Duration::from_millis(20));
            let first = match self.pending.is_empty() {
                true => match tasks.recv() {
                    Ok(task) => Some(task),
                    // The proxy could not be started.
                    Err(_) => return,
                },
                false => tasks.recv_timeout(pause).ok(),
            };
            // A vendor's plugin and libibverbs do not raise it themselves.
            os::allow_descriptors();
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
                let early = self.early.extract_if(.., |(owner, key, _)| {
                    owner.as_ptr() == &*links && *key == net_fifo.key
                });
                let handles = early.last().map(|early| early.2);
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
                let key = FifoKey { peer, class, sending: handles.is_some() };
                match open_for_peer(&links, key) {
                    Ok(()) => handles.into_iter().for_each(|each| self.dial(&links, key, each)),
                    // Handles come only once, so the link could never be made.
                    Err(cause) => fail_to_link(&links, peer, cause),
                }
            }
            ConnectorTask::Deliver(..) => {}
            ConnectorTask::Close(affinity, channels) => close(&affinity, channels),
        }
    }

    fn dial(&mut self, links: &Arc<RemoteLinks>, key: FifoKey, handles: Vec<u8>) {
        let is_wanted =
            |it: &&mut PendingFifo| Arc::ptr_eq(&it.links, links) && it.net_fifo.key == key;
        match self.pending.iter_mut().find(is_wanted) {
            Some(pending) => pending.attempt(|pending| pending.begin(Some(&handles))),
            None => self.early.push((Arc::downgrade(links), key, handles)),
        }
    }
}
