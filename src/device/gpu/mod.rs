//! The HIP and CUDA back ends: what they share is written once, over a [`Vendor`].

mod api;
mod aside;
mod cuda;
mod device;
mod generated;
mod hip;
mod hip_kernels;
mod hip_targets;
mod hiprtc;
mod hsa;
mod images;
mod kernel_cache;
mod streams;
mod virtual_memory;

use std::ffi::{CStr, c_int, c_uint};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use self::api::{Api, Code, Handle, call, table};
use self::device::Gpu;
use self::virtual_memory::VirtualApi;
use super::{Device, DeviceInfo, Fp8Encoding, Peering, Runtime};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::Library;
use crate::settings::{Backend, Settings};

/// What makes a device current. A device reset gives it a new generation.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    handle: usize,
    generation: u64,
}

/// The few things that HIP and CUDA do differently.
pub trait Vendor: Send + Sync {
    /// Describes an error of ours, and hides it from the application.
    fn take_error(&self, code: Code) -> String;
    /// Whether the application has yet to collect an error that one of ours would replace.
    fn has_pending_error(&self) -> bool;
    fn version(&self) -> Result<String>;
    fn current(&self) -> Result<i32>;
    fn context(&self, ordinal: i32) -> Result<Context>;
    /// Makes a context current, and returns the one that was.
    fn switch_to(&self, handle: usize) -> Result<usize>;
    fn is_alive(&self, context: Context) -> bool;
    fn multiprocessor_attribute(&self) -> c_int;
    fn target(&self, api: &Api, ordinal: i32) -> Result<String>;
    fn fp8_encoding(&self, target: &str) -> Fp8Encoding;
    fn peering(&self, target: &str) -> Peering;
    /// Loads the kernels on the current device. `cache` is for any that must be compiled first.
    fn load_module(&self, api: &Api, ordinal: i32, cache: Option<&Path>) -> Result<Handle>;
    fn allocate_coherent(&self, api: &Api, bytes: usize) -> Result<u64>;
    fn enable_peer(&self, peer: Context) -> (&'static str, Code);
    /// See [`super::PeerMemory::flush_register`]. `peer` is another GPU than `own`.
    fn flush_register(
        &self,
        driver: &Driver,
        own: i32,
        peer: &DeviceInfo,
    ) -> Result<Option<Address>>;
    fn dma_buf(&self, address: Address, bytes: usize) -> Result<(OwnedFd, u64)>;
    fn launch_end_marker(&self) -> usize;
    /// Whether a launch may pass less than the kernel's whole argument struct.
    fn takes_short_arguments(&self) -> bool;
    /// Whether importing memory takes a pointer to the descriptor, and not its value.
    fn imports_by_pointer(&self) -> Result<bool>;
}

/// Why a back end cannot be used.
#[derive(Clone, Debug)]
pub struct Absent {
    pub error: Error,
    /// The program uses this runtime, and the trouble is not just that there is no GPU.
    pub broken: bool,
}

pub struct Driver {
    backend: Backend,
    api: Api,
    /// Optional: without it there are no windows.
    virtual_api: Result<VirtualApi>,
    vendor: Box<dyn Vendor>,
    devices: i32,
    cache_dir: Option<PathBuf>,
    opened: Mutex<Vec<Arc<Gpu>>>,
}

impl Driver {
    /// A device's PCI address and its identity.
    fn names(&self, ordinal: i32) -> Result<(String, String)> {
        let (api, vendor) = (&self.api, &*self.vendor);
        let (mut bus, mut uuid) = ([0_u8; 32], [0; 16]);
        // SAFETY: the pointers are to locals of the stated sizes.
        unsafe {
            call!(vendor, api.bus_id, bus.as_mut_ptr().cast(), bus.len() as c_int, ordinal)?;
            call!(vendor, api.uuid, &mut uuid, ordinal)?;
        }
        let bus = CStr::from_bytes_until_nul(&bus).unwrap_or_default();
        let bus = bus.to_string_lossy().to_ascii_lowercase();
        // Partitions of a GPU may share its bus address, and some GPUs have no UUID.
        let identity = format!("{bus} ({:032x})", u128::from_be_bytes(uuid));
        Ok((bus, identity))
    }

