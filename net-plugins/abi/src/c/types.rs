//! The types and constants that every version shares.

use std::ffi::{c_char, c_int, c_ulong, c_void};

/// An `ncclResult_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;

pub type Pointer = *mut c_void;

/// Kinds of memory, and the bits of `ptrSupport`.
pub const HOST: c_int = 1;
pub const GPU: c_int = 2;
pub const DMA_BUF: c_int = 4;

pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;

/// Takes a level, subsystem bits, a file, a line, and what `printf` takes.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
pub type Profiler = unsafe extern "C" fn(*mut Pointer, c_int, Pointer, i64, Pointer) -> Status;

#[repr(C)]
pub struct Config {
    /// -1 leaves it to the plugin.
    pub traffic_class: c_int,
}
