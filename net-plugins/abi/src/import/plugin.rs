//! An initialised plugin, which its devices, openings and connections all call.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustix_futex_sync::Mutex;

use super::logger;
use crate::c::{self, Later, Logger, Pointer, Signature, Status, Table, Version};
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
    logger: Logger,
    /// From version 11 on.
    pub context: Pointer,
    /// Version 10 takes it on each connect. A plugin may keep the pointer.
    pub config: Box<UnsafeCell<c::Config>>,
    pub devices: Vec<Properties>,
    pub max_message: usize,
    /// How many senders and how many receivers have been begun.
    pub begun: [AtomicUsize; 2],
    /// The same plugin for each traffic class that has been asked for.
    classes: Mutex<BTreeMap<u8, Arc<Self>>>,
}

extern "C" fn no_profiler(_: *mut Pointer, _: c_int, _: Pointer, _: i64, _: Pointer) -> Status {
    c::SUCCESS
}

// SAFETY: NCCL also uses one context from several threads, and only the plugin reads the config.
unsafe impl<V: Version> Send for Plugin<V> {}
// SAFETY: as above.
unsafe impl<V: Version> Sync for Plugin<V> {}

impl<V: Version> Plugin<V> {
    /// With no devices yet.
    ///
    /// # Safety
    /// Before version 11, a process may do this once for each table with no `class`. That must come
    /// before any use with one.
    pub unsafe fn init(
        name: String,
        table: &'static Table<V>,
        logger: Logger,
        class: Option<u8>,
    ) -> Result<Self> {
        let config = c::Config { traffic_class: class.map_or(-1, c_int::from) };
        let (config, mut context) = (Box::new(UnsafeCell::new(config)), null_mut());
        if let Some(init) = table.init.filter(|_| class.is_none() || V::NUMBER >= 11) {
            let arguments = c::Init {
                context: &raw mut context,
                // NCCL gives each context another.
                comm_id: class.map_or(0, |class| u64::from(class) + 1),
                config: config.get(),
                logger: Some(logger),
                profiler: Some(no_profiler),
            };
            // SAFETY: the pointers are valid, and the caller vouches that init may be called.
            logger::check(&name, "init", || unsafe { init.call(arguments) })?;
        }
        let (devices, max_message, begun, classes) = Default::default();
        Ok(Self { name, table, logger, context, config, devices, max_message, begun, classes })
    }

    /// `None` before version 10, which brought the class. Contexts are kept, since finalizing one
    /// may wait for the GPU.
    pub fn with_traffic_class(&self, class: u8) -> Result<Option<Arc<Self>>> {
        if V::NUMBER < 10 {
            return Ok(None);
        }
        let mut classes = self.classes.lock();
        if let Some(known) = classes.get(&class) {
            return Ok(Some(known.clone()));
        }
        // SAFETY: the table has been initialised.
        let mut plugin =
            unsafe { Self::init(self.name.clone(), self.table, self.logger, Some(class)) }?;
        (plugin.devices, plugin.max_message) = (self.devices.clone(), self.max_message);
        Ok(Some(classes.entry(class).or_insert(Arc::new(plugin)).clone()))
    }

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
