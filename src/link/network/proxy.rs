//! The thread that polls the far lanes of all communicators on one device.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::lane::Lane;
use super::{Network, connector};
use crate::device::DeviceInfo;
use crate::error::Result;
use crate::os::{self, PerProcess};
use crate::settings::Backend;

type ByDevice = HashMap<(Backend, i32), Arc<Proxy>>;

static PROXIES: PerProcess<Mutex<ByDevice>> = PerProcess::new();

pub struct Proxy {
    arrivals: mpsc::Sender<(Arc<Network>, Lane)>,
    thread: Thread,
}

impl Proxy {
    pub fn of(device: &DeviceInfo) -> Result<Arc<Self>> {
        let mut proxies = PROXIES.get().lock();
        let key = (device.backend, device.ordinal);
        if let Some(proxy) = proxies.get(&key) {
            return Ok(proxy.clone());
        }
        let (arrivals, receiver) = mpsc::channel();
        let thread = os::spawn("proxy", move || run(&receiver))?.thread().clone();
        Ok(proxies.entry(key).or_insert(Arc::new(Self { arrivals, thread })).clone())
    }

    pub fn adopt(&self, network: Arc<Network>, lane: Lane) {
        let _ = self.arrivals.send((network, lane));
        self.wake();
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }
}

/// How soon a kernel may need the proxy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    /// Not before a call, which wakes the proxy.
    Idle,
    /// A graph may replay at any time, and tells nobody.
    Replay,
    /// Work has been issued, or is waiting.
    Imminent,
    /// Something has just moved.
    Busy,
}

impl Prospect {
    /// Sleeping for a small part of the time that was idle costs a call as small a part of that.
    fn nap(self, idle: Duration, pass: Duration) -> Duration {
        let millis = Duration::from_millis;
        let (awake, divisor, longest) = match self {
            Self::Idle => (millis(1), 8, millis(50)),
            Self::Replay => (millis(2), 32, millis(5)),
            Self::Imminent | Self::Busy => (millis(20), 64, millis(1)),
        };
        // However many lanes there are, a long wait spends little of its time polling them.
        let longest = longest.max((200 * pass).min(millis(50)));
        if idle < awake { Duration::ZERO } else { (idle / divisor).min(longest) }
    }
}

/// One rank of one communicator.
struct Client {
    network: Arc<Network>,
    lanes: Vec<Lane>,
    /// Lanes that stay open until the rank leaves. In aws-ofi-nccl, closing one that has receives
    /// posted breaks the rank's other connections.
    retired: Vec<Lane>,
    pulse: u64,
    departures: u64,
}

impl Client {
    fn serve(&mut self) -> Prospect {
        let (network, health) = (&*self.network, &self.network.health);
        let activity = health.activity();
        let mut moved = std::mem::replace(&mut self.pulse, activity.pulse) != activity.pulse;
        let departures = health.departures();
        let has_news = std::mem::replace(&mut self.departures, departures) != departures;
        let mut is_draining = false;
        let ended = self.lanes.extract_if(.., |lane| {
            let key = lane.strand.key;
            lane.is_refused |= has_news && key.sending && health.refuses_data(key.peer);
            match lane.advance() {
                Ok(false) => {}
                Ok(true) => {
                    moved = true;
                    lane.drain.restart();
                }
                Err(cause) => {
                    health.link_failed(key.peer, cause);
                    return true;
                }
            }
            if lane.is_in_vain() {
                return true;
            }
            if !has_news && !lane.drain.has_begun() {
                return false;
            }
            let is_full = lane.is_full();
            if is_full {
                lane.drain.restart();
            }
            let is_over = lane.drain.is_over(network, key, true);
            moved |= !key.sending && lane.drain.has_begun() && lane.read_ahead();
            is_draining |= lane.drain.has_begun() && !is_full;
            is_over && !is_full
        });
        if network.transport.is_plugin() {
            self.retired.extend(ended.inspect(|lane| lane.strand.give_up(lane.index)));
        } else {
            close(ended.collect());
        }
        match () {
            () if moved => Prospect::Busy,
            () if activity.expecting || is_draining => Prospect::Imminent,
            () if activity.replayable => Prospect::Replay,
            () => Prospect::Idle,
        }
    }
}

fn close(lanes: Vec<Lane>) {
    if !lanes.is_empty() {
        lanes.iter().for_each(|lane| lane.strand.give_up(lane.index));
        connector::close(lanes);
    }
}

fn run(arrivals: &mpsc::Receiver<(Arc<Network>, Lane)>) {
    let mut clients = Vec::<Client>::new();
    let mut last_move = Instant::now();
    loop {
        for (network, lane) in arrivals.try_iter() {
            let known = clients.iter().position(|client| Arc::ptr_eq(&client.network, &network));
            let index = known.unwrap_or_else(|| {
                let (lanes, retired) = Default::default();
                clients.push(Client { network, lanes, retired, pulse: 0, departures: 0 });
                clients.len() - 1
            });
            clients[index].lanes.push(lane);
            // The new lane's peer may have left already.
            clients[index].departures = u64::MAX;
        }
        for client in clients.extract_if(.., |client| client.network.health.has_ended()) {
            close(client.lanes);
            connector::close(client.retired);
        }
        let start = Instant::now();
        let Some(prospect) = clients.iter_mut().map(Client::serve).max() else {
            thread::park();
            continue;
        };
        let now = Instant::now();
        if prospect == Prospect::Busy {
            last_move = now;
            continue;
        }
        let nap = prospect.nap(now - last_move, now - start);
        if nap.is_zero() {
            thread::yield_now();
            continue;
        }
        thread::park_timeout(nap);
        // Only a call ends a nap early, and its kernel may start at any moment.
        if now.elapsed() < nap {
            last_move = Instant::now();
        }
    }
}
