//! Starts the workers of each library in turn, and on rank 0 presents what they report.

use std::env;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use oxccl_harness::Error;
use oxccl_harness::job::{Coordinator, JobSpec};
use oxccl_harness::launcher::Launcher;
use oxccl_harness::runtime::Runtime;

use super::case::Case;
use super::layout::Layout;
use super::options::BenchOptions;
use super::placement::{self, Launched};
use super::results::{Document, Progress, Row, Run};
use super::worker::{EXPLAINED, TIME_TO_ABORT};
use super::{comparison, plot, table};

pub fn run(options: &BenchOptions) -> Result<ExitCode> {
    options.check()?;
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
        return lead(options, &coordinator.job("bench", size), 0..size, &coordinator, "oxccl");
    };

    let (rank, size, launcher) = (launched.rank, launched.size, launched.convention.launcher);
    ensure!(
        options.ranks.is_none(),
        "{} says that this is one of {size} ranks already; leave --ranks out, or unset it",
        launched.convention.size
    );
    let address = launched.address(options.rendezvous.as_deref())?;
    let job = JobSpec { size, address, name: format!("{:016x}", launched.identity()) };
    if rank > 0 {
        return follow(options, &job, rank);
    }
    match Coordinator::at(&job.address) {
        Ok(coordinator) => lead(options, &job, 0..1, &coordinator, launcher),
        Err(error) => bail!("rank 0 {error}\n{}", placement::RENDEZVOUS_ADVICE),
    }
}

/// Starts this process's share of the workers for one library. They form a job of their own.
fn start(
    options: &BenchOptions,
    job: &JobSpec,
    own_ranks: Range<usize>,
    library: usize,
) -> Result<(JobSpec, Launcher)> {
    let job = JobSpec { name: format!("{}/{library}", job.name), ..job.clone() };
    let hosts = options.hosts.map(|hosts| hosts as usize);
    let unit = if options.ranks_a_process() > 1 { "processes" } else { "ranks" };
    ensure!(hosts <= Some(job.size), "--hosts is more than the {} {unit}", job.size);
    let (mut workers, is_on_one_machine) = (Launcher::default(), job.address.starts_with('@'));
    for rank in own_ranks {
        workers.spawn(rank, |command| {
            // Libraries log to stdout, which belongs to the table or the JSON.
            job.pass_to(command).stdout(io::stderr());
            if let Some(hosts) = hosts {
                command.env("NCCL_HOSTID", format!("host{}", rank * hosts / job.size));
                if is_on_one_machine && env::var_os("NCCL_SOCKET_IFNAME").is_none() {
                    command.env("NCCL_SOCKET_IFNAME", "lo");
                }
            }
            command.args(env::args_os().skip(1)).arg(format!("--worker={library}"));
        })?;
    }
    Ok((job, workers))
}

