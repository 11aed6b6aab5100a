//! What each rank says of itself at init, and what all of them conclude from that.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::host_links::name_rings;
use super::init::CommConfig;
use crate::algo::{self, Choices, Collective, DataType, Fabric, Hardware, Placement, PlanContext};
use crate::control::{self, ServerAddress, Tree};
use crate::device::{Device, DeviceInfo, Fp8Encoding, Peering};
use crate::error::{Error, Result};
use crate::kernel_abi::Protocol;
use crate::log;
use crate::os::{self, Token};
use crate::settings::{self, Backend, CostsOf, Settings};
use crate::topo::{GpuId, Topology};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub address: ServerAddress,
    pub device: DeviceInfo,
    pub p2p_disable: bool,
    pub shm_disable: bool,
    registers: bool,
    /// Whether there is a tuning profile to look for. Only rank 0 tells.
    pub may_be_tuned: bool,
    /// Whether no other rank has begun its init in the process.
    pub is_first: bool,
    /// Rank 0's names the communicator.
    name: Token,
    machine: u64,
    /// Only ranks in one network namespace can pass each other memory.
    namespace: u64,
    host_id: Option<String>,
    min_ctas: Option<u32>,
    max_ctas: Option<u32>,
    tuning: Tuning,
}

/// Settings that shape the wire format, so that all ranks must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Tuning {
    fifo_bytes: Option<u64>,
    choices: Choices,
    first_sequence: u64,
    costs_of: Option<Fabric>,
}

#[derive(Clone, Debug)]
pub struct Agreement {
    pub name: Token,
    pub context: PlanContext,
    pub first_sequence: u64,
    /// The most blocks in a launch, unless a group needs more.
    pub blocks: u32,
    /// How many blocks this rank may run, with the other ranks on its GPU running as many.
    pub share: u32,
    /// Whether peer memory failed between any two ranks when they were first linked.
    pub fell_back: bool,
    /// An FNUZ rank and an OCP one, which would read the same fp8 bits as different numbers.
    fp8_conflict: Option<(usize, usize)>,
}

/// What joins the devices of a host.
#[derive(Clone, Copy, Debug)]
pub struct Interconnect {
    /// The slowest among the ranks'.
    fabric: Fabric,
    /// The most xGMI links from one rank's GPU to the others', where sysfs tells.
    xgmi_links: Option<u32>,
}

impl Agreement {
    /// Gives the same answer on every rank, so that none is left waiting for one that refused.
    pub fn check_reduction(&self, data_type: DataType) -> Result<()> {
        match (data_type, self.fp8_conflict) {
            (DataType::E4m3 | DataType::E5m2, Some((fnuz_rank, ocp_rank))) => {
                Err(Error::argument(format!(
                    "cannot reduce {}: rank {fnuz_rank} encodes fp8 as FNUZ and rank {ocp_rank} as \
                     OCP; reduce in a wider type, or among devices of one kind",
                    data_type.name()
                )))
            }
            _ => Ok(()),
        }
    }
}

impl Profile {
    pub fn new(device: &DeviceInfo, settings: &Settings, config: &CommConfig) -> Result<Self> {
        let protocols = Collective::ALL.map(|collective| {
            let allows = |protocol| settings.protocols.allows(collective.name(), protocol);
            match (allows(settings::ProtoChoice::Ll), allows(settings::ProtoChoice::Simple)) {
                (true, false) => Some(Protocol::Ll),
                (false, true) => Some(Protocol::Simple),
                _ => None,
            }
        });
        let rings = Collective::ALL.map(|collective| {
            use settings::AlgoChoice::{Mesh, Ring, Tree};
            let allows = |algorithm| settings.algorithms.allows(collective.name(), algorithm);
            (allows(Ring) != (allows(Mesh) || allows(Tree))).then(|| allows(Ring))
        });
        let reproducible = settings.reproducible;
        Ok(Self {
            address: control::own_address()?,
            device: device.clone(),
            p2p_disable: settings.p2p_disable,
            shm_disable: settings.shm_disable,
            registers: settings.local_register,
            may_be_tuned: false,
            is_first: false,
            name: Token::new()?,
            machine: os::host_identity(),
            namespace: os::network_identity(),
            host_id: settings.host_id.clone(),
            min_ctas: settings.min_ctas.or(config.min_ctas),
            max_ctas: settings.max_ctas.or(config.max_ctas),
            tuning: Tuning {
                fifo_bytes: settings.buffsize,
                choices: Choices { protocols, rings, reproducible, ..Choices::default() },
                first_sequence: settings.first_sequence,
                costs_of: settings.costs_of.map(|links| match links {
                    CostsOf::Cpu => Fabric::Cpu,
                    CostsOf::Pcie => Fabric::Pcie,
                    CostsOf::Xgmi => Fabric::Xgmi,
                    CostsOf::NvLink => Fabric::NvLink,
                }),
            },
        })
    }

