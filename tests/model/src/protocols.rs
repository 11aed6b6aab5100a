//! The scenarios, and the weakenings that each must catch.

use std::panic::catch_unwind;

use crate::kernels::{Call, LAYOUT, Launch, Path};
use crate::memory::Actor::{Kernel, Proxy};
use crate::memory::Weakening::{self, *};
use crate::memory::Word::{Arrivals, Freed, Line, Posted, Withdrawn};
use crate::memory::{Memory, registered_bytes};
use crate::proxy;

const RACE: &str = "Causality violation";
const WRONG_DATA: &str = "wrong data";
const HANG: &str = "a wait never ends";

#[derive(Clone)]
struct Scenario {
    calls: Vec<Call>,
    waves: [usize; 2],
    first_sequence: u64,
    old_line: u64,
    /// How the GPUs differ from the CPU.
    platform: Vec<Weakening>,
}

impl Scenario {
    /// One chunk more than there are slots, so that one is used again, while the counters wrap.
    fn credits(path: Path, sender: usize, waves: [usize; 2]) -> Self {
        let calls = vec![Call { path, sender, bytes: (LAYOUT.slots + 1) * LAYOUT.slot_bytes }];
        Self { calls, waves, first_sequence: u64::MAX - 1, old_line: 0, platform: Vec::new() }
    }

    /// Broadcasts of one round each. A root needs no data, so only headers can hold it back.
    fn rounds(roots: &[usize], waves: [usize; 2]) -> Self {
        let calls = roots.iter().map(|&sender| Call { path: Path::LlBroadcast, sender, bytes: 8 });
        let platform = vec![RelaxedLoad(Kernel, Line), RelaxedStore(Kernel, Line)];
        Self { calls: calls.collect(), waves, first_sequence: 0, old_line: 0, platform }
    }

    /// The third round has the flag of round 0, which rank 0's payload lines still hold. The fourth
    /// writes to the LL buffer that was wiped last.
    fn wrap(waves: [usize; 2]) -> Self {
        let (first_sequence, old_line) = ((1 << 31) - 2, 1 << 63 | 0xbad);
        let platform = vec![RelaxedStore(Kernel, Line)];
        Self { first_sequence, old_line, platform, ..Self::rounds(&[0, 0, 1, 1], waves) }
    }

    /// Each rank moves half. Rank 0 starts before rank 1's user has written its buffer, and its own
    /// user takes its buffer back before rank 1 has ended, so races show on that side.
    fn direct(sender: usize, waves: [usize; 2]) -> Self {
        let calls = vec![Call { path: Path::DirectBroadcast, sender, bytes: registered_bytes() }];
        Self { calls, ..Self::rounds(&[], waves) }
    }

    fn explore(&self, weakening: Option<Weakening>) {
        let Self { calls, waves, first_sequence, old_line, mut platform } = self.clone();
        platform.extend(weakening);
        let mut model = loom::model::Builder::new();
        // As many as take seconds. Each barrier and each wait is a free chance to switch as well.
        model.preemption_bound.get_or_insert(match (calls[0].path, waves) {
            (Path::FifoBroadcast | Path::LocalTransfer, [1, 1]) => 2,
            (Path::DirectBroadcast | Path::DeclinedBroadcast | Path::LoneTransfer, [1, 1]) => 1,
            (Path::FifoBroadcast | Path::LocalTransfer, _) | (Path::LlBroadcast, [1, 1]) => 1,
            _ => 0,
        });
        model.max_branches = 20_000;
        model.check(move || {
            Memory::install(first_sequence, old_line, &platform);
            let launches = [0, 1].map(|rank| Launch::start(rank, waves[rank], &calls));
            let Call { path, sender, bytes } = calls[0];
            if path == Path::RemoteTransfer {
                proxy::start(sender, bytes / LAYOUT.slot_bytes).join().unwrap();
            }
            launches.into_iter().for_each(Launch::finish);
        });
    }

    fn holds(&self) -> &Self {
        self.explore(None);
        self
    }

    #[track_caller]
    fn catches(&self, weakening: Weakening, symptom: &str) -> &Self {
        let Err(panic) = catch_unwind(|| self.explore(Some(weakening))) else {
            panic!("{weakening:?} went unnoticed");
        };
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or_default();
        assert!(text.contains(symptom), "{weakening:?} should show as {symptom:?}, not as: {text}");
        self
    }
}

#[test]
fn two_ll_buffers_and_a_header_round_need_no_ordering() {
    Scenario::rounds(&[0, 0, 0], [1, 1])
        .holds()
        .catches(OneLlBuffer, HANG)
        .catches(NoHeaderRound, HANG);
}

