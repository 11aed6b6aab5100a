//! `ncclNetProperties_v6_t` to `ncclNetProperties_v12_t`.

use std::ffi::{c_char, c_int};

/// The properties that matter here, whatever the version.
#[derive(Clone, Copy, Debug, Default)]
pub struct Device {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub memory_kinds: c_int,
    pub megabits: c_int,
    pub port: c_int,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    /// Zero, unless kernels must take part in receiving.
    pub offload: c_int,
    pub max_message: usize,
}

/// What a version that states no limit can carry.
const UNSTATED_MAX_MESSAGE: usize = 1 << 30;

pub trait Layout {
    /// Describes the physical device `index`.
    fn new(index: c_int, device: Device) -> Self;
    fn device(&self) -> Device;
}

/// A field that a version lacks is an array of length zero.
#[repr(C)]
pub struct Properties<
    const SINCE_7: usize,
    const SINCE_8: usize,
    const SINCE_9: usize,
    const SINCE_11: usize,
    const SINCE_12: usize,
> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    reg_is_global: [c_int; SINCE_8],
    force_flush: [c_int; SINCE_9],
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    net_device_type: [c_int; SINCE_7],
    net_device_version: [c_int; SINCE_7],
    fused_count: [c_int; SINCE_9],
    fused: [[c_int; 4]; SINCE_9],
    more_fused: [[c_int; 4]; SINCE_12],
    max_p2p_bytes: [usize; SINCE_9],
    max_coll_bytes: [usize; SINCE_9],
    max_multi_request_size: [c_int; SINCE_11],
    rail: [i16; SINCE_12],
    plane: [i16; SINCE_12],
}

pub type Properties6 = Properties<0, 0, 0, 0, 0>;
pub type Properties7 = Properties<1, 0, 0, 0, 0>;
pub type Properties8 = Properties<1, 1, 0, 0, 0>;
pub type Properties9 = Properties<1, 1, 1, 0, 0>;
pub type Properties11 = Properties<1, 1, 1, 1, 0>;
pub type Properties12 = Properties<1, 1, 1, 1, 1>;

impl<const V7: usize, const V8: usize, const V9: usize, const V11: usize, const V12: usize> Layout
    for Properties<V7, V8, V9, V11, V12>
{
    fn new(index: c_int, device: Device) -> Self {
        const UNDEFINED: i16 = -1;
        Self {
            name: device.name,
            pci_path: device.pci_path,
            guid: device.guid,
            ptr_support: device.memory_kinds,
            reg_is_global: [0; V8],
            force_flush: [0; V9],
            speed: device.megabits,
            port: device.port,
            latency: 0.0,
            max_comms: device.max_comms,
            max_recvs: device.max_recvs,
            net_device_type: [device.offload; V7],
            net_device_version: [0; V7],
            fused_count: [1; V9],
            fused: [[index, 0, 0, 0]; V9],
            more_fused: [[0; 4]; V12],
            max_p2p_bytes: [device.max_message; V9],
            max_coll_bytes: [device.max_message; V9],
            max_multi_request_size: [1; V11],
            rail: [UNDEFINED; V12],
            plane: [UNDEFINED; V12],
        }
    }

    fn device(&self) -> Device {
        Device {
            name: self.name,
            pci_path: self.pci_path,
            guid: self.guid,
            memory_kinds: self.ptr_support,
            megabits: self.speed,
            port: self.port,
            max_comms: self.max_comms,
            max_recvs: self.max_recvs,
            offload: self.net_device_type.first().copied().unwrap_or(0),
            max_message: self.max_p2p_bytes.first().copied().unwrap_or(UNSTATED_MAX_MESSAGE),
        }
    }
}
