//! The log's lines about the network in use. They keep NCCL's phrases, by which guides and acceptance
//! tests confirm RDMA.

use std::fs;

use oxccl_net::Properties;

use super::links::RemoteLinks;
use super::net_fifo::{FifoKey, NetFifo};
use super::plugin::Kind;
use crate::algo::Class;
use crate::log;
use crate::settings::Settings;

fn gpu_direct_suffix(is_on_gpu: bool) -> &'static str {
    if is_on_gpu { "/GDRDMA" } else { "" }
}

fn name_port(
    kind: Kind,
    Properties { name, port, .. }: &Properties,
    settings: &Settings,
) -> String {
    if kind == Kind::Tcp {
        return name.clone();
    }
    let file =
        settings.sysfs_root.join(format!("sys/class/infiniband/{name}/ports/{port}/link_layer"));
    let is_roce = fs::read_to_string(file).is_ok_and(|layer| layer.trim() == "Ethernet");
    format!("{name}:{port}/{}", if is_roce { "RoCE" } else { "IB" })
}

pub fn opened(links: &RemoteLinks, settings: &Settings) {
    let (net, kind) = (&links.transport.net, links.transport.kind);
    let name = net.name();
    // A plugin lists its own ports.
    if kind != Kind::Plugin && log::wants_info(log::Subsystem::Init) {
        let ports = net.devices().iter().enumerate();
        let ports =
            ports.map(|(index, port)| format!(" [{index}]{}", name_port(kind, port, settings)));
        let line = format!("NET/{name} : Using{}", String::from_iter(ports));
        if log::first_time(&line) {
            log::info!(Init, "{line}");
        }
    }
    log::info!(Init, "Using network {name}");
    // vLLM's guide has the phrase without the NIC's number.
    let suffix = gpu_direct_suffix(links.arena.is_some());
    log::info!(Init, "rank {}: large messages [send] via NET/{name}{suffix}", links.rank);
}

pub fn connected(links: &RemoteLinks, fifo: &NetFifo) {
    let FifoKey { peer, class, sending } = fifo.key;
    let (from, to, direction) =
        if sending { (links.rank, peer, "send") } else { (peer, links.rank, "receive") };
    let purpose = match class {
        Class::Small => "small collectives",
        Class::Bulk => "large collectives",
        Class::P2p => "sends and receives",
        Class::Pooled => "long sends and receives",
        Class::Rail => "small all-to-alls",
    };
    log::info!(
        Init,
        "Channel 00/{} : {from}[{}] -> {to}[{}] [{direction}] via NET/{}/{}{} for {purpose}",
        class as usize,
        links.ordinals[from],
        links.ordinals[to],
        links.transport.net.name(),
        links.nic_for(fifo.key),
        gpu_direct_suffix(fifo.gpu_slots().is_some())
    );
}
