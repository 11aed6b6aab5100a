//! Collective calls that wait for the peers on the host, such as an init or a split.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::communicator::Comm;
use crate::error::{Error, ErrorKind, Result};
use crate::{health, os};

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// A non-blocking communicator goes on with it in the background.
    Started,
}

/// Its second argument is the call's number, or an error if the call was given up and must
/// only record that.
type HostCallBody = Box<dyn FnOnce(&Arc<Comm>, Result<u64>) -> Result<()> + Send>;

pub struct HostCall {
    pub comm: Arc<Comm>,
    in_background: bool,
    /// Counts the calls in which all ranks take part, so that the ranks can match them up.
    number: Option<u64>,
    relinks: bool,
    body: HostCallBody,
}

impl HostCall {
    pub fn new(
        comm: &Arc<Comm>,
        in_background: bool,
        body: impl FnOnce(&Arc<Comm>, Result<u64>) -> Result<()> + Send + 'static,
    ) -> Self {
        let (comm, body) = (comm.clone(), Box::new(body));
        Self { comm, in_background, number: Some(0), relinks: false, body }
    }

    /// For a call that not all of the communicator's ranks run.
    pub fn unnumbered(self) -> Self {
        Self { number: None, ..self }
    }

    /// For a call that replaces the communicator's links, which only one call at a time can do.
    pub fn relinking(self) -> Self {
        Self { relinks: true, ..self }
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        self.relinks && other.relinks && Arc::ptr_eq(&self.comm, &other.comm)
    }

    fn run(self, allowed: Result<()>) -> Result<()> {
        let Self { comm, body, number, .. } = self;
        let health = comm.engine().ok().map(|engine| &engine.health);
        let _attendance = health.map(|health| health.enter_host_call());
        body(&comm, allowed.map(|()| number.unwrap_or(0))).map_err(|error| {
            let error = health.into_iter().fold(error, |error, it| it.explain_host_call(error));
            health::report(comm.blame(error))
        })
    }

    /// Returns the error as it was reported.
    pub fn give_up(self, error: &Error) -> Error {
        self.run(Err(error.clone())).err().unwrap_or_else(|| error.clone())
    }

    /// If there is no thread to be had, the call is given up.
    fn spawn(self) -> Result<JoinHandle<Result<()>>> {
        let (sender, receiver) = mpsc::channel::<Self>();
        let work = move || {
            let call = receiver.recv().map_err(Error::internal)?;
            if !call.in_background {
                return call.run(Ok(()));
            }
            let comm = call.comm.clone();
            if let Err(error) = call.run(Ok(())) {
                let _ = comm.late_failure.set(error);
            }
            comm.in_progress.fetch_sub(1, Release);
            Ok(())
        };
        match os::spawn("job", work) {
            Ok(thread) => {
                self.comm.in_progress.fetch_add(self.in_background.into(), Relaxed);
                sender.send(self).map(|()| thread).map_err(Error::internal)
            }
            Err(error) => self.run(Err(error.clone())).and(Err(error)),
        }
    }
}

/// The calls may wait for each other, so each has a thread; the caller's takes one of them.
pub fn run(mut calls: Vec<HostCall>) -> Result<Progress> {
    // Only now, since a call that was given up on one rank must not use a number up.
    for call in &mut calls {
        call.number = call.number.map(|_| call.comm.host_calls.fetch_add(1, Relaxed));
    }
    let own = calls.pop_if(|call| !call.in_background);
    let threads: Vec<_> = calls
        .into_iter()
        .map(|call| (call.comm.clone(), call.in_background, call.spawn()))
        .collect();
    if let Some(error) = threads.iter().find_map(|thread| thread.2.as_ref().err()) {
        // The others would wait for the call that never ran.
        threads.iter().for_each(|thread| thread.0.abort());
        own.into_iter().for_each(|call| _ = call.give_up(error));
        return Err(error.clone());
    }
    let mut outcomes = Vec::from_iter(own.map(|call| call.run(Ok(()))));
    let mut progress = Progress::Done;
    for (_, in_background, thread) in threads {
        if in_background {
            progress = Progress::Started;
        } else {
            let panicked = |_| Err(Error::internal("a host call panicked"));
            outcomes.push(thread?.join().unwrap_or_else(panicked));
        }
    }
    // A remote error is only the echo of another call's.
    let errors = outcomes.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| error.kind() == ErrorKind::Remote).map_or(Ok(progress), Err)
}
