//! Buffers, registrations and windows, and a communicator's own memory.

use std::ffi::c_int;

use super::handles::CommHandle;
use super::{Out, guard, guard_grouped, guard_on, on};
use crate::comm::{lsa_address, peer_address};
use crate::enqueue::group;
use crate::error::Error;
use crate::kernel_abi::Address;
use crate::mem::{WindowFlags, allocator};

const SUSPEND_MEMORY: c_int = 1;

pub extern "C" fn ncclMemAlloc(buffer: Out<Address>, bytes: usize) -> c_int {
    guard("ncclMemAlloc", || {
        buffer.cleared("ptr")?.set(allocator::allocate(bytes as u64)?);
        Ok(())
    })
}

pub unsafe extern "C" fn ncclMemFree(buffer: Address) -> c_int {
    guard("ncclMemFree", || allocator::free(buffer))
}

pub unsafe extern "C" fn ncclCommRegister(
    comm: CommHandle,
    buffer: Address,
    bytes: usize,
    handle: Out<Address>,
) -> c_int {
    guard("ncclCommRegister", || {
        let out = handle.cleared("handle")?;
        on(comm, |comm| comm.register(buffer, bytes as u64)).map(|handle| out.set(handle))
    })
}

pub extern "C" fn ncclCommDeregister(comm: CommHandle, handle: Address) -> c_int {
    guard_on("ncclCommDeregister", comm, |comm| comm.deregister(handle))
}

pub unsafe extern "C" fn ncclCommWindowRegister(
    comm: CommHandle,
    buffer: Address,
    bytes: usize,
    window: Out<Address>,
    flags: c_int,
) -> c_int {
    guard_grouped("ncclCommWindowRegister", || {
        let out = window.cleared("win")?;
        on(comm, |comm| {
            let publish = move |handle| out.set(handle);
            let flags = WindowFlags::new(flags as u32)?;
            group::defer(comm.register_window(buffer, bytes as u64, flags, publish)?)
        })
    })
}

pub extern "C" fn ncclCommWindowDeregister(comm: CommHandle, window: Address) -> c_int {
    guard_on("ncclCommWindowDeregister", comm, |comm| comm.deregister_window(window))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(comm: CommHandle, window: Address, buffer: Out<Address>) -> c_int {
    guard("ncclWinGetUserPtr", || {
        let out = buffer.cleared("outUserPtr")?;
        on(comm, |comm| comm.window_buffer(window)).map(|buffer| out.set(buffer))
    })
}

macro_rules! peer_pointers {
    ($($name:ident = $find:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            window: Address, offset: usize, rank: c_int, pointer: Out<Address>,
        ) -> c_int {
            guard(stringify!($name), || {
                let out = pointer.cleared("outPtr")?;
                $find(window, offset as u64, rank.into()).map(|address| out.set(address))
            })
        }
    )*};
}

peer_pointers! {
    ncclGetPeerDevicePointer = peer_address;
    ncclGetLsaDevicePointer = lsa_address;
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
extern "C" fn ncclCommMemStats(comm: CommHandle, statistic: c_int, value: Out<u64>) -> c_int {
    guard_on("ncclCommMemStats", comm, |comm| {
        let out = value.required("value")?;
        let used = comm.ready_engine()?.memory_use();
        out.set(match statistic {
            0 => used.suspendable_bytes,
            1 => used.suspended.into(),
            2 => used.lasting_bytes,
            3 => used.suspendable_bytes + used.lasting_bytes,
            _ => return Err(Error::argument(format!("unknown statistic {statistic}; use 0 to 3"))),
        });
        Ok(())
    })
}
