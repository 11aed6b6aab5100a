//! Where `oxccl status` asks a process about its communicators.
//!
//! The status endpoint is one `memfd` in each process. The command opens it through `/proc/PID/fd`,
//! which the kernel allows only to the same user, so there is no socket to guard and no file to
//! leave behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;
use rustix::io::Errno;

use super::Health;
use super::monitor::RankMonitor;
use super::record::{self, FlightRecord};
use super::snapshot::Snapshot;
use crate::error::Result;
use crate::os::{Mapping, SharedFile};

/// The `memfd`'s name. It is fixed, since the command and the library may be of different builds.
pub const NAME: &str = "oxccl-desk";
/// A survey that some ranks do not answer ends after this.
const LONGEST_SURVEY_MS: u64 = 5000;
const LONGEST_WORK: Duration = Duration::from_millis(LONGEST_SURVEY_MS + 2000);
/// A process that has not taken the question by now does not run.
const LONGEST_SILENCE: Duration = Duration::from_millis(1500);

const VERSION: usize = 0;
const PID: usize = 1;
const IDLE: usize = 2;
/// The command raises this. The watchdog copies it to `TAKEN`, and when done to `ANSWERED`.
const ASKED: usize = 3;
const TAKEN: usize = 4;
const ANSWERED: usize = 5;
const LENGTH: usize = 6;
/// A [`StatusRequest`], as bits.
const REQUEST: usize = 7;
const BODY_AT: u64 = 64;
/// A host's ranks share this many timed calls of each kind in an answer.
const ANSWERED_CALLS: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct StatusRequest {
    /// Whether the command asks only some processes.
    pub alone: bool,
    /// Whether it wants the latest calls.
    pub with_history: bool,
    /// Whether it does without the ranks on other hosts.
    pub host_only: bool,
}

impl StatusRequest {
    fn encode(self) -> u64 {
        u64::from(self.alone) | u64::from(self.with_history) << 1 | u64::from(self.host_only) << 2
    }

    fn decode(word: u64) -> Self {
        Self { alone: word & 1 != 0, with_history: word & 2 != 0, host_only: word & 4 != 0 }
    }
}

pub(super) struct StatusEndpoint {
    file: SharedFile,
    head: Mapping,
    /// While a question is open: since when, and the ranks that make surveys for it.
    open: Option<(u64, Vec<(u64, usize)>)>,
    request: StatusRequest,
}

impl StatusEndpoint {
    pub fn open() -> Result<Self> {
        let file = SharedFile::new(NAME, BODY_AT)?;
        let (head, request) = (file.map(0, BODY_AT)?, StatusRequest::default());
        let endpoint = Self { head, file, open: None, request };
        endpoint.word(PID).store(std::process::id().into(), Release);
        endpoint.word(VERSION).store(record::VERSION.into(), Release);
        Ok(endpoint)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        &self.head.words()[index]
    }

    /// A watchdog with no communicator sleeps, and answers nobody.
    pub fn set_idle(&self, is_idle: bool) {
        self.word(IDLE).store(is_idle.into(), Release);
    }

    pub fn poll(&mut self, ranks: &mut [(Arc<Health>, &mut RankMonitor)], now: u64) {
        let key = |health: &Health| (health.name, health.rank);
        let asked = self.word(ASKED).load(Acquire);
        if self.word(TAKEN).swap(asked, Release) != asked {
            let mut surveyors = Vec::new();
            self.request = StatusRequest::decode(self.word(REQUEST).load(Acquire));
            let StatusRequest { alone, with_history, host_only } = self.request;
            let surveys = |it: &Health| !host_only && !it.is_all_local() && speaks(it, alone);
            for (health, monitor) in ranks.iter_mut().filter(|rank| surveys(&rank.0)) {
                monitor.relay.survey(health, with_history, now);
                surveyors.push(key(health));
            }
            self.open = Some((now, surveyors));
        }
        let Some((since, surveyors)) = &self.open else { return };
        let is_surveying = |(health, monitor): &(Arc<Health>, &mut RankMonitor)| {
            surveyors.contains(&key(health)) && monitor.relay.surveyed.len() < health.ranks()
        };
        if now - since < LONGEST_SURVEY_MS && ranks.iter().any(is_surveying) {
            return;
        }
        let mut records = Vec::new();
        for (health, monitor) in ranks.iter_mut().filter(|(health, _)| !health.own.is_closed()) {
            let mut known = std::mem::take(&mut monitor.relay.surveyed);
            if self.request.with_history && speaks(health, self.request.alone) {
                known.extend(health.host_snapshots_with_history(ANSWERED_CALLS));
            } else {
                known.extend(health.host_snapshots().into_iter().map(|(at, it)| (at, it.brief())));
            }
            let mut record = FlightRecord::new(health, None, known);
            // The command has a working directory of its own.
            let root = health.policy.record_dir.as_ref().and_then(|it| path::absolute(it).ok());
            record.record_dir = root.map(Into::into);
            let others = std::mem::take(&mut monitor.relay.surveyed_others);
            records.extend(others.into_iter().map(|it| FlightRecord::of_other(it, record.unix_ms)));
            records.push(record);
        }
        self.open = None;
        self.answer(asked, &records);
    }

