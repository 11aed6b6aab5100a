//! The process that ranks connect to: it relays their all-gathers and notices their deaths.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::de::DeserializeOwned;
use socket2::Socket;

use super::address;
use super::spec::JobSpec;
use super::wire::{self, Hello, ToCoordinator, ToRank};
use crate::error::{Error, Result};
use crate::launcher::Launcher;

const POLL: Duration = Duration::from_millis(10);
/// How long a client may take to say who it is.
const HELLO_PATIENCE: Duration = Duration::from_secs(10);
/// A rank's last message may arrive this long after its exit, and says more than its status.
const LAST_MESSAGE_DELAY: Duration = Duration::from_millis(500);
/// A process closes its sockets a little before it can be reaped.
const REAPING_DELAY: Duration = Duration::from_secs(5);
/// The reason given for a rank whose connection closed with no message.
const DIED: &str = "died";

/// A value that a rank sent with [`super::Job::report`].
pub struct Report {
    pub rank: usize,
    bytes: Vec<u8>,
}

impl Report {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        wire::decode(&self.bytes)
    }
}

/// A listening socket that serves one job at a time.
pub struct Coordinator {
    listener: Socket,
    address: String,
}

/// A rank and what it said; `None` when its connection closed.
type Incoming = (usize, Option<ToCoordinator>);

struct Member {
    socket: Socket,
    contributions: VecDeque<Vec<u8>>,
    finished: bool,
}

/// The ranks of one job, by rank.
struct Members(Vec<Option<Member>>);

impl Coordinator {
    /// Listens where ranks will look: `host:port`, or `@name` for an abstract Unix socket.
    pub fn at(address: &str) -> Result<Self> {
        let failed = |error| Error::Job(format!("cannot listen at {address}: {error}"));
        let listener = address::listen(address).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        Ok(Self { listener, address: address.to_owned() })
    }

    /// Listens at a fresh address that only this host can reach.
    pub fn local() -> Result<Self> {
        Self::at(&format!("@oxccl-job-{}-{:016x}", std::process::id(), fastrand::u64(..)))
    }

    /// Describes a job that will meet here.
    pub fn job(&self, name: &str, size: usize) -> JobSpec {
        JobSpec { size, address: self.address.clone(), name: name.into() }
    }

    /// Serves the ranks of `job` until all have finished or one has failed. They must join within
    /// `patience`. `observe` gets each report, and `None` at short intervals; its error fails the
    /// job. Watching `launcher` tells how a rank died, and catches one that ends before it joins.
    pub fn serve(
        &self,
        job: &JobSpec,
        launcher: &mut Launcher,
        patience: Duration,
        mut observe: impl FnMut(Option<Report>) -> Result<()>,
    ) -> Result<()> {
        let mut members = Members((0..job.size).map(|_| None).collect());
        let mut first_failure = None;
        let outcome = self.relay(&job.name, patience, &mut members, &mut |report| {
            if let Err(error) = launcher.all_succeeded() {
                let (error, seen) = first_failure.get_or_insert((error, Instant::now()));
                if seen.elapsed() > LAST_MESSAGE_DELAY {
                    return Err(error.clone());
                }
            }
            observe(report)
        });
        if let Err(error) = &outcome {
            members.tell(&match error {
                Error::Rank { rank, reason } => {
                    ToRank::Failed { rank: Some(*rank), reason: reason.clone() }
                }
                other => ToRank::Failed { rank: None, reason: other.to_string() },
            });
        }
        for member in members.0.iter().flatten() {
            _ = member.socket.shutdown(Shutdown::Both);
        }
        if let Err(Error::Rank { rank, reason }) = &outcome
            && reason == DIED
            && let Ok(Some(status)) = launcher.wait_for(*rank, REAPING_DELAY)
        {
            return Err(Error::died(*rank, status));
        }
        outcome
    }