    /// What this process calls a device that any process described.
    fn ordinal_of(&self, device: &DeviceInfo) -> Result<Option<i32>> {
        for ordinal in 0..self.devices {
            if Some(self.names(ordinal)?.1) == device.identity {
                return Ok(Some(ordinal));
            }
        }
        Ok(None)
    }
}

pub fn is_loaded(backend: Backend) -> bool {
    if backend == Backend::Hip { hip::is_loaded() } else { cuda::is_loaded() }
}

table!(Census {
    init = "hipInit" | "cuInit" (c_uint);
    device_count = "hipGetDeviceCount" | "cuDeviceGetCount" (*mut c_int);
});

/// Asks with calls that every release of a runtime has.
fn has_devices(library: Library, column: usize) -> bool {
    let mut devices = 0;
    if let Ok(census) = Census::load(library, column) {
        // SAFETY: neither call has preconditions, and the pointer is to a local.
        unsafe { ((census.init.call)(0), (census.device_count.call)(&mut devices)) };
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
    api::check(&*vendor, api.init.name, started).map_err(broken)?;
    api::check(&*vendor, api.device_count.name, counted).map_err(broken)?;
    let driver: &Driver = Box::leak(Box::new(Driver {
        backend,
        api,
        virtual_api,
        vendor,
        devices,
        cache_dir: settings.cache_dir.clone(),
        opened: Mutex::default(),
    }));
    Ok(Arc::new(driver))
}

impl Runtime for &'static Driver {
    fn backend(&self) -> Backend {
        self.backend
    }

    fn version(&self) -> Option<String> {
        self.vendor.version().ok()
    }

    fn device_count(&self) -> i32 {
        self.devices
    }

    fn current(&self) -> Result<i32> {
        self.vendor.current()
    }

    fn open(&self, ordinal: i32) -> Result<Arc<dyn Device>> {
        if !(0..self.devices).contains(&ordinal) {
            let (backend, devices) = (self.backend, self.devices);
            return Err(Error::argument(format!(
                "there is no device {ordinal}: {backend} sees {devices}"
            )));
        }
        let mut opened = self.opened.lock();
        opened.retain(|gpu| gpu.is_alive());
        if let Some(gpu) = opened.iter().find(|gpu| gpu.info().ordinal == ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Gpu::open(self, ordinal)?);
        opened.push(gpu.clone());
        Ok(gpu)
    }
}

/// A device of a driver: all that is needed to call the runtime on its behalf.
#[derive(Clone, Copy)]
struct Binding {
    driver: &'static Driver,
    context: Context,
}

impl Binding {
    /// Runs `work` with this device current.
    fn with<T>(self, work: impl FnOnce(&Api, &dyn Vendor) -> Result<T>) -> Result<T> {
        let vendor = &*self.driver.vendor;
        let before = vendor.switch_to(self.context.handle)?;
        let result = work(&self.driver.api, vendor);
        if before != self.context.handle {
            restored(vendor.switch_to(before).map(drop));
        }
        result
    }

    /// For set-up, whose calls may fail with no harm: leaves the application's last error alone.
    /// `work` may run on another thread, so it must not name the per-thread stream.
    fn with_relaxed<T>(self, work: impl FnOnce(&Api, &dyn Vendor) -> Result<T>) -> Result<T> {
        self.probing(|| self.with_relaxed_here(work))
    }

    fn probing<T>(self, work: impl FnOnce() -> T) -> T {
        if self.driver.vendor.has_pending_error() {
            // SAFETY: our calls hold only pointers, handles and regions, which suit any thread.
            unsafe { aside::run(work) }
        } else {
            work()
        }
    }

    /// Also lets `work` allocate and synchronise while some stream is being captured.
    fn with_relaxed_here<T>(self, work: impl FnOnce(&Api, &dyn Vendor) -> Result<T>) -> Result<T> {
        self.with(|api, vendor| {
            let mut mode = api::CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is to a local.
            let mut exchange = || unsafe { call!(vendor, api.exchange_capture_mode, &mut mode) };
            exchange()?;
            let result = work(api, vendor);
            restored(exchange());
            result
        })
    }
}

/// Not an error of the work, which is done: dropping its result would leak what it made.
fn restored(outcome: Result<()>) {
    if let Err(error) = outcome {
        crate::log::alert!("cannot restore the thread's GPU state: {error}");
    }
}