    fn answer(&self, question: u64, records: &[FlightRecord]) {
        self.word(ANSWERED).store(0, Release);
        let body = serde_json::to_vec(records).unwrap_or_default();
        let length = rustix::io::pwrite(&self.file.0, &body, BODY_AT).unwrap_or(0);
        self.word(LENGTH).store(length as u64, Release);
        self.word(ANSWERED).store(question, Release);
    }
}

/// Where all processes of a host are asked, one of them is enough to speak for the other ranks.
fn speaks(health: &Health, alone: bool) -> bool {
    let is_able = |snapshot: &&Snapshot| !snapshot.closed && !snapshot.silent;
    alone || health.host_snapshots().values().find(is_able).map(Snapshot::rank) == Some(health.rank)
}

pub enum StatusReply {
    Pending,
    /// The process does not run.
    Silent,
    Done(Vec<FlightRecord>),
}

/// A question at another process's status endpoint.
pub struct StatusQuery {
    file: File,
    request: StatusRequest,
    began: Instant,
    /// Its number and its time, once it has been asked.
    question: Option<(u64, Instant)>,
}

impl StatusQuery {
    /// `pid` is what the process calls itself. Gives `None` for a forked child's copy of the file.
    pub fn begin(path: &Path, pid: u32, request: StatusRequest) -> io::Result<Option<Self>> {
        let file = File::options().read(true).write(true).open(path)?;
        let query = Self { file, request, began: Instant::now(), question: None };
        if query.word(PID)? != u64::from(pid) {
            return Ok(None);
        }
        let version = query.word(VERSION)?;
        if version != u64::from(record::VERSION) {
            return Err(io::Error::other(format!(
                "it speaks version {version}, and this command {}; use the command that came with \
                 its library",
                record::VERSION
            )));
        }
        Ok(Some(query))
    }

    fn word(&self, index: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, 8 * index as u64)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    /// Commands take turns, since each wants an answer of its own. One that is stopped in its turn
    /// holds up the others only for a while.
    fn ask(&mut self) -> io::Result<()> {
        let locked = rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive);
        if locked != Err(Errno::WOULDBLOCK) || self.began.elapsed() >= LONGEST_WORK {
            let question = self.word(ASKED)?.wrapping_add(1);
            self.file.write_all_at(&self.request.encode().to_ne_bytes(), 8 * REQUEST as u64)?;
            self.file.write_all_at(&question.to_ne_bytes(), 8 * ASKED as u64)?;
            self.question = Some((question, Instant::now()));
        }
        Ok(())
    }

    pub fn poll(&mut self) -> io::Result<StatusReply> {
        let Some((question, asked_at)) = self.question else {
            return self.ask().map(|()| StatusReply::Pending);
        };
        let answered = self.word(ANSWERED)?;
        if answered >= question {
            let room = self.file.metadata()?.len().saturating_sub(BODY_AT);
            let mut body = vec![0; self.word(LENGTH)?.min(room) as usize];
            self.file.read_exact_at(&mut body, BODY_AT)?;
            // Another command's answer may have come in between.
            if self.word(ANSWERED)? == answered {
                return Ok(StatusReply::Done(serde_json::from_slice(&body)?));
            }
        }
        let patience = if self.word(TAKEN)? >= question { LONGEST_WORK } else { LONGEST_SILENCE };
        Ok(match self.word(IDLE)? {
            0 if asked_at.elapsed() < patience => StatusReply::Pending,
            0 => StatusReply::Silent,
            _ => StatusReply::Done(Vec::new()),
        })
    }
}
