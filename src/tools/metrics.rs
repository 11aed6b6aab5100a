//! What `oxccl metrics` prints: this host's processes, in Prometheus's text format.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::status::{has_failed, live, longest_wait};
use crate::error::Result;
use crate::health::link_meter::NetTotals;
use crate::health::record::FlightRecord;
use crate::health::snapshot::RankId;
use crate::health::status_endpoint::StatusRequest;

/// A rank's links beyond these are added up, so that an all-to-all makes no series for each pair.
const MOST_LINKS: usize = 64;

type Labels = Vec<(&'static str, String)>;

/// By name: the help text, and the value for each set of labels.
#[derive(Default)]
struct Families(BTreeMap<String, (String, BTreeMap<Labels, f64>)>);

/// No `pids` means all of this user's processes.
pub fn of_running_jobs(pids: &[u32]) -> Result<String> {
    let answers = live::ask(pids, StatusRequest { host_only: true, ..StatusRequest::default() })?;
    let (mut families, mut processes) = (Families::default(), BTreeSet::new());
    for record in &answers.records {
        let Some(own) = record.snapshots.iter().find(|it| it.rank() == record.rank) else {
            continue;
        };
        if processes.insert(own.who.process()) {
            families.add_process(&own.who, record);
        }
        let mut labels = of_process(&own.who);
        labels.extend([
            ("communicator", record.communicator.clone()),
            ("rank", record.rank.to_string()),
        ]);
        let waited = longest_wait(own).unwrap_or(0) as f64 / 1e3;
        let help = "How long the rank's current wait has lasted.";
        families.add("rank_waiting_seconds", help, labels.clone(), waited);
        let help = "Whether the rank has failed.";
        families.add("rank_failed", help, labels.clone(), has_failed(own).into());
        families.add_rank(&labels, record);
    }
    let help = "Processes that have a communicator, and answer.";
    families.add("processes", help, Labels::new(), processes.len() as f64);
    let help = "Processes that use oxccl and do not answer.";
    families.add("silent_processes", help, Labels::new(), answers.problems.len() as f64);
    Ok(families.to_text())
}

fn of_process(who: &RankId) -> Labels {
    let job_rank = who.job_rank.map(|rank| ("job_rank", rank.to_string()));
    job_rank.into_iter().chain([("pid", who.pid.to_string())]).collect()
}

fn with<const N: usize>(labels: &Labels, more: [(&'static str, &str); N]) -> Labels {
    labels.iter().cloned().chain(more.map(|(name, value)| (name, value.into()))).collect()
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Families {
    /// Values with the same labels add up.
    fn add(&mut self, name: &str, help: &str, labels: Labels, value: f64) {
        let family =
            self.0.entry(format!("oxccl_{name}")).or_insert((help.into(), BTreeMap::new()));
        *family.1.entry(labels).or_default() += value;
    }

    fn add_process(&mut self, who: &RankId, record: &FlightRecord) {
        let labels = of_process(who);
        for port in &record.ports {
            self.add_net("port", &with(&labels, [("port", &port.port)]), &port.totals);
        }
        // Every process knows all of the job's, so each gives only its own.
        let own = || record.slow.iter().filter(|it| it.who.process() == who.process());
        let late = own().find(|it| it.link.is_none()).map_or(0.0, |it| it.share);
        let help = "The share of the time that the process costs by coming late, or 0.";
        self.add("slow_rank_cost_ratio", help, labels.clone(), late);
        for (link, share) in own().filter_map(|it| Some((it.link.as_ref()?, it.share))) {
            let (port, host, peer_port) = (&*link.port, &*link.peer.host, &*link.peer_port);
            let labels =
                with(&labels, [("port", port), ("peer_host", host), ("peer_port", peer_port)]);
            let help = "The share of the time that a slow link from the process costs.";
            self.add("slow_link_cost_ratio", help, labels, share);
        }
    }

    fn add_rank(&mut self, labels: &Labels, record: &FlightRecord) {
        let (name, size) = (record.label.as_deref().unwrap_or(""), record.ranks.to_string());
        let info = with(labels, [("name", name), ("size", &size)]);
        self.add("communicator_info", "A communicator's name and size.", info, 1.0);
        let Some(counters) = &record.counters else { return };
        for call in &counters.calls {
            let labels = with(labels, [("kind", &call.kind)]);
            let help = "Calls that kernels have begun, with those of graph replays.";
            self.add("calls_total", help, labels.clone(), call.calls as f64);
            let help = "The calls' counts times the sizes of their types.";
            self.add("call_bytes_total", help, labels.clone(), call.bytes as f64);
            let help = "Time in calls, with their waits.";
            self.add("call_seconds_total", help, labels, seconds(call.time_ns));
        }
        let peer = |rank: Option<usize>| rank.map_or("other".into(), |rank| rank.to_string());
        for wait in &counters.waits {
            let help = "Time in calls until the end of a long wait for the peer.";
            let labels = with(labels, [("peer", &peer(wait.peer))]);
            self.add("wait_seconds_total", help, labels, seconds(wait.time_ns));
        }
        for (index, link) in counters.links.iter().enumerate() {
            let peer = peer((index < MOST_LINKS).then_some(link.peer));
            self.add_net(
                "link",
                &with(labels, [("peer", &peer), ("port", &link.port)]),
                &link.totals,
            );
        }
    }

    fn add_net(&mut self, of: &str, labels: &Labels, totals: &NetTotals) {
        for (name, help, value) in [
            ("sent_bytes", "Bytes sent", totals.sent_bytes as f64),
            ("received_bytes", "Bytes received", totals.received_bytes as f64),
            ("busy_seconds", "Time with a send on its way", seconds(totals.busy_ns)),
            ("retries", "RDMA messages or TCP segments sent again", totals.retries as f64),
            ("failovers", "Times that a connection lost a working rail", totals.failovers as f64),
        ] {
            let help = format!("{help}, by network {of}.");
            self.add(&format!("{of}_{name}_total"), &help, labels.clone(), value);
        }
    }

    fn to_text(&self) -> String {
        let mut text = String::new();
        for (name, (help, series)) in &self.0 {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, value) in series {
                let escape =
                    |it: &str| it.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
                let pairs =
                    labels.iter().map(|(label, value)| format!("{label}=\"{}\"", escape(value)));
                _ = match Vec::from_iter(pairs).join(",") {
                    pairs if pairs.is_empty() => writeln!(text, "{name} {value}"),
                    pairs => writeln!(text, "{name}{{{pairs}}} {value}"),
                };
            }
        }
        text
    }
}
