//! Algorithms for ranks that are not a full mesh. A route has a few hops whatever the rank count:
//! a ring repeats them in rounds, and a tree names only this rank's neighbours.

mod chain;
mod forest;
mod ring;
mod tree;

use arrayvec::ArrayVec;

use super::chunks::{self, Cut};
use super::geometry::Class;
use super::placement::MAX_RINGS;
use super::templates::Parts;
use super::{Call, Outlook, reduction};
use crate::wire::{self, Address, Duty, Hop, MAX_HOPS, MAX_LINKS, Place, Protocol, Route, Shape};

pub use chain::chain;
pub use ring::ring;
pub use tree::{small_tree, tree};

/// A chunk that crosses the network is worth another lane only from this size.
const FAR_GRAIN: u64 = 32 << 10;
/// Stages between a send and its receive, by which a network's latency is hidden.
const FAR_STAGES: usize = 2;

/// A far rank, and whether the route receives from it and sends to it.
pub type FarUse = (u16, [bool; 2]);

/// One rank's part in a routed collective.
#[derive(Clone, Debug)]
pub struct Itinerary {
    pub op: wire::Collective,
    pub route: Route,
    /// Variant by variant.
    pub hops: ArrayVec<Hop, { MAX_HOPS * MAX_RINGS }>,
    pub far: ArrayVec<FarUse, MAX_LINKS>,
    pub class: Class,
}

/// Only numbers and compares the call, whose data travels as transfers.
pub fn announcement(call: &Call, outlook: &Outlook) -> Itinerary {
    let mut draft = Draft::new(call, outlook, Cut::new(Parts::Whole, 0, 1), Class::Small, 1);
    draft.variants(1, |_, _| {});
    draft.finish()
}

/// An itinerary in the making.
struct Draft<'a> {
    call: &'a Call,
    outlook: &'a Outlook,
    host: usize,
    seat: usize,
    itinerary: Itinerary,
}

impl<'a> Draft<'a> {
    /// A slot must hold `widening` times a chunk.
    fn new(call: &'a Call, outlook: &'a Outlook, cut: Cut, class: Class, widening: u32) -> Self {
        let far = outlook.far[class as usize];
        let grain = if outlook.placement.spans_hosts() { FAR_GRAIN } else { chunks::FIFO_GRAIN };
        let dealt = chunks::deal(cut.part_bytes, far.lanes, grain, far.slot_bytes / widening);
        let op = chunks::descriptor(call, outlook.placement.ranks(), cut, dealt, Protocol::Fifo);
        let route = Route {
            order: 0,
            merged_operand: reduction::merged_operand(call),
            parts: 1,
            turn: 0,
            rounds: 1,
            last_stage: 0,
            braid_shift: 0,
            widening: widening as u8,
            variants: 1,
            hop_count: 0,
            far_links: 0,
        };
        let (host, seat) = outlook.placement.seat_of(outlook.rank);
        let itinerary = Itinerary { op, route, hops: ArrayVec::new(), far: ArrayVec::new(), class };
        Self { call, outlook, host, seat, itinerary }
    }

    /// A copy that is due in every round, and as yet has no source and no target.
    fn hop(&self, stage: usize, position: usize) -> Hop {
        Hop {
            from: 0,
            to: 0,
            input: 0,
            output: 0,
            total_bytes: self.itinerary.op.total_bytes,
            position: position as u32,
            first_round: 0,
            end_round: self.itinerary.route.rounds,
            stage: stage as u16,
            shape: Shape::Fused,
            duty: Duty::Move,
            input_place: Place::Nowhere,
            output_place: Place::Nowhere,
            own_position: 0,
            input_is_merged: false,
        }
    }

    /// Leaves out a hop that has nothing to do.
    fn push(&mut self, hop: Hop) {
        let local = hop.shape != Shape::PerPeer && hop.output_place != Place::Nowhere;
        if hop.first_round < hop.end_round && (hop.from | hop.to != 0 || local) {
            self.itinerary.hops.push(hop);
        }
    }

