//! NCCL's profiler interface, versions 4 to 7. Each version only adds fields at the end of an
//! event, so all are given the newest form.

use std::ffi::{c_char, c_int};

use oxccl_net::c::Logger;

use crate::kernel_abi::Address;

/// An event's type is also its bit in the mask. Version 4 has none from `GROUP_API` on.
pub const GROUP: u64 = 1 << 0;
pub const COLL: u64 = 1 << 1;
pub const P2P: u64 = 1 << 2;
/// The proxy's operations and steps, and the net plugin's events. Only their parents are raised.
pub const NETWORK: u64 = 1 << 3 | 1 << 4 | 1 << 7;
pub const KERNEL_CHANNEL: u64 = 1 << 6;
pub const GROUP_API: u64 = 1 << 8;
pub const COLL_API: u64 = 1 << 9;
pub const P2P_API: u64 = 1 << 10;
pub const KERNEL_LAUNCH: u64 = 1 << 11;

pub const KERNEL_CHANNEL_STOP: c_int = 22;
pub const GROUP_START_API_STOP: c_int = 23;
pub const GROUP_END_API_START: c_int = 24;

/// The plugin's name for an event. It is NULL for one that the plugin passed over.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct EventHandle(usize);

impl EventHandle {
    pub const NULL: Self = Self(0);
}

#[repr(C)]
pub struct ProfilerTable {
    pub name: *const c_char,
    /// In version 4 it is an [`InitV4`].
    pub init: Option<InitV5>,
    pub start: Option<unsafe extern "C" fn(usize, &mut EventHandle, &mut Descriptor) -> c_int>,
    pub stop: Option<unsafe extern "C" fn(EventHandle) -> c_int>,
    pub record: Option<unsafe extern "C" fn(EventHandle, c_int, Option<&mut u64>) -> c_int>,
    pub finalize: Option<unsafe extern "C" fn(usize) -> c_int>,
}

/// Both end with the numbers of hosts and ranks, the rank, and the logger.
pub type InitV4 = unsafe extern "C" fn(
    &mut usize,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Logger,
) -> c_int;
pub type InitV5 = unsafe extern "C" fn(
    &mut usize,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Logger,
) -> c_int;

#[repr(C)]
pub struct Descriptor {
    /// Version 4 reads its first byte.
    pub kind: u64,
    pub parent: EventHandle,
    pub rank: c_int,
    pub fields: EventFields,
}

const _: () = assert!(size_of::<Descriptor>() == 136 && cfg!(target_endian = "little"));

/// Plugins keep the strings' addresses, so all are static.
#[derive(Clone, Copy)]
#[repr(C)]
pub union EventFields {
    pub none: [u64; 14],
    pub group_api: GroupApiFields,
    pub coll_api: CollApiFields,
    pub p2p_api: P2pApiFields,
    /// Of a kernel launch.
    pub stream: usize,
    pub coll: CollFields,
    pub p2p: P2pFields,
    pub kernel: KernelFields,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct GroupApiFields {
    pub is_captured: bool,
    pub depth: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollApiFields {
    pub function: *const c_char,
    pub count: u64,
    pub data_type: *const c_char,
    pub root: c_int,
    pub stream: usize,
    pub is_captured: bool,
    pub tag: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct P2pApiFields {
    pub function: *const c_char,
    pub count: u64,
    pub data_type: *const c_char,
    pub stream: usize,
    pub is_captured: bool,
    pub tag: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollFields {
    pub sequence: u64,
    pub function: *const c_char,
    pub input: Address,
    pub output: Address,
    pub count: u64,
    pub root: c_int,
    pub data_type: *const c_char,
    pub channels: u8,
    pub warps: u8,
    pub algorithm: *const c_char,
    pub protocol: *const c_char,
    pub group: EventHandle,
    pub kernel_variant: *const c_char,
    pub is_symmetric: bool,
    pub tag: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct P2pFields {
    pub function: *const c_char,
    pub buffer: Address,
    pub data_type: *const c_char,
    pub count: u64,
    pub peer: c_int,
    pub channels: u8,
    pub group: EventHandle,
    pub tag: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelFields {
    pub channel: u8,
    pub began: u64,
}
