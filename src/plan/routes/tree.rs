//! Across hosts, in logarithmic time: the buffer is cut into a part for each rail, the ranks of a
//! host hand each part to its owner, and the owners of one rail form a tree over the hosts.

use super::forest::Forest;
use super::{Clauses, Draft, FAR_STAGES, Itinerary};
use crate::plan::chunks::Cut;
use crate::plan::geometry::Class;
use crate::plan::templates::Parts;
use crate::plan::{Call, Collective, DataType, Operator, Outlook, reduction};
use crate::wire::Place::{Flat, Nowhere, Part, Zeros};
use crate::wire::{Address, Hop};

/// A small message costs trips and not bytes, so its trees are wide.
const SMALL_RADIX: usize = 8;

/// For all-reduce, reduce and broadcast. Odd lanes use the mirror image of the even lanes' trees.
pub fn tree(call: &Call, outlook: &Outlook) -> Itinerary {
    let rails = outlook.placement.rails();
    let cut = Cut::new(Parts::Cut, call.bytes(), rails);
    let mut draft = Draft::new(call, outlook, cut, Class::Bulk, 1);
    draft.variants(2, |draft, variant| Climb::new(draft, rails, 2, variant == 1).run());
    draft.finish()
}

/// For a call whose whole result fits in one small slot: one rail, one lane and one chunk.
pub fn small_tree(call: &Call, outlook: &Outlook) -> Itinerary {
    let (part, total) = (call.bytes(), outlook.whole_bytes(call));
    let (own_start, own_end) = (outlook.rank as u64 * part, (outlook.rank as u64 + 1) * part);
    let mut draft = Draft::new(call, outlook, Cut::new(Parts::Whole, total, 1), Class::Small, 1);
    let copy = |draft: &mut Draft, (input, place), output, total_bytes| {
        let hop = Hop { total_bytes, ..draft.hop(0, 0) };
        draft.push(hop.reading(input, place).writing(output, Flat));
    };
    draft.variants(1, |draft, _| match call.collective {
        // Parts of a few bytes cannot travel one by one in logarithmic time. But a sum of bytes,
        // with zeros in the place of the other ranks' parts, gathers them all at once.
        Collective::AllGather => {
            copy(draft, (call.input, Flat), call.output + own_start, part);
            copy(draft, (0, Zeros), call.output, own_start);
            copy(draft, (0, Zeros), call.output + own_end, total - own_end);
            let (collective, data_type) = (Collective::AllReduce, DataType::U8);
            let sum = Call { collective, data_type, operator: Operator::Sum, ..*call };
            let Itinerary { op, route, .. } = &mut draft.itinerary;
            (op.reduction, op.operand) = reduction::encode(&sum, 2);
            route.merged_operand = reduction::merged_operand(&sum);
            Climb::new(draft, 1, SMALL_RADIX, false).all_reduce(call.output, call.output);
        }
        Collective::ReduceScatter => {
            Climb::new(draft, 1, SMALL_RADIX, false).all_reduce(call.input, outlook.scratch);
            copy(draft, (outlook.scratch + own_start, Flat), call.output, part);
        }
        _ => Climb::new(draft, 1, SMALL_RADIX, false).run(),
    });
    draft.finish()
}

/// One variant's hops. Stage 0 hands parts to their owners, and stage 1 is an owner's first.
struct Climb<'a, 'b> {
    draft: &'a mut Draft<'b>,
    forest: Forest,
    seat: usize,
    is_owner: bool,
    /// The links to the other owners on this host.
    owners: u64,
    near: u64,
}

impl<'a, 'b> Climb<'a, 'b> {
    fn new(draft: &'a mut Draft<'b>, rails: usize, radix: usize, mirrored: bool) -> Self {
        let forest = Forest { hosts: draft.outlook.placement.hosts(), roots: 1, radix, mirrored };
        let (seat, owners, near) = (draft.seat, draft.first_seats(rails), draft.near_links());
        Self { draft, forest, seat, is_owner: seat < rails, owners, near }
    }

    fn run(self) {
        let call = self.draft.call;
        match call.collective {
            Collective::Reduce => self.reduce(),
            Collective::Broadcast => self.broadcast(),
            _ => self.all_reduce(call.input, call.output),
        }
    }

