//! Runs work on a thread of our own, since HIP keeps one last error for each thread.

use std::panic::resume_unwind;

use crate::os;

struct HelperTask(*mut (dyn FnMut() + 'static));

// SAFETY: `run` is its only maker, and that function's caller vouches for the work.
unsafe impl Send for HelperTask {}

impl HelperTask {
    /// # Safety
    /// The closure must be alive, and in no other use.
    unsafe fn call(self) {
        // SAFETY: the caller's promise.
        unsafe { (*self.0)() }
    }
}

/// Waits for `work`, which runs on the calling thread only if no other can be started.
///
/// # Safety
/// `work` and its result must be fit to move between threads, though raw pointers hide that.
pub unsafe fn run<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut once = || {
        if let Some(work) = work.take() {
            result = Some(work());
        }
    };
    let borrowed: *mut (dyn FnMut() + '_) = &raw mut once;
    // SAFETY: only the lifetime changes, and the thread is joined before the closure ends.
    let task = HelperTask(unsafe {
        std::mem::transmute::<*mut (dyn FnMut() + '_), *mut (dyn FnMut() + 'static)>(borrowed)
    });
    // SAFETY: this thread leaves the closure alone until the join.
    match os::spawn("probe", move || unsafe { task.call() }) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
        Err(_) => once(),
    }
    result.expect("the work ran on one thread or the other")
}
