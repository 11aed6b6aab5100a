//! The calls that HIP and CUDA's driver share. They differ only in name, so one table serves both.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub use super::generated::*;

pub type Code = c_int;
/// Any of the runtimes' opaque pointers.
pub type RawHandle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; IPC_HANDLE_BYTES]);

/// `hipKernelNodeParams`, which we only pass from one node to another.
#[repr(C, align(8))]
pub struct KernelParameters(pub [u8; HIP_KERNEL_PARAMETERS_BYTES]);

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

// Every release of a runtime has these.
table!(StartTable {
    init = "hipInit" | "cuInit" (c_uint);
    device_count = "hipGetDeviceCount" | "cuDeviceGetCount" (*mut c_int);
});

table!(CommonTable {
    attribute = "hipDeviceGetAttribute" | "cuDeviceGetAttribute" (*mut c_int, c_int, c_int);
    bus_id = "hipDeviceGetPCIBusId" | "cuDeviceGetPCIBusId" (*mut c_char, c_int, c_int);
    uuid = "hipDeviceGetUuid" | "cuDeviceGetUuid_v2" (*mut [u8; 16], c_int);

    allocate = "hipMalloc" | "cuMemAlloc_v2" (*mut u64, usize);
    free = "hipFree" | "cuMemFree_v2" (u64);
    pointer_attribute = "hipPointerGetAttribute" | "cuPointerGetAttribute" (*mut u64, c_uint, u64);
    range = "hipMemGetAddressRange" | "cuMemGetAddressRange_v2" (*mut u64, *mut usize, u64);
    fill = "hipMemsetD8Async" | "cuMemsetD8Async" (u64, u8, usize, RawHandle);
    download = "hipMemcpyDtoHAsync" | "cuMemcpyDtoHAsync_v2" (*mut c_void, u64, usize, RawHandle);
    upload = "hipMemcpyHtoDAsync" | "cuMemcpyHtoDAsync_v2" (u64, *const c_void, usize, RawHandle);
    register = "hipHostRegister" | "cuMemHostRegister_v2" (*mut c_void, usize, c_uint);
    unregister = "hipHostUnregister" | "cuMemHostUnregister" (*mut c_void);
    device_pointer = "hipHostGetDevicePointer" | "cuMemHostGetDevicePointer_v2" (*mut u64, *mut c_void, c_uint);
    ipc_export = "hipIpcGetMemHandle" | "cuIpcGetMemHandle" (*mut IpcHandle, u64);
    ipc_open = "hipIpcOpenMemHandle" | "cuIpcOpenMemHandle_v2" (*mut u64, IpcHandle, c_uint);
    ipc_close = "hipIpcCloseMemHandle" | "cuIpcCloseMemHandle" (u64);

    load_module = "hipModuleLoadData" | "cuModuleLoadData" (*mut RawHandle, *const u8);
    unload_module = "hipModuleUnload" | "cuModuleUnload" (RawHandle);
    function = "hipModuleGetFunction" | "cuModuleGetFunction" (*mut RawHandle, RawHandle, *const c_char);
    launch = "hipModuleLaunchKernel" | "cuLaunchKernel"
        (RawHandle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, RawHandle, *mut *mut c_void, *mut usize);

    create_stream = "hipStreamCreateWithPriority" | "cuStreamCreateWithPriority" (*mut RawHandle, c_uint, c_int);
    destroy_stream = "hipStreamDestroy" | "cuStreamDestroy_v2" (RawHandle);
    synchronize = "hipStreamSynchronize" | "cuStreamSynchronize" (RawHandle);
    synchronize_all = "hipDeviceSynchronize" | "cuCtxSynchronize" ();
    wait_event = "hipStreamWaitEvent" | "cuStreamWaitEvent" (RawHandle, RawHandle, c_uint);
    create_event = "hipEventCreateWithFlags" | "cuEventCreate" (*mut RawHandle, c_uint);
    destroy_event = "hipEventDestroy" | "cuEventDestroy_v2" (RawHandle);
    record_event = "hipEventRecord" | "cuEventRecord" (RawHandle, RawHandle);
    query_event = "hipEventQuery" | "cuEventQuery" (RawHandle);

    exchange_capture_mode = "hipThreadExchangeStreamCaptureMode" | "cuThreadExchangeStreamCaptureMode" (*mut c_int);
    capture_info = "hipStreamGetCaptureInfo_v2" | "cuStreamGetCaptureInfo_v2"
        (RawHandle, *mut c_int, *mut u64, *mut RawHandle, *mut *const RawHandle, *mut usize);
    update_capture = "hipStreamUpdateCaptureDependencies" | "cuStreamUpdateCaptureDependencies"
        (RawHandle, *const RawHandle, usize, c_uint);
    add_wait_node = "hipGraphAddEventWaitNode" | "cuGraphAddEventWaitNode"
        (*mut RawHandle, RawHandle, *const RawHandle, usize, RawHandle);
    add_record_node = "hipGraphAddEventRecordNode" | "cuGraphAddEventRecordNode"
        (*mut RawHandle, RawHandle, *const RawHandle, usize, RawHandle);
    add_edges = "hipGraphAddDependencies" | "cuGraphAddDependencies" (RawHandle, *const RawHandle, *const RawHandle, usize);
    remove_edges = "hipGraphRemoveDependencies" | "cuGraphRemoveDependencies"
        (RawHandle, *const RawHandle, *const RawHandle, usize);
    create_user_object = "hipUserObjectCreate" | "cuUserObjectCreate"
        (*mut RawHandle, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint);
    release_user_object = "hipUserObjectRelease" | "cuUserObjectRelease" (RawHandle, c_uint);
    retain_user_object = "hipGraphRetainUserObject" | "cuGraphRetainUserObject" (RawHandle, RawHandle, c_uint, c_uint);
});

