//! Flight records: what a rank knew when it failed or stalled, as JSON in a private folder.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::counters::RankCounters;
use super::link_meter::{self, PortCounter};
use super::slowdown::{self, Slowdown};
use super::snapshot::{OtherRank, Snapshot};
use super::{Health, Snapshots, clock, recorder};
use crate::{log, os};

pub const VERSION: u32 = 1;
/// Each communicator has a folder, and the oldest go.
const FOLDERS_KEPT: usize = 64;
/// A host's ranks share this many timed calls of each kind in a record.
const RECORDED_CALLS: usize = 1024;
const FOLDER_PREFIX: &str = "comm-";
/// A file system that hangs must not hold up the error.
const LONGEST_WRITE: Duration = Duration::from_millis(300);

/// Set from a write that took too long until one ends, so that many failures do not each wait.
static IS_SLOW: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlightRecord {
    pub version: u32,
    pub communicator: String,
    /// What the application calls it.
    pub label: Option<String>,
    pub ranks: usize,
    /// Who made it.
    pub rank: usize,
    pub unix_ms: u64,
    /// What that rank printed.
    pub message: Option<String>,
    pub snapshots: Vec<Snapshot>,
    /// Those of the rank that made it, and of its process's ports.
    pub counters: Option<RankCounters>,
    #[serde(default)]
    pub ports: Vec<PortCounter>,
    /// What slows the job, in any communicator.
    #[serde(default)]
    pub slow: Vec<Slowdown>,
    /// Only in a process's answer: where its records go, if anywhere. JSON takes no path that is not
    /// UTF-8, so this is the bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record_dir: Option<OsString>,
}

impl FlightRecord {
    pub(super) fn new(health: &Health, message: Option<&str>, known: Snapshots) -> Self {
        Self {
            version: VERSION,
            communicator: health.hash(),
            label: health.label.get().cloned(),
            ranks: health.ranks(),
            rank: health.rank,
            unix_ms: SystemTime::UNIX_EPOCH.elapsed().map_or(0, clock::millis),
            message: message.map(Into::into),
            snapshots: known.into_values().collect(),
            counters: Some(health.counters()),
            ports: link_meter::port_counters(),
            slow: slowdown::KNOWN.get().lock().clone(),
            record_dir: None,
        }
    }

    pub(super) fn of_other(other: OtherRank, unix_ms: u64) -> Self {
        let OtherRank { communicator, label, ranks, snapshot } = other;
        let (version, rank, snapshots) = (VERSION, snapshot.rank(), vec![snapshot]);
        Self { version, communicator, label, ranks, rank, unix_ms, snapshots, ..Self::default() }
    }

    /// For the command, which writes what a process has told it. Returns the folder.
    pub fn save_as(&self, root: &Path, suffix: &str) -> io::Result<PathBuf> {
        let hash = u64::from_str_radix(self.communicator.trim_start_matches("0x"), 16);
        let folder = folder_of(root, hash.map_err(io::Error::other)?);
        if save(root, &folder, &folder.join(format!("rank-{}-{suffix}.json", self.rank)), self)? {
            prune(root)?;
        }
        Ok(folder)
    }
}

fn folder_of(root: &Path, name: u64) -> PathBuf {
    root.join(format!("{FOLDER_PREFIX}{name:#x}"))
}

pub fn is_record(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("rank-") && name.ends_with(".json")
}

/// The `culprits` may write none of their own, so all that is known of them goes in too.
pub(super) fn write(health: &Health, message: &str, culprits: &[usize]) -> Option<PathBuf> {
    let root = health.policy.record_dir.clone()?;
    let mut known = health.host_snapshots_with_history(RECORDED_CALLS);
    for &rank in culprits.iter().filter(|&&rank| rank != health.rank) {
        let remote = || health.remote.lock().last_known(rank).cloned();
        let snapshot = health.local_snapshot(rank, recorder::ENTRIES).or_else(remote);
        let history = known.get_mut(&rank).and_then(|known| known.history.take());
        known.extend(snapshot.map(|snapshot| (rank, Snapshot { history, ..snapshot })));
    }
    let record = FlightRecord::new(health, Some(message), known);

    let folder = folder_of(&root, health.name);
    let path = folder.join(format!("rank-{}.json", health.rank));
    let ((sender, receiver), target) = (mpsc::channel(), path.clone());
    os::spawn("record", move || {
        let saved = save(&root, &folder, &target, &record);
        if let Err(cause) = &saved {
            let text = format!("cannot write a flight record in {}: {cause}", root.display());
            if log::first_time(&text) {
                log::alert!("{text}; set OXCCL_RECORD_DIR to another folder");
            }
        }
        IS_SLOW.store(false, Relaxed);
        let _ = sender.send(saved.is_ok());
        if saved.is_ok_and(|is_new| is_new) {
            let _ = prune(&root);
        }
    })
    .ok()?;
    let longest = if IS_SLOW.load(Relaxed) { Duration::ZERO } else { LONGEST_WRITE };
    let saved = receiver.recv_timeout(longest).inspect_err(|_| IS_SLOW.store(true, Relaxed));
    saved.unwrap_or(true).then_some(path)
}

fn is_own(metadata: &Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw()
}

/// Returns whether the folder is new. In a shared place, another user may have taken either name.
fn save(root: &Path, folder: &Path, path: &Path, record: &FlightRecord) -> io::Result<bool> {
    let foreign = || io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user");
    DirBuilder::new().recursive(true).mode(0o700).create(root)?;
    for metadata in [fs::symlink_metadata(root)?, fs::metadata(root)?] {
        if !is_own(&metadata) && metadata.uid() != 0 {
            return Err(foreign());
        }
    }
    let is_new = match DirBuilder::new().mode(0o700).create(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => false,
        made => made.map(|()| true)?,
    };
    if !fs::symlink_metadata(folder).map(|folder| folder.is_dir() && is_own(&folder))? {
        return Err(foreign());
    }
    let unfinished = path.with_extension("part");
    let text = serde_json::to_vec_pretty(record)?;
    os::check_file_size(text.len() as u64)?;
    os::open_descriptor(|| fs::write(&unfinished, &text))?;
    fs::rename(unfinished, path).map(|()| is_new)
}

/// Removes only what `save` makes.
fn prune(root: &Path) -> io::Result<()> {
    let ours = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let hash = name.strip_prefix(FOLDER_PREFIX)?;
        // The first release wrote 16 digits and no prefix.
        let hash = hash.strip_prefix("0x").or((hash.len() == 16).then_some(hash))?;
        u64::from_str_radix(hash, 16).ok()?;
        let metadata = entry.metadata().ok().filter(|folder| folder.is_dir() && is_own(folder))?;
        Some((metadata.modified().ok()?, entry.path()))
    };
    let mut folders: Vec<_> = fs::read_dir(root)?.flatten().filter_map(ours).collect();
    folders.sort();
    for (_, folder) in folders.iter().rev().skip(FOLDERS_KEPT) {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path());
        for file in files.filter(|file| is_record(&file.with_extension("json"))) {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}
