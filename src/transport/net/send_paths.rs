//! Chooses the memory for sends that leave by another NIC than the rank's own: the rank's GPU, the
//! local GPU near that NIC, or the host.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxccl_net::Detour;

use super::affinity::Affinity;
use super::arena::Arena;
use super::detours;
use super::gpu_direct::{is_near, try_ways};
use super::relay::{self, RELAY_POOL_SLOTS, RelayNeed, RelayShare, RelayShares};
use super::slots::{GpuBlock, NicAccess, PAGE_BYTES, gpu};
use super::transport::NetTransport;
use crate::algo::{Class, Placement};
use crate::control::Tree;
use crate::device::Peering;
use crate::error::{Error, Result};
use crate::kernel_abi::RemoteGeometry;
use crate::log;
use crate::settings::Settings;
use crate::topo::{Distance, GpuId, Topology};
use crate::transport::medium::LinkConfig;
use crate::transport::p2p;

pub enum SendMemory {
    Own,
    Relay(Arc<RelayShare>, NicAccess),
    /// With the cause to warn of, unless the user has asked for this.
    Host(Option<Error>),
}

pub struct SendPath {
    pub nic: usize,
    pub memory: SendMemory,
}

pub struct SendPaths {
    /// By rank.
    detours: Vec<Option<Detour>>,
    /// By NIC.
    paths: BTreeMap<usize, SendPath>,
    _shares: RelayShares,
}

/// What the choice needs to know of a rank.
pub struct Sender<'a> {
    pub transport: &'a NetTransport,
    pub affinity: &'a Affinity,
    /// Absent without GPUDirect.
    pub arena: Option<&'a Arena>,
    pub placement: &'a Placement,
    /// By class.
    pub geometries: &'a [RemoteGeometry],
    pub local: &'a LinkConfig<'a>,
    /// False if it failed for any local link.
    pub has_peer_memory: bool,
    pub settings: &'a Settings,
}

/// The GPUs of a host's ranks and their NICs, by local rank.
struct HostLayout {
    topology: Arc<Topology>,
    gpus: Vec<GpuId>,
    nics: Vec<usize>,
}

/// The local rank to relay through, or else why there is none, unless the user wants none.
type RelayChoice = Result<usize, Option<Error>>;

impl SendPaths {
    /// Collective. `None` on all ranks if none has a choice of NICs.
    pub fn choose(tree: &mut Tree, sender: &Sender) -> Result<Option<Self>> {
        let Sender { transport, placement, local, settings, .. } = *sender;
        let topology = transport.topology(settings);
        let gpus: Vec<_> = local.ends.iter().map(|end| GpuId::of(end.device)).collect();
        let nics = topology.choose_nics(&gpus, transport.net.devices());
        let host = HostLayout { topology, gpus, nics };
        let Some(detours) = detours::find(tree, transport, placement, &host.nics, settings)? else {
            return Ok(None);
        };

        let mut peers_by_nic = BTreeMap::<usize, Vec<usize>>::new();
        for (peer, detour) in detours.iter().enumerate() {
            detour.inspect(|detour| peers_by_nic.entry(detour.device).or_default().push(peer));
        }
        let (mut needs, mut relays) = (vec![RelayNeed::default(); host.gpus.len()], Vec::new());
        for (&nic, peers) in &peers_by_nic {
            let relay = sender.choose_relay(&host, nic);
            relay.iter().for_each(|&owner| sender.add_need(&mut needs[owner], peers));
            let is_needed = peers.iter().any(|&it| detours[it].is_some_and(|it| !it.is_optional));
            relays.extend((is_needed || relay.is_ok()).then_some((nic, relay)));
        }
        let shares = relay::exchange(tree, local, &needs, !settings.pxn_disable)?;
        let path = |(nic, relay)| {
            (nic, SendPath { nic, memory: sender.choose_memory(&host, nic, relay, &shares) })
        };
        let paths = relays.into_iter().map(path).collect();
        Ok(Some(Self { detours, paths, _shares: shares }))
    }

    /// `None` for the rank's own NIC. Where that may work, only a relay is worth leaving it for.
    pub fn to(&self, peer: usize) -> Option<&SendPath> {
        let detour = (*self.detours.get(peer)?)?;
        let is_relay = |path: &SendPath| matches!(path.memory, SendMemory::Relay(..));
        self.paths.get(&detour.device).filter(|path| !detour.is_optional || is_relay(path))
    }
}

