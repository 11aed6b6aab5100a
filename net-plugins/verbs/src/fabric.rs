//! The ports that are in use, which all connections share.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use oxccl_net::{GpuDirect, Host, Level};
use rustix_futex_sync::Mutex;

use crate::discovery::{self, Gid, LinkLayer, gid, gpu_direct};
use crate::ibv::{Device, Library, abi};
use crate::pairing::{MAX_OFFERED, Offer, OfferedPort};
use crate::settings::Settings;

/// Events announce changes to the table. It is also read again at this age, in case one was missed.
const GID_TABLE_MAX_AGE: Duration = Duration::from_secs(60);
/// How long a neighbour that did not answer is not asked again.
const UNREACHABLE_FOR: Duration = Duration::from_secs(5);
/// One dead port takes down hundreds of links at once.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

pub struct Port {
    pub sysfs: discovery::SysfsPort,
    pub layer: LinkLayer,
    pub device: Arc<Device>,
    /// As chosen when the transport was opened.
    pub first_gid: Gid,
    /// The bits of that GID that name its IP subnet.
    pub prefix: u32,
    pub gpu_direct: GpuDirect,
    pub longest_message: u32,
    /// Counts the events that may have changed its state or its addresses.
    pub changes: AtomicU64,
    gids: Mutex<Option<GidTable>>,
    unreachable: Mutex<HashMap<[u8; 16], (Instant, String)>>,
}

struct GidTable {
    entries: Vec<Gid>,
    changes: u64,
    read_at: Instant,
}

impl GidTable {
    fn read(port: &discovery::SysfsPort, changes: u64) -> Self {
        Self { entries: port.source_gids(), changes, read_at: Instant::now() }
    }
}

/// How a port is addressed at one time.
#[derive(Clone)]
pub struct Source {
    pub gid: Gid,
    pub lid: u16,
    pub mtu: u32,
    pub needs_global_route: bool,
}

impl Port {
    fn with_gids<T>(&self, look: impl FnOnce(&[Gid]) -> T) -> T {
        let (mut table, changes) = (self.gids.lock(), self.changes.load(Relaxed));
        table.take_if(|table| {
            table.changes != changes || table.read_at.elapsed() > GID_TABLE_MAX_AGE
        });
        look(&table.get_or_insert_with(|| GidTable::read(&self.sysfs, changes)).entries)
    }

    fn while_active(&self) -> Result<abi::ibv_port_attr, String> {
        let port = self.device.port(self.sysfs.number)?;
        let down = || format!("the port {} is down", self.sysfs.name());
        (port.state == abi::PORT_ACTIVE).then_some(port).ok_or_else(down)
    }

    pub fn source(&self, settings: &Settings) -> Result<Source, String> {
        let port = self.while_active()?;
        let gid = self.with_gids(|table| gid::choose(table, self.layer, &settings.gid));
        Ok(Source {
            gid: gid.map_err(|why| format!("on {}, {why}", self.sysfs.name()))?,
            lid: port.lid,
            mtu: port.active_mtu,
            needs_global_route: self.layer == LinkLayer::Roce
                || port.flags & abi::QPF_GRH_REQUIRED != 0,
        })
    }

    /// Runs `step`, which looks up a neighbour. Failing is slow, so a recent failure is reused.
    pub fn resolve(
        &self,
        gid: [u8; 16],
        step: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        let mut unreachable = self.unreachable.lock();
        unreachable.retain(|_, (since, _)| since.elapsed() < UNREACHABLE_FOR);
        if let Some((_, cause)) = unreachable.get(&gid) {
            return Err(cause.clone());
        }
        drop(unreachable);
        step().inspect_err(|cause| {
            self.unreachable.lock().insert(gid, (Instant::now(), cause.clone()));
        })
    }

    /// Whether the port is still up at that address.
    pub fn confirm(&self, source: &Source) -> Result<(), String> {
        let same = self.while_active()?.lid == source.lid
            && self.with_gids(|table| table.contains(&source.gid));
        same.then_some(()).ok_or_else(|| format!("the address of {} changed", self.sysfs.name()))
    }
}

