//! Closes connections and listeners. Vendors' plugins free GPU memory there, which waits for every
//! running kernel and holds up launches, so theirs are closed when the reaper may free.

use std::sync::mpsc;
use std::time::Duration;

use super::affinity::Affinity;
use crate::mem::reaper;

/// Launches must not wait for a peer, and aws-ofi-nccl's last close does.
const LONGEST_CLOSE: Duration = Duration::from_millis(500);

pub fn close<T: Send + 'static>(affinity: &Affinity, objects: impl IntoIterator<Item = T>) {
    if !affinity.may_wait_for_kernels() {
        return objects.into_iter().for_each(drop);
    }
    for object in objects {
        let affinity = affinity.clone();
        reaper::close_later(move || {
            let (closing, closed) = mpsc::channel::<()>();
            // If there is no thread to be had, this one drops them.
            let _ = affinity.spawn("closer", move || drop((object, closing)));
            let _ = closed.recv_timeout(LONGEST_CLOSE);
        });
    }
}
