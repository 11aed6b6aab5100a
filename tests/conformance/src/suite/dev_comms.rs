//! Makes device communicators as a caller of each release does, for the tests of the device API.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Context as _, Result, ensure};
use oxccl_harness::api::{Config, RawComm, ResultCode};

use crate::fixture::{Comm, Context, GuardedStruct};

/// Where a release's `ncclDevComm` has its fields.
#[derive(Clone, Copy)]
pub struct Release {
    pub version: u32,
    requirements_bytes: usize,
    bytes: usize,
    /// The ranks, the teams' sizes and the two windows' fields follow it.
    pub rank_at: usize,
    pub base_at: usize,
    pub stride_at: usize,
    pub lsa_barrier_at: usize,
}

const fn release(version: u32, sizes: [usize; 2], offsets: [usize; 4]) -> Release {
    let ([requirements_bytes, bytes], [rank_at, base_at, stride_at, lsa_barrier_at]) =
        (sizes, offsets);
    Release { version, requirements_bytes, bytes, rank_at, base_at, stride_at, lsa_barrier_at }
}

/// What requirements with no head mean on HIP.
pub const RCCL_2_28: Release = release(22803, [24, 88], [0, 48, 64, 80]);
pub const NEWEST: Release = release(23207, [136, 248], [8, 48, 56, 80]);
pub const RELEASES: [Release; 8] = [
    release(22809, [56, 200], [0, 48, 64, 120]),
    release(22902, [72, 200], [0, 48, 64, 120]),
    release(22907, [88, 224], [0, 48, 64, 120]),
    release(23004, [96, 240], [8, 56, 72, 128]),
    release(23007, [96, 240], [8, 56, 72, 128]),
    release(23102, [120, 248], [8, 48, 56, 80]),
    release(23203, [120, 248], [8, 48, 56, 80]),
    NEWEST,
];

/// Offsets in the requirements, from 2.29 on.
pub mod field {
    pub const RESOURCES: usize = 16;
    pub const MULTIMEM: usize = 32;
    pub const BARRIERS: usize = 36;
    pub const LSA_BARRIERS: usize = 40;
    pub const RAIL_BARRIERS: usize = 44;
    pub const CONTEXTS: usize = 60;
    pub const SIGNALS: usize = 64;
    pub const COUNTERS: usize = 68;
    pub const CONNECTION: usize = 72;
    pub const DEPTH: usize = 80;
    pub const WORLD_BARRIERS: usize = 88;
    pub const STRIDE: usize = 96;
    pub const GIN_TYPE: usize = 100;
}

/// # Safety
/// `F` must be the type of the function.
pub unsafe fn function<F: Copy>(cx: &Context, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { cx.api.function(name) }.with_context(|| format!("the library lacks {name}"))
}

/// The greatest common divisor of the runs of ranks on one host.
pub fn lsa_size(cx: &Context) -> usize {
    let runs = || cx.test.hosts.chunk_by(|a, b| a == b).map(<[_]>::len);
    (1..=cx.ranks).rfind(|&size| runs().all(|run| run % size == 0)).unwrap_or(1)
}

/// Both structs end at a guard page, so the library cannot read or write more than the release has.
pub struct DevComm {
    pub release: Release,
    requirements: GuardedStruct,
    result: GuardedStruct,
}

impl DevComm {
    /// Not yet created. The requirements are 0 but for these `int`s.
    pub fn ask(release: Release, fields: &[(usize, c_int)]) -> Result<Self> {
        let Release { version, requirements_bytes, bytes, .. } = release;
        let mut requirements =
            GuardedStruct::versioned(requirements_bytes, Config::MAGIC, version, 0)?;
        if version < 22900 {
            requirements.bytes().fill(0);
        }
        let result = GuardedStruct::versioned(bytes, 0, 0, 0xa5)?;
        let mut asked = Self { release, requirements, result };
        fields.iter().for_each(|&(at, value)| asked.set(at, &value.to_ne_bytes()));
        Ok(asked)
    }

    pub fn set(&mut self, at: usize, value: &[u8]) {
        let at = match self.release.version {
            22803 if at == field::LSA_BARRIERS => 20,
            ..22900 => at - 16,
            _ => at,
        };
        self.requirements.put(at, value);
    }

    pub fn try_create(&self, cx: &Context, comm: RawComm) -> ResultCode {
        type Create = unsafe extern "C" fn(RawComm, *const c_void, *mut c_void) -> ResultCode;
        // SAFETY: this is the call's type, and both structs are of one release.
        unsafe {
            let create = function::<Create>(cx, "ncclDevCommCreate");
            create.map_or(ResultCode(-1), |it| {
                it(comm, self.requirements.pointer(), self.result.pointer())
            })
        }
    }

    pub fn create(self, comm: &Comm) -> Result<Self> {
        comm.cx.api.check("ncclDevCommCreate", self.try_create(comm.cx, comm.handle().raw))?;
        Ok(self)
    }

    pub fn destroy(&self, comm: &Comm) -> ResultCode {
        type Destroy = unsafe extern "C" fn(RawComm, *const c_void) -> ResultCode;
        // SAFETY: this is the call's type, and the library looks the struct's handle up.
        unsafe {
            let destroy = function::<Destroy>(comm.cx, "ncclDevCommDestroy");
            destroy.map_or(ResultCode(-1), |it| it(comm.handle().raw, self.result.pointer()))
        }
    }

    /// A field of the `ncclDevComm`.
    pub fn get<T: Copy>(&self, at: usize) -> T {
        assert!(at + size_of::<T>() <= self.release.bytes);
        // SAFETY: the field lies within the struct, and the tests ask only for numbers.
        unsafe { self.result.pointer::<T>().byte_add(at).read_unaligned() }
    }

    /// Where a kernel finds a resource buffer of a rank of its LSA team.
    pub fn resource(&self, handle: u32, lsa_rank: usize) -> usize {
        let stride = (self.get::<u32>(self.release.stride_at) as usize) << 32;
        self.get::<usize>(self.release.base_at) + lsa_rank * stride + 128 * handle as usize
    }
}

/// On the host back end a kernel is the test's own code, and memory is ordinary.
///
/// # Safety
/// The word must be mapped for as long as the result is used.
pub unsafe fn word<'a>(address: usize) -> &'a AtomicU64 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) }
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        ensure!(Instant::now() < deadline, "still waiting for {what}");
        thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}
