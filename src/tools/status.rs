//! What `oxccl status` reports: each communicator's ranks, who lags, and why.

pub(super) mod live;
mod table;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::health::counters::RankCounters;
use crate::health::record::{self, FlightRecord};
use crate::health::slowdown::{self, Slowdown};
use crate::health::snapshot::{RankState, SUSPECT, Snapshot};
use crate::health::status_endpoint::StatusRequest;
use crate::health::{self, Snapshots};

/// A running job may wait for less than this in a slow step, or for a checkpoint.
const STUCK_AFTER: Duration = Duration::from_secs(60);

/// Displays as text for people.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    /// Whether it rests on flight records, and not only on what running jobs said. The first
    /// release does not tell, and so its reports are judged as records are.
    from_records: Option<bool>,
    pub(super) communicators: Vec<CommReport>,
    #[serde(default)]
    slow: Vec<SlowReport>,
    /// Processes that use oxccl and could not be asked.
    pub(super) problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CommReport {
    pub name: String,
    /// What the application calls it.
    pub label: Option<String>,
    pub size: usize,
    /// When its latest record was made.
    #[serde(default)]
    pub unix_ms: u64,
    /// The ranks that have begun fewer collectives than some other.
    lagging: Vec<usize>,
    /// What has gone wrong, or what the ranks wait for.
    findings: Vec<String>,
    pub ranks: Vec<Snapshot>,
    /// By rank, for those that were asked themselves.
    #[serde(default)]
    counters: BTreeMap<usize, RankCounters>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SlowReport {
    text: String,
    #[serde(flatten)]
    slowdown: Slowdown,
}

impl Report {
    /// Asks this user's processes on this host, and through them their peers on other hosts.
    pub fn of_running_jobs(pids: &[u32], with_history: bool) -> Result<Self> {
        let request = StatusRequest { alone: !pids.is_empty(), with_history, host_only: false };
        let answers = live::ask(pids, request)?;
        Ok(Self::new(answers.records, answers.problems.into_iter().map(|it| it.1).collect()))
    }

    /// Each path is a report's JSON, a flight record, a communicator's folder of records, or a
    /// folder of those.
    pub fn of_records(paths: &[PathBuf]) -> Result<Self> {
        let mut files = Vec::new();
        paths.iter().try_for_each(|path| find_records(path, 0, &mut files))?;
        if files.is_empty() {
            return Err(Error::argument(
                "there is no flight record in that place; give the path that the failure named",
            ));
        }
        let (mut records, mut problems) = (Vec::new(), Vec::new());
        let mut from_records = false;
        for file in &files {
            from_records |= read(file, &mut records, &mut problems)?;
        }
        Ok(Self { from_records: Some(from_records), ..Self::new(records, problems) })
    }

    fn new(mut records: Vec<FlightRecord>, problems: Vec<String>) -> Self {
        let slow = slowdown::distinct(records.iter_mut().flat_map(|it| it.slow.drain(..)));
        let slow = slow.into_iter().map(|it| SlowReport { text: it.to_string(), slowdown: it });
        let mut by_name = BTreeMap::<String, Vec<FlightRecord>>::new();
        for record in records {
            by_name.entry(record.communicator.clone()).or_default().push(record);
        }
        let communicators = by_name.into_values().map(CommReport::new).collect();
        let (version, slow) = (record::VERSION, slow.collect());
        Self { version, from_records: Some(false), communicators, slow, problems }
    }

    /// Records that make the same report, so that several reports can be joined.
    fn into_records(self) -> Vec<FlightRecord> {
        let mut slow = Vec::from_iter(self.slow.into_iter().map(|it| it.slowdown));
        let mut records = Vec::new();
        for CommReport { name, label, size, unix_ms, findings, ranks, counters, .. } in
            self.communicators
        {
            let (communicator, message) = (name, findings.into_iter().next());
            let rest = FlightRecord::default();
            let head = FlightRecord { communicator, label, ranks: size, unix_ms, message, ..rest };
            let counted = |(rank, it)| FlightRecord { rank, counters: Some(it), ..head.clone() };
            records.extend(counters.into_iter().map(counted));
            records.push(FlightRecord {
                snapshots: ranks,
                slow: std::mem::take(&mut slow),
                ..head
            });
        }
        records
    }

    fn rests_on_records(&self) -> bool {
        self.from_records.unwrap_or(true)
    }

    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(Error::internal)
    }

    /// Whether a rank has failed or is stuck, or a process does not answer. A wait that is shorter
    /// than `patience` does not count. By default any wait in a flight record does.
    pub fn has_trouble(&self, patience: Option<Duration>) -> bool {
        let patience =
            patience.unwrap_or(if self.rests_on_records() { Duration::ZERO } else { STUCK_AFTER });
        let is_troubled = |communicator: &CommReport| {
            let longest = communicator.ranks.iter().filter_map(longest_wait).max();
            let is_brief = longest.is_some_and(|ms| Duration::from_millis(ms) < patience);
            let has_failed = communicator.ranks.iter().any(has_failed);
            has_failed || (!communicator.findings.is_empty() && !is_brief)
        };
        !self.problems.is_empty() || self.communicators.iter().any(is_troubled)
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

/// Returns whether the file is a flight record, or a report of some.
fn read(path: &Path, records: &mut Vec<FlightRecord>, problems: &mut Vec<String>) -> Result<bool> {
    #[derive(Deserialize)]
    struct RecordHead {
        version: u32,
        /// Only a report has them.
        communicators: Option<serde::de::IgnoredAny>,
    }
    let name = path.display();
    let bytes = fs::read(path).map_err(|cause| Error::system(format!("read {name}"), cause))?;
    let malformed = |cause| Error::argument(format!("{name} is not a flight record: {cause}"));
    match serde_json::from_slice(&bytes).map_err(malformed)? {
        RecordHead { version: record::VERSION, communicators: None } => {
            records.push(serde_json::from_slice(&bytes).map_err(malformed)?);
            Ok(true)
        }
        RecordHead { version: record::VERSION, .. } => {
            let mut report: Report = serde_json::from_slice(&bytes).map_err(malformed)?;
            problems.append(&mut report.problems);
            let from_records = report.rests_on_records();
            records.extend(report.into_records());
            Ok(from_records)
        }
        RecordHead { version, .. } => Err(Error::argument(format!(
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
        let unix_ms = records[records.len() - 1].unix_ms;
        let counters = records.iter_mut().filter_map(|it| Some((it.rank, it.counters.take()?)));
        let counters = counters.collect();
        let (mut known, mut histories) = (Snapshots::new(), BTreeMap::new());
        // Prefer a snapshot from after the rank left, then a fuller one, then a later one.
        let worth = |of: &Snapshot| (of.has_left(), !of.silent, of.journal.len());
        for mut snapshot in records.into_iter().flat_map(|record| record.snapshots) {
            histories.extend(snapshot.history.take().map(|history| (snapshot.rank(), history)));
            if known.get(&snapshot.rank()).is_none_or(|kept| worth(kept) <= worth(&snapshot)) {
                known.insert(snapshot.rank(), snapshot);
            }
        }
        known.iter_mut().for_each(|(rank, snapshot)| snapshot.history = histories.remove(rank));
        let furthest = known.values().map(|rank| rank.begun.collectives).max();
        let lagging = known.values().filter(|rank| Some(rank.begun.collectives) < furthest);
        let lagging = lagging.map(Snapshot::rank).collect();
        let mut findings = failures(&known);
        if findings.is_empty() {
            findings.extend(stall(&known).or(first_message));
        }
        let ranks = known.into_values().collect();
        Self { name, label, size, unix_ms, lagging, findings, ranks, counters }
    }
}

pub(super) fn has_failed(rank: &Snapshot) -> bool {
    matches!(rank.state, RankState::Failed | RankState::Died | RankState::Unreachable)
}

/// In milliseconds, if the rank is waiting.
pub(super) fn longest_wait(rank: &Snapshot) -> Option<u64> {
    rank.waits.iter().map(|wait| wait.lasted_ms).max().filter(|_| rank.is_waiting())
}

/// The distinct root causes, the most widely held first.
fn failures(known: &Snapshots) -> Vec<String> {
    const MOST: usize = 5;
    let mut holders = BTreeMap::<String, usize>::new();
    for rank in known.values().filter(|rank| has_failed(rank)) {
        *holders.entry(health::departure(rank).text).or_default() += 1;
    }
    let mut causes = Vec::from_iter(holders);
    causes.sort_by_key(|(_, holders)| std::cmp::Reverse(*holders));
    causes.into_iter().take(MOST).map(|(text, _)| text).collect()
}

fn stall(known: &Snapshots) -> Option<String> {
    let waiting = known.values().filter(|rank| longest_wait(rank) >= Some(SUSPECT));
    Some(health::diagnose(waiting.max_by_key(|rank| longest_wait(rank))?, known).text)
}
