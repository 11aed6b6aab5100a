//! Creates and destroys device communicators, and writes `ncclDevComm`.

use std::ffi::c_int;

use zerocopy::{Immutable, IntoBytes};

use super::release::Release;
use super::requirements::{CallerRequirements, RequirementsPtr};
use crate::comm::DevCommView;
use crate::comm::dev_comm::GIN_PROXY;
use crate::enqueue::group;
use crate::ffi::config::API_MAGIC;
use crate::ffi::handles::CommHandle;
use crate::ffi::{Out, guard_grouped, guard_on, null, on};
use crate::kernel_abi::Address;
use crate::log::ApiVersion;
use crate::settings::Backend;

/// With it, kernels divide by `divisor` without a division.
fn reciprocal(divisor: u32) -> u32 {
    (u32::MAX / divisor).wrapping_add(divisor.is_power_of_two().into())
}

struct DevCommBytes(Vec<u8>);

impl DevCommBytes {
    fn put(&mut self, at: usize, value: impl Immutable + IntoBytes) {
        self.0[at..][..size_of_val(&value)].copy_from_slice(value.as_bytes());
    }

    fn new(release: Release, version: ApiVersion, view: &DevCommView) -> Self {
        let mut bytes = Self(vec![0; release.dev_comm_bytes()]);
        let head = if release >= Release::V2_30_3 { 8 } else { 0 };
        if head != 0 {
            bytes.put(0, [API_MAGIC, version.0]);
        }
        bytes.put(head, [view.rank, view.ranks, reciprocal(view.ranks)]);
        bytes.put(head + 12, [view.lsa_rank, view.lsa_size, reciprocal(view.lsa_size)]);
        bytes.put(head + 24, [view.window_table, view.resource_window]);
        let (base_at, stride_at, lsa_barrier_at) = match release {
            Release::V2_28_3 => (48, 64, 80),
            Release::V2_28_9 | Release::V2_29_2 | Release::V2_29_5 => (48, 64, 120),
            Release::V2_30_3 | Release::V2_30_5 => (56, 72, 128),
            _ => (48, 56, 80),
        };
        bytes.put(base_at, view.flat_base);
        bytes.put(stride_at, view.stride_units);
        bytes.put(lsa_barrier_at, view.lsa_barrier);
        // Until 2.30.3 that place holds a whole window, which kernels may read as one.
        if release <= Release::V2_30_3 {
            bytes.put(base_at + 8, [view.lsa_rank, view.rank]);
        }
        match release {
            Release::V2_28_3 | Release::V2_28_9 | Release::V2_29_2 => {}
            Release::V2_29_5 => bytes.put(216, view.abort_flag),
            Release::V2_30_3 | Release::V2_30_5 => bytes.finish_2_30(release, view),
            _ => bytes.finish_2_31(view),
        }
        bytes
    }

    fn finish_2_30(&mut self, release: Release, view: &DevCommView) {
        self.put(208, view.abort_flag);
        self.put(216, view.hybrid_lsa_barrier);
        let Some(gin) = &view.gin else { return };
        self.put(136, gin.rail_barrier);
        self.put(144, [1, GIN_PROXY]);
        self.put(152, gin.contexts_at);
        self.put(184, [gin.signals, gin.counters]);
        self.put(192, gin.shadows_at);
        self.put(200, gin.contexts);
        self.put(204, gin.is_railed);
        self.put(224, gin.hybrid_rail_barrier);
        self.put(232, gin.world_barrier);
        if release == Release::V2_30_5 {
            self.put(112, gin.dense_barrier);
            // Every signal is strong.
            self.put(205, [true, gin.is_railed]);
        }
    }

    fn finish_2_31(&mut self, view: &DevCommView) {
        let stride = view.gin.as_ref().map_or(1, |gin| gin.stride);
        self.put(156, [stride, stride]);
        self.put(168, view.abort_flag);
        self.put(176, view.hybrid_lsa_barrier);
        self.put(200, reciprocal(stride));
        // With no fabric, its teams are this rank alone and its endpoints are invalid.
        self.put(204, [0, 1, 0, 1, reciprocal(1), u32::MAX, u32::MAX]);
        let Some(gin) = &view.gin else { return };
        self.put(64, gin.dense_barrier);
        self.put(88, gin.rail_barrier);
        self.put(96, [1, 0, GIN_PROXY]);
        self.put(104, gin.contexts_at);
        self.put(136, [gin.signals, gin.counters]);
        self.put(144, gin.shadows_at);
        self.put(152, gin.contexts);
        self.put(164, true);
        self.put(184, gin.hybrid_rail_barrier);
        self.put(192, gin.world_barrier);
    }
}

/// An argument that is NULL, or has room for the `ncclDevComm` of the caller's release.
#[repr(transparent)]
struct DevCommOut(Out<u8>);

impl DevCommOut {
    fn set(&self, bytes: &DevCommBytes) {
        // SAFETY: the type's promise; the creation has refused NULL.
        unsafe { self.0.0.copy_from(bytes.0.as_ptr(), bytes.0.len()) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclDevCommCreate(
    comm: CommHandle,
    requirements: Option<RequirementsPtr>,
    dev_comm: DevCommOut,
) -> c_int {
    guard_grouped("ncclDevCommCreate", || {
        on(comm, |comm| {
            let dev_comm = DevCommOut(dev_comm.0.required("outDevComm")?);
            let engine = comm.working_engine()?;
            let is_on_hip = engine.device.info().backend == Backend::Hip;
            let is_one_team = engine.lsa_team().size == comm.ranks;
            let CallerRequirements { release, version, requirements, outs } =
                requirements.ok_or_else(|| null("reqs"))?.read(is_on_hip, is_one_team)?;
            let publish = move |view: &DevCommView| {
                for (out, place) in outs.iter().zip(&view.resources) {
                    out.buffer.set(place.buffer);
                    out.first_signal.set(place.first_signal);
                    out.first_counter.set(place.first_counter);
                }
                dev_comm.set(&DevCommBytes::new(release, version, view));
            };
            group::defer(comm.create_dev_comm(requirements, publish)?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclDevCommDestroy(comm: CommHandle, dev_comm: *const u32) -> c_int {
    guard_on("ncclDevCommDestroy", comm, |comm| {
        if dev_comm.is_null() {
            return Err(null("devComm"));
        }
        // SAFETY: see `ffi`. A release with no magic starts with the rank.
        let resource_window = unsafe {
            let at = if dev_comm.read_unaligned() == API_MAGIC { 40 } else { 32 };
            dev_comm.byte_add(at).cast::<Address>().read_unaligned()
        };
        comm.destroy_dev_comm(resource_window)
    })
}
