//! Starts rank processes on this host, and leaves none behind.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::hub::DIED;
use super::{Hub, Report, Seat};
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(2);

/// Rank processes that this one started. Dropping it kills and reaps those still running.
#[derive(Default)]
pub struct Processes(Vec<(usize, Child)>);

impl Processes {
    /// Starts the current executable in `seat`. It is killed if the calling thread ends.
    pub fn spawn(&mut self, seat: &Seat, configure: impl FnOnce(&mut Command)) -> Result<()> {
        let failed =
            |error| Error::Rank { rank: seat.rank, reason: format!("cannot be started: {error}") };
        let mut command = Command::new(env::current_exe().map_err(failed)?);
        seat.pass_to(&mut command);
        configure(command.stdin(Stdio::null()));
        // SAFETY: the closure makes one system call and allocates nothing, as it must after a fork.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        self.0.push((seat.rank, command.spawn().map_err(failed)?));
        Ok(())
    }

    /// [`Hub::serve`], also watching these processes, which tells how a rank died and catches one
    /// that ends before it joins.
    pub fn serve(
        &mut self,
        hub: &Hub,
        job: &str,
        size: usize,
        patience: Duration,
        mut observe: impl FnMut(Option<Report>) -> Result<()>,
    ) -> Result<()> {
        // A rank's last words may still be on their way when it has exited, and they say more.
        const LAST_WORDS: Duration = Duration::from_millis(500);
        let mut first_failure = None;
        let outcome = hub.serve(job, size, patience, |report| {
            if let Err(error) = self.all_succeeded() {
                let (error, seen) = first_failure.get_or_insert((error, Instant::now()));
                if seen.elapsed() > LAST_WORDS {
                    return Err(error.clone());
                }
            }
            observe(report)
        });
        outcome.map_err(|error| match error {
            Error::Rank { rank, reason } if reason == DIED => self.cause_of_death(rank),
            other => other,
        })
    }

    /// Waits for every process to exit with success, for as long as `keep_waiting` allows.
    pub fn wait_while(&mut self, mut keep_waiting: impl FnMut() -> Result<()>) -> Result<()> {
        while !self.all_succeeded()? {
            keep_waiting()?;
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Gives every process up to `patience` to exit by itself, with any status.
    pub fn let_exit(&mut self, patience: Duration) {
        let start = Instant::now();
        for (_, child) in &mut self.0 {
            while matches!(child.try_wait(), Ok(None)) && start.elapsed() < patience {
                thread::sleep(POLL);
            }
        }
    }

    /// Waits for every process, and gives the status of the first that did not succeed.
    pub fn wait_for_failure(&mut self) -> io::Result<Option<ExitStatus>> {
        let statuses: io::Result<Vec<_>> =
            self.0.iter_mut().map(|(_, child)| child.wait()).collect();
        Ok(statuses?.into_iter().find(|status| !status.success()))
    }

    /// False while some are running, and an error once one has failed.
    fn all_succeeded(&mut self) -> Result<bool> {
        let mut all = true;
        for (rank, child) in &mut self.0 {
            match child.try_wait() {
                Ok(None) => all = false,
                Ok(Some(status)) if status.success() => {}
                Ok(Some(status)) => return Err(died(*rank, status)),
                Err(error) => return Err(Error::Job(format!("cannot watch rank {rank}: {error}"))),
            }
        }
        Ok(all)
    }

    fn cause_of_death(&mut self, rank: usize) -> Error {
        // A process closes its sockets a little before it can be reaped.
        const TEARDOWN: Duration = Duration::from_secs(5);
        let start = Instant::now();
        if let Some((_, child)) = self.0.iter_mut().find(|(own, _)| *own == rank) {
            while start.elapsed() < TEARDOWN {
                if let Ok(Some(status)) = child.try_wait() {
                    return died(rank, status);
                }
                thread::sleep(POLL);
            }
        }
        Error::Rank { rank, reason: DIED.into() }
    }
}

fn died(rank: usize, status: ExitStatus) -> Error {
    Error::Rank { rank, reason: format!("{DIED} with {status}") }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}
