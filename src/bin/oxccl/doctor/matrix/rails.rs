//! Sorts the hosts' ports into rails.

use oxccl::tools::ports::{PortInfo, TransportPorts};

use super::results::{Port, Rail};

/// The one that most hosts prefer. A host that lacks it is then the odd one out.
pub fn choose_transport(hosts: &[Vec<TransportPorts>]) -> Option<String> {
    let is_usable = |it: &&TransportPorts| it.ports.iter().any(|port| port.unusable.is_none());
    let preferred = hosts.iter().filter_map(|transports| {
        let name = &transports.iter().find(is_usable)?.name;
        Some((name, transports.iter().filter(is_usable).count()))
    });
    let preferred = Vec::from_iter(preferred);
    // In a tie, the host with more to choose from has chosen the better.
    let merit = |(name, choices): &&(&String, usize)| {
        (preferred.iter().filter(|other| other.0 == *name).count(), *choices)
    };
    preferred.iter().rev().max_by_key(merit).map(|(name, _)| name.to_string())
}

/// Ports of one name form a rail, as in the verbs transport. The names are those of the most usual
/// host, and a host's other ports fill its gaps in order.
pub fn arrange(hosts: Vec<Vec<PortInfo>>) -> Vec<Rail> {
    let names = |ports: &Vec<PortInfo>| Vec::from_iter(ports.iter().map(|port| port.name.clone()));
    let (size, lists) = (hosts.len(), Vec::from_iter(hosts.iter().map(names)));
    let merit = |list: &&Vec<String>| {
        (!list.is_empty(), lists.iter().filter(|other| other == list).count(), list.len())
    };
    let usual = lists.iter().rev().max_by_key(merit).cloned().unwrap_or_default();
    let empty = |name: &String| Rail {
        name: name.clone(),
        ports: vec![None; size],
        gigabits: vec![vec![None; size]; size],
    };
    let mut rails = Vec::from_iter(usual.iter().map(empty));
    for (host, mut ports) in hosts.into_iter().enumerate() {
        ports.sort_by_key(|port| !usual.contains(&port.name));
        for info in ports {
            let free = || (0..rails.len()).filter(|&rail| rails[rail].ports[host].is_none());
            let named = free().find(|&rail| rails[rail].name == info.name);
            let rail = named.or(free().find(|&rail| rail < usual.len())).unwrap_or_else(|| {
                rails.push(empty(&info.name));
                rails.len() - 1
            });
            rails[rail].ports[host] = Some(Port { info, failure: None });
        }
    }
    rails
}
