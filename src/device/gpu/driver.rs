//! A loaded GPU runtime, and how to call it on behalf of one device.

use std::ffi::{CStr, c_int};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::api::{
    self, Code, CommonTable, LaunchWithEventTable, LinearTable, RawHandle, VirtualTable, call,
};
use super::helper_thread;
use super::hsa::Ipc;
use crate::device::{DeviceInfo, Fp8Encoding, Peering};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::Library;
use crate::settings::Backend;

/// What makes a device current. A device reset gives it a new generation.
#[derive(Clone, Copy, Debug)]
pub struct DeviceContext {
    pub handle: usize,
    pub generation: u64,
}

/// What is known of HIP or CUDA before it is loaded.
pub struct VendorInfo {
    /// Which of a function's two names is this vendor's.
    pub column: usize,
    /// Whether the process has the runtime already.
    pub is_loaded: fn() -> bool,
    pub library: fn() -> Result<Library>,
    pub vendor: fn(Library) -> Result<Box<dyn Vendor>>,
    pub multiprocessor_attribute: c_int,
    /// Gives the rate of the kernels' clock in kHz. With none, that clock counts nanoseconds.
    pub clock_attribute: Option<c_int>,
    pub launch_end_marker: usize,
    /// Of the set-up stream.
    pub set_up_priority: c_int,
    /// Whether a launch may pass less than the kernel's whole argument struct.
    pub takes_short_arguments: bool,
    /// Both are by target.
    pub fp8_encoding: fn(&str) -> Fp8Encoding,
    pub peering: fn(&str) -> Peering,
}

/// The few things that HIP and CUDA do differently.
pub trait Vendor: Send + Sync {
    /// Describes an error of ours, and hides it from the application.
    fn take_error(&self, code: Code) -> String;
    /// Whether the application has yet to collect an error that one of ours would replace.
    fn has_pending_error(&self) -> bool;
    /// The number by which the runtime tells its version.
    fn release(&self) -> Result<c_int>;
    fn version(&self) -> Result<String>;
    fn current(&self) -> Result<i32>;
    fn context(&self, ordinal: i32) -> Result<DeviceContext>;
    /// Makes a context current, and returns the one that was.
    fn switch_to(&self, handle: usize) -> Result<usize>;
    fn is_alive(&self, context: DeviceContext) -> bool;
    fn target(&self, api: &Api, ordinal: i32) -> Result<String>;
    /// Loads the kernels on the current device. `cache` is for any that must be compiled first.
    fn load_module(&self, api: &Api, ordinal: i32, cache: Option<&Path>) -> Result<RawHandle>;
    fn allocate_coherent(&self, api: &Api, bytes: usize) -> Result<u64>;
    fn enable_peer(&self, peer: DeviceContext) -> (&'static str, Code);
    /// See [`crate::device::PeerMemory::flush_register`]. `peer` is another GPU than `own`.
    fn flush_register(
        &self,
        driver: &Driver,
        own: i32,
        peer: &DeviceInfo,
    ) -> Result<Option<Address>>;
    fn dma_buf(&self, address: Address, bytes: usize) -> Result<(OwnedFd, u64)>;
    /// See [`crate::device::PeerMemory::is_expandable_segment`].
    fn is_expandable_segment(&self, _: &Api, _ordinal: i32, _: Address) -> Result<bool> {
        Ok(false)
    }
    /// Fails if this release's virtual memory is not safe to use.
    fn check_virtual_memory(&self) -> Result<()>;
    /// See [`crate::device::Streams::can_query_beside_replays`].
    fn locks_events_in_replays(&self) -> bool;

    /// Turns the code that the function `name` returned into a result.
    fn check(&self, name: &str, code: Code) -> Result<()> {
        let remedy = match code {
            api::SUCCESS => return Ok(()),
            api::OUT_OF_MEMORY => "; free some GPU memory, or lower NCCL_BUFFSIZE or NCCL_MAX_CTAS",
            _ => "",
        };
        let cause = self.take_error(code);
        Err(Error::device(format!("{name} failed: {cause} (error {code}){remedy}")))
    }
}

/// A table of functions, with the vendor that describes their errors.
pub struct Api<Table = CommonTable> {
    pub table: Table,
    pub vendor: &'static dyn Vendor,
}

impl<Table> Api<Table> {
    pub fn check(&self, name: &str, code: Code) -> Result<()> {
        self.vendor.check(name, code)
    }
}

impl<Table> Deref for Api<Table> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

/// The calls that have no use on CUDA.
pub struct HipApi {
    pub with_event: Api<LaunchWithEventTable>,
    pub linear: Api<LinearTable>,
    pub ipc: Ipc,
}

impl HipApi {
    pub fn load(library: Library, vendor: &'static dyn Vendor) -> Result<Self> {
        let load = |column| LaunchWithEventTable::load(library, column);
        let with_event = Api { table: load(0).or_else(|error| load(1).or(Err(error)))?, vendor };
        let linear = Api { table: LinearTable::load(library, 0)?, vendor };
        // A lookup in HIP also searches the very HSA runtime that it uses.
        Ok(Self { with_event, linear, ipc: Ipc::load(library, 0)? })
    }
}

pub struct Driver {
    pub backend: Backend,
    pub info: &'static VendorInfo,
    pub api: Api,
    pub hip: Option<HipApi>,
    pub virtual_api: Result<Api<VirtualTable>>,
    pub devices: i32,
    pub cache_dir: Option<PathBuf>,
}

impl Driver {
    /// A device's PCI address and its identity.
    pub fn names(&self, ordinal: i32) -> Result<(String, String)> {
        let (api, mut bus, mut uuid) = (&self.api, [0_u8; 32], [0; 16]);
        // SAFETY: the pointers are to locals of the stated sizes.
        unsafe {
            call!(api.bus_id(bus.as_mut_ptr().cast(), bus.len() as c_int, ordinal))?;
            call!(api.uuid(&mut uuid, ordinal))?;
        }
        let bus = CStr::from_bytes_until_nul(&bus).unwrap_or_default();
        let bus = bus.to_string_lossy().to_ascii_lowercase();
        // Partitions of a GPU may share its bus address, and some GPUs have no UUID.
        let identity = format!("{bus} ({:032x})", u128::from_be_bytes(uuid));
        Ok((bus, identity))
    }

