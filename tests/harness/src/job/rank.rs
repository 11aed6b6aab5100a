//! A rank's end of the control plane.

use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use super::address;
use super::spec::JobSpec;
use super::wire::{self, Hello, ToCoordinator, ToRank};
use crate::api::{Api, UniqueId};
use crate::error::{Error, Result};

/// The sending rank, and its value.
type Forwarded = (usize, Vec<u8>);

/// This process's membership of a job. Dropping it without [`Job::finish`] fails the job.
pub struct Job {
    rank: usize,
    size: usize,
    sender: Mutex<Socket>,
    gathered: Mutex<mpsc::Receiver<Vec<Vec<u8>>>>,
    forwarded: Mutex<mpsc::Receiver<Forwarded>>,
    failure: Arc<OnceLock<Error>>,
    finished: Arc<AtomicBool>,
}

impl Job {
    /// Joins the job that this process was started for, if any.
    pub fn inherited() -> Result<Option<Self>> {
        JobSpec::inherited()?.map(|(spec, rank)| Self::join(spec, rank, Duration::ZERO)).transpose()
    }

    /// Connects to the coordinator, trying for `patience` in case it is not listening yet.
    pub fn join(spec: JobSpec, rank: usize, patience: Duration) -> Result<Self> {
        let JobSpec { size, address, name } = spec;
        let unreachable =
            |error| Error::Job(format!("rank {rank} cannot reach {address}: {error}"));
        let socket = address::connect(&address, patience).map_err(unreachable)?;
        wire::send(&socket, &Hello { job: name, rank, size }).map_err(unreachable)?;

        let incoming = socket.try_clone().map_err(unreachable)?;
        let (deliver, gathered) = mpsc::channel();
        let (forward, forwarded) = mpsc::channel();
        let failure = Arc::new(OnceLock::new());
        let shared_failure = failure.clone();
        let listen = move || {
            _ = shared_failure.set(relay(&incoming, &deliver, &forward));
        };
        thread::Builder::new().spawn(listen).map_err(unreachable)?;
        Ok(Self {
            rank,
            size,
            sender: Mutex::new(socket),
            gathered: Mutex::new(gathered),
            forwarded: Mutex::new(forwarded),
            failure,
            finished: Arc::default(),
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Every rank's value, in rank order. The encoding is postcard, so `flatten`, `untagged` and
    /// skipped fields do not survive.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let gathered = self.gathered.lock().unwrap_or_else(PoisonError::into_inner);
        self.send(&ToCoordinator::Contribute(wire::encode(value)?))?;
        let values = gathered.recv().map_err(|_| self.failure.wait().clone())?;
        values.iter().map(|bytes| wire::decode(bytes)).collect()
    }

    pub fn barrier(&self) -> Result<()> {
        self.all_gather(&()).map(drop)
    }

    /// Sends a value to one rank, which a barrier must have shown to be there.
    pub fn send_to(&self, to: usize, value: &impl Serialize) -> Result<()> {
        self.send(&ToCoordinator::Forward { to, bytes: wire::encode(value)? })
    }

    /// The next value that was sent to this rank, and its sender. `None` after `patience`.
    pub fn receive<T: DeserializeOwned>(&self, patience: Duration) -> Result<Option<(usize, T)>> {
        let forwarded = self.forwarded.lock().unwrap_or_else(PoisonError::into_inner);
        match forwarded.recv_timeout(patience) {
            Ok((from, bytes)) => Ok(Some((from, wire::decode(&bytes)?))),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(None),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(self.failure.wait().clone()),
        }
    }

    /// A new communicator id, made by rank 0 and given to all.
    pub fn unique_id(&self, api: &Api) -> Result<UniqueId> {
        let mine = if self.rank() == 0 { api.unique_id()?.0.to_vec() } else { Vec::new() };
        let bytes = self.all_gather(&mine)?.into_iter().next().and_then(|id| id.try_into().ok());
        bytes.map(UniqueId).ok_or_else(|| Error::Job("rank 0 sent no communicator id".into()))
    }

    /// Sends a value to the process that runs the coordinator.
    pub fn report(&self, value: &impl Serialize) -> Result<()> {
        self.send(&ToCoordinator::Report(wire::encode(value)?))
    }

    /// Calls `handler` on another thread once the job fails, so that a rank that is stuck in the
    /// library can still end. It is not called after [`Self::finish`].
    pub fn on_failure(&self, handler: impl FnOnce(&Error) + Send + 'static) -> Result<()> {
        let (failure, finished) = (self.failure.clone(), self.finished.clone());
        let watcher = thread::Builder::new().spawn(move || {
            let error = failure.wait();
            if !finished.load(Ordering::SeqCst) {
                handler(error);
            }
        });
        watcher.map(drop).map_err(|error| Error::Job(format!("cannot start a thread: {error}")))
    }

    /// An error once the job has failed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Waits for the job to fail, and gives the first cause that the coordinator saw.
    pub fn await_failure(&self) -> &Error {
        self.failure.wait()
    }

    /// Fails the whole job, giving the coordinator and the other ranks the reason.
    pub fn fail(&self, reason: impl fmt::Display) {
        _ = self.send(&ToCoordinator::Fail(reason.to_string()));
    }

    /// Leaves the job in good order.
    pub fn finish(self) -> Result<()> {
        self.finished.store(true, Ordering::SeqCst);
        self.send(&ToCoordinator::Finish)
    }

    fn send(&self, message: &ToCoordinator) -> Result<()> {
        let socket = self.sender.lock().unwrap_or_else(PoisonError::into_inner);
        // The listening thread sees the same broken connection, and may have read why it broke.
        wire::send(&socket, message).map_err(|_| {
            _ = socket.shutdown(Shutdown::Write);
            self.failure.wait().clone()
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let socket = self.sender.get_mut().unwrap_or_else(PoisonError::into_inner);
        _ = socket.shutdown(Shutdown::Write);
    }
}

/// Passes on each round's values until the job fails, and returns why it did.
fn relay(
    socket: &Socket,
    deliver: &mpsc::Sender<Vec<Vec<u8>>>,
    forward: &mpsc::Sender<Forwarded>,
) -> Error {
    loop {
        match wire::receive(socket) {
            Ok(ToRank::Gathered(values)) => _ = deliver.send(values),
            Ok(ToRank::Forwarded { from, bytes }) => _ = forward.send((from, bytes)),
            Ok(ToRank::Failed { rank: Some(rank), reason }) => return Error::Rank { rank, reason },
            Ok(ToRank::Failed { rank: None, reason }) => return Error::Job(reason),
            Err(_) => return Error::Job("the process that leads the job has gone".into()),
        }
    }
}
