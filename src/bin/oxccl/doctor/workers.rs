//! Runs workers under a deadline, and keeps what they print.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl_harness::Error;
use oxccl_harness::job::{Coordinator, JobSpec};
use oxccl_harness::launcher::Launcher;
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use serde::de::DeserializeOwned;

/// How long a worker gets to stop its kernels, and then to die.
const TIME_TO_END: Duration = Duration::from_secs(3);
/// A driver in trouble may print without end.
const MOST_OUTPUT_BYTES: u64 = 1 << 20;
const MOST_MESSAGES: usize = 40;

/// Names and values to add to a worker's environment.
pub type Variables<'a> = &'a [(&'a str, &'a str)];

pub struct Workers {
    patience: Duration,
    /// The lines on the workers' stderr, each once.
    messages: Vec<String>,
    /// Those of the last job.
    pub latest: Vec<String>,
}

impl Workers {
    pub fn new(patience: Duration) -> Self {
        Self { patience, messages: Vec::new(), latest: Vec::new() }
    }

    /// The most that a step of `length` can take.
    pub fn longest(&self, length: Duration) -> Duration {
        length + self.patience + 2 * TIME_TO_END
    }

    /// Runs `size` workers of this command, which should take `length`.
    pub fn run<T: DeserializeOwned>(
        &mut self,
        size: usize,
        length: Duration,
        flags: &[&str],
        variables: Variables,
        mut receive: impl FnMut(T),
    ) -> Result<()> {
        let (coordinator, arguments) = (Coordinator::local()?, [&["doctor"], flags].concat());
        let (job, deadline) = (coordinator.job("doctor", size), deadline(length + self.patience));
        self.supervise(Some(&job), &arguments, variables, None, |launcher| {
            coordinator.serve(&job, launcher, Duration::MAX, |report| {
                report.map(|report| report.decode().map(&mut receive)).transpose()?;
                deadline()
            })?;
            launcher.wait_while(&deadline)
        })
    }

    /// Runs another subcommand. Returns how it ended and its stdout.
    pub fn run_command(
        &mut self,
        arguments: &[&str],
        variables: Variables,
    ) -> Result<(Result<()>, String)> {
        let (stdout, deadline) = (capture()?, deadline(self.patience));
        let wait = |launcher: &mut Launcher| launcher.wait_while(deadline);
        Ok((self.supervise(None, arguments, variables, Some(&stdout), wait), contents(&stdout)?))
    }

    /// Runs the ranks of `job`, or one process if there is no job.
    fn supervise(
        &mut self,
        job: Option<&JobSpec>,
        arguments: &[&str],
        variables: Variables,
        stdout: Option<&File>,
        watch: impl FnOnce(&mut Launcher) -> Result<(), Error>,
    ) -> Result<()> {
        let (stderr, mut launcher) = (capture()?, Launcher::default());
        for rank in 0..job.map_or(1, |job| job.size) {
            let out = stdout.map(File::try_clone).transpose()?.map_or(Stdio::null(), Stdio::from);
            let errors = stderr.try_clone()?;
            launcher.spawn(rank, |command| {
                if let Some(job) = job {
                    job.pass_to(command);
                }
                command.args(arguments).envs(variables.iter().copied()).stdout(out).stderr(errors);
            })?;
        }
        let outcome = watch(&mut launcher);
        launcher.let_exit(TIME_TO_END);
        kill(launcher)?;
        self.note(&contents(&stderr)?);
        Ok(outcome?)
    }

    fn note(&mut self, output: &str) {
        // The time, the host and the process would make each rank's line differ.
        let bare = |line: &str| {
            line.split_once("NCCL WARN ").map_or(line, |parts| parts.1).trim().to_owned()
        };
        self.latest = output.lines().map(bare).filter(|line| !line.is_empty()).collect();
        for line in &self.latest {
            if !self.messages.contains(line) {
                self.messages.push(line.clone());
            }
        }
    }

    pub fn into_messages(mut self) -> Vec<String> {
        if self.messages.len() > MOST_MESSAGES {
            let rest = self.messages.split_off(MOST_MESSAGES).len();
            self.messages.push(format!("and {rest} more lines"));
        }
        self.messages
    }
}

/// A process that is stuck in a driver outlives even SIGKILL, and must not hold us too.
pub fn kill(launcher: Launcher) -> io::Result<()> {
    let (done, ended) = mpsc::channel();
    thread::Builder::new().spawn(move || (drop(launcher), done.send(())))?;
    _ = ended.recv_timeout(TIME_TO_END);
    Ok(())
}

fn deadline(limit: Duration) -> impl Fn() -> Result<(), Error> {
    let start = Instant::now();
    move || match start.elapsed() < limit {
        true => Ok(()),
        false => Err(Error::Job(format!("it hung: there was no end after {} s", limit.as_secs()))),
    }
}

/// A file that many processes can write at once.
fn capture() -> io::Result<File> {
    let file = memfd_create("oxccl-doctor", MemfdFlags::CLOEXEC)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

fn contents(mut file: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MOST_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
