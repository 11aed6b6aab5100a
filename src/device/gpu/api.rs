//! The calls that HIP and CUDA's driver share. They differ only in name, so one table serves both.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub use super::generated::*;
use crate::error::{Error, Result};

pub type Code = c_int;
/// Any of the runtimes' opaque pointers.
pub type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; IPC_HANDLE_BYTES]);

/// A function with its name, for error messages.
#[derive(Clone, Copy)]
pub struct Function<F> {
    pub name: &'static str,
    pub call: F,
}

/// Declares a table of functions, each with one name or with a HIP and a CUDA name.
macro_rules! table {
    ($table:ident { $($field:ident = $($name:literal)|+ ($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub struct $table {
            $(pub $field: $crate::device::gpu::api::Function<
                unsafe extern "C" fn($($argument),*) -> $crate::device::gpu::api::table!(@result $($result)?)
            >,)*
        }

        impl $table {
            /// `column` picks among each function's names.
            pub fn load(library: $crate::os::Library, column: usize) -> $crate::error::Result<Self> {
                Ok(Self { $($field: {
                    let name = [$($name),+][column];
                    // SAFETY: the table gives each name the type that its header declares.
                    $crate::device::gpu::api::Function { name, call: unsafe { library.symbol(name) }? }
                },)* })
            }
        }
    };
    (@result) => { $crate::device::gpu::api::Code };
    (@result $result:ty) => { $result };
}
pub(super) use table;

table!(Api {
    init = "hipInit" | "cuInit" (c_uint);
    device_count = "hipGetDeviceCount" | "cuDeviceGetCount" (*mut c_int);
    attribute = "hipDeviceGetAttribute" | "cuDeviceGetAttribute" (*mut c_int, c_int, c_int);
    bus_id = "hipDeviceGetPCIBusId" | "cuDeviceGetPCIBusId" (*mut c_char, c_int, c_int);
    uuid = "hipDeviceGetUuid" | "cuDeviceGetUuid_v2" (*mut [u8; 16], c_int);

    allocate = "hipMalloc" | "cuMemAlloc_v2" (*mut u64, usize);
    free = "hipFree" | "cuMemFree_v2" (u64);
    fill = "hipMemsetD8Async" | "cuMemsetD8Async" (u64, u8, usize, Handle);
    download = "hipMemcpyDtoHAsync" | "cuMemcpyDtoHAsync_v2" (*mut c_void, u64, usize, Handle);
    upload = "hipMemcpyHtoDAsync" | "cuMemcpyHtoDAsync_v2" (u64, *const c_void, usize, Handle);
    register = "hipHostRegister" | "cuMemHostRegister_v2" (*mut c_void, usize, c_uint);
    unregister = "hipHostUnregister" | "cuMemHostUnregister" (*mut c_void);
    device_pointer = "hipHostGetDevicePointer" | "cuMemHostGetDevicePointer_v2" (*mut u64, *mut c_void, c_uint);
    ipc_export = "hipIpcGetMemHandle" | "cuIpcGetMemHandle" (*mut IpcHandle, u64);
    ipc_open = "hipIpcOpenMemHandle" | "cuIpcOpenMemHandle_v2" (*mut u64, IpcHandle, c_uint);
    ipc_close = "hipIpcCloseMemHandle" | "cuIpcCloseMemHandle" (u64);

    load_module = "hipModuleLoadData" | "cuModuleLoadData" (*mut Handle, *const u8);
    unload_module = "hipModuleUnload" | "cuModuleUnload" (Handle);
    function = "hipModuleGetFunction" | "cuModuleGetFunction" (*mut Handle, Handle, *const c_char);
    launch = "hipModuleLaunchKernel" | "cuLaunchKernel"
        (Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut usize);

    create_stream = "hipStreamCreateWithFlags" | "cuStreamCreate" (*mut Handle, c_uint);
    destroy_stream = "hipStreamDestroy" | "cuStreamDestroy_v2" (Handle);
    synchronize = "hipStreamSynchronize" | "cuStreamSynchronize" (Handle);
    wait_event = "hipStreamWaitEvent" | "cuStreamWaitEvent" (Handle, Handle, c_uint);
    create_event = "hipEventCreateWithFlags" | "cuEventCreate" (*mut Handle, c_uint);
    destroy_event = "hipEventDestroy" | "cuEventDestroy_v2" (Handle);
    record_event = "hipEventRecord" | "cuEventRecord" (Handle, Handle);
    await_event = "hipEventSynchronize" | "cuEventSynchronize" (Handle);
    query_event = "hipEventQuery" | "cuEventQuery" (Handle);

    exchange_capture_mode = "hipThreadExchangeStreamCaptureMode" | "cuThreadExchangeStreamCaptureMode" (*mut c_int);
    capture_info = "hipStreamGetCaptureInfo_v2" | "cuStreamGetCaptureInfo_v2"
        (Handle, *mut c_int, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    update_capture = "hipStreamUpdateCaptureDependencies" | "cuStreamUpdateCaptureDependencies"
        (Handle, *const Handle, usize, c_uint);
    add_wait_node = "hipGraphAddEventWaitNode" | "cuGraphAddEventWaitNode"
        (*mut Handle, Handle, *const Handle, usize, Handle);
    add_record_node = "hipGraphAddEventRecordNode" | "cuGraphAddEventRecordNode"
        (*mut Handle, Handle, *const Handle, usize, Handle);
    add_edges = "hipGraphAddDependencies" | "cuGraphAddDependencies" (Handle, *const Handle, *const Handle, usize);
    remove_edges = "hipGraphRemoveDependencies" | "cuGraphRemoveDependencies"
        (Handle, *const Handle, *const Handle, usize);
    create_user_object = "hipUserObjectCreate" | "cuUserObjectCreate"
        (*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint);
    release_user_object = "hipUserObjectRelease" | "cuUserObjectRelease" (Handle, c_uint);
    retain_user_object = "hipGraphRetainUserObject" | "cuGraphRetainUserObject" (Handle, Handle, c_uint, c_uint);
});

/// Calls a table's function, and turns its code into a result.
macro_rules! call {
    ($vendor:expr, $function:expr $(, $argument:expr)*) => {
        $crate::device::gpu::api::check($vendor, $function.name, ($function.call)($($argument),*))
    };
}
pub(super) use call;

pub fn check(vendor: &dyn super::Vendor, name: &str, code: Code) -> Result<()> {
    if code == SUCCESS {
        return Ok(());
    }
    let remedy = match code {
        OUT_OF_MEMORY => "; free some GPU memory, or lower NCCL_BUFFSIZE or NCCL_MAX_CTAS",
        _ => "",
    };
    Err(Error::device(format!("{name} failed: {} (error {code}){remedy}", vendor.take_error(code))))
}

/// # Safety
/// `text` must be NULL or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return "unknown error".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
