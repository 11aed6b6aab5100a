//! Runs each block as several cooperative threads in a seeded random order, so that tests reach
//! the barriers and hand-overs that a GPU has and a block of one thread has not.

use std::cell::Cell;
use std::ffi::c_void;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::kernels::{self, Hooks, Shared};
use crate::device::Launch;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Interleaving {
    pub threads: u32,
    pub seed: u64,
}

/// Why a thread gave way.
enum Reason {
    Barrier,
    Polling,
    Atomic,
}

type Fiber = Coroutine<(), Reason, ()>;

unsafe fn give_way(context: *const c_void, reason: Reason) {
    // SAFETY: the context is the yielder of the fiber that is running; see `start`.
    unsafe { (*context.cast::<Yielder<(), Reason>>()).suspend(reason) }
}

unsafe extern "C" fn barrier(context: *const c_void) {
    // SAFETY: the kernel passes the context of its hooks.
    unsafe { give_way(context, Reason::Barrier) }
}

unsafe extern "C" fn pause(context: *const c_void, _: u32) {
    // SAFETY: as above.
    unsafe { give_way(context, Reason::Polling) }
}

unsafe extern "C" fn interleave(context: *const c_void) {
    // SAFETY: as above.
    unsafe { give_way(context, Reason::Atomic) }
}

/// # Safety
/// The fiber must finish, or never be resumed, before `launch` and `shared` go.
unsafe fn start(
    launch: &Launch,
    shared: &Shared,
    block: u32,
    id: u32,
    count: u32,
) -> Result<Fiber> {
    let stack =
        DefaultStack::new(256 << 10).map_err(|cause| Error::system("map a stack", cause))?;
    let body = move |yielder: &Yielder<(), Reason>, ()| {
        let context = std::ptr::from_ref(yielder).cast();
        let hooks = Hooks {
            id,
            count,
            context,
            pause,
            barrier: Some(barrier),
            interleave: Some(interleave),
        };
        // SAFETY: the hooks get the yielder that they expect; for the arguments see `crate::device`.
        unsafe { kernels::run(launch.kernel, &hooks, shared, launch.arguments, block) }
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { Coroutine::with_stack_unchecked(stack, body) })
}

pub fn run(launch: &Launch, Interleaving { threads, seed }: Interleaving) -> Result<()> {
    thread_local!(static LAUNCHES: Cell<u64> = const { Cell::new(0) });
    let launches = LAUNCHES.replace(LAUNCHES.get() + 1);
    let mut random = fastrand::Rng::with_seed(seed.rotate_left(32) ^ launches);

    let shared: Vec<_> = (0..launch.blocks).map(|_| Shared::poisoned()).collect();
    let mut ready = Vec::new();
    for (block, shared) in shared.iter().enumerate() {
        for id in 0..threads {
            // SAFETY: `drive` runs every fiber to its end, and on an error none has started.
            let fiber = unsafe { start(launch, shared, block as u32, id, threads) }?;
            ready.push((block, fiber));
        }
    }
    kernels::with_default_floats(|| drive(&mut ready, threads as usize, &mut random));
    Ok(())
}

/// Threads that disagree on a barrier end up parked for good, and fail the final assertion.
fn drive(ready: &mut Vec<(usize, Fiber)>, threads: usize, random: &mut fastrand::Rng) {
    let mut parked: Vec<Vec<_>> = (0..ready.len() / threads).map(|_| Vec::new()).collect();
    let mut polls = 0_usize;
    while !ready.is_empty() {
        let index = random.usize(..ready.len());
        // Long turns let one thread run far ahead, which is what exposes a missing barrier.
        let mut turn = 1 << random.u32(..8);
        let outcome = loop {
            match ready[index].1.resume(()) {
                CoroutineResult::Yield(Reason::Atomic) if turn > 1 => turn -= 1,
                outcome => break outcome,
            }
        };
        match outcome {
            CoroutineResult::Yield(Reason::Atomic) => {}
            CoroutineResult::Yield(Reason::Polling) => {
                // The peer may be another process that needs this core.
                polls += 1;
                if polls.is_multiple_of(4 * ready.len()) {
                    std::thread::yield_now();
                }
            }
            CoroutineResult::Yield(Reason::Barrier) => {
                let (block, fiber) = ready.swap_remove(index);
                parked[block].push((block, fiber));
                if parked[block].len() == threads {
                    ready.append(&mut parked[block]);
                }
            }
            CoroutineResult::Return(()) => drop(ready.swap_remove(index)),
        }
    }
    assert!(parked.iter().all(Vec::is_empty), "a block's threads disagree on a barrier");
}
