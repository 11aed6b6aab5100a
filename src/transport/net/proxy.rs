//! The thread that polls the remote channels of all communicators on one device.
//!
//! Each pass serves the active clients, for which something has moved lately, and sweeps some of
//! the idle ones. The sweep takes a small fraction of the time that nothing has moved, so it delays
//! what comes next by no more than that. A call makes its client active; a replay cannot, so the
//! sweep finds it on the status page.

use std::mem::take;
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::affinity::Affinity;
use super::channel::Channel;
use super::links::RemoteLinks;
use super::proxy_client::{Closer, Demand, ProxyClient};
use super::proxy_waker::{ProxyWaker, WokenClients};
use super::sweep::Sweep;
use crate::error::Result;

/// Few, since a look at a status page may miss the cache several times.
const CLIENTS_A_BATCH: usize = 2;
/// A sweep may take the time that nothing has moved, divided by this.
const SWEEP_DIVISOR: u32 = 32;
const SHORTEST_SWEEP: Duration = Duration::from_nanos(200);

#[derive(Clone)]
pub struct Proxy {
    arrivals: mpsc::Sender<(Arc<RemoteLinks>, Channel)>,
    thread: Thread,
    woken: Arc<WokenClients>,
}

impl Proxy {
    pub fn start(affinity: &Affinity, close: Closer) -> Result<Self> {
        let (arrivals, receiver) = mpsc::channel();
        let woken = Arc::<WokenClients>::default();
        let shared = woken.clone();
        let thread = affinity.spawn("proxy", move || run(&receiver, &shared, close))?;
        Ok(Self { arrivals, thread: thread.thread().clone(), woken })
    }

    pub fn waker(&self) -> ProxyWaker {
        ProxyWaker::new(self.thread.clone(), self.woken.clone())
    }

    pub fn adopt(&self, links: Arc<RemoteLinks>, channel: Channel) {
        let _ = self.arrivals.send((links, channel));
        self.thread.unpark();
    }
}

/// How long after its last traffic a client is active, and the proxy spins.
fn awake(demand: Demand) -> Duration {
    Duration::from_millis(match demand {
        Demand::Idle => 1,
        Demand::Replay => 2,
        Demand::Imminent => 20,
    })
}

/// How long to sleep after `quiet` with no traffic, if polling all channels takes `pass`. A sleep
/// is a small fraction of the quiet time, so it delays the next call by no more than that.
fn sleep(demand: Demand, quiet: Duration, pass: Duration) -> Duration {
    let millis = Duration::from_millis;
    let (divisor, longest) = match demand {
        Demand::Idle => (8, millis(50)),
        Demand::Replay => (32, millis(5)),
        Demand::Imminent => (64, millis(1)),
    };
    // However many channels there are, a long wait spends little of its time polling them.
    let longest = longest.max((200 * pass).min(millis(50)));
    if quiet < awake(demand) { Duration::ZERO } else { (quiet / divisor).min(longest) }
}

#[derive(Default)]
struct ProxyClients {
    active: Vec<ProxyClient>,
    idle: Vec<ProxyClient>,
    sweep: Sweep,
}

impl ProxyClients {
    fn adopt(&mut self, links: Arc<RemoteLinks>, channel: Channel) {
        let is_owner = |client: &ProxyClient| Arc::ptr_eq(&client.links, &links);
        let index = self.active.iter().position(is_owner).unwrap_or_else(|| {
            let known = self.idle.iter().position(is_owner).map(|at| self.idle.swap_remove(at));
            self.active.push(known.unwrap_or_else(|| ProxyClient::new(links.clone())));
            self.active.len() - 1
        });
        self.active[index].add(channel);
    }

    fn wake(&mut self, id: usize, now: Instant) {
        if let Some(index) = self.idle.iter().position(|client| client.links.proxy.id() == id) {
            self.activate(index, now);
        }
    }

    fn activate(&mut self, index: usize, now: Instant) {
        self.idle[index].last_move = now;
        self.active.push(self.idle.swap_remove(index));
    }

    /// Returns whether anything moved.
    fn serve_active(&mut self, now: Instant, close: Closer) -> bool {
        let ended = self.active.extract_if(.., |client| client.links.health.has_ended());
        ended.for_each(|client| client.end(close));
        let mut moved = false;
        self.idle.extend(self.active.extract_if(.., |client| {
            let quiet = now - client.last_move;
            let mut is_busy = client.serve(quiet / SWEEP_DIVISOR, close);
            let is_idle = !is_busy && quiet >= awake(client.demand());
            if is_idle {
                client.links.proxy.arm();
                client.due = now;
                is_busy = client.has_news();
            }
            if is_busy {
                (client.last_move, moved) = (now, true);
            }
            is_idle && !is_busy
        }));
        moved
    }

    /// An idle client's channels are polled about as often as a proxy with no other client would
    /// wake, since a peer may send early or leave. Returns whether a client has become active.
    fn sweep_idle(
        &mut self,
        now: Instant,
        quiet: Duration,
        has_slept: bool,
        close: Closer,
    ) -> bool {
        let budget = (quiet / SWEEP_DIVISOR).max(SHORTEST_SWEEP);
        let woken = self.sweep.find(&mut self.idle, (CLIENTS_A_BATCH, budget), |client| {
            let demand = client.demand();
            if !has_slept && now < client.due {
                return demand != Demand::Idle && client.has_news();
            }
            // A replay shows on the page, and needs no look at the channels.
            let demand = if demand == Demand::Replay { Demand::Idle } else { demand };
            client.due = now + sleep(demand, now - client.last_move, Duration::ZERO);
            client.has_news() || client.serve(Duration::MAX, close)
        });
        woken.map(|index| self.activate(index, now)).is_some()
    }
}

fn run(
    arrivals: &mpsc::Receiver<(Arc<RemoteLinks>, Channel)>,
    woken: &WokenClients,
    close: Closer,
) {
    let mut clients = ProxyClients::default();
    let (mut last_move, mut has_slept) = (Instant::now(), false);
    loop {
        arrivals.try_iter().for_each(|(links, channel)| clients.adopt(links, channel));
        let start = Instant::now();
        for id in woken.take() {
            clients.wake(id, start);
            (last_move, has_slept) = (start, false);
        }
        let moved = clients.serve_active(start, close);
        if clients.sweep_idle(start, start - last_move, take(&mut has_slept), close) || moved {
            last_move = start;
            continue;
        }
        // The shortest time awake spares most passes a look at every client.
        if !clients.active.is_empty() || start - last_move < awake(Demand::Idle) {
            thread::yield_now();
            continue;
        }
        let Some(demand) = clients.idle.iter().map(ProxyClient::demand).max() else {
            thread::park();
            continue;
        };
        let now = Instant::now();
        match sleep(demand, now - last_move, now - start) {
            Duration::ZERO => thread::yield_now(),
            sleep => {
                thread::park_timeout(sleep);
                has_slept = true;
            }
        }
    }
}
