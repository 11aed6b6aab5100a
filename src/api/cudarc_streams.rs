//! The operations on `cudarc`'s slices, enqueued on its streams.
//!
//! These calls return before their kernels end. That is safe because a slice must be of the stream
//! that the call is on, and `cudarc` frees a slice in the order of its own stream. Each guard must
//! live until the launch, since its drop records the event that other streams wait for.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::call::{UserBuffer, add_collective, add_p2p};
use super::communicator::Communicator;
use super::element::{Element, Op};
use crate::algo::Collective;
use crate::comm::Comm;
use crate::device::Stream;
use crate::enqueue::group;
use crate::error::{Error, Result};
use crate::settings::Backend;

/// With the feature `cudarc`, each operation has an `_async` form for `cudarc`'s slices and views.
///
/// It enqueues the operation on `stream` and returns, as NCCL's calls do. The slices must have been
/// allocated on that stream, which must be of the primary context of this communicator's GPU, as
/// `CudaContext::new` gives it, and not the per-thread stream. `cudarc`'s events order uses of the
/// slices on that context's other streams. Before the host touches unified memory, wait.
///
/// An operation that fails on the GPU holds its stream, so that nothing runs on with partial data.
/// Wait with [`synchronize`](Self::synchronize), which returns the error and releases the stream;
/// `CudaStream::synchronize` would wait until the communicator is aborted or dropped.
///
/// ```no_run
/// # use oxccl::{Communicator, Op, UniqueId};
/// # let (id, rank, ranks) = (UniqueId::new()?, 0, 1);
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let mut gradients = stream.clone_htod(&[1.0_f32, 2.0])?;
/// let mut comm = Communicator::new(id, rank, ranks, 0)?;
/// comm.all_reduce_in_place_async(&mut gradients, Op::Avg, &stream)?;
/// comm.synchronize()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl Communicator {
    /// Waits for every operation enqueued so far, on any stream, and returns the first failure.
    pub fn synchronize(&mut self) -> Result<()> {
        self.run(|_, _, _| Ok(()))
    }

    /// Enqueues [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: &mut dyn DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::AllReduce, Some(input), Some(output), op, 0, stream)
    }

    /// Enqueues [`all_reduce_in_place`](Self::all_reduce_in_place).
    pub fn all_reduce_in_place_async<T: Element>(
        &mut self,
        buffer: &mut dyn DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_in_place(Collective::AllReduce, buffer, op, 0, stream)
    }

    /// Enqueues [`reduce`](Self::reduce).
    pub fn reduce_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: Option<&mut dyn DevicePtrMut<T>>,
        op: Op,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::Reduce, Some(input), output, op, root, stream)
    }

    /// Enqueues [`reduce_scatter`](Self::reduce_scatter).
    pub fn reduce_scatter_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: &mut dyn DevicePtrMut<T>,
        op: Op,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::ReduceScatter, Some(input), Some(output), op, 0, stream)
    }

    /// Enqueues [`broadcast`](Self::broadcast).
    pub fn broadcast_async<T: Element>(
        &mut self,
        buffer: &mut dyn DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_in_place(Collective::Broadcast, buffer, Op::Sum, root, stream)
    }

    /// Enqueues [`all_gather`](Self::all_gather).
    pub fn all_gather_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: &mut dyn DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let (input, output) = (Some(input), Some(output));
        self.enqueue_collective(Collective::AllGather, input, output, Op::Sum, 0, stream)
    }

    /// Enqueues [`gather`](Self::gather).
    pub fn gather_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: Option<&mut dyn DevicePtrMut<T>>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::Gather, Some(input), output, Op::Sum, root, stream)
    }

    /// Enqueues [`scatter`](Self::scatter).
    pub fn scatter_async<T: Element>(
        &mut self,
        input: Option<&dyn DevicePtr<T>>,
        output: &mut dyn DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::Scatter, input, Some(output), Op::Sum, root, stream)
    }

    /// Enqueues [`all_to_all`](Self::all_to_all).
    pub fn all_to_all_async<T: Element>(
        &mut self,
        input: &dyn DevicePtr<T>,
        output: &mut dyn DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        self.enqueue_collective(Collective::AllToAll, Some(input), Some(output), Op::Sum, 0, stream)
    }

    /// Enqueues [`exchange`](Self::exchange).
    pub fn exchange_async<T: Element>(
        &mut self,
        sends: &[(usize, &dyn DevicePtr<T>)],
        receives: &mut [(usize, &mut dyn DevicePtrMut<T>)],
        stream: &CudaStream,
    ) -> Result<()> {
        let sends = sends.iter().map(|&(peer, slice)| (true, peer, to_read(slice, stream)));
        let receives = receives.iter_mut().map(|it| (false, it.0, to_write(it.1, stream)));
        let guarded: Vec<_> = sends.chain(receives).collect();
        self.enqueue(stream, |comm, stream| {
            guarded.iter().try_for_each(|(sending, peer, (buffer, _))| {
                add_p2p::<T>(comm, *sending, *peer, buffer, stream)
            })
        })
    }

    fn enqueue_collective<T: Element>(
        &mut self,
        collective: Collective,
        input: Option<&dyn DevicePtr<T>>,
        output: Option<&mut dyn DevicePtrMut<T>>,
        op: Op,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let input = input.map(|slice| to_read(slice, stream));
        let output = output.map(|slice| to_write(slice, stream));
        let buffers = [&input, &output].map(|guarded| guarded.as_ref().map(|(buffer, _)| buffer));
        self.enqueue(stream, |comm, on| {
            add_collective::<T>(comm, collective, buffers, op, root, on)
        })
    }

    fn enqueue_in_place<T: Element>(
        &mut self,
        collective: Collective,
        buffer: &mut dyn DevicePtrMut<T>,
        op: Op,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let (buffer, _guard) = to_write(buffer, stream);
        let buffers = [Some(&buffer); 2];
        self.enqueue(stream, |comm, on| {
            add_collective::<T>(comm, collective, buffers, op, root, on)
        })
    }

    /// Launches together the operations that `add` makes.
    fn enqueue(
        &mut self,
        stream: &CudaStream,
        add: impl FnOnce(&Arc<Comm>, Stream) -> Result<()>,
    ) -> Result<()> {
        let (own, context) = (self.device()?.info(), stream.context());
        let is_on_our_gpu =
            (own.backend, own.ordinal as usize) == (Backend::Cuda, context.ordinal());
        let launched = group::run_separately(|| {
            if !is_on_our_gpu || !context.is_primary() {
                return Err(Error::argument(format!(
                    "the stream is not of the primary CUDA context of the communicator's device, \
                     {} {}; use CudaContext::new on the same NVIDIA GPU",
                    own.backend, own.ordinal
                )));
            }
            let stream = Stream(stream.cu_stream() as usize);
            // Another thread could free a slice on its own stream of that name.
            if stream == Stream::PER_THREAD {
                return Err(Error::argument("the stream is the per-thread one; use `new_stream`"));
            }
            // If the stream could not be made to wait for a slice, `cudarc` keeps the error here.
            context
                .check_err()
                .map_err(|error| Error::device(format!("cudarc failed: {error}")))?;
            add(&self.inner, stream)
        });
        launched.map(drop).map_err(|error| self.inner.blame(error))
    }
}