    fn fabric(&self) -> Fabric {
        match self.device.backend {
            Backend::Host => Fabric::Cpu,
            _ if self.p2p_disable || self.device.peering == Peering::Pcie => Fabric::Pcie,
            Backend::Hip => Fabric::Xgmi,
            Backend::Cuda => Fabric::NvLink,
        }
    }

    fn gpu(&self) -> Option<(u64, &str)> {
        Some((self.machine, self.device.identity.as_deref()?))
    }

    fn blocks(&self, share: u32, usual: u32) -> u32 {
        let least = self.min_ctas.unwrap_or(1);
        let wanted = match self.device.identity {
            // Each channel would cost the host a thread for every call.
            None => least,
            Some(_) => usual.max(least),
        };
        let budget = self.max_ctas.filter(|&most| self.device.identity.is_some() || most < wanted);
        budget.unwrap_or(wanted).min(share)
    }

    /// `allowed` is what the GPUs and the other ranks' settings allow.
    fn note_shortfall(&self, allowed: u32, got: u32) {
        let Some(asked) = self.min_ctas.filter(|&asked| asked > got) else { return };
        let cause = match got < allowed {
            true => "its inboxes have room for no more",
            false => "the GPUs or an upper bound allow no more",
        };
        if log::first_time("fewer channels") {
            log::warning!(
                "NCCL_MIN_NCHANNELS or NCCL_MIN_CTAS asks for {asked} channels, and a communicator \
                 has {got}: {cause}"
            );
        }
    }
}

/// Collective. Every rank's profile, by rank. The ranks also settle who gives which warning.
pub fn gather(tree: &mut Tree, mut own: Profile, settings: &Settings) -> Result<Vec<Profile>> {
    own.may_be_tuned =
        tree.rank == 0 && settings.tuning_place().is_some_and(|it| it.is_worth_reading());
    let gathered = tree.all_gather((own, settings.notices.digests()))?;
    let (mut all, digests): (Vec<_>, Vec<_>) = gathered.into_iter().unzip();
    settings.notices.give_once(tree.rank, &digests);
    separate_machines(tree, &mut all)?;
    Ok(all)
}

/// Collective. Gives machines that were restored from one snapshot different identities. Among the
/// ranks with its identity, each rank finds the first that really listens on its machine.
fn separate_machines(tree: &mut Tree, all: &mut [Profile]) -> Result<()> {
    let mut known = HashMap::new();
    let first_alike = |(rank, profile): (usize, &Profile)| {
        *known.entry((profile.machine, profile.namespace)).or_insert(rank)
    };
    let firsts: Vec<_> = all.iter().enumerate().map(first_alike).collect();
    if all.iter().zip(&firsts).all(|(profile, &first)| profile.address == all[first].address) {
        return Ok(());
    }
    let (own, mut found) = (tree.rank, tree.rank);
    for rank in (0..own).filter(|&rank| firsts[rank] == firsts[own]) {
        if all[rank].address == all[own].address || control::listens_here(&all[rank].address)? {
            found = rank;
            break;
        }
    }
    for ((profile, first), found) in all.iter_mut().zip(firsts).zip(tree.all_gather(found)?) {
        profile.machine ^= (first ^ found) as u64;
    }
    Ok(())
}

/// Collective. Replaces what is usual for NVIDIA's targets by what the driver says of these GPUs.
/// A rank counts as linked only if NVLink leads to every other GPU of its host's ranks.
pub fn ask_for_nvlink(tree: &mut Tree, device: &dyn Device, all: &mut [Profile]) -> Result<()> {
    if all.iter().all(|profile| profile.device.backend != Backend::Cuda) {
        return Ok(());
    }
    let (rank, own) = (tree.rank, &all[tree.rank]);
    let is_neighbour = |other: &&Profile| {
        [own, other].iter().all(|it| it.device.backend == Backend::Cuda && !it.p2p_disable)
            && (own.machine, &own.host_id) == (other.machine, &other.host_id)
            && own.device.bus != other.device.bus
    };
    let ask = |other: &Profile| {
        let log = |reason: &Error| {
            log::info!(Init, "rank {rank} goes by its GPU's model to tell of NVLink: {reason}");
        };
        device.peer_memory()?.is_linked_to(&other.device).inspect_err(log).ok()
    };
    let found = peering_by(&Vec::from_iter(all.iter().filter(is_neighbour).map(ask)));
    if found == Some(Peering::Pcie) {
        log::info!(Init, "rank {rank} has no NVLink to some GPU of its host");
    }
    for (profile, found) in all.iter_mut().zip(tree.all_gather(found)?) {
        profile.device.peering = found.unwrap_or(profile.device.peering);
    }
    Ok(())
}

