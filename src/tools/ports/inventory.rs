//! This host's ports, each opened so that its traffic cannot take another.

use std::path::PathBuf;
use std::sync::Arc;

use oxccl_net::{Host, Level, Net};
use oxccl_net_socket::interfaces::Interfaces;
use oxccl_net_verbs::PortReport;
use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, PortResult, in_words};
use super::messages::NetEndpoint;
use super::tcp::TcpEndpoint;
use crate::settings::{Settings, Variables};
use crate::transport::net::plugin::{self, Candidate, Kind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortInfo {
    pub name: String,
    /// The rate of its link, as its driver gives it.
    pub megabits: Option<u32>,
    pub unusable: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransportPorts {
    pub name: String,
    pub ports: Vec<PortInfo>,
}

pub(super) struct OpenPort {
    pub name: String,
    pub megabits: Option<u32>,
    pub pci_path: Option<PathBuf>,
    pub endpoint: PortResult<Arc<dyn Endpoint>>,
}

/// The user's settings for a verbs transport of one port, which has no other to fall to.
struct OnePortHost {
    variables: Variables,
    port: String,
}

impl Host for OnePortHost {
    fn variable(&self, name: &str) -> Option<String> {
        match name {
            "NCCL_IB_HCA" => Some(format!("={}", self.port)),
            "OXCCL_IB_PATIENCE" => Some("0".into()),
            _ => self.variables.get(name),
        }
    }

    /// Pairs that fail are what the tests look for, and their errors have the causes.
    fn log(&self, _: Level, _: &str) {}
}

/// Each transport's name and ports, in order of preference.
pub(super) fn open_all(settings: &Settings) -> Vec<(String, Vec<OpenPort>)> {
    let open = |candidate: &Candidate| match (Kind::named(&candidate.name), &candidate.net) {
        // Even with no usable port, since other hosts may have theirs.
        (Kind::Verbs, _) => Some((candidate.name.clone(), verbs_ports(candidate, settings))),
        (Kind::Tcp, Ok(net)) => Some((net.name().into(), tcp_ports(&**net, settings))),
        (Kind::Plugin, Ok(net)) => Some((net.name().into(), plugin_ports(net))),
        (_, Err(_)) => None,
    };
    plugin::survey(settings).iter().filter_map(open).collect()
}

fn verbs_ports(candidate: &Candidate, settings: &Settings) -> Vec<OpenPort> {
    let (variables, root) = (&settings.network, &settings.sysfs_root);
    let open = |port: PortReport| {
        let endpoint = port.usable.and_then(|_| {
            candidate.net.as_ref().map_err(in_words)?;
            let host = OnePortHost { variables: variables.clone(), port: port.name.clone() };
            let net = oxccl_net_verbs::open(Arc::new(host), root).map_err(in_words)?;
            Ok(Arc::new(NetEndpoint { net, device: 0 }) as Arc<dyn Endpoint>)
        });
        OpenPort { name: port.name, megabits: port.megabits, pci_path: port.pci_path, endpoint }
    };
    let is_wanted =
        |port: &PortReport| !port.usable.as_ref().is_err_and(|why| why.starts_with("NCCL_IB_HCA"));
    let ports = oxccl_net_verbs::describe(Arc::new(variables.clone()), root);
    ports.into_iter().filter(is_wanted).map(open).collect()
}

fn tcp_ports(net: &dyn Net, settings: &Settings) -> Vec<OpenPort> {
    let mut interfaces = Interfaces::find(&settings.network).map_or(Vec::new(), |all| all.usable);
    interfaces.retain(|interface| net.devices().iter().any(|it| it.name == interface.name));
    let ports = interfaces.into_iter().map(|interface| OpenPort {
        name: interface.name.clone(),
        megabits: interface.megabits,
        pci_path: interface.pci_path.clone(),
        endpoint: Ok(Arc::new(TcpEndpoint(interface))),
    });
    ports.collect()
}

fn plugin_ports(net: &Arc<dyn Net>) -> Vec<OpenPort> {
    let devices = net.devices();
    let ports = devices.iter().enumerate().map(|(device, nic)| OpenPort {
        name: match devices.iter().filter(|other| other.name == nic.name).count() {
            1 => nic.name.clone(),
            _ => format!("{}/{device}", nic.name),
        },
        megabits: Some(nic.megabits),
        pci_path: nic.pci_path.clone(),
        endpoint: Ok(Arc::new(NetEndpoint { net: net.clone(), device })),
    });
    ports.collect()
}
