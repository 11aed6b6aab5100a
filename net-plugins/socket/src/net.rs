//! The transport itself: its devices, and the addresses that each advertises.

use std::net::SocketAddr;
use std::sync::Arc;

use oxccl_net::{
    Error, ErrorKind, GpuDirect, Handle, Host, Level, Net, Opening, Properties, Result,
};

use crate::acceptor::Accepting;
use crate::connector::Connecting;
use crate::context::Context;
use crate::handle::ListenHandle;
use crate::interfaces::{Interface, Interfaces};
use crate::settings::Settings;

/// What NCCL assumes too, when the driver does not say.
const UNKNOWN_MEGABITS: u32 = 10_000;

pub struct SocketNet {
    context: Arc<Context>,
    devices: Vec<Properties>,
    /// For each device, the addresses that its handles carry.
    advertised: Vec<Vec<SocketAddr>>,
}

impl SocketNet {
    pub fn open(host: Arc<dyn Host>) -> Result<Self> {
        let (settings, interfaces) = (Settings::read(&*host), Interfaces::find(&*host)?);
        // Traffic is spread over devices, so one that nobody chose must be as good as the best.
        let merit = |interface: &Interface| (interface.class, interface.megabits);
        let best = interfaces.usable.first().map(merit);
        let (mut devices, mut advertised) = (Vec::new(), Vec::new());
        for interface in &interfaces.usable {
            if interfaces.chosen || Some(merit(interface)) == best {
                devices.push(properties(interface));
                advertised.push(advertise(&interfaces, interface, &*host));
            }
        }
        let context = Arc::new(Context::new(host, settings, interfaces));
        Ok(Self { context, devices, advertised })
    }

    fn addresses_of(&self, device: usize) -> Result<&[SocketAddr]> {
        self.advertised.get(device).map(Vec::as_slice).ok_or_else(|| {
            let message = format!("Socket has {} devices, and no {device}", self.advertised.len());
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
fn advertise(interfaces: &Interfaces, device: &Interface, host: &dyn Host) -> Vec<SocketAddr> {
    let mut all = interfaces.addresses();
    all.retain(|address| !address.ip().is_loopback());
    all.sort_by_key(|address| Some(address.ip()) != device.addresses.first().map(|it| it.ip));
    all.splice(..0, interfaces.loopback.map(|ip| SocketAddr::new(ip, 0)));
    let advertised = ListenHandle::fitting(all.clone());
    let ips: Vec<_> = advertised.iter().map(SocketAddr::ip).collect();
    let mut message = format!("Socket device {} offers {ips:?}", device.name);
    if advertised.len() < all.len() {
        message += &format!("; {} more do not fit in a handle", all.len() - advertised.len());
    }
    host.log(Level::Info, &message);
    advertised
}

impl Net for SocketNet {
    fn name(&self) -> &str {
        "Socket"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        let (opening, handle) = Accepting::begin(self.context.clone(), self.addresses_of(device)?)?;
        Ok((Box::new(opening), handle))
    }

    /// The routing table, not the device, decides how the packets leave.
    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        self.addresses_of(device)?;
        Ok(Box::new(Connecting::begin(self.context.clone(), handle)?))
    }
}
