//! PCI devices, as sysfs shows them.

use std::fmt;
use std::path::{Path, PathBuf};

use super::place::PciPlace;
use super::sysfs;

const DEVICES: &str = "sys/bus/pci/devices";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    /// The bus, the device and the function, in 8, 5 and 3 bits.
    pub location: u16,
}

impl PciAddress {
    /// As in `0000:c1:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let field = |text, bits: u32| u16::from_str_radix(text, 16).ok().filter(|n| n >> bits == 0);
        let location = field(bus, 8)? << 8 | field(device, 5)? << 3 | field(function, 3)?;
        Some(Self { domain: u32::from_str_radix(domain, 16).ok()?, location })
    }

    /// A GPU's partition has its number in place of the function, and is no PCI device itself.
    pub fn of_whole_device(self, root: &Path) -> Self {
        let whole = Self { location: self.location & !7, ..self };
        if self == whole || self.folder(root).exists() { self } else { whole }
    }

    fn folder(self, root: &Path) -> PathBuf {
        root.join(DEVICES).join(self.to_string())
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [bus, slot] = self.location.to_be_bytes();
        write!(formatter, "{:04x}:{bus:02x}:{:02x}.{}", self.domain, slot >> 3, slot & 7)
    }
}

#[derive(Clone, Debug)]
pub struct PciDevice {
    pub numa: Option<u32>,
    /// Its path holds the host bridge, the root port, two ports for each switch, and the device.
    pub folder: PathBuf,
    /// How many of the last ports belong to the device itself, as on AMD's GPUs.
    own_ports: usize,
}

fn address_of(folder: &Path) -> Option<PciAddress> {
    PciAddress::parse(folder.file_name()?.to_str()?)
}

impl PciDevice {
    /// The device that `path` is, or is part of.
    pub(super) fn at(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let folder = path.ancestors().find(|folder| address_of(folder).is_some())?;
        // The kernel writes -1 if it knows of no node.
        let numa = sysfs::value(&folder.join("numa_node"));
        Some(Self { numa, folder: folder.into(), own_ports: 0 })
    }

    pub(super) fn of_gpu(root: &Path, address: PciAddress) -> Option<Self> {
        let place = Self::at(&address.folder(root))?;
        let vendor = |folder: &Path| sysfs::text(&folder.join("vendor")).ok();
        let own = vendor(&place.folder);
        let ports = place.folder.ancestors().skip(1);
        let own_ports = ports.take_while(|port| own.is_some() && vendor(port) == own).count();
        Some(Self { own_ports, ..place })
    }

    /// All the devices that this one's driver has, in order.
    pub(super) fn all_of_driver(&self) -> Vec<PciAddress> {
        sysfs::entries(&self.folder.join("driver"), PciAddress::parse).unwrap_or_default()
    }

    pub(super) fn place(&self) -> PciPlace {
        let mut path = self.folder.ancestors().map_while(address_of).map(|it| it.to_string());
        let bus = path.next();
        // Going up, a switch has a downstream port and then an upstream one. A root port is alone.
        let mut switches: Vec<_> = path.skip(1).step_by(2).skip(self.own_ports / 2).collect();
        switches.reverse();
        PciPlace { numa: self.numa, switches, bus }
    }
}
