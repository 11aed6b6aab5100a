//! Connecting and accepting through a plugin.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::connection::{Comm, End};
use super::plugin::Plugin;
use crate::c::{self, Pointer, Signature, Version};
use crate::{Connection, Handle, Opening, Result};

/// Plugins cast the handle to a struct, and keep their progress in it between calls.
#[repr(C, align(16))]
struct AlignedHandle(Handle);

/// What the device-handle argument points at. Null asks for no offload.
///
/// AMD's ANP reads a channel number there instead, and spreads the channels over its NIC's engines.
fn offload<V: Version>(plugin: &Plugin<V>, end: End) -> Pointer {
    const CHANNELS: usize = 32;
    let nth = plugin.begun[end as usize].fetch_add(1, Ordering::Relaxed);
    without_provenance_mut(if plugin.name == "RCCL-ANP" { nth % CHANNELS } else { 0 })
}

struct Accepting<V: Version> {
    plugin: Arc<Plugin<V>>,
    /// Null once closed.
    listener: Pointer,
    offload: Pointer,
}

// SAFETY: NCCL also moves these objects between threads.
unsafe impl<V: Version> Send for Accepting<V> {}

pub fn listen<V: Version>(
    plugin: &Arc<Plugin<V>>,
    device: c_int,
) -> Result<(Box<dyn Opening>, Handle)> {
    let (mut handle, mut listener) = (AlignedHandle([0; 128]), null_mut());
    let arguments = c::Listen {
        context: plugin.context,
        device,
        handle: (&raw mut handle).cast(),
        listener: &raw mut listener,
    };
    // SAFETY: the device exists, and the pointers are valid.
    plugin.call("listen", plugin.table.listen, |f| unsafe { f.call(arguments) })?;
    if listener.is_null() {
        return Err(plugin.error(format_args!("listen succeeded but gave no listener")));
    }
    let offload = offload(plugin, End::Receiving);
    Ok((Box::new(Accepting { plugin: Arc::clone(plugin), listener, offload }), handle.0))
}

impl<V: Version> Accepting<V> {
    fn close(&mut self) -> Result<()> {
        let listener = std::mem::take(&mut self.listener);
        if listener.is_null() {
            return Ok(());
        }
        // SAFETY: the listener is open, and is not used again.
        self.plugin.call("closeListen", self.plugin.table.close_listen, |f| unsafe { f(listener) })
    }
}

impl<V: Version> Opening for Accepting<V> {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        if self.listener.is_null() {
            return Err(self.plugin.error(format_args!("its listener has been used")));
        }
        let mut comm = null_mut();
        let offload = &raw mut self.offload;
        let arguments = c::Accept { listener: self.listener, comm: &raw mut comm, offload };
        // SAFETY: the listener is open, and the pointers are valid.
        self.plugin.call("accept", self.plugin.table.accept, |f| unsafe { f.call(arguments) })?;
        let Some(connection) = Comm::of(&self.plugin, comm, End::Receiving) else {
            return Ok(None);
        };
        self.close()?;
        Ok(Some(connection))
    }
}

impl<V: Version> Drop for Accepting<V> {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

/// The interface cannot cancel a connect, so one that is dropped halfway leaks in the plugin.
struct Connecting<V: Version> {
    plugin: Arc<Plugin<V>>,
    device: c_int,
    handle: AlignedHandle,
    offload: Pointer,
}

// SAFETY: as for `Accepting`.
unsafe impl<V: Version> Send for Connecting<V> {}

pub fn connect<V: Version>(
    plugin: &Arc<Plugin<V>>,
    device: c_int,
    handle: &Handle,
) -> Box<dyn Opening> {
    Box::new(Connecting {
        plugin: Arc::clone(plugin),
        device,
        handle: AlignedHandle(*handle),
        offload: offload(plugin, End::Sending),
    })
}

impl<V: Version> Opening for Connecting<V> {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let mut comm = null_mut();
        let arguments = c::Connect {
            context: self.plugin.context,
            device: self.device,
            config: self.plugin.config.get(),
            handle: (&raw mut self.handle).cast(),
            comm: &raw mut comm,
            offload: &raw mut self.offload,
        };
        // SAFETY: the device exists, and the handle is at the same address in every call.
        self.plugin.call("connect", self.plugin.table.connect, |f| unsafe { f.call(arguments) })?;
        Ok(Comm::of(&self.plugin, comm, End::Sending))
    }
}
