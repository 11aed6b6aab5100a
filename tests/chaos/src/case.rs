//! Runs one function on every rank of a job, each in a process of its own.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, process};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;
use oxccl_harness::Error;
use oxccl_harness::job::{Coordinator, Job, JobSpec, Report};
use oxccl_harness::launcher::Launcher;
use tempfile::TempDir;

use crate::rank::{Comm, Workspace, all_logs, backend, eventually, isolate, log_of};

const FOLDER: &str = "OXCCL_TEST_FOLDER";
const ATTEMPT: &str = "OXCCL_TEST_ATTEMPT";
const MOST_ATTEMPTS: usize = 200;
/// A case that lasts longer must report to show that it makes progress.
const PATIENCE: Duration = Duration::from_secs(120);

/// Whether to run the long tests at their full length.
pub fn is_full() -> bool {
    env::var_os("OXCCL_TEST_FULL").is_some_and(|value| value == "1")
}

pub fn is_stand_in() -> bool {
    env::var_os("OXCCL_TEST_STAND_IN").is_some()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    Host,
    Gpu,
    StandIn,
    /// The stand-in's kernels spin on the CPU.
    NoStandIn,
}

#[derive(Clone)]
pub struct Case {
    name: String,
    ranks: usize,
    body: fn(&mut RankContext) -> Result<()>,
    over_tcp: bool,
    needs: Needs,
    variables: Vec<(&'static str, &'static str)>,
}

impl Case {
    pub fn new(name: &str, ranks: usize, body: fn(&mut RankContext) -> Result<()>) -> Self {
        let (name, variables) = (name.into(), Vec::new());
        Self { name, ranks, body, over_tcp: false, needs: Needs::Nothing, variables }
    }

    pub fn needs(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    pub fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    /// On one host, and with a host for each rank.
    pub fn both_ways(self) -> [Self; 2] {
        [(false, "one_host"), (true, "over_tcp")].map(|(over_tcp, suffix)| Self {
            name: format!("{}::{suffix}", self.name),
            over_tcp,
            ..self.clone()
        })
    }

    pub fn into_trial(self) -> Trial {
        let can_run = match self.needs {
            Needs::Nothing => true,
            Needs::Host => backend() == "host",
            Needs::Gpu => backend() != "host",
            Needs::StandIn => is_stand_in(),
            Needs::NoStandIn => !is_stand_in(),
        };
        Trial::test(self.name.clone(), move || self.run().map_err(|e| format!("{e:#}").into()))
            .with_ignored_flag(!can_run)
    }

    fn run(&self) -> Result<()> {
        for attempt in 0..MOST_ATTEMPTS {
            let folder = TempDir::new()?;
            self.attempt(attempt, &folder).map_err(|error| {
                anyhow!("attempt {attempt}: {error:#}{}", all_logs(folder.path(), self.ranks))
            })?;
            if let Ok(note) = fs::read_to_string(folder.path().join("note")) {
                println!("{}: {note}", self.name);
            }
            if !folder.path().join("again").exists() {
                return Ok(());
            }
        }
        Err(anyhow!("it wants more than {MOST_ATTEMPTS} attempts"))
    }

    fn attempt(&self, attempt: usize, folder: &TempDir) -> Result<()> {
        let (coordinator, mut launcher) = (Coordinator::local()?, Launcher::default());
        let job = coordinator.job(&self.name, self.ranks);
        for rank in 0..self.ranks {
            launcher.spawn(rank, |command| {
                isolate(job.pass_to(command), folder.path(), rank);
                command.env(FOLDER, folder.path()).env(ATTEMPT, attempt.to_string());
                command.envs(self.variables.iter().copied());
                if self.over_tcp {
                    command.env("NCCL_HOSTID", format!("host{rank}"));
                }
            })?;
        }
        let mut last_report = Instant::now();
        let mut watch = |report: Option<Report>| match report {
            Some(_) => {
                last_report = Instant::now();
                Ok(())
            }
            None if last_report.elapsed() < PATIENCE => Ok(()),
            None => Err(Error::Job(format!("it hung for {PATIENCE:?}"))),
        };
        coordinator.serve(&job, &mut launcher, PATIENCE, &mut watch)?;
        Ok(launcher.wait_while(|| watch(None))?)
    }
}

/// One rank's view of a case.
pub struct RankContext {
    pub job: Job,
    pub rank: usize,
    pub workspace: Workspace,
    /// Counts the times that `run_again` had the case started afresh.
    pub attempt: usize,
    folder: PathBuf,
}

impl RankContext {
    pub fn join(&self) -> Result<Comm> {
        Comm::join(self.job.unique_id(&crate::rank::API)?, self.rank, self.job.size())
    }

    /// A new communicator that has carried checked data.
    pub fn join_and_check(&mut self) -> Result<Comm> {
        let comm = self.join()?;
        self.workspace.check_traffic(comm)?;
        self.job.barrier()?;
        Ok(comm)
    }

    pub fn run_again(&self) -> Result<()> {
        Ok(fs::write(self.folder.join("again"), "")?)
    }

    /// Shows rank 0's figure beside the result.
    pub fn note(&self, text: String) -> Result<()> {
        if self.rank == 0 {
            fs::write(self.folder.join("note"), text)?;
        }
        Ok(())
    }

    /// Waits until some rank has printed a line with all of these words.
    pub fn await_line(&self, words: &[&str]) -> Result<()> {
        eventually(|| {
            let logs: String = (0..self.job.size()).map(|r| log_of(&self.folder, r)).collect();
            let found = logs.lines().any(|line| words.iter().all(|word| line.contains(word)));
            ensure!(found, "no rank printed a line with {words:?}");
            Ok(())
        })
    }
}

pub fn work_if_asked(cases: &[Case]) -> Result<()> {
    let Some((spec, rank)) = JobSpec::inherited()? else { return Ok(()) };
    let case = cases.iter().find(|case| case.name == spec.name).context("no such case")?;
    let workspace = Workspace::new(rank)?;
    let (folder, attempt) = (env::var(FOLDER)?.into(), env::var(ATTEMPT)?.parse()?);
    let job = Job::join(spec, rank, Duration::ZERO)?;
    let mut cx = RankContext { job, rank, workspace, attempt, folder };
    let outcome = (case.body)(&mut cx);
    match &outcome {
        Ok(()) => cx.job.finish()?,
        Err(error) => cx.job.fail(format_args!("{error:#}")),
    }
    // The buffers are not freed, as that would wait for any kernel that a failure left behind.
    process::exit(outcome.is_err().into())
}
