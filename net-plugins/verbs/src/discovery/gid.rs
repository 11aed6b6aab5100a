//! Which entry of a port's GID table to send from.

use std::fmt;

use super::sysfs::{Gid, LinkLayer};
use crate::settings::GidPreference;

impl Gid {
    fn is_link_local(&self) -> bool {
        match self.address.to_ipv4_mapped() {
            Some(address) => address.is_link_local(),
            None => self.address.is_unicast_link_local(),
        }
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
        roce.then_some((other_version, gid.is_link_local(), other_family))
    };
    let best =
        table.iter().filter(|gid| range.is_none_or(|r| r.holds(gid.address))).min_by_key(rank);
    best.cloned().ok_or_else(|| refuse("NCCL_IB_ADDR_RANGE".into()))
}
