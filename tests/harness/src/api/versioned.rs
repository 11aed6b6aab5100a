//! The structures of calls that came after `ncclConfig_t`.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use super::types::Config;

/// `ncclCollConfig_t` as of version 2.32. The default is `NCCL_COLLCONFIG_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CollConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub ext: *mut c_void,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub nvls_ctas: c_int,
    pub cga_cluster_size: c_int,
    pub alg_selection: *const c_char,
    pub force_alg_selection: c_int,
    pub cta_policy: c_int,
    pub user_profiler_tag: u64,
    pub launch_completion_event: *mut c_void,
}

const _: () = assert!(size_of::<CollConfig>() == 72);

impl Default for CollConfig {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: Config::MAGIC,
            version: 23200,
            ext: ptr::null_mut(),
            min_ctas: Config::UNSET,
            max_ctas: Config::UNSET,
            nvls_ctas: Config::UNSET,
            cga_cluster_size: Config::UNSET,
            alg_selection: ptr::null(),
            force_alg_selection: 1,
            cta_policy: Config::UNSET,
            user_profiler_tag: 0,
            launch_completion_event: ptr::null_mut(),
        }
    }
}

/// `ncclSimInfo_t`. The default is `NCCL_SIM_INFO_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SimInfo {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub estimated_time: f32,
}

impl Default for SimInfo {
    fn default() -> Self {
        Self { size: size_of::<Self>(), magic: 0x7468_5283, version: 22707, estimated_time: -1.0 }
    }
}

/// The fields of `ncclWindow_vidmem` with which a kernel finds its peers' buffers.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct WindowHead {
    pub win_host: *mut c_void,
    pub lsa_flat_base: *mut c_void,
    pub lsa_rank: c_int,
    pub world_rank: c_int,
    pub stride_4g: u32,
}

impl WindowHead {
    /// Where this rank sees the buffer of `rank`.
    pub fn buffer_of(&self, rank: usize) -> *mut c_void {
        self.lsa_flat_base.wrapping_byte_add((rank * self.stride_4g as usize) << 32)
    }
}
