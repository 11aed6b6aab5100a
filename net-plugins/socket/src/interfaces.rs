//! The interfaces and addresses to use, in order of preference.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oxccl_net::{Error, ErrorKind, Host, Result};

use crate::names::NameList;
use crate::sys::{self, PrivateSocket};

/// What container and VM managers call the interfaces that lead to their guests.
const VIRTUAL_PREFIXES: [&str; 11] =
    ["docker", "br-", "veth", "virbr", "vnet", "cni", "cali", "flannel", "lxc", "podman", "kube-"];

/// From the most promising to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    InfiniBand,
    Ordinary,
    Virtual,
    Loopback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix: u32,
}

impl Address {
    pub fn shares_subnet_with(&self, other: IpAddr) -> bool {
        let common = match (self.ip, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix
    }
}

/// The length of the subnet's prefix, if an interface in this network namespace has the address.
pub fn prefix_of(ip: IpAddr) -> Option<u32> {
    let assigned = crate::sys::assigned_addresses().ok()?;
    assigned.iter().find(|it| it.ip == ip).map(|it| it.prefix)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub class: Class,
    pub megabits: Option<u32>,
    pub pci_path: Option<PathBuf>,
    /// Never empty. IPv4 comes first.
    pub addresses: Vec<Address>,
}

impl Interface {
    /// What to bind to listen on `ip`, or to dial to reach it through this interface.
    pub fn socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.index).into()
            }
            _ => SocketAddr::new(ip, port),
        }
    }

    fn describe(name: String, index: u32, loopback: bool) -> Self {
        let folder = Path::new("/sys/class/net").join(name.split(':').next().unwrap_or(&name));
        let number = |file| fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u32>().ok();
        // /sys may show another namespace's interface of the same name.
        let ours = number("ifindex") == Some(index);
        let class = if loopback {
            Class::Loopback
        } else if name.starts_with("ib") {
            Class::InfiniBand
        } else if VIRTUAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            Class::Virtual
        } else {
            Class::Ordinary
        };
        let megabits = number("speed").filter(|&speed| ours && speed > 0);
        let pci_path = fs::canonicalize(folder.join("device")).ok().filter(|_| ours);
        Self { name, index, class, megabits, pci_path, addresses: Vec::new() }
    }
}

/// This network namespace, as `NCCL_SOCKET_IFNAME` and `NCCL_SOCKET_FAMILY` narrow it.
#[derive(Clone, Debug)]
pub struct Interfaces {
    /// Best first, and never empty. Loopback is last, unless it was asked for.
    pub usable: Vec<Interface>,
    /// Whether `NCCL_SOCKET_IFNAME` named them.
    pub chosen: bool,
    /// The loopback address, whatever `NCCL_SOCKET_IFNAME` says.
    pub loopback: Option<IpAddr>,
    /// Equal for two processes in one kernel and network namespace. Zero if /proc does not say.
    pub namespace: u64,
    own: Vec<IpAddr>,
}

impl Interfaces {
    pub fn find(host: &dyn Host) -> Result<Self> {
        let text = host.variable("NCCL_SOCKET_IFNAME").unwrap_or_default();
        let names = NameList::parse(&text);
        let family = Family::read(host);
        let assigned = sys::assigned_addresses().map_err(|error| {
            let why = sys::explain(&error);
            Error::new(ErrorKind::System, format!("cannot list the network interfaces: {why}"))
        })?;
        let own = assigned.iter().map(|entry| entry.ip).collect();
        let loopback = (assigned.iter().filter(|entry| entry.up && entry.ip.is_loopback()))
            .map(|entry| entry.ip)
            .min_by_key(|&ip| (!family.admits(ip), ip));
        let seen: Vec<_> = (assigned.iter())
            .map(|a| format!("{} {}{}", a.interface, a.ip, if a.up { "" } else { " (down)" }))
            .collect();
        let seen = if seen.is_empty() { "no address".into() } else { seen.join(", ") };

        let mut usable = Vec::<Interface>::new();
        for entry in assigned {
            if !entry.up || !names.admits(&entry.interface) || !family.admits(entry.ip) {
                continue;
            }
            let known = usable.iter().position(|known| known.name == entry.interface);
            let position = known.unwrap_or_else(|| {
                usable.push(Interface::describe(entry.interface, entry.index, entry.loopback));
                usable.len() - 1
            });
            if is_bindable(usable[position].socket_address(entry.ip, 0)) {
                usable[position].addresses.push(Address { ip: entry.ip, prefix: entry.prefix });
            }
        }
        drop_needless_link_local(&mut usable);
        usable.retain(|interface| !interface.addresses.is_empty());
        usable.iter_mut().for_each(|it| it.addresses.sort_by_key(|address| address.ip.is_ipv6()));
        usable
            .sort_by_key(|it| (names.position(&it.name), it.class, Reverse(it.megabits), it.index));

        if usable.is_empty() {
            let (kind, subject) = if names.entries.is_empty() {
                (ErrorKind::System, "there is no interface".into())
            } else {
                (ErrorKind::InvalidUsage, format!("NCCL_SOCKET_IFNAME={text} leaves no interface"))
            };
            let message = format!(
                "{subject} that is up and has {}; this host has {seen}. \
                 Bring one up, or correct the setting",
                family.wanted()
            );
            return Err(Error::new(kind, message));
        }
        for entry in names.entries.iter().filter(|_| names.chooses()) {
            if !usable.iter().any(|interface| names.matches(entry, &interface.name)) {
                let message = format!(
                    "NCCL_SOCKET_IFNAME={text}: \"{entry}\" matches no usable interface; \
                     this host has {seen}"
                );
                host.warn_of_setting(&message);
            }
        }
        Ok(Self {
            usable,
            chosen: names.chooses(),
            loopback,
            namespace: namespace().unwrap_or(0),
            own,
        })
    }

