//! Puts, signals, and waits for signals.

use std::ffi::{c_int, c_uint};

use super::collectives::data_type;
use super::handles::CommHandle;
use super::{array, guard_grouped, on};
use crate::device::Stream;
use crate::enqueue::{PutCall, SignalName};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
struct WaitDescriptor {
    count: c_int,
    peer: c_int,
    signal: c_int,
    context: c_int,
}

fn no_flags(flags: c_uint) -> Result<()> {
    if flags == 0 {
        Ok(())
    } else {
        Err(Error::argument(format!("unknown flags {flags:#x}; pass 0")))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclPutSignal(
    source: Address,
    count: usize,
    datatype: c_int,
    peer: c_int,
    window: Address,
    offset: usize,
    signal: c_int,
    context: c_int,
    flags: c_uint,
    comm: CommHandle,
    stream: usize,
) -> c_int {
    guard_grouped("ncclPutSignal", || {
        on(comm, |comm| {
            no_flags(flags)?;
            let bytes = (count as u64).saturating_mul(data_type(datatype)?.bytes());
            let put = PutCall { source, bytes, window, offset: offset as u64 };
            comm.put(Some(put), SignalName { peer, context, signal }, Stream(stream))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSignal(
    peer: c_int,
    signal: c_int,
    context: c_int,
    flags: c_uint,
    comm: CommHandle,
    stream: usize,
) -> c_int {
    guard_grouped("ncclSignal", || {
        on(comm, |comm| {
            no_flags(flags)?;
            comm.put(None, SignalName { peer, context, signal }, Stream(stream))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclWaitSignal(
    count: c_int,
    descriptors: *const WaitDescriptor,
    comm: CommHandle,
    stream: usize,
) -> c_int {
    guard_grouped("ncclWaitSignal", || {
        on(comm, |comm| {
            if count <= 0 {
                return Err(Error::argument(format!("nDesc is {count}; pass at least one")));
            }
            // SAFETY: the caller's promise.
            let descriptors = unsafe { array("signalDescs", descriptors, count as usize) }?;
            let waits =
                descriptors.iter().map(|&WaitDescriptor { count, peer, signal, context }| {
                    (SignalName { peer, context, signal }, count)
                });
            comm.wait_for_signals(waits, Stream(stream))
        })
    })
}
