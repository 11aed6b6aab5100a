//! This process's settings, its interfaces, and the sockets on which it listens.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use oxccl_net_socket::PrivateSocket;
use oxccl_net_socket::interfaces::Interfaces;
use rustix_futex_sync::Mutex;
use socket2::{Domain, SockAddr, Socket, Type};

use super::ServerAddress;
use super::requests::{BuildInfo, WIRE_VERSION};
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, PerProcess, Token};
use crate::settings::{Settings, Variables};

/// A port that is free on one address may be taken on the next.
const PORTS_TRIED: usize = 64;

static SETTINGS: PerProcess<Mutex<Option<Arc<Settings>>>> = PerProcess::new();

/// Takes the network settings and deadlines. Call it before making an id or a communicator.
/// The interfaces are chosen once, for the process's first.
pub fn configure(settings: &Settings) {
    os::allow_descriptors();
    *SETTINGS.get().lock() = Some(Arc::new(settings.clone()));
}

pub fn settings() -> Arc<Settings> {
    SETTINGS.get().lock().get_or_insert_default().clone()
}

pub fn this_build() -> BuildInfo {
    let library = os::own_path().unwrap_or_else(|| "an unknown file".into());
    BuildInfo { version: WIRE_VERSION, host: os::host_name(), pid: std::process::id(), library }
}

pub struct LocalProcess {
    pub address: ServerAddress,
    pub build: BuildInfo,
    /// Ranks on one host need none.
    pub interfaces: Result<Interfaces, String>,
}

struct NetworkVariables(Variables);

impl oxccl_net::Host for NetworkVariables {
    fn variable(&self, name: &str) -> Option<String> {
        self.0.get(name)
    }

    fn log(&self, _: oxccl_net::Level, message: &str) {
        log::info!(Init, "{message}");
    }
}

pub fn unix_socket(address: &ServerAddress) -> io::Result<(PrivateSocket, SockAddr)> {
    let socket =
        PrivateSocket::make(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None));
    Ok((socket?, SockAddr::unix(address.unix_path())?))
}

/// Whether a live process shares this one's abstract Unix sockets. Its socket is named after its
/// random secret, so no other machine has one of that name.
pub fn listens_here(peer: &ServerAddress) -> Result<bool> {
    let failed = |cause| Error::system("look for another rank on this host", cause);
    let (socket, path) = unix_socket(peer).map_err(failed)?;
    match socket.connect(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        // `WouldBlock` means that the listener's backlog is full.
        Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(failed(cause)),
        _ => Ok(true),
    }
}

impl LocalProcess {
    /// For a process that only dials.
    pub fn without_listeners() -> Result<Self> {
        os::allow_descriptors();
        // These hide a lack of descriptors, which the first socket then shows.
        let address =
            ServerAddress::new(Token::new()?, os::host_identity(), os::network_identity());
        let interfaces = Interfaces::find(&NetworkVariables(settings().network.clone()));
        let interfaces = interfaces.map_err(|error| error.message);
        Ok(Self { address, build: this_build(), interfaces })
    }

    pub fn listen(build: BuildInfo) -> Result<(Self, Vec<PrivateSocket>)> {
        let Self { address, interfaces, .. } = Self::without_listeners()?;
        let failed = |cause: io::Error| Error::system("listen for other ranks", cause);
        let (unix, path) = unix_socket(&address).map_err(failed)?;
        unix.bind(&path).and_then(|()| unix.listen(i32::MAX)).map_err(failed)?;
        let (address, mut listeners) =
            listen_on_tcp(address, interfaces.as_ref().ok()).map_err(failed)?;
        listeners.push(unix);
        match &interfaces {
            Ok(_) => {
                let sockets = Vec::from_iter(address.sockets().iter().map(ToString::to_string));
                let sockets =
                    if sockets.is_empty() { "loopback".into() } else { sockets.join(", ") };
                log::info!(Bootstrap, "Bootstrap: Using {sockets}");
            }
            Err(why) => log::warning!("only ranks on this host can connect: {why}"),
        }
        Ok((Self { address, build, interfaces }, listeners))
    }

