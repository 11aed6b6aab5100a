//! Exchanges among all threads of all workers. A process's first thread speaks for the others.

use std::iter::once;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use oxccl_harness::job::Job;
use oxccl_harness::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const FAILURE_POLL: Duration = Duration::from_millis(50);

/// Some threads' values, encoded.
type Values = Vec<Vec<u8>>;

/// One thread's end.
pub struct Peers<'a> {
    pub job: &'a Job,
    pub thread: usize,
    /// The first thread has one to each other thread, and those have one to the first.
    links: Vec<(Sender<Values>, Receiver<Values>)>,
}

impl<'a> Peers<'a> {
    pub fn for_threads(job: &'a Job, threads: usize) -> Vec<Self> {
        let mut links = Vec::new();
        let others = Vec::from_iter((1..threads).map(|thread| {
            let (to_first, to_other) = (channel(), channel());
            links.push((to_other.0, to_first.1));
            Self { job, thread, links: vec![(to_first.0, to_other.1)] }
        }));
        once(Self { job, thread: 0, links }).chain(others).collect()
    }

    /// Whether this is the thread of rank 0.
    pub fn is_first(&self) -> bool {
        (self.job.rank(), self.thread) == (0, 0)
    }

    pub fn has_other_threads(&self) -> bool {
        !self.links.is_empty()
    }

    /// Every thread's `values`, one after another in the order of their ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, values: &[T]) -> Result<Vec<T>> {
        let garbled = |error| Error::Job(format!("ranks cannot exchange a value: {error}"));
        let mut all = vec![postcard::to_stdvec(values).map_err(garbled)?];
        if self.thread > 0 {
            let (sender, receiver) = &self.links[0];
            _ = sender.send(all);
            all = self.receive(receiver)?;
        } else {
            for (_, receiver) in &self.links {
                all.extend(self.receive(receiver)?);
            }
            all = self.job.all_gather(&all)?.concat();
            self.links.iter().for_each(|(sender, _)| _ = sender.send(all.clone()));
        }
        let mut values = Vec::new();
        for bytes in &all {
            values.extend(postcard::from_bytes::<Vec<T>>(bytes).map_err(garbled)?);
        }
        Ok(values)
    }

    pub fn barrier(&self) -> Result<()> {
        self.all_gather::<()>(&[]).map(drop)
    }

    fn receive(&self, receiver: &Receiver<Values>) -> Result<Values> {
        loop {
            match receiver.recv_timeout(FAILURE_POLL) {
                Ok(values) => return Ok(values),
                Err(RecvTimeoutError::Timeout) => self.job.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return self.job.check().and(Err(Error::Job("a thread ended early".into())));
                }
            }
        }
    }
}
