//! A connected rank: all that its kernels need. Live graphs hold it too, so it may outlast its
//! communicator.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use zerocopy::IntoBytes;

use super::agree::{self, Agreement, Profile};
use super::copy_setup::CopySetup;
use super::host_links::agree_on_rings;
use super::init::Init;
use super::tuning::agree_on_choices;
use crate::algo::{self, Class, PlanContext};
use crate::control::Tree;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::health::{Health, Membership, Unreceived};
use crate::kernel_abi::{self, Address, Link, RemoteEnd};
use crate::log;
use crate::mem::pool::{self, PieceKind};
use crate::mem::{RankMemory, RegCache, Role, StagingCache, WindowMapper, gate, reaper};
use crate::os::PerProcess;
use crate::settings::Backend;
use crate::topo::GpuId;
use crate::transport::net::put::{PutPlaces, Puts};
use crate::transport::net::{FifoKey, NetConfig, NetTransport, RemoteLinks};
use crate::transport::{self, FifoLayout, LinkConfig, LinkEnd, Linked, SavedFifos};

/// Enough for some 1,500 collectives, so that launches hardly ever allocate.
const FIRST_SPILL_WORDS: usize = 16 << 10;
const CALL_COUNTS_AT: u64 = size_of::<kernel_abi::DeviceComm>() as u64;
const COUNTERS_AT: u64 = CALL_COUNTS_AT + 8 * kernel_abi::CALL_COUNT_WORDS as u64;

/// Whether any of the process's ranks has begun its init.
static HAS_HAD_RANK: PerProcess<AtomicBool> = PerProcess::new();

pub struct Engine {
    pub device: Arc<dyn Device>,
    pub agreement: Agreement,
    pub(super) rank: usize,
    /// By rank.
    pub(super) profiles: Vec<Profile>,
    pub health: Arc<Health>,
    /// Absent on one host.
    pub network: Option<Arc<RemoteLinks>>,
    pub puts: Arc<Puts>,
    /// Absent where every call is staged.
    reg_cache: Option<RegCache>,
    pub(super) windows: WindowMapper,
    pub staging: Arc<StagingCache>,
    pub status_page: Address,
    pub(super) copy_setup: OnceLock<Result<CopySetup>>,
    pub device_comm: Address,
    /// Where descriptors go that do not fit in a kernel's arguments, and how many words fit there.
    spill: Mutex<(Address, usize)>,
    /// 0 until a schedule needs it.
    scratch: Mutex<Address>,
    local: Mutex<LocalLinks>,
    pub memory: Arc<RankMemory>,
}

#[derive(Default)]
struct LocalLinks {
    /// By local rank.
    links: Vec<Link>,
    /// While the links are suspended: what they held.
    saved: Option<SavedFifos>,
    /// What the inboxes take while they exist.
    device_bytes: u64,
    /// Whether peer memory failed between any two ranks. All ranks know the same.
    fell_back: bool,
}

/// A rank's share of its device's memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    pub suspended: bool,
    /// What a suspension gives back, whether or not there is one now.
    pub suspendable_bytes: u64,
    pub lasting_bytes: u64,
}

impl Engine {
    /// Collective. If it fails on one rank, it fails on all.
    pub(super) fn connect(tree: Tree, init: &Init) -> Result<Self> {
        log::set_device(init.ordinal);
        let engine = tree.together(|tree| {
            let mut engine = Self::new(tree, init)?;
            if let Some(cut_off) = engine.try_link(tree)? {
                // Such ranks are then placed as hosts of their own.
                drop(engine);
                engine = Self::new(tree, &init.without_peer_memory(cut_off.contains(&tree.rank)))?;
                engine.link(tree)?;
            }
            // Either protocol is right on any link, so a resume need not choose again.
            if engine.local.get_mut().fell_back {
                engine.agreement.context.use_host_memory();
            }
            let linked = (&engine.profiles[..], engine.local.get_mut().fell_back);
            agree_on_choices(tree, &mut engine.agreement, linked, &init.settings)?;
            if let Some(network) = &engine.network {
                let (ends, fell_back) = (engine.local_ends(), engine.local.lock().fell_back);
                network.choose_send_paths(
                    tree,
                    &engine.link_config(&ends),
                    fell_back,
                    &init.settings,
                )?;
            }
            init.config.label.iter().for_each(|label| engine.health.set_label(label));
            Ok(engine)
        })?;
        let own = engine.profiles[engine.rank].address;
        let in_process = engine.profiles.iter().filter(|profile| profile.address == own).count();
        engine.memory.launches.iter().for_each(|launches| gate::watch(launches, in_process > 1));
        Ok(engine)
    }

