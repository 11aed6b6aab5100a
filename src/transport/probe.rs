//! Proves local links before they are used.
//!
//! Mapping can succeed where writes then go astray, or where a kernel that polls never sees them.
//! So each rank writes a word to its outboxes, and then all run `exec/probe.h` on their inboxes.

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::medium::{LinkConfig, LinkEnd, LinkFailure};
use crate::control::Tree;
use crate::device::{Arguments, Kernel, Launch};
use crate::error::{Error, Result};
use crate::kernel_abi::{self, Link, PROBE_AT, ProbeArguments, ProbeLink, ProbeResult, ProbeStage};
use crate::log;

/// Of each attempt. The first lasts some tens of milliseconds if a peer's kernel never runs.
const PATIENCE: [u32; 3] = [16, 64, 256];

/// What a rank found of its link with one peer.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct LinkReport {
    peer: usize,
    has_word: bool,
    has_waited: bool,
    received: u32,
    sent: u32,
}

impl LinkReport {
    /// Of the direction from the peer, given the peer's own report. False if the two kernels should
    /// have run together, and did not.
    fn is_proof(&self, peers: &Self) -> Result<bool> {
        if !self.has_word {
            return Err(Error::device("a test write was lost"));
        }
        if self.received < peers.sent {
            return Err(Error::device("a running kernel does not see the other's writes"));
        }
        Ok(!self.has_waited || peers.sent == ProbeStage::Answer as u32)
    }
}

fn test_word(from: usize, to: usize) -> u64 {
    u64::from_be_bytes([b'p', b'r', b'o', b'b', b'e', 0xff, from as u8, to as u8])
}

/// Leaves the word for `peer`, which must have landed before [`prove`] begins.
pub fn write(config: &LinkConfig, peer: usize, link: &Link) -> Result<()> {
    config.device.write(link.outbox + PROBE_AT, &[test_word(config.local_rank(), peer)])
}

/// Collective. Tries the links with `peers`, which are local ranks, and returns every rank's
/// failures.
pub fn prove(
    tree: &mut Tree,
    config: &LinkConfig,
    mut peers: Vec<usize>,
    links: &[Link],
) -> Result<Vec<LinkFailure>> {
    let (own, mut failures, mut unproved) = (tree.rank, Vec::new(), Vec::new());
    for attempt in 0..PATIENCE.len() {
        let reports = tree.all_gather(poll(config, &peers, links, attempt)?)?;
        unproved.clear();
        for (rank, report) in
            reports.iter().enumerate().flat_map(|(rank, all)| all.iter().map(move |it| (rank, it)))
        {
            let Some(back) = reports[report.peer].iter().find(|it| it.peer == rank) else {
                continue;
            };
            match (report.is_proof(back), back.is_proof(report)) {
                (Err(cause), _) => failures.push((report.peer, rank, cause)),
                (Ok(there), Ok(back)) if !(there && back) => unproved.push((rank, report.peer)),
                _ => {}
            }
        }
        if unproved.is_empty() {
            return Ok(failures);
        }
        peers.retain(|&peer| unproved.contains(&(own, config.ends[peer].rank)));
    }
    for peer in peers.iter().map(|&peer| config.ends[peer].rank) {
        log::alert!(
            "rank {own}: rank {peer}'s writes arrive, but its test kernel never ran beside ours, so the \
             link is not proved; if calls hang, set NCCL_P2P_DISABLE=1"
        );
    }
    Ok(failures)
}

/// It ends even if the peers do not call it.
fn poll(
    config: &LinkConfig,
    peers: &[usize],
    links: &[Link],
    attempt: usize,
) -> Result<Vec<LinkReport>> {
    if peers.is_empty() {
        return Ok(Vec::new());
    }
    let own = config.local_rank();
    let mut probe = ProbeArguments {
        results: config.scratch,
        count: peers.len() as u32,
        unused: 0,
        links: [ProbeLink::default(); kernel_abi::MAX_LINKS],
    };
    for (entry, &peer) in probe.links.iter_mut().zip(peers) {
        *entry = ProbeLink {
            inbox: links[peer].inbox + PROBE_AT,
            outbox: links[peer].outbox + PROBE_AT,
            incoming_word: test_word(peer, own),
            outgoing_word: test_word(own, peer),
            patience: if can_poll_together(config, [own, peer]) { PATIENCE[attempt] } else { 0 },
            attempt: attempt as u32,
        };
    }
    let (mut arguments, words): (Arguments, _) = ([0; _], size_of_val(&probe) / 8);
    arguments[..words].as_mut_bytes().copy_from_slice(probe.as_bytes());
    config.device.run(&Launch::one_block(Kernel::Probe, &arguments, words))?;

    let mut results = vec![ProbeResult::default(); peers.len()];
    config.device.download(results.as_mut_bytes(), config.scratch)?;
    let reports =
        peers.iter().zip(probe.links).zip(results).map(|((&peer, link), result)| LinkReport {
            peer: config.ends[peer].rank,
            has_word: result.word == link.incoming_word,
            has_waited: link.patience != 0,
            received: result.received,
            sent: result.sent,
        });
    Ok(reports.collect())
}

/// Ranks that share a process and a GPU take turns on its set-up stream, so one of the pair must
/// have its own. Two CPUs need no such proof.
fn can_poll_together(config: &LinkConfig, pair: [usize; 2]) -> bool {
    let gpu = |end: &LinkEnd| Some((*end.address, end.device.identity.clone()?));
    let places = pair.map(|index| gpu(&config.ends[index]));
    let is_alone = |place: &Option<_>| {
        place.is_none() || config.ends.iter().filter(|end| gpu(end) == *place).count() == 1
    };
    places.iter().any(Option::is_some) && places.iter().any(is_alone)
}
