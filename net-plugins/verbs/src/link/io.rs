//! What the state machine drives: a connection's rails, registrations and side channel.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_net::{Error, ErrorKind, Key, Level, Memory, MemoryKind};

use super::SideChannel;
use super::queues::Queues;
use super::region::Region;
use crate::fabric::Fabric;
use crate::ibv::abi::ibv_sge;
use crate::ibv::{Device, Registration};
use crate::protocol::{ControlMessage, Event, Grant, MAX_RAILS, RailIo, Role, Signal, Span};

struct RailResources {
    port: usize,
    /// The port's, perhaps with a domain of its own.
    device: Arc<Device>,
    queues: Option<Queues>,
    changes_seen: u64,
    /// Why it is never to be opened again.
    retired: Option<String>,
}

/// Rails that are to be given up or tested, with the causes.
pub type Faults = Vec<(usize, String)>;

pub struct VerbsIo {
    // The rails come first, so that traffic ends before the registrations do.
    rails: Vec<RailResources>,
    regions: Vec<Option<Region>>,
    pub side: Option<SideChannel>,
    pub fabric: Arc<Fabric>,
    role: Role,
    /// The port that the caller asked for.
    own_port: usize,
    queue_pairs: usize,
    longest_message: u32,
}

impl VerbsIo {
    pub fn new(
        fabric: Arc<Fabric>,
        role: Role,
        own_port: usize,
        ports: Vec<(usize, Arc<Device>)>,
        queue_pairs: usize,
        side: SideChannel,
    ) -> Self {
        let rail = |(port, device)| RailResources {
            port,
            device,
            queues: None,
            changes_seen: 0,
            retired: None,
        };
        let limits = ports.iter().map(|(port, _)| fabric.ports[*port].longest_message);
        Self {
            regions: Vec::new(),
            side: Some(side),
            longest_message: limits.min().unwrap_or(0),
            rails: ports.into_iter().map(rail).collect(),
            fabric,
            role,
            own_port,
            queue_pairs,
        }
    }

    /// A rail that refuses is retired. It is an error instead if none would be left, if that is the
    /// first rail and on the caller's own port, or if the rails already serve memory of its kind.
    ///
    /// # Safety
    /// The memory and the scratch must outlive the registration.
    pub unsafe fn register(
        &mut self,
        memory: Memory,
        scratch: Option<Memory>,
    ) -> Result<(Key, Faults), Error> {
        let mut region =
            Region::new(memory, scratch, self.role, self.fabric.settings.relaxed_ordering);
        let mut faults = Faults::new();
        let is_host = memory.kind == MemoryKind::Host;
        let is_alike = |it: &Memory| it.bytes > 0 && (it.kind == MemoryKind::Host) == is_host;
        let has_other = self.regions.iter().flatten().any(|it| is_alike(&it.memory));
        for (index, rail) in self.rails.iter().enumerate() {
            let port = &self.fabric.ports[rail.port];
            let wanted = memory.bytes > 0 && rail.retired.is_none();
            // SAFETY: as the caller promises.
            let made = wanted.then(|| unsafe { region.register_on(&rail.device) });
            if let Some(Err(cause)) = &made {
                let kind = if is_host { "host" } else { "GPU" };
                let (name, bytes) = (port.sysfs.name(), memory.bytes);
                let text = format!("{name} refuses {bytes} bytes of {kind} memory: {cause}");
                if has_other || index == 0 && rail.port == self.own_port {
                    return Err(Error::new(ErrorKind::System, text));
                }
                faults.push((index, text));
            }
            region.rails.push(made.and_then(Result::ok));
        }
        if let Some((_, text)) = faults.first().filter(|_| region.rails.iter().all(Option::is_none))
        {
            return Err(Error::new(ErrorKind::System, text));
        }
        faults.iter().for_each(|(rail, text)| self.rails[*rail].retired = Some(text.clone()));
        let free = self.regions.iter().position(Option::is_none).unwrap_or(self.regions.len());
        self.regions.resize_with(self.regions.len().max(free + 1), || None);
        self.regions[free] = Some(region);
        Ok((Key(free), faults))
    }

    pub fn deregister(&mut self, key: Key) {
        self.regions.get_mut(key.0).map(Option::take);
    }

    fn region(&self, index: usize) -> Option<&Region> {
        self.regions.get(index)?.as_ref()
    }

