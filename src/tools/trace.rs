//! What `oxccl trace` writes: a report's calls in the Trace Event format, which Perfetto opens.

mod clocks;

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use self::clocks::{ClockOffsets, holds_all, timed_ranks};
use super::status::{CommReport, Report};
use crate::algo::describe_signature;
use crate::error::{Error, Result};
use crate::health::snapshot::{RankId, Snapshot};
use crate::health::{CallHistory, TimedCall};
use crate::kernel_abi::{HAS_RECEIVES, HAS_SENDS, P2P_BYTES_SHIFT};

/// A shorter wait is not marked, nor one under a tenth of its call.
const SHORTEST_WAIT_NS: i128 = 5000;

pub struct Trace {
    pub json: String,
    /// What the user should know of it.
    pub notes: Vec<String>,
}

/// A process and one of its rows, as the format numbers them.
type Track = (usize, usize);

/// Times are Unix nanoseconds.
struct Slice {
    track: Track,
    category: &'static str,
    name: String,
    start: i128,
    /// An instant has none.
    end: Option<i128>,
    details: Value,
}

impl Trace {
    pub fn new(report: &Report) -> Result<Self> {
        let offsets = ClockOffsets::new(&report.communicators);
        let order = |who: &RankId| (who.job_rank, who.process());
        let ranks = report.communicators.iter().flat_map(|it| &it.ranks);
        let mut processes = BTreeMap::from_iter(ranks.map(|rank| (order(&rank.who), 0)));
        let (mut events, mut slices) = (Vec::new(), Vec::new());
        let describe = |what: &str, (pid, tid): Track, args: Value| json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args});
        for (pid, ((job_rank, (host, own_pid)), number)) in (1..).zip(&mut processes) {
            *number = pid;
            let job_rank = job_rank.map_or(String::new(), |rank| format!("job rank {rank}, "));
            let name = format!("{job_rank}pid {own_pid} on {host}");
            events.push(describe("process_name", (pid, 0), json!({"name": name})));
            events.push(describe("process_sort_index", (pid, 0), json!({"sort_index": pid})));
        }
        let mut rows = processes.len() + 1..;
        for communicator in &report.communicators {
            let drawing = CommDrawing::new(communicator, &offsets);
            // Perfetto shows only the start of a row's name, so that must tell the rows apart.
            let (hash, size) = (&communicator.name, communicator.size);
            let group = communicator.label.clone().unwrap_or_else(|| format!("{size} ranks"));
            for rank in &communicator.ranks {
                for (is_p2p, what) in [(false, "collectives"), (true, "transfers")] {
                    let track = (processes[&order(&rank.who)], rows.next().unwrap_or(0));
                    let before = slices.len();
                    match &rank.history {
                        Some(history) => drawing.calls(rank, history, is_p2p, track, &mut slices),
                        None if !is_p2p => drawing.journal(rank, track, &mut slices),
                        None => {}
                    }
                    let name = format!("{group}: {what} of rank {} in {hash}", rank.rank());
                    let named = || describe("thread_name", track, json!({"name": name}));
                    events.extend((slices.len() > before).then(named));
                }
            }
        }
        let Some(first) = slices.iter().map(|slice| slice.start).min() else {
            let why = report.problems.first().map_or("no rank in sight has made a call", |it| it);
            return Err(Error::argument(format!("there is nothing to draw: {why}")));
        };
        let microseconds = |nanoseconds: i128| nanoseconds as f64 / 1e3;
        for Slice { track: (pid, tid), category, name, start, end, details } in slices {
            let mut event = json!({
                "ph": "i", "cat": category, "name": name, "pid": pid, "tid": tid,
                "ts": microseconds(start - first), "args": details,
            });
            if let Some(end) = end {
                (event["ph"], event["dur"]) = ("X".into(), microseconds(end - start).into());
            }
            events.push(event);
        }
        let start = json!({"start_unix_ms": (first / 1_000_000) as i64});
        let json = json!({"traceEvents": events, "otherData": start}).to_string() + "\n";
        Ok(Self { json, notes: report.problems.clone() })
    }
}

struct CommDrawing<'a> {
    communicator: &'a CommReport,
    offsets: &'a ClockOffsets<'a>,
    /// For each collective that holds all ranks: when the last began it, and which that was.
    last_to_begin: HashMap<u64, (i128, usize)>,
    /// When the report was made.
    now: i128,
}

