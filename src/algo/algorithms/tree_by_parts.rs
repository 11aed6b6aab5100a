//! Reduce-scatter and all-gather on the tree of the hosts, where all its groups on a level are of
//! one size. Each rank's part goes up the tree, or down it, through the member of each group that
//! has the same index as that rank. So no port carries a part twice.
//!
//! The lowest level works on the parts of one of its groups in each round. A level above it is due
//! whenever those rounds have covered one of its own groups.

use arrayvec::ArrayVec;

use crate::algo::chunks::{self, Cut, Parts};
use crate::algo::cost::Cost;
use crate::algo::host_tree::MAX_HOST_LEVELS;
use crate::algo::level::TreeLevel;
use crate::algo::schedule::{Location, ScheduleBuilder};
use crate::algo::{Algorithm, Call, Collective, Placement, Plan, PlanContext, host_rings};
use crate::kernel_abi::Place::{Flat, Part};
use crate::kernel_abi::{Protocol, ScheduleStep, Traffic};
use crate::settings;

/// With so few hosts in a group, the chunks of one turn do not keep a NIC busy for a whole trip.
const NARROW_RADIX: usize = 4;

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"TREE",
    number: 0,
    nccl_algo: Some(settings::AlgoChoice::Tree),
    keeps_rank_order: false,
    applies,
    cost,
    plan,
};

fn applies(call: &Call, context: &PlanContext) -> bool {
    matches!(call.collective, Collective::ReduceScatter | Collective::AllGather)
        && context.placement.spans_hosts()
        && context.placement.is_regular()
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let placement = &context.placement;
    let bytes = call.bytes() as f64 * (placement.hosts() - 1) as f64;
    let rounds = placement.ranks() / lowest_radix(placement);
    let (trips, class) = (placement.tree().radices().len(), context.class_for(call.bytes()));
    context.costs.pipelined(trips, bytes, class, 2 * (rounds - 1))
}

/// Hosts of one rank have no level of their own.
fn lowest_radix(placement: &Placement) -> usize {
    if placement.rails() > 1 { placement.rails() } else { placement.tree().radices()[0] }
}

/// A level, and when it is due.
struct Tier<'a> {
    level: TreeLevel<'a>,
    /// The positions from one member's part to the next one's.
    unit: usize,
    /// The rounds from one of its turns to the next, and those for which it waits for its data.
    period: usize,
    lag: usize,
    /// How many results of the level below a reduce-scatter holds for it.
    entries: usize,
}

fn tiers(context: &PlanContext) -> ArrayVec<Tier<'_>, { 1 + MAX_HOST_LEVELS }> {
    let placement = &context.placement;
    let (radices, lowest) = (placement.tree().radices(), lowest_radix(placement));
    // Two turns of the busiest remote level hide any other's trip.
    let longest_lag = 2 * placement.rails() * radices[0] / lowest;
    let mut unit = 1;
    let tier = |number| {
        let level = TreeLevel::of(placement, context.rank, number);
        let (below, period) = (unit / lowest, unit * level.radix / lowest);
        let turns = if number > 0 && level.radix <= NARROW_RADIX { 2 } else { 1 };
        let lag = (turns * period).min(longest_lag);
        let entries = lag.checked_div(below).map_or(0, |late| level.radix + late);
        let tier = Tier { level, unit, period, lag, entries };
        unit *= level.radix;
        tier
    };
    (usize::from(placement.rails() == 1)..=radices.len()).map(tier).collect()
}

fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let (placement, tiers) = (&context.placement, tiers(context));
    let (class, reduces) = (context.class_for(call.bytes()), call.collective.reduces());
    let remote = context.remote[class as usize];
    let entries = tiers.iter().map(|tier| if reduces { tier.entries as u32 } else { 0 }).sum();
    let room = context.scratch_bytes.checked_div(entries).unwrap_or(u32::MAX);
    let local_slot = context.local.slot_bytes[Traffic::Collectives as usize];
    let longest = remote.slot_bytes.min(local_slot).min(room);
    let sent = if placement.rails() == 1 { lowest_radix(placement) - 1 } else { 1 };
    let split = chunks::split_for_tree(call.bytes(), remote.channels, (1, sent), longest.into());

    let (ranks, lowest) = (placement.ranks(), lowest_radix(placement));
    let cut = Cut::new(Parts::Counted, call.bytes(), ranks);
    let mut builder = ScheduleBuilder::new(call, context, cut, class, split);
    let header = &mut builder.schedule.header;
    (header.order, header.parts) = (context.rings, ranks as u16);
    (header.rotation, header.rounds) = (lowest as u16, (ranks / lowest) as u16);
    let mut plan = host_rings::build(builder, |builder| match call.collective {
        Collective::ReduceScatter => reduce_scatter(builder, &tiers),
        _ => all_gather(builder, &tiers),
    });
    plan.note_one_trip(call, context);
    plan
}

impl Tier<'_> {
    /// A step on each other member's part, and one on this rank's, with the links from and to those.
    fn steps(&self, builder: &mut ScheduleBuilder) -> ([ScheduleStep; 2], u64, u64) {
        let (context, level) = (builder.context, &self.level);
        let position = context.placement.position(0, context.rank) % (self.unit * level.radix);
        let own = ScheduleStep { period: self.period as u16, ..builder.step(0, position) };
        let (position, spacing) = ((position % self.unit) as u16, self.unit as u16);
        let each =
            ScheduleStep { position, spacing, own_position: level.own as u8, ..own.per_peer() };
        let links = [false, true].map(|sending| builder.links(level, level.all(), sending));
        ([each, own], links[0], links[1])
    }
}

fn reduce_scatter(builder: &mut ScheduleBuilder, tiers: &[Tier]) {
    let (call, chunk_bytes) = (builder.call, u64::from(builder.op.chunk_bytes));
    let (mut source, mut stage, mut scratch) = (Location::buffer(call.input, Part), 0, 0);
    for (index, tier) in tiers.iter().enumerate() {
        let ([each, own], from, to) = tier.steps(builder);
        let at = |stage: usize, step: ScheduleStep| ScheduleStep {
            stage: stage as u16,
            input_is_merged: index > 0,
            ..step.reading_at(source)
        };
        builder.push(at(stage, each).between(0, to));
        stage += tier.lag;
        let sum = at(stage, own).between(from, 0).ordered_on(&tier.level);
        let Some(above) = tiers.get(index + 1) else {
            return builder.push(sum.finishing().writing(call.output, Flat));
        };
        source = Location::scratch(scratch, above.unit, above.entries);
        builder.push(sum.merging().writing_at(source));
        scratch += above.entries as u64 * chunk_bytes;
        // The level above begins with the last of its members' parts.
        stage += above.period - tier.period;
    }
}

fn all_gather(builder: &mut ScheduleBuilder, tiers: &[Tier]) {
    let (input, output, mut stage) = (builder.call.input, builder.call.output, 0);
    for tier in tiers.iter().rev() {
        let ([each, own], from, to) = tier.steps(builder);
        let own = match stage {
            0 => own.reading(input, Flat).writing(output, Part),
            _ => own.reading(output, Part),
        };
        builder.push(ScheduleStep { stage, ..own.between(0, to) });
        stage += tier.lag as u16;
        builder.push(ScheduleStep { stage, ..each.between(from, 0).writing(output, Part) });
    }
}
