//! Sets up a rank's remote links, and gives kernels their ends.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use super::awaited::AwaitedLinks;
use super::links::RemoteLinks;
use super::log_lines;
use super::net_fifo::{FifoKey, NetFifo, PooledEnd};
use super::plugin::{self, Kind};
use super::send_paths::{SendPaths, Sender};
use super::slots::NicAccess;
use super::transport::NetTransport;
use super::{connector, gpu_direct};
use crate::algo::PlanContext;
use crate::control::{self, ControlEndpoint, Topic, Tree};
use crate::device::Peering;
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, RemoteEnd};
use crate::log;
use crate::mem::pool::DEDICATED_BYTES;
use crate::mem::registry::NetworkUse;
use crate::mem::{RankMemory, Role, reaper};
use crate::os::Token;
use crate::settings::{Backend, Settings};
use crate::topo::GpuId;
use crate::transport::medium::LinkConfig;

/// With a rank's inboxes, the first block for remote links takes this much of its GPU.
const DEVICE_BUDGET: u64 = 62 << 20;

/// What the network needs to know of a rank.
pub struct NetConfig<'a> {
    pub name: Token,
    /// By rank.
    pub addresses: Arc<[control::ServerAddress]>,
    pub context: &'a PlanContext,
    /// Those of the local ranks, by local rank.
    pub gpus: Vec<GpuId>,
    /// Of every rank's device.
    pub ordinals: Vec<i32>,
    pub first_sequence: u64,
}

impl RemoteLinks {
    /// Local. All ranks must have done this before any asks for an end.
    pub fn open(
        transport: NetTransport,
        config: NetConfig,
        memory: &Arc<RankMemory>,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let NetConfig { name, addresses, context, gpus, ordinals, first_sequence } = config;
        let (device, health) = (memory.device.clone(), memory.health.clone());
        let (rank, local_rank) = (context.rank, context.local.rank as usize);
        let topology = transport.topology(settings);
        let nics = transport.net.devices();
        let nic = topology.choose_nics(&gpus, nics)[local_rank];

        let inboxes = context.local.inbox_bytes() * u64::from(context.local.ranks - 1);
        let inboxes = inboxes.next_multiple_of(DEDICATED_BYTES);
        let (mut allocated, room) = (None, DEVICE_BUDGET.saturating_sub(inboxes));
        let distance = topology.distance(&gpus[local_rank], &nics[nic]);
        let affinity = Affinity::new(&device, transport.kind == Kind::Plugin, settings);
        let block = (&mut allocated, room);
        let probe =
            gpu_direct::probe((&transport, &affinity), nic, &*device, block, distance, settings);
        match allocated {
            Some(piece) if probe.is_ok() => _ = memory.keep(Role::Private, piece),
            unused => reaper::give_back(&device, Vec::from_iter(unused)),
        }
        let how = match &probe {
            Ok(arena) => format!("GPUDirect by {}", arena.access.way()),
            Err(reason) => format!("staged through host memory: {reason}"),
        };
        let (net_name, nic_name) = (transport.net.name(), transport.merged_names(nic));
        log::info!(Init, "rank {rank}: network {net_name} on {nic_name}, {how}");
        let refusal_of_other_rails = probe.as_ref().ok().and_then(|arena| {
            gpu_direct::refusal_of_other_rails((&transport, nic), (&*device, arena), rank)
        });
        plugin::warn_if_missing(&*transport.net, rank, settings);

        let proxy = connector::start(&*device, &affinity)?;
        let links = Arc::new_cyclic(|this| Self {
            transport,
            nic,
            affinity,
            arena: probe.ok(),
            arena_turn: Mutex::default(),
            refusal_of_other_rails,
            send_paths: OnceLock::new(),
            placement: context.placement.clone(),
            rank,
            ranks: addresses.len(),
            ordinals,
            geometries: context.remote,
            pools: Mutex::default(),
            buffers: Arc::default(),
            may_register: settings.local_register,
            launches: 0.into(),
            first_sequence,
            device,
            health,
            endpoint: OnceLock::new(),
            proxy,
            fifos: Mutex::default(),
            awaited: AwaitedLinks::new(settings),
            memory: Arc::downgrade(memory),
            this: this.clone(),
        });
        let endpoint =
            ControlEndpoint::open(name, Topic::Links, rank, addresses, links.this.clone())?;
        links.endpoint.get_or_init(|| endpoint);
        links.health.set_flow_source(links.this.clone());
        log_lines::opened(&links, settings);
        Ok(links)
    }

    /// Collective, once the local links are made. `fell_back` says that peer memory failed there.
    pub fn choose_send_paths(
        &self,
        tree: &mut Tree,
        local: &LinkConfig,
        fell_back: bool,
        settings: &Settings,
    ) -> Result<()> {
        let Self { transport, affinity, placement, geometries, .. } = self;
        let (arena, has_peer_memory) = (self.arena.as_ref(), !fell_back);
        let sender = Sender {
            transport,
            affinity,
            arena,
            placement,
            geometries,
            local,
            has_peer_memory,
            settings,
        };
        let Some(paths) = SendPaths::choose(tree, &sender)? else { return Ok(()) };
        self.send_paths.get_or_init(|| paths);
        // A peer that has finished its init may ask for a link.
        tree.barrier()
    }

    /// Never waits for the peer. Before the launch, see [`Self::is_connecting`].
    pub fn end(self: &Arc<Self>, key: FifoKey, memory: &RankMemory) -> Result<RemoteEnd> {
        self.needed(key)?.end(memory)
    }

    pub fn pooled_end(self: &Arc<Self>, key: FifoKey, memory: &RankMemory) -> Result<PooledEnd> {
        self.needed(key)?.pooled_end(memory)
    }

    fn needed(self: &Arc<Self>, key: FifoKey) -> Result<Arc<NetFifo>> {
        let fifo = connector::fifo(self, key)?;
        if self.affinity.may_wait_for_kernels() {
            self.awaited.add(&fifo);
        }
        Ok(fifo)
    }

    /// Lets long sends and receives use the buffer with no staging.
    pub fn register(&self, buffer: &Range<Address>) -> Result<NetworkUse> {
        if !self.may_register {
            return Err(Error::usage("NCCL_LOCAL_REGISTER=0"));
        }
        self.buffers.add(buffer, &*self.device, self.access_to_buffers()?)
    }

    /// How the NIC reaches the application's GPU memory. It fails if no transport may be given any.
    pub(super) fn access_to_buffers(&self) -> Result<Option<NicAccess>> {
        // A plugin lets go of a buffer only when it closes, which may wait for the aborted kernel.
        if self.transport.kind == Kind::Plugin {
            return Err(Error::usage("an abort could not take the buffer back from a net plugin"));
        }
        let info = self.device.info();
        if info.backend == Backend::Hip && info.peering != Peering::Coherent {
            return Err(Error::usage("this GPU's kernels cannot write back its cache for a NIC"));
        }
        Ok(self.arena.as_ref().map(|arena| arena.access))
    }
}