    fn link(&mut self, rank: usize, sending: bool) -> u64 {
        let (host, seat) = self.outlook.placement.seat_of(rank);
        if host == self.host {
            return 1 << seat;
        }
        let far = &mut self.itinerary.far;
        let index = far.iter().position(|link| usize::from(link.0) == rank).unwrap_or_else(|| {
            far.push((rank as u16, [false; 2]));
            far.len() - 1
        });
        far[index].1[usize::from(sending)] = true;
        1 << (self.outlook.near.ranks as usize + index)
    }

    fn link_from(&mut self, rank: usize) -> u64 {
        self.link(rank, false)
    }

    fn link_to(&mut self, rank: usize) -> u64 {
        self.link(rank, true)
    }

    /// The links to the first `seats` of this host, but for this rank's own.
    fn first_seats(&self, seats: usize) -> u64 {
        u64::MAX >> (MAX_LINKS - seats) & !(1 << self.seat)
    }

    fn near_links(&self) -> u64 {
        self.first_seats(self.outlook.near.ranks as usize)
    }

    /// Has `fill` push the hops of up to `most` variants, and pads them to one length.
    fn variants(&mut self, most: usize, mut fill: impl FnMut(&mut Self, usize)) {
        let variants = most.min(self.itinerary.op.lanes.into());
        let mut lengths = ArrayVec::<usize, MAX_RINGS>::new();
        for variant in 0..variants {
            let before = self.itinerary.hops.len();
            fill(self, variant);
            lengths.push(self.itinerary.hops.len() - before);
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let idle = Hop { end_round: 0, ..self.hop(0, 0) };
        for (variant, length) in lengths.into_iter().enumerate() {
            (length..longest)
                .for_each(|at| self.itinerary.hops.insert(variant * longest + at, idle));
        }
        self.itinerary.route.variants = variants as u8;
        self.itinerary.route.hop_count = longest as u8;
    }

    fn finish(mut self) -> Itinerary {
        let Itinerary { op, route, hops, far, .. } = &mut self.itinerary;
        let one_chunk = op.part_bytes <= u64::from(op.lanes) * u64::from(op.chunk_bytes);
        // With one item there is nothing to overlap, and the idle ticks would only cost time.
        op.lag = (!one_chunk || route.rounds > 1).into();
        route.braid_shift = (!one_chunk && route.rounds > 1).into();
        route.last_stage = hops.iter().map(|hop| hop.stage).max().unwrap_or(0);
        route.far_links = far.len() as u32;
        self.itinerary
    }
}

/// Says what a hop does, one clause at a time.
trait Clauses: Sized {
    fn between(self, from: u64, to: u64) -> Self;
    fn reading(self, buffer: Address, place: Place) -> Self;
    fn writing(self, buffer: Address, place: Place) -> Self;
    fn during(self, rounds: std::ops::Range<usize>) -> Self;
    fn per_peer(self) -> Self;
    /// Reduces what it receives with its input. With nothing to receive, it stays a copy.
    fn merging(self) -> Self;
    fn finishing(self) -> Self;
}

impl Clauses for Hop {
    fn between(self, from: u64, to: u64) -> Self {
        Self { from, to, ..self }
    }

    fn reading(self, input: Address, input_place: Place) -> Self {
        Self { input, input_place, ..self }
    }

    fn writing(self, output: Address, output_place: Place) -> Self {
        Self { output, output_place, ..self }
    }

    fn during(self, rounds: std::ops::Range<usize>) -> Self {
        Self { first_round: rounds.start as u16, end_round: rounds.end as u16, ..self }
    }

    fn per_peer(self) -> Self {
        Self { shape: Shape::PerPeer, ..self }
    }

    fn merging(self) -> Self {
        Self { duty: if self.from == 0 { Duty::Move } else { Duty::Merge }, ..self }
    }

    fn finishing(self) -> Self {
        Self { duty: Duty::Finish, ..self }
    }
}