type Guarded<'a> = (UserBuffer, Option<SyncOnDrop<'a>>);

/// Makes `stream` wait for earlier writes to the slice.
fn to_read<'a, T>(slice: &'a dyn DevicePtr<T>, stream: &'a CudaStream) -> Guarded<'a> {
    let (len, usable) = (slice.len(), is_same(slice.stream(), stream));
    guarded(len, usable.then(|| slice.device_ptr(stream)))
}

/// Makes `stream` wait for all earlier uses of the slice.
fn to_write<'a, T>(slice: &'a mut dyn DevicePtrMut<T>, stream: &'a CudaStream) -> Guarded<'a> {
    let (len, usable) = (slice.len(), is_same(slice.stream(), stream));
    guarded(len, usable.then(|| slice.device_ptr_mut(stream)))
}

/// Two `CudaContext`s of one GPU compare equal, but each tracks events on its own.
fn is_same(a: &CudaStream, b: &CudaStream) -> bool {
    a.cu_stream() == b.cu_stream() && Arc::ptr_eq(a.context(), b.context())
}

fn guarded(len: usize, pointer: Option<(u64, SyncOnDrop)>) -> Guarded {
    let (address, guard) = pointer.unzip();
    let address = address.ok_or_else(|| {
        Error::argument("a slice was allocated on another stream than the call's; use one for both")
    });
    (UserBuffer { address, len: len as u64 }, guard)
}
