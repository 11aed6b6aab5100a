//! One table for CUDA's driver API and HIP, whose calls differ only in name.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::{env, ptr};

use crate::error::{Error, Result};
use crate::symbols::Symbols;

/// A stream, event, graph or context; also a device address, which both vendors pass in 64 bits.
pub(super) type Handle = *mut c_void;
const _: () = assert!(size_of::<Handle>() == 8);

pub(super) const NOT_READY: c_int = 600;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;

/// `hipDeviceProp_t` of ROCm 6 and later, and where its `gcnArchName` is.
#[repr(C, align(8))]
struct HipProperties([u8; 1472]);
const ARCHITECTURE_AT: usize = 1160;
const HIP_PROPERTIES: &str = "hipGetDevicePropertiesR0600";

/// A driver function, with its name for messages.
#[derive(Clone, Copy)]
pub(super) struct Entry<F> {
    pub name: &'static str,
    pub call: F,
}

impl<F: Copy> Entry<F> {
    /// # Safety
    /// `F` must be the function pointer type of `name`.
    unsafe fn find(symbols: &Symbols, name: &'static str) -> Result<Self> {
        // SAFETY: passed on to the caller.
        Ok(Self { name, call: unsafe { symbols.required(name)? } })
    }
}

/// Calls a driver function and turns its status into a `Result`.
macro_rules! call {
    ($driver:expr, $entry:ident($($arg:expr),*)) => {
        $driver.check($driver.$entry.name, ($driver.$entry.call)($($arg),*))
    };
}
pub(super) use call;

/// How a thread chooses its device: the one place where the vendors differ.
enum Selector {
    Hip(Entry<unsafe extern "C" fn(c_int) -> c_int>),
    Cuda {
        retain: Entry<unsafe extern "C" fn(*mut Handle, c_int) -> c_int>,
        set_current: Entry<unsafe extern "C" fn(Handle) -> c_int>,
    },
}

macro_rules! table {
    ($($field:ident($($arg:ty),*) = $hip:ident | $cuda:ident;)*) => {
        pub(super) struct Driver {
            $(pub $field: Entry<unsafe extern "C" fn($($arg),*) -> c_int>,)*
            pub symbols: Symbols,
            selector: Selector,
            hip_properties: Option<unsafe extern "C" fn(*mut HipProperties, c_int) -> c_int>,
            error_name: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
        }

        impl Driver {
            /// # Safety
            /// `symbols` must be the vendor library that `selector` came from.
            unsafe fn resolve(symbols: Symbols, selector: Selector) -> Result<Self> {
                let is_hip = matches!(selector, Selector::Hip(_));
                let pick = |hip, cuda| if is_hip { hip } else { cuda };
                // SAFETY: the table below follows both vendors' headers.
                unsafe {
                    Ok(Self {
                        $($field: {
                            Entry::find(&symbols, pick(stringify!($hip), stringify!($cuda)))?
                        },)*
                        error_name: symbols.optional(pick("hipDrvGetErrorName", "cuGetErrorName")),
                        hip_properties: symbols.optional(HIP_PROPERTIES),
                        selector,
                        symbols,
                    })
                }
            }
        }
    };
}

table! {
    init(c_uint) = hipInit | cuInit;
    device_count(*mut c_int) = hipGetDeviceCount | cuDeviceGetCount;
    device_get(*mut c_int, c_int) = hipDeviceGet | cuDeviceGet;
    device_name(*mut c_char, c_int, c_int) = hipDeviceGetName | cuDeviceGetName;
    current_device(*mut c_int) = hipGetDevice | cuCtxGetDevice;
    memory_info(*mut usize, *mut usize) = hipMemGetInfo | cuMemGetInfo_v2;
    alloc(*mut Handle, usize) = hipMalloc | cuMemAlloc_v2;
    free(Handle) = hipFree | cuMemFree_v2;
    upload(Handle, *const c_void, usize, Handle) = hipMemcpyHtoDAsync | cuMemcpyHtoDAsync_v2;
    download(*mut c_void, Handle, usize, Handle) = hipMemcpyDtoHAsync | cuMemcpyDtoHAsync_v2;
    copy(Handle, Handle, usize, Handle) = hipMemcpyDtoDAsync | cuMemcpyDtoDAsync_v2;
    fill(Handle, u8, usize, Handle) = hipMemsetD8Async | cuMemsetD8Async;
    stream_create(*mut Handle, c_uint) = hipStreamCreateWithFlags | cuStreamCreate;
    stream_destroy(Handle) = hipStreamDestroy | cuStreamDestroy_v2;
    stream_synchronize(Handle) = hipStreamSynchronize | cuStreamSynchronize;
    stream_query(Handle) = hipStreamQuery | cuStreamQuery;
    stream_wait_event(Handle, Handle, c_uint) = hipStreamWaitEvent | cuStreamWaitEvent;
    event_create(*mut Handle, c_uint) = hipEventCreateWithFlags | cuEventCreate;
    event_destroy(Handle) = hipEventDestroy | cuEventDestroy_v2;
    event_record(Handle, Handle) = hipEventRecord | cuEventRecord;
    event_query(Handle) = hipEventQuery | cuEventQuery;
    event_synchronize(Handle) = hipEventSynchronize | cuEventSynchronize;
    event_elapsed(*mut f32, Handle, Handle) = hipEventElapsedTime | cuEventElapsedTime;
    begin_capture(Handle, c_int) = hipStreamBeginCapture | cuStreamBeginCapture_v2;
    end_capture(Handle, *mut Handle) = hipStreamEndCapture | cuStreamEndCapture;
    graph_instantiate(*mut Handle, Handle, u64) =
        hipGraphInstantiateWithFlags | cuGraphInstantiateWithFlags;
    graph_launch(Handle, Handle) = hipGraphLaunch | cuGraphLaunch;
    graph_destroy(Handle) = hipGraphDestroy | cuGraphDestroy;
    graph_exec_destroy(Handle) = hipGraphExecDestroy | cuGraphExecDestroy;
}

