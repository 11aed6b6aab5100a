//! The thread that polls the remote channels of all communicators on one device.

use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::affinity::Affinity;
use super::channel::Channel;
use super::links::RemoteLinks;
use super::plugin::Kind;
use crate::error::Result;

#[derive(Clone)]
pub struct Proxy {
    arrivals: mpsc::Sender<(Arc<RemoteLinks>, Channel)>,
    pub thread: Thread,
}

/// Closes connections on another thread, since that may be slow.
type Closer = fn(&RemoteLinks, Vec<Channel>);

impl Proxy {
    pub fn start(affinity: &Affinity, close: Closer) -> Result<Self> {
        let (arrivals, receiver) = mpsc::channel();
        let thread = affinity.spawn("proxy", move || run(&receiver, close))?.thread().clone();
        Ok(Self { arrivals, thread })
    }

    pub fn adopt(&self, links: Arc<RemoteLinks>, channel: Channel) {
        let _ = self.arrivals.send((links, channel));
        self.thread.unpark();
    }
}

/// How soon a kernel may need the proxy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Demand {
    /// Not before a call, which wakes the proxy.
    Idle,
    /// A graph may replay at any time, and tells nobody.
    Replay,
    /// Work has been issued, or is waiting.
    Imminent,
    /// Something has just moved.
    Busy,
}

impl Demand {
    /// How long to sleep after `idle` with no traffic, if polling all channels takes `pass`. A
    /// sleep is a small fraction of the idle time, so it delays the next call by no more than that.
    fn sleep(self, idle: Duration, pass: Duration) -> Duration {
        let millis = Duration::from_millis;
        let (awake, divisor, longest) = match self {
            Self::Idle => (millis(1), 8, millis(50)),
            Self::Replay => (millis(2), 32, millis(5)),
            Self::Imminent | Self::Busy => (millis(20), 64, millis(1)),
        };
        // However many channels there are, a long wait spends little of its time polling them.
        let longest = longest.max((200 * pass).min(millis(50)));
        if idle < awake { Duration::ZERO } else { (idle / divisor).min(longest) }
    }
}

/// One rank of one communicator.
struct ProxyClient {
    links: Arc<RemoteLinks>,
    channels: Vec<Channel>,
    /// Channels that stay open until the rank leaves. In aws-ofi-nccl, closing one that has
    /// receives posted breaks the rank's other connections.
    retired: Vec<Channel>,
    begun: u64,
    departures: u64,
}

impl ProxyClient {
    fn serve(&mut self, close: Closer) -> Demand {
        let (links, health) = (&*self.links, &self.links.health);
        let activity = health.activity();
        let mut moved = std::mem::replace(&mut self.begun, activity.begun) != activity.begun;
        let departures = health.departures();
        let has_news = std::mem::replace(&mut self.departures, departures) != departures;
        let mut is_draining = false;
        let ended = self.channels.extract_if(.., |channel| {
            let key = channel.net_fifo.key;
            channel.is_refused |= has_news && key.sending && health.refuses_data(key.peer);
            match channel.advance() {
                Ok(false) => {}
                Ok(true) => {
                    moved = true;
                    channel.drain.restart();
                }
                Err(cause) => {
                    health.link_failed(key.peer, cause);
                    return true;
                }
            }
            if channel.is_in_vain() {
                return true;
            }
            if !has_news && !channel.drain.has_begun() {
                return false;
            }
            let is_full = channel.is_full();
            if is_full {
                channel.drain.restart();
            }
            let is_over = channel.drain.is_over(links, key, true);
            moved |= !key.sending && channel.drain.has_begun() && channel.read_ahead();
            is_draining |= channel.drain.has_begun() && !is_full;
            is_over && !is_full
        });
        if links.transport.kind == Kind::Plugin {
            self.retired.extend(ended.inspect(|channel| channel.net_fifo.give_up(channel.index)));
        } else {
            give_up(links, ended.collect(), close);
        }
        match () {
            () if moved => Demand::Busy,
            () if activity.expecting || is_draining => Demand::Imminent,
            () if activity.replayable => Demand::Replay,
            () => Demand::Idle,
        }
    }
}

fn give_up(links: &RemoteLinks, channels: Vec<Channel>, close: Closer) {
    if !channels.is_empty() {
        channels.iter().for_each(|channel| channel.net_fifo.give_up(channel.index));
        close(links, channels);
    }
}

fn run(arrivals: &mpsc::Receiver<(Arc<RemoteLinks>, Channel)>, close: Closer) {
    let mut clients = Vec::<ProxyClient>::new();
    let mut last_move = Instant::now();
    loop {
        for (links, channel) in arrivals.try_iter() {
            let known = clients.iter().position(|client| Arc::ptr_eq(&client.links, &links));
            let index = known.unwrap_or_else(|| {
                let (channels, retired) = Default::default();
                clients.push(ProxyClient { links, channels, retired, begun: 0, departures: 0 });
                clients.len() - 1
            });
            clients[index].channels.push(channel);
            // The new channel's peer may have left already.
            clients[index].departures = u64::MAX;
        }
        for client in clients.extract_if(.., |client| client.links.health.has_ended()) {
            give_up(&client.links, client.channels, close);
            close(&client.links, client.retired);
        }
        let start = Instant::now();
        let Some(demand) = clients.iter_mut().map(|client| client.serve(close)).max() else {
            thread::park();
            continue;
        };
        let now = Instant::now();
        if demand == Demand::Busy {
            last_move = now;
            continue;
        }
        let sleep = demand.sleep(now - last_move, now - start);
        if sleep.is_zero() {
            thread::yield_now();
            continue;
        }
        thread::park_timeout(sleep);
        // Only a call ends a sleep early, and its kernel may start at any moment.
        if now.elapsed() < sleep {
            last_move = Instant::now();
        }
    }
}