impl Sender<'_> {
    fn distance(&self, host: &HostLayout, local_rank: usize, nic: usize) -> Distance {
        host.topology.distance(&host.gpus[local_rank], &self.transport.net.devices()[nic])
    }

    fn choose_relay(&self, host: &HostLayout, nic: usize) -> RelayChoice {
        let (ends, own) = (self.local.ends, self.local.local_rank());
        let distance = |local_rank| self.distance(host, local_rank, nic);
        let is_wanted = !self.settings.pxn_disable && !ends[own].p2p_disable;
        let is_close = distance(own) <= Distance::Pxb && is_near(distance(own), self.settings);
        if self.arena.is_none() || !is_wanted || is_close {
            return Err(None);
        }
        let refusal = |why| Some(Error::device(why));
        let is_nearer = |&peer: &usize| {
            distance(peer) < distance(own) && is_near(distance(peer), self.settings)
        };
        let mut nearer = (0..ends.len()).filter(is_nearer).peekable();
        nearer.peek().ok_or_else(|| refusal("no local rank's GPU is nearer to it"))?;
        // Over PCIe the hop would gain nothing.
        let is_linked = |&peer: &usize| {
            let (a, b) = (&host.gpus[own], &host.gpus[peer]);
            self.has_peer_memory
                && p2p::suits(&ends[own], &ends[peer])
                && [own, peer].iter().all(|&end| ends[end].device.peering != Peering::Pcie)
                && (host.topology.links(a, b) > 0 || host.topology.path(a, b).is_none())
        };
        let best = nearer.filter(is_linked).min_by_key(|&it| (distance(it), host.nics[it] != nic));
        best.ok_or_else(|| refusal("the GPU near it has no peer memory over xGMI or NVLink"))
    }

    fn add_need(&self, need: &mut RelayNeed, peers: &[usize]) {
        let link_bytes = |class: Class| {
            self.geometries[class as usize].link_bytes().next_multiple_of(PAGE_BYTES)
        };
        let pool_bytes = RELAY_POOL_SLOTS * self.geometries[Class::Pooled as usize].slot_bytes;
        let rail = |peer| self.placement.local_rank_of(peer).1;
        let along = peers.iter().filter(|&&peer| rail(peer) == self.local.local_rank()).count();
        // A ring leaves its rail once. The tree needs more where hosts have a rail on unlike NICs.
        let bulk_links = along.clamp(1, self.placement.tree().peers() + 1) as u64;
        need.p2p_bytes += peers.len() as u64 * link_bytes(Class::P2p);
        need.collective_bytes += bulk_links * link_bytes(Class::Bulk);
        need.collective_bytes += u64::from(pool_bytes).next_multiple_of(PAGE_BYTES);
    }

    fn choose_memory(
        &self,
        host: &HostLayout,
        nic: usize,
        relay: RelayChoice,
        shares: &RelayShares,
    ) -> SendMemory {
        let Some(arena) = self.arena else { return SendMemory::Host(None) };
        let (own, name) = (self.local.local_rank(), &self.transport.net.devices()[nic].name);
        let no_relay =
            match relay.and_then(|owner| self.try_relay(nic, owner, shares).map_err(Some)) {
                Ok(memory) => return memory,
                Err(why) => why,
            };
        if let Some(why) = &no_relay {
            let rank = self.local.ends[own].rank;
            log::info!(Init, "rank {rank}: no GPU relays to {name}: {why}");
        }
        let distance = self.distance(host, own, nic);
        if is_near(distance, self.settings) {
            return match self.try_ways(nic, &arena.scratch_page().block, &[arena.access]) {
                Ok(_) => SendMemory::Own,
                Err(why) => SendMemory::Host(Some(why.within(format_args!("it needs {name}")))),
            };
        }
        SendMemory::Host(no_relay.map(|why| {
            Error::device(format!(
                "it needs {name}, which is at {distance}, beyond NCCL_NET_GDR_LEVEL, and no GPU \
                 can relay: {why}; set NCCL_PXN_DISABLE=1 to accept it"
            ))
        }))
    }

    fn try_relay(&self, nic: usize, owner: usize, shares: &RelayShares) -> Result<SendMemory> {
        let end = &self.local.ends[owner];
        let attempt = || {
            let share = shares.shares.get(owner).cloned().flatten();
            let share = share.ok_or_else(|| Error::internal("it set no memory aside"))??;
            let hdp = gpu(self.local.device)?.hdp_register(end.device)?;
            // A dma-buf comes first, since it names the memory whatever process maps it.
            let ways = [true, false].map(|by_dma_buf| NicAccess { by_dma_buf, hdp });
            let access = self.try_ways(nic, &share.block, &ways)?;
            Ok(SendMemory::Relay(share, access))
        };
        attempt().map_err(|why: Error| why.within(format_args!("the GPU of rank {}", end.rank)))
    }

    fn try_ways(&self, nic: usize, block: &GpuBlock, ways: &[NicAccess]) -> Result<NicAccess> {
        try_ways((self.transport, self.affinity), nic, self.local.device, block, ways)
            .map_err(Error::device)
    }
}
