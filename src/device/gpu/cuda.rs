//! Where CUDA's driver API differs from HIP. Each device is used through its primary context,
//! which is the one that the runtime API uses.

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;

use miniz_oxide::inflate::decompress_to_vec;

use super::api::{self, Code, RawHandle, call, get, table};
use super::driver::{Api, DeviceContext, Driver, Vendor, VendorInfo};
use super::images;
use crate::device::{DeviceInfo, Fp8Encoding, Peering};
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::os::{Library, loaded_path};

const MULTIPROCESSOR_COUNT: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const RESERVED_BYTES: c_uint = 12;
const RANGE_AS_DMA_BUF: c_uint = 1;

table!(Cuda {
    version = "cuDriverGetVersion" (*mut c_int);
    current_context = "cuCtxGetCurrent" (*mut RawHandle);
    set_context = "cuCtxSetCurrent" (RawHandle);
    context_device = "cuCtxGetDevice" (*mut c_int);
    context_id = "cuCtxGetId" (RawHandle, *mut u64);
    retain_context = "cuDevicePrimaryCtxRetain" (*mut RawHandle, c_int);
    total_memory = "cuDeviceTotalMem_v2" (*mut usize, c_int);
    enable_peer = "cuCtxEnablePeerAccess" (RawHandle, c_uint);
    error_string = "cuGetErrorString" (Code, *mut *const c_char);
});

table!(DmaBufTable {
    export = "cuMemGetHandleForAddressRange" (*mut c_int, u64, usize, c_uint, u64);
});

pub static INFO: VendorInfo = VendorInfo {
    column: 1,
    // The runtime library opens the driver only at its first call.
    is_loaded: || loaded_path("libcuda.so").or_else(|| loaded_path("libcudart")).is_some(),
    library,
    vendor: |library| Ok(Box::new(Cuda::load(library, 0)?)),
    multiprocessor_attribute: MULTIPROCESSOR_COUNT,
    clock_attribute: None,
    launch_end_marker: 0,
    set_up_priority: 0,
    takes_short_arguments: true,
    fp8_encoding: |_| Fp8Encoding::Ocp,
    peering,
};

/// Never `libcuda.so`, which may be the toolkit's stub.
fn library() -> Result<Library> {
    Library::open(&["libcuda.so.1"])
}

fn peering(target: &str) -> Peering {
    let has_nvlink = ["sm_70", "sm_80", "sm_9", "sm_10"].iter().any(|it| target.starts_with(it));
    if has_nvlink { Peering::Coherent } else { Peering::Pcie }
}

fn capability(api: &Api, ordinal: i32) -> Result<(c_int, c_int)> {
    // SAFETY: the driver checks the ordinal.
    let attribute = |which| unsafe { get!(api.attribute(which, ordinal)) };
    Ok((attribute(CAPABILITY_MAJOR)?, attribute(CAPABILITY_MINOR)?))
}

impl Cuda {
    fn current_context(&self) -> Result<RawHandle> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(self.current_context()) }
    }

    fn generation(&self, context: RawHandle) -> Result<u64> {
        let mut id = 0;
        // SAFETY: a primary context's handle stays valid, even across a reset.
        unsafe { call!(self.context_id(context, &mut id)) }?;
        Ok(id)
    }
}

impl Vendor for Cuda {
    fn take_error(&self, code: Code) -> String {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves NULL or a static string.
        unsafe {
            (self.error_string.call)(code, &mut text);
            api::string(text)
        }
    }

    fn has_pending_error(&self) -> bool {
        false
    }

    fn release(&self) -> Result<c_int> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(self.version()) }
    }

    fn version(&self) -> Result<String> {
        let version = self.release()?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    fn current(&self) -> Result<i32> {
        // SAFETY: the thread has a context.
        if self.current_context()? == 0 { Ok(0) } else { unsafe { get!(self.context_device()) } }
    }

    fn context(&self, ordinal: i32) -> Result<DeviceContext> {
        // SAFETY: the driver checks the ordinal.
        let handle = unsafe { get!(self.retain_context(ordinal)) }?;
        Ok(DeviceContext { handle, generation: self.generation(handle)? })
    }

    fn switch_to(&self, handle: usize) -> Result<usize> {
        let before = self.current_context()?;
        if before != handle {
            // SAFETY: the handle is a primary context, or what was current on this thread.
            unsafe { call!(self.set_context(handle)) }?;
        }
        Ok(before)
    }

    fn is_alive(&self, context: DeviceContext) -> bool {
        self.generation(context.handle) == Ok(context.generation)
    }

    fn target(&self, api: &Api, ordinal: i32) -> Result<String> {
        capability(api, ordinal).map(|(major, minor)| format!("sm_{major}{minor}"))
    }

    fn load_module(&self, api: &Api, ordinal: i32, _: Option<&Path>) -> Result<RawHandle> {
        let (major, minor) = capability(api, ordinal)?;
        // A cubin runs on later minor versions too.
        let cubin = (0..=minor).rev().find_map(|minor| images::find(&format!("sm_{major}{minor}")));
        let ptx = || decompress_to_vec(images::find("ptx.deflate")?).ok().map(Cow::Owned);
        let image = cubin
            .map(Cow::Borrowed)
            .or_else(ptx)
            .ok_or_else(|| images::missing(&format!("sm_{major}{minor}")))?;
        // SAFETY: the image is whole, and the driver copies it.
        unsafe { get!(api.load_module(image.as_ptr())) }
    }

    fn allocate_coherent(&self, api: &Api, bytes: usize) -> Result<u64> {
        // SAFETY: the call has no preconditions.
        unsafe { get!(api.allocate(bytes)) }
    }

    fn enable_peer(&self, peer: DeviceContext) -> (&'static str, Code) {
        // SAFETY: the handle is a primary context.
        (self.enable_peer.name, unsafe { (self.enable_peer.call)(peer.handle, 0) })
    }

    fn flush_register(&self, _: &Driver, _: i32, _: &DeviceInfo) -> Result<Option<Address>> {
        Ok(None)
    }

    fn dma_buf(&self, address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
        let export = DmaBufTable::load(library()?, 0)?.export;
        // The driver exports whole pages of the host's size.
        let page = rustix::param::page_size();
        let offset = address % page as u64;
        let (start, bytes) = (address - offset, (offset as usize + bytes).next_multiple_of(page));
        let mut descriptor = -1;
        // SAFETY: the driver checks the range, and the descriptor is ours to close.
        unsafe {
            let code = (export.call)(&mut descriptor, start, bytes, RANGE_AS_DMA_BUF, 0);
            self.check(export.name, code)?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    fn locks_events_in_replays(&self) -> bool {
        true
    }

    /// PyTorch reserves nine eighths of the GPU's memory for one, rounded up to a whole allocation.
    fn is_expandable_segment(&self, api: &Api, ordinal: i32, address: Address) -> Result<bool> {
        // SAFETY: the driver checks the ordinal and the address, and writes 64 bits.
        let (total, reserved) = unsafe {
            (
                get!(self.total_memory(ordinal))?,
                get!(api.pointer_attribute(RESERVED_BYTES, address))?,
            )
        };
        Ok(reserved.checked_sub((total + total / 8) as u64).is_some_and(|over| over < 256 << 20))
    }

    fn check_virtual_memory(&self) -> Result<()> {
        Ok(())
    }
}
