//! Runs each block of a launch as one thread, the first on the caller's.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use super::kernels::{self, Hooks, Shared};
use crate::device::Launch;
use crate::error::{Error, Result};

/// On a crowded machine each yield costs a round of the scheduler, and the watchdog hears of a wait
/// only once in many polls.
const LONGEST_YIELDING: Duration = Duration::from_millis(10);

thread_local!(static YIELDING_SINCE: Cell<Instant> = Cell::new(Instant::now()));

/// Spins while the peer may be running, yields while it may be waiting for this core, then sleeps.
extern "C" fn pause(_: *const c_void, spins: u32) {
    match spins {
        0..64 => std::hint::spin_loop(),
        64 => YIELDING_SINCE.set(Instant::now()),
        65..4096 if YIELDING_SINCE.get().elapsed() < LONGEST_YIELDING => thread::yield_now(),
        _ => {
            let micros = spins.saturating_sub(4096).clamp(20, 1000);
            thread::sleep(Duration::from_micros(micros.into()));
        }
    }
}

fn run_block(launch: &Launch, block: u32) {
    let context = std::ptr::null();
    let hooks = Hooks { id: 0, count: 1, context, pause, barrier: None, interleave: None };
    let shared = Shared::new();
    // SAFETY: these hooks need no context; for the arguments see `crate::device`.
    let run = || unsafe { kernels::run(launch.kernel, &hooks, &shared, launch.arguments, block) };
    kernels::with_default_floats(run);
}

pub fn run(launch: &Launch) -> Result<()> {
    if launch.blocks == 1 {
        run_block(launch, 0);
        return Ok(());
    }
    // Blocks may wait for each other, so none starts unless all can.
    let all_exist = OnceLock::<bool>::new();
    thread::scope(|scope| {
        let all_exist = &all_exist;
        let spawned = (1..launch.blocks).try_for_each(|block| {
            let work = move || all_exist.wait().then(|| run_block(launch, block));
            thread::Builder::new().stack_size(512 << 10).spawn_scoped(scope, work).map(drop)
        });
        if *all_exist.get_or_init(|| spawned.is_ok()) {
            run_block(launch, 0);
        }
        spawned.map_err(|cause| Error::system("start a thread for a block", cause))
    })
}
