//! What a rank's calls see of its puts. The proxy starts when one of them, or a peer, first needs it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::context::PutContext;
use super::operation::PutClient;
use super::proxy::{self, PutCommand};
use crate::control::{self, ControlEndpoint, Handler, Loss, ServerAddress, Topic};
use crate::error::{Error, Result};
use crate::health::Caller;
use crate::kernel_abi::Address;
use crate::log;
use crate::mem::{NicView, RankMemory, Share, WindowTable};
use crate::os::Token;
use crate::settings::Settings;
use crate::transport::net::affinity::Affinity;
use crate::transport::net::links::RemoteLinks;
use crate::transport::net::plugin::NetBuffer;
use crate::transport::net::registered::nic_buffer;

/// Abort must return within a second.
const LONGEST_CLOSE: Duration = Duration::from_millis(400);
const PAUSE: Duration = Duration::from_micros(100);

pub struct Puts {
    context: Arc<PutContext>,
    proxy: OnceLock<Result<(Sender<PutCommand>, JoinHandle<()>)>>,
    /// Where kernels see the status pages of local peers, by rank.
    pages: Mutex<HashMap<usize, Address>>,
}

impl Puts {
    /// Local. All ranks must have done this before any puts.
    pub fn open(
        name: Token,
        addresses: Arc<[ServerAddress]>,
        memory: &RankMemory,
        windows: Arc<WindowTable>,
        network: Option<Arc<RemoteLinks>>,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let context = Arc::new(PutContext {
            device: memory.device.clone(),
            health: memory.health.clone(),
            windows,
            network,
            settings: settings.clone(),
            endpoint: OnceLock::new(),
            tcp: OnceLock::new(),
            staging: Mutex::default(),
            links: Mutex::default(),
            idle_passes: 0.into(),
        });
        let puts = Arc::new(Self { context, proxy: OnceLock::new(), pages: Mutex::default() });
        let (rank, handler) = (memory.health.rank, Arc::downgrade(&puts));
        let endpoint = ControlEndpoint::open(name, Topic::Puts, rank, addresses, handler)?;
        puts.context.endpoint.get_or_init(|| endpoint);
        Ok(puts)
    }

    fn send(&self, command: PutCommand) -> Result<()> {
        let start = || {
            let (context, (sender, commands)) = (self.context.clone(), mpsc::channel());
            let affinity = match &context.network {
                Some(links) => links.affinity.clone(),
                None => Affinity::new(&context.device, false, &context.settings),
            };
            Ok((sender, affinity.spawn("puts", move || proxy::run(&context, &commands))?))
        };
        let (commands, thread) = self.proxy.get_or_init(start).as_ref().map_err(Error::clone)?;
        // A proxy that has ended belongs to a rank that has left, and its calls say so.
        let _ = commands.send(command);
        thread.thread().unpark();
        Ok(())
    }

    /// Wakes the proxy, and returns whether there is one.
    fn wake(&self) -> bool {
        let thread = self.proxy.get().and_then(|it| it.as_ref().ok()).map(|it| &it.1);
        thread.filter(|it| !it.is_finished()).inspect(|it| it.thread().unpark()).is_some()
    }

    /// Just before a kernel of one-sided calls is launched.
    pub fn note_launch(&self) {
        self.context.windows.note_call();
        self.wake();
    }

    pub fn add_client(&self, client: Box<dyn PutClient>) -> Result<()> {
        self.send(PutCommand::Client(client))
    }

