//! Where CUDA's driver API differs from HIP. Each device is used through its primary context,
//! which is the one that the runtime API uses.

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;

use super::api::{self, Api, Code, RawHandle, call, table};
use super::driver::{DeviceContext, Driver, Vendor};
use super::images;
use crate::device::{DeviceInfo, Fp8Encoding, Peering};
use crate::error::Result;
use crate::kernel_abi::Address;
use crate::os::{Library, loaded_path};

const MULTIPROCESSOR_COUNT: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const RANGE_AS_DMA_BUF: c_uint = 1;

table!(Cuda {
    version = "cuDriverGetVersion" (*mut c_int);
    current_context = "cuCtxGetCurrent" (*mut RawHandle);
    set_context = "cuCtxSetCurrent" (RawHandle);
    context_device = "cuCtxGetDevice" (*mut c_int);
    context_id = "cuCtxGetId" (RawHandle, *mut u64);
    retain_context = "cuDevicePrimaryCtxRetain" (*mut RawHandle, c_int);
    enable_peer = "cuCtxEnablePeerAccess" (RawHandle, c_uint);
    error_string = "cuGetErrorString" (Code, *mut *const c_char);
});

table!(DmaBufApi {
    export = "cuMemGetHandleForAddressRange" (*mut c_int, u64, usize, c_uint, u64);
});

/// The runtime library opens the driver only at its first call.
pub fn is_loaded() -> bool {
    loaded_path("libcuda.so").or_else(|| loaded_path("libcudart")).is_some()
}

/// Never `libcuda.so`, which may be the toolkit's stub.
pub fn library() -> Result<Library> {
    Library::open(&["libcuda.so.1"])
}

pub fn vendor(library: Library) -> Result<Box<dyn Vendor>> {
    Ok(Box::new(Cuda::load(library, 0)?))
}

impl Cuda {
    fn current_context(&self) -> Result<RawHandle> {
        let mut context = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, self.current_context, &mut context) }?;
        Ok(context)
    }

    fn capability(&self, api: &Api, ordinal: i32) -> Result<(c_int, c_int)> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(self, api.attribute, &mut major, CAPABILITY_MAJOR, ordinal)?;
            call!(self, api.attribute, &mut minor, CAPABILITY_MINOR, ordinal)?;
        }
        Ok((major, minor))
    }

    fn generation(&self, context: RawHandle) -> Result<u64> {
        let mut id = 0;
        // SAFETY: a primary context's handle stays valid, even across a reset.
        unsafe { call!(self, self.context_id, context, &mut id) }?;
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

    fn version(&self) -> Result<String> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, self.version, &mut version) }?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    fn current(&self) -> Result<i32> {
        let mut ordinal = 0;
        if self.current_context()? != 0 {
            // SAFETY: the pointer is to a local.
            unsafe { call!(self, self.context_device, &mut ordinal) }?;
        }
        Ok(ordinal)
    }

    fn context(&self, ordinal: i32) -> Result<DeviceContext> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, self.retain_context, &mut handle, ordinal) }?;
        Ok(DeviceContext { handle, generation: self.generation(handle)? })
    }

    fn switch_to(&self, handle: usize) -> Result<usize> {
        let before = self.current_context()?;
        if before != handle {
            // SAFETY: the handle is a primary context, or what was current on this thread.
            unsafe { call!(self, self.set_context, handle) }?;
        }
        Ok(before)
    }

    fn is_alive(&self, context: DeviceContext) -> bool {
        self.generation(context.handle) == Ok(context.generation)
    }

    fn multiprocessor_attribute(&self) -> c_int {
        MULTIPROCESSOR_COUNT
    }

    fn target(&self, api: &Api, ordinal: i32) -> Result<String> {
        self.capability(api, ordinal).map(|(major, minor)| format!("sm_{major}{minor}"))
    }

    fn fp8_encoding(&self, _: &str) -> Fp8Encoding {
        Fp8Encoding::Ocp
    }

    fn peering(&self, target: &str) -> Peering {
        let has_nvlink =
            ["sm_70", "sm_80", "sm_9", "sm_10"].iter().any(|it| target.starts_with(it));
        if has_nvlink { Peering::Coherent } else { Peering::Pcie }
    }

    fn load_module(&self, api: &Api, ordinal: i32, _: Option<&Path>) -> Result<RawHandle> {
        let (major, minor) = self.capability(api, ordinal)?;
        // A cubin runs on later minor versions too. The driver reads PTX as a C string.
        let cubin = (0..=minor).rev().find_map(|minor| images::find(&format!("sm_{major}{minor}")));
        let ptx = || images::find("ptx").map(|text| Cow::Owned([text, &[0]].concat()));
        let image = cubin
            .map(Cow::Borrowed)
            .or_else(ptx)
            .ok_or_else(|| images::missing(&format!("sm_{major}{minor}")))?;
        let mut module = 0;
        // SAFETY: the image is whole, and the driver copies it.
        unsafe { call!(self, api.load_module, &mut module, image.as_ptr()) }?;
        Ok(module)
    }

    fn allocate_coherent(&self, api: &Api, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, api.allocate, &mut address, bytes) }?;
        Ok(address)
    }

    fn enable_peer(&self, peer: DeviceContext) -> (&'static str, Code) {
        // SAFETY: the handle is a primary context.
        (self.enable_peer.name, unsafe { (self.enable_peer.call)(peer.handle, 0) })
    }

    fn flush_register(&self, _: &Driver, _: i32, _: &DeviceInfo) -> Result<Option<Address>> {
        Ok(None)
    }

    fn dma_buf(&self, address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
        let dma_buf = DmaBufApi::load(library()?, 0)?;
        // The driver exports whole pages of the host's size.
        let page = rustix::param::page_size();
        let offset = address % page as u64;
        let (start, bytes) = (address - offset, (offset as usize + bytes).next_multiple_of(page));
        let mut descriptor = -1;
        // SAFETY: the driver checks the range, and the descriptor is ours to close.
        unsafe {
            call!(self, dma_buf.export, &mut descriptor, start, bytes, RANGE_AS_DMA_BUF, 0)?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    fn launch_end_marker(&self) -> usize {
        0
    }

    fn takes_short_arguments(&self) -> bool {
        true
    }

    fn imports_by_pointer(&self) -> Result<bool> {
        Ok(false)
    }
}