    /// Collective. Makes all but the local links.
    fn new(tree: &mut Tree, init: &Init) -> Result<Self> {
        let (device, settings) = (init.device()?, &init.settings);
        let mut profile = Profile::new(device.info(), settings, &init.config)?;
        profile.is_first = !HAS_HAD_RANK.get().swap(true, Relaxed);
        // Fills the pool. After the all-gather, every peer has done so too.
        reaper::retire_now();
        let mut profiles = agree::gather(tree, profile, settings)?;
        agree::ask_for_nvlink(tree, &*device, &mut profiles)?;
        let (placement, links) = agree::place(tree, &profiles, settings)?;
        let transport =
            placement.spans_hosts().then(|| NetTransport::agree(tree, &device, settings));
        let members = placement.members(placement.local_rank_of(tree.rank).0);
        let local: Vec<usize> = members.iter().map(|&rank| rank.into()).collect();
        let gpus: Vec<_> = local.iter().map(|&rank| GpuId::of(&profiles[rank].device)).collect();
        let transport = transport.transpose()?.map(|it| it.with_merged_nics(&gpus, settings));
        let nic_rate = transport.as_ref().map(|it| it.gigabytes_a_second(&gpus, settings));
        let mut agreement = agree::agree(tree.rank, &profiles, placement, links, nic_rate)?;
        let may_have_rings = agreement.context.placement.rails() >= 3
            && profiles.iter().all(|profile| profile.device.backend == Backend::Hip);
        if let Some((transport, rate)) = transport.as_ref().zip(nic_rate).filter(|_| may_have_rings)
        {
            let (context, topology) = (&mut agreement.context, transport.topology(settings));
            context.host_rings =
                agree_on_rings(tree, &context.placement, &topology, (&gpus, rate))?;
        }
        let (name, first_sequence) = (agreement.name, agreement.first_sequence);
        let addresses: Arc<[_]> = profiles.iter().map(|profile| profile.address).collect();
        if tree.rank == 0 {
            NetTransport::dump_topology(transport.as_ref(), device.info().backend, &gpus, settings);
        }
        let signals = init.config.signals;
        let page_bytes = signals.page_bytes(profiles.len());
        let (status, file) =
            pool::shared_host(&*device, PieceKind::StatusPage, "oxccl-status", page_bytes)?;
        let page = (status.mapping.clone().ok_or_else(|| Error::internal("no page"))?, file);
        let membership =
            Membership { name, addresses: addresses.clone(), local, first_sequence, page, signals };
        let health = match Health::connect(tree, membership, settings) {
            Ok(health) => health,
            Err(error) => {
                // Peers may have mapped the page, and will not say when they are done with it.
                reaper::release_later(Vec::from_iter(Arc::into_inner(status).map(|it| it.region)));
                return Err(error);
            }
        };
        let has_gpus = profiles.iter().any(|profile| profile.device.backend != Backend::Host);
        let status_page = status.address();
        let memory = RankMemory::new(device.clone(), health.clone(), status, has_gpus)?;
        let (device_comm, spill, one_sided) =
            allocate_device_comm(&*device, &memory, &mut agreement.context, first_sequence)?;
        let reg_cache = algo::allows_direct(&agreement.context)
            .then(|| RegCache::open(name, tree.rank, addresses.clone(), memory.clone(), settings))
            .transpose()?;
        let windows = WindowMapper::new(memory.clone(), addresses.clone());
        let network = transport.map(|transport| {
            let context = &agreement.context;
            let ordinals = profiles.iter().map(|profile| profile.device.ordinal).collect();
            let addresses = addresses.clone();
            let config = NetConfig { name, addresses, context, gpus, ordinals, first_sequence };
            RemoteLinks::open(transport, config, &memory, settings)
        });
        let network = network.transpose()?;
        let table = windows.table.clone();
        let geometry = agreement.context.local;
        let places = PutPlaces { device_comm, state: one_sided, status_page, geometry };
        let puts =
            Puts::open((name, addresses), &memory, places, table, network.clone(), settings)?;
        Ok(Self {
            device,
            agreement,
            rank: tree.rank,
            profiles,
            health,
            network,
            puts,
            reg_cache,
            windows,
            staging: StagingCache::new(memory.clone()),
            status_page,
            copy_setup: OnceLock::new(),
            device_comm,
            spill: Mutex::new((spill, FIRST_SPILL_WORDS)),
            scratch: Mutex::default(),
            local: Mutex::default(),
            memory,
        })
    }

    /// False on the host back end, where a launch has ended when it returns.
    pub fn has_streams(&self) -> bool {
        self.memory.launches.is_some()
    }

