//! One rank's remote links, as its own threads, the connector and the proxy share them.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use super::arena::Arena;
use super::awaited::AwaitedLinks;
use super::host_block::HostBlock;
use super::net_fifo::{FifoKey, NetFifo, PoolMemory, SlotMemory, SlotPool};
use super::plugin::Kind;
use super::proxy_waker::ProxyWaker;
use super::registered::NetworkBuffers;
use super::relay::RELAY_POOL_SLOTS;
use super::send_paths::{SendMemory, SendPath, SendPaths};
use super::slots::GpuSlots;
use super::transport::NetTransport;
use crate::algo::{ByClass, Class, Placement};
use crate::control::ControlEndpoint;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::health::link_meter::{ConnectionMeter, MeteredLink};
use crate::health::{FlowCounts, FlowSource, Health};
use crate::kernel_abi::{RemoteGeometry, Traffic, remote_control};
use crate::log;
use crate::mem::RankMemory;

/// With 256 KiB each, many times what a 400 Gb/s link holds in a round trip.
const POOL_SLOTS: u32 = 32;

pub struct RemoteLinks {
    pub(super) transport: NetTransport,
    pub(super) nic: usize,
    pub(super) affinity: Affinity,
    pub(super) arena: Option<Arena>,
    /// Held while a FIFO is made from the arena, so that none takes its share twice.
    pub(super) arena_turn: Mutex<()>,
    pub(super) refusal_of_other_rails: Option<Error>,
    /// Unset where no rank has a choice of NICs.
    pub(super) send_paths: OnceLock<SendPaths>,
    pub(super) placement: Arc<Placement>,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// Of every rank's device, for the log.
    pub(super) ordinals: Vec<i32>,
    pub(super) geometries: ByClass<RemoteGeometry>,
    /// By direction: of sends or not.
    pub(super) pools: Mutex<HashMap<(bool, PoolPlace), Arc<SlotPool>>>,
    pub buffers: Arc<NetworkBuffers>,
    pub(super) may_register: bool,
    /// How many eager launches there have been.
    pub(super) launches: AtomicU64,
    pub(super) first_sequence: u64,
    pub(super) device: Arc<dyn Device>,
    pub(super) health: Arc<Health>,
    pub(super) endpoint: OnceLock<ControlEndpoint>,
    pub(super) proxy: ProxyWaker,
    pub(super) fifos: Mutex<HashMap<FifoKey, Arc<NetFifo>>>,
    pub(super) awaited: AwaitedLinks,
    /// Weak, since the proxy holds the links until dropping the memory has ended the rank.
    pub(super) memory: Weak<RankMemory>,
    pub(super) this: Weak<Self>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum PoolPlace {
    Host,
    OwnGpu,
    /// On the GPU that relays to this NIC.
    Relay(usize),
}

/// What to do for a link that finds no room in the GPU memory that the rank has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WhenFull {
    Grow,
    /// Make no FIFO for now.
    Refuse,
    /// Use host memory, with a warning.
    Stage,
}

impl RemoteLinks {
    /// Tells the proxy that a kernel is on its way.
    pub fn wake(&self) {
        self.proxy.wake();
    }

    /// For [`crate::kernel_abi::Task::launch`].
    pub fn next_launch(&self) -> u64 {
        self.launches.load(Relaxed) + 1
    }

    /// Once that launch is enqueued, earlier ones may leave it their wait for these links, of each of
    /// which it uses so many channels.
    pub fn note_launch(&self, sent_on: impl Iterator<Item = (FifoKey, u32)>) {
        let (launch, fifos) = (self.launches.fetch_add(1, Relaxed) + 1, self.fifos.lock());
        for (fifo, channels) in sent_on.filter_map(|it| Some((fifos.get(&it.0)?, it.1))) {
            for channel in 0..channels.min(fifo.geometry.channels) {
                fifo.control(channel)[remote_control::LATEST_LAUNCH].store(launch, Relaxed);
            }
        }
    }

    /// Whether a launch must wait for links that it has asked for.
    pub fn is_connecting(&self) -> bool {
        self.awaited.is_any_connecting(self.rank, &self.health)
    }

