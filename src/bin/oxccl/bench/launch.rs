//! Starts a run's workers, all of them or a launcher's one, and on rank 0 serves their job.

use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use oxccl_harness::Error;
use oxccl_harness::job::{Coordinator, JobSpec};
use oxccl_harness::launcher::Launcher;
use oxccl_harness::runtime::Runtime;
use serde::de::DeserializeOwned;

use super::job_options::JobOptions;
use super::placement::{self, Launched};
use super::process::{EXPLAINED, TIME_TO_ABORT};

/// Takes what the first worker reports.
pub trait Observer {
    type Report: DeserializeOwned;

    fn record(&mut self, report: Self::Report) -> Result<()>;

    /// What the workers are doing now.
    fn stage(&self) -> String;

    fn shows_progress(&self) -> bool;
}

/// Sets what a worker with this number needs besides the command line.
pub type Configure<'a> = &'a dyn Fn(usize, &mut Command);

pub struct Supervisor<'a> {
    options: &'a JobOptions,
    pub job: JobSpec,
    pub launcher: &'static str,
    own_ranks: Range<usize>,
    /// Only on rank 0.
    coordinator: Option<Coordinator>,
}

impl<'a> Supervisor<'a> {
    pub fn new(options: &'a JobOptions) -> Result<Self> {
        let Some(launched) = Launched::detect()? else {
            ensure!(
                options.rendezvous.is_none(),
                "--rendezvous needs ranks from a launcher; without one, set RANK and WORLD_SIZE"
            );
            let size = match options.ranks {
                Some(ranks) => ranks as usize / options.ranks_a_process(),
                None if options.ranks_a_process() > 1 => 1,
                None => Runtime::detect()?.device_count().max(2),
            };
            let coordinator = Coordinator::local()?;
            let (job, coordinator) = (coordinator.job("bench", size), Some(coordinator));
            return Ok(Self { options, job, launcher: "oxccl", own_ranks: 0..size, coordinator });
        };

        let (rank, size, launcher) = (launched.rank, launched.size, launched.convention.launcher);
        ensure!(
            options.ranks.is_none(),
            "{} says that this is one of {size} ranks already; leave --ranks out, or unset it",
            launched.convention.size
        );
        let address = launched.address(options.rendezvous.as_deref())?;
        let job = JobSpec { size, address, name: format!("{:016x}", launched.identity()) };
        let coordinator = match (rank == 0).then(|| Coordinator::at(&job.address)).transpose() {
            Ok(coordinator) => coordinator,
            Err(error) => bail!("rank 0 {error}\n{}", placement::RENDEZVOUS_ADVICE),
        };
        Ok(Self { options, job, launcher, own_ranks: rank..rank + 1, coordinator })
    }

    pub fn leads(&self) -> bool {
        self.coordinator.is_some()
    }

    /// Starts this process's share of the workers for one run. They form a job of their own.
    fn start(&self, run: usize, configure: Configure) -> Result<(JobSpec, Launcher)> {
        let job = JobSpec { name: format!("{}/{run}", self.job.name), ..self.job.clone() };
        let mut workers = Launcher::default();
        for rank in self.own_ranks.clone() {
            workers.spawn(rank, |command| {
                // Libraries log to stdout, which belongs to the table or the JSON.
                configure(rank, job.pass_to(command).stdout(io::stderr()));
                command.args(env::args_os().skip(1)).arg(format!("--worker={run}"));
            })?;
        }
        Ok((job, workers))
    }

    /// The part of every rank but 0 under a launcher. False after a failure that has been printed.
    pub fn follow(&self, run: usize, configure: Configure) -> Result<bool> {
        let Some(status) = self.start(run, configure)?.1.wait_for_failure()? else {
            return Ok(true);
        };
        let rank = self.own_ranks.start;
        ensure!(status.code() == Some(EXPLAINED.into()), "rank {rank} died with {status}");
        Ok(false)
    }

    pub fn lead(
        &self,
        run: usize,
        configure: Configure,
        observer: &mut impl Observer,
    ) -> Result<()> {
        let coordinator = self.coordinator.as_ref().context("only rank 0 leads")?;
        let (job, mut workers) = self.start(run, configure)?;
        let (mut last_progress, mut own_error) = (Instant::now(), None);
        let served =
            coordinator.serve(&job, &mut workers, self.options.join_patience(), |report| {
                let Some(report) = report else {
                    return self.check_timeout(observer, last_progress);
                };
                let recorded = observer.record(report.decode()?);
                if observer.shows_progress() {
                    crate::terminal::show_progress(&observer.stage());
                }
                last_progress = Instant::now();
                recorded.map_err(|error| {
                    own_error = Some(error);
                    Error::Job("rank 0 cannot write its output".into())
                })
            });
        if observer.shows_progress() {
            crate::terminal::show_progress("");
        }
        if served.is_err() {
            workers.let_exit(2 * TIME_TO_ABORT);
        }
        if let Some(error) = own_error {
            return Err(error);
        }
        served.map_err(|error| self.name_ranks(error))?;
        Ok(workers.wait_while(|| self.check_timeout(observer, last_progress))?)
    }

    /// The job knows processes, and calls them ranks.
    fn name_ranks(&self, error: Error) -> Error {
        match (error, self.options.ranks_a_process()) {
            (Error::Rank { rank: process, reason }, each @ 2..) => {
                let (first, last) = (process * each, (process + 1) * each - 1);
                Error::Job(format!("the process of ranks {first} to {last} {reason}"))
            }
            (error, _) => error,
        }
    }

    fn check_timeout(&self, observer: &impl Observer, last_progress: Instant) -> Result<(), Error> {
        let seconds = self.options.timeout;
        if seconds == 0 || last_progress.elapsed() < Duration::from_secs(seconds.into()) {
            return Ok(());
        }
        let stage = observer.stage();
        Err(Error::Job(format!("{stage} took over {seconds} s; if it is only slow, raise -T")))
    }
}
