//! Polls a long list a part at a time, so that no pass of the proxy is long.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Sweep {
    next: usize,
}

impl Sweep {
    /// Goes on from where the last call stopped, to the first item that `wakes`, once round, or
    /// until a batch ends with the budget spent.
    pub fn find<T>(
        &mut self,
        items: &mut [T],
        (batch, budget): (usize, Duration),
        mut wakes: impl FnMut(&mut T) -> bool,
    ) -> Option<usize> {
        let start = (items.len() > batch).then(Instant::now);
        for polled in 1..=items.len() {
            if self.next >= items.len() {
                self.next = 0;
            }
            if wakes(&mut items[self.next]) {
                return Some(self.next);
            }
            self.next += 1;
            if polled % batch == 0 && start.is_some_and(|start| start.elapsed() >= budget) {
                break;
            }
        }
        None
    }
}