    fn relay(
        &self,
        job: &str,
        patience: Duration,
        members: &mut Members,
        observe: &mut impl FnMut(Option<Report>) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let (deliver, incoming) = mpsc::channel();
        while !members.all_finished() {
            // Once the job is full, whoever connects waits in the backlog for the next one.
            while let Some(absent) = members.0.iter().position(Option::is_none) {
                match self.listener.accept() {
                    Ok((socket, _)) => members.admit(socket, job, &deliver)?,
                    Err(_) if start.elapsed() < patience => break,
                    Err(_) => {
                        let reason = format!("did not join within {} s", patience.as_secs());
                        return Err(Error::Rank { rank: absent, reason });
                    }
                }
            }
            observe(None)?;
            let Ok((rank, message)) = incoming.recv_timeout(POLL) else { continue };
            let Some(member) = &mut members.0[rank] else { continue };
            match message {
                Some(ToCoordinator::Contribute(bytes)) => member.contributions.push_back(bytes),
                Some(ToCoordinator::Report(bytes)) => observe(Some(Report { rank, bytes }))?,
                Some(ToCoordinator::Forward { to, bytes }) => {
                    if let Some(Some(target)) = members.0.get(to) {
                        _ = wire::send(&target.socket, &ToRank::Forwarded { from: rank, bytes });
                    }
                }
                Some(ToCoordinator::Finish) => member.finished = true,
                Some(ToCoordinator::Fail(why)) => {
                    return Err(Error::Rank { rank, reason: format!("failed: {why}") });
                }
                None if member.finished => {}
                None => return Err(Error::Rank { rank, reason: DIED.into() }),
            }
            members.complete_round()?;
        }
        Ok(())
    }
}

impl Members {
    fn all_finished(&self) -> bool {
        self.0.iter().all(|member| member.as_ref().is_some_and(|member| member.finished))
    }

    fn tell(&self, message: &ToRank) {
        for member in self.0.iter().flatten() {
            // A broken connection is reported by the thread that reads it.
            _ = wire::send(&member.socket, message);
        }
    }

    /// Accepts a rank of this job, and turns any other client away.
    fn admit(&mut self, socket: Socket, job: &str, to: &mpsc::Sender<Incoming>) -> Result<()> {
        let Ok(hello) = greet(&socket) else { return Ok(()) };
        let (rank, size) = (hello.rank, self.0.len());
        let refuse = |reason: &str| {
            _ = wire::send(&socket, &ToRank::Failed { rank: None, reason: reason.into() });
        };
        if hello.job != job {
            refuse("another job meets at this address; choose another port");
            return Ok(());
        }
        let entry = match self.0.get_mut(rank) {
            Some(entry @ None) if hello.size == size => entry,
            _ => {
                let reason = if hello.size == size {
                    format!("two processes claim to be rank {rank}")
                } else {
                    format!("rank {rank} expects {} ranks, but the job has {size}", hello.size)
                };
                refuse(&reason);
                return Err(Error::Job(reason));
            }
        };
        listen(&socket, rank, to.clone())
            .map_err(|error| Error::Job(format!("cannot serve rank {rank}: {error}")))?;
        *entry = Some(Member { socket, contributions: VecDeque::new(), finished: false });
        Ok(())
    }

    /// Answers an all-gather once every rank has contributed.
    fn complete_round(&mut self) -> Result<()> {
        let waiting = self.0.iter().flatten().filter(|m| !m.contributions.is_empty()).count();
        if waiting == self.0.len() {
            let values = self.0.iter_mut().flatten().filter_map(|m| m.contributions.pop_front());
            let message = ToRank::Gathered(values.collect());
            self.tell(&message);
            return Ok(());
        }
        match self.0.iter().position(|m| m.as_ref().is_some_and(|m| m.finished)) {
            Some(rank) if waiting > 0 => {
                Err(Error::Rank { rank, reason: "finished while others wait for it".into() })
            }
            _ => Ok(()),
        }
    }
}

fn greet(socket: &Socket) -> io::Result<Hello> {
    address::disable_batching(socket)?;
    socket.set_read_timeout(Some(HELLO_PATIENCE))?;
    let hello = wire::receive(socket)?;
    socket.set_read_timeout(None)?;
    Ok(hello)
}

fn listen(socket: &Socket, rank: usize, deliver: mpsc::Sender<Incoming>) -> io::Result<()> {
    let socket = socket.try_clone()?;
    let forward = move || {
        while let Ok(message) = wire::receive(&socket) {
            _ = deliver.send((rank, Some(message)));
        }
        _ = deliver.send((rank, None));
    };
    thread::Builder::new().spawn(forward).map(drop)
}
