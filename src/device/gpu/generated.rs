//! Generated from AMD's headers by `make bindings`. Do not edit.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::*;

pub type hipMemLocationType = c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct hipMemLocation {
    pub type_: hipMemLocationType,
    pub id: c_int,
}
pub type hipMemAccessFlags = c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct hipMemAccessDesc {
    pub location: hipMemLocation,
    pub flags: hipMemAccessFlags,
}
pub type hipMemAllocationType = c_uint;
pub type hipMemAllocationHandleType = c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct hipMemAllocationProp {
    pub type_: hipMemAllocationType,
    pub requestedHandleType: hipMemAllocationHandleType,
    pub location: hipMemLocation,
    pub win32HandleMetaData: *mut c_void,
    pub allocFlags: hipMemAllocationProp__bindgen_ty_1,
    pub __bindgen_padding_0: [u8; 4usize],
}
#[repr(C)]
#[derive(Default, Copy, Clone)]
pub struct hipMemAllocationProp__bindgen_ty_1 {
    pub compressionType: c_uchar,
    pub gpuDirectRDMACapable: c_uchar,
    pub usage: c_ushort,
}
pub const SUCCESS: c_int = 0;
pub const INVALID_VALUE: c_int = 1;
pub const OUT_OF_MEMORY: c_int = 2;
pub const NO_DEVICE: c_int = 100;
pub const NOT_READY: c_int = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const BUFFER_ID: c_uint = 7;
pub const MEMORY_TYPE: c_uint = 2;
pub const DEVICE_ORDINAL: c_uint = 9;
pub const DEVICE_MEMORY: c_uint = 2;
pub const HOST_PORTABLE_AND_MAPPED: c_uint = 3;
pub const IPC_LAZY_PEER_ACCESS: c_uint = 1;
pub const IPC_HANDLE_BYTES: usize = 64;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const CAPTURE_STATUS_NONE: c_int = 0;
pub const CAPTURE_STATUS_ACTIVE: c_int = 1;
pub const ADD_DEPENDENCIES: c_uint = 0;
pub const SET_DEPENDENCIES: c_uint = 1;
pub const USER_OBJECT_NO_SYNC: c_uint = 1;
pub const USER_OBJECT_MOVE: c_uint = 1;
pub const LAUNCH_BUFFER_POINTER: usize = 1;
pub const LAUNCH_BUFFER_SIZE: usize = 2;
pub const PINNED: c_uint = 1;
pub const FILE_DESCRIPTOR: c_uint = 1;
pub const ON_DEVICE: c_uint = 1;
pub const READ_WRITE: c_uint = 3;
pub const MINIMUM_GRANULE: c_uint = 0;
pub const HIP_LAUNCH_END: usize = 3;
pub const HIP_MALLOC_UNCACHED: c_uint = 3;
pub const HIP_EVENT_WITHOUT_FLUSH: c_uint = 536870912;
pub const HIP_KERNEL_PARAMETERS_BYTES: usize = 64;
pub const HIP_MULTIPROCESSOR_COUNT: c_int = 63;
pub const HIP_WALL_CLOCK_RATE: c_int = 10017;
pub const HIP_HDP_FLUSH_REGISTER: c_int = 10005;
pub const HIP_LINK_XGMI: c_uint = 4;
pub const HSA_IPC_HANDLE_BYTES: usize = 32;
pub const HSA_AGENT_KIND: c_uint = 17;
pub const HSA_GPU: c_uint = 1;
pub const HSA_AGENT_DOMAIN: c_uint = 40975;
pub const HSA_AGENT_PLACE: c_uint = 40966;
pub const HIP_PROPERTIES_BYTES: usize = 1472;
pub const HIP_ARCHITECTURE_AT: usize = 1160;
