//! Finds this user's processes that hold communicators, and asks them all at once.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::health::record::FlightRecord;
use crate::health::status_endpoint::{self, StatusQuery, StatusReply};

/// A process that has not taken the question by now does not run.
const LONGEST_SILENCE: Duration = Duration::from_millis(1500);
const LONGEST_WORK: Duration = Duration::from_millis(status_endpoint::LONGEST_SURVEY_MS + 2000);

/// The answers, and a line for each process that gave none. No `pids` means all.
pub fn ask(pids: &[u32]) -> Result<(Vec<FlightRecord>, Vec<String>)> {
    let (mut records, mut problems, mut queries) = (Vec::new(), Vec::new(), Vec::new());
    let processes = fs::read_dir("/proc").map_err(|cause| Error::system("list /proc", cause))?;
    let all = processes.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for pid in all.filter(|pid| pids.is_empty() || pids.contains(pid)) {
        let process = PathBuf::from(format!("/proc/{pid}"));
        for path in status_endpoints(&process) {
            match StatusQuery::begin(&path, own_pid(&process).unwrap_or(pid), !pids.is_empty()) {
                Ok(query) => queries.extend(query.map(|query| (pid, query))),
                Err(cause) => problems.push(format!("process {pid} cannot be asked: {cause}")),
            }
        }
    }
    let start = Instant::now();
    while !queries.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
        queries.retain(|(pid, query)| {
            match query.poll() {
                Ok(StatusReply::Done(answer)) => records.extend(answer),
                Ok(StatusReply::NotYet) if start.elapsed() < LONGEST_SILENCE => return true,
                Ok(StatusReply::Working) if start.elapsed() < LONGEST_WORK => return true,
                Ok(_) => problems.push(format!("process {pid} does not answer; is it paused?")),
                Err(cause) => problems.push(format!("process {pid} gave no answer: {cause}")),
            }
            false
        });
    }
    Ok((records, problems))
}

/// Even root sees only its own.
fn status_endpoints(process: &Path) -> Vec<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    if !fs::metadata(process).is_ok_and(|process| process.uid() == user) {
        return Vec::new();
    }
    let name = PathBuf::from(format!("/memfd:{} (deleted)", status_endpoint::NAME));
    let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    let paths = descriptors.map(|entry| entry.path());
    paths.filter(|path| fs::read_link(path).is_ok_and(|target| target == name)).collect()
}

/// In a container, a process knows itself by another number.
fn own_pid(process: &Path) -> Option<u32> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    numbers.split_whitespace().last()?.parse().ok()
}
