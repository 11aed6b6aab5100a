//! One rank's remote links, as its own threads, the connector and the proxy share them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use super::arena::Arena;
use super::awaited::AwaitedLinks;
use super::net_fifo::{FifoKey, NetFifo};
use super::proxy_waker::ProxyWaker;
use super::send_paths::{SendMemory, SendPath, SendPaths};
use super::slots::GpuSlots;
use super::transport::NetTransport;
use crate::algo::{Class, Placement};
use crate::control::ControlEndpoint;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::health::{FlowCounts, FlowSource, Health};
use crate::kernel_abi::{RemoteGeometry, Traffic, remote_control};
use crate::log;
use crate::mem::RankMemory;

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
    /// By class.
    pub(super) geometries: [RemoteGeometry; 3],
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

    /// Whether the link's slots should be on a GPU.
    pub(super) fn wants_gpu(&self, key: FifoKey) -> bool {
        let is_staged =
            matches!(self.path_of(key), Some(SendPath { memory: SendMemory::Host(None), .. }));
        // A small message would lose more to the flush than it gains.
        self.arena.is_some() && !is_staged && key.class != Class::Small
    }

    pub(super) fn new_fifo(&self, key: FifoKey, when_full: WhenFull) -> Result<Option<NetFifo>> {
        let (geometry, memory) = (self.geometries[key.class as usize], self.memory.upgrade());
        let bytes = u64::from(geometry.channels) * geometry.channel_bytes();
        let (arena, path) =
            (self.arena.as_ref().filter(|_| self.wants_gpu(key)), self.path_of(key));
        let mut slots: Option<GpuSlots> = None;
        if let Some((arena, memory)) = arena.zip(memory.as_deref()) {
            let rail = |rank| self.placement.local_rank_of(rank).1;
            let refusal =
                self.refusal_of_other_rails.as_ref().filter(|_| rail(key.peer) != rail(self.rank));
            let taken = match (path.map(|path| &path.memory), refusal) {
                (Some(SendMemory::Relay(share, access)), _) => {
                    share.take(key.class, bytes, *access).map(Some)
                }
                (Some(SendMemory::Host(why)), _) => why.clone().map_or(Ok(None), Err),
                (None, Some(why)) => Err(why.clone()),
                (Some(SendMemory::Own), _) | (None, None) => match arena.take(key.class, bytes) {
                    Ok(None) if when_full == WhenFull::Refuse => return Ok(None),
                    Ok(None) if when_full == WhenFull::Stage => Err(Error::device(
                        "ranks that share a busy process, or one with graphs, cannot allocate for \
                         a peer; make each kind of call once beforehand",
                    )),
                    Ok(None) => arena
                        .grow(key.class, bytes, memory)
                        .and_then(|()| arena.take(key.class, bytes)),
                    taken => taken,
                },
            };
            slots = taken.inspect_err(|why| self.warn_of_staging(key, why)).ok().flatten();
        }
        path.inspect(|path| self.note_path(key, path, slots.is_some()));
        NetFifo::new(key, geometry, slots, memory.as_deref(), self.first_sequence).map(Some)
    }

    fn note_path(&self, FifoKey { peer, class, .. }: FifoKey, path: &SendPath, is_on_gpu: bool) {
        let memory = match &path.memory {
            _ if !is_on_gpu => "host memory".into(),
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
        let classes: &[Class] = match traffic {
            Traffic::Collectives => &[Class::Small, Class::Bulk],
            Traffic::P2p => &[Class::P2p],
        };
        let (fifos, mut flow) = (self.fifos.lock(), FlowCounts::default());
        for &class in classes {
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
        }
        flow
    }
}