    pub fn needs_flush(&self, key: Key) -> bool {
        self.region(key.0).is_some_and(|region| region.needs_flush)
    }

    pub fn port_of(&self, rail: usize) -> Option<usize> {
        self.rails.get(rail).map(|rail| rail.port)
    }

    /// An empty range needs no key.
    pub fn span(&self, key: Key, address: usize, bytes: usize) -> Result<Span, Error> {
        let holds = |Region { memory, .. }: &Region| {
            let end = address.checked_sub(memory.address).and_then(|at| at.checked_add(bytes));
            end.is_some_and(|end| end <= memory.bytes)
        };
        let refuse = |text| Err(Error::new(ErrorKind::InvalidArgument, text));
        if bytes > 0 && !self.region(key.0).is_some_and(holds) {
            return refuse(format!("{bytes} bytes at {address:#x} lie outside their registration"));
        }
        let limit = self.longest_message;
        if self.role == Role::Sender && bytes > limit as usize {
            return refuse(format!("a message of {bytes} bytes exceeds the port's limit, {limit}"));
        }
        let bytes = bytes.try_into().unwrap_or(u32::MAX);
        Ok(Span { region: key.0, address: address as u64, bytes })
    }

    fn registration(&self, span: Span, rail: usize) -> Option<&Registration> {
        Some(&self.region(span.region)?.on(rail)?.data)
    }

    /// The rails whose ports have gone down, or changed address, since the last call.
    pub fn port_faults(&mut self) -> Faults {
        let mut faults = Faults::new();
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let port = &self.fabric.ports[rail.port];
            let changes = port.changes.load(Relaxed);
            if std::mem::replace(&mut rail.changes_seen, changes) != changes
                && let Some(Err(cause)) = rail.queues.as_ref().map(|it| port.confirm(&it.source))
            {
                faults.push((index, cause));
            }
        }
        faults
    }

    fn on(&mut self, rail: usize, act: impl FnOnce(&mut Queues)) {
        self.rails[rail].queues.as_mut().map(act);
    }
}

impl RailIo for VerbsIo {
    fn open(&mut self, rail: usize, peer: Option<&[u8]>) -> Result<Vec<u8>, String> {
        let rail = &mut self.rails[rail];
        rail.retired.clone().map_or(Ok(()), Err)?;
        self.fabric.collect_events(&self.fabric.ports[rail.port]);
        let mut queues =
            Queues::new(&self.fabric, (rail.port, &rail.device), self.role, self.queue_pairs)?;
        peer.inspect(|peer| queues.connect(peer));
        let address = postcard::to_stdvec(&queues.address).map_err(|error| error.to_string())?;
        rail.queues = Some(queues);
        Ok(address)
    }

    fn connect(&mut self, rail: usize, peer: &[u8]) {
        self.on(rail, |queues| queues.connect(peer));
    }

    fn halt(&mut self, rail: usize) {
        self.on(rail, Queues::halt);
    }

    fn poll(&mut self, rail: usize) -> Option<Event> {
        let queues = &mut self.rails[rail].queues;
        let event = queues.as_mut()?.poll()?;
        if matches!(event, Event::Drained) {
            *queues = None;
        }
        Some(event)
    }

    fn signal(&mut self, rail: usize, signal: Signal) {
        self.on(rail, |queues| queues.signal(signal));
    }

    fn write(&mut self, rail: usize, tag: u8, source: Span, grant: &Grant) {
        let lkey = self.registration(source, rail).map_or(0, |it| it.local_key);
        let local = ibv_sge { addr: source.address, length: source.bytes, lkey };
        self.on(rail, |queues| queues.write(tag, local, grant, grant.keys[rail]));
    }

    fn read_back(&mut self, rail: usize, flush: u32, span: Span) {
        let target = self.region(span.region).and_then(|it| it.flush_target(rail, span.address));
        self.on(rail, |queues| queues.read_back(flush, target.unwrap_or_default()));
    }

    fn remote_keys(&self, span: Span) -> [u32; MAX_RAILS] {
        std::array::from_fn(|rail| self.registration(span, rail).map_or(0, |it| it.remote_key))
    }

    fn send_control(&mut self, control: ControlMessage) {
        if let Some(side) = &mut self.side {
            side.send(&control);
        }
    }

    fn log(&mut self, level: Level, message: &str) {
        self.fabric.log(level, message);
    }
}
