//! The HIP and CUDA back ends: what they share is written once, over a [`driver::Vendor`].

mod api;
mod cuda;
mod device;
mod driver;
mod generated;
mod helper_thread;
mod hip;
mod hip_kernels;
mod hip_targets;
mod hiprtc;
mod hsa;
mod images;
mod kernel_cache;
mod streams;
mod virtual_memory;

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use self::api::{Api, VirtualApi, table};
use self::device::Gpu;
use self::driver::Driver;
use super::{Device, Runtime};
use crate::error::{Error, Result};
use crate::os::Library;
use crate::settings::{Backend, Settings};

/// Why a back end cannot be used.
#[derive(Clone, Debug)]
pub struct Absent {
    pub error: Error,
    /// The program uses this runtime, and the trouble is not just that there is no GPU.
    pub broken: bool,
}

struct GpuRuntime {
    driver: &'static Driver,
    opened: Mutex<Vec<Arc<Gpu>>>,
}

pub fn is_loaded(backend: Backend) -> bool {
    if backend == Backend::Hip { hip::is_loaded() } else { cuda::is_loaded() }
}

table!(CountApi {
    init = "hipInit" | "cuInit" (c_uint);
    device_count = "hipGetDeviceCount" | "cuDeviceGetCount" (*mut c_int);
});

/// Asks with calls that every release of a runtime has.
fn has_devices(library: Library, column: usize) -> bool {
    let mut devices = 0;
    if let Ok(api) = CountApi::load(library, column) {
        // SAFETY: neither call has preconditions, and the pointer is to a local.
        unsafe { ((api.init.call)(0), (api.device_count.call)(&mut devices)) };
    }
    devices > 0
}

pub fn load(backend: Backend, settings: &Settings) -> Result<Arc<dyn Runtime>, Absent> {
    let (is_hip, in_use) = (backend == Backend::Hip, is_loaded(backend));
    let missing = |error| Absent { error, broken: false };
    let broken = |error| Absent { error, broken: in_use };
    let library = if is_hip { hip::library() } else { cuda::library() }.map_err(missing)?;
    let column = usize::from(!is_hip);
    // MPI libraries load whichever HIP they were built with, on machines with no AMD GPU too.
    let too_old = |error| Absent { error, broken: in_use && has_devices(library, column) };
    let vendor =
        if is_hip { hip::vendor(library) } else { cuda::vendor(library) }.map_err(too_old)?;
    let api = Api::load(library, column).map_err(too_old)?;
    let virtual_api = VirtualApi::load(library, column);

    let mut devices = 0;
    // SAFETY: neither call has preconditions, and the pointer is to a local.
    let (started, counted) = unsafe { ((api.init.call)(0), (api.device_count.call)(&mut devices)) };
    if [started, counted].contains(&api::NO_DEVICE) || (counted == api::SUCCESS && devices == 0) {
        let cause = vendor.take_error(api::NO_DEVICE);
        return Err(missing(Error::device(format!(
            "{backend} sees no GPU ({cause}); check the driver and the *_VISIBLE_DEVICES variables"
        ))));
    }
    vendor.check(api.init.name, started).map_err(broken)?;
    vendor.check(api.device_count.name, counted).map_err(broken)?;
    let driver: &Driver = Box::leak(Box::new(Driver {
        backend,
        api,
        virtual_api,
        vendor,
        devices,
        cache_dir: settings.cache_dir.clone(),
    }));
    Ok(Arc::new(GpuRuntime { driver, opened: Mutex::default() }))
}

impl Runtime for GpuRuntime {
    fn backend(&self) -> Backend {
        self.driver.backend
    }

    fn version(&self) -> Option<String> {
        self.driver.vendor.version().ok()
    }

    fn device_count(&self) -> i32 {
        self.driver.devices
    }

    fn current(&self) -> Result<i32> {
        self.driver.vendor.current()
    }

    fn open(&self, ordinal: i32) -> Result<Arc<dyn Device>> {
        if !(0..self.driver.devices).contains(&ordinal) {
            let (backend, devices) = (self.driver.backend, self.driver.devices);
            return Err(Error::argument(format!(
                "there is no device {ordinal}: {backend} sees {devices}"
            )));
        }
        let mut opened = self.opened.lock();
        opened.retain(|gpu| gpu.is_alive());
        if let Some(gpu) = opened.iter().find(|gpu| gpu.info().ordinal == ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Gpu::open(self.driver, ordinal)?);
        opened.push(gpu.clone());
        Ok(gpu)
    }
}