/// Each port of the host, opened, or with the reason why it is not.
pub fn open_ports(
    settings: &Settings,
    root: &Path,
) -> Vec<(discovery::SysfsPort, Result<Port, String>)> {
    let mut devices = HashMap::new();
    let mut peer_memory = None;
    let mut open = |sysfs: &discovery::SysfsPort| {
        let layer = discovery::admit(sysfs, settings)?;
        let gids = GidTable::read(sysfs, 0);
        let first_gid = gid::choose(&gids.entries, layer, &settings.gid)?;
        let device = devices
            .entry(sysfs.device.clone())
            .or_insert_with(|| Device::open(Library::get()?, &sysfs.device))
            .clone()?;
        let peers = peer_memory.get_or_insert_with(|| gpu_direct::peer_memory(root, settings));
        Ok(Port {
            sysfs: sysfs.clone(),
            layer,
            prefix: gid::prefix(first_gid.address, settings.subnet_bits),
            first_gid,
            gpu_direct: gpu_direct::conclude(peers, settings, || device.takes_dma_buf()),
            longest_message: device.port(sysfs.number)?.max_msg_sz,
            device,
            changes: AtomicU64::new(0),
            gids: Mutex::new(Some(gids)),
            unreachable: Mutex::default(),
        })
    };
    discovery::ports(root).into_iter().map(|port| (port.clone(), open(&port))).collect()
}

pub struct Fabric {
    pub host: Arc<dyn Host>,
    pub settings: Settings,
    pub ports: Vec<Port>,
    pub opened_at: Instant,
    warned_at: Mutex<Option<Instant>>,
}

impl Fabric {
    pub fn new(host: Arc<dyn Host>, settings: Settings, ports: Vec<Port>) -> Self {
        Self { host, settings, ports, opened_at: Instant::now(), warned_at: Mutex::new(None) }
    }

    /// For each port, the first of those that are merged with it: the equal ports of its card, and
    /// of its group.
    pub fn merge(&self, groups: &[Vec<usize>]) -> Vec<usize> {
        // As in RCCL, ionic ports stay apart unless that is asked for.
        let merges = |port: &Port| self.settings.merges_ports.unwrap_or(!port.device.is_ionic());
        let mut firsts: Vec<usize> = Vec::new();
        for (index, port) in self.ports.iter().enumerate() {
            let group = groups.iter().find(|group| group.contains(&index));
            let is_merged = |(at, other): (usize, &Port)| {
                let are_together = group.is_some_and(|group| group.contains(&at))
                    || discovery::are_on_one_card(&port.sysfs, &other.sysfs);
                let kind = |port: &Port| (port.layer, port.sysfs.megabits);
                are_together && kind(port) == kind(other) && merges(port) && merges(other)
            };
            let earlier = self.ports[..index].iter().enumerate().position(is_merged);
            firsts.push(earlier.map_or(index, |earlier| firsts[earlier]));
        }
        firsts
    }

    /// What an end on the port `own` tells its peer. `groups` is from [`Self::merge`].
    pub fn offer(&self, own: usize, groups: &[usize]) -> Offer {
        let all: Vec<_> = self.ports.iter().map(|port| &port.sysfs).collect();
        let offered = |index: usize| {
            let Port { sysfs, layer, first_gid, prefix, .. } = &self.ports[index];
            OfferedPort {
                name: sysfs.name(),
                index,
                group: groups[index],
                megabits: sysfs.megabits.unwrap_or(0),
                layer: *layer,
                roce_version: first_gid.roce_version,
                address: first_gid.address,
                prefix: *prefix,
            }
        };
        let preferred = discovery::preference(&all, own).into_iter().take(MAX_OFFERED);
        let Settings { cross_nic, rails, .. } = self.settings;
        Offer { ports: preferred.map(offered).collect(), cross_nic, rails }
    }

    /// A warning that closely follows another is lowered to information.
    pub fn log(&self, mut level: Level, message: &str) {
        if level == Level::Warning {
            match &mut *self.warned_at.lock() {
                Some(at) if at.elapsed() < BETWEEN_WARNINGS => level = Level::Info,
                at => *at = Some(Instant::now()),
            }
        }
        self.host.log(level, message);
    }

    /// Reads the events of the device that `port` is on. Those of a queue pair are only logged,
    /// since its completions tell the same.
    pub fn collect_events(&self, port: &Port) {
        while let Some(event) = port.device.next_event() {
            let only = match event.kind {
                abi::EVENT_PORT_ACTIVE
                | abi::EVENT_PORT_ERR
                | abi::EVENT_LID_CHANGE
                | abi::EVENT_GID_CHANGE => Some(event.port),
                _ => None,
            };
            for other in &self.ports {
                let concerned = only.is_none_or(|number| number == other.sysfs.number);
                if concerned && Arc::ptr_eq(&other.device, &port.device) {
                    other.changes.fetch_add(1, Relaxed);
                }
            }
            let level =
                if event.kind == abi::EVENT_DEVICE_FATAL { Level::Warning } else { Level::Info };
            let number = only.map(|number| format!(":{number}")).unwrap_or_default();
            self.log(level, &format!("{}{number} reports: {}", port.sysfs.device, event.words));
        }
    }
}
