//! The exported calls that do nothing but refuse.
//!
//! Frameworks link them, so one missing name would break `import torch`, or bind silently to a
//! vendor library that is mapped beside this one. Each answers as NCCL does where it lacks the
//! feature, which is what callers' fallbacks test for.

use std::ffi::{c_char, c_int, c_void};

use super::SUCCESS;
use super::device_api::Team;

/// A handle, a stream, a buffer or a struct that is never looked into.
type Ptr = *const c_void;
/// Where a call returns a pointer or a handle.
type OutPtr = *mut *mut c_void;

/// Defines calls that record their refusal and return `$answer(result_code)`.
///
/// `clears NAMES` zeroes those arguments' targets, for callers that ignore the result.
macro_rules! unsupported {
    (
        returns $ret:ty = $answer:expr;
        $($name:ident($($arg:ident: $ty:ty),* $(,)?) $(clears $($out:ident),+)?;)*
    ) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        unsafe extern "C" fn $name($($arg: $ty),*) -> $ret {
            $($(if !$out.is_null() {
                // SAFETY: the C API requires a non-null out argument to be writable.
                unsafe { $out.write_unaligned(Default::default()) };
            })+)?
            ($answer)(super::refuse(stringify!($name)))
        }
    )*};
}

unsupported! {
    returns c_int = std::convert::identity;

    ncclSetEncryption(config: Ptr);

    // The device API's parts for NVIDIA's fabric, and for NCCL's own kernels.
    ncclGetMultimemDeviceLeInfo(window: Ptr, offset: usize, id: *mut u32, at: *mut usize);
    ncclGetPeerDeviceLeInfo(window: Ptr, offset: usize, peer: c_int, id: *mut u32, at: *mut usize);
    ncclGetCftDeviceLeInfo(window: Ptr, offset: usize, peer: c_int, team: Team, id: *mut u32,
        at: *mut usize);
    ncclGinInboxA2ACreateRequirement(team: Team, blocks: c_int, log2_size: c_int, handle: Ptr,
        requirement: Ptr);
    ncclGinOutboxCreateRequirement(blocks: c_int, log2_size: c_int, handle: Ptr, requirement: Ptr);

    // RCCL's retired MSCCL calls.
    mscclLoadAlgo(path: *const c_char, algorithm: *mut c_int, rank: c_int);
    mscclRunAlgo(send: Ptr, send_counts: Ptr, send_offsets: Ptr, recv: Ptr, recv_counts: Ptr,
        recv_offsets: Ptr, count: usize, datatype: c_int, root: c_int, peer: c_int, op: c_int,
        algorithm: c_int, comm: Ptr, stream: Ptr);
    mscclUnloadAlgo(algorithm: c_int);
}

// Here a lack is no error: the pointer is NULL.
unsupported! {
    returns c_int = |_| SUCCESS;

    ncclGetLsaMultimemDevicePointer(window: Ptr, offset: usize, out: OutPtr) clears out;
    ncclGetMultimemDevicePointer(window: Ptr, offset: usize, multimem: Ptr, out: OutPtr) clears out;
}

// These have no result code, so they return what no working call would: an empty team.
unsupported! {
    returns Team = |_| Team::default();

    ncclTeamCft(comm: Ptr, mode: c_int);
    ncclTeamCftMultimem(comm: Ptr);
}
