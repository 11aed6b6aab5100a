//! A connected rank: all that its kernels need. Live graphs hold it too, so it may outlast its
//! communicator.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use zerocopy::IntoBytes;

use super::agree::{self, Agreement, Profile};
use super::lending::RegCache;
use super::order::Order;
use super::reaper;
use super::resources::CommResources;
use super::staging::IdleStaging;
use super::transfer_fifos::{Location, TransferFifos, Unmatched};
use crate::algo::{self, Class, Fabric, Placement, PlanContext, SMALL_SLOT_BYTES};
use crate::control::Tree;
use crate::device::Device;
use crate::device::pool::{self, Kind};
use crate::error::{Error, Result};
use crate::health::{Health, Membership, PAGE_BYTES};
use crate::kernel_abi::{self, Address, Link, RemoteEnd};
use crate::log;
use crate::settings::{Backend, Settings};
use crate::topo::{GpuId, Topology};
use crate::transport::{self, End, LinkConfig, NetConfig, Network, Transport};

/// Enough for some 1,500 collectives, so that launches hardly ever allocate.
const FIRST_SPILL_WORDS: usize = 16 << 10;
const TALLIES_AT: u64 = size_of::<kernel_abi::DeviceComm>() as u64;
const COUNTERS_AT: u64 = TALLIES_AT + 8 * kernel_abi::TALLY_WORDS as u64;

pub struct Engine {
    pub device: Arc<dyn Device>,
    pub agreement: Agreement,
    /// By rank.
    pub profiles: Vec<Profile>,
    pub health: Arc<Health>,
    /// Absent on one host.
    pub network: Option<Arc<Network>>,
    /// Absent where every call is staged.
    pub reg_cache: Option<Arc<RegCache>>,
    status: Address,
    pub device_comm: Address,
    /// Absent where launches finish before they return.
    pub order: Option<Order>,
    /// Where descriptors go that do not fit in a kernel's arguments, and how many words fit there.
    spill: Mutex<(Address, usize)>,
    pub(super) staging: Arc<IdleStaging>,
    local_links: Mutex<LocalLinks>,
    resources: Mutex<CommResources>,
}

enum LocalLinks {
    /// By local rank.
    Up(Vec<Link>),
    /// With what they held.
    Down(TransferFifos),
}

impl Engine {
    /// Collective.
    pub fn connect(
        tree: &mut Tree,
        device: Arc<dyn Device>,
        profile: Profile,
        settings: &Settings,
    ) -> Result<Self> {
        // Before the gathering, after which the peers' part in this is done too.
        reaper::retire_now();
        let profiles = tree.all_gather(profile)?;
        let (placement, only_pcie) = place(tree, &profiles, settings)?;
        let transport = placement.spans_hosts().then(|| Transport::agree(tree, &device, settings));
        let transport = transport.transpose()?;
        let most_channels = transport.as_ref().map(Transport::most_channels);
        let mut agreement = agree::agree(tree.rank, &profiles, placement, most_channels)?;
        if only_pcie {
            agreement.context.choices.fabric = Fabric::Pcie;
        }
        let (name, first_sequence) = (agreement.name, agreement.first_sequence);
        let addresses: Arc<[_]> = profiles.iter().map(|profile| profile.address).collect();
        let local: Vec<usize> =
            agreement.context.ranks_on_host().iter().map(|&r| r.into()).collect();
        let gpus: Vec<_> = local.iter().map(|&rank| GpuId::of(&profiles[rank].device)).collect();
        let (status, file) =
            pool::shared_host(&*device, Kind::StatusPage, "oxccl-status", PAGE_BYTES)?;
        let page = (status.mapping.clone().ok_or_else(|| Error::internal("no page"))?, file);
        let membership =
            Membership { name, addresses: addresses.clone(), local, first_sequence, page };
        let health = match Health::connect(tree, membership, settings) {
            Ok(health) => health,
            Err(error) => {
                // Peers may have mapped the page, and will not say when they are done with it.
                reaper::release_later(Vec::from_iter(Arc::into_inner(status).map(|it| it.region)));
                return Err(error);
            }
        };
        let has_gpus = profiles.iter().any(|profile| profile.device.backend != Backend::Host);
        let mut resources = CommResources::new(device.clone(), health.clone(), has_gpus);
        let status = resources.status_page.insert(status).address();
        let order = device.streams().map(Order::new).transpose()?;
        resources.events = order.as_ref().map(Order::events);

        let (device_comm, spill) =
            furnish(&*device, &mut resources, &mut agreement.context, first_sequence)?;
        let reg_cache = algo::allows_lending(&agreement.context)
            .then(|| RegCache::open(name, tree.rank, addresses.clone(), resources.borrowed.clone()))
            .transpose()?;
        let network = transport.map(|transport| {
            let (device, health, context) = (device.clone(), health.clone(), &agreement.context);
            let (store, give_back) = (resources.holdings.network.clone(), reaper::give_back);
            let config = NetConfig {
                name,
                addresses,
                device,
                health,
                context,
                gpus,
                first_sequence,
                store,
                give_back,
            };
            Network::open(transport, config, settings)
        });
        let network = network.transpose()?;
        log::info!(Init, "communicator {:#x} has {:?}", name.short(), agreement.context.local);

        let staging = resources.staging.clone();
        let (spill, resources) = (Mutex::new((spill, FIRST_SPILL_WORDS)), Mutex::new(resources));
        let engine = Self {
            device,
            agreement,
            profiles,
            health,
            network,
            reg_cache,
            status,
            device_comm,
            order,
            spill,
            staging,
            local_links: Mutex::new(LocalLinks::Down(TransferFifos::default())),
            resources,
        };
        engine.link(tree).map(|()| engine)
    }

