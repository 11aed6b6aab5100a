//! The log's lines about a communicator's start and end. They keep NCCL's phrases, which guides and
//! acceptance tests search for. The communicator's hash stands where NCCL has its address.

use super::engine::Engine;
use crate::health::RankState;
use crate::kernel_abi::Traffic;
use crate::log;

fn name_rank(engine: &Engine) -> String {
    let (hash, device) = (engine.agreement.name.short(), engine.device.info());
    let digits = device.bus.iter().flat_map(|bus| bus.chars().filter_map(|it| it.to_digit(16)));
    let bus = digits.fold(0, |bus, digit| bus << 4 | u64::from(digit));
    let (rank, ranks, ordinal) = (engine.rank, engine.profiles.len(), device.ordinal);
    format!("comm {hash:#x} rank {rank} nranks {ranks} cudaDev {ordinal} busId {bus:x}")
}

pub fn connected(function: &str, engine: &Engine) {
    let (hash, context) = (engine.agreement.name.short(), &engine.agreement.context);
    let (local, rank) = (&context.local, engine.rank);
    log::info!(
        Init,
        "comm {hash:#x} rank {rank} nRanks {} nNodes {} localRanks {} localRank {}",
        engine.profiles.len(),
        context.placement.hosts(),
        local.ranks,
        local.rank
    );
    let slot_kib = |traffic: Traffic| f64::from(local.slot_bytes[traffic as usize]) / 1024.0;
    log::info!(
        Init,
        "comm {hash:#x} rank {rank} has {} coll channels with slots of {} KiB, {} p2p channels per \
         peer with slots of {} KiB, and LL buffers of {} bytes",
        local.channels,
        slot_kib(Traffic::Collectives),
        local.p2p_fifos(),
        slot_kib(Traffic::P2p),
        local.ll_buffer_payload
    );
    log::info!(Init, "{function} {} commId {hash:#x} - Init COMPLETE", name_rank(engine));
}

pub fn closed(engine: &Engine, operations: u64, state: RankState) {
    let (hash, rank, direct) =
        (engine.agreement.name.short(), engine.rank, engine.health.direct_calls());
    log::info!(
        Init,
        "oxccl rank {rank} carried {operations} operations, {direct} with no staging, in comm {hash:#x}"
    );
    if let copied @ 1.. = engine.health.copied_calls() {
        log::info!(Init, "oxccl rank {rank} ran {copied} on the copy engines, in comm {hash:#x}");
    }
    let call = if state == RankState::Destroyed { "Destroy" } else { "Abort" };
    log::info!(Init, "{} - {call} COMPLETE", name_rank(engine));
}
