//! What a rank's calls see of its puts. The proxy starts when one of them, or a peer, first needs it.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::context::PutContext;
use super::copier::Copier;
use super::operation::PutClient;
use super::proxy::{self, PutCommand};
use crate::control::{self, ControlEndpoint, Handler, Loss, ServerAddress, Topic};
use crate::error::{Error, Result};
use crate::health::{Caller, SignalArea};
use crate::kernel_abi::{Address, Geometry, OneSidedArguments};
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
/// A GPU that has seen this rank trusts that for a millisecond. See `exec/one_sided.h`.
const LONGEST_TRUST: Duration = Duration::from_millis(10);
const PAUSE: Duration = Duration::from_micros(100);

/// What every kernel of one-sided calls needs to know of its rank.
pub struct PutPlaces {
    pub device_comm: Address,
    /// Zeroed, and of [`SignalArea::device_bytes`].
    pub state: Address,
    pub status_page: Address,
    pub geometry: Geometry,
}

impl PutPlaces {
    fn arguments(self, memory: &RankMemory) -> OneSidedArguments {
        let Self { device_comm, state, status_page, geometry } = self;
        let clock_khz = memory.launches.as_ref().map(|_| memory.device.info().clock_khz);
        OneSidedArguments {
            device_comm,
            state,
            status: status_page,
            page: status_page + 8 * SignalArea::PAGE as u64,
            left: status_page + 8 * SignalArea::LEFT as u64,
            number: 0,
            ticks_a_millisecond: clock_khz.unwrap_or(0),
            geometry,
            blocks: 1,
            piece_bytes: 0,
            serves: 0,
            waits: 0,
            direct_puts: 0,
            proxied_puts: 0,
            ops: Default::default(),
        }
    }
}

pub struct Puts {
    context: Arc<PutContext>,
    proxy: OnceLock<Result<(Sender<PutCommand>, JoinHandle<()>)>>,
    /// Held while the staging memory is pinned.
    pinning: Mutex<()>,
}

impl Puts {
    /// Local. All ranks must have done this before any puts.
    pub fn open(
        (name, addresses): (Token, Arc<[ServerAddress]>),
        memory: &RankMemory,
        places: PutPlaces,
        windows: Arc<WindowTable>,
        network: Option<Arc<RemoteLinks>>,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let (device, health) = (memory.device.clone(), memory.health.clone());
        let context = Arc::new(PutContext {
            copier: Copier::new(device.clone(), health.clone(), places.arguments(memory)),
            device,
            health,
            windows,
            network,
            settings: settings.clone(),
            endpoint: OnceLock::new(),
            tcp: OnceLock::new(),
            staging: Mutex::default(),
            links: Mutex::default(),
            idle_passes: 0.into(),
        });
        let puts = Arc::new(Self { context, proxy: OnceLock::new(), pinning: Mutex::default() });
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

    /// Those of a kernel with no operations.
    pub fn arguments(&self) -> &OneSidedArguments {
        &self.context.copier.arguments
    }

    /// Whether the proxy may ask kernels for copies.
    pub fn stages(&self) -> bool {
        self.context.copier.staging.get().is_some()
    }

    pub fn windows(&self) -> &WindowTable {
        &self.context.windows
    }

    /// Just before the launch of calls that involve the proxy. Returns its number.
    pub fn note_launch(&self, is_captured: bool) -> u64 {
        self.wake();
        self.context.windows.note_launch(is_captured)
    }

    /// For the puts of the application's own kernels.
    pub fn add_client(&self, client: Box<dyn PutClient>) -> Result<()> {
        self.context.copier.uses_runtime.get_or_init(|| ());
        self.send(PutCommand::Client(client))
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
            let (block, _turn) = (self.context.staging(Some(memory))?, self.pinning.lock());
            let address = block.address(memory)?;
            self.context.copier.staging.get_or_init(|| address);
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
        if health.has_writers() && self.arguments().ticks_a_millisecond > 0 {
            thread::sleep(LONGEST_TRUST);
        }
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
