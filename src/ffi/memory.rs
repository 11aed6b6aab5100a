//! Buffers, registrations and windows, and a communicator's own memory.

use std::ffi::{c_int, c_void};

use super::handles::CommHandle;
use super::{Out, guard, guard_grouped, on};
use crate::comm::{Progress, peer_address};
use crate::enqueue::group;
use crate::error::{Error, Result};
use crate::kernel_abi::Address;
use crate::mem::allocator;

const SUSPEND_MEMORY: c_int = 1;

/// A pointer that the call returns, and that is NULL until then.
unsafe fn cleared(name: &str, out: *mut Address) -> Result<Out<Address>> {
    // SAFETY: see `ffi`.
    unsafe { Out::new(name, out) }.inspect(|out| out.set(0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemAlloc(buffer: *mut Address, bytes: usize) -> c_int {
    guard("ncclMemAlloc", || {
        // SAFETY: see `ffi`.
        unsafe { cleared("ptr", buffer) }?.set(allocator::allocate(bytes as u64)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemFree(buffer: *mut c_void) -> c_int {
    guard("ncclMemFree", || allocator::free(buffer as Address))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRegister(
    comm: CommHandle,
    buffer: *mut c_void,
    bytes: usize,
    handle: *mut Address,
) -> c_int {
    guard("ncclCommRegister", || {
        // SAFETY: see `ffi`.
        let out = unsafe { cleared("handle", handle) }?;
        on(comm, |comm| comm.register(buffer as Address, bytes as u64))
            .map(|handle| out.set(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: CommHandle, handle: Address) -> c_int {
    guard("ncclCommDeregister", || {
        on(comm, |comm| if handle == 0 { Ok(()) } else { comm.deregister(handle) })
    })
}

/// The flags ask for orderings and for symmetric use, which every window here has.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: CommHandle,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut Address,
    _flags: c_int,
) -> c_int {
    guard_grouped("ncclCommWindowRegister", || {
        // SAFETY: see `ffi`.
        let out = unsafe { cleared("win", window) }?;
        on(comm, |comm| {
            let publish = move |handle| out.set(handle);
            let call = comm.register_window(buffer as Address, bytes as u64, publish)?;
            call.map_or(Ok(Progress::Done), group::defer)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: CommHandle, window: Address) -> c_int {
    guard("ncclCommWindowDeregister", || {
        on(comm, |comm| if window == 0 { Ok(()) } else { comm.deregister_window(window) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclWinGetUserPtr(
    comm: CommHandle,
    window: Address,
    buffer: *mut Address,
) -> c_int {
    guard("ncclWinGetUserPtr", || {
        // SAFETY: see `ffi`.
        let out = unsafe { cleared("outUserPtr", buffer) }?;
        on(comm, |comm| comm.window_buffer(window)).map(|buffer| out.set(buffer))
    })
}

unsafe fn peer_pointer(
    name: &str,
    window: Address,
    offset: usize,
    rank: c_int,
    pointer: *mut Address,
) -> c_int {
    guard(name, || {
        // SAFETY: see `ffi`.
        unsafe { cleared("outPtr", pointer) }?.set(peer_address(
            window,
            offset as u64,
            rank.into(),
        )?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetPeerDevicePointer(
    window: Address,
    offset: usize,
    rank: c_int,
    pointer: *mut Address,
) -> c_int {
    // SAFETY: see `ffi`.
    unsafe { peer_pointer("ncclGetPeerDevicePointer", window, offset, rank, pointer) }
}

/// All ranks are on one host, so a rank's number there is its rank.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetLsaDevicePointer(
    window: Address,
    offset: usize,
    rank: c_int,
    pointer: *mut Address,
) -> c_int {
    // SAFETY: see `ffi`.
    unsafe { peer_pointer("ncclGetLsaDevicePointer", window, offset, rank, pointer) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSuspend(comm: CommHandle, flags: c_int) -> c_int {
    guard_grouped("ncclCommSuspend", || {
        on(comm, |comm| match flags {
            SUSPEND_MEMORY => group::defer(comm.suspend()?),
            _ => Err(Error::argument(format!("unknown flags {flags:#x}; pass NCCL_SUSPEND_MEM"))),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommResume(comm: CommHandle) -> c_int {
    guard_grouped("ncclCommResume", || on(comm, |comm| group::defer(comm.resume()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommMemStats(
    comm: CommHandle,
    statistic: c_int,
    value: *mut u64,
) -> c_int {
    guard("ncclCommMemStats", || {
        on(comm, |comm| {
            // SAFETY: see `ffi`.
            let (out, used) =
                (unsafe { Out::new("value", value) }?, comm.ready_engine()?.memory_use());
            out.set(match statistic {
                0 => used.suspendable_bytes,
                1 => used.suspended.into(),
                2 => used.lasting_bytes,
                3 => used.suspendable_bytes + used.lasting_bytes,
                _ => {
                    return Err(Error::argument(format!(
                        "unknown statistic {statistic}; use 0 to 3"
                    )));
                }
            });
            Ok(())
        })
    })
}
