//! Copies that take no compute units, and waits that take none either.
//!
//! A plain copy within a device is a kernel in both runtimes. HIP has a kind of copy that is not,
//! and each has a batch with a flag that asks for the same and lets the copies run side by side.
//! Neither can capture a batch. Only CUDA waits without a kernel: HIP's stream waits are kernels of
//! its own, and it does not capture them.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrayvec::ArrayVec;

use super::api::{RawHandle, call, table};
use super::driver::{Api, Binding, Driver};
use crate::device::{CopyEngines, DeviceCopy, GateOp, Stream};
use crate::error::{Error, Result};
use crate::kernel_abi::MAX_LINKS;
use crate::log;
use crate::settings::Backend;

// ROCm 6.0 has none of these, so they are not generated. CUDA has the same values for the last two.
const HIP_WITHOUT_COMPUTE_UNITS: c_uint = 1024;
const SOURCE_IN_STREAM_ORDER: c_uint = 1;
const OVERLAP_WITH_COMPUTE: c_uint = 1;
/// `hipMemcpyFlagExtPreferCE`. Without it, a batch copies within a device by a kernel.
const HIP_PREFER_COPY_ENGINE: c_uint = 0x100;

const HIP_6_1: c_int = 60_100_000;
/// The first whose batches RCCL uses.
const HIP_7_12: c_int = 71_200_000;
/// The first on which NCCL uses the copy engines.
const CUDA_12_5: c_int = 12_050;

const CUDA_WAIT_32: u64 = 1;
const CUDA_WRITE_64: u64 = 5;
const CUDA_WAIT_FOR_EQUAL: u64 = 1;
const CUDA_WAIT_FOR_ANY_BIT: u64 = 2;
/// Beside NULL, the handle of the stream that is ordered with all others. It takes no batch.
const LEGACY_STREAM: Stream = Stream(1);

table!(HipCopyTable {
    copy = "hipMemcpyAsync" (u64, u64, usize, c_uint, RawHandle);
});

table!(CudaCopyTable {
    copy = "cuMemcpyAsync" (u64, u64, usize, RawHandle);
    memory_ops = "cuStreamBatchMemOp_v2" (RawHandle, c_uint, *mut [u64; 6], c_uint);
});

// CUDA 13 keeps the form of 12.8 under this name.
table!(BatchTable {
    copy = "hipMemcpyBatchAsync" | "cuMemcpyBatchAsync"
        (*mut u64, *mut u64, *mut usize, usize, *mut [u32; 6], *mut usize, usize, *mut usize, RawHandle);
});

enum SingleCopies {
    Hip(Api<HipCopyTable>),
    Cuda(Api<CudaCopyTable>),
}

/// One device's.
pub struct GpuCopyEngines {
    binding: Binding,
    single: SingleCopies,
    batch: Option<Api<BatchTable>>,
    is_batch_refused: AtomicBool,
}

impl GpuCopyEngines {
    pub fn load(binding: Binding) -> Result<Self> {
        let Driver { backend, info, api, .. } = binding.driver;
        let (backend, library, vendor) = (*backend, (info.library)()?, api.vendor);
        let (release, is_hip) = (vendor.release()?, backend == Backend::Hip);
        let (least, name) = if is_hip { (HIP_6_1, "6.1") } else { (CUDA_12_5, "12.5") };
        if release < least {
            let version = vendor.version()?;
            return Err(Error::device(format!(
                "they need {backend} {name} or later, and this is {version}"
            )));
        }
        let single = match is_hip {
            true => SingleCopies::Hip(Api { table: HipCopyTable::load(library, 0)?, vendor }),
            false => SingleCopies::Cuda(Api { table: CudaCopyTable::load(library, 0)?, vendor }),
        };
        let batch = BatchTable::load(library, info.column).ok();
        let batch = batch.filter(|_| !is_hip || release >= HIP_7_12);
        let batch = batch.map(|table| Api { table, vendor });
        Ok(Self { binding, single, batch, is_batch_refused: AtomicBool::new(false) })
    }