    /// Where kernels see the status page of a local peer.
    pub fn page_of(&self, peer: usize, memory: &RankMemory) -> Result<Address> {
        Ok(*match self.pages.lock().entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let page = self.context.health.page_of(peer);
                place.insert(memory.attach_page(page.ok_or_else(|| Error::internal("no page"))?)?)
            }
        })
    }

    /// Offers a window to the transport. `start` is in a mapping that lasts as long as `share`.
    pub fn expose(&self, buffer: &Range<Address>, start: Address, share: Share) -> Option<NicView> {
        let PutContext { device, network, health, .. } = &*self.context;
        if device.peer_memory().is_none() {
            let bytes = (buffer.end - buffer.start) as usize;
            return Some(Arc::new(NetBuffer::applications(Arc::new(share), start, bytes)));
        }
        let exposed = network.as_ref()?.access_to_buffers();
        let exposed = exposed.and_then(|access| nic_buffer(buffer, &**device, access));
        let explain = |why: &Error| {
            log::info!(Reg, "rank {}: puts on {:#x} are staged: {why}", health.rank, buffer.start)
        };
        Some(Arc::new(exposed.inspect_err(explain).ok()?.0))
    }

    /// Whether a link with `peer` could not be made beside a running kernel.
    fn connects_early(&self, peer: usize) -> bool {
        self.context.network_to(peer).is_some_and(|links| links.affinity.may_wait_for_kernels())
    }

    /// Does now what may wait for running kernels: pins the staging memory, and connects a plugin.
    pub fn prepare(&self, memory: &RankMemory) -> Result<()> {
        if memory.launches.is_some() {
            let (block, _turn) = (self.context.staging(Some(memory))?, self.pages.lock());
            block.address(memory)?;
        }
        let peers = (0..self.context.health.signals.ranks).filter(|&it| self.connects_early(it));
        self.link(peers.flat_map(|peer| [(peer, false), (peer, true)]))
    }

    /// Has these links made, each with a peer and for sending or not. It waits only for a plugin.
    pub fn link(&self, links: impl Iterator<Item = (usize, bool)> + Clone) -> Result<()> {
        let PutContext { health, links: known, .. } = &*self.context;
        for (peer, sending) in links.clone() {
            let mut is_new = false;
            known.lock().entry((peer, sending)).or_insert_with(|| {
                is_new = true;
                false
            });
            if is_new {
                self.send(PutCommand::Link(peer, sending))
                    .inspect_err(|why| health.fail(why.clone()))?;
            }
        }
        for link in links.filter(|&(peer, _)| self.connects_early(peer)) {
            while known.lock().get(&link) == Some(&false) && !health.has_left() {
                health.note_caller(Caller::Connecting);
                thread::sleep(PAUSE);
                health.note_caller(Caller::Outside);
            }
        }
        Ok(())
    }

    /// Waits until all that the clients have posted so far is sent, or has failed.
    pub fn drain(&self) {
        let passes = || self.context.idle_passes.load(Acquire);
        // The pass that is under way may have looked too early.
        let enough = passes() + 2;
        while passes() < enough && !self.context.health.has_left() && self.wake() {
            thread::sleep(PAUSE);
        }
    }

    /// For a rank that has left. Waits until neither its proxy nor a peer touches its windows.
    pub fn close(&self) {
        let (health, start) = (&self.context.health, Instant::now());
        while (self.wake() || health.writer().is_some()) && start.elapsed() < LONGEST_CLOSE {
            thread::sleep(PAUSE);
        }
        let culprit = match health.writer() {
            Some((peer, true)) => format!("{} is paused inside a put", health.who(peer)),
            _ if self.wake() => "its proxy is held up by the GPU's runtime or a plugin".into(),
            _ => return,
        };
        log::alert!(
            "rank {} has left its communicator while {culprit}, so part of a put may still land; \
             free the windows' buffers instead of reusing them",
            health.rank
        );
    }
}

impl Handler for Puts {
    fn receive(&self, from: usize, message: &[u8]) {
        let health = &self.context.health;
        if let Some(message) = control::decode(message)
            && from < health.signals.ranks
            && !health.has_left()
            && let Err(why) = self.send(PutCommand::Message(from, message))
        {
            health.fail(why);
        }
    }

    /// The watchdog follows every peer that has a link, and reports its loss.
    fn lost(&self, _: usize, _: Loss) {}
}
