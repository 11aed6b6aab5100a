//! A small all-to-all across hosts of one size. The ranks of a host first hand each part to the one
//! on its receiver's rail, so a rank sends one message to each host. `exec/rails.h` runs it.

use crate::algo::chunks::{Cut, LINE_BYTES, Parts};
use crate::algo::cost::Cost;
use crate::algo::schedule::ScheduleBuilder;
use crate::algo::{Algorithm, Call, Class, Collective, Plan, PlanContext};
use crate::kernel_abi::{MAX_LINKS, Protocol, Traffic};

pub const ALGORITHM: Algorithm = Algorithm {
    name: c"by-rail",
    number: 12,
    nccl_algo: None,
    keeps_rank_order: true,
    applies,
    cost,
    plan,
};

/// The same in every call, since a host's link must stay with one channel.
fn channels(context: &PlanContext) -> usize {
    context.placement.hosts().min(context.local.channels as usize)
}

/// Every message must fit in one slot.
fn applies(call: &Call, context: &PlanContext) -> bool {
    let placement = &context.placement;
    let has_rails = placement.spans_hosts() && placement.is_even() && placement.rails() > 1;
    if call.collective != Collective::AllToAll || !has_rails {
        return false;
    }
    let hosts = placement.hosts().div_ceil(channels(context));
    let fits = |parts: usize, slot: u32| call.bytes() <= u64::from(slot / parts as u32 / 16 * 16);
    hosts <= MAX_LINKS
        && fits(hosts, context.local.slot_bytes[Traffic::Collectives as usize])
        && fits(placement.rails(), context.remote[Class::Rail as usize].slot_bytes)
}

fn cost(call: &Call, context: &PlanContext) -> Cost {
    let bytes = call.bytes() as f64 * context.placement.rails() as f64;
    context.costs.fan_out(context.placement.hosts() - 1, bytes, Class::Rail)
}

/// The schedule has no steps. It counts the call, and compares it with the local ranks'.
fn plan(call: &Call, context: &PlanContext, _: Protocol) -> Plan {
    let placement = &context.placement;
    let cut = Cut::new(Parts::Counted, call.bytes(), placement.ranks());
    let chunk_bytes = call.bytes().max(1).next_multiple_of(LINE_BYTES) as u32;
    let split = (chunk_bytes, channels(context) as u8);
    let mut builder = ScheduleBuilder::new(call, context, cut, Class::Rail, split);
    let header = &mut builder.schedule.header;
    (header.order, header.rail_hosts) = (context.rings, placement.hosts() as u16);
    header.own_host = placement.local_rank_of(context.rank).0 as u16;
    builder.build(1, |_, _| {})
}
