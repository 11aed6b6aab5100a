//! A GPU's memory and kernels.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;

use super::api::{self, RawHandle, call, get};
use super::copy_engines::GpuCopyEngines;
use super::driver::{Api, Binding, Driver, HipApi};
use crate::device::{
    self, CopyEngines, Device, DeviceInfo, Event, Kernel, Launch, PeerMemory, Region, Stream,
    Streams, VirtualMemory,
};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::log;
use crate::os::Mapping;
use crate::settings::Backend;

pub struct Gpu {
    pub(super) binding: Binding,
    pub(super) allocations: Allocations,
    pub(super) foreign: ForeignAllocations,
    info: DeviceInfo,
    kernels: [RawHandle; Kernel::NAMES.len()],
    /// For set-up, which must not wait behind the application's work.
    stream: RawHandle,
    copy_engines: OnceLock<Result<GpuCopyEngines>>,
}

/// A device's live shareable allocations, by start: the handle, the size and the serial number.
/// They are kept because `hipMemRetainAllocationHandle` crashes on other memory, and in some
/// releases retains nothing.
type Allocations = Arc<Mutex<BTreeMap<Address, (RawHandle, usize, u64)>>>;

/// The application's own allocations that are being shared, by handle: the serial number, and a
/// reference that keeps the runtime from giving that handle to another allocation.
type ForeignAllocations = Mutex<BTreeMap<RawHandle, Weak<(u64, Region)>>>;

impl Gpu {
    pub(super) fn open(driver: &'static Driver, ordinal: i32) -> Result<Self> {
        let target = driver.api.vendor.target(&driver.api, ordinal)?;
        let (bus, identity) = driver.names(ordinal)?;
        let binding = Binding { driver, context: driver.api.vendor.context(ordinal)? };
        binding.with_relaxed(|api| {
            let attribute = driver.info.multiprocessor_attribute;
            // SAFETY: the runtime checks the ordinal.
            let units = unsafe { get!(api.attribute(attribute, ordinal)) }?;
            let clock_khz = driver.info.clock_attribute.map_or(1_000_000, |attribute| {
                // SAFETY: as above.
                let rate = unsafe { get!(api.attribute(attribute, ordinal)) };
                // Only times depend on it, so the usual rate stands in for an unknown one.
                rate.ok().filter(|&khz| khz > 0).map_or(100_000, |khz| khz as u64)
            });
            let module = api.vendor.load_module(api, ordinal, driver.cache_dir.as_deref())?;
            let priority = driver.info.set_up_priority;
            let mut kernels = [0; Kernel::NAMES.len()];
            let mut named = kernels.iter_mut().zip(Kernel::NAMES);
            // SAFETY: the module outlives its use, and the pointers are to locals.
            let stream = unsafe {
                named
                    .try_for_each(|(at, name)| call!(api.function(at, module, name.as_ptr())))
                    .and_then(|()| get!(api.create_stream(api::STREAM_NON_BLOCKING, priority)))
                    .inspect_err(|_| drop(call!(api.unload_module(module))))
            }?;
            let info = DeviceInfo {
                backend: driver.backend,
                ordinal,
                identity: Some(identity),
                bus: Some(bus),
                resident_blocks: units as u32,
                clock_khz,
                fp8: (driver.info.fp8_encoding)(&target),
                peering: (driver.info.peering)(&target),
                target: Some(target),
            };
            let (allocations, foreign, copy_engines) = Default::default();
            Ok(Self { binding, allocations, foreign, info, kernels, stream, copy_engines })
        })
    }

    pub(super) fn region(
        &self,
        address: Address,
        release: impl FnOnce(&Api) -> Result<()> + Send + Sync + 'static,
    ) -> Region {
        let binding = self.binding;
        Region::new(address, move || {
            let mut release = Some(release);
            // A second try, for when the device could not even be made current.
            for _ in 0..2 {
                if release.is_some()
                    && binding.is_alive()
                    && let Err(error) =
                        binding.with_relaxed(|api| release.take().map_or(Ok(()), |it| it(api)))
                {
                    log::warning!("cannot release GPU memory: {error}");
                }
            }
        })
    }

    pub(super) fn allocation(&self, address: Address) -> Region {
        // SAFETY: the address is an allocation, and this frees it once.
        self.region(address, move |api| unsafe { call!(api.free(address)) })
    }