    pub fn rank(&self) -> usize {
        self.agreement.context.rank
    }

    /// Collective. Makes the local links, with the sends that a suspension found in them.
    pub fn link(&self, tree: &mut Tree) -> Result<()> {
        let Agreement { context, first_sequence, .. } = &self.agreement;
        let end = |&rank: &u16| {
            let rank = usize::from(rank);
            let Profile { address, device, p2p_disable, shm_disable, .. } = &self.profiles[rank];
            End { rank, address, device, p2p_disable: *p2p_disable, shm_disable: *shm_disable }
        };
        let ends: Vec<_> = context.ranks_on_host().iter().map(end).collect();
        let link_config =
            LinkConfig { device: &*self.device, geometry: context.local, ends: &ends };
        let mut resources = self.resources.lock();
        resources.holdings.device_bytes = 0;
        let links = transport::connect(tree, &link_config, &mut resources.holdings)?;
        drop(resources);
        self.write_device_comm(0, links)?;
        if *first_sequence != 0 {
            self.start_fifos_at(*first_sequence, &links)?;
        }
        if let LocalLinks::Down(saved) = &*self.local_links.lock() {
            saved.restore(&self.location(&links), *first_sequence)?;
        }
        tree.barrier()?;
        *self.local_links.lock() = LocalLinks::Up(links[..ends.len()].to_vec());
        Ok(())
    }

    fn location<'a>(&'a self, links: &'a [Link]) -> Location<'a> {
        let (device, geometry) = (&*self.device, &self.agreement.context.local);
        Location { device, geometry, counters: self.device_comm + COUNTERS_AT, links }
    }

    /// With no kernel running on any rank.
    pub fn save_transfers(&self) -> Result<TransferFifos> {
        match &*self.local_links.lock() {
            LocalLinks::Up(links) => TransferFifos::save(&self.location(links)),
            LocalLinks::Down(_) => Err(Error::usage("the communicator was suspended already")),
        }
    }

    /// The local peers with which some send has yet to be received. This rank must be idle.
    pub fn unmatched_transfers(&self) -> Result<Vec<Unmatched>> {
        let ranks = self.agreement.context.ranks_on_host();
        Ok(match &*self.local_links.lock() {
            LocalLinks::Up(links) => {
                TransferFifos::read_counters(&self.location(links))?.unmatched(ranks)
            }
            LocalLinks::Down(saved) => saved.unmatched(ranks),
        })
    }

    /// False if the links have shown that the GPUs cannot use each other's memory.
    pub fn may_lend(&self) -> bool {
        !self.resources.lock().holdings.fell_back
    }

    /// One direction of a remote link, which is made on first use.
    pub fn remote_end(&self, peer: usize, class: Class, sending: bool) -> Result<RemoteEnd> {
        let network =
            self.network.as_ref().ok_or_else(|| Error::internal("there is no network"))?;
        network.end(peer, class, sending)
    }

    /// Collective, with no kernel running on any rank. The memory is free when this returns.
    pub fn unlink(&self, tree: &mut Tree, transfers: TransferFifos) -> Result<()> {
        *self.local_links.lock() = LocalLinks::Down(transfers);
        self.write_device_comm(
            kernel_abi::status::SUSPENDED,
            [Link::default(); kernel_abi::MAX_LINKS],
        )?;
        self.resources.lock().holdings.imported.clear();
        tree.barrier()?;
        let mut inboxes = std::mem::take(&mut self.resources.lock().holdings.inboxes);
        // The rest came from the pool, and a rank of an earlier communicator still maps them.
        inboxes.retain(|piece| !piece.is_unmapped());
        reaper::give_back(&self.device, inboxes);
        Ok(())
    }

