//! Links to remote ranks. A kernel sees a FIFO like any other, whose remote side is a proxy thread
//! that knows nothing of operations: it sends what is posted and receives into what is free. So
//! graphs replay over the network with no help from the host.
//!
//! A link is made on first use and involves its two ranks alone. The caller only allocates its own
//! end; the connector thread does the rest, while the kernel waits as it would for a late peer.

mod channel;
mod connector;
mod drain_timer;
mod gauge;
mod gpu_direct;
mod net_fifo;
#[allow(unsafe_code)]
pub mod plugin;
mod proxy;
mod transport;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

pub use gpu_direct::try_gpu_direct;
pub use net_fifo::NetMemory;
pub use transport::Transport;

use self::connector::LinkMessage;
use self::gpu_direct::Arena;
use self::net_fifo::{Key, NetFifo};
use self::proxy::Proxy;
use crate::algo::{Class, PlanContext};
use crate::control::{self, ControlEndpoint, Handler, Loss, Topic};
use crate::device::Device;
use crate::device::pool::Piece;
use crate::error::Result;
use crate::health::Health;
use crate::kernel_abi::{RemoteEnd, RemoteGeometry};
use crate::log;
use crate::os::Token;
use crate::settings::Settings;
use crate::topo::{GpuId, Topology};

/// With a rank's inboxes, remote links take at most this much of its GPU. The rest use host memory.
const DEVICE_BUDGET: u64 = 62 << 20;

/// What the network needs to know of a rank.
pub struct NetConfig<'a> {
    pub name: Token,
    /// By rank.
    pub addresses: Arc<[control::ServerAddress]>,
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
    pub context: &'a PlanContext,
    /// Those of the local ranks, by local rank.
    pub gpus: Vec<GpuId>,
    pub first_sequence: u64,
    /// Where the remote links' memory is kept until the rank's kernels have ended.
    pub store: Arc<NetMemory>,
    /// Takes memory that turned out to be of no use.
    pub give_back: fn(&Arc<dyn Device>, Vec<Arc<Piece>>),
}

/// One rank's remote links in one communicator.
pub struct Network {
    transport: Transport,
    nic: usize,
    arena: Option<Arc<Arena>>,
    ranks: usize,
    geometries: [RemoteGeometry; 3],
    first_sequence: u64,
    device: Arc<dyn Device>,
    health: Arc<Health>,
    post: OnceLock<ControlEndpoint>,
    proxy: Arc<Proxy>,
    net_fifos: Mutex<HashMap<Key, Arc<NetFifo>>>,
    store: Arc<NetMemory>,
    this: Weak<Self>,
}

impl Network {
    /// Local. All ranks must have done this before any asks for an end.
    pub fn open(transport: Transport, config: NetConfig, settings: &Settings) -> Result<Arc<Self>> {
        let NetConfig { name, addresses, device, health, context, gpus, store, .. } = config;
        let (rank, local_rank) = (context.rank, context.local.rank as usize);
        let topology = Topology::read(&settings.sysfs_root);
        let nics = transport.net.devices();
        let paths: Vec<_> = nics.iter().map(|nic| nic.pci_path.clone()).collect();
        let nic = topology.nearest_nic(&gpus, local_rank, &paths);

        let inboxes = context.local.inbox_bytes() * u64::from(context.local.ranks - 1);
        let inboxes = inboxes.next_multiple_of(super::p2p::DEDICATED_BYTES);
        let room = (&*store, DEVICE_BUDGET.saturating_sub(inboxes));
        let distance = topology.distance(&gpus[local_rank], paths[nic].as_deref());
        let probe = Arena::probe(&transport, nic, &*device, room, distance, settings);
        if probe.is_err() {
            (config.give_back)(&device, store.take_all());
        }
        let how = match &probe {
            Ok(arena) => format!("GPUDirect by {}", arena.way),
            Err(reason) => format!("staged through host memory: {reason}"),
        };
        log::info!(
            Init,
            "rank {rank}: network {} on {}, {how}",
            transport.net.name(),
            nics[nic].name
        );

        connector::start()?;
        let proxy = Proxy::of(device.info())?;
        let network = Arc::new_cyclic(|this| Self {
            transport,
            nic,
            arena: probe.ok().map(Arc::new),
            ranks: addresses.len(),
            geometries: context.remote,
            first_sequence: config.first_sequence,
            device,
            health,
            post: OnceLock::new(),
            proxy,
            net_fifos: Mutex::default(),
            store,
            this: this.clone(),
        });
        let post =
            ControlEndpoint::open(name, Topic::Links, rank, addresses, network.this.clone())?;
        network.post.get_or_init(|| post);
        network.health.set_gauge(network.this.clone());
        Ok(network)
    }

    pub fn device_bytes(&self) -> u64 {
        self.arena.as_ref().map_or(0, |arena| arena.bytes)
    }

    /// Never waits for the peer.
    pub fn end(self: &Arc<Self>, peer: usize, class: Class, sending: bool) -> Result<RemoteEnd> {
        self.net_fifo(Key { peer, class, sending })?.end(&*self.device, &self.store)
    }

    /// Tells the proxy that a kernel is on its way.
    pub fn wake(&self) {
        self.proxy.wake();
    }

    /// Whichever rank needs a network FIFO first makes the other one open its end.
    fn net_fifo(self: &Arc<Self>, key: Key) -> Result<Arc<NetFifo>> {
        if let Some(net_fifo) = self.net_fifos.lock().get(&key) {
            return Ok(net_fifo.clone());
        }
        // Made with no lock held, since the GPU runtime may take long.
        let fresh = Arc::new(NetFifo::new(key, self)?);
        let net_fifo = self.net_fifos.lock().entry(key).or_insert_with(|| fresh.clone()).clone();
        if Arc::ptr_eq(&net_fifo, &fresh) {
            self.health.follow(key.peer);
            connector::open(self.clone(), fresh);
        }
        Ok(net_fifo)
    }

    fn write_to(&self, peer: usize, letter: &LinkMessage) {
        self.post.get().into_iter().for_each(|post| post.send(peer, letter));
    }
}

impl Handler for Network {
    fn hear(&self, from: usize, message: &[u8]) {
        if let (Some(network), Some(letter)) = (self.this.upgrade(), control::decode(message))
            && from < self.ranks
        {
            connector::deliver(network, from, letter);
        }
    }

    /// The rank's health follows every peer that has a network FIFO, and knows more.
    fn lost(&self, _: usize, _: Loss) {}
}
