//! Finds the remote ranks that a rank should send to from another NIC than its own.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use oxccl_net::Detour;
use serde::{Deserialize, Serialize};

use super::plugin::Kind;
use super::transport::NetTransport;
use crate::algo::Placement;
use crate::control::Tree;
use crate::error::Result;
use crate::settings::Settings;

/// A rank's NICs, as its peers need to know them.
#[derive(Clone, Hash, PartialEq, Serialize, Deserialize)]
enum NicList {
    /// In the transport's own words.
    Described(Vec<u8>),
    /// Their names and port numbers, for a plugin, which does not say what reaches what.
    Named(Vec<(String, u32)>),
}

/// Collective. By rank, or `None` if no rank has a choice. `nics` are those of the local ranks.
pub fn find(
    tree: &mut Tree,
    transport: &NetTransport,
    placement: &Placement,
    nics: &[usize],
    settings: &Settings,
) -> Result<Option<Vec<Option<Detour>>>> {
    if transport.kind == Kind::Tcp {
        return Ok(None);
    }
    let (net, (host, local_rank)) = (&*transport.net, placement.local_rank_of(tree.rank));
    let names = || net.devices().iter().map(|nic| (nic.name.clone(), nic.port)).collect();
    let own = net.describe_devices().map_or_else(|| NicList::Named(names()), NicList::Described);
    let keeps_to_rails = settings.network.get("NCCL_CROSS_NIC").is_some_and(|it| it == "0");
    let has_choice =
        net.devices().len() > 1 && (keeps_to_rails || matches!(own, NicList::Described(_)));
    let mut hasher = DefaultHasher::new();
    own.hash(&mut hasher);
    let (digest, nic) = (hasher.finish(), nics[local_rank]);
    let all = tree.all_gather((has_choice, digest, nic))?;
    if !all.iter().any(|&(has_choice, ..)| has_choice) {
        return Ok(None);
    }

    // A host's ranks mostly have the same list, so only the first with each sends it.
    let is_first = all[..tree.rank].iter().all(|&(_, other, _)| other != digest);
    let lists = tree.all_gather(is_first.then(|| own.clone()))?;
    let lists: HashMap<_, _> =
        all.iter().zip(lists).filter_map(|(&(_, digest, _), list)| Some((digest, list?))).collect();
    let detour = |(peer, &(_, digest, peer_nic)): (usize, &(bool, u64, usize))| {
        let (peer_host, rail) = placement.local_rank_of(peer);
        let device = match lists.get(&digest).filter(|_| has_choice && peer_host != host)? {
            NicList::Described(devices) => return net.detour(nic, devices, peer_nic),
            _ if !keeps_to_rails => return None,
            list if *list == own => peer_nic,
            NicList::Named(_) => nics[rail % nics.len()],
        };
        (device != nic).then_some(Detour { device, is_optional: false })
    };
    Ok(Some(all.iter().enumerate().map(detour).collect()))
}
