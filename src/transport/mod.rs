//! Gives every pair of local ranks a link: by peer memory, or else by host memory. Remote ranks are
//! linked by the [`Network`].
//!
//! A rank owns one inbox for each peer, and that peer maps it as its outbox. A link is used only
//! after a kernel's write has been seen to cross it in both directions.

#![deny(unsafe_code)]

pub mod net;
mod p2p;
mod shm;

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use net::{NetConfig, NetMemory, Network, Transport, try_gpu_direct};

use self::p2p::PeerMemory;
use self::shm::HostMemory;
use crate::control::{self, Tree};
use crate::device::pool::Piece;
use crate::device::{Device, DeviceInfo};
use crate::error::{Error, Result};
use crate::kernel_abi::{self, Address, Geometry, Link};
use crate::log;

/// What a link needs to know of a rank.
pub struct End<'a> {
    pub rank: usize,
    pub address: &'a control::ServerAddress,
    pub device: &'a DeviceInfo,
    pub p2p_disable: bool,
    pub shm_disable: bool,
}

/// The memory behind a rank's links. It outlives a failed attempt, since peers may still write it.
#[derive(Default)]
pub struct Holdings {
    /// Other ranks' memory that is mapped here, each piece with its owner's rank.
    pub imported: Vec<(usize, Arc<Piece>)>,
    /// Memory that other ranks have mapped.
    pub inboxes: Vec<Arc<Piece>>,
    /// How much of the device's own memory all this takes.
    pub device_bytes: u64,
    /// Whether peer memory failed between any two ranks.
    pub fell_back: bool,
    /// The memory of the remote links, which stay through a suspension.
    pub network: Arc<NetMemory>,
}

/// Everything that is the same for all of one rank's links.
pub struct LinkConfig<'a> {
    pub device: &'a dyn Device,
    pub geometry: Geometry,
    /// The local ranks, by local rank.
    pub ends: &'a [End<'a>],
}

impl LinkConfig<'_> {
    fn local_rank(&self) -> usize {
        self.geometry.rank as usize
    }
}

/// A way to share inboxes. A rank keeps those of `peers` one after another, in that order.
trait Medium {
    /// What a peer needs to map its outbox.
    type Ticket: Serialize + DeserializeOwned;

    /// Makes `bytes` of inboxes, and returns their address and ticket.
    fn create(
        &mut self,
        config: &LinkConfig,
        bytes: u64,
        holdings: &mut Holdings,
    ) -> Result<(Address, Self::Ticket)>;

    /// Maps the inbox at `offset` among those of the rank in local rank `peer`. The link has no
    /// inbox yet.
    fn open(
        &self,
        config: &LinkConfig,
        peer: usize,
        ticket: &Self::Ticket,
        offset: u64,
        holdings: &mut Holdings,
    ) -> Result<Link>;
}

/// Two ranks that a medium cannot link, and why.
type Failure = (usize, usize, Error);

/// Collective over all hosts. Returns the link to each local rank.
pub fn connect(
    tree: &mut Tree,
    config: &LinkConfig,
    holdings: &mut Holdings,
) -> Result<[Link; kernel_abi::MAX_LINKS]> {
    let mut links = [Link::default(); kernel_abi::MAX_LINKS];
    let direct = |a: usize, b: usize| p2p::suits(&config.ends[a], &config.ends[b]);
    let failures = attempt(tree, config, PeerMemory, &direct, holdings, &mut links)?;
    if let Some((a, b, cause)) = failures.first().filter(|_| tree.rank == 0)
        && log::first_time("host memory fallback")
    {
        log::alert!(
            "ranks {a} and {b} cannot use each other's GPU memory ({cause}), so such pairs use \
             host memory, which is slower; check peer access and the IOMMU, or set \
             NCCL_P2P_DISABLE=1 to accept it"
        );
    }

    holdings.fell_back = !failures.is_empty();
    let failed: HashSet<_> = failures.iter().flat_map(|&(a, b, _)| [(a, b), (b, a)]).collect();
    let staged = |a: usize, b: usize| {
        !direct(a, b) || failed.contains(&(config.ends[a].rank, config.ends[b].rank))
    };
    let (own, local) = (config.local_rank(), config.ends.len());
    if let Some(peer) =
        peers_of(own, local, &staged).next().filter(|_| config.ends[own].shm_disable)
    {
        return Err(Error::usage(format!(
            "only host memory reaches rank {}, and NCCL_SHM_DISABLE forbids it; unset that \
             variable, since oxccl does not use /dev/shm",
            config.ends[peer].rank
        )));
    }
    let medium = HostMemory::new(tree);
    if let Some((a, b, cause)) =
        attempt(tree, config, medium, &staged, holdings, &mut links)?.into_iter().next()
    {
        return Err(cause.within(format_args!("cannot link ranks {a} and {b}")));
    }
    let by_host = peers_of(own, local, &staged).count();
    log::info!(
        Init,
        "rank {}: {} links by peer memory, {by_host} by host memory",
        tree.rank,
        local - 1 - by_host
    );
    Ok(links)
}