    /// Runs `enqueue` on the set-up stream, and waits for it.
    fn complete(&self, enqueue: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        self.binding.with_relaxed(|api| {
            enqueue(api)?;
            // SAFETY: the stream is ours.
            let wait = || unsafe { call!(api.synchronize(self.stream)) };
            // After a failure the caller unmaps memory, which the work must have left by then.
            wait().inspect_err(|_| drop(wait()))
        })
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn bind_thread(&self, work: &mut dyn FnMut()) {
        let bound = self.binding.with_relaxed_here(|_| {
            work();
            Ok(())
        });
        if let Err(error) = bound {
            log::warning!("cannot make GPU {} current: {error}", self.info.ordinal);
            work();
        }
    }

    fn allocate(&self, bytes: u64) -> Result<Region> {
        // SAFETY: the call has no preconditions.
        let address = self.binding.with_relaxed(|api| unsafe { get!(api.allocate(bytes as _)) })?;
        Ok(self.allocation(address))
    }

    fn allocate_coherent(&self, bytes: u64) -> Result<Region> {
        let region = self.allocate_for_nic(bytes)?;
        self.zero(region.address, bytes).map(|()| region)
    }

    fn zero(&self, target: Address, bytes: u64) -> Result<()> {
        // SAFETY: for `target` see `crate::device`.
        self.complete(|api| unsafe { call!(api.fill(target, 0, bytes as usize, self.stream)) })
    }

    fn free_foreign(&self, address: Address) -> Result<()> {
        if self.info.backend != Backend::Hip {
            return Err(Error::argument("the memory is not from ncclMemAlloc"));
        }
        // SAFETY: the runtime checks the address, which the application gives up.
        self.binding.with_relaxed(|api| unsafe { call!(api.free(address)) })
    }

    fn attach(&self, mapping: Arc<Mapping>) -> Result<Region> {
        let (start, bytes) = (mapping.start(), mapping.bytes());
        self.binding.with_relaxed(|api| {
            // SAFETY: the region keeps the mapping until it has been unregistered.
            unsafe {
                call!(api.register(start, bytes, api::HOST_PORTABLE_AND_MAPPED))?;
                let mut region = self.region(0, move |api| call!(api.unregister(mapping.start())));
                call!(api.device_pointer(&mut region.address, start, 0))?;
                Ok(region)
            }
        })
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        self.complete(|_| self.launch(launch, Stream(self.stream), None))
    }

    fn write(&self, target: Address, words: &[u64]) -> Result<()> {
        self.complete(|_| device::store(self, target, words, Stream(self.stream)))
    }

    fn upload(&self, target: Address, bytes: &[u8]) -> Result<()> {
        let (source, length) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the copy ends before the borrow does; for `target` see `crate::device`.
        self.complete(|api| unsafe { call!(api.upload(target, source, length, self.stream)) })
    }

    fn download(&self, bytes: &mut [u8], source: Address) -> Result<()> {
        let (target, length) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the copy ends before the borrow does; for `source` see `crate::device`.
        self.complete(|api| unsafe { call!(api.download(target, source, length, self.stream)) })
    }

    fn launch(&self, launch: &Launch, stream: Stream, ended: Option<&Event>) -> Result<()> {
        let Driver { info, hip, .. } = self.binding.driver;
        let words =
            if info.takes_short_arguments { launch.used_words } else { launch.declared_words() };
        let bytes = 8 * words;
        let mut extra = [
            api::LAUNCH_BUFFER_POINTER,
            launch.arguments.as_ptr() as usize,
            api::LAUNCH_BUFFER_SIZE,
            &raw const bytes as usize,
            info.launch_end_marker,
        ];
        let (kernel, extra) = (self.kernels[launch.kernel as usize], extra.as_mut_ptr());
        let (blocks, threads, stream, none) = (launch.blocks, launch.threads, stream.0, null_mut());
        let ended = ended.map(Event::handle);
        // SAFETY: the runtime copies the arguments now; for their addresses see `crate::device`.
        self.binding.with(|api| unsafe {
            // On HIP the kernel's own completion signal serves, where a record would be a barrier.
            if let Some((HipApi { with_event, .. }, event)) = hip.as_ref().zip(ended) {
                let all = blocks * threads;
                return call!(with_event.launch(
                    kernel, all, 1, 1, threads, 1, 1, 0, stream, none, extra, 0, event, 0
                ));
            }
            call!(api.launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, none, extra))?;
            ended.map_or(Ok(()), |event| call!(api.record_event(event, stream)))
        })
    }

    fn peer_memory(&self) -> Option<&dyn PeerMemory> {
        Some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn virtual_memory(&self) -> &dyn VirtualMemory {
        self
    }

    fn copy_engines(&self) -> Result<&dyn CopyEngines> {
        let loaded = self.copy_engines.get_or_init(|| GpuCopyEngines::load(self.binding));
        loaded.as_ref().map(|engines| engines as _).map_err(Error::clone)
    }
}