#[test]
fn one_wave_may_send_the_headers_while_another_reads_the_data() {
    Scenario::rounds(&[0, 0, 0], [1, 2]).holds();
}

#[test]
fn the_scrub_wipes_old_flags_and_no_new_ones() {
    Scenario::wrap([1, 1])
        .holds()
        .catches(NoScrub, WRONG_DATA)
        .catches(NoFence, HANG)
        .catches(RelaxedLoad(Kernel, Line), HANG);
}

#[test]
fn the_scrub_of_every_wave_precedes_the_next_header() {
    Scenario::wrap([2, 1]).holds().catches(Barrier("clear_if_due"), HANG);
}

#[test]
fn credits_order_each_use_of_a_slot() {
    for path in [Path::FifoBroadcast, Path::LocalTransfer] {
        let scenario = Scenario::credits(path, 0, [1, 1]);
        scenario.holds();
        for word in [Posted, Freed] {
            scenario.catches(RelaxedStore(Kernel, word), RACE);
            scenario.catches(RelaxedLoad(Kernel, word), RACE);
        }
    }
}

#[test]
fn one_wave_may_post_for_another_in_a_collective() {
    for sender in [0, 1] {
        Scenario::credits(Path::FifoBroadcast, sender, [2, 1])
            .holds()
            .catches(Barrier("run_chunks"), RACE)
            .catches(Barrier("sync"), RACE);
    }
}

#[test]
fn one_wave_may_post_for_another_in_a_transfer() {
    for sender in [0, 1] {
        Scenario::credits(Path::LocalTransfer, sender, [2, 1])
            .holds()
            .catches(Barrier("P2p::run"), RACE);
    }
}

#[test]
fn one_block_may_post_for_another_that_shares_its_channel() {
    for sender in [0, 1] {
        Scenario::credits(Path::SharedBroadcast, sender, [2, 1])
            .holds()
            .catches(RelaxedStore(Kernel, Arrivals), RACE)
            .catches(RelaxedLoad(Kernel, Arrivals), RACE);
    }
}

#[test]
fn a_lone_transfer_keeps_the_credits_of_any_other() {
    for (sender, stored, loaded) in [(0, Posted, Freed), (1, Freed, Posted)] {
        Scenario::credits(Path::LoneTransfer, sender, [1, 1])
            .holds()
            .catches(RelaxedStore(Kernel, stored), RACE)
            .catches(RelaxedLoad(Kernel, loaded), RACE);
        Scenario::credits(Path::LoneTransfer, sender, [2, 1])
            .holds()
            .catches(Barrier("run_short_p2p"), RACE);
    }
}

#[test]
fn a_direct_call_uses_a_peers_buffer_only_between_its_rounds() {
    for sender in [0, 1] {
        Scenario::direct(sender, [1, 1])
            .holds()
            .catches(NoLaunchFence, RACE)
            .catches(RelaxedLoad(Kernel, Withdrawn), RACE)
            .catches(NoFence, RACE)
            .catches(NoRound(1), RACE)
            .catches(NoRound(2), RACE);
    }
}

#[test]
fn one_wave_may_end_a_direct_call_for_another() {
    let mut scenario = Scenario::direct(1, [1, 2]);
    scenario.holds();
    // Two barriers lie between the last chunk and the fence, and the later one is enough.
    scenario.platform.push(Barrier("run_chunks"));
    scenario.holds().catches(Barrier("sync"), RACE);
}

#[test]
fn a_direct_call_scrubs_in_each_of_its_rounds() {
    // The stale line has the flag of a later broadcast, in the LL buffer of its first, second or
    // third.
    for (rounds_to_wrap, stale_round) in [(2, 2), (2, 1), (3, 1)] {
        let mut scenario = Scenario::wrap([1, 1]);
        scenario.calls.splice(..2, Scenario::direct(0, [1, 1]).calls);
        scenario.first_sequence = (1 << 31) - rounds_to_wrap;
        scenario.old_line |= stale_round << 32;
        scenario.holds().catches(NoScrub, WRONG_DATA);
    }
}

#[test]
fn a_call_that_only_one_rank_registered_is_staged() {
    for sender in [0, 1] {
        Scenario::credits(Path::DeclinedBroadcast, sender, [1, 1]).holds();
    }
}

#[test]
fn the_proxy_and_the_kernels_take_turns_at_each_slot() {
    let scenario = Scenario::credits(Path::RemoteTransfer, 0, [1, 1]);
    scenario.holds();
    for word in [Posted, Freed] {
        scenario.catches(RelaxedStore(Proxy, word), RACE);
        scenario.catches(RelaxedLoad(Proxy, word), RACE);
    }
}
