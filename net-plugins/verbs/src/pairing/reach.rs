//! What two ports' addresses say of whether they can meet.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::discovery::LinkLayer;

/// A port as its host describes it to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OfferedPort {
    /// As `device:port`.
    pub name: String,
    /// Its place among its host's ports, in order of name.
    pub index: usize,
    /// The index of the first of the ports that are merged with it.
    pub group: usize,
    pub megabits: u32,
    pub layer: LinkLayer,
    pub roce_version: Option<u8>,
    pub address: Ipv6Addr,
    /// How many of the address's 128 bits name its subnet, on RoCE.
    pub prefix: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// They are on one IP subnet.
    Subnet,
    /// They have one prefix, but so have separate networks: InfiniBand's, or a link-local one.
    Prefix,
    /// They meet if a router joins their subnets.
    Routed,
}

/// What keeps two ports apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Layer,
    InfiniBandSubnet,
    RoceVersion,
    Family,
}

impl OfferedPort {
    pub fn describe(&self) -> String {
        format!("{} ({})", self.name, self.address.to_canonical())
    }

    fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    /// The bits above may hold a router's LID, which differs within a subnet.
    fn infiniband_subnet(&self) -> u16 {
        self.address.segments()[3]
    }

    pub fn reach(&self, other: &Self) -> Result<Reach, Mismatch> {
        let common = (self.address.to_bits() ^ other.address.to_bits()).leading_zeros();
        let versions = self.roce_version.zip(other.roce_version);
        match self.layer {
            layer if layer != other.layer => Err(Mismatch::Layer),
            LinkLayer::InfiniBand if self.infiniband_subnet() != other.infiniband_subnet() => {
                Err(Mismatch::InfiniBandSubnet)
            }
            LinkLayer::InfiniBand => Ok(Reach::Prefix),
            _ if versions.is_some_and(|(own, other)| own != other) => Err(Mismatch::RoceVersion),
            _ if self.is_ipv4() != other.is_ipv4() => Err(Mismatch::Family),
            _ if common < self.prefix.max(other.prefix) => Ok(Reach::Routed),
            _ if crate::discovery::gid::is_link_local(self.address) => Ok(Reach::Prefix),
            _ => Ok(Reach::Subnet),
        }
    }
}

impl Mismatch {
    /// With the remedy.
    pub fn explain(self, from: &OfferedPort, to: &OfferedPort) -> String {
        let side = |port: &OfferedPort| {
            let fact = match self {
                Self::Layer => format!("is {}", port.layer.name()),
                Self::InfiniBandSubnet => {
                    format!("is on InfiniBand subnet {:#x}", port.infiniband_subnet())
                }
                Self::RoceVersion => format!("uses RoCE v{}", port.roce_version.unwrap_or(0)),
                Self::Family if port.is_ipv4() => "has an IPv4 address".into(),
                Self::Family => "has an IPv6 address".into(),
            };
            format!("{} {fact}", port.describe())
        };
        let remedy = match self {
            Self::Layer => "choose ports of one kind with NCCL_IB_HCA",
            Self::InfiniBandSubnet => "choose ports of one subnet with NCCL_IB_HCA",
            Self::RoceVersion => "check NCCL_IB_GID_INDEX and NCCL_IB_ROCE_VERSION_NUM",
            Self::Family => "check NCCL_IB_GID_INDEX and NCCL_IB_ADDR_FAMILY",
        };
        format!("{}, but {}; {remedy}", side(from), side(to))
    }
}
