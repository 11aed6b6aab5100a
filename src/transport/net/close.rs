//! Closes connections and listeners. Vendors' plugins free GPU memory there, which waits for every
//! running kernel and holds up launches, so theirs are closed when the reaper may free.

use std::mem::take;
use std::sync::mpsc;
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::affinity::Affinity;
use crate::log;
use crate::mem::reaper;
use crate::os::PerProcess;

/// Launches must not wait for a peer, and aws-ofi-nccl's last close does.
const LONGEST_CLOSE: Duration = Duration::from_millis(500);
/// In a process that is never safe, so many wait before they are closed all the same.
const MOST_WAITING: usize = 4096;

/// Each with the affinity of the thread that is to close it.
type Closable = (Affinity, Box<dyn Send>);

static WAITING: PerProcess<Mutex<Vec<Closable>>> = PerProcess::new();

pub fn close<T: Send + 'static>(affinity: &Affinity, objects: impl IntoIterator<Item = T>) {
    if !affinity.may_wait_for_kernels() {
        return objects.into_iter().for_each(drop);
    }
    let mut waiting = WAITING.get().lock();
    let was_empty = waiting.is_empty();
    waiting.extend(objects.into_iter().map(|it| (affinity.clone(), Box::new(it) as _)));
    let count = waiting.len();
    drop(waiting);
    if count > MOST_WAITING {
        log::warning!("closing {count} connections while kernels may run: they never stop");
        start_closing();
    } else if was_empty && count > 0 {
        reaper::close_later(|| _ = start_closing().recv_timeout(LONGEST_CLOSE));
    }
}

/// Closes all that wait, with a thread for each GPU. The result is disconnected once they are
/// closed.
fn start_closing() -> mpsc::Receiver<()> {
    let (mut waiting, (closing, closed)) = (take(&mut *WAITING.get().lock()), mpsc::channel());
    while let Some((affinity, _)) = waiting.first() {
        let (affinity, closing) = (affinity.clone(), closing.clone());
        let batch: Vec<_> = waiting.extract_if(.., |it| it.0.has_gpu_of(&affinity)).collect();
        // If there is no thread to be had, this one drops them.
        let _ = affinity.spawn("closer", move || drop((batch, closing)));
    }
    closed
}
