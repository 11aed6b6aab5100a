//! The transports, their NICs, and whether those can reach GPU memory.

use std::sync::Arc;

use oxccl_net::Net;
use oxccl_net_verbs::PortReport;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::gpus::Devices;
use crate::settings::Settings;
use crate::topo::GpuId;
use crate::transport::net::NetTransport;
use crate::transport::net::plugin::{self, Candidate, Kind, Unusable};
use crate::transport::try_gpu_direct;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    /// In order of preference.
    pub transports: Vec<TransportInfo>,
    pub rdma_ports: Vec<RdmaPort>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportInfo {
    pub name: String,
    /// Why it cannot be used, if so.
    pub unusable: Option<String>,
    pub nics: Vec<Nic>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub megabits: u32,
    /// The GPUs that would use it, each with its distance.
    pub gpus: Vec<(usize, String)>,
    pub gpu_direct: bool,
    pub gpu_direct_reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaPort {
    pub name: String,
    pub link_layer: String,
    pub state: String,
    pub gids: Vec<String>,
    /// The GID that the built-in transport takes.
    pub gid: Option<String>,
    pub unusable: Option<String>,
}

pub fn survey(settings: &Settings, gpus: &Devices, problems: &mut Vec<Problem>) -> Network {
    let candidates = plugin::survey(settings);
    plugin::notices(&candidates).give();
    let describe = |candidate: &Candidate| TransportInfo {
        name: candidate.name.clone(),
        unusable: candidate.net.as_ref().err().map(Unusable::to_string),
        nics: candidate.net.iter().flat_map(|net| nics(net, settings, gpus)).collect(),
    };
    let ports = oxccl_net_verbs::describe(Arc::new(settings.network.clone()), &settings.sysfs_root);
    let network = Network {
        transports: candidates.iter().map(describe).collect(),
        rdma_ports: ports.into_iter().map(rdma_port).collect(),
    };
    for candidate in candidates.iter().filter(|each| matches!(each.net, Err(Unusable::Failed(_)))) {
        let remedy = "fix the plugin, or set NCCL_NET_PLUGIN=none";
        problems.push(Problem::warning("plugin", candidate, remedy));
    }
    problems.extend(judge(&network, !gpus.is_empty()));
    network
}

fn judge(network: &Network, has_gpus: bool) -> Option<Problem> {
    let causes = || {
        let cause =
            |each: &TransportInfo| Some(format!("{}: {}", each.name, each.unusable.as_ref()?));
        network.transports.iter().filter_map(cause).collect::<Vec<_>>().join(". ")
    };
    let Some(first) = network.transports.iter().find(|transport| transport.unusable.is_none())
    else {
        let what = format!("no network can be used, so jobs cannot span hosts. {}", causes());
        return Some(Problem::warning("no-network", what, "check NCCL_NET and NCCL_SOCKET_IFNAME"));
    };
    if network.rdma_ports.is_empty() {
        return None;
    }
    if Kind::named(&first.name) == Kind::Tcp {
        let what = format!("jobs will use TCP, although there are RDMA ports. {}", causes());
        let remedy =
            "bring a port up, install rdma-core, and check NCCL_IB_DISABLE and NCCL_IB_HCA";
        return Some(Problem::warning("rdma-unused", what, remedy));
    }
    let staged =
        first.nics.iter().find(|nic| has_gpus && !nic.gpus.is_empty() && !nic.gpu_direct)?;
    Some(Problem::warning(
        "no-gpudirect",
        format!("{} must copy through host memory: {}", staged.name, staged.gpu_direct_reason),
        "it takes a NIC within NCCL_NET_GDR_LEVEL of the GPU, and either a peer memory module or a \
         kernel with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY",
    ))
}

fn rdma_port(port: PortReport) -> RdmaPort {
    RdmaPort {
        name: port.name,
        link_layer: port.link_layer.into(),
        state: port.state,
        gids: port.gids.iter().map(ToString::to_string).collect(),
        gid: port.usable.as_ref().ok().map(|usable| usable.gid.to_string()),
        unusable: port.usable.err(),
    }
}

fn nics(net: &Arc<dyn Net>, settings: &Settings, gpus: &Devices) -> Vec<Nic> {
    let ids: Vec<_> = gpus.iter().map(|gpu| GpuId::of(gpu.info())).collect();
    let transport = NetTransport::new(net.clone());
    let topology = transport.topology(settings);
    let transport = transport.with_merged_nics(&ids, settings);
    let chosen = topology.choose_nics(&ids, net.devices());
    let describe = |(index, nic): (usize, &oxccl_net::Properties)| {
        let distance = |gpu: usize| topology.distance(&ids[gpu], nic);
        let nearest = (0..gpus.len()).min_by_key(|&gpu| distance(gpu));
        let trial = match nearest {
            Some(gpu) => try_gpu_direct(net.clone(), index, &*gpus[gpu], distance(gpu), settings),
            None => Err(format!("there is no GPU to try; {}", nic.gpu_direct.reason)),
        };
        let users =
            (0..gpus.len()).filter(|&gpu| transport.merged_with(chosen[gpu]).contains(&index));
        Nic {
            name: nic.name.clone(),
            megabits: nic.megabits,
            gpus: users.map(|gpu| (gpu, distance(gpu).to_string())).collect(),
            gpu_direct: trial.is_ok(),
            gpu_direct_reason: trial.unwrap_or_else(|cause| cause),
        }
    };
    net.devices().iter().enumerate().map(describe).collect()
}
