//! Offers RCCL's table of functions to ROCm's profilers, which trace calls by replacing its entries.

use std::ffi::{c_char, c_int, c_void};

use crate::log;
use crate::os::{self, Library};
use crate::settings::ToolSettings;

/// RCCL's number for its table of 43 entries.
const TABLE_VERSION: u32 = 3;
const SUCCESS: c_int = 0;
const NO_TOOLS: c_int = 1;

type Register = unsafe extern "C" fn(
    name: *const c_char,
    version_of: extern "C" fn() -> u32,
    version: u32,
    tables: &mut *const c_void,
    count: u64,
    id: &mut u64,
) -> c_int;

/// Its address also shows which library is registering.
extern "C" fn table_version() -> u32 {
    TABLE_VERSION
}

/// Once for a process.
///
/// # Safety
/// `table` must be an `rcclApiFuncTable` that stays valid and writable.
pub unsafe fn register(mut table: *const c_void, settings: &ToolSettings) {
    // HIP loads the library. Where HIP comes later, only a tool is worth loading it for.
    let is_wanted = || {
        // SAFETY: only the address is taken.
        settings.has_rocprofiler_tools
            || unsafe { Library::global().symbol::<usize>("rocprofiler_configure") }.is_ok()
    };
    let loaded = os::loaded_path("librocprofiler-register");
    let Some(path) = loaded.or_else(|| is_wanted().then(|| "librocprofiler-register.so.0".into()))
    else {
        return;
    };
    // SAFETY: this is the function's type, and the caller vouches for the table.
    let code = Library::open(&[&path]).and_then(|library| unsafe {
        let register: Register = library.symbol("rocprofiler_register_library_api_table")?;
        Ok(register(c"rccl".as_ptr(), table_version, TABLE_VERSION, &mut table, 1, &mut 0))
    });
    let why = match code {
        Ok(SUCCESS | NO_TOOLS) => return,
        Ok(code) => format!("{path} refused them with code {code}"),
        Err(error) => error.to_string(),
    };
    if is_wanted() {
        log::alert!(
            "ROCm's profilers will not see oxccl's calls: {why}; this may need a newer ROCm"
        );
    }
}
