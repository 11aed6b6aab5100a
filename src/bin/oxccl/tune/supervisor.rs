//! Starts the workers, and on rank 0 prints what they found and writes the profile.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use oxccl::tools::tune::{self, TuningPlace};

use super::options::TuneOptions;
use super::results::{Point, Progress, Setup};
use super::{ranges, table};
use crate::bench::launch::{Observer, Supervisor};

pub fn run(options: &TuneOptions) -> Result<ExitCode> {
    let start = Instant::now();
    options.job.check()?;
    let supervisor = Supervisor::new(&options.job)?;
    let configure = |_: usize, command: &mut Command| {
        // Short calls are timed from graphs, and plain buffers must stay plain there.
        command.env("NCCL_GRAPH_REGISTER", "0");
        if !options.scope.check {
            // A profile must serve jobs without these too. An empty value hides the files'.
            command.envs([("OXCCL_TUNING", "none"), ("NCCL_PROTO", ""), ("NCCL_ALGO", "")]);
        }
    };
    if !supervisor.leads() {
        let has_ended_well = supervisor.follow(0, &configure)?;
        return Ok(if has_ended_well { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let configured = tune::configured_place()?;
    let place = options.output.clone().map(TuningPlace::at).or(configured.clone());
    ensure!(
        place.is_some() || options.scope.check,
        "OXCCL_TUNING is none, or there is no home folder; name the profile with --output"
    );
    let place = place.filter(|_| !options.scope.check);
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let json = options.json.as_ref().map(create).transpose()?;

    let mut leader =
        Leader { place, path: None, setup: None, points: Vec::new(), busy: (start, start) };
    let outcome = supervisor.lead(0, &configure, &mut leader);
    let Leader { path, setup: Some(setup), points, busy, .. } = leader else {
        return outcome.map(|()| ExitCode::FAILURE);
    };
    // First, so that a closed pipe loses no measurement.
    let saved = outcome.and_then(|()| save(options, &setup, &points, path.as_deref()));
    if let Some(mut json) = json {
        writeln!(json, "{:#}", table::json(&setup, &points)).context("cannot write the JSON")?;
    }
    let out = &mut io::stdout().lock();
    let printed = table::write(out, options, &setup, &points)
        .and_then(|()| table::write_time(out, &setup, &points, (start.elapsed(), busy.1 - busy.0)));
    saved?;
    printed?;
    if let Some(path) = path {
        writeln!(out, "# Profile: {}", path.display())?;
        if configured.is_none_or(|it| it.file(&setup.machine.file_name()) != path) {
            writeln!(out, "# The library does not look there; set OXCCL_TUNING to use it")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn save(options: &TuneOptions, setup: &Setup, points: &[Point], path: Option<&Path>) -> Result<()> {
    ensure!(!points.is_empty(), "no size was measured within the time limit; raise --time-limit");
    let Some(path) = path else { return Ok(()) };
    let tuned =
        options.scope.collectives.iter().filter_map(|&it| ranges::of(points, it, setup.is_gpu));
    tune::save(path, &setup.machine, tuned.collect()).with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the profile {path:?}; name another place with --output")
}

struct Leader {
    place: Option<TuningPlace>,
    /// The profile's name in a folder follows from the machine, which only the workers know.
    path: Option<PathBuf>,
    setup: Option<Setup>,
    points: Vec<Point>,
    /// When the measurements began, and when the latest ended.
    busy: (Instant, Instant),
}

impl Observer for Leader {
    type Report = Progress;

    fn record(&mut self, progress: Progress) -> Result<()> {
        self.busy.1 = Instant::now();
        match progress {
            Progress::Started(setup) => {
                self.path = self.place.as_ref().map(|it| it.file(&setup.machine.file_name()));
                if let Some(path) = &self.path {
                    tune::try_saving(path).with_context(|| cannot_write(path))?;
                }
                (self.setup, self.busy.0) = (Some(setup), self.busy.1);
            }
            Progress::Measured(point) => self.points.push(point),
        }
        Ok(())
    }

    fn stage(&self) -> String {
        let Some(Setup { cases, .. }) = &self.setup else { return "start-up".into() };
        let (done, all) = (self.points.len(), cases.len());
        cases
            .get(done)
            .map_or("teardown".into(), |case| format!("row {} of {all}: {case}", done + 1))
    }

    fn shows_progress(&self) -> bool {
        true
    }
}