impl Driver {
    pub fn hip() -> Result<Self> {
        let root = env::var_os("ROCM_PATH").map_or_else(|| "/opt/rocm".into(), PathBuf::from);
        let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
        let paths = names.map(PathBuf::from).into_iter().chain([root.join("lib/libamdhip64.so")]);
        // SAFETY: these names are AMD's runtime, and `hipSetDevice` is typed as in its header.
        unsafe {
            let symbols = paths
                .map(|path| Symbols::open(path.as_os_str()))
                .find_map(Result::ok)
                .ok_or_else(|| Error::Load {
                    library: "libamdhip64.so".into(),
                    reason: "no usable copy is on the library path or under ROCM_PATH".into(),
                })?;
            let selector = Selector::Hip(Entry::find(&symbols, "hipSetDevice")?);
            Self::resolve(symbols, selector)
        }
    }

    pub fn cuda() -> Result<Self> {
        // SAFETY: this name belongs to NVIDIA's driver, and both calls are typed as in its header.
        unsafe {
            let symbols = Symbols::open("libcuda.so.1".as_ref())?;
            let retain = Entry::find(&symbols, "cuDevicePrimaryCtxRetain")?;
            let set_current = Entry::find(&symbols, "cuCtxSetCurrent")?;
            Self::resolve(symbols, Selector::Cuda { retain, set_current })
        }
    }

    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: on success the call stores the address of a static C string.
        let name = unsafe {
            match self.error_name {
                Some(describe) if describe(status, &mut name) == 0 && !name.is_null() => {
                    CStr::from_ptr(name).to_string_lossy()
                }
                _ => "an error".into(),
            }
        };
        Err(Error::Runtime(format!("{call} returned {name} ({status})")))
    }

    /// Reads the status of a query, for which "not ready" is an answer.
    pub fn check_done(&self, call: &str, status: c_int) -> Result<bool> {
        if status == NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    pub fn device(&self, index: usize) -> Result<c_int> {
        let mut device = 0;
        let ordinal = c_int::try_from(index).unwrap_or(c_int::MAX);
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(self, device_get(&mut device, ordinal)) }?;
        Ok(device)
    }

    /// Such as `gfx942:sramecc+:xnack-`; `None` with CUDA, and before ROCm 6.
    pub fn amd_architecture(&self, index: usize) -> Result<Option<String>> {
        let Some(get_properties) = self.hip_properties else { return Ok(None) };
        let (device, mut properties) = (self.device(index)?, HipProperties([0; 1472]));
        // SAFETY: the struct has the size that this symbol's version fixes.
        self.check(HIP_PROPERTIES, unsafe { get_properties(&mut properties, device) })?;
        let name = CStr::from_bytes_until_nul(&properties.0[ARCHITECTURE_AT..]).unwrap_or_default();
        Ok(Some(name.to_string_lossy().into_owned()))
    }

    pub fn set_device(&self, index: usize) -> Result<()> {
        let device = self.device(index)?;
        match self.selector {
            // SAFETY: the call takes no pointer.
            Selector::Hip(set) => self.check(set.name, unsafe { (set.call)(device) }),
            // The primary context is the one that CUDA's runtime, and so NCCL, uses. It is never
            // released, as in the runtime.
            Selector::Cuda { retain, set_current } => {
                let mut context = ptr::null_mut();
                // SAFETY: the pointer is valid for the call.
                self.check(retain.name, unsafe { (retain.call)(&mut context, device) })?;
                // SAFETY: the context was just retained.
                self.check(set_current.name, unsafe { (set_current.call)(context) })
            }
        }
    }
}
