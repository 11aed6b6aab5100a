//! One communicator's operations in a group, as the kernels will read them.

use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::{Immutable, IntoBytes};

use super::engine::Engine;
use super::lending::{Lent, Registration};
use super::overlap::{Overlaps, Ranges};
use super::staging::Staging;
use crate::algo::{self, Class, P2pCall, Plan, PlanContext, Reach, Schedule};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::Issued;
use crate::kernel_abi::{self, Access, P2pOp, RemoteEnd};

#[derive(Default)]
pub struct WorkList {
    pub collectives: Vec<kernel_abi::Collective>,
    /// The collectives' routes and offers.
    pub appendices: Vec<u64>,
    /// What the offers rest on.
    pub loans: Vec<Arc<Registration>>,
    pub local_transfers: Vec<P2pOp>,
    pub remote_transfers: Vec<P2pOp>,
    /// One for each port of the remote transfers.
    pub remote_ends: Vec<RemoteEnd>,
    /// The sends that go from copies, and the memory that holds those.
    pub overlaps: Overlaps,
    pub staging: Option<Arc<Staging>>,
    /// They run after all the rest.
    pub additions: Vec<kernel_abi::AddArguments>,
    /// The caller's events, to record when the launch is next in its stream.
    pub events: Vec<usize>,
    /// The caller's limit on the blocks for the collectives.
    pub most_blocks: Option<u32>,
    pub streams: Vec<Stream>,
}

/// The ends of a route's remote links.
pub type RemoteEnds = ArrayVec<[RemoteEnd; 2], { kernel_abi::MAX_LINKS }>;

pub fn resolve(engine: &Engine, schedule: &Schedule, ends: &mut RemoteEnds) -> Result<()> {
    for &(peer, used) in &schedule.remote {
        let end = |sending: bool| match used[usize::from(sending)] {
            true => engine.remote_end(peer.into(), schedule.class, sending),
            false => Ok(RemoteEnd::default()),
        };
        ends.push([end(false)?, end(true)?]);
    }
    Ok(())
}

pub fn append(words: &mut Vec<u64>, items: &[impl IntoBytes + Immutable]) {
    let start = words.len();
    words.resize(start + size_of_val(items) / 8, 0);
    words[start..].as_mut_bytes().copy_from_slice(items.as_bytes());
}

impl WorkList {
    pub fn add_collective(&mut self, plan: &Plan, ends: &RemoteEnds) {
        let mut op = *plan.op();
        if let Plan::Schedule(schedule) = plan {
            op.appendix = self.next_appendix();
            append(&mut self.appendices, &[schedule.route]);
            append(&mut self.appendices, &schedule.hops);
            append(&mut self.appendices, ends);
        }
        self.collectives.push(op);
    }

    /// A collective that runs as `direct` if the other ranks offer their buffers too.
    pub fn add_offer(
        &mut self,
        staged: &kernel_abi::Collective,
        direct: kernel_abi::Collective,
        lent: &Lent,
        ranks: usize,
    ) {
        let appendix = self.next_appendix();
        self.collectives.push(kernel_abi::Collective {
            access: Access::Registered,
            appendix,
            ..*staged
        });
        append(&mut self.appendices, &[direct]);
        (0..ranks).for_each(|rank| append(&mut self.appendices, &[lent.view_for(rank)]));
        for loan in lent.loans() {
            if !self.loans.iter().any(|known| Arc::ptr_eq(known, loan)) {
                self.loans.push(loan.clone());
            }
        }
    }

    /// The encoder refuses a group so large that this wraps.
    fn next_appendix(&self) -> u32 {
        (1 + size_of_val(&self.appendices[..])) as u32
    }

    pub fn add_transfer(&mut self, exchange: P2pCall, context: &PlanContext) {
        match algo::transfer(exchange, context) {
            (Reach::Local, transfer) => self.local_transfers.push(transfer),
            (Reach::Remote, transfer) => self.remote_transfers.push(transfer),
        }
    }

