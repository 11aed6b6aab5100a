//! Sets up a rank's remote links, and gives kernels their ends.

use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use super::awaited::AwaitedLinks;
use super::gpu_direct::CrossRail;
use super::links::RemoteLinks;
use super::net_fifo::FifoKey;
use super::plugin::{self, Kind};
use super::transport::NetTransport;
use super::{connector, gpu_direct};
use crate::algo::PlanContext;
use crate::control::{self, ControlEndpoint, Topic};
use crate::error::Result;
use crate::kernel_abi::RemoteEnd;
use crate::log;
use crate::mem::pool::DEDICATED_BYTES;
use crate::mem::{RankMemory, Role, reaper};
use crate::os::Token;
use crate::settings::Settings;
use crate::topo::GpuId;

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
        let NetConfig { name, addresses, context, gpus, first_sequence } = config;
        let (device, health) = (memory.device.clone(), memory.health.clone());
        let (rank, local_rank) = (context.rank, context.local.rank as usize);
        let topology = transport.topology(settings);
        let transport = transport.with_merged_nics(&topology, &gpus);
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
        let cross_rail = probe.as_ref().map_or(CrossRail::default(), |arena| {
            let distance = |other| topology.distance(&gpus[local_rank], &nics[other]);
            CrossRail::probe((&transport, nic), (&*device, arena), distance, rank, settings)
        });
        plugin::warn_if_missing(&*transport.net, rank, settings);

        let proxy = connector::start(&*device, &affinity)?;
        let links = Arc::new_cyclic(|this| Self {
            transport,
            nic,
            affinity,
            arena: probe.ok(),
            arena_turn: Mutex::default(),
            cross_rail,
            placement: context.placement.clone(),
            rank,
            ranks: addresses.len(),
            geometries: context.remote,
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
        Ok(links)
    }

    /// Never waits for the peer. Before the launch, see [`Self::is_connecting`].
    pub fn end(self: &Arc<Self>, key: FifoKey, memory: &RankMemory) -> Result<RemoteEnd> {
        let fifo = connector::fifo(self, key)?;
        if self.affinity.may_wait_for_kernels() {
            self.awaited.add(&fifo);
        }
        fifo.end(memory)
    }
}
