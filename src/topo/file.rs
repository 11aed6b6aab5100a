//! Reads NCCL's topology XML, which says where the devices of a virtual machine really sit.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use oxccl_net::Properties;
use oxccl_net::variables::integer;
use roxmltree::{Document, Node};

use super::pci::PciAddress;
use super::place::PciPlace;
use crate::settings::{self, Settings};

/// Where NCCL and RCCL look if `NCCL_TOPO_FILE` is unset.
pub const DEFAULT_PATH: &str = "var/run/nvidia-topologyd/virtualTopology.xml";
/// Real machines have up to five.
const MOST_SWITCHES: usize = 16;

/// The default lists nothing.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct TopologyFile {
    /// Devices and switches, by bus id.
    pci: BTreeMap<String, PciPlace>,
    nets: Vec<ListedNet>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ListedNet {
    name: String,
    port: Option<u32>,
    pub place: PciPlace,
    pub megabits: Option<u32>,
}

/// A line, and what is wrong there.
type Fault = (usize, String);

impl TopologyFile {
    /// The error is a whole warning.
    pub fn read(settings: &Settings) -> Result<Self, String> {
        let default = settings.sysfs_root.join(DEFAULT_PATH);
        let path = settings.topo_file.as_ref().unwrap_or(&default);
        let outcome = match settings::read_text(path) {
            Ok(text) => Self::parse(&text)
                .map_err(|(line, fault)| format!("{}:{line}: {fault}", path.display())),
            Err(cause) if settings.topo_file.is_none() && cause.kind() == ErrorKind::NotFound => {
                Ok(Self::default())
            }
            Err(cause) => Err(format!("cannot read {}: {cause}", path.display())),
        };
        outcome.map_err(|fault| {
            format!(
                "the topology file is not used: {fault}. Correct it, or NCCL_TOPO_FILE; without \
                 it, a virtual machine may lose GPUDirect"
            )
        })
    }

    pub fn parse(text: &str) -> Result<Self, Fault> {
        let document = Document::parse(text).map_err(|error| {
            use roxmltree::Error::{UnclosedRootNode, UnexpectedEndOfStream};
            match error {
                UnclosedRootNode | UnexpectedEndOfStream => {
                    (text.lines().count(), "the file ends before </system>".into())
                }
                _ => (error.pos().row as usize, error.to_string()),
            }
        })?;
        let system = document.root_element();
        if !system.has_tag_name("system") {
            return Err(fault(system, "is not <system>, so this is no topology file"));
        }
        let mut file = Self::default();
        for node in system.children().filter(Node::is_element) {
            match node.tag_name().name() {
                "cpu" => {
                    let numa =
                        number(node, "numaid")?.ok_or_else(|| fault(node, "has no numaid"))?;
                    // -1 stands for an unknown node.
                    file.add(
                        node,
                        &PciPlace { numa: numa.try_into().ok(), ..PciPlace::default() },
                    )?;
                }
                "pci" | "nic" => return Err(fault(node, "must be inside a <cpu>")),
                _ => {}
            }
        }
        if file == Self::default() {
            return Err(fault(system, "lists no device"));
        }
        Ok(file)
    }

    /// Adds what is inside `parent`, which is at `place`. As in NCCL, unknown elements are passed
    /// over, and a device's first mention counts.
    fn add(&mut self, parent: Node, place: &PciPlace) -> Result<(), Fault> {
        for node in parent.children().filter(|node| node.has_tag_name("pci")) {
            if place.switches.len() >= MOST_SWITCHES {
                return Err(fault(node, &format!("is under more than {MOST_SWITCHES} switches")));
            }
            let bus = bus_id(node)?;
            let switches = place.switches.iter().chain(&place.bus).cloned().collect();
            let place = PciPlace { numa: place.numa, switches, bus: Some(bus.clone()) };
            self.pci.entry(bus).or_insert_with(|| place.clone());
            self.add(node, &place)?;
        }
        let nics = parent.children().filter(|node| node.has_tag_name("nic"));
        for net in nics.flat_map(|nic| nic.children()).filter(|node| node.has_tag_name("net")) {
            let Some(name) = net.attribute("name") else { continue };
            let port = number(net, "port")?.and_then(|port| port.try_into().ok());
            let speed = number(net, "speed")?.filter(|&speed| speed > 0);
            let megabits = speed.and_then(|speed| speed.try_into().ok());
            self.nets.push(ListedNet { name: name.into(), port, place: place.clone(), megabits });
        }
        Ok(())
    }

    /// Where a device sits that sysfs shows at `seen`. The file speaks for the device if it lists
    /// it, and else for the nearest switch above it that it lists.
    pub fn correct(&self, seen: PciPlace) -> PciPlace {
        let path: Vec<_> = seen.switches.iter().chain(&seen.bus).collect();
        let listed = (0..path.len()).rev().find_map(|at| Some((at, self.pci.get(path[at])?)));
        let Some((at, listed)) = listed else { return seen };
        let switches = listed.switches.iter().chain(&seen.switches[at..]).cloned().collect();
        PciPlace { numa: listed.numa, switches, bus: seen.bus }
    }

    pub fn device(&self, address: PciAddress) -> Option<&PciPlace> {
        self.pci.get(&address.to_string())
    }

    pub fn net(&self, nic: &Properties) -> Option<&ListedNet> {
        let named = self.nets.iter().filter(|net| net.name == nic.name);
        named.min_by_key(|net| net.port != Some(nic.port))
    }
}

fn fault(node: Node, problem: &str) -> Fault {
    let line = node.document().text_pos_at(node.range().start).row;
    (line as usize, format!("<{:.40}> {problem}", node.tag_name().name()))
}

fn number(node: Node, name: &str) -> Result<Option<i128>, Fault> {
    let Some(text) = node.attribute(name).map(str::trim).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let refusal = || fault(node, &format!("has {name}=\"{text:.40}\", which is no integer"));
    integer(text.as_bytes()).map(Some).ok_or_else(refusal)
}

/// As sysfs spells it. A made-up switch may have numbers that no bus has room for.
fn bus_id(node: Node) -> Result<String, Fault> {
    let text = node.attribute("busid").ok_or_else(|| fault(node, "has no busid"))?.trim();
    let fields: Option<Vec<_>> =
        text.split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok()).collect();
    match fields.as_deref() {
        Some([domain, bus, device, function]) => {
            Ok(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
        }
        _ => Err(fault(node, &format!("has busid=\"{text:.40}\"; write it as 0000:c1:00.0"))),
    }
}