    /// Puts the transfers in the kernels' order, once the group has all of them.
    pub fn complete(&mut self, engine: &Engine) -> Result<()> {
        if !self.local_transfers.is_empty() {
            self.local_transfers.sort_by_key(|transfer| transfer.port);
            let local_rank = engine.agreement.context.local.rank;
            pair_own_transfers(&mut self.local_transfers, local_rank as usize)?;
        }
        self.remote_transfers.sort_by_key(|transfer| transfer.port);
        for port in self.remote_transfers.chunk_by(|a, b| a.port == b.port) {
            self.remote_ends.push(engine.remote_end(
                port[0].peer(),
                Class::P2p,
                port[0].is_send(),
            )?);
        }
        Ok(())
    }

    pub fn transfers(&self) -> impl Iterator<Item = &P2pOp> {
        self.local_transfers.iter().chain(&self.remote_transfers)
    }

    /// After [`Self::complete`]. `written` is what the whole group receives into.
    pub fn stage_overlaps(&mut self, engine: &Arc<Engine>, written: &Ranges) -> Result<()> {
        let Self { local_transfers, remote_transfers, overlaps, .. } = self;
        let bytes = overlaps.find(local_transfers.iter().chain(&*remote_transfers), written);
        if bytes > 0 {
            let area = Staging::take(engine, bytes).map_err(|error| {
                error.within(format_args!(
                    "a group receives into {bytes} bytes that it also sends, and cannot copy them \
                     first (separate buffers need no copy)"
                ))
            })?;
            overlaps.redirect(local_transfers.iter_mut().chain(remote_transfers), area.address());
            self.staging = Some(area);
        }
        Ok(())
    }

    pub fn issued(&self, context: &PlanContext) -> impl Iterator<Item = Issued> {
        let issued = |transfer: &P2pOp, peer| Issued::P2pOp {
            peer,
            sending: transfer.is_send(),
            bytes: transfer.bytes,
        };
        let local = move |each: &P2pOp| issued(each, context.ranks_on_host()[each.peer()].into());
        let collectives = self.collectives.iter();
        collectives
            .map(|op| Issued::Collective { signature: op.signature })
            .chain(self.local_transfers.iter().map(local))
            .chain(self.remote_transfers.iter().map(move |each| issued(each, each.peer())))
    }

    pub fn clear(&mut self) {
        self.collectives.clear();
        self.appendices.clear();
        self.loans.clear();
        self.local_transfers.clear();
        self.remote_transfers.clear();
        self.remote_ends.clear();
        self.overlaps.clear();
        self.staging = None;
        self.additions.clear();
        self.events.clear();
        self.most_blocks = None;
        self.streams.clear();
    }
}

/// Turns each send to this rank itself, and its receive, into one local copy.
fn pair_own_transfers(sorted: &mut Vec<P2pOp>, local_rank: usize) -> Result<()> {
    let start_of = |port| sorted.partition_point(|transfer| transfer.port < port);
    let receives =
        start_of(kernel_abi::port(local_rank, false))..start_of(kernel_abi::port(local_rank, true));
    let sends = receives.end..start_of(kernel_abi::port(local_rank, true) + 1);
    if sends.len() != receives.len() {
        return Err(Error::usage(format!(
            "a group has {} sends to this rank itself and {} receives from it; put each pair in one group",
            sends.len(),
            receives.len()
        )));
    }
    for (send, receive) in sends.zip(receives.clone()) {
        let (sent, wanted) = (sorted[send].bytes, sorted[receive].bytes);
        if sent != wanted {
            return Err(Error::usage(format!(
                "a send of {sent} bytes to this rank itself meets a receive of {wanted}; make them equal"
            )));
        }
        sorted[send].target = sorted[receive].target;
    }
    sorted.drain(receives);
    Ok(())
}
