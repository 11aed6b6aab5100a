//! Links every pair of local ranks: by peer memory, or else by host memory.
//!
//! A rank owns one inbox for each peer, and that peer maps it as its outbox.

use std::collections::HashSet;

use super::medium::{LinkConfig, LinkFailure, Medium};
use super::p2p::{self, GpuMemory};
use super::probe;
use super::shm::HostMemory;
use crate::control::Tree;
use crate::error::{Error, Result};
use crate::kernel_abi::{self, Link};
use crate::log;

/// What comes of linking. All ranks get the same kind.
pub enum Linked {
    /// The link to each local rank, and whether any pair had to fall back to host memory.
    All(Box<[Link; kernel_abi::MAX_LINKS]>, bool),
    /// The ranks that need host memory for some peer, and have `NCCL_SHM_DISABLE=1`.
    CutOff(Vec<usize>),
}

/// Collective over all hosts. `any_shm_disable` says whether any rank has `NCCL_SHM_DISABLE=1`.
pub fn connect(tree: &mut Tree, config: &LinkConfig, any_shm_disable: bool) -> Result<Linked> {
    let mut links = [Link::default(); kernel_abi::MAX_LINKS];
    let by_peer_memory = |a: usize, b: usize| p2p::suits(&config.ends[a], &config.ends[b]);
    let failures = link_pairs(tree, config, GpuMemory(config), &by_peer_memory, &mut links)?;
    let failed: HashSet<_> = failures.iter().flat_map(|&(a, b, _)| [(a, b), (b, a)]).collect();
    let by_host_memory = |a: usize, b: usize| {
        !by_peer_memory(a, b) || failed.contains(&(config.ends[a].rank, config.ends[b].rank))
    };
    let (own, local) = (config.local_rank(), config.ends.len());
    if any_shm_disable {
        let needs_host = peers_of(own, local, &by_host_memory).next().is_some();
        let all = tree.all_gather(needs_host && config.ends[own].shm_disable)?;
        let cut_off: Vec<_> = (0..all.len()).filter(|&rank| all[rank]).collect();
        if !cut_off.is_empty() {
            warn_of_network(tree.rank, &cut_off, failures.first());
            return Ok(Linked::CutOff(cut_off));
        }
    }
    if let Some((a, b, cause)) = failures.first().filter(|_| tree.rank == 0)
        && log::first_time("host memory fallback")
    {
        log::alert!(
            "ranks {a} and {b} cannot use each other's GPU memory ({cause}), so such pairs use \
             host memory, which is slower; check peer access and the IOMMU, or set \
             NCCL_P2P_DISABLE=1 to accept it"
        );
    }
    let medium = HostMemory::new(config, tree.cancel, tree.names());
    if let Some((a, b, cause)) =
        link_pairs(tree, config, medium, &by_host_memory, &mut links)?.into_iter().next()
    {
        return Err(cause.within(format_args!("cannot link ranks {a} and {b}")));
    }
    let by_host = peers_of(own, local, &by_host_memory).count();
    let (rank, by_peer) = (tree.rank, local - 1 - by_host);
    log::info!(Init, "rank {rank}: {by_peer} links by peer memory, {by_host} by host memory");
    for peer in (0..local).filter(|&peer| peer != own) {
        let (from, to) = (&config.ends[own], &config.ends[peer]);
        // NCCL's names for the same ways.
        let way = match (by_host_memory(own, peer), from.address == to.address) {
            (true, _) => "SHM/direct",
            (false, true) => "P2P/direct pointer",
            (false, false) => "P2P/IPC",
        };
        let (device, other, others_device) = (from.device.ordinal, to.rank, to.device.ordinal);
        log::info!(Init, "Channel 00/0 : {rank}[{device}] -> {other}[{others_device}] via {way}");
    }
    Ok(Linked::All(Box::new(links), !failures.is_empty()))
}

fn warn_of_network(rank: usize, cut_off: &[usize], failure: Option<&LinkFailure>) {
    if rank == 0 && log::first_time("network fallback") {
        let cause = failure.map(|(a, b, cause)| format!(" (ranks {a} and {b}: {cause})"));
        log::alert!(
            "peer memory does not reach every local peer of {}{}, and NCCL_SHM_DISABLE forbids \
             host memory, which leaves the slower network; unset that variable, since oxccl does \
             not use /dev/shm",
            log::name_ranks(cut_off),
            cause.unwrap_or_default()
        );
    }
}

/// Says whether a pair of local ranks is among those meant.
type Pairs<'a> = &'a dyn Fn(usize, usize) -> bool;

fn peers_of(local_rank: usize, local: usize, pairs: Pairs) -> impl Iterator<Item = usize> {
    (0..local).filter(move |&peer| peer != local_rank && pairs(local_rank, peer))
}

/// Collective. Links `pairs` through `medium`, and returns every rank's failures.
fn link_pairs<M: Medium>(
    tree: &mut Tree,
    config: &LinkConfig,
    mut medium: M,
    pairs: Pairs,
    links: &mut [Link],
) -> Result<Vec<LinkFailure>> {
    let (own, local) = (config.local_rank(), config.ends.len());
    let rank_at = |local_rank: usize| config.ends[local_rank].rank;
    let peers: Vec<_> = peers_of(own, local, pairs).collect();
    let inbox_bytes = config.geometry.inbox_bytes();
    let created = (!peers.is_empty()).then(|| medium.create(peers.len() as u64 * inbox_bytes));
    let inboxes = created.iter().flatten().next().map_or(0, |created| created.0);
    let exports = tree.all_gather(created.map(|created| created.map(|created| created.1)))?;
    if exports.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let export_of = |local_rank| match &exports[rank_at(local_rank)] {
        Some(export) => export.as_ref().map_err(Error::clone),
        None => Err(Error::internal("a rank without such links was asked for one")),
    };

    // Map each outbox, and write the test word to it.
    let mut failures = Vec::new();
    for (index, &peer) in peers.iter().enumerate() {
        let offset = peers_of(peer, local, pairs).take_while(|&other| other != own).count() as u64;
        let open = || {
            export_of(own)?;
            let link = medium.open(&config.ends[peer], export_of(peer)?, offset * inbox_bytes)?;
            probe::write(config, peer, &link)?;
            Ok(Link { inbox: inboxes + index as u64 * inbox_bytes, ..link })
        };
        match open() {
            Ok(link) => links[peer] = link,
            Err(cause) => failures.push((rank_at(own), rank_at(peer), cause)),
        }
    }
    let mut failures = tree.all_gather(failures)?.concat();

    // After that all-gather every peer has written, and all start to poll together.
    let has_failed = |&peer: &usize| {
        let pair = (rank_at(own), rank_at(peer));
        failures.iter().any(|&(a, b, _)| [(a, b), (b, a)].contains(&pair))
    };
    let opened = peers.into_iter().filter(|peer| !has_failed(peer)).collect();
    failures.extend(probe::prove(tree, config, opened, links)?);
    Ok(failures)
}
