//! Links to far ranks. A kernel sees a FIFO like any other, whose far side is a proxy thread that
//! knows nothing of operations: it sends what is posted and receives into what is free. So graphs
//! replay over the network with no help from the host.
//!
//! A link is made on first use and involves its two ranks alone. The caller only allocates its own
//! end; the connector thread does the rest, while the kernel waits as it would for a late peer.

mod connector;
mod drain_timer;
mod gauge;
mod gpu_direct;
mod lane;
mod proxy;
mod strand;
mod transport;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

pub use gpu_direct::try_gpu_direct;
pub use strand::Store;
pub use transport::Transport;

use self::connector::Letter;
use self::gpu_direct::Arena;
use self::proxy::Proxy;
use self::strand::{Key, Strand};
use crate::bootstrap::{self, Ear, Loss, Post, Topic};
use crate::device::Device;
use crate::device::pool::Piece;
use crate::error::Result;
use crate::health::Health;
use crate::log;
use crate::os::Token;
use crate::plan::{Class, Outlook};
use crate::settings::Settings;
use crate::topo::{GpuId, Topology};
use crate::wire::{FarEnd, FarGeometry};

/// With a rank's inboxes, far links take at most this much of its GPU. The rest use host memory.
const DEVICE_BUDGET: u64 = 62 << 20;

/// What the network needs to know of a rank.
pub struct Premises<'a> {
    pub name: Token,
    /// By rank.
    pub addresses: Arc<[bootstrap::Address]>,
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
    pub outlook: &'a Outlook,
    /// Those of the near ranks, by seat.
    pub gpus: Vec<GpuId>,
    pub first_sequence: u64,
    /// Where the far links' memory is kept until the rank's kernels have ended.
    pub store: Arc<Store>,
    /// Takes memory that turned out to be of no use.
    pub give_back: fn(&Arc<dyn Device>, Vec<Arc<Piece>>),
}

/// One rank's far links in one communicator.
pub struct Network {
    transport: Transport,
    nic: usize,
    arena: Option<Arc<Arena>>,
    ranks: usize,
    geometries: [FarGeometry; 3],
    first_sequence: u64,
    device: Arc<dyn Device>,
    health: Arc<Health>,
    post: OnceLock<Post>,
    proxy: Arc<Proxy>,
    strands: Mutex<HashMap<Key, Arc<Strand>>>,
    store: Arc<Store>,
    this: Weak<Self>,
}

impl Network {
    /// Local. All ranks must have done this before any asks for an end.
    pub fn open(
        transport: Transport,
        premises: Premises,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let Premises { name, addresses, device, health, outlook, gpus, store, .. } = premises;
        let (rank, seat) = (outlook.rank, outlook.near.rank as usize);
        let topology = Topology::read(&settings.sysfs_root);
        let nics = transport.net.devices();
        let paths: Vec<_> = nics.iter().map(|nic| nic.pci_path.clone()).collect();
        let nic = topology.nearest_nic(&gpus, seat, &paths);

        let inboxes = outlook.near.inbox_bytes() * u64::from(outlook.near.ranks - 1);
        let inboxes = inboxes.next_multiple_of(super::peer_memory::DEDICATED_BYTES);
        let room = (&*store, DEVICE_BUDGET.saturating_sub(inboxes));
        let distance = topology.distance(&gpus[seat], paths[nic].as_deref());
        let probe = Arena::probe(&transport, nic, &*device, room, distance, settings);
        if probe.is_err() {
            (premises.give_back)(&device, store.take_all());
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
            geometries: outlook.far,
            first_sequence: premises.first_sequence,
            device,
            health,
            post: OnceLock::new(),
            proxy,
            strands: Mutex::default(),
            store,
            this: this.clone(),
        });
        let post = Post::open(name, Topic::Links, rank, addresses, network.this.clone())?;
        network.post.get_or_init(|| post);
        network.health.set_gauge(network.this.clone());
        Ok(network)
    }

    pub fn device_bytes(&self) -> u64 {
        self.arena.as_ref().map_or(0, |arena| arena.bytes)
    }

    /// Never waits for the peer.
    pub fn end(self: &Arc<Self>, peer: usize, class: Class, sending: bool) -> Result<FarEnd> {
        self.strand(Key { peer, class, sending })?.end(&*self.device, &self.store)
    }

    /// Tells the proxy that a kernel is on its way.
    pub fn wake(&self) {
        self.proxy.wake();
    }

    /// Whichever rank needs a strand first makes the other one open its end.
    fn strand(self: &Arc<Self>, key: Key) -> Result<Arc<Strand>> {
        if let Some(strand) = self.strands.lock().get(&key) {
            return Ok(strand.clone());
        }
        // Made with no lock held, since the GPU runtime may take long.
        let fresh = Arc::new(Strand::new(key, self)?);
        let strand = self.strands.lock().entry(key).or_insert_with(|| fresh.clone()).clone();
        if Arc::ptr_eq(&strand, &fresh) {
            self.health.follow(key.peer);
            connector::open(self.clone(), fresh);
        }
        Ok(strand)
    }

    fn write_to(&self, peer: usize, letter: &Letter) {
        self.post.get().into_iter().for_each(|post| post.send(peer, letter));
    }
}

impl Ear for Network {
    fn hear(&self, from: usize, message: &[u8]) {
        if let (Some(network), Some(letter)) = (self.this.upgrade(), bootstrap::decode(message))
            && from < self.ranks
        {
            connector::deliver(network, from, letter);
        }
    }

    /// The rank's health follows every peer that has a strand, and knows more.
    fn lost(&self, _: usize, _: Loss) {}
}
