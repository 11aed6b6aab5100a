//! One communicator's operations in a group, as the kernels will read them.

use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::{Immutable, IntoBytes};

use super::engine::Engine;
use super::lending::{Lent, Loan};
use super::overlap::{Overlaps, Ranges};
use super::staging::Staging;
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::Issued;
use crate::plan::{self, Class, Exchange, Itinerary, Outlook, Plan, Reach};
use crate::wire::{self, Access, FarEnd, Transfer};

#[derive(Default)]
pub struct Lists {
    pub collectives: Vec<wire::Collective>,
    /// The collectives' routes and offers.
    pub appendices: Vec<u64>,
    /// What the offers rest on.
    pub loans: Vec<Arc<Loan>>,
    pub near_transfers: Vec<Transfer>,
    pub far_transfers: Vec<Transfer>,
    /// One for each port of the far transfers.
    pub far_ends: Vec<FarEnd>,
    /// The sends that go from copies, and the memory that holds those.
    pub overlaps: Overlaps,
    pub staging: Option<Arc<Staging>>,
    /// They run after all the rest.
    pub additions: Vec<wire::AddArguments>,
    /// The caller's events, to record when the launch is next in its stream.
    pub events: Vec<usize>,
    /// The caller's limit on the blocks for the collectives.
    pub most_blocks: Option<u32>,
    pub streams: Vec<Stream>,
}

/// The ends of a route's far links.
pub type FarEnds = ArrayVec<[FarEnd; 2], { wire::MAX_LINKS }>;

pub fn resolve(engine: &Engine, itinerary: &Itinerary, ends: &mut FarEnds) -> Result<()> {
    for &(peer, used) in &itinerary.far {
        let end = |sending: bool| match used[usize::from(sending)] {
            true => engine.far_end(peer.into(), itinerary.class, sending),
            false => Ok(FarEnd::default()),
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

impl Lists {
    pub fn add_collective(&mut self, plan: &Plan, ends: &FarEnds) {
        let mut op = *plan.op();
        if let Plan::Route(itinerary) = plan {
            op.route = self.next_appendix();
            append(&mut self.appendices, &[itinerary.route]);
            append(&mut self.appendices, &itinerary.hops);
            append(&mut self.appendices, ends);
        }
        self.collectives.push(op);
    }

    /// A collective that runs as `direct` if the other ranks offer their buffers too.
    pub fn add_offer(
        &mut self,
        staged: &wire::Collective,
        direct: wire::Collective,
        lent: &Lent,
        ranks: usize,
    ) {
        let route = self.next_appendix();
        self.collectives.push(wire::Collective { access: Access::Offer, route, ..*staged });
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

    pub fn add_transfer(&mut self, exchange: Exchange, outlook: &Outlook) {
        match plan::transfer(exchange, outlook) {
            (Reach::Near, transfer) => self.near_transfers.push(transfer),
            (Reach::Far, transfer) => self.far_transfers.push(transfer),
        }
    }

    /// Puts the transfers in the kernels' order, once the group has all of them.
    pub fn complete(&mut self, engine: &Engine) -> Result<()> {
        if !self.near_transfers.is_empty() {
            self.near_transfers.sort_by_key(|transfer| transfer.port);
            let seat = engine.agreement.outlook.near.rank;
            pair_own_transfers(&mut self.near_transfers, seat as usize)?;
        }
        self.far_transfers.sort_by_key(|transfer| transfer.port);
        for port in self.far_transfers.chunk_by(|a, b| a.port == b.port) {
            self.far_ends.push(engine.far_end(
                port[0].peer(),
                Class::Transfers,
                port[0].is_send(),
            )?);
        }
        Ok(())
    }

    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.near_transfers.iter().chain(&self.far_transfers)
    }

    /// After [`Self::complete`]. `written` is what the whole group receives into.
    pub fn stage_overlaps(&mut self, engine: &Arc<Engine>, written: &Ranges) -> Result<()> {
        let Self { near_transfers, far_transfers, overlaps, .. } = self;
        let bytes = overlaps.find(near_transfers.iter().chain(&*far_transfers), written);
        if bytes > 0 {
            let area = Staging::take(engine, bytes).map_err(|error| {
                error.within(format_args!(
                    "a group receives into {bytes} bytes that it also sends, and cannot copy them \
                     first (separate buffers need no copy)"
                ))
            })?;
            overlaps.redirect(near_transfers.iter_mut().chain(far_transfers), area.address());
            self.staging = Some(area);
        }
        Ok(())
    }

    pub fn issued(&self, outlook: &Outlook) -> impl Iterator<Item = Issued> {
        let issued = |transfer: &Transfer, peer| Issued::Transfer {
            peer,
            sending: transfer.is_send(),
            bytes: transfer.bytes,
        };
        let near = move |each: &Transfer| issued(each, outlook.near_ranks()[each.peer()].into());
        let collectives = self.collectives.iter();
        collectives
            .map(|op| Issued::Collective { signature: op.signature })
            .chain(self.near_transfers.iter().map(near))
            .chain(self.far_transfers.iter().map(move |each| issued(each, each.peer())))
    }

    pub fn clear(&mut self) {
        self.collectives.clear();
        self.appendices.clear();
        self.loans.clear();
        self.near_transfers.clear();
        self.far_transfers.clear();
        self.far_ends.clear();
        self.overlaps.clear();
        self.staging = None;
        self.additions.clear();
        self.events.clear();
        self.most_blocks = None;
        self.streams.clear();
    }
}

/// Turns each send to this rank itself, and its receive, into one local copy.
fn pair_own_transfers(sorted: &mut Vec<Transfer>, seat: usize) -> Result<()> {
    let start_of = |port| sorted.partition_point(|transfer| transfer.port < port);
    let receives = start_of(wire::port(seat, false))..start_of(wire::port(seat, true));
    let sends = receives.end..start_of(wire::port(seat, true) + 1);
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
