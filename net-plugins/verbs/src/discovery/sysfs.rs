//! RDMA ports as /sys/class/infiniband shows them. Any file may be missing or hold anything.

use std::fs::{self, File};
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const DEVICES: &str = "sys/class/infiniband";
/// The kernel fills at most a page, and the attributes read here are one short line.
const LONGEST_ATTRIBUTE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    InfiniBand,
    Roce,
}

impl LinkLayer {
    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u16,
    pub address: Ipv6Addr,
    pub roce_version: Option<u8>,
    pub interface: Option<String>,
}

#[derive(Clone, Debug)]
pub struct SysfsPort {
    pub device: String,
    pub number: u8,
    pub folder: PathBuf,
    pub pci_path: Option<PathBuf>,
    pub guid: u64,
    pub state: String,
    /// `None` for iWARP, EFA and others that have no plain reliable connections.
    pub layer: Option<LinkLayer>,
    pub megabits: Option<u32>,
}

impl SysfsPort {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    /// The entries that are in use, in order of index.
    pub fn gids(&self) -> Vec<Gid> {
        self.gids_numbered::<u16>()
    }

    /// Those that a queue pair can send from: it holds the index in a byte.
    pub fn source_gids(&self) -> Vec<Gid> {
        self.gids_numbered::<u8>()
    }

    fn gids_numbered<N: FromStr + Ord + Into<u16>>(&self) -> Vec<Gid> {
        let entry = |(index, path): (N, PathBuf)| {
            let index = index.into();
            let address: Ipv6Addr = attribute(&path)?.parse().ok()?;
            // An unused InfiniBand entry keeps its subnet prefix.
            if address.to_bits() as u64 == 0 {
                return None;
            }
            let detail = |kind| attribute(&self.folder.join(format!("gid_attrs/{kind}/{index}")));
            let roce_version = match detail("types").as_deref() {
                Some("RoCE v2") => Some(2),
                Some("IB/RoCE v1") if self.layer == Some(LinkLayer::Roce) => Some(1),
                _ => None,
            };
            Some(Gid { index, address, roce_version, interface: detail("ndevs") })
        };
        numbered(&self.folder.join("gids")).into_iter().filter_map(entry).collect()
    }
}

/// In order of name, with mlx5_2 before mlx5_10.
pub fn ports(root: &Path) -> Vec<SysfsPort> {
    let mut devices = entries(&root.join(DEVICES));
    devices.sort_by_cached_key(|(name, _)| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), name.len(), name.clone())
    });
    devices.iter().flat_map(|(name, folder)| ports_of(name, folder)).collect()
}

fn ports_of(device: &str, folder: &Path) -> Vec<SysfsPort> {
    let guid = attribute(&folder.join("node_guid"))
        .and_then(|text| u64::from_str_radix(&text.replace(':', ""), 16).ok());
    let iwarp = labelled(&folder.join("node_type")).is_some_and(|kind| kind == "RNIC");
    let pci_path = fs::canonicalize(folder.join("device")).ok();
    let port = |(number, folder): (u8, PathBuf)| SysfsPort {
        device: device.to_owned(),
        number,
        pci_path: pci_path.clone(),
        guid: guid.unwrap_or(0),
        state: labelled(&folder.join("state")).unwrap_or_else(|| "in an unknown state".into()),
        layer: match attribute(&folder.join("link_layer")).as_deref() {
            Some("InfiniBand") => Some(LinkLayer::InfiniBand),
            Some("Ethernet") if !iwarp => Some(LinkLayer::Roce),
            _ => None,
        },
        megabits: attribute(&folder.join("rate")).and_then(|rate| megabits(&rate)),
        folder,
    };
    numbered(&folder.join("ports")).into_iter().map(port).collect()
}

/// From "2.5 Gb/sec (1X SDR)".
fn megabits(rate: &str) -> Option<u32> {
    let gigabits: f64 = rate.split_once(" Gb/sec")?.0.parse().ok()?;
    (0.001..=1e6).contains(&gigabits).then_some((gigabits * 1000.0) as u32)
}

pub fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect()
}

fn numbered<N: FromStr + Ord>(folder: &Path) -> Vec<(N, PathBuf)> {
    let parse = |(name, path): (String, PathBuf)| Some((name.parse().ok()?, path));
    let mut found: Vec<_> = entries(folder).into_iter().filter_map(parse).collect();
    found.sort();
    found
}

fn attribute(path: &Path) -> Option<String> {
    let mut text = String::new();
    let length = File::open(path).ok()?.take(LONGEST_ATTRIBUTE).read_to_string(&mut text).ok()?;
    let text = text.trim();
    (!text.is_empty() && (length as u64) < LONGEST_ATTRIBUTE).then(|| text.to_owned())
}

/// The word of "4: ACTIVE".
fn labelled(path: &Path) -> Option<String> {
    Some(attribute(path)?.split_once(": ")?.1.to_owned())
}
