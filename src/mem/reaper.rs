//! The thread that frees GPU memory.
//!
//! A free waits for every running kernel, so it never happens in destroy or abort. This thread also
//! retires the ranks that have left, maps the buffers that peers register, allocates for the
//! remote links that they open, and has plugins' connections closed.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::pool::{self, Piece};
use super::{free_ban, gate};
use crate::device::{Device, Region};
use crate::log;
use crate::os::{self, PerProcess};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Runs again and again until it returns true.
type Attempt = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct Reaper {
    queue: Mutex<ReaperQueue>,
    has_work: Condvar,
    /// Held while the thread calls the runtime.
    busy: Mutex<()>,
}

#[derive(Default)]
struct ReaperQueue {
    started: bool,
    has_news: bool,
    tasks: Vec<Attempt>,
    /// Tasks that never wait, so that any thread may run them.
    retiring: Vec<Attempt>,
    /// An entry is one allocation or mapping, with whatever goes right after it.
    regions: VecDeque<Vec<Region>>,
    closes: VecDeque<Box<dyn FnOnce() + Send>>,
}

impl ReaperQueue {
    fn has_frees(&self) -> bool {
        !self.regions.is_empty() || !self.closes.is_empty()
    }
}

static REAPER: PerProcess<Reaper> = PerProcess::new();

/// Runs `attempt` on the reaper's thread, again and again until it returns true. It must not free.
pub fn do_later(attempt: impl FnMut() -> bool + Send + 'static) {
    submit(|queue| queue.tasks.push(Box::new(attempt)));
}

/// As [`do_later`], but [`retire_now`] runs it too.
pub fn retire_later(attempt: impl FnMut() -> bool + Send + 'static) {
    submit(|queue| queue.retiring.push(Box::new(attempt)));
}

/// Has the waiting tasks tried again now.
pub fn wake() {
    submit(|_| ());
}

/// Fills the pool from the ranks that have left, since the reaper may be late or stuck in a free.
pub fn retire_now() {
    if attempt_all(|queue| &mut queue.retiring) {
        wake();
    }
}

/// Frees `regions` in order, on the reaper's thread. They are never reused.
pub fn release_later(regions: Vec<Region>) {
    if !regions.is_empty() {
        submit(|queue| queue.regions.push_back(regions));
    }
}

/// Runs `close`, in which a plugin may free, on the reaper's thread when a free is safe.
pub fn close_later(close: impl FnOnce() + Send + 'static) {
    submit(|queue| queue.closes.push_back(Box::new(close)));
}

/// Regions that go to [`release_later`] when their last holder lets go.
pub struct Deferred(Vec<Region>);

impl Deferred {
    pub fn new(regions: impl IntoIterator<Item = Region>) -> Arc<Self> {
        Arc::new(Self(Vec::from_iter(regions)))
    }

    /// Frees them on this thread, unless they have another holder.
    pub fn release_now(self: Arc<Self>) {
        Arc::into_inner(self).iter_mut().for_each(|last| last.0.clear());
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        release_later(take(&mut self.0));
    }
}

/// Whether so much waits to be freed that optional mappings should be put off.
pub fn is_backlogged() -> bool {
    const MOST_WAITING: usize = 8;
    REAPER.get().queue.lock().regions.len() >= MOST_WAITING
}

/// Puts pieces that no kernel uses in the pool, and sees that they are freed in the end.
pub fn give_back(device: &Arc<dyn Device>, pieces: Vec<Arc<Piece>>) {
    if !pieces.is_empty() {
        pieces.into_iter().for_each(|piece| pool::put(device, piece, None));
        wake();
    }
}

fn submit(add: impl FnOnce(&mut ReaperQueue)) {
    let reaper = REAPER.get();
    let mut queue = reaper.queue.lock();
    add(&mut queue);
    queue.has_news = true;
    if !queue.started {
        match os::spawn("reaper", reap) {
            Ok(_) => {
                queue.started = true;
                os::at_exit(stop);
            }
            Err(error) => log::warning!("GPU memory stays in use for now: {error}"),
        }
    }
    reaper.has_work.notify_one();
}

/// Runs each task of a list once, with no lock held. Returns whether there were any.
fn attempt_all(list: fn(&mut ReaperQueue) -> &mut Vec<Attempt>) -> bool {
    let queue = &REAPER.get().queue;
    let mut tasks = take(list(&mut queue.lock()));
    let had_any = !tasks.is_empty();
    tasks.retain_mut(|task| !task());
    list(&mut queue.lock()).splice(..0, tasks);
    had_any
}

/// Frees on this thread what a [`free_ban`] keeps from the reaper, if the kernels end soon. No other
/// thread may launch one meanwhile that waits for this one. Returns whether it freed anything.
pub(super) fn free_banned() -> bool {
    if !free_ban::exists() {
        return false;
    }
    retire_now();
    let has_frees = || REAPER.get().queue.lock().has_frees();
    let has_freed =
        (has_frees() || pool::can_free()) && free_ban::have_kernels_ended() && free_some();
    while has_freed && has_frees() && free_some() {}
    has_freed
}

/// The same once much waits, after a window's deregistration. Where ranks share the process, their
/// threads may be launching then, so they do it while all are within a registration.
pub fn free_backlog(is_registering: bool) {
    if is_registering == gate::ranks_share_process() && is_backlogged() {
        free_banned();
    }
}

/// Whether the reaper may free. Says once if more waits than [`free_backlog`] would leave.
fn may_free() -> bool {
    const MOST_BANNED: usize = 128;
    let is_banned = free_ban::exists();
    let is_piling_up = is_banned && REAPER.get().queue.lock().regions.len() > MOST_BANNED;
    if is_piling_up && log::first_time("frees are banned") {
        log::alert!(
            "the GPU memory of ended windows and communicators stays in use, since a device \
             communicator with GIN exists; destroy that, or end a window while the GPU is idle"
        );
    }
    !is_banned
}

/// Frees for as long as the gate allows. Returns whether it freed anything.
fn free_some() -> bool {
    let queue = &REAPER.get().queue;
    let has_frees = queue.lock().has_frees();
    let free_one = || {
        let close = queue.lock().closes.pop_front();
        if let Some(close) = close {
            close();
            return true;
        }
        let region = queue.lock().regions.pop_front();
        region.is_some() || pool::free_one()
    };
    (has_frees || pool::can_free()) && gate::free_while_safe(free_one)
}

fn reap() {
    let reaper = REAPER.get();
    let mut pause = SHORTEST_PAUSE;
    loop {
        let mut queue = reaper.queue.lock();
        let is_done = queue.tasks.is_empty() && queue.retiring.is_empty();
        if is_done && !queue.has_frees() && pool::is_empty() {
            queue = reaper.has_work.wait_while(queue, |queue| !queue.has_news);
        } else if !queue.has_news {
            (queue, _) = reaper.has_work.wait_timeout(queue, pause);
        }
        let has_news = take(&mut queue.has_news);
        drop(queue);

        let _busy = reaper.busy.lock();
        attempt_all(|queue| &mut queue.retiring);
        attempt_all(|queue| &mut queue.tasks);
        let has_freed = may_free() && free_some();
        pause = if has_freed || has_news { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
    }
}

/// A runtime that is shutting down must not be called, so the thread is stopped before that.
extern "C" fn stop() {
    let deadline = Instant::now() + Duration::from_secs(1);
    while REAPER.get().busy.try_lock().map(std::mem::forget).is_none() && Instant::now() < deadline
    {
        std::thread::sleep(SHORTEST_PAUSE);
    }
}