    fn write_device_comm(&self, halted: u64, links: [Link; kernel_abi::MAX_LINKS]) -> Result<()> {
        let device_comm = kernel_abi::DeviceComm { status: self.status, halted, links };
        let mut words = [0; size_of::<kernel_abi::DeviceComm>() / 8];
        words.as_mut_bytes().copy_from_slice(device_comm.as_bytes());
        self.device.write(self.device_comm, &words)?;
        let Agreement { context, first_sequence, .. } = &self.agreement;
        let counters = vec![*first_sequence; context.local.counter_words()];
        self.device.write(self.device_comm + COUNTERS_AT, &counters)
    }

    /// The device memory of the links, and that of the rest.
    pub fn device_bytes(&self) -> (u64, u64) {
        let resources = self.resources.lock();
        let remote = self.network.as_ref().map_or(0, |network| network.device_bytes());
        (resources.holdings.device_bytes, resources.kept_bytes() + remote)
    }

    fn start_fifos_at(&self, first: u64, links: &[Link]) -> Result<()> {
        let geometry = &self.agreement.context.local;
        let mut control = [0; 2 * kernel_abi::CONTROL_BYTES as usize / 8];
        for at in kernel_abi::CONTROL_COUNTERS_AT {
            control[at as usize / 8] = first;
            control[(kernel_abi::CONTROL_BYTES + at) as usize / 8] = first;
        }
        for link in links.iter().filter(|link| link.inbox != 0) {
            for channel in 0..u64::from(geometry.channels) {
                self.device.write(link.inbox + channel * geometry.channel_bytes(), &control)?;
            }
        }
        Ok(())
    }

    /// Room for one launch's descriptors. Launches are serialised, so one area serves them all.
    /// An outgrown area stays, because graphs may still use it.
    pub fn spill_area(&self, words: usize) -> Result<Address> {
        let mut spill = self.spill.lock();
        if spill.1 < words {
            let words = words.next_power_of_two();
            let piece = pool::plain(&*self.device, 8 * words as u64)?;
            *spill = (self.resources.lock().keep(piece), words);
        }
        Ok(spill.0)
    }

    /// Whether every launch so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        match (&self.order, self.device.streams()) {
            (Some(order), Some(streams)) => order.events().have_passed(streams),
            _ => Ok(true),
        }
    }
}

/// Collective. Ranks may see different parts of sysfs, so all take the word of rank 0: the
/// rings, and whether it knows that no two of the GPUs have a link of their own.
fn place(tree: &mut Tree, profiles: &[Profile], settings: &Settings) -> Result<(Placement, bool)> {
    let placement = agree::place(profiles);
    let all_amd = profiles.iter().all(|profile| profile.device.backend == Backend::Hip);
    if placement.spans_hosts() || !all_amd || profiles.len() == 1 {
        return Ok((placement, false));
    }
    let gpus: Vec<_> = profiles.iter().map(|profile| GpuId::of(&profile.device)).collect();
    let own = (tree.rank == 0).then(|| {
        let topology = Topology::read(&settings.sysfs_root);
        let mut pairs = gpus.iter().flat_map(|a| gpus.iter().map(move |b| (a, b)));
        let is_known = gpus[0] != gpus[1] && topology.route(&gpus[0], &gpus[1]).is_some();
        (topology.rings(&gpus), is_known && pairs.all(|(a, b)| topology.links(a, b) == 0))
    });
    let (rings, only_pcie) = tree.all_gather(own)?.swap_remove(0).unwrap_or_default();
    if !rings.is_empty() && tree.rank == 0 {
        log::info!(Init, "the GPUs are no full mesh, so large calls take the rings {rings:?}");
    }
    Ok((placement.with_rings(&rings), only_pcie))
}

/// Allocates the rank's device communicator, and after it what routes read and the first spill
/// area. Returns the addresses of the device communicator and of that area.
fn furnish(
    device: &dyn Device,
    resources: &mut CommResources,
    context: &mut PlanContext,
    first_sequence: u64,
) -> Result<(Address, Address)> {
    let rings = context.placement.rings().concat();
    let mut ring_words = vec![0; rings.len().div_ceil(4)];
    ring_words.as_mut_bytes()[..2 * rings.len()].copy_from_slice(rings.as_bytes());
    let rings_at = COUNTERS_AT + 8 * context.local.counter_words() as u64;
    let scratch_at = (rings_at + size_of_val(&ring_words[..]) as u64).next_multiple_of(128);
    let spill_at = scratch_at + u64::from(SMALL_SLOT_BYTES);
    let bytes = spill_at + 8 * FIRST_SPILL_WORDS as u64;
    let device_comm = resources.keep(pool::coherent(device, bytes)?);
    device.write(device_comm + TALLIES_AT, &[first_sequence; kernel_abi::TALLY_WORDS])?;
    device.write(device_comm + rings_at, &ring_words)?;
    (context.rings, context.scratch) = (device_comm + rings_at, device_comm + scratch_at);
    Ok((device_comm, device_comm + spill_at))
}