impl<'a> CommDrawing<'a> {
    fn new(communicator: &'a CommReport, offsets: &'a ClockOffsets<'a>) -> Self {
        let mut last_to_begin = HashMap::new();
        for (rank, history) in timed_ranks(communicator) {
            let offset = offsets.of(rank, history);
            for call in history.collectives.iter().filter(|call| holds_all(call.signature)) {
                let own = (i128::from(call.began_ns) + offset, rank.rank());
                let last = last_to_begin.entry(call.number).or_insert(own);
                *last = own.max(*last);
            }
        }
        let now = i128::from(communicator.unix_ms) * 1_000_000;
        Self { communicator, offsets, last_to_begin, now }
    }

    fn wait(&self, track: Track, peer: usize, start: i128, end: i128) -> Slice {
        let ranks = &self.communicator.ranks;
        let known = ranks.binary_search_by_key(&peer, Snapshot::rank).ok();
        let name = match known.and_then(|at| ranks[at].who.job_rank) {
            Some(job_rank) => format!("wait for job rank {job_rank}"),
            None => format!("wait for rank {peer}"),
        };
        let details = json!({"peer": peer});
        Slice { track, category: "wait", name, start, end: Some(end), details }
    }

    fn calls(
        &self,
        rank: &'a Snapshot,
        history: &CallHistory,
        is_p2p: bool,
        track: Track,
        slices: &mut Vec<Slice>,
    ) {
        let offset = self.offsets.of(rank, history);
        let time = |nanoseconds: u64| i128::from(nanoseconds) + offset;
        // A row's slices may not overlap, not even by a rounding of their times.
        let mut free = i128::MIN;
        for call in if is_p2p { &history.transfers } else { &history.collectives } {
            let start = time(call.began_ns).max(free);
            let end = time(call.last_seen_ns()).max(start);
            free = end + 2;
            let (name, text) = describe_call(call, is_p2p);
            let details = json!({"number": call.number, "call": text, "seen_to_end": call.ended_ns.is_some()});
            let category = if is_p2p { "transfer" } else { "collective" };
            slices.push(Slice { track, category, name, start, end: Some(end), details });
            // A kernel knows only the neighbour that it waits for, which may be waiting too.
            let last =
                self.last_to_begin.get(&call.number).filter(|_| !is_p2p && call.ended_ns.is_some());
            let waited = last.copied().or(call.waited.map(|(peer, until)| (time(until), peer)));
            if let Some((until, peer)) = waited
                && until.min(end) - start >= SHORTEST_WAIT_NS.max((end - start) / 10)
            {
                slices.push(self.wait(track, peer, start + 2, until.min(end - 2)));
            }
        }
    }

    /// For a rank whose kernels' times are not known: when it issued its calls, and its last wait.
    fn journal(&self, rank: &Snapshot, track: Track, slices: &mut Vec<Slice>) {
        let ago = |milliseconds: u64| self.now - i128::from(milliseconds) * 1_000_000;
        slices.extend(rank.journal.iter().map(|op| {
            let (name, start) = (op.call.clone(), ago(op.ms_ago));
            Slice { track, category: "issued", name, start, end: None, details: json!({}) }
        }));
        slices.extend(rank.waits.first().map(|wait| {
            let start = ago(wait.seen_ms_ago.saturating_add(wait.lasted_ms));
            self.wait(track, wait.peer, start, ago(wait.seen_ms_ago))
        }));
    }
}

/// A short name, by which Perfetto picks a colour, and the whole call.
fn describe_call(call: &TimedCall, is_p2p: bool) -> (String, String) {
    if !is_p2p {
        let text = describe_signature(call.signature);
        return (text.split('(').next().unwrap_or_default().into(), text);
    }
    let name = match (call.signature & HAS_SENDS != 0, call.signature & HAS_RECEIVES != 0) {
        (true, true) => "sendrecv",
        (true, false) => "send",
        (false, true) => "recv",
        (false, false) => {
            return ("exchange".into(), "the sends and receives of a collective".into());
        }
    };
    (name.into(), format!("{name} of {} bytes", call.signature >> P2P_BYTES_SHIFT))
}
