//! The exported calls that do nothing but refuse.
//!
//! Frameworks link them, so one missing name would break `import torch`, or bind silently to a
//! vendor library that is mapped beside this one. Each answers as NCCL does where it lacks the
//! feature, which is what callers' fallbacks test for.

use std::ffi::{c_char, c_int, c_void};

use super::SUCCESS;
use crate::error::ErrorKind;

/// A handle, a stream, a buffer or a struct that is never looked into.
type Ptr = *const c_void;
/// Where a call returns a pointer or a handle.
type OutPtr = *mut *mut c_void;

/// `ncclTeam_t`.
#[repr(C)]
struct Team {
    ranks: c_int,
    rank: c_int,
    stride: c_int,
}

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

    // The host side of the device API.
    ncclDevCommCreate(comm: Ptr, requirements: Ptr, device_comm: Ptr);
    ncclDevCommDestroy(comm: Ptr, device_comm: Ptr);
    ncclGetMultimemDeviceLeInfo(window: Ptr, offset: usize, id: *mut u32, at: *mut usize);
    ncclGetPeerDeviceLeInfo(window: Ptr, offset: usize, peer: c_int, id: *mut u32, at: *mut usize);
    ncclGetCftDeviceLeInfo(window: Ptr, offset: usize, peer: c_int, team: Team, id: *mut u32,
        at: *mut usize);
    ncclLsaBarrierCreateRequirement(team: Team, barriers: c_int, handle: Ptr, requirement: Ptr);
    ncclGinBarrierCreateRequirement(comm: Ptr, team: Team, barriers: c_int, handle: Ptr,
        requirement: Ptr);
    ncclGinInboxA2ACreateRequirement(team: Team, blocks: c_int, log2_size: c_int, handle: Ptr,
        requirement: Ptr);
    ncclGinOutboxCreateRequirement(blocks: c_int, log2_size: c_int, handle: Ptr, requirement: Ptr);
    ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int, handle: Ptr, requirement: Ptr);

    // RCCL's retired MSCCL calls.
    mscclLoadAlgo(path: *const c_char, algorithm: *mut c_int, rank: c_int);
    mscclRunAlgo(send: Ptr, send_counts: Ptr, send_offsets: Ptr, recv: Ptr, recv_counts: Ptr,
        recv_offsets: Ptr, count: usize, datatype: c_int, root: c_int, peer: c_int, op: c_int,
        algorithm: c_int, comm: Ptr, stream: Ptr);
    mscclUnloadAlgo(algorithm: c_int);
}

unsupported! {
    returns c_int = |_| ErrorKind::InvalidArgument as c_int;

    // Settings by name: no key is known, and so no handle is valid.
    ncclParamBind(param: OutPtr, key: *const c_char) clears param;
    ncclParamGet(param: Ptr, value: Ptr, capacity: c_int, length: *mut c_int);
    ncclParamGetI8(param: Ptr, value: *mut i8);
    ncclParamGetI16(param: Ptr, value: *mut i16);
    ncclParamGetI32(param: Ptr, value: *mut i32);
    ncclParamGetI64(param: Ptr, value: *mut i64);
    ncclParamGetU8(param: Ptr, value: *mut u8);
    ncclParamGetU16(param: Ptr, value: *mut u16);
    ncclParamGetU32(param: Ptr, value: *mut u32);
    ncclParamGetU64(param: Ptr, value: *mut u64);
    ncclParamGetStr(param: Ptr, value: OutPtr) clears value;
    ncclParamGetParameter(key: *const c_char, value: OutPtr, length: *mut c_int) clears value, length;
}

// Here a lack is no error: the pointer is NULL, or the list empty.
unsupported! {
    returns c_int = |_| SUCCESS;

    ncclGetLsaMultimemDevicePointer(window: Ptr, offset: usize, out: OutPtr) clears out;
    ncclGetMultimemDevicePointer(window: Ptr, offset: usize, multimem: Ptr, out: OutPtr) clears out;
    ncclParamGetAllParameterKeys(keys: OutPtr, length: *mut c_int) clears keys, length;
}

// These have no result code, so they return what no working call would: an empty team...
unsupported! {
    returns Team = |_| Team { ranks: 0, rank: 0, stride: 0 };

    ncclTeamWorld(comm: Ptr);
    ncclTeamLsa(comm: Ptr);
    ncclTeamRail(comm: Ptr);
    ncclTeamCft(comm: Ptr, mode: c_int);
    ncclTeamCftMultimem(comm: Ptr);
}

// ...or a negative rank or count.
unsupported! {
    returns c_int = |_| -1;

    ncclTeamRankToWorld(comm: Ptr, team: Team, rank: c_int);
    ncclTeamRankToLsa(comm: Ptr, team: Team, rank: c_int);
    ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int);
}

unsupported! {
    returns () = |_| ();

    ncclParamDumpAll();
}