    /// The links to this rail's ranks on `hosts`.
    fn links(&mut self, hosts: impl IntoIterator<Item = usize>, sending: bool) -> u64 {
        let placement = &self.draft.outlook.placement;
        let ranks = hosts.into_iter().map(|host| placement.members(host)[self.seat]);
        ranks.fold(0, |links, rank| links | self.draft.link(rank.into(), sending))
    }

    fn deal(&self, input: Address) -> Hop {
        self.draft.hop(0, 0).per_peer().between(0, self.owners).reading(input, Part)
    }

    fn collect(&mut self, stage: usize, output: Address) {
        let hop = self.draft.hop(stage, 0).per_peer();
        self.draft.push(hop.between(self.owners, 0).writing(output, Part));
    }

    /// The roots of several trees exchange their sums, which saves a trip over a single root.
    fn all_reduce(mut self, input: Address, output: Address) {
        self.forest.roots = self.forest.radix.min(self.forest.hosts);
        let (forest, host) = (self.forest, self.draft.host);
        let down_stage = 1 + FAR_STAGES * (2 * forest.depth(host) + 1);
        self.draft.push(self.deal(input));
        if self.is_owner {
            let parent = forest.parent(host);
            // Numbered first, so that every root reduces the roots in the same order.
            let roots = forest.roots().filter(|&root| parent.is_none() && root != host);
            let above = roots.chain(parent);
            let (from_above, to_above) =
                (self.links(above.clone(), false), self.links(above, true));
            let from_below = self.near | self.links(forest.children(host), false);
            let to_below = self.near | self.links(forest.children(host), true);
            let up = self.draft.hop(1, self.seat).between(from_below, to_above);
            let mut up = up.reading(input, Part).merging();
            let down = self.draft.hop(down_stage, self.seat).between(from_above, to_below);
            let mut down = down.writing(output, Part);
            if parent.is_none() {
                // The output holds this tree's sum until the others' arrive.
                down.input_is_merged = from_below != 0;
                up = up.writing(output, if down.input_is_merged { Part } else { Nowhere });
                down = down.reading(if down.input_is_merged { output } else { input }, Part);
                down = down.finishing();
                down.own_position = forest.roots().take_while(|&root| root != host).count() as u8;
            }
            self.draft.push(up);
            self.draft.push(down);
        }
        self.collect(down_stage + 1, output);
    }

    /// The link to the root if it is another rank of this host, and the root's host.
    fn root(&self) -> (u64, usize) {
        let (host, seat) = self.draft.outlook.placement.seat_of(self.draft.call.root);
        (if host == self.draft.host { self.near & 1 << seat } else { 0 }, host)
    }

    fn reduce(mut self) {
        let (call, (to_root, root_host)) = (self.draft.call, self.root());
        let is_root = call.root == self.draft.outlook.rank;
        self.draft.push(self.deal(call.input));
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.draft.host, root_host);
            let (from, to) = (self.near | self.links(others, false), self.links(toward, true));
            let hop = self.draft.hop(1, self.seat).between(from, to | to_root);
            let hop = hop.reading(call.input, Part);
            let hop = hop.writing(call.output, if is_root { Part } else { Nowhere });
            self.draft.push(if toward.is_some() { hop.merging() } else { hop.finishing() });
        }
        if is_root {
            self.collect(2, call.output);
        }
    }

    fn broadcast(mut self) {
        let (call, (from_root, root_host)) = (self.draft.call, self.root());
        let is_root = call.root == self.draft.outlook.rank;
        if is_root {
            self.draft.push(self.deal(call.input).writing(call.output, Part));
        }
        if self.is_owner {
            let (toward, others) = self.forest.facing(self.draft.host, root_host);
            let from = from_root | self.links(toward, false);
            let to = self.near & !from_root | self.links(others, true);
            let hop = self.draft.hop(1, self.seat).between(from, to).writing(call.output, Part);
            self.draft.push(hop.reading(call.input, if is_root { Part } else { Nowhere }));
        }
        if !is_root {
            self.collect(2, call.output);
        }
    }
}
