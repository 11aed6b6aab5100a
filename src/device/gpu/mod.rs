//! The HIP and CUDA back ends: what they share is written once, over a [`driver::Vendor`].

mod api;
mod copy_engines;
mod cuda;
mod device;
mod driver;
mod generated;
mod graphs;
mod helper_thread;
mod hip;
mod hip_kernels;
mod hip_targets;
mod hiprtc;
mod hsa;
mod images;
mod kernel_cache;
mod nvml;
mod peer_memory;
mod streams;
mod virtual_memory;

use std::ffi::c_int;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use self::api::{Code, CommonTable, StartTable, VirtualTable};
use self::device::Gpu;
use self::driver::{Api, Driver, HipApi, VendorInfo};
use super::{Device, Runtime};
use crate::error::{Error, Result};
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

fn info_of(backend: Backend) -> &'static VendorInfo {
    if backend == Backend::Hip { &hip::INFO } else { &cuda::INFO }
}

pub fn is_loaded(backend: Backend) -> bool {
    (info_of(backend).is_loaded)()
}

/// The codes of both calls, and the number of devices.
fn start_and_count(table: &StartTable) -> (Code, Code, c_int) {
    let mut devices = 0;
    // SAFETY: neither call has preconditions, and the pointer is to a local.
    unsafe { ((table.init.call)(0), (table.device_count.call)(&mut devices), devices) }
}

pub fn load(backend: Backend, settings: &Settings) -> Result<Arc<dyn Runtime>, Absent> {
    let (info, in_use) = (info_of(backend), is_loaded(backend));
    let missing = |error| Absent { error, broken: false };
    let broken = |error| Absent { error, broken: in_use };
    let library = (info.library)().map_err(missing)?;
    let start = StartTable::load(library, info.column);
    // MPI libraries load whichever HIP they were built with, on machines with no AMD GPU too.
    let has_devices = || start.as_ref().is_ok_and(|table| start_and_count(table).2 > 0);
    let too_old = |error| Absent { error, broken: in_use && has_devices() };
    let vendor = (info.vendor)(library).map_err(too_old)?;
    let start = start.as_ref().map_err(|error| too_old(error.clone()))?;
    let table = CommonTable::load(library, info.column).map_err(too_old)?;

    let (started, counted, devices) = start_and_count(start);
    if [started, counted].contains(&api::NO_DEVICE) || (counted == api::SUCCESS && devices == 0) {
        let cause = vendor.take_error(api::NO_DEVICE);
        return Err(missing(Error::device(format!(
            "{backend} sees no GPU ({cause}); check the driver and the *_VISIBLE_DEVICES variables"
        ))));
    }
    vendor.check(start.init.name, started).map_err(broken)?;
    vendor.check(start.device_count.name, counted).map_err(broken)?;
    let (vendor, cache_dir) = (&*Box::leak(vendor), settings.cache_dir.clone());
    let api = Api { table, vendor };
    let hip = (backend == Backend::Hip).then(|| HipApi::load(library, vendor));
    let hip = hip.transpose().map_err(broken)?;
    let virtual_api = vendor
        .check_virtual_memory()
        .and_then(|()| Ok(Api { table: VirtualTable::load(library, info.column)?, vendor }));
    let driver =
        Box::leak(Box::new(Driver { backend, info, api, hip, virtual_api, devices, cache_dir }));
    Ok(Arc::new(GpuRuntime { driver, opened: Mutex::default() }))
}

impl Runtime for GpuRuntime {
    fn backend(&self) -> Backend {
        self.driver.backend
    }

    fn version(&self) -> Option<String> {
        self.driver.api.vendor.version().ok()
    }

    fn device_count(&self) -> i32 {
        self.driver.devices
    }

    fn current(&self) -> Result<i32> {
        self.driver.api.vendor.current()
    }

    fn open(&self, ordinal: i32) -> Result<Arc<dyn Device>> {
        if !(0..self.driver.devices).contains(&ordinal) {
            let (backend, devices) = (self.driver.backend, self.driver.devices);
            return Err(Error::argument(format!(
                "there is no device {ordinal}: {backend} sees {devices}"
            )));
        }
        let mut opened = self.opened.lock();
        opened.retain(|gpu| gpu.binding.is_alive());
        if let Some(gpu) = opened.iter().find(|gpu| gpu.info().ordinal == ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Gpu::open(self.driver, ordinal)?);
        opened.push(gpu.clone());
        Ok(gpu)
    }
}
