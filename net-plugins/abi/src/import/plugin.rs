//! An initialised plugin, which its devices, openings and connections all call.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicUsize;

use super::logger;
use crate::c::{self, Later, Pointer, Status, Table, Version};
use crate::{Error, ErrorKind, Properties, Result};

/// # Safety
/// The pointer must be null or a terminated string.
pub unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })?;
    (!text.is_empty()).then(|| text.to_string_lossy().into_owned())
}

/// Its connections keep it alive.
pub struct Plugin<V: Version> {
    pub name: String,
    pub table: &'static Table<V>,
    /// From version 11 on.
    pub context: Pointer,
    /// Version 10 takes it on each connect. A plugin may keep the pointer.
    pub config: Box<std::cell::UnsafeCell<c::Config>>,
    pub devices: Vec<Properties>,
    pub max_message: usize,
    /// How many senders and how many receivers have been begun.
    pub begun: [AtomicUsize; 2],
}

// SAFETY: NCCL also uses one context from several threads, and only the plugin reads the config.
unsafe impl<V: Version> Send for Plugin<V> {}
// SAFETY: as above.
unsafe impl<V: Version> Sync for Plugin<V> {}

impl<V: Version> Plugin<V> {
    pub fn call<F>(
        &self,
        name: &str,
        member: Option<F>,
        call: impl FnOnce(F) -> Status,
    ) -> Result<()> {
        let member = member.ok_or_else(|| self.error(format_args!("it has no {name}")))?;
        logger::check(&self.name, name, || call(member))
    }

    pub fn error(&self, what: std::fmt::Arguments) -> Error {
        Error::new(ErrorKind::System, format!("net plugin {}: {what}", self.name))
    }

    pub fn index(&self, device: usize) -> Result<c_int> {
        let index = c_int::try_from(device).ok().filter(|_| device < self.devices.len());
        index.ok_or_else(|| self.error(format_args!("it has no device {device}")))
    }
}

impl<V: Version> Drop for Plugin<V> {
    fn drop(&mut self) {
        // SAFETY: init gave the context, and no connection is left.
        let _ = self.call("finalize", self.table.finalize.get(), |f| unsafe { f(self.context) });
    }
}
