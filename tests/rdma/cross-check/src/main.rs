//! We read sysfs, and the `ibverbs` crate asks the kernel by ioctl. Both must find the same.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use oxccl_net::{Host, Level};

struct Loopback;

impl Host for Loopback {
    fn variable(&self, name: &str) -> Option<String> {
        (name == "NCCL_SOCKET_IFNAME").then(|| "lo".into())
    }

    fn log(&self, _: Level, _: &str) {}
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut their_devices, mut their_gids) = (BTreeSet::new(), BTreeSet::new());
    for device in &ibverbs::devices()? {
        let name = device.name().ok_or("a device has no name")?.to_str()?;
        // The crate leaves it in network order.
        their_devices.insert((name.to_owned(), u64::from_be(device.guid()?.into())));
        for entry in device.open()?.gid_table() {
            let halves = [entry.gid.subnet_prefix(), entry.gid.interface_id()].map(u128::from);
            let address = Ipv6Addr::from(halves[0] << 64 | halves[1]);
            // InfiniBand, RoCE v1 and RoCE v2 are numbered from 0.
            let port = format!("{name}:{}", entry.port_num);
            their_gids.insert((port, entry.gid_index, address, entry.gid_type));
        }
    }

    let net = oxccl_net_verbs::open(Arc::new(Loopback), Path::new("/"))?;
    let our_devices = net.devices().iter().map(|it| (it.name.clone(), it.guid)).collect();
    let mut our_gids = BTreeSet::new();
    for port in oxccl_net_verbs::describe(Arc::new(Loopback), Path::new("/")) {
        for gid in port.gids {
            let kind = gid.roce_version.unwrap_or(0).into();
            our_gids.insert((port.name.clone(), gid.index.into(), gid.address, kind));
        }
    }

    assert_eq!(their_devices, our_devices);
    assert_eq!(their_gids, our_gids);
    assert!(!our_gids.is_empty());
    println!("ibverbs agrees on {} devices and {} GIDs", our_devices.len(), our_gids.len());
    Ok(())
}
