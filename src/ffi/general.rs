//! Calls that need no communicator: the version, errors and groups.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::ptr::NonNull;

use super::config::Versioned;
use super::handles::{self, CommHandle};
use super::{Out, guard, null, torchrun};
use crate::enqueue::group;
use crate::{health, log, settings};

pub extern "C" fn ncclGetVersion(version: Out<c_int>) -> c_int {
    guard("ncclGetVersion", || {
        torchrun::delete_stale_dump_signal();
        version.required("version").map(|out| out.set(log::ApiVersion::own().0 as c_int))
    })
}

/// The loader calls this for `librccl.so.1` alone: see scripts/link.
#[unsafe(no_mangle)]
extern "C" fn oxccl_loaded_as_rccl() {
    log::ApiVersion::adopt_rccl();
}

pub extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    const TEXTS: [&CStr; 9] = [
        c"no error",
        c"GPU runtime error (ncclGetLastError has the cause)",
        c"system error (ncclGetLastError has the cause)",
        c"internal error (a bug in oxccl; please report it)",
        c"invalid argument (ncclGetLastError has the cause)",
        c"invalid usage (ncclGetLastError has the cause)",
        c"remote error: another rank failed or left (ncclGetLastError has the cause)",
        c"operation in progress",
        c"timeout",
    ];
    TEXTS.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
}

/// The text stays valid until this thread calls the function again.
pub extern "C" fn ncclGetLastError(comm: CommHandle) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let publish = || {
        let latest = health::last_error();
        let failure = handles::find(comm).ok().and_then(|comm| comm.status().err());
        let text = failure.map_or(latest, |error| error.to_string());
        let text = CString::new(text.replace('\0', " ")).ok()?;
        let keep = |kept: &RefCell<CString>| {
            // Callers often ask twice in one expression.
            if *kept.borrow() != text {
                kept.replace(text);
            }
            kept.borrow().as_ptr()
        };
        TEXT.try_with(keep).ok()
    };
    catch_unwind(publish).ok().flatten().unwrap_or(c"".as_ptr())
}

pub extern "C" fn ncclGroupStart() -> c_int {
    guard("ncclGroupStart", group::start)
}

pub extern "C" fn ncclGroupEnd() -> c_int {
    guard("ncclGroupEnd", group::end)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(info: Option<NonNull<c_void>>) -> c_int {
    const MAGIC: u32 = 0x7468_5283;
    const TIME_AT: usize = 16;
    guard("ncclGroupSimulateEnd", || {
        // The group ends whatever becomes of the answer.
        let mut microseconds = None;
        let progress = group::simulate_end(&mut microseconds)?;
        let info = info.ok_or_else(|| null("simInfo"))?;
        // SAFETY: see `ffi`; the time is written only if the struct is long enough.
        unsafe {
            let size = Versioned::new(info, MAGIC, "NCCL_SIM_INFO_INITIALIZER")?.head.size;
            if let Some(time) = microseconds.filter(|_| size >= TIME_AT + size_of::<f32>()) {
                info.byte_add(TIME_AT).cast().write_unaligned(time as f32);
            }
        }
        Ok(progress)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {
    let _ = catch_unwind(settings::reread_debug);
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    ncclResetDebugInit();
}
