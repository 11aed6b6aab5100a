//! Remembers what this process has already said.

use std::collections::BTreeSet;
use std::sync::Arc;

use arc_swap::ArcSwapOption;

/// Keyed by pid, because a forked child has a log of its own to say things in.
static SAID: ArcSwapOption<BTreeSet<(u32, String)>> = ArcSwapOption::const_empty();

/// True for exactly one call with this `topic` in each process.
pub(crate) fn first_time(topic: &str) -> bool {
    let key = (std::process::id(), topic.to_owned());
    let is_new = |said: &Option<Arc<BTreeSet<_>>>| !said.as_ref().is_some_and(|s| s.contains(&key));
    is_new(&SAID.load())
        && is_new(&SAID.rcu(|said| {
            let mut said = said.as_deref().cloned().unwrap_or_default();
            said.insert(key.clone());
            Some(Arc::new(said))
        }))
}

/// Whether [`first_time`] has been called with this `topic`.
pub(crate) fn was_said(topic: &str) -> bool {
    SAID.load().as_ref().is_some_and(|said| said.contains(&(std::process::id(), topic.to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_win_each_topic_once() {
        let count_wins = || (0..500).filter(|n| first_time(&format!("race {n}"))).count();
        let wins: usize = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(count_wins)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(wins, 500);
    }
}