    /// Whether to look for a process in this network namespace. Machines restored from one snapshot
    /// have equal identities, so one with an address that is not ours must also be found here.
    pub fn is_here(&self, peer: &ServerAddress) -> Result<bool> {
        let has_addresses = || peer.sockets().iter().all(|socket| self.has(socket.ip()));
        Ok(peer.shares_loopback_with(&self.address) && (has_addresses() || listens_here(peer)?))
    }

    /// The TCP addresses at which to look for a process, best first.
    pub fn addresses_of(&self, peer: &ServerAddress, is_here: bool) -> Vec<SocketAddr> {
        match &self.interfaces {
            _ if peer.port() == 0 => Vec::new(),
            _ if is_here => {
                vec![
                    (Ipv4Addr::LOCALHOST, peer.port()).into(),
                    (Ipv6Addr::LOCALHOST, peer.port()).into(),
                ]
            }
            Ok(interfaces) => interfaces.dialling_order(&peer.sockets()),
            Err(_) => peer.sockets(),
        }
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.interfaces.as_ref().is_ok_and(|it| it.name_of(ip).is_some())
    }

    /// Listens where `NCCL_COMM_ID` says.
    pub fn listen_at(&self, address: &ServerAddress) -> Result<Vec<PrivateSocket>> {
        let (mut listeners, mut problem) = (Vec::new(), None);
        for socket in self.addresses_of(address, false) {
            match PrivateSocket::listen_on(socket) {
                Ok(listener) => listeners.push(listener),
                Err(cause) if is_unusable(&cause) => problem = Some(cause),
                Err(cause) => {
                    (listeners, problem) = (Vec::new(), Some(cause));
                    break;
                }
            }
        }
        if listeners.is_empty() {
            let action = format!(
                "listen on {:?}, which NCCL_COMM_ID gives and which must be a free port of rank \
                 0's host",
                address.sockets()
            );
            let cause = problem.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into());
            return Err(Error::system(action, cause));
        }
        Ok(listeners)
    }
}

/// Whether it is the address, and not the port or the process, that is at fault.
fn is_unusable(cause: &io::Error) -> bool {
    !matches!(cause.raw_os_error(), Some(libc::EADDRINUSE | libc::EMFILE | libc::ENFILE))
}

/// Listeners, and the address that now leads to them.
type Listening = (ServerAddress, Vec<PrivateSocket>);

/// Listens at one port on loopback and on as many addresses as fit in `address`.
fn listen_on_tcp(address: ServerAddress, interfaces: Option<&Interfaces>) -> io::Result<Listening> {
    let loopback = interfaces.and_then(|it| it.loopback).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut wanted = interfaces.map(Interfaces::addresses).unwrap_or_default();
    wanted.retain(|socket| !socket.ip().is_loopback());
    wanted.insert(0, (loopback, 0).into());
    for _ in 1..PORTS_TRIED {
        match listen_on_one_port(address, &wanted) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    listen_on_one_port(address, &wanted)
}

fn listen_on_one_port(mut address: ServerAddress, wanted: &[SocketAddr]) -> io::Result<Listening> {
    let (mut listeners, mut bound) = (Vec::new(), Vec::new());
    for mut socket in wanted.iter().copied() {
        let mut longer = address;
        socket.set_port(address.port());
        if bound.contains(&socket) || !(socket.ip().is_loopback() || longer.add(socket.ip())) {
            continue;
        }
        match PrivateSocket::listen_on(socket) {
            Ok(listener) => {
                socket.set_port(listener.local_addr()?.as_socket().map_or(0, |own| own.port()));
                address = longer;
                address.set_port(socket.port());
                listeners.push(listener);
                bound.push(socket);
            }
            Err(cause) if is_unusable(&cause) => log::info!(Init, "cannot use {socket}: {cause}"),
            Err(cause) => return Err(cause),
        }
    }
    Ok((address, listeners))
}