    /// `None` for a link on the rank's own NIC.
    fn path_of(&self, key: FifoKey) -> Option<&SendPath> {
        self.send_paths.get().filter(|_| key.sending)?.to(key.peer)
    }

    pub(super) fn nic_for(&self, key: FifoKey) -> usize {
        self.path_of(key).map_or(self.nic, |path| path.nic)
    }

    pub(super) fn meter(&self, key: FifoKey) -> ConnectionMeter {
        let FifoKey { peer, class, sending } = key;
        let port = self.transport.merged_names(self.nic_for(key));
        let follows = (class == Class::Pooled).then_some(Class::P2p as u8);
        self.health.meter(MeteredLink { peer, class: class as u8, sending, port }, follows)
    }

    /// Whether the link's slots should be on a GPU.
    pub(super) fn wants_gpu(&self, key: FifoKey) -> bool {
        let is_staged =
            matches!(self.path_of(key), Some(SendPath { memory: SendMemory::Host(None), .. }));
        // A small message would lose more to the flush than it gains.
        self.arena.is_some() && !is_staged && !matches!(key.class, Class::Small | Class::Rail)
    }

    /// Where the link's slots should be, or why they cannot be on a GPU.
    pub(super) fn place_for(&self, key: FifoKey) -> Result<PoolPlace> {
        let rail = |rank| self.placement.local_rank_of(rank).1;
        let refusal =
            self.refusal_of_other_rails.as_ref().filter(|_| rail(key.peer) != rail(self.rank));
        match (self.path_of(key).map(|path| (&path.memory, path.nic)), refusal) {
            _ if !self.wants_gpu(key) => Ok(PoolPlace::Host),
            (Some((SendMemory::Relay(..), nic)), _) => Ok(PoolPlace::Relay(nic)),
            (Some((SendMemory::Host(why), _)), _) => why.clone().map_or(Ok(PoolPlace::Host), Err),
            (None, Some(why)) => Err(why.clone()),
            (Some((SendMemory::Own, _)), _) | (None, None) => Ok(PoolPlace::OwnGpu),
        }
    }

    /// `None` only with [`WhenFull::Refuse`].
    fn take_on_gpu(
        &self,
        key: FifoKey,
        bytes: u64,
        when_full: WhenFull,
    ) -> Result<Option<GpuSlots>> {
        if let Some(SendPath { memory: SendMemory::Relay(share, access), .. }) = self.path_of(key) {
            return share.take(key.class, bytes, *access).map(Some);
        }
        let (arena, memory) = (self.arena.as_ref().zip(self.memory.upgrade()))
            .ok_or_else(|| Error::internal("the rank has no memory on its GPU"))?;
        match (arena.take(key.class, bytes)?, when_full) {
            (None, WhenFull::Stage) => Err(Error::device(
                "ranks that share a busy process, or one with graphs, cannot allocate for a peer; \
                 make each kind of call once beforehand",
            )),
            (None, WhenFull::Grow) => {
                arena.grow(key.class, bytes, &memory).and_then(|()| arena.take(key.class, bytes))
            }
            (taken, _) => Ok(taken),
        }
    }

    /// The link's slots at `place`, which a pooled link shares with others.
    fn slots_at(
        &self,
        key: FifoKey,
        place: PoolPlace,
        when_full: WhenFull,
    ) -> Result<Option<SlotMemory>> {
        let geometry = self.geometries[key.class as usize];
        if key.class != Class::Pooled {
            return Ok(match place {
                PoolPlace::Host => Some(SlotMemory::Own),
                _ => self.take_on_gpu(key, geometry.link_bytes(), when_full)?.map(SlotMemory::Gpu),
            });
        }
        if let Some(known) = self.pools.lock().get(&(key.sending, place)) {
            return Ok(Some(SlotMemory::Pool(known.clone())));
        }
        let slots = if let PoolPlace::Relay(_) = place { RELAY_POOL_SLOTS } else { POOL_SLOTS };
        let bytes = u64::from(slots * geometry.slot_bytes);
        let memory = match place {
            PoolPlace::Host => {
                Some(PoolMemory::Host(HostBlock::new(bytes, self.memory.upgrade().as_deref())?))
            }
            _ => self.take_on_gpu(key, bytes, when_full)?.map(PoolMemory::Gpu),
        };
        let users_place =
            if self.device.peer_memory().is_some() { PoolPlace::OwnGpu } else { PoolPlace::Host };
        let takes_buffers = place == users_place && self.transport.kind != Kind::Plugin;
        let buffers = takes_buffers.then(|| self.buffers.clone());
        Ok(memory.map(|memory| {
            let (fresh, mut pools) =
                (Arc::new(SlotPool { memory, slots, buffers }), self.pools.lock());
            SlotMemory::Pool(pools.entry((key.sending, place)).or_insert(fresh).clone())
        }))
    }

