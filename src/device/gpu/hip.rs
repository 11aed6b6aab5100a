//! Where HIP differs from CUDA. One binary serves ROCm 6 and 7.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::fd::OwnedFd;
use std::path::Path;

use super::api::{self, Code, RawHandle, call, get, table};
use super::driver::{Api, DeviceContext, Driver, Vendor, VendorInfo};
use super::{hip_kernels, hip_targets, hsa};
use crate::device::DeviceInfo;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::os::{Library, loaded_path};

const PREFIX: &str = "libamdhip64";
const VERSION_7_15: c_int = 71_500_000;
const LOW_PRIORITY: c_int = 1;

/// `hipDeviceProp_t` of ROCm 6 and later.
#[repr(C, align(8))]
pub struct DeviceProperties([u8; api::HIP_PROPERTIES_BYTES]);

table!(Hip {
    version = "hipRuntimeGetVersion" (*mut c_int);
    get_device = "hipGetDevice" (*mut c_int);
    set_device = "hipSetDevice" (c_int);
    properties = "hipGetDevicePropertiesR0600" (*mut DeviceProperties, c_int);
    allocate_with_flags = "hipExtMallocWithFlags" (*mut u64, usize, c_uint);
    enable_peer = "hipDeviceEnablePeerAccess" (c_int, c_uint);
    link_type = "hipExtGetLinkTypeAndHopCount" (c_int, c_int, *mut u32, *mut u32);
    error_string = "hipGetErrorString" (Code) -> *const c_char;
    last_error = "hipGetLastError" ();
    peek_error = "hipPeekAtLastError" ();
});

pub static INFO: VendorInfo = VendorInfo {
    column: 0,
    is_loaded: || loaded_path(PREFIX).is_some(),
    library,
    vendor: |library| Ok(Box::new(Hip::load(library, 0)?)),
    multiprocessor_attribute: api::HIP_MULTIPROCESSOR_COUNT,
    clock_attribute: Some(api::HIP_WALL_CLOCK_RATE),
    launch_end_marker: api::HIP_LAUNCH_END,
    // Each priority has hardware queues of its own. Frameworks use the normal and the high one,
    // where a kernel that waits for a peer would hold up whatever shares its queue.
    set_up_priority: LOW_PRIORITY,
    takes_short_arguments: false,
    fp8_encoding: hip_targets::fp8_encoding,
    peering: hip_targets::peering,
};

/// Prefers the copy that the process has: a second one would know none of its streams.
fn library() -> Result<Library> {
    match loaded_path(PREFIX) {
        Some(path) => Library::open(&[&path]),
        None => Library::open(&[
            "libamdhip64.so.7",
            "libamdhip64.so.6",
            "libamdhip64.so",
            "/opt/rocm/lib/libamdhip64.so",
        ]),
    }
}

/// 0 if the driver offers none.
pub fn hdp_register(api: &Api, ordinal: i32) -> Result<Address> {
    let mut register = 0_u64;
    let value = (&raw mut register).cast();
    // SAFETY: the pointer is to a local. This attribute is a pointer, and fills 8 bytes.
    unsafe { call!(api.attribute(value, api::HIP_HDP_FLUSH_REGISTER, ordinal)) }?;
    Ok(register)
}

impl Vendor for Hip {
    fn take_error(&self, code: Code) -> String {
        // SAFETY: neither call has preconditions, and the text is static.
        unsafe {
            // HIP keeps our error, and the application would take it for its own.
            (self.last_error.call)();
            api::string((self.error_string.call)(code))
        }
    }

    fn has_pending_error(&self) -> bool {
        // SAFETY: the call has no preconditions.
        unsafe { (self.peek_error.call)() != api::SUCCESS }
    }

    fn release(&self) -> Result<c_int> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(self.version()) }
    }

    fn version(&self) -> Result<String> {
        let release = self.release()?;
        Ok(format!("{}.{}.{}", release / 10_000_000, release / 100_000 % 100, release % 100_000))
    }

    fn current(&self) -> Result<i32> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(self.get_device()) }
    }

    fn context(&self, ordinal: i32) -> Result<DeviceContext> {
        Ok(DeviceContext { handle: ordinal as usize, generation: 0 })
    }

    fn switch_to(&self, handle: usize) -> Result<usize> {
        let before = self.current()? as usize;
        if before != handle {
            // SAFETY: the runtime checks the ordinal.
            unsafe { call!(self.set_device(handle as c_int)) }?;
        }
        Ok(before)
    }

    fn is_alive(&self, _: DeviceContext) -> bool {
        true
    }

    fn target(&self, _: &Api, ordinal: i32) -> Result<String> {
        let mut properties = DeviceProperties([0; api::HIP_PROPERTIES_BYTES]);
        // SAFETY: the struct has the size that this symbol's version fixes.
        unsafe { call!(self.properties(&mut properties, ordinal)) }?;
        let name = CStr::from_bytes_until_nul(&properties.0[api::HIP_ARCHITECTURE_AT..])
            .unwrap_or_default();
        Ok(hip_targets::of_architecture(&name.to_string_lossy()).into())
    }

    fn load_module(&self, api: &Api, ordinal: i32, cache: Option<&Path>) -> Result<RawHandle> {
        hip_kernels::load(&self.target(api, ordinal)?, self.release()?, cache, |image| {
            // SAFETY: the image is whole and static.
            unsafe { get!(api.load_module(image.as_ptr())) }
        })
    }

    fn allocate_coherent(&self, _: &Api, bytes: usize) -> Result<u64> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(self.allocate_with_flags(bytes, api::HIP_MALLOC_UNCACHED)) }
    }

    fn enable_peer(&self, peer: DeviceContext) -> (&'static str, Code) {
        // SAFETY: the runtime checks the ordinal.
        (self.enable_peer.name, unsafe { (self.enable_peer.call)(peer.handle as c_int, 0) })
    }

    fn flush_register(
        &self,
        driver: &Driver,
        own: i32,
        peer: &DeviceInfo,
    ) -> Result<Option<Address>> {
        if !peer.target.as_deref().is_none_or(hip_targets::buffers_pcie_writes) {
            return Ok(None);
        }
        let name = peer.bus.as_deref().unwrap_or("of the peer");
        let peer = driver.ordinal_of(peer)?.ok_or_else(|| {
            Error::device(format!(
                "GPU {name} is hidden from a process that must flush its writes to it; let every \
                 rank see all the GPUs, through the *_VISIBLE_DEVICES variables"
            ))
        })?;
        let (mut link, mut hops) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.link_type(own, peer, &mut link, &mut hops)) }?;
        if link == api::HIP_LINK_XGMI {
            return Ok(None);
        }
        let register = hdp_register(&driver.api, peer)?;
        if register == 0 {
            return Err(Error::device(format!(
                "the driver offers no HDP flush register for GPU {name}, which writes over PCIe need"
            )));
        }
        Ok(Some(register))
    }

    fn dma_buf(&self, address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
        hsa::dma_buf(address, bytes)
    }

    fn locks_events_in_replays(&self) -> bool {
        self.release().is_ok_and(|release| release >= VERSION_7_15)
    }

    /// Before, maps ran on the NULL stream and hid their failures, which crashed the unmap.
    fn check_virtual_memory(&self) -> Result<()> {
        if self.release()? >= VERSION_7_15 {
            return Ok(());
        }
        let version = self.version()?;
        Err(Error::device(format!("virtual memory needs HIP 7.15 or later, and this is {version}")))
    }
}
