//! Starts the workers of each library in turn, and on rank 0 presents what they report.

use std::env;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use oxccl_harness::job::JobSpec;

use super::case::Case;
use super::launch::{Observer, Supervisor};
use super::layout::Layout;
use super::options::BenchOptions;
use super::results::{Document, Progress, Row, Run};
use super::{comparison, plot, table};

pub fn run(options: &BenchOptions) -> Result<ExitCode> {
    options.check()?;
    let supervisor = Supervisor::new(&options.job)?;
    // Rank 0 stops at a bad selection without serving anyone, so all ranks look.
    let layout = Layout::new(&options.job, supervisor.job.size)?;
    let cases = Case::list(&options.selection, layout.ranks_a_group())?;
    if supervisor.leads() {
        return lead(options, &supervisor, &layout, cases);
    }
    let configure = set_hosts(options, &supervisor.job)?;
    for library in 0..options.libraries.len() {
        if !supervisor.follow(library, &configure)? {
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Tells each worker the host that `--hosts` puts it on.
fn set_hosts(
    options: &BenchOptions,
    job: &JobSpec,
) -> Result<impl Fn(usize, &mut Command) + use<>> {
    let (hosts, size) = (options.hosts.map(|hosts| hosts as usize), job.size);
    let unit = if options.job.ranks_a_process() > 1 { "processes" } else { "ranks" };
    ensure!(hosts <= Some(size), "--hosts is more than the {size} {unit}");
    let is_on_one_machine = job.address.starts_with('@');
    Ok(move |rank: usize, command: &mut Command| {
        let Some(hosts) = hosts else { return };
        command.env("NCCL_HOSTID", format!("host{}", rank * hosts / size));
        if is_on_one_machine && env::var_os("NCCL_SOCKET_IFNAME").is_none() {
            command.env("NCCL_SOCKET_IFNAME", "lo");
        }
    })
}

fn lead(
    options: &BenchOptions,
    supervisor: &Supervisor,
    layout: &Layout,
    cases: Vec<Case>,
) -> Result<ExitCode> {
    let (text, json): (Box<dyn Write>, Option<Box<dyn Write>>) = match &options.json {
        None => (Box::new(io::stdout()), None),
        Some(None) => (Box::new(io::sink()), Some(Box::new(io::stdout()))),
        Some(Some(path)) => (Box::new(io::stdout()), Some(Box::new(create(path)?))),
    };
    let svg = options.svg.as_deref().map(create).transpose()?;
    let document = Document::new(layout, supervisor.launcher, options);
    let mut leader = Leader { options, library: 0, cases, text, document };
    let outcome = leader.measure_libraries(supervisor);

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
    /// The one that is being measured.
    library: usize,
    cases: Vec<Case>,
    text: Box<dyn Write>,
    document: Document,
}

impl Leader<'_> {
    fn measure_libraries(&mut self, supervisor: &Supervisor) -> Result<()> {
        table::write_method(&mut self.text, &self.document)?;
        for (index, library) in self.options.libraries.iter().enumerate() {
            self.library = index;
            self.measure_library(supervisor).with_context(|| library.to_string())?;
        }
        Ok(comparison::write(&mut self.text, &self.document.runs)?)
    }

    fn measure_library(&mut self, supervisor: &Supervisor) -> Result<()> {
        supervisor.lead(self.library, &set_hosts(self.options, &supervisor.job)?, self)?;
        if let Some(run) = self.document.runs.get(self.library) {
            table::write_footer(&mut self.text, run)?;
        }
        Ok(())
    }

    fn write(&mut self, progress: Progress) -> io::Result<()> {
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
}

impl Observer for Leader<'_> {
    type Report = Progress;

    fn record(&mut self, progress: Progress) -> Result<()> {
        self.write(progress).context("cannot write the table")
    }

    fn stage(&self) -> String {
        let Some(run) = self.document.runs.get(self.library) else { return "start-up".into() };
        let (done, all) = (run.results.len(), self.cases.len());
        if done == all * self.options.method.run_cycles as usize && done > 0 {
            return "teardown".into();
        }
        format!("row {} of {all}: {}", done % all + 1, self.cases[done % all])
    }

    /// Not if the table goes to the terminal, where its rows are the progress.
    fn shows_progress(&self) -> bool {
        self.options.json == Some(None) || !io::stdout().is_terminal()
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