    /// Collective. Makes the local links, with the sends that a suspension found in them.
    pub(super) fn link(&self, tree: &mut Tree) -> Result<()> {
        let Some(cut_off) = self.try_link(tree)? else { return Ok(()) };
        Err(Error::usage(format!(
            "only host memory reaches the peers of {}, and NCCL_SHM_DISABLE forbids it; unset that \
             variable, since oxccl does not use /dev/shm",
            log::name_ranks(&cut_off)
        )))
    }

    /// By local rank.
    fn local_ends(&self) -> Vec<LinkEnd<'_>> {
        let end = |&rank: &u16| {
            let rank = usize::from(rank);
            let Profile { address, device, p2p_disable, shm_disable, .. } = &self.profiles[rank];
            LinkEnd { rank, address, device, p2p_disable: *p2p_disable, shm_disable: *shm_disable }
        };
        self.agreement.context.ranks_on_host().iter().map(end).collect()
    }

    fn link_config<'a>(&'a self, ends: &'a [LinkEnd<'a>]) -> LinkConfig<'a> {
        let (geometry, scratch) = (self.agreement.context.local, self.spill.lock().0);
        LinkConfig { device: &*self.device, memory: &self.memory, geometry, scratch, ends }
    }

    /// Collective. Makes no link if some ranks are cut off from a local peer, and returns those.
    fn try_link(&self, tree: &mut Tree) -> Result<Option<Vec<usize>>> {
        let (first_sequence, ends) = (&self.agreement.first_sequence, self.local_ends());
        let config = self.link_config(&ends);
        let any_shm_disable = self.profiles.iter().any(|profile| profile.shm_disable);
        let (links, fell_back) = match transport::connect(tree, &config, any_shm_disable)? {
            Linked::All(links, fell_back) => (*links, fell_back),
            Linked::CutOff(ranks) => return Ok(Some(ranks)),
        };
        self.write_device_comm(0, links)?;
        if *first_sequence != 0 {
            self.start_fifos_at(*first_sequence, &links)?;
        }
        if let Some(saved) = &self.local.lock().saved {
            saved.restore(&self.fifo_layout(&links), *first_sequence)?;
        }
        tree.barrier()?;
        let (links, device_bytes) =
            (links[..ends.len()].to_vec(), self.memory.device_bytes(Role::Inbox));
        *self.local.lock() = LocalLinks { links, saved: None, device_bytes, fell_back };
        Ok(None)
    }

    fn fifo_layout<'a>(&'a self, links: &'a [Link]) -> FifoLayout<'a> {
        let (device, geometry) = (&*self.device, &self.agreement.context.local);
        FifoLayout { device, geometry, counters: self.device_comm + COUNTERS_AT, links }
    }

    /// With no kernel running on any rank.
    pub(super) fn save_fifos(&self) -> Result<SavedFifos> {
        match &*self.local.lock() {
            LocalLinks { links, saved: None, .. } => SavedFifos::save(&self.fifo_layout(links)),
            _ => Err(Error::usage("the communicator was suspended already")),
        }
    }

    /// The local peers with which some send has yet to be received. This rank must be idle.
    pub(super) fn leftovers(&self) -> Result<Vec<Unreceived>> {
        let (local, ranks) = (self.local.lock(), self.agreement.context.ranks_on_host());
        Ok(match &local.saved {
            Some(saved) => saved.leftovers(ranks),
            None => SavedFifos::read_counters(&self.fifo_layout(&local.links))?.leftovers(ranks),
        })
    }

    /// Fails if every call is staged, as where the GPUs proved unable to use each other's memory.
    pub(super) fn reg_cache(&self) -> Result<&RegCache> {
        let usable = self.reg_cache.as_ref().filter(|_| !self.local.lock().fell_back);
        usable.ok_or_else(|| Error::usage("the links or the settings rule it out"))
    }

    /// Whether peer memory failed between any two ranks.
    pub(super) fn fell_back(&self) -> bool {
        self.local.lock().fell_back
    }

    pub fn network(&self) -> Result<&Arc<RemoteLinks>> {
        self.network.as_ref().ok_or_else(|| Error::internal("there is no network"))
    }

    /// One direction of a remote link, which is made on first use.
    pub fn remote_end(&self, key: FifoKey) -> Result<RemoteEnd> {
        self.network()?.end(key, &self.memory)
    }

    /// Collective, with no kernel running on any rank. The memory is free when this returns.
    pub(super) fn unlink(&self, tree: &mut Tree, saved: SavedFifos) -> Result<()> {
        self.local.lock().saved = Some(saved);
        let no_links = [Link::default(); kernel_abi::MAX_LINKS];
        self.write_device_comm(kernel_abi::status::SUSPENDED, no_links)?;
        self.memory.unmap_outboxes();
        tree.barrier()?;
        self.memory.free_inboxes();
        Ok(())
    }

    fn write_device_comm(&self, halted: u64, links: [Link; kernel_abi::MAX_LINKS]) -> Result<()> {
        let device_comm = kernel_abi::DeviceComm { status: self.status_page, halted, links };
        let mut words = [0; size_of::<kernel_abi::DeviceComm>() / 8];
        words.as_mut_bytes().copy_from_slice(device_comm.as_bytes());
        self.device.write(self.device_comm, &words)?;
        let Agreement { context, first_sequence, .. } = &self.agreement;
        let counters = vec![*first_sequence; context.local.counter_words()];
        self.device.write(self.device_comm + COUNTERS_AT, &counters)
    }

    pub fn memory_use(&self) -> MemoryUse {
        let lasting_bytes =
            self.memory.device_bytes(Role::Private) + self.memory.device_bytes(Role::Relay);
        let local = self.local.lock();
        let (suspended, suspendable_bytes) = (local.saved.is_some(), local.device_bytes);
        MemoryUse { suspended, suspendable_bytes, lasting_bytes }
    }

    fn start_fifos_at(&self, first: u64, links: &[Link]) -> Result<()> {
        let geometry = &self.agreement.context.local;
        let mut control = [0; 2 * kernel_abi::CONTROL_BYTES as usize / 8];
        for at in kernel_abi::CONTROL_COUNTERS_AT {
            control[at as usize / 8] = first;
            control[(kernel_abi::CONTROL_BYTES + at) as usize / 8] = first;
        }
        for link in links.iter().filter(|link| link.inbox != 0) {
            for channel in 0..geometry.channels {
                self.device.write(link.inbox + geometry.channel_at(channel), &control)?;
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
            *spill = (self.memory.keep(Role::Private, piece), words);
        }
        Ok(spill.0)
    }

    /// Where schedules keep partial sums that no output can hold. It is allocated on first use.
    pub fn scratch(&self) -> Result<Address> {
        let (mut scratch, context) = (self.scratch.lock(), &self.agreement.context);
        if *scratch == 0 {
            let channels = context.remote[Class::Bulk as usize].channels;
            let bytes = u64::from(channels * context.scratch_bytes);
            *scratch = match pool::plain(&*self.device, bytes) {
                Ok(piece) => self.memory.keep(Role::Private, piece),
                Err(why) => self.scratch_on_host(bytes, &why)?,
            };
        }
        Ok(*scratch)
    }

    /// A call that failed on this rank alone would leave its peers waiting.
    fn scratch_on_host(&self, bytes: u64, why: &Error) -> Result<Address> {
        let (piece, _) =
            pool::shared_host(&*self.device, PieceKind::RemoteLink, "oxccl-scratch", bytes)?;
        if log::first_time("scratch on the host") {
            log::alert!(
                "rank {} keeps partial sums in host memory, which is slower; leave {} MiB of its GPU \
                 free for its first reduce or reduce-scatter: {why}",
                self.rank,
                bytes.div_ceil(1 << 20)
            );
        }
        Ok(self.memory.keep(Role::RemoteLink, piece))
    }
}

