//! The variables that this transport honours, read once when it is opened.

#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use oxccl_net::Host;
use oxccl_net::variables::{self, parsed};
use oxccl_net_socket::names::NameList;
use serde::{Deserialize, Serialize};

use crate::protocol::MAX_RAILS;

pub const MAX_QUEUE_PAIRS: usize = 128;

pub struct Settings {
    pub disabled: bool,
    pub ports: PortFilter,
    pub gid: GidPreference,
    pub traffic_class: u8,
    pub credit_traffic_class: u8,
    pub service_level: u8,
    pub partition_index: u16,
    pub timeout: u8,
    pub retries: u8,
    /// `None` leaves it to the card.
    pub queue_pairs: Option<usize>,
    /// `None` means as many as other connections have.
    pub p2p_queue_pairs: Option<usize>,
    pub splits_messages: bool,
    /// `None` leaves it to the link layer.
    pub adaptive_routing: Option<bool>,
    pub adaptive_threshold: u32,
    pub ece: bool,
    pub relaxed_ordering: bool,
    pub dma_buf: bool,
    pub force_peer_memory: Option<bool>,
    pub cross_nic: CrossNic,
    /// `None` leaves it to the card.
    pub merges_ports: Option<bool>,
    /// `None` leaves it to the interface.
    pub subnet_bits: Option<u8>,
    pub rails: usize,
    pub patience: Duration,
}

/// Whether a port may send to one on another rail. Of two ends' values, the earlier counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CrossNic {
    Never,
    /// The network may not join the rails.
    Try,
    Always,
}

pub struct GidPreference {
    pub index: Option<u8>,
    pub roce_version: u8,
    pub ipv6: bool,
    pub range: Option<AddressRange>,
}

impl Settings {
    pub fn read(host: &dyn Host) -> Self {
        let number = |name, range| variables::number(host, name, range);
        let byte = |name, range| number(name, range).map(|number| number as u8);
        let family = |text: &str| ["AF_INET", "AF_INET6"].iter().position(|name| *name == text);
        let traffic_class = byte("NCCL_IB_TC", -1..=255).unwrap_or(0);
        Self {
            disabled: host.variable("NCCL_IB_DISABLE").is_some_and(|it| variables::is_on(&it)),
            ports: parsed(host, "NCCL_IB_HCA", "a list of name[:port]", PortFilter::parse)
                .unwrap_or_default(),
            gid: GidPreference {
                index: byte("NCCL_IB_GID_INDEX", -1..=255),
                roce_version: byte("NCCL_IB_ROCE_VERSION_NUM", 1..=2).unwrap_or(2),
                ipv6: parsed(host, "NCCL_IB_ADDR_FAMILY", "AF_INET or AF_INET6", family) == Some(1),
                range: parsed(host, "NCCL_IB_ADDR_RANGE", "address/bits", AddressRange::parse),
            },
            traffic_class,
            credit_traffic_class: byte("NCCL_IB_FIFO_TC", -1..=255).unwrap_or(traffic_class),
            service_level: byte("NCCL_IB_SL", -1..=15).unwrap_or(0),
            partition_index: number("NCCL_IB_PKEY", 0..=0xffff).unwrap_or(0) as u16,
            timeout: byte("NCCL_IB_TIMEOUT", 0..=31).unwrap_or(20),
            retries: byte("NCCL_IB_RETRY_CNT", 0..=7).unwrap_or(7),
            queue_pairs: number("NCCL_IB_QPS_PER_CONNECTION", 1..=MAX_QUEUE_PAIRS as i64)
                .map(|pairs| pairs as usize),
            p2p_queue_pairs: number("RCCL_IB_QPS_PER_P2P", 0..=MAX_QUEUE_PAIRS as i64)
                .filter(|&pairs| pairs > 0)
                .map(|pairs| pairs as usize),
            splits_messages: number("NCCL_IB_SPLIT_DATA_ON_QPS", 0..=1) == Some(1),
            adaptive_routing: number("NCCL_IB_ADAPTIVE_ROUTING", -2..=1).map(|n| n == 1),
            adaptive_threshold: number("NCCL_IB_AR_THRESHOLD", -2..=u32::MAX.into()).unwrap_or(8192)
                as u32,
            ece: number("NCCL_IB_ECE_ENABLE", 0..=1) != Some(0),
            relaxed_ordering: number("NCCL_IB_PCI_RELAXED_ORDERING", 0..=2) != Some(0),
            dma_buf: number("NCCL_DMABUF_ENABLE", 0..=1) != Some(0),
            force_peer_memory: number("RCCL_FORCE_ENABLE_GDRDMA", -1..=1).map(|n| n == 1),
            cross_nic: match number("NCCL_CROSS_NIC", 0..=2) {
                Some(0) => CrossNic::Never,
                Some(1) => CrossNic::Always,
                _ => CrossNic::Try,
            },
            merges_ports: number("NCCL_IB_MERGE_NICS", 0..=1).map(|n| n == 1),
            subnet_bits: byte("NCCL_IB_SUBNET_PREFIX_LEN", 1..=32),
            rails: number("OXCCL_IB_RAILS", 1..=MAX_RAILS as i64).unwrap_or(2) as usize,
            patience: Duration::from_secs(number("OXCCL_IB_PATIENCE", 0..=86_400).unwrap_or(30)),
        }
    }
}

/// `NCCL_IB_HCA`. With no entry it admits every port.
#[derive(Default)]
pub struct PortFilter {
    list: NameList,
    /// Those of the list, as a name and perhaps a port.
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    fn parse(text: &str) -> Option<Self> {
        let list = NameList::parse(text);
        let entry = |entry: &String| {
            // A rail and a plane may follow the port.
            let mut fields = entry.split(':');
            let name = fields.next()?.to_owned();
            match fields.next() {
                None | Some("" | "-1") => Some((name, None)),
                Some(port) => Some((name, Some(port.parse().ok()?))),
            }
        };
        let entries = list.entries.iter().map(entry).collect::<Option<_>>()?;
        Some(Self { list, entries })
    }

    fn matches(&self, (name, number): &(String, Option<u8>), device: &str, port: u8) -> bool {
        self.list.matches(name, device) && number.is_none_or(|number| number == port)
    }

    pub fn admits(&self, device: &str, port: u8) -> bool {
        self.entries.is_empty()
            || self.entries.iter().any(|entry| self.matches(entry, device, port))
                != self.list.excludes
    }

    /// The entries that name none of `ports`.
    pub fn unmatched(&self, ports: &[(&str, u8)]) -> Vec<String> {
        let used = |entry| ports.iter().any(|&(device, port)| self.matches(entry, device, port));
        let spell = |(name, port): &(String, Option<u8>)| match port {
            Some(port) => format!("{name}:{port}"),
            None => name.clone(),
        };
        self.entries.iter().filter(|entry| !used(entry)).map(spell).collect()
    }
}

/// IPv4 ranges are held as GIDs hold their addresses: mapped into IPv6.
pub struct AddressRange {
    base: Ipv6Addr,
    bits: u32,
}

impl AddressRange {
    fn parse(text: &str) -> Option<Self> {
        let (address, bits) = text.split_once('/')?;
        let bits = u32::from(bits.parse::<u8>().ok()?);
        let (base, bits) = match address.parse().ok()? {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), bits + 96),
            IpAddr::V6(address) => (address, bits),
        };
        (bits <= 128).then_some(Self { base, bits })
    }

    pub fn holds(&self, address: Ipv6Addr) -> bool {
        (self.base.to_bits() ^ address.to_bits()).leading_zeros() >= self.bits
    }
}