    /// What this process calls a device that any process described.
    pub fn ordinal_of(&self, device: &DeviceInfo) -> Result<Option<i32>> {
        for ordinal in 0..self.devices {
            if Some(self.names(ordinal)?.1) == device.identity {
                return Ok(Some(ordinal));
            }
        }
        Ok(None)
    }
}

/// A device of a driver: all that is needed to call the runtime on its behalf.
#[derive(Clone, Copy)]
pub struct Binding {
    pub driver: &'static Driver,
    pub context: DeviceContext,
}

impl Binding {
    /// False once the application has reset the device, which frees all that we had on it.
    pub fn is_alive(self) -> bool {
        self.driver.api.vendor.is_alive(self.context)
    }

    /// Runs `work` with this device current.
    pub fn with<T>(self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let vendor = self.driver.api.vendor;
        let before = vendor.switch_to(self.context.handle)?;
        let result = work(&self.driver.api);
        if before != self.context.handle {
            restored(vendor.switch_to(before).map(drop));
        }
        result
    }

    /// For set-up calls, which may fail harmlessly. It leaves the application's last error alone.
    /// `work` may run on another thread, so it must not name the per-thread stream.
    pub fn with_relaxed<T>(self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.keeping_last_error(|| self.with_relaxed_here(work))
    }

    /// Runs `work` on a helper thread if its failure would replace the application's last error.
    pub fn keeping_last_error<T>(self, work: impl FnOnce() -> T) -> T {
        if self.driver.api.vendor.has_pending_error() {
            // SAFETY: our calls hold only pointers, handles and regions, which suit any thread.
            unsafe { helper_thread::run(work) }
        } else {
            work()
        }
    }

    /// Also lets `work` allocate and synchronise while some stream is being captured.
    pub fn with_relaxed_here<T>(self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.with(|api| {
            let mut mode = api::CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is to a local.
            let mut exchange = || unsafe { call!(api.exchange_capture_mode(&mut mode)) };
            exchange()?;
            let result = work(api);
            restored(exchange());
            result
        })
    }
}

/// Only logs a failure: the work is done, and dropping its result would leak what it made.
fn restored(outcome: Result<()>) {
    if let Err(error) = outcome {
        crate::log::alert!("cannot restore the thread's GPU state: {error}");
    }
}
