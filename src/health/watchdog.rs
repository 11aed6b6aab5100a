//! The process's one watchdog thread. It also holds the lifeline, and so never ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::clock::Awake;
use super::mail::Message;
use super::patrol::{Elsewhere, RESTING_PERIOD, RankMonitor};
use super::status_endpoint::StatusEndpoint;
use super::{Health, LONGEST_GOODBYE};
use crate::error::{Error, Result};
use crate::os::{self, Lifeline, PerProcess, SharedFile};

#[derive(Default)]
struct Watchdog {
    lifeline: Mutex<Option<SharedFile>>,
    agenda: Mutex<Agenda>,
    has_work: Condvar,
}

#[derive(Default)]
struct Agenda {
    ranks: Vec<Weak<Health>>,
    /// How many of those the thread has taken on.
    adopted: usize,
    is_woken: bool,
}

static WATCHDOG: PerProcess<Watchdog> = PerProcess::new();

/// This process's lifeline. Starts the watchdog if need be.
pub fn lifeline() -> Result<SharedFile> {
    let mut known = WATCHDOG.get().lifeline.lock();
    if let Some(file) = &*known {
        return Ok(file.clone());
    }
    let (status_endpoint, (sender, receiver)) = (StatusEndpoint::open()?, mpsc::channel());
    os::spawn("watchdog", move || {
        let lifeline = Lifeline::hold();
        let held = lifeline.is_ok();
        if sender.send(lifeline).is_ok() && held {
            run(status_endpoint);
        }
    })?;
    let file = receiver.recv().map_err(Error::internal)??;
    os::at_exit(note_exit);
    Ok(known.insert(file).clone())
}

pub fn watch(health: &Arc<Health>) {
    WATCHDOG.get().agenda.lock().ranks.push(Arc::downgrade(health));
    wake();
}

/// All of the process's.
pub fn ranks() -> Vec<Arc<Health>> {
    let ranks = WATCHDOG.get().agenda.lock().ranks.clone();
    ranks.iter().filter_map(Weak::upgrade).collect()
}

pub fn wake() {
    let watchdog = WATCHDOG.get();
    watchdog.agenda.lock().is_woken = true;
    watchdog.has_work.notify_one();
}

/// The ranks stay live, since later exit handlers may still use them.
extern "C" fn note_exit() {
    let _ = catch_unwind(|| {
        let ranks = ranks();
        for health in &ranks {
            health.own.note_exit();
            health.note_awaited(0);
            health.tell_listeners(|rank| Message::Exiting(health.flows(rank)));
        }
        let deadline = Instant::now() + LONGEST_GOODBYE;
        for health in ranks.iter().filter(|health| !health.is_all_local()) {
            health.post.flush(deadline.saturating_duration_since(Instant::now()));
        }
    });
}

fn run(mut status_endpoint: StatusEndpoint) -> ! {
    let watchdog = WATCHDOG.get();
    let (mut patrols, mut clock) = (Vec::<(Weak<Health>, RankMonitor)>::new(), Awake::new());
    let mut due = 0_u64;
    loop {
        let mut agenda = watchdog.agenda.lock();
        if !agenda.is_woken && patrols.is_empty() {
            status_endpoint.set_idle(true);
            agenda = watchdog.has_work.wait(agenda);
            status_endpoint.set_idle(false);
        } else if !agenda.is_woken {
            let pause = Duration::from_millis(due.saturating_sub(clock.now()));
            (agenda, _) = watchdog.has_work.wait_timeout(agenda, pause);
        }
        let newcomers = agenda.ranks[agenda.adopted..].iter();
        patrols.extend(newcomers.map(|health| (health.clone(), RankMonitor::default())));
        agenda.ranks.retain(|health| health.strong_count() > 0);
        (agenda.adopted, agenda.is_woken) = (agenda.ranks.len(), false);
        drop(agenda);

        patrols.retain(|(health, _)| health.strong_count() > 0);
        let now = clock.now();
        // The end of this thread would tell every peer that the process has died.
        due =
            catch_unwind(AssertUnwindSafe(|| make_round(&mut patrols, &mut status_endpoint, now)))
                .unwrap_or(now + RESTING_PERIOD);
    }
}

/// Returns when the next round is due.
fn make_round(
    patrols: &mut [(Weak<Health>, RankMonitor)],
    status_endpoint: &mut StatusEndpoint,
    now: u64,
) -> u64 {
    let mut round: Vec<_> = patrols
        .iter_mut()
        .filter_map(|(health, patrol)| Some((health.upgrade()?, patrol)))
        .collect();
    let stuck = round.iter().filter(|(_, patrol)| patrol.is_stuck());
    let stuck: Vec<_> = stuck
        .map(|(health, patrol)| Elsewhere { name: health.name, cause: patrol.first_cause() })
        .collect();
    let mut due = now + RESTING_PERIOD;
    for (health, patrol) in &mut round {
        let elsewhere = stuck.iter().find(|other| other.name != health.name);
        due = due.min(patrol.attend(health, elsewhere, now));
    }
    status_endpoint.attend(&mut round, now);
    due
}
