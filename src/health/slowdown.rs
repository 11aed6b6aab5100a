//! A rank or a link that holds its job up, and those that this process knows of.

use std::fmt;

use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};

use super::snapshot::{RankId, name_time};
use crate::os::PerProcess;

/// Of the whole job, the costliest first. The watchdog keeps it up to date.
pub static KNOWN: PerProcess<Mutex<Vec<Slowdown>>> = PerProcess::new();

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slowdown {
    /// The late rank, or the one that sends on the slow link.
    pub who: RankId,
    pub link: Option<SlowLink>,
    /// Where it shows.
    pub communicator: String,
    /// How much longer it takes than its peers: 0.1 is a tenth.
    pub excess: f64,
    /// The share of the time that this costs.
    pub share: f64,
    /// How long the calls took on which this rests.
    pub observed_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowLink {
    pub port: String,
    pub peer: RankId,
    pub peer_port: String,
    pub bytes_per_second: f64,
    pub usual_bytes_per_second: f64,
}

impl Slowdown {
    /// A link's two ends, each as a host and a port.
    pub fn ports(&self) -> Option<[(&str, &str); 2]> {
        let link = self.link.as_ref()?;
        Some([(&self.who.host, &link.port), (&link.peer.host, &link.peer_port)])
    }

    /// Whether both name the same rank, or the same link in either direction.
    fn has_same_cause(&self, other: &Self) -> bool {
        match (self.ports(), other.ports()) {
            (Some([from, to]), Some(others)) => others == [from, to] || others == [to, from],
            (None, None) => self.who.process() == other.who.process(),
            _ => false,
        }
    }
}

/// One for each cause, the costliest first.
pub fn distinct(all: impl IntoIterator<Item = Slowdown>) -> Vec<Slowdown> {
    let (mut all, mut kept) = (Vec::from_iter(all), Vec::<Slowdown>::new());
    all.sort_by(|a, b| b.share.total_cmp(&a.share));
    for slowdown in all {
        if !kept.iter().any(|other| other.has_same_cause(&slowdown)) {
            kept.push(slowdown);
        }
    }
    kept
}

impl fmt::Display for Slowdown {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let process = |who: &RankId| match who.job_rank {
            Some(rank) => format!("job rank {rank}, pid {}", who.pid),
            None => format!("pid {}", who.pid),
        };
        let (own, host) = (process(&self.who), &self.who.host);
        match &self.link {
            Some(link) => write!(
                out,
                "Slow link: {} on {host} ({own}) sends to {} on {} ({}) at {:.3} GB/s, where \
                 others reach {:.3}.",
                link.port,
                link.peer_port,
                link.peer.host,
                process(&link.peer),
                link.bytes_per_second / 1e9,
                link.usual_bytes_per_second / 1e9,
            ),
            None => {
                let longer = match self.excess {
                    ..10.0 => format!("{:.0}%", 100.0 * self.excess),
                    _ => "far".into(),
                };
                write!(
                    out,
                    "Slow rank: {own} on {host}, takes {longer} longer between calls than its \
                     peers, which wait for it."
                )
            }
        }?;
        let (share, time) = (100.0 * self.share, name_time(self.observed_ms));
        write!(
            out,
            " That costs {share:.0}% of the time (over {time} in communicator {})",
            self.communicator
        )
    }
}
