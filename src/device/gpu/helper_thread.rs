//! Runs work on a thread of our own, since HIP keeps one last error for each thread.

use std::panic::resume_unwind;
use std::ptr::with_exposed_provenance_mut;

use crate::os;

/// Waits for `work`, which runs on the calling thread only if no other can be started.
///
/// # Safety
/// `work` and its result must be fit to move between threads, though raw pointers hide that.
pub unsafe fn run<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut once: &mut dyn FnMut() = &mut || {
        if let Some(work) = work.take() {
            result = Some(work());
        }
    };
    let address = (&raw mut once).expose_provenance();
    // SAFETY: this thread keeps the closure alive, and leaves it alone, until the join.
    let task = move || unsafe { (*with_exposed_provenance_mut::<&mut dyn FnMut()>(address))() };
    match os::spawn("probe", task) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
        Err(_) => once(),
    }
    result.expect("the work ran on one thread or the other")
}
