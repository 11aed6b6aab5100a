//! The transport itself.

use std::path::Path;
use std::sync::{Arc, Weak};

use oxccl_net::{
    Detour, Error, ErrorKind, Handle, Host, Level, Memory, Net, Opening, Properties, Result,
};
use rustix_futex_sync::Mutex;

use crate::discovery;
use crate::fabric::{self, Fabric, Port};
use crate::fork::LeakInChild;
use crate::link::{ConnectionUse, EventThread, Region, SideChannel, VerbsOpening};
use crate::pairing::{self, Offer};
use crate::protocol::Role;
use crate::settings::{CrossNic, Settings};

/// The slowest that InfiniBand has been, for a port that does not say.
const UNKNOWN_MEGABITS: u32 = 2500;

#[derive(Clone)]
pub struct VerbsNet {
    fabric: LeakInChild<Arc<Fabric>>,
    devices: Vec<Properties>,
    tcp: Arc<dyn Net>,
    /// Weak, so that the thread goes with the last connection.
    event_thread: Arc<Mutex<Weak<EventThread>>>,
    /// For each device, the first of those that are merged with it.
    groups: Vec<usize>,
}

impl VerbsNet {
    pub fn open(host: Arc<dyn Host>, root: &Path) -> Result<Self> {
        let settings = Settings::read(&*host);
        let ports = usable_ports(&*host, &settings, root)?;
        let tcp = SideChannel::transport(host.clone()).map_err(|error| {
            Error::new(error.kind, format!("RDMA connections are arranged over TCP, but {error}"))
        })?;
        let fabric = Arc::new(Fabric::new(host, settings, ports));
        Ok(Self {
            devices: fabric.ports.iter().map(properties).collect(),
            groups: fabric.merge(&[]),
            fabric: LeakInChild::new(fabric),
            tcp,
            event_thread: Arc::default(),
        })
    }

    fn begin(
        &self,
        device: usize,
        role: Role,
        side: SideChannel,
        purpose: ConnectionUse,
    ) -> Result<Box<dyn Opening>> {
        if self.fabric.is_inherited() {
            let text = "RDMA devices do not survive a fork; start the process with exec or spawn";
            return Err(Error::new(ErrorKind::InvalidUsage, text));
        }
        if device >= self.devices.len() {
            let text = format!("IB has {} devices, and no {device}", self.devices.len());
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let mut known = self.event_thread.lock();
        let event_thread =
            known.upgrade().map_or_else(|| EventThread::start(Arc::clone(&self.fabric)), Ok)?;
        *known = Arc::downgrade(&event_thread);
        let offer = self.fabric.offer(device, &self.groups);
        Ok(Box::new(VerbsOpening::new(event_thread, self.tcp.clone(), role, offer, side, purpose)))
    }

    fn begin_receiver(
        &self,
        device: usize,
        purpose: ConnectionUse,
    ) -> Result<(Box<dyn Opening>, Handle)> {
        let side = SideChannel::listen(&*self.tcp)?;
        let handle = side.handle;
        Ok((self.begin(device, Role::Receiver, side, purpose)?, handle))
    }
}

impl Net for VerbsNet {
    fn name(&self) -> &str {
        "IB"
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        self.begin_receiver(device, ConnectionUse::Collectives)
    }

    fn listen_for_p2p(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        self.begin_receiver(device, ConnectionUse::P2p)
    }

    fn listen_for_puts(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        self.begin_receiver(device, ConnectionUse::Puts)
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        let mut side = SideChannel::listen(&*self.tcp)?;
        side.connect(&*self.tcp, handle)?;
        self.begin(device, Role::Sender, side, ConnectionUse::Collectives)
    }

    fn with_merged(&self, groups: &[Vec<usize>]) -> Option<Arc<dyn Net>> {
        Some(Arc::new(Self { groups: self.fabric.merge(groups), ..self.clone() }))
    }

    fn merged_with(&self, device: usize) -> Vec<usize> {
        let is_merged =
            |&it: &usize| it != device && self.groups.get(it) == self.groups.get(device);
        std::iter::once(device).chain((0..self.groups.len()).filter(is_merged)).collect()
    }