/// What the driver's answers settle, if anything. There is one for each other GPU.
fn peering_by(answers: &[Option<bool>]) -> Option<Peering> {
    if answers.contains(&Some(false)) {
        return Some(Peering::Pcie);
    }
    (!answers.is_empty() && !answers.contains(&None)).then_some(Peering::Coherent)
}

fn place_on_hosts(all: &[Profile]) -> Placement {
    Placement::new(all.iter().enumerate().map(|(rank, profile)| {
        let has_peer_memory = profile.device.backend != Backend::Host && !profile.p2p_disable;
        let is_alone = profile.shm_disable && !has_peer_memory;
        (profile.machine, profile.namespace, &profile.host_id, is_alone.then_some(rank))
    }))
}

/// Collective. Ranks may see different parts of sysfs, so all use what rank 0 sees.
pub fn place(
    tree: &mut Tree,
    all: &[Profile],
    settings: &Settings,
) -> Result<(Placement, Interconnect)> {
    let placement = place_on_hosts(all);
    let fabric = all.iter().map(Profile::fabric).fold(Fabric::NvLink, Fabric::min);
    let all_amd = all.iter().all(|profile| profile.device.backend == Backend::Hip);
    if placement.spans_hosts() || !all_amd || all.len() == 1 {
        return Ok((placement, Interconnect { fabric, xgmi_links: None }));
    }
    let gpus: Vec<_> = all.iter().map(|profile| GpuId::of(&profile.device)).collect();
    let own = (tree.rank == 0).then(|| {
        let topology = Topology::read(settings);
        let links_of = |a| gpus.iter().map(|b| topology.links(a, b)).fold(0, u32::saturating_add);
        let is_known = gpus[0] != gpus[1] && topology.path(&gpus[0], &gpus[1]).is_some();
        let rings = topology.rings(&gpus);
        let ratio = if rings.is_empty() { 1.0 } else { topology.mesh_over_rings(&gpus, &rings) };
        (rings, ratio, gpus.iter().map(links_of).max().filter(|_| is_known))
    });
    let (rings, ratio, xgmi_links) = tree.all_gather(own)?.swap_remove(0).unwrap_or_default();
    let placement = placement.with_rings(&rings, ratio);
    if !rings.is_empty() && tree.rank == 0 {
        let calls = if placement.reduces_on_rings() { "calls" } else { "copies" };
        let rings = name_rings(&rings);
        log::info!(Init, "the GPUs are no full mesh, so large {calls} take the rings {rings}");
    }
    let fabric = if xgmi_links == Some(0) { Fabric::Pcie } else { fabric };
    Ok((placement, Interconnect { fabric, xgmi_links }))
}

