//! A communicator's life cycle, and the wait that keeps kernels from outliving a call's borrows.

use std::fmt;
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use super::id::UniqueId;
use super::owned::{Owned, inherited};
use crate::comm::{Comm, CommConfig, HostCall, Init, NewComm, Progress};
use crate::control;
use crate::device::{Device, Stream};
use crate::enqueue::group;
use crate::error::{Error, Result};

/// One rank of a group that communicates.
///
/// All ranks make the same collective calls in the same order, each on a thread of its own. A call
/// returns once the device has finished with its buffers, even if it fails. It is never part of a
/// group that the C API has open on the thread.
///
/// # Errors
///
/// A call with a wrong length, rank or buffer gives
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) and does nothing, so the peers go on
/// waiting for it. A peer that died, aborted or left too early gives
/// [`Remote`](crate::ErrorKind::Remote), and calls that differ between ranks give
/// [`InvalidUsage`](crate::ErrorKind::InvalidUsage). After those two, the output holds unspecified
/// values and later operations fail too. In a forked child every call fails.
///
/// Dropping the communicator destroys it. That needs no peer, and what it sent is still delivered.
pub struct Communicator {
    pub(super) inner: Arc<Comm>,
    /// On a GPU's NULL stream, ranks that are threads would queue behind each other.
    stream: Owned,
}

impl Communicator {
    /// Joins as `rank` of `ranks` on the GPU numbered `device`, and waits for the others.
    ///
    /// With no GPU, every number names the host. Ranks may share a GPU. If they also share a
    /// process, it needs a hardware queue for each of their communicators and one for copies, or
    /// they can deadlock: raise `GPU_MAX_HW_QUEUES` or `CUDA_DEVICE_MAX_CONNECTIONS`.
    ///
    /// If a wrong argument or variable fails the call, the other ranks fail with that cause too,
    /// unless it is made again within 3 s.
    ///
    /// ```
    /// # use oxccl::{Communicator, ErrorKind, UniqueId};
    /// let id = UniqueId::new()?;
    /// let peer = std::thread::spawn(move || Communicator::new(id, 0, 2, 0));
    /// assert!(Communicator::new(id, 2, 2, 0).is_err());
    /// let error = peer.join().unwrap().unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Remote);
    /// assert!(error.to_string().contains("rank 2 is out of range"));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn new(id: UniqueId, rank: usize, ranks: usize, device: usize) -> Result<Self> {
        let out_of_range = |_| Error::argument("the rank, rank count or device is far too large");
        let rank = i64::try_from(rank);
        let prepare = || {
            let device = device.try_into().map_err(out_of_range)?;
            let (rank, ranks) =
                (rank.map_err(out_of_range)?, ranks.try_into().map_err(out_of_range)?);
            Comm::new(Init::new(Some(device), CommConfig::default())?, rank, ranks)
        };
        let inner = prepare().inspect_err(|error| {
            control::report_refusal(&id.bootstrap, rank.unwrap_or(i64::MAX), error);
        })?;
        // Made before any peer's kernel can be waiting for this rank. If that fails the rank still
        // joins, so that the peers hear of it.
        let stream = inner.init.device().and_then(new_stream);
        run_blocking(&inner, || Ok(inner.join(id.bootstrap)))?;
        Ok(Self { inner, stream: stream? })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.inner.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.inner.ranks
    }

    /// Collective: the ranks of each `color` form a new communicator, ordered by `key` and then by
    /// their rank here. A rank without a colour gets none.
    pub fn split(&mut self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        let stream = new_stream(self.device()?.clone());
        let (sender, receiver) = mpsc::channel();
        let publish = Box::new(move |child| sender.send(child).map_err(Error::internal));
        run_blocking(&self.inner, || {
            self.inner.split(color, key, NewComm { config: None, publish })
        })?;
        receiver.try_recv().ok().map(|inner| Ok(Self { inner, stream: stream? })).transpose()
    }

    /// A handle by which another thread can abort this communicator.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.inner))
    }

    /// The device, if this process may use it.
    pub(super) fn device(&self) -> Result<&Arc<dyn Device>> {
        if self.inner.is_ours() { Ok(&self.stream.device) } else { Err(inherited("communicator")) }
    }

    /// Launches together the operations that `add` makes, and waits for their kernels.
    pub(super) fn run(
        &mut self,
        add: impl FnOnce(&Arc<Comm>, &dyn Device, Stream) -> Result<()>,
    ) -> Result<()> {
        let (device, stream) = (&**self.device()?, Stream(self.stream.address() as usize));
        let mut in_flight = InFlight { comm: &self.inner, stream, has_ended: false };
        let launched = group::run_separately(|| add(&self.inner, device, stream));
        let flushed = self.inner.flush();
        in_flight.has_ended = flushed.is_ok();
        launched.and(flushed).map_err(|error| self.inner.blame(error))
    }
}

/// Kernels that may be running. A failure or a panic must not return their buffers to the caller.
struct InFlight<'a> {
    comm: &'a Comm,
    stream: Stream,
    has_ended: bool,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.comm.halt(self.stream);
        }
    }
}

/// The host has no streams, and takes NULL.
fn new_stream(device: Arc<dyn Device>) -> Result<Owned> {
    let stream = device.streams().map(|streams| streams.stream()).transpose()?;
    Ok(Owned::new(device, stream))
}

/// Runs a call that needs the peers, and waits for its end even if `NCCL_COMM_BLOCKING` is 0.
fn run_blocking(comm: &Comm, call: impl FnOnce() -> Result<HostCall>) -> Result<()> {
    if group::run_separately(|| group::defer(call()?).map(drop))? == Progress::Done {
        return Ok(());
    }
    while comm.is_in_progress() {
        std::thread::sleep(Duration::from_millis(1));
    }
    comm.late_failure()
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.inner.is_ours() {
            // A failure has been printed, and a drop cannot return it.
            let _ = self.inner.destroy();
        } else {
            // The rank's state is in shared memory, so a drop would end the parent's rank.
            std::mem::forget(self.inner.clone());
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}

/// Aborts a [`Communicator`] from any thread.
///
/// ```
/// # use oxccl::{Buffer, Communicator, Op, UniqueId};
/// # let mut comm = Communicator::new(UniqueId::new()?, 0, 1, 0)?;
/// # let mut buffer = Buffer::<f32>::zeroed(&comm, 1)?;
/// let handle = comm.abort_handle();
/// std::thread::spawn(move || handle.abort()).join().unwrap();
/// assert!(comm.all_reduce_in_place(&mut buffer, Op::Sum).is_err());
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct AbortHandle(Weak<Comm>);

impl AbortHandle {
    /// Fails the call in progress, all later ones, and those of peers that need this rank.
    ///
    /// It waits for nothing. After the communicator's drop, or in a forked child, it does nothing.
    pub fn abort(&self) {
        if let Some(comm) = self.0.upgrade().filter(|comm| comm.is_ours()) {
            comm.abort();
        }
    }
}
