//! What `oxccl status` reports: each communicator's ranks, who lags, and why.

mod live;
mod table;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::health::record::{self, FlightRecord};
use crate::health::snapshot::{RankState, SUSPECT, Snapshot};
use crate::health::{self, Snapshots};

/// Displays as text for people.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    communicators: Vec<CommReport>,
    /// Processes that use oxccl and could not be asked.
    problems: Vec<String>,
}

#[derive(Debug, Serialize)]
struct CommReport {
    name: String,
    /// What the application calls it.
    label: Option<String>,
    size: usize,
    /// The ranks that have begun fewer collectives than some other.
    lagging: Vec<usize>,
    /// What has gone wrong, or what the ranks wait for.
    findings: Vec<String>,
    ranks: Vec<Snapshot>,
}

impl Report {
    /// Asks this user's processes on this host, and through them their peers on other hosts.
    pub fn of_running_jobs(pids: &[u32]) -> Result<Self> {
        let (records, problems) = live::ask(pids)?;
        Ok(Self::new(records, problems))
    }

    /// Each path is a flight record, a communicator's folder of them, or a folder of those.
    pub fn of_records(paths: &[PathBuf]) -> Result<Self> {
        let mut files = Vec::new();
        paths.iter().try_for_each(|path| find_records(path, 0, &mut files))?;
        if files.is_empty() {
            return Err(Error::argument(
                "there is no flight record in that place; give the path that the failure named",
            ));
        }
        Ok(Self::new(files.iter().map(|file| read(file)).collect::<Result<_>>()?, Vec::new()))
    }

    fn new(records: Vec<FlightRecord>, problems: Vec<String>) -> Self {
        let mut by_name = BTreeMap::<String, Vec<FlightRecord>>::new();
        for record in records {
            by_name.entry(record.communicator.clone()).or_default().push(record);
        }
        let communicators = by_name.into_values().map(CommReport::new).collect();
        Self { version: record::VERSION, communicators, problems }
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(Error::internal)
    }
}

fn find_records(path: &Path, depth: u32, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        files.extend((depth == 0 || record::is_record(path)).then(|| path.into()));
    } else if depth < 2 {
        let unreadable = |cause| Error::system(format!("read {}", path.display()), cause);
        for entry in fs::read_dir(path).map_err(unreadable)? {
            find_records(&entry.map_err(unreadable)?.path(), depth + 1, files)?;
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<FlightRecord> {
    #[derive(Deserialize)]
    struct RecordHead {
        version: u32,
    }
    let name = path.display();
    let bytes = fs::read(path).map_err(|cause| Error::system(format!("read {name}"), cause))?;
    let malformed = |cause| Error::argument(format!("{name} is not a flight record: {cause}"));
    match serde_json::from_slice(&bytes).map_err(malformed)? {
        RecordHead { version: record::VERSION } => {
            serde_json::from_slice(&bytes).map_err(malformed)
        }
        RecordHead { version } => Err(Error::argument(format!(
            "{name} has version {version}, and this command reads {}; use the command that came \
             with the job's library",
            record::VERSION
        ))),
    }
}

impl CommReport {
    /// There is at least one record.
    fn new(mut records: Vec<FlightRecord>) -> Self {
        records.sort_by_key(|record| record.unix_ms);
        let (name, size) = (records[0].communicator.clone(), records[0].ranks);
        let label = records.iter().find_map(|record| record.label.clone());
        let first_message = records.iter().find_map(|record| record.message.clone());
        let mut known = Snapshots::new();
        // Prefer a snapshot from after the rank left, then a fuller one, then a later one.
        let worth = |of: &Snapshot| (of.has_left(), !of.silent, of.journal.len());
        for snapshot in records.into_iter().flat_map(|record| record.snapshots) {
            if known.get(&snapshot.rank()).is_none_or(|kept| worth(kept) <= worth(&snapshot)) {
                known.insert(snapshot.rank(), snapshot);
            }
        }
        let furthest = known.values().map(|rank| rank.begun.collectives).max();
        let lagging = known.values().filter(|rank| Some(rank.begun.collectives) < furthest);
        let lagging = lagging.map(Snapshot::rank).collect();
        let mut findings = failures(&known);
        if findings.is_empty() {
            findings.extend(stall(&known).or(first_message));
        }
        Self { name, label, size, lagging, findings, ranks: known.into_values().collect() }
    }
}

/// The distinct root causes, the most widely held first.
fn failures(known: &Snapshots) -> Vec<String> {
    const MOST: usize = 5;
    let has_failed = |rank: &&Snapshot| {
        matches!(rank.state, RankState::Failed | RankState::Died | RankState::Unreachable)
    };
    let mut holders = BTreeMap::<String, usize>::new();
    for rank in known.values().filter(has_failed) {
        *holders.entry(health::departure(rank).text).or_default() += 1;
    }
    let mut causes = Vec::from_iter(holders);
    causes.sort_by_key(|(_, holders)| std::cmp::Reverse(*holders));
    causes.into_iter().take(MOST).map(|(text, _)| text).collect()
}

fn stall(known: &Snapshots) -> Option<String> {
    let longest = |rank: &Snapshot| rank.waits.iter().map(|wait| wait.lasted_ms).max();
    let waiting = known.values().filter(|rank| rank.is_waiting() && longest(rank) >= Some(SUSPECT));
    Some(health::diagnose(waiting.max_by_key(|rank| longest(rank))?, known).text)
}
