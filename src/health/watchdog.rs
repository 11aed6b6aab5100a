//! The process's one watchdog thread. It also holds the liveness mutex, and so never ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Weak, mpsc};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::clock::AwakeClock;
use super::messages::{HealthMsg, WAKEUP};
use super::monitor::{RESTING_PERIOD, RankMonitor, StuckComm};
use super::rank::{self, Health, LONGEST_FLUSH};
use super::slow::SlowMonitor;
use super::status_endpoint::StatusEndpoint;
use crate::error::{Error, Result};
use crate::os::{self, Liveness, PerProcess, SharedFile};
use crate::settings::{self, RunReport};

/// While a rank is stuck, `oxccl run` is told so this often.
const STUCK_REPORT_PERIOD: u64 = 500;

static LIVENESS: PerProcess<Mutex<Option<SharedFile>>> = PerProcess::new();

/// The file of this process's liveness mutex. Starts the watchdog if need be.
pub fn liveness() -> Result<SharedFile> {
    let mut known = LIVENESS.get().lock();
    if let Some(file) = &*known {
        return Ok(file.clone());
    }
    let (endpoint, (sender, receiver)) = (StatusEndpoint::open()?, mpsc::channel());
    os::spawn("watchdog", move || {
        let liveness = Liveness::hold();
        let held = liveness.is_ok();
        if sender.send(liveness).is_ok() && held {
            run(endpoint);
        }
    })?;
    let file = receiver.recv().map_err(Error::internal)??;
    os::at_exit(note_exit);
    Ok(known.insert(file).clone())
}

/// The ranks stay live, since later exit handlers may still use them.
extern "C" fn note_exit() {
    let _ = catch_unwind(|| {
        let ranks = rank::all();
        for health in &ranks {
            health.own.note_exit();
            health.note_awaited(0);
            health.tell_listeners(|rank| HealthMsg::Exiting(health.flows(rank)));
        }
        let deadline = Instant::now() + LONGEST_FLUSH;
        for health in ranks.iter().filter(|health| !health.is_all_local()) {
            health.endpoint.flush(deadline.saturating_duration_since(Instant::now()));
        }
    });
}

/// What the watchdog does for the process as a whole.
struct ProcessMonitor {
    status: StatusEndpoint,
    slow: SlowMonitor,
    stuck_reported_at: u64,
}

fn run(status: StatusEndpoint) -> ! {
    let mut process = ProcessMonitor { status, slow: SlowMonitor::default(), stuck_reported_at: 0 };
    let (is_woken, signal) = WAKEUP.get();
    let (mut monitors, mut clock) = (Vec::<(Weak<Health>, RankMonitor)>::new(), AwakeClock::new());
    // `adopted` counts the entries of `RANKS` that have a monitor.
    let (mut due, mut adopted) = (0_u64, 0);
    loop {
        let mut woken = is_woken.lock();
        if !*woken && monitors.is_empty() {
            process.status.set_idle(true);
            woken = signal.wait(woken);
            process.status.set_idle(false);
        } else if !*woken {
            let pause = Duration::from_millis(due.saturating_sub(clock.now()));
            (woken, _) = signal.wait_timeout(woken, pause);
        }
        *woken = false;
        drop(woken);

        let mut ranks = rank::RANKS.get().lock();
        monitors.extend(ranks[adopted..].iter().map(|it| (it.clone(), RankMonitor::default())));
        ranks.retain(|health| health.strong_count() > 0);
        adopted = ranks.len();
        drop(ranks);

        monitors.retain(|(health, _)| health.strong_count() > 0);
        let now = clock.now();
        // The end of this thread would tell every peer that the process has died.
        let round = AssertUnwindSafe(|| poll_all(&mut monitors, &mut process, now));
        due = catch_unwind(round).unwrap_or(now + RESTING_PERIOD);
    }
}

/// Returns when the next round is due.
fn poll_all(
    all: &mut [(Weak<Health>, RankMonitor)],
    process: &mut ProcessMonitor,
    now: u64,
) -> u64 {
    let live = all.iter_mut().filter_map(|(health, monitor)| Some((health.upgrade()?, monitor)));
    let mut round: Vec<_> = live.collect();
    let stuck: Vec<_> = (round.iter().filter(|(_, monitor)| monitor.is_stuck()))
        .map(|(health, monitor)| StuckComm { name: health.name, cause: monitor.first_cause() })
        .collect();
    let mut due = now + RESTING_PERIOD;
    for (health, monitor) in &mut round {
        let elsewhere = stuck.iter().find(|other| other.name != health.name);
        due = due.min(monitor.poll(health, elsewhere, now));
    }
    let socket = round.first().and_then(|(health, _)| health.policy.run_socket.as_ref());
    if let Some(socket) = socket.filter(|_| !stuck.is_empty())
        && now - process.stuck_reported_at >= STUCK_REPORT_PERIOD
    {
        process.stuck_reported_at = now;
        _ = settings::report_to_run(socket, RunReport::Stuck(std::process::id()));
    }
    let hurry_at = process.slow.poll(&Vec::from_iter(round.iter().map(|rank| &rank.0)), now);
    process.status.poll(&mut round, now);
    due.min(hurry_at.unwrap_or(due))
}