    /// Every usable address, with port 0: each interface's first, then each one's second, and so
    /// on, so that a list which is cut short still covers the most interfaces.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut all = Vec::new();
        for interface in &self.usable {
            let numbered = interface.addresses.iter().enumerate();
            all.extend(numbered.map(|(nth, it)| (nth, interface.socket_address(it.ip, 0))));
        }
        all.sort_by_key(|&(nth, _)| nth);
        all.into_iter().map(|(_, address)| address).collect()
    }

    /// Whether a peer in `namespace` is reached by loopback.
    pub fn is_here(&self, namespace: u64) -> bool {
        namespace != 0 && namespace == self.namespace
    }

    /// Whether any interface has `ip`, usable or not.
    pub(crate) fn owns(&self, ip: IpAddr) -> bool {
        self.own.contains(&ip)
    }

    /// The order in which to dial the addresses of a peer elsewhere. It is the peer's, but subnets
    /// of chosen interfaces go first, and addresses that this host has too go last. An IPv6
    /// link-local address is dialled through each interface that may lead to it.
    pub fn dialling_order(&self, advertised: &[SocketAddr]) -> Vec<SocketAddr> {
        let mut order = Vec::new();
        for &address in advertised {
            if address.is_ipv6() && is_link_local(address.ip()) {
                let links = self.usable.iter().filter(|it| it.class != Class::Loopback);
                order.extend(links.map(|it| it.socket_address(address.ip(), address.port())));
            } else {
                order.push(address);
            }
        }
        order.sort_by_key(|address| {
            let mut ours = self.usable.iter().flat_map(|interface| &interface.addresses);
            let favoured = self.chosen && ours.any(|it| it.shares_subnet_with(address.ip()));
            (self.own.contains(&address.ip()), !favoured)
        });
        order
    }

    /// The name of the usable interface that has `ip`.
    pub fn name_of(&self, ip: IpAddr) -> Option<&str> {
        let has = |it: &&Interface| it.addresses.iter().any(|address| address.ip == ip);
        self.usable.iter().find(has).map(|it| it.name.as_str()).or(ip.is_loopback().then_some("lo"))
    }
}

#[derive(Clone, Copy)]
enum Family {
    Any,
    V4,
    V6,
}

impl Family {
    fn read(host: &dyn Host) -> Self {
        let text = host.variable("NCCL_SOCKET_FAMILY").unwrap_or_default();
        match text.trim().to_ascii_uppercase().as_str() {
            "" => Self::Any,
            "AF_INET" => Self::V4,
            "AF_INET6" => Self::V6,
            _ => {
                let message =
                    format!("NCCL_SOCKET_FAMILY={text} is ignored; use AF_INET or AF_INET6");
                host.warn_of_setting(&message);
                Self::Any
            }
        }
    }

    fn admits(self, ip: IpAddr) -> bool {
        !matches!((self, ip), (Self::V4, IpAddr::V6(_)) | (Self::V6, IpAddr::V4(_)))
    }

    fn wanted(self) -> &'static str {
        match self {
            Self::Any => "an address",
            Self::V4 => "an IPv4 address (NCCL_SOCKET_FAMILY=AF_INET)",
            Self::V6 => "an IPv6 address (NCCL_SOCKET_FAMILY=AF_INET6)",
        }
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// Every interface gets a link-local address unasked, so they count only where there is no other.
fn drop_needless_link_local(interfaces: &mut [Interface]) {
    let outward = interfaces.iter().filter(|interface| interface.class != Class::Loopback);
    if outward.flat_map(|it| &it.addresses).any(|address| !is_link_local(address.ip)) {
        interfaces.iter_mut().for_each(|it| it.addresses.retain(|a| !is_link_local(a.ip)));
    }
}

/// An IPv6 address is listed even while it is tentative, or known to be a duplicate.
fn is_bindable(address: SocketAddr) -> bool {
    let bound = PrivateSocket::tcp(address).and_then(|socket| socket.bind(&address.into()));
    let code = bound.err().and_then(|error| error.raw_os_error());
    !matches!(code, Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
}

fn namespace() -> Option<u64> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()?;
    let namespace = fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    Some((boot >> 64) as u64 ^ boot as u64 ^ namespace)
}