/// `nic_rate` is what the NICs of this host's ranks carry in GB/s, if there are other hosts.
pub fn agree(
    rank: usize,
    all: &[Profile],
    placement: Placement,
    Interconnect { fabric, xgmi_links }: Interconnect,
    nic_rate: Option<u32>,
) -> Result<Agreement> {
    let first = &all[0];
    let reproducible = |profile: &Profile| profile.tuning.choices.reproducible;
    if let Some(other) = all.iter().position(|other| reproducible(other) != reproducible(first)) {
        let (with, without) = if reproducible(first) { (0, other) } else { (other, 0) };
        return Err(Error::usage(format!(
            "rank {with} has OXCCL_REPRODUCIBLE=1 and rank {without} has not; set it alike on \
             every rank"
        )));
    }
    let mut sharers = HashMap::<_, Vec<usize>>::new();
    for (rank, profile) in all.iter().enumerate() {
        profile.gpu().into_iter().for_each(|gpu| sharers.entry(gpu).or_default().push(rank));
    }
    let crowd = |profile: &Profile| profile.gpu().map_or(1, |gpu| sharers[&gpu].len() as u32);
    let share = |profile: &Profile| profile.device.resident_blocks / crowd(profile);

    // A group may need a block each for its collectives and its local, remote and pooled p2p.
    let tasks = if placement.spans_hosts() { 4 } else { 2 };
    if let Some(crowded) = all.iter().position(|profile| share(profile) < tasks) {
        let blocks = all[crowded].device.resident_blocks;
        return Err(Error::usage(format!(
            "too many ranks share the GPU of rank {crowded}, which runs {blocks} blocks at once; \
             put at most {} ranks on it",
            blocks / tasks
        )));
    }
    if rank == 0 {
        warn_of_surprises(all, sharers.values().filter(|ranks| ranks.len() > 1).min());
    }
    let ranks_a_gpu = all.iter().map(crowd).fold(1, u32::max);
    let uses_xgmi = fabric == Fabric::Xgmi && ranks_a_gpu == 1 && all.len() > 1;
    let full_mesh = placement.most_local().max(2) as u32 - 1;
    let xgmi_links = if uses_xgmi { xgmi_links.unwrap_or(full_mesh) } else { 0 };
    let hardware =
        all.iter().map(|it| Hardware::of(it.device.target.as_deref(), share(it), xgmi_links));
    let hardware = hardware.reduce(Hardware::and).unwrap_or_default();
    // Ranks may differ in their NICs and so in their blocks, but not in the channels that follow.
    let usual = match nic_rate {
        Some(rate) => hardware.usual_blocks_across_hosts(rate),
        None if all.iter().all(|it| it.is_first) => hardware.channels_of_first(ranks_a_gpu),
        None => hardware.usual_channels(),
    };
    let allowed =
        all.iter().map(|profile| profile.blocks(share(profile), usual)).min().unwrap_or(1);
    let channels = algo::channels_for(allowed, &placement);
    let choices = Choices {
        fabric,
        hardware,
        ranks_a_gpu,
        shares_buffers: all.iter().all(|profile| {
            let device = &profile.device;
            profile.registers
                && (device.backend, device.peering) == (first.device.backend, Peering::Coherent)
        }),
        ..first.tuning.choices
    };
    let mut context =
        PlanContext::new(rank, Arc::new(placement), channels, first.tuning.fifo_bytes, choices);
    if let Some(fabric) = first.tuning.costs_of {
        let (placement, choices) = (context.placement.clone(), Choices { fabric, ..choices });
        context.costs = PlanContext::new(rank, placement, channels, None, choices).costs;
    }
    if all.iter().any(|it| it.p2p_disable || it.device.backend != first.device.backend) {
        context.use_host_memory();
    }
    let blocks = if nic_rate.is_some() { allowed } else { context.local.channels };
    if rank == 0 {
        first.note_shortfall(allowed, blocks);
    }
    let first_with = |encoding| all.iter().position(|profile| profile.device.fp8 == encoding);
    Ok(Agreement {
        name: first.name,
        context,
        first_sequence: first.tuning.first_sequence,
        blocks,
        share: share(&all[rank]),
        fell_back: false,
        fp8_conflict: first_with(Fp8Encoding::Fnuz).zip(first_with(Fp8Encoding::Ocp)),
    })
}

fn warn_of_surprises(all: &[Profile], sharers: Option<&Vec<usize>>) {
    if let Some(other) = all.iter().position(|profile| profile.tuning != all[0].tuning) {
        log::alert!(
            "ranks 0 and {other} differ in NCCL_PROTO, NCCL_ALGO, NCCL_BUFFSIZE, OXCCL_COSTS_OF or \
             OXCCL_FIRST_SEQUENCE; all use the values of rank 0"
        );
    }
    if let Some(ranks) = sharers.filter(|_| log::first_time("shared GPU")) {
        log::alert!(
            "ranks {ranks:?} share one GPU; if that is a mistake, set each rank's device before \
             init. Ranks on separate threads need a hardware queue each (GPU_MAX_HW_QUEUES, \
             CUDA_DEVICE_MAX_CONNECTIONS), and separate processes on an NVIDIA GPU are slow \
             without MPS"
        );
    }
}

#[test]
fn one_missing_link_means_pcie_and_silence_settles_nothing() {
    assert_eq!(peering_by(&[Some(true), Some(true)]), Some(Peering::Coherent));
    assert_eq!(peering_by(&[Some(true), None, Some(false)]), Some(Peering::Pcie));
    assert_eq!(peering_by(&[Some(true), None]), None);
    assert_eq!(peering_by(&[]), None);
}