/// Of local ranks.
type Pairs<'a> = &'a dyn Fn(usize, usize) -> bool;

fn peers_of(local_rank: usize, local: usize, pairs: Pairs) -> impl Iterator<Item = usize> {
    (0..local).filter(move |&peer| peer != local_rank && pairs(local_rank, peer))
}

/// Collective. Links `pairs` through `medium`, and returns every rank's failures.
fn attempt<M: Medium>(
    tree: &mut Tree,
    config: &LinkConfig,
    mut medium: M,
    pairs: Pairs,
    holdings: &mut Holdings,
    links: &mut [Link],
) -> Result<Vec<Failure>> {
    let (own, local) = (config.local_rank(), config.ends.len());
    let rank_at = |local_rank: usize| config.ends[local_rank].rank;
    let peers: Vec<_> = peers_of(own, local, pairs).collect();
    let inbox_bytes = config.geometry.inbox_bytes();
    let created = (!peers.is_empty())
        .then(|| medium.create(config, peers.len() as u64 * inbox_bytes, holdings));
    let inboxes = created.iter().flatten().next().map_or(0, |created| created.0);
    let tickets = tree.all_gather(created.map(|created| created.map(|created| created.1)))?;
    if tickets.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let ticket_of = |local_rank| match &tickets[rank_at(local_rank)] {
        Some(ticket) => ticket.as_ref().map_err(Error::clone),
        None => Err(Error::internal("a rank without such links was asked for one")),
    };

    let mut failures = Vec::new();
    let mut opened = Vec::new();
    for (index, &peer) in peers.iter().enumerate() {
        let offset = peers_of(peer, local, pairs).take_while(|&other| other != own).count() as u64;
        let mut open = || {
            ticket_of(own)?;
            let link =
                medium.open(config, peer, ticket_of(peer)?, offset * inbox_bytes, holdings)?;
            config.device.write(link.outbox + kernel_abi::PROBE_AT, &[probe(own, peer)])?;
            Ok(Link { inbox: inboxes + index as u64 * inbox_bytes, ..link })
        };
        match open() {
            Ok(link) => {
                links[peer] = link;
                opened.push(peer);
            }
            Err(cause) => failures.push((rank_at(own), rank_at(peer), cause)),
        }
    }
    let mut failures = tree.all_gather(failures)?.concat();

    let mut lost = Vec::new();
    for peer in opened {
        let mut word = [0; 8];
        config.device.download(&mut word, links[peer].inbox + kernel_abi::PROBE_AT)?;
        if u64::from_ne_bytes(word) != probe(peer, own) {
            lost.push((rank_at(peer), rank_at(own), Error::device("a test write was lost")));
        }
    }
    // The first failure is the cause: a rank that could not map an outbox wrote nothing.
    failures.extend(tree.all_gather(lost)?.concat());
    Ok(failures)
}

fn probe(from: usize, to: usize) -> u64 {
    u64::from_be_bytes([b'p', b'r', b'o', b'b', b'e', 0xff, from as u8, to as u8])
}