    pub(super) fn new_fifo(&self, key: FifoKey, when_full: WhenFull) -> Result<Option<NetFifo>> {
        let (geometry, memory) = (self.geometries[key.class as usize], self.memory.upgrade());
        let place = if memory.is_some() { self.place_for(key) } else { Ok(PoolPlace::Host) };
        let slots = match place.clone().and_then(|place| self.slots_at(key, place, when_full)) {
            Err(why) if !matches!(place, Ok(PoolPlace::Host)) => {
                self.warn_of_staging(key, &why);
                self.slots_at(key, PoolPlace::Host, when_full)
            }
            slots => slots,
        };
        let Some(slots) = slots? else { return Ok(None) };
        NetFifo::new(key, geometry, slots, memory.as_deref(), self.first_sequence).map(Some)
    }

    pub(super) fn log_path(&self, fifo: &NetFifo) {
        let Some(path) = self.path_of(fifo.key) else { return };
        let FifoKey { peer, class, .. } = fifo.key;
        let memory = match &path.memory {
            _ if fifo.gpu_slots().is_none() => "host memory".into(),
            SendMemory::Relay(share, access) => format!("{} by {} (PXN)", share.gpu, access.way()),
            _ => "its own GPU".into(),
        };
        let (rank, nic) = (self.rank, &self.transport.net.devices()[path.nic].name);
        log::info!(
            Init,
            "rank {rank}: the {class:?} link to rank {peer} goes through {memory} and {nic}"
        );
    }

    fn warn_of_staging(&self, key: FifoKey, why: &Error) {
        let line = format!(
            "rank {}: a link with rank {} is staged through host memory, which is slower, and \
             later ones may be: {why}",
            self.rank, key.peer
        );
        // An all-to-all brings every rank to the limit at once.
        let is_limit = why.kind() == ErrorKind::InvalidUsage;
        match log::first_time(if is_limit { "p2p links are staged" } else { "links are staged" }) {
            true if is_limit && self.rank != 0 => log::warning!("{line}"),
            true => log::alert!("{line}"),
            false => log::info!(Net, "{line}"),
        }
    }
}

impl FlowSource for RemoteLinks {
    /// How many chunks have crossed the links to one peer.
    fn flow(&self, peer: usize, traffic: Traffic) -> FlowCounts {
        let (fifos, mut flow) = (self.fifos.lock(), FlowCounts::default());
        for class in Class::ALL.into_iter().filter(|class| class.traffic() == traffic) {
            let fifo = |sending| fifos.get(&FifoKey { peer, class, sending });
            let total =
                |sending, word| fifo(sending).map_or(0, |it| it.total(word, self.first_sequence));
            flow.sent = flow.sent.wrapping_add(total(true, remote_control::POSTED));
            let arrived = total(false, remote_control::POSTED);
            let landed = fifo(false).map_or(0, |it| it.total(remote_control::LANDED, 0));
            flow.arrived = flow.arrived.wrapping_add(arrived);
            flow.landed = flow.landed.wrapping_add(landed.max(arrived));
            flow.taken = flow.taken.wrapping_add(total(false, remote_control::FREED));
            flow.is_broken |= fifo(false).is_some_and(|it| it.total(remote_control::BROKEN, 0) > 0);
            flow.receiving |= fifo(false).is_some();
            flow.has_requests |= fifo(false).is_some_and(|it| it.has_requests());
        }
        flow
    }
}
