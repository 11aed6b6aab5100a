//! The buffers and windows that the application has registered, in all of the process's
//! communicators. `comm` is any number that tells one of those from the others.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::RwLock;

use super::registration::Registration;
use super::window::Window;
use crate::kernel_abi::{Address, View};
use crate::os::PerProcess;

#[derive(Default)]
struct Registry {
    handles: HashMap<Address, RegistryEntry>,
    /// The buffers that peers map, by communicator, start and handle, each with its end.
    shared: BTreeMap<(usize, Address, Address), (Address, Arc<Registration>)>,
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
    registry.handles.remove(&handle).is_some()
}

pub fn remove_all(comm: usize) {
    let mut registry = REGISTRY.get().write();
    registry.handles.retain(|_, it| it.comm != comm);
    registry.shared.retain(|&(owner, ..), _| owner != comm);
}

/// Before an allocation is freed: the next may take its address, while peers map the old one.
pub(super) fn forget_allocation(start: Address) {
    let mut registry = REGISTRY.get().write();
    registry.shared.retain(|_, (_, registration)| registration.allocation != start);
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

/// A call's input and its output, where this rank has one, each with its registration.
pub struct RegisteredBuffers([Option<(Arc<Registration>, Address)>; 2]);

impl RegisteredBuffers {
    /// Finds nothing unless the peers have mapped both. An empty range is a buffer that this rank
    /// does not have.
    pub fn find(comm: usize, input: Range<Address>, output: Range<Address>) -> Option<Self> {
        let registry = REGISTRY.get().read();
        let find = |buffer: Range<Address>| {
            if buffer.is_empty() {
                return Some(None);
            }
            let mut before = registry.shared.range((comm, 0, 0)..=(comm, buffer.start, u64::MAX));
            let (_, (_, registration)) =
                before.rfind(|(_, (end, it))| buffer.end <= *end && it.starts.get().is_some())?;
            Some(Some((registration.clone(), buffer.start)))
        };
        Some(Self([find(input)?, find(output)?]))
    }

    /// Where `rank` sees the buffers.
    pub fn view_for(&self, rank: usize) -> View {
        let [input, output] = self.0.each_ref().map(|buffer| {
            buffer.as_ref().map_or(0, |(registration, start)| registration.seen_by(rank, *start))
        });
        View { input, output }
    }

    pub fn registrations(&self) -> impl Iterator<Item = &Arc<Registration>> {
        self.0.iter().flatten().map(|(registration, _)| registration)
    }
}
