//! A report as text.

use std::fmt::{self, Display, Formatter};

use super::{CommReport, Report};
use crate::health::snapshot::{Snapshot, name_time};
use crate::health::{name_communicator, name_group};

const HEADINGS: [&str; 8] =
    ["rank", "job-rank", "host", "pid", "state", "collectives", "transfers", "operation"];

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.communicators.is_empty() && self.problems.is_empty() {
            return writeln!(out, "No process of yours on this host has a communicator.");
        }
        for (index, communicator) in self.communicators.iter().enumerate() {
            write!(out, "{}{communicator}", if index == 0 { "" } else { "\n" })?;
        }
        for (index, slow) in self.slow.iter().enumerate() {
            writeln!(out, "{}{}", if index == 0 { "\n" } else { "" }, slow.text)?;
        }
        self.problems.iter().try_for_each(|problem| writeln!(out, "Note: {problem}"))
    }
}

impl Display for CommReport {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let plural = if self.size == 1 { "" } else { "s" };
        let name = name_communicator(&self.name, self.label.as_deref());
        writeln!(out, "Communicator {name} of {} rank{plural}", self.size)?;
        let rows: Vec<_> =
            [HEADINGS.map(String::from)].into_iter().chain(self.ranks.iter().map(row)).collect();
        let widths: [usize; 7] = std::array::from_fn(|column| {
            // The formatter refuses absurd widths, and a record may hold anything.
            rows.iter().map(|row| row[column].len().min(80)).max().unwrap_or(0)
        });
        for [cells @ .., operation] in &rows {
            for (cell, width) in cells.iter().zip(widths) {
                write!(out, "  {cell:width$}")?;
            }
            writeln!(out, "  {operation}")?;
        }
        if self.ranks.len() < self.size {
            writeln!(out, "Nothing is known of {} more.", self.size - self.ranks.len())?;
        }
        if !self.lagging.is_empty() {
            let is_lagging = |rank: &&Snapshot| self.lagging.binary_search(&rank.rank()).is_ok();
            let lagging: Vec<_> = self.ranks.iter().filter(is_lagging).collect();
            writeln!(out, "Lagging: {}", name_group(&lagging))?;
        }
        self.findings.iter().try_for_each(|finding| writeln!(out, "Cause: {finding}"))
    }
}

fn row(rank: &Snapshot) -> [String; 8] {
    let wait = rank.waits.first().filter(|_| rank.is_waiting());
    let state = match wait {
        _ if rank.has_left() => format!("{:?}", rank.state).to_lowercase(),
        _ if rank.silent => "silent".into(),
        Some(_) => "waiting".into(),
        None if rank.has_backlog() => "queued".into(),
        None => "live".into(),
    };
    let operation = match wait {
        Some(wait) => {
            let (call, time) = (rank.name_wait(wait), name_time(wait.lasted_ms));
            format!("{call}, waiting {time} for rank {}", wait.peer)
        }
        None => rank.last_operation().unwrap_or_else(|| "-".into()),
    };
    [
        rank.rank().to_string(),
        rank.who.job_rank.map_or("-".into(), |rank| rank.to_string()),
        rank.who.host.clone(),
        rank.who.pid.to_string(),
        state,
        rank.begun.collectives.to_string(),
        rank.begun.p2p.to_string(),
        operation,
    ]
}
