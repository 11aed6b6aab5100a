//! Proves local links before they are used.
//!
//! Mapping can succeed where writes then go astray, or where a kernel that polls never sees them.
//! So each rank writes a word to its outboxes, and then all run `exec/probe.h` on their inboxes.

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::medium::LinkConfig;
use crate::device::{Arguments, Kernel, Launch};
use crate::error::{Error, Result};
use crate::kernel_abi::{self, Link, PROBE_AT, ProbeArguments, ProbeLink, ProbeResult};

/// What a rank found of its link with one peer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LinkReport {
    /// A local rank.
    pub peer: usize,
    has_word: bool,
    received: u32,
    sent: u32,
}

impl LinkReport {
    /// Of the direction from the peer, given the peer's own report.
    pub fn check(&self, peers: &Self) -> Result<()> {
        if !self.has_word {
            return Err(Error::device("a test write was lost"));
        }
        if self.received < peers.sent {
            return Err(Error::device("a running kernel does not see the other's writes"));
        }
        Ok(())
    }
}

fn test_word(from: usize, to: usize) -> u64 {
    u64::from_be_bytes([b'p', b'r', b'o', b'b', b'e', 0xff, from as u8, to as u8])
}

/// Leaves the word for `peer`, which must have landed before that rank polls.
pub fn write(config: &LinkConfig, peer: usize, link: &Link) -> Result<()> {
    config.device.write(link.outbox + PROBE_AT, &[test_word(config.local_rank(), peer)])
}

/// The `peers` must call this at about the same time. It ends even if they do not.
pub fn poll(config: &LinkConfig, peers: &[usize], links: &[Link]) -> Result<Vec<LinkReport>> {
    if peers.is_empty() {
        return Ok(Vec::new());
    }
    let own = config.local_rank();
    let mut probe = ProbeArguments {
        results: config.scratch,
        count: peers.len() as u32,
        waits: can_poll_at_once(config).into(),
        links: [ProbeLink::default(); kernel_abi::MAX_LINKS],
    };
    for (entry, &peer) in probe.links.iter_mut().zip(peers) {
        *entry = ProbeLink {
            inbox: links[peer].inbox + PROBE_AT,
            outbox: links[peer].outbox + PROBE_AT,
            incoming_word: test_word(peer, own),
            outgoing_word: test_word(own, peer),
        };
    }
    let (mut arguments, words): (Arguments, _) = ([0; _], size_of_val(&probe) / 8);
    arguments[..words].as_mut_bytes().copy_from_slice(probe.as_bytes());
    config.device.run(&Launch::one_block(Kernel::Probe, &arguments, words))?;

    let mut results = vec![ProbeResult::default(); peers.len()];
    config.device.download(results.as_mut_bytes(), config.scratch)?;
    let report = |(&peer, ProbeResult { word, received, sent })| LinkReport {
        peer,
        has_word: word == test_word(peer, own),
        received,
        sent,
    };
    Ok(peers.iter().zip(results).map(report).collect())
}

/// Ranks that share a process and a GPU share its set-up stream too, and CPUs need no such proof.
fn can_poll_at_once(config: &LinkConfig) -> bool {
    let place = |index: usize| (config.ends[index].address, &config.ends[index].device.identity);
    let is_alone = |index| (0..index).all(|other| place(other) != place(index));
    config.ends.iter().any(|end| end.device.identity.is_some())
        && (0..config.ends.len()).all(is_alone)
}
