//! The buffers and windows that the application has registered, in all of the process's
//! communicators. `comm` is any number that tells one of those from the others.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::RwLock;

use super::registration::{RegCache, Registration};
use super::window::Window;
use crate::device::Device;
use crate::error::Error;
use crate::kernel_abi::{Address, View};
use crate::os::PerProcess;

#[derive(Default)]
struct Registry {
    handles: HashMap<Address, RegistryEntry>,
    /// The buffers that peers map, by communicator, start and handle, each with its end.
    shared: BTreeMap<(usize, Address, Address), (Address, Arc<Registration>)>,
    /// The windows whose memory has not been freed, by the same.
    windows: BTreeMap<(usize, Address, Address), Arc<Window>>,
}

struct RegistryEntry {
    comm: usize,
    buffer: Address,
    window: Option<Arc<Window>>,
    for_network: Option<NetworkUse>,
}

/// The network may use a buffer for as long as this lives.
pub struct NetworkUse {
    pub allocation: Address,
    pub _permit: Arc<dyn Any + Send + Sync>,
}

static REGISTRY: PerProcess<RwLock<Registry>> = PerProcess::new();

pub fn add(
    comm: usize,
    handle: Address,
    buffer: Range<Address>,
    window: Option<Window>,
    registration: Option<Arc<Registration>>,
    for_network: Option<NetworkUse>,
) {
    let (mut registry, window) = (REGISTRY.get().write(), window.map(Arc::new));
    registry.windows.extend(window.clone().map(|it| ((comm, buffer.start, handle), it)));
    registry
        .handles
        .insert(handle, RegistryEntry { comm, buffer: buffer.start, window, for_network });
    registry.shared.extend(registration.map(|it| ((comm, buffer.start, handle), (buffer.end, it))));
}

/// Returns whether `comm` had the handle.
pub fn remove(comm: usize, handle: Address) -> bool {
    let mut registry = REGISTRY.get().write();
    let own = registry.handles.get(&handle).filter(|it| it.comm == comm);
    let Some(&RegistryEntry { buffer, .. }) = own else { return false };
    registry.shared.remove(&(comm, buffer, handle));
    registry.windows.remove(&(comm, buffer, handle));
    registry.handles.remove(&handle).is_some()
}

pub fn remove_all(comm: usize) {
    let mut registry = REGISTRY.get().write();
    registry.handles.retain(|_, it| it.comm != comm);
    registry.shared.retain(|&(owner, ..), _| owner != comm);
    registry.windows.retain(|&(owner, ..), _| owner != comm);
}

/// Before an allocation is freed: the next may take its address, while peers map the old one.
pub(super) fn forget_allocation(start: Address) {
    let mut registry = REGISTRY.get().write();
    registry.shared.retain(|_, (_, registration)| {
        registration.allocations.iter().all(|it| it.range.start != start)
    });
    registry.windows.retain(|_, window| window.allocation != start);
    for entry in registry.handles.values_mut() {
        entry.for_network.take_if(|it| it.allocation == start);
    }
}

/// The window with this handle, and its communicator.
pub fn window(handle: Address) -> Option<(Arc<Window>, usize)> {
    let registry = REGISTRY.get().read();
    let RegistryEntry { comm, window, .. } = registry.handles.get(&handle)?;
    Some((window.clone()?, *comm))
}

/// A window of `comm` that holds all of this rank's `buffer`.
pub fn window_around(comm: usize, buffer: &Range<Address>) -> Option<Arc<Window>> {
    let registry = REGISTRY.get().read();
    let before = registry.windows.range((comm, 0, 0)..=(comm, buffer.start, u64::MAX));
    before.map(|(_, window)| window).rfind(|it| buffer.end <= it.end()).cloned()
}

pub fn windows_of(comm: usize) -> Vec<Arc<Window>> {
    let registry = REGISTRY.get().read();
    let own = registry.windows.range((comm, 0, 0)..=(comm, u64::MAX, u64::MAX));
    own.map(|(_, window)| window.clone()).collect()
}

/// A call's input and its output, where this rank has one, each with its registration.
pub struct RegisteredBuffers {
    buffers: [Option<(Arc<Registration>, Address)>; 2],
    /// Whether the peers have mapped both.
    pub are_mapped: bool,
}

/// A call's input and its output. An empty range is a buffer that this rank does not have.
pub type CallBuffers = [Range<Address>; 2];

impl RegisteredBuffers {
    /// Finds nothing unless the application has registered both, and the peers have mapped them.
    pub fn find(comm: usize, [input, output]: &CallBuffers, device: &dyn Device) -> Option<Self> {
        let registry = REGISTRY.get().read();
        let find = |buffer: &Range<Address>| {
            if buffer.is_empty() {
                return Some(None);
            }
            let mut before = registry.shared.range((comm, 0, 0)..=(comm, buffer.start, u64::MAX));
            let (_, (_, registration)) =
                before.rfind(|(_, (end, it))| buffer.end <= *end && it.starts.get().is_some())?;
            Some(Some((registration.clone(), buffer.start)))
        };
        let found = Self { buffers: [find(input)?, find(output)?], are_mapped: true };
        drop(registry);
        let is_stale = found.registrations().any(|it| it.was_freed(device));
        (!is_stale).then_some(found)
    }

    /// Registers a captured call's buffers, and tells `refused` of any that cannot be shared. The
    /// graph should keep the result even if it is not mapped, or each call would ask the peers anew.
    pub fn capture(
        cache: &RegCache,
        buffers: &CallBuffers,
        refused: impl Fn(Address, &Error),
    ) -> Self {
        let mut are_shared = true;
        let buffers = buffers.each_ref().map(|buffer| {
            let asked = (are_shared && !buffer.is_empty()).then(|| cache.ask(buffer, true))?;
            are_shared = asked.as_ref().inspect_err(|error| refused(buffer.start, error)).is_ok();
            Some((asked.ok()?, buffer.start))
        });
        let is_mapped = |(registration, _): &(Arc<Registration>, _)| {
            cache.await_answers(registration);
            registration.starts.get().is_some()
        };
        Self { are_mapped: are_shared && buffers.iter().flatten().all(is_mapped), buffers }
    }

    /// Where `rank` sees the buffers.
    pub fn view_for(&self, rank: usize) -> View {
        let [input, output] = self.buffers.each_ref().map(|buffer| {
            buffer.as_ref().map_or(0, |(registration, start)| registration.seen_by(rank, *start))
        });
        View { input, output }
    }

    pub fn registrations(&self) -> impl Iterator<Item = &Arc<Registration>> {
        self.buffers.iter().flatten().map(|(registration, _)| registration)
    }
}
