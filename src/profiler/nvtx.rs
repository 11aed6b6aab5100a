//! The application's side of NVTX. It has no library: a tool such as Nsight Systems names its own
//! in the environment, and that fills in a table of functions that we offer.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::os::Library;

const VERSION: u16 = 3;
/// How many entries each module's table has, by the module's number. Entry 0 is never used.
const MODULE_SIZES: [usize; 7] = [0, 16, 9, 15, 7, 16, 7];
const LARGEST_MODULE: usize = 16;
/// The module of the calls that take a domain, and its entries that we use.
const DOMAINS: usize = 5;
const PUSH: usize = 4;
const POP: usize = 5;
const NAME_CATEGORY: usize = 8;
const CREATE_DOMAIN: usize = 12;

type Modules<T> = [[AtomicPtr<T>; LARGEST_MODULE + 1]; MODULE_SIZES.len()];

/// What the tool has filled in.
static FUNCTIONS: Modules<c_void> =
    [const { [const { AtomicPtr::new(null_mut()) }; LARGEST_MODULE + 1] }; MODULE_SIZES.len()];
/// The tables, which point to those places.
static TABLES: Modules<*mut c_void> =
    [const { [const { AtomicPtr::new(null_mut()) }; LARGEST_MODULE + 1] }; MODULE_SIZES.len()];

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct ModuleExport {
    size: usize,
    module_table: extern "C" fn(c_uint, Option<&mut *const c_void>, Option<&mut c_uint>) -> c_int,
}

/// `NvtxExportTableVersionInfo`.
#[repr(C)]
struct VersionExport {
    size: usize,
    version: u32,
    reserved: u32,
    set_tool_version: extern "C" fn(u32),
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct RangeAttributes {
    version: u16,
    size: u16,
    category: u32,
    color: [u32; 2],
    payload_type: c_int,
    reserved: c_int,
    payload: u64,
    message_type: c_int,
    message: *const c_char,
}

extern "C" fn module_table(
    module: c_uint,
    table: Option<&mut *const c_void>,
    size: Option<&mut c_uint>,
) -> c_int {
    let module = module as usize;
    let Some(&entries @ 1..) = MODULE_SIZES.get(module) else { return 0 };
    (1..entries).for_each(|at| TABLES[module][at].store(FUNCTIONS[module][at].as_ptr(), Relaxed));
    table.into_iter().for_each(|table| *table = TABLES[module].as_ptr().cast());
    size.into_iter().for_each(|size| *size = entries as c_uint);
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn ignore(_: u32) {}
    static MODULES: ModuleExport = ModuleExport { size: size_of::<ModuleExport>(), module_table };
    static VERSIONS: VersionExport = VersionExport {
        size: size_of::<VersionExport>(),
        version: VERSION as u32,
        reserved: 0,
        set_tool_version: ignore,
    };
    match id {
        1 => ptr::from_ref(&MODULES).cast(),
        3 => ptr::from_ref(&VERSIONS).cast(),
        _ => ptr::null(),
    }
}

/// The tool's function at `entry`, as it is now.
macro_rules! function {
    ($entry:ident: fn($($argument:ty),*) $(-> $result:ty)?) => {{
        type Function = Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>;
        std::mem::transmute::<*mut c_void, Function>(FUNCTIONS[DOMAINS][$entry].load(Relaxed))
    }};
}

/// The domain `NCCL` of a tool, which is where its reports look for collectives.
pub struct Nvtx {
    domain: usize,
}

impl Nvtx {
    /// Once for a process. `None` if the tool declines.
    pub fn attach(path: &str) -> Option<Self> {
        type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
        let tool = Library::open(&[path]).ok()?;
        // SAFETY: these are NVTX's types, and all that the tool is given is static.
        unsafe {
            if tool.symbol::<Initialize>("InitializeInjectionNvtx2").ok()?(export_table) == 0 {
                return None;
            }
            let create = function!(CREATE_DOMAIN: fn(*const c_char) -> usize);
            Some(Self { domain: create.map_or(0, |create| create(c"NCCL".as_ptr())) })
        }
    }

    pub fn name_category(&self, category: u32, name: &str) {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: this is NVTX's type, and the tool copies the name.
        unsafe {
            if let Some(call) = function!(NAME_CATEGORY: fn(usize, u32, *const c_char)) {
                call(self.domain, category, name.as_ptr());
            }
        }
    }

    /// Category 0 is none.
    pub fn push(&self, name: &CStr, category: u32, payload: Option<u64>) {
        const ASCII: c_int = 1;
        const UNSIGNED_64: c_int = 1;
        let attributes = RangeAttributes {
            version: VERSION,
            size: size_of::<RangeAttributes>() as u16,
            category,
            color: [0; 2],
            payload_type: payload.map_or(0, |_| UNSIGNED_64),
            reserved: 0,
            payload: payload.unwrap_or(0),
            message_type: ASCII,
            message: name.as_ptr(),
        };
        // SAFETY: this is NVTX's type, and the tool copies what it keeps.
        unsafe {
            if let Some(push) = function!(PUSH: fn(usize, &RangeAttributes) -> c_int) {
                push(self.domain, &attributes);
            }
        }
    }

    pub fn pop(&self) {
        // SAFETY: this is NVTX's type.
        unsafe {
            if let Some(pop) = function!(POP: fn(usize) -> c_int) {
                pop(self.domain);
            }
        }
    }
}