// What keeps a graph linear. Only HIP needs that, and only HIP lets a capture lose a node.
table!(LinearTable {
    dependencies = "hipGraphNodeGetDependencies" (RawHandle, *mut RawHandle, *mut usize);
    get_kernel = "hipGraphKernelNodeGetParams" (RawHandle, *mut KernelParameters);
    set_kernel = "hipGraphKernelNodeSetParams" (RawHandle, *const KernelParameters);
    destroy_node = "hipGraphDestroyNode" (RawHandle);
});

// The first releases of ROCm 6 have this under its C++ name alone.
table!(LaunchWithEventTable {
    launch = "hipExtModuleLaunchKernel"
        | "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"
        (RawHandle, u32, u32, u32, u32, u32, u32, usize, RawHandle, *mut *mut c_void, *mut usize, RawHandle, RawHandle, u32);
});

// The structs' fields lie at the same offsets in both runtimes.
table!(VirtualTable {
    granule = "hipMemGetAllocationGranularity" | "cuMemGetAllocationGranularity" (*mut usize, *const hipMemAllocationProp, c_uint);
    create = "hipMemCreate" | "cuMemCreate" (*mut RawHandle, usize, *const hipMemAllocationProp, u64);
    retain = "hipMemRetainAllocationHandle" | "cuMemRetainAllocationHandle" (*mut RawHandle, u64);
    release = "hipMemRelease" | "cuMemRelease" (RawHandle);
    export = "hipMemExportToShareableHandle" | "cuMemExportToShareableHandle" (*mut c_int, RawHandle, c_uint, u64);
    import = "hipMemImportFromShareableHandle" | "cuMemImportFromShareableHandle" (*mut RawHandle, *const c_void, c_uint);
    reserve = "hipMemAddressReserve" | "cuMemAddressReserve" (*mut u64, usize, usize, u64, u64);
    unreserve = "hipMemAddressFree" | "cuMemAddressFree" (u64, usize);
    map = "hipMemMap" | "cuMemMap" (u64, usize, usize, RawHandle, u64);
    unmap = "hipMemUnmap" | "cuMemUnmap" (u64, usize);
    set_access = "hipMemSetAccess" | "cuMemSetAccess" (u64, usize, *const hipMemAccessDesc, usize);
    can_reach = "hipDeviceCanAccessPeer" | "cuDeviceCanAccessPeer" (*mut c_int, c_int, c_int);
});

/// Calls a table's function, and has the table's `check` turn its code into a result.
macro_rules! call {
    ($table:ident.$function:ident($($argument:expr),*)) => {
        match ($table.$function.call)($($argument),*) {
            $crate::device::gpu::api::SUCCESS => Ok(()),
            code => $table.check($table.$function.name, code),
        }
    };
}

/// The same for a function that writes a number through its first argument, which is left out.
macro_rules! get {
    ($table:ident.$function:ident($($argument:expr),*)) => {{
        let mut value = 0;
        super::api::call!($table.$function(&mut value $(, $argument)*)).map(|()| value)
    }};
}
pub(super) use {call, get, table};

/// # Safety
/// `text` must be NULL or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return "unknown error".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