/// Allocates the rank's device communicator, and after it the rings that schedules use, the
/// first spill area and the state of one-sided calls. Returns its address and those of the last two.
fn allocate_device_comm(
    device: &dyn Device,
    memory: &RankMemory,
    context: &mut PlanContext,
    first_sequence: u64,
) -> Result<(Address, Address, Address)> {
    let rings = context.order_tables();
    let mut ring_words = vec![0; rings.len().div_ceil(4)];
    ring_words.as_mut_bytes()[..2 * rings.len()].copy_from_slice(rings.as_bytes());
    let rings_at = COUNTERS_AT + 8 * context.local.counter_words() as u64;
    let spill_at = (rings_at + size_of_val(&ring_words[..]) as u64).next_multiple_of(128);
    let one_sided_at = spill_at + 8 * FIRST_SPILL_WORDS as u64;
    let bytes = one_sided_at + memory.health.signals.device_bytes();
    let device_comm = memory.keep(Role::Private, pool::coherent(device, bytes)?);
    device.write(device_comm + CALL_COUNTS_AT, &kernel_abi::first_counts(first_sequence))?;
    device.write(device_comm + rings_at, &ring_words)?;
    context.rings = device_comm + rings_at;
    Ok((device_comm, device_comm + spill_at, device_comm + one_sided_at))
}