    fn copy_one(&self, copy: &DeviceCopy, Stream(stream): Stream) -> Result<()> {
        let (DeviceCopy { target, source, .. }, bytes) = (*copy, copy.bytes as usize);
        // SAFETY: for the addresses see `crate::device`, and for the stream `super::streams`.
        unsafe {
            match &self.single {
                SingleCopies::Hip(api) => {
                    call!(api.copy(target, source, bytes, HIP_WITHOUT_COMPUTE_UNITS, stream))
                }
                SingleCopies::Cuda(api) => call!(api.copy(target, source, bytes, stream)),
            }
        }
    }

    /// False if the copies are yet to be made.
    fn try_batch(&self, copies: &[DeviceCopy], stream: Stream) -> bool {
        let is_usable = ![Stream::NULL, LEGACY_STREAM].contains(&stream)
            && (1..=MAX_LINKS).contains(&copies.len())
            && !self.is_batch_refused.load(Relaxed);
        let Some(api) = self.batch.as_ref().filter(|_| is_usable) else { return false };
        type Column<T> = ArrayVec<T, MAX_LINKS>;
        let mut targets: Column<_> = copies.iter().map(|copy| copy.target).collect();
        let mut sources: Column<_> = copies.iter().map(|copy| copy.source).collect();
        let mut sizes: Column<_> = copies.iter().map(|copy| copy.bytes as usize).collect();
        let is_hip = matches!(self.single, SingleCopies::Hip(_));
        let flags = OVERLAP_WITH_COMPUTE | if is_hip { HIP_PREFER_COPY_ENGINE } else { 0 };
        // Between the two lie hints for managed memory.
        let mut attributes = [SOURCE_IN_STREAM_ORDER, 0, 0, 0, 0, flags];
        let (mut first, mut failed) = (0, 0);
        // SAFETY: as in `copy_one`; the lists have the stated lengths, and are read during the call.
        let outcome = unsafe {
            call!(api.copy(
                targets.as_mut_ptr(),
                sources.as_mut_ptr(),
                sizes.as_mut_ptr(),
                copies.len(),
                &mut attributes,
                &mut first,
                1,
                &mut failed,
                stream.0
            ))
        };
        if let Err(error) = &outcome {
            self.is_batch_refused.store(true, Relaxed);
            log::warning!("the copy engines take their copies one by one from now on: {error}");
        }
        outcome.is_ok()
    }
}

impl CopyEngines for GpuCopyEngines {
    fn copy(&self, copies: &[DeviceCopy], stream: Stream, is_captured: bool) -> Result<()> {
        self.binding.with(|_| match !is_captured && self.try_batch(copies, stream) {
            true => Ok(()),
            false => copies.iter().try_for_each(|copy| self.copy_one(copy, stream)),
        })
    }

    fn has_gate_ops(&self) -> bool {
        matches!(self.single, SingleCopies::Cuda(_))
    }

    fn enqueue_gate_ops(&self, ops: &[GateOp], stream: Stream) -> Result<()> {
        let SingleCopies::Cuda(api) = &self.single else {
            return Err(Error::internal("this runtime cannot wait without a kernel"));
        };
        // `CUstreamBatchMemOpParams`: the operation, the address, the value and the flags.
        let encode = |op: &GateOp| match *op {
            GateOp::AwaitValue(at, value) => {
                [CUDA_WAIT_32, at, value.into(), CUDA_WAIT_FOR_EQUAL, 0, 0]
            }
            GateOp::AwaitAnyBit(at, bits) => {
                [CUDA_WAIT_32, at, bits.into(), CUDA_WAIT_FOR_ANY_BIT, 0, 0]
            }
            GateOp::Write(at, value) => [CUDA_WRITE_64, at, value, 0, 0, 0],
        };
        // The driver takes fewer than 256 at a time.
        self.binding.with(|_| {
            ops.chunks(2 * MAX_LINKS).try_for_each(|ops| {
                let mut ops: ArrayVec<_, { 2 * MAX_LINKS }> = ops.iter().map(encode).collect();
                // SAFETY: as in `copy_one`; the list is read during the call.
                unsafe { call!(api.memory_ops(stream.0, ops.len() as c_uint, ops.as_mut_ptr(), 0)) }
            })
        })
    }
}
