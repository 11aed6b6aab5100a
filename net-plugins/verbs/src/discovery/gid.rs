//! Which entry of a port's GID table to send from.

use std::fmt;
use std::net::Ipv6Addr;

use super::sysfs::{Gid, LinkLayer};
use crate::settings::GidPreference;

pub fn is_link_local(address: Ipv6Addr) -> bool {
    match address.to_ipv4_mapped() {
        Some(address) => address.is_link_local(),
        None => address.is_unicast_link_local(),
    }
}

/// How many of a GID's 128 bits name its IP subnet. `ipv4_bits` overrides the interface's mask.
pub fn prefix(address: Ipv6Addr, ipv4_bits: Option<u8>) -> u32 {
    let assigned = || oxccl_net_socket::interfaces::prefix_of(address.to_canonical());
    match address.to_ipv4_mapped() {
        Some(_) => 96 + ipv4_bits.map(u32::from).or_else(assigned).unwrap_or(24),
        None => assigned().unwrap_or(64),
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.index, self.address.to_canonical())?;
        if let Some(version) = self.roce_version {
            write!(f, ", RoCE v{version}")?;
        }
        if let Some(interface) = &self.interface {
            write!(f, ", {interface}")?;
        }
        write!(f, ")")
    }
}

/// An index or a range must be met. The rest are preferences: the version first, then a routable
/// address, then the family.
pub fn choose(table: &[Gid], layer: LinkLayer, preference: &GidPreference) -> Result<Gid, String> {
    let roce = layer == LinkLayer::Roce;
    let refuse = |setting: String| {
        let choices = table.iter().map(Gid::to_string).collect::<Vec<_>>().join(", ");
        format!("{setting} matches no GID; unset it to have one chosen, or pick from {choices}")
    };
    if table.is_empty() {
        let remedy = if roce { "give its interface an address" } else { "start a subnet manager" };
        return Err(format!("its GID table is empty; {remedy}"));
    }
    // Jobs set an index for their RoCE ports, which says nothing about an InfiniBand one.
    let named = preference
        .index
        .map(|index| (index, table.iter().find(|gid| gid.index == u16::from(index))));
    match named {
        Some((_, Some(gid))) => return Ok(gid.clone()),
        Some((index, None)) if roce => return Err(refuse(format!("NCCL_IB_GID_INDEX={index}"))),
        _ => {}
    }
    let range = preference.range.as_ref().filter(|_| roce);
    let rank = |gid: &&Gid| {
        let other_version = gid.roce_version != Some(preference.roce_version);
        let other_family = gid.address.to_ipv4_mapped().is_none() != preference.ipv6;
        roce.then_some((other_version, is_link_local(gid.address), other_family))
    };
    let best =
        table.iter().filter(|gid| range.is_none_or(|r| r.holds(gid.address))).min_by_key(rank);
    best.cloned().ok_or_else(|| refuse("NCCL_IB_ADDR_RANGE".into()))
}