/// The part of every rank but 0 under a launcher.
fn follow(options: &BenchOptions, job: &JobSpec, rank: usize) -> Result<ExitCode> {
    // Rank 0 stops at a bad selection without serving anyone.
    Case::list(&options.selection, Layout::new(options, job.size)?.ranks_a_group())?;
    for library in 0..options.libraries.len() {
        let (_, worker) = start(options, job, rank..rank + 1, library)?;
        if let Some(status) = worker.wait_for_failure()? {
            ensure!(status.code() == Some(EXPLAINED.into()), "rank {rank} died with {status}");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn lead(
    options: &BenchOptions,
    job: &JobSpec,
    own_ranks: Range<usize>,
    coordinator: &Coordinator,
    launcher: &'static str,
) -> Result<ExitCode> {
    let layout = Layout::new(options, job.size)?;
    let cases = Case::list(&options.selection, layout.ranks_a_group())?;
    let (text, json): (Box<dyn Write>, Option<Box<dyn Write>>) = match &options.json {
        None => (Box::new(io::stdout()), None),
        Some(None) => (Box::new(io::sink()), Some(Box::new(io::stdout()))),
        Some(Some(path)) => (Box::new(io::stdout()), Some(Box::new(create(path)?))),
    };
    let svg = options.svg.as_deref().map(create).transpose()?;
    let document = Document::new(&layout, launcher, options);
    let mut leader = Leader { options, job, own_ranks, coordinator, cases, text, document };
    let outcome = leader.measure_libraries();

    // The rows that were measured before a failure are worth keeping.
    let mut document = leader.document;
    document.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    if let Some(mut json) = json {
        let text = serde_json::to_string_pretty(&document)?;
        writeln!(json, "{text}").context("cannot write the JSON")?;
    }
    if let Some(mut svg) = svg {
        svg.write_all(plot::draw(&document)?.as_bytes()).context("cannot write the SVG")?;
    }
    outcome?;
    let faults: Vec<_> = document.runs.iter().filter_map(describe_wrong_results).collect();
    faults.iter().for_each(crate::terminal::complain);
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Called before the run, so that a path that cannot be written wastes no measurement.
fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot write {path:?}"))
}

struct Leader<'a> {
    options: &'a BenchOptions,
    job: &'a JobSpec,
    own_ranks: Range<usize>,
    coordinator: &'a Coordinator,
    cases: Vec<Case>,
    text: Box<dyn Write>,
    document: Document,
}

impl Leader<'_> {
    fn measure_libraries(&mut self) -> Result<()> {
        table::write_method(&mut self.text, &self.document)?;
        for (index, library) in self.options.libraries.iter().enumerate() {
            self.measure_library(index).with_context(|| library.to_string())?;
        }
        Ok(comparison::write(&mut self.text, &self.document.runs)?)
    }

    fn measure_library(&mut self, library: usize) -> Result<()> {
        let (coordinator, patience) = (self.coordinator, placement::join_patience(self.options));
        let (job, mut workers) = start(self.options, self.job, self.own_ranks.clone(), library)?;
        let mut last_progress = Instant::now();
        let mut output_error = None;
        let served = coordinator.serve(&job, &mut workers, patience, |report| {
            let Some(report) = report else { return self.check_timeout(library, last_progress) };
            let recorded = self.record(report.decode()?);
            self.show_progress(&self.stage(library));
            last_progress = Instant::now();
            recorded.map_err(|error| {
                output_error = Some(error);
                Error::Job("rank 0 cannot write its output".into())
            })
        });
        self.show_progress("");
        if served.is_err() {
            workers.let_exit(2 * TIME_TO_ABORT);
        }
        if let Some(error) = output_error {
            return Err(error).context("cannot write the table");
        }
        served.map_err(|error| self.name_ranks(error))?;
        workers.wait_while(|| self.check_timeout(library, last_progress))?;
        if let Some(run) = self.document.runs.get(library) {
            table::write_footer(&mut self.text, run)?;
        }
        Ok(())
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

    fn record(&mut self, progress: Progress) -> io::Result<()> {
        match progress {
            Progress::Started(setup) => {
                table::write_setup(&mut self.text, &setup)?;
                self.document.runs.push(Run { setup, results: Vec::new() });
            }
            Progress::Measured { case, out_of_place, in_place } => {
                let Some(run) = self.document.runs.last_mut() else { return Ok(()) };
                if run.results.last().is_none_or(|row| row.case.collective != case.collective) {
                    table::write_heading(&mut self.text, case.collective)?;
                }
                let row = Row { case, out_of_place, in_place };
                table::write_row(&mut self.text, &row)?;
                // A run with no end keeps its latest cycle, which is the first that can be wrong.
                if self.options.method.run_cycles == 0 && run.results.len() == self.cases.len() {
                    run.results.clear();
                }
                run.results.push(row);
            }
        }
        Ok(())
    }

    fn check_timeout(&self, library: usize, last_progress: Instant) -> Result<(), Error> {
        let seconds = self.options.timeout;
        if seconds == 0 || last_progress.elapsed() < Duration::from_secs(seconds.into()) {
            return Ok(());
        }
        let stage = self.stage(library);
        Err(Error::Job(format!("{stage} took over {seconds} s; if it is only slow, raise -T")))
    }

    fn stage(&self, library: usize) -> String {
        let Some(run) = self.document.runs.get(library) else { return "start-up".into() };
        let (done, all) = (run.results.len(), self.cases.len());
        if done == all * self.options.method.run_cycles as usize && done > 0 {
            return "teardown".into();
        }
        format!("row {} of {all}: {}", done % all + 1, self.cases[done % all])
    }

    /// Shows nothing if the table goes to the terminal, where its rows are the progress.
    fn show_progress(&self, step: &str) {
        if self.options.json == Some(None) || !io::stdout().is_terminal() {
            crate::terminal::show_progress(step);
        }
    }
}

fn describe_wrong_results(run: &Run) -> Option<String> {
    let first = run.results.iter().find_map(|row| {
        let forms =
            [("out of place", Some(&row.out_of_place)), ("in place", row.in_place.as_ref())];
        forms.into_iter().find_map(|(form, measurement)| {
            Some(format!("{}, {form}: {}", row.case, measurement?.first_wrong.as_ref()?))
        })
    })?;
    Some(format!("{}: wrong elements: {}. The first: {first}", run.setup.library, run.wrong()))
}
