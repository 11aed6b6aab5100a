//! Finds this user's processes that hold communicators, and asks them all at once.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::health::record::FlightRecord;
use crate::health::status_endpoint::{self, StatusQuery, StatusReply, StatusRequest};

const GONE: &str = "has ended, or never ran here";

#[derive(Default)]
pub struct LiveAnswers {
    pub records: Vec<FlightRecord>,
    /// Each process that gave none, and a line that says why.
    pub problems: Vec<(u32, String)>,
}

/// No `pids` means all. One that is given, and is gone or hidden, is a problem.
pub fn ask(pids: &[u32], request: StatusRequest) -> Result<LiveAnswers> {
    let (mut answers, mut queries) = (LiveAnswers::default(), Vec::new());
    let mut note =
        |pid, what: String| answers.problems.push((pid, format!("process {pid} {what}")));
    let folder = |pid| PathBuf::from(format!("/proc/{pid}"));
    let processes = fs::read_dir("/proc").map_err(|cause| Error::system("list /proc", cause))?;
    let all = processes.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found = BTreeSet::from_iter(all.filter(|pid| pids.is_empty() || pids.contains(pid)));
    for &pid in BTreeSet::from_iter(pids) {
        if !found.contains(&pid) || has_ended(&folder(pid)) {
            note(pid, GONE.into());
        } else if !is_own(&folder(pid)) || fs::read_dir(folder(pid).join("fd")).is_err() {
            note(pid, "cannot be asked: it is another user's, or is not dumpable".into());
        }
    }
    for pid in found {
        for path in status_endpoints(&folder(pid)) {
            match StatusQuery::begin(&path, own_pid(&folder(pid)).unwrap_or(pid), request) {
                Ok(query) => queries.extend(query.map(|query| (pid, path, query))),
                Err(_) if !path.exists() => {}
                Err(cause) => note(pid, format!("cannot be asked: {cause}")),
            }
        }
    }
    while !queries.is_empty() {
        queries.retain_mut(|(pid, path, query)| {
            match query.poll() {
                Ok(StatusReply::Done(answer)) => answers.records.extend(answer),
                // It has ended meanwhile.
                _ if !path.exists() && pids.is_empty() => {}
                _ if !path.exists() => note(*pid, GONE.into()),
                Ok(StatusReply::Pending) => return true,
                Ok(StatusReply::Silent) => note(*pid, "does not answer; is it paused?".into()),
                Err(cause) => note(*pid, format!("gave no answer: {cause}")),
            }
            false
        });
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(answers)
}

/// One that its parent has yet to reap is still listed.
fn has_ended(process: &Path) -> bool {
    let status = fs::read(process.join("status"));
    status.map_or(true, |text| String::from_utf8_lossy(&text).contains("\nState:\tZ"))
}

fn is_own(process: &Path) -> bool {
    fs::metadata(process).is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw())
}

/// Even root sees only its own.
fn status_endpoints(process: &Path) -> Vec<PathBuf> {
    if !is_own(process) {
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