    fn describe_devices(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(&self.fabric.offer(0, &self.groups)).ok()
    }

    fn detour(&self, device: usize, peer_devices: &[u8], peer_device: usize) -> Option<Detour> {
        let mut receiver: Offer = postcard::from_bytes(peer_devices).ok()?;
        let own = receiver.ports.iter().position(|port| port.index == peer_device)?;
        receiver.ports.swap(0, own);
        let sender =
            (device < self.devices.len()).then(|| self.fabric.offer(device, &self.groups))?;
        pairing::detour(&sender, &receiver)
    }

    unsafe fn check_other_rails(&self, device: usize, memory: Memory) -> Result<()> {
        let Fabric { ports, settings, .. } = &**self.fabric;
        let Some(own) = ports.get(device).filter(|_| settings.cross_nic != CrossNic::Always) else {
            return Ok(());
        };
        // Pairing takes a slower port only as a last resort, and it is likely to be for management.
        let is_equal =
            |port: &Port| port.layer == own.layer && port.sysfs.megabits >= own.sysfs.megabits;
        let region = Region::new(memory, None, Role::Receiver, false);
        for (_, port) in ports.iter().enumerate().filter(|it| it.0 != device && is_equal(it.1)) {
            // SAFETY: as the caller promises, and the registration ends at once.
            if let Err(cause) = unsafe { region.register_on(&port.device) } {
                let text = format!(
                    "{} refuses GPU memory ({cause}); if all ports reach each other, set \
                     NCCL_CROSS_NIC=1",
                    port.sysfs.name()
                );
                return Err(Error::new(ErrorKind::System, text));
            }
        }
        Ok(())
    }
}

fn usable_ports(host: &dyn Host, settings: &Settings, root: &Path) -> Result<Vec<Port>> {
    let refuse = |text: String| Err(Error::new(ErrorKind::System, text));
    if settings.disabled {
        return refuse("NCCL_IB_DISABLE=1".into());
    }
    let found = fabric::open_ports(settings, root);
    if found.is_empty() {
        let folder = root.join(discovery::DEVICES);
        return refuse(format!("this host has no RDMA device in {}", folder.display()));
    }
    let names: Vec<_> = found.iter().map(|(port, _)| (&*port.device, port.number)).collect();
    let unmatched = settings.ports.unmatched(&names).join(", ");
    if !unmatched.is_empty() {
        let all = found.iter().map(|(port, _)| port.name()).collect::<Vec<_>>().join(", ");
        let text = format!("NCCL_IB_HCA names {unmatched}, but this host's ports are {all}");
        host.warn_of_setting(&text);
    }
    let (mut ports, mut refusals) = (Vec::new(), Vec::new());
    for (sysfs, opened) in found {
        match opened {
            Ok(port) => {
                let (name, layer, gid) = (sysfs.name(), port.layer.name(), &port.first_gid);
                let reason = &port.gpu_direct.reason;
                host.log(Level::Info, &format!("using {name}, {layer}, GID {gid}; {reason}"));
                ports.push(port);
            }
            Err(why) => {
                let wanted = settings.ports.admits(&sysfs.device, sysfs.number);
                let surprise = wanted && sysfs.is_active() && sysfs.layer.is_some();
                refusals.push((surprise, format!("{} is not used: {why}", sysfs.name())));
            }
        }
    }
    if ports.is_empty() {
        return refuse(refusals.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join(". "));
    }
    for (surprise, text) in refusals {
        host.log(if surprise { Level::Warning } else { Level::Info }, &text);
    }
    Ok(ports)
}

fn properties(port: &Port) -> Properties {
    Properties {
        name: port.sysfs.device.clone(),
        pci_path: port.sysfs.pci_path.clone(),
        guid: port.sysfs.guid,
        port: port.sysfs.number.into(),
        megabits: port.sysfs.megabits.unwrap_or(UNKNOWN_MEGABITS),
        gpu_direct: port.gpu_direct.clone(),
    }
}
