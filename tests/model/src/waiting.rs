//! Spin loops, in a form that loom can explore to the end.

use std::cell::Cell;

use loom::thread::yield_now;

use crate::memory::Memory;

/// What a thread has read since it last paused or made progress.
#[derive(Clone, Copy, Default)]
struct Poll {
    /// How many stores had been made at its first load.
    stores: Option<usize>,
    was_stale: bool,
    /// Earlier polls in a row that were stale.
    stale_before: usize,
}

loom::thread_local! {
    #[allow(clippy::missing_const_for_thread_local)]
    static POLL: Cell<Poll> = Cell::default();
}

pub fn note_load(stores: usize, is_stale: bool) {
    POLL.with(|poll| {
        let old = poll.get();
        let (stores, was_stale) = (old.stores.or(Some(stores)), old.was_stale || is_stale);
        poll.set(Poll { stores, was_stale, ..old });
    });
}

pub fn note_progress() {
    POLL.with(Cell::take);
}

/// After a poll that failed.
pub fn pause() {
    let poll = POLL.with(Cell::take);
    if poll.was_stale {
        // It only delayed the thread, as a preemption would. So this run ends without branching.
        loom::skip_branch();
        assert!(
            poll.stale_before < 30,
            "a wait never ends: the store that it needs was overwritten"
        );
        POLL.with(|next| next.set(Poll { stale_before: poll.stale_before + 1, ..Poll::default() }));
        yield_now();
    } else if let Some(stores) = poll.stores {
        // To poll again before the next store would tell nothing new.
        yield_until(|| Memory::current().stores() != stores);
    }
}

pub fn yield_until(is_over: impl Fn() -> bool) {
    for _ in 0..500 {
        if is_over() {
            return;
        }
        yield_now();
    }
    panic!("a wait never ends");
}
