//! One rank of a run. The victim sets a timer that kills or stops it, which is exact however busy
//! the test's own process is.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, mem, process, ptr};

use anyhow::{Result, ensure};
use oxccl_harness::api::UniqueId;
use oxccl_harness::launcher;
use serde::{Deserialize, Serialize};

use super::plan::{Ending, Fault, Plan, Step};
use crate::rank::{API, Comm, Op, Workspace, library_error, pause};

pub const RUN_VARIABLE: &str = "OXCCL_TEST_RUN";

#[derive(Serialize, Deserialize)]
pub struct RunSpec {
    pub seed: u64,
    pub folder: PathBuf,
}

/// An error of the library's, which a rank leaves in a file before it ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankError {
    pub step: usize,
    pub code: i32,
    pub message: String,
}

impl RankError {
    fn path(folder: &Path, rank: usize) -> PathBuf {
        folder.join(format!("error-{rank}"))
    }

    pub fn all_of(folder: &Path, rank: usize) -> Vec<Self> {
        let text = fs::read_to_string(Self::path(folder, rank)).unwrap_or_default();
        text.lines().map(|line| serde_json::from_str(line).expect("a rank's error")).collect()
    }
}

/// The last step that the rank began, or -1.
pub fn step_of(folder: &Path, rank: usize) -> i64 {
    fs::metadata(folder.join(format!("progress-{rank}"))).map_or(0, |file| file.len() as i64) - 1
}

pub fn work_if_asked() -> Result<()> {
    let (Ok(spec), Some(rank)) = (env::var(RUN_VARIABLE), launcher::own_rank()) else {
        return Ok(());
    };
    let RunSpec { seed, folder } = serde_json::from_str(&spec)?;
    let (plan, workspace) = (Plan::of(seed), Workspace::new(rank)?);
    let mut worker =
        Worker { rank, id: share_id(&folder, rank)?, workspace, comms: Vec::new(), plan };
    let outcome = worker.run_steps(&folder).inspect_err(|error| eprintln!("{error:#}"));
    process::exit(outcome.is_err().into())
}

fn share_id(folder: &Path, rank: usize) -> Result<UniqueId> {
    let (draft, path) = (folder.join("draft"), folder.join("id"));
    if rank == 0 {
        fs::write(&draft, API.unique_id()?.0)?;
        fs::rename(draft, &path)?;
    }
    API.version()?;
    while !path.exists() {
        pause(1);
    }
    Ok(UniqueId(fs::read(path)?[..].try_into()?))
}

struct Worker {
    plan: Plan,
    rank: usize,
    id: UniqueId,
    workspace: Workspace,
    /// The whole job's, and then that of a split in progress.
    comms: Vec<Comm>,
}

impl Worker {
    fn run_steps(&mut self, folder: &Path) -> Result<()> {
        let mut progress = fs::File::create(folder.join(format!("progress-{}", self.rank)))?;
        for index in 0..self.plan.steps.len() {
            progress.write_all(b".")?;
            let Err(error) = self.run_step(index) else { continue };
            self.note(folder, index, error)?;
            // No call on the parent has failed after a split, so its destroy may find a loss too.
            return match (self.end(), self.plan.steps[index]) {
                (Err(error), Step::Split(_)) => self.note(folder, index, error),
                (outcome, _) => outcome,
            };
        }
        Ok(())
    }

    /// Leaves an error of the library's for the test to judge. Any other is returned.
    fn note(&self, folder: &Path, step: usize, error: anyhow::Error) -> Result<()> {
        let Some((code, message)) = library_error(&error) else { return Err(error) };
        let line =
            serde_json::to_string(&RankError { step, code: code.0, message: message.into() })?;
        let path = RankError::path(folder, self.rank);
        let mut file = fs::OpenOptions::new().create(true).append(true).open(path)?;
        Ok(file.write_all((line + "\n").as_bytes())?)
    }

    fn run_step(&mut self, index: usize) -> Result<()> {
        let step = self.plan.steps[index];
        if let Step::Run(op) = step {
            self.workspace.prepare(self.comms[0], op, index)?;
        }
        if (self.rank, index) == (self.plan.victim, self.plan.step) {
            let signal = if self.plan.fault == Fault::Kill { libc::SIGKILL } else { libc::SIGSTOP };
            raise_after(self.plan.delay, signal)?;
        }
        match step {
            Step::Init => self.comms.push(Comm::join(self.id, self.rank, self.plan.ranks())?),
            Step::Run(op) => {
                self.workspace.enqueue(self.comms[0], op)?;
                self.workspace.finish(self.comms[0], op)?;
            }
            Step::Split(size) => {
                let child = self.comms[0].split(size)?;
                self.comms.push(child);
                self.workspace.run(child, Op::AllReduce(3000), index)?;
                self.comms.pop();
                child.destroy()?;
            }
            Step::Fork { rank, lingers } if rank == self.rank => fork(lingers)?,
            Step::Fork { .. } => {}
            Step::End => self.end()?,
        }
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        self.comms.drain(..).try_for_each(|comm| match self.plan.endings[self.rank] {
            Ending::Destroy => comm.destroy(),
            Ending::Abort => comm.abort(),
            Ending::Exit => Ok(()),
        })
    }
}

fn raise_after(delay: Duration, signal: i32) -> Result<()> {
    // SAFETY: both structs are valid when zeroed, and the pointers outlive their calls.
    let is_set = unsafe {
        let (mut event, mut when): (libc::sigevent, libc::itimerspec) = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        when.it_value.tv_nsec = delay.subsec_nanos().into();
        let mut timer = ptr::null_mut();
        libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0
            && libc::timer_settime(timer, 0, &when, ptr::null_mut()) == 0
    };
    ensure!(is_set, "cannot set a timer: {}", io::Error::last_os_error());
    Ok(())
}

/// A child that lingers does so until the test closes its stdin.
fn fork(lingers: bool) -> Result<()> {
    // SAFETY: the child takes no lock of ours. Its exit handlers are among what is tested.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
        match (child, lingers) {
            (0, true) => {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
                libc::_exit(0)
            }
            // A GPU runtime does not survive a fork.
            (0, false) if crate::rank::RUNTIME.is_gpu() => libc::_exit(0),
            (0, false) => libc::exit(0),
            (_, true) => {}
            (_, false) => _ = libc::waitpid(child, &mut status, 0),
        }
        ensure!(status == 0, "a forked child ended with the wait status {status:#x}");
    }
    Ok(())
}
