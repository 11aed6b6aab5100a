//! Starts, watches, signals and reaps the rank processes of this host, for every suite and command.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::error::{Error, Result};

const RANK_VARIABLE: &str = "HARNESS_RANK";
const POLL: Duration = Duration::from_millis(2);

/// The rank that a [`Launcher`] started this process as, if one did.
pub fn own_rank() -> Option<usize> {
    env::var(RANK_VARIABLE).ok()?.parse().ok()
}

/// Rank processes that this one started. Dropping it kills and reaps those still running.
#[derive(Default)]
pub struct Launcher(Vec<Process>);

struct Process {
    rank: usize,
    child: Child,
    is_reaped: bool,
}

impl Launcher {
    /// Starts the current executable as `rank`. It is killed if the calling thread ends.
    pub fn spawn(&mut self, rank: usize, configure: impl FnOnce(&mut Command)) -> Result<()> {
        let failed = |error| Error::Rank { rank, reason: format!("cannot be started: {error}") };
        let mut command = Command::new(env::current_exe().map_err(failed)?);
        configure(command.stdin(Stdio::null()));
        // Set last, since `configure` may clear the environment.
        command.env(RANK_VARIABLE, rank.to_string());
        // SAFETY: the closure makes one system call and allocates nothing, as it must after a fork.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        self.0.push(Process { rank, child: command.spawn().map_err(failed)?, is_reaped: false });
        Ok(())
    }

    pub fn pid(&self, rank: usize) -> Result<u32> {
        Ok(self.0[self.index(rank)?].child.id())
    }

    pub fn signal(&self, rank: usize, signal: Signal) -> Result<()> {
        let failed = |why| Error::Rank { rank, reason: format!("cannot be signalled: {why}") };
        let process = &self.0[self.index(rank)?];
        // The pid may be another process's by now.
        if process.is_reaped {
            return Err(failed("it has ended".into()));
        }
        kill_process(Pid::from_child(&process.child), signal).map_err(|why| failed(why.to_string()))
    }

    /// How the rank ended, or `None` if it still runs after `patience`. No other rank is reaped.
    pub fn wait_for(&mut self, rank: usize, patience: Duration) -> Result<Option<ExitStatus>> {
        let index = self.index(rank)?;
        self.0[index].wait(patience)
    }

    /// False while some ranks are running, and an error once one has failed.
    pub fn all_succeeded(&mut self) -> Result<bool> {
        let mut all = true;
        for process in &mut self.0 {
            match process.wait(Duration::ZERO)? {
                None => all = false,
                Some(status) if status.success() => {}
                Some(status) => return Err(Error::died(process.rank, status)),
            }
        }
        Ok(all)
    }

    /// Waits for every rank to exit with success, for as long as `keep_waiting` allows.
    pub fn wait_while(&mut self, mut keep_waiting: impl FnMut() -> Result<()>) -> Result<()> {
        while !self.all_succeeded()? {
            keep_waiting()?;
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Gives the ranks `patience` in all to exit by themselves, with any status.
    pub fn let_exit(&mut self, patience: Duration) {
        let start = Instant::now();
        for process in &mut self.0 {
            _ = process.wait(patience.saturating_sub(start.elapsed()));
        }
    }

    /// Sleeps until every rank has ended, and gives the status of the first that did not succeed.
    pub fn wait_for_failure(mut self) -> io::Result<Option<ExitStatus>> {
        let statuses: io::Result<Vec<_>> =
            self.0.iter_mut().map(|process| process.child.wait()).collect();
        Ok(statuses?.into_iter().find(|status| !status.success()))
    }

    fn index(&self, rank: usize) -> Result<usize> {
        let index = self.0.iter().position(|process| process.rank == rank);
        index.ok_or_else(|| Error::Rank { rank, reason: "was not started here".into() })
    }
}

impl Process {
    fn wait(&mut self, patience: Duration) -> Result<Option<ExitStatus>> {
        let (rank, start) = (self.rank, Instant::now());
        let failed = |error| Error::Job(format!("cannot watch rank {rank}: {error}"));
        loop {
            let status = self.child.try_wait().map_err(failed)?;
            self.is_reaped = status.is_some();
            if self.is_reaped || start.elapsed() >= patience {
                return Ok(status);
            }
            thread::sleep(POLL);
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|process| _ = process.child.kill());
        self.0.iter_mut().for_each(|process| _ = process.child.wait());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::path::Path;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn ranks_know_their_number_and_end_by_exit_signal_or_drop() {
        match own_rank() {
            Some(7) => std::process::exit(7),
            Some(_) => return thread::sleep(LONG),
            None => {}
        }
        let (mut launcher, test) = (Launcher::default(), thread::current());
        for rank in 7..10 {
            let configure = |command: &mut Command| {
                command.env_clear().args(["--exact", test.name().unwrap()]).stdout(Stdio::null());
            };
            launcher.spawn(rank, configure).unwrap();
        }
        assert_eq!(launcher.wait_for(7, LONG).unwrap().unwrap().code(), Some(7));
        let refused = launcher.signal(7, Signal::CONT).unwrap_err();
        assert_eq!(refused.to_string(), "rank 7 cannot be signalled: it has ended");
        assert_eq!(launcher.pid(0).unwrap_err().to_string(), "rank 0 was not started here");

        launcher.signal(8, Signal::KILL).unwrap();
        assert_eq!(launcher.wait_for(8, LONG).unwrap().unwrap().signal(), Some(9));

        assert_eq!(launcher.wait_for(9, Duration::ZERO), Ok(None));
        let (entry, start) = (format!("/proc/{}", launcher.pid(9).unwrap()), Instant::now());
        drop(launcher);
        assert!(!Path::new(&entry).exists() && start.elapsed() < LONG / 2);
    }
}
