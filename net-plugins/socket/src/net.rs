//! The transport itself: its devices, and what its connections share.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};

use oxccl_net::{
    Error, ErrorKind, GpuDirect, Handle, Host, Level, Net, Opening, Properties, Result,
};
use rustix_futex_sync::{Mutex, MutexGuard};

use crate::connection::Movers;
use crate::connector::{Connecting, Destination};
use crate::handle::Invitation;
use crate::interfaces::{Interface, Interfaces};
use crate::listener::{Accepting, Listener};
use crate::settings::Settings;
use crate::sys;

/// What NCCL assumes too, when the driver does not say.
const UNKNOWN_MEGABITS: u32 = 10_000;

pub struct Context {
    pub host: Arc<dyn Host>,
    pub settings: Settings,
    pub interfaces: Interfaces,
    /// What reached each peer last time, so that a dead end is paid for once.
    pub routes: Mutex<HashMap<Destination, SocketAddr>>,
    /// Set once a slow peer has been warned of.
    pub stuck: OnceLock<()>,
    shared: Mutex<Shared>,
}

/// Weak, so that descriptors and threads go with their last user.
#[derive(Default)]
struct Shared {
    process: u32,
    listener: Weak<Listener>,
    movers: Weak<Movers>,
}

impl Context {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        let (mut shared, process) = (self.shared.lock(), std::process::id());
        // What a forked child inherits is dead, or its parent's.
        if shared.process != process {
            *shared = Shared { process, ..Shared::default() };
        }
        shared
    }

    pub fn listener(&self) -> Arc<Listener> {
        let mut shared = self.shared();
        let listener = shared.listener.upgrade().unwrap_or_default();
        shared.listener = Arc::downgrade(&listener);
        listener
    }

    pub fn movers(&self) -> Result<Arc<Movers>> {
        let mut shared = self.shared();
        let fresh = || Movers::new(self.settings, self.host.clone()).map(Arc::new);
        let movers = shared.movers.upgrade().map_or_else(fresh, Ok).map_err(|error| {
            let message = format!("cannot begin a TCP connection: {}", sys::explain(&error));
            Error::new(ErrorKind::System, message)
        })?;
        shared.movers = Arc::downgrade(&movers);
        Ok(movers)
    }
}

pub struct SocketNet {
    context: Arc<Context>,
    devices: Vec<Properties>,
    /// For each device, the addresses that its handles carry.
    offers: Vec<Vec<SocketAddr>>,
}

impl SocketNet {
    pub fn open(host: Arc<dyn Host>) -> Result<Self> {
        let (settings, interfaces) = (Settings::read(&*host), Interfaces::find(&*host)?);
        // Traffic is spread over devices, so one that nobody chose must be as good as the best.
        let merit = |interface: &Interface| (interface.class, interface.megabits);
        let best = interfaces.usable.first().map(merit);
        let (mut devices, mut offers) = (Vec::new(), Vec::new());
        for interface in &interfaces.usable {
            if interfaces.chosen || Some(merit(interface)) == best {
                devices.push(properties(interface));
                offers.push(offer(&interfaces, interface, &*host));
            }
        }
        let (routes, stuck, shared) = Default::default();
        let context = Arc::new(Context { host, settings, interfaces, routes, stuck, shared });
        Ok(Self { context, devices, offers })
    }

    fn offer_of(&self, device: usize) -> Result<&[SocketAddr]> {
        self.offers.get(device).map(Vec::as_slice).ok_or_else(|| {
            let message = format!("Socket has {} devices, and no {device}", self.offers.len());
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

fn properties(interface: &Interface) -> Properties {
    Properties {
        name: interface.name.clone(),
        pci_path: interface.pci_path.clone(),
        guid: interface.index.into(),
        port: 0,
        megabits: interface.megabits.unwrap_or(UNKNOWN_MEGABITS),
        gpu_direct: GpuDirect {
            reason: "TCP carries host memory only".into(),
            ..Default::default()
        },
    }
}

/// Loopback, the device's address, and then the others in case that one leads nowhere.
fn offer(interfaces: &Interfaces, device: &Interface, host: &dyn Host) -> Vec<SocketAddr> {
    let mut all = interfaces.addresses();
    all.retain(|address| !address.ip().is_loopback());
    all.sort_by_key(|address| Some(address.ip()) != device.addresses.first().map(|it| it.ip));
    all.splice(..0, interfaces.loopback.map(|ip| SocketAddr::new(ip, 0)));
    let offer = Invitation::fitting(all.clone());
    let ips: Vec<_> = offer.iter().map(SocketAddr::ip).collect();
    let mut message = format!("Socket device {} offers {ips:?}", device.name);
    if offer.len() < all.len() {
        message += &format!("; {} more do not fit in a handle", all.len() - offer.len());
    }
    host.log(Level::Info, &message);
    offer
}

impl Net for SocketNet {
    fn name(&self) -> &str {
        "Socket"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        let (opening, handle) = Accepting::begin(self.context.clone(), self.offer_of(device)?)?;
        Ok((Box::new(opening), handle))
    }

    /// The routing table, not the device, decides how the packets leave.
    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        self.offer_of(device)?;
        Ok(Box::new(Connecting::begin(self.context.clone(), handle)?))
    }
}
