//! What the proxy does for one rank of one communicator.

use std::mem::replace;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::channel_set::ChannelSet;
use super::links::RemoteLinks;
use super::plugin::Kind;
use crate::health::Activity;

/// Closes connections on another thread, since that may be slow.
pub type Closer = fn(&RemoteLinks, Vec<Channel>);

/// How soon a kernel may need the proxy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// Not before a call, which wakes the proxy.
    Idle,
    /// A graph may replay at any time, and tells nobody.
    Replay,
    /// Work has been issued, or is waiting.
    Imminent,
}

pub struct ProxyClient {
    pub links: Arc<RemoteLinks>,
    pub last_move: Instant,
    /// While it is idle: when to poll its channels next.
    pub due: Instant,
    channels: ChannelSet,
    /// Channels that stay open until the rank leaves. In aws-ofi-nccl, closing one that has
    /// receives posted breaks the rank's other connections.
    retired: Vec<Channel>,
    activity: Activity,
    departures: u64,
    is_draining: bool,
}

impl ProxyClient {
    pub fn new(links: Arc<RemoteLinks>) -> Self {
        Self {
            channels: ChannelSet::new(links.rank, links.placement.clone()),
            activity: Activity { begun: 0, expecting: false, replayable: false },
            links,
            last_move: Instant::now(),
            due: Instant::now(),
            retired: Vec::new(),
            departures: 0,
            is_draining: false,
        }
    }

    pub fn add(&mut self, channel: Channel) {
        self.channels.add(channel);
        // The new channel's peer may have left already.
        self.departures = u64::MAX;
    }

    pub fn demand(&self) -> Demand {
        match () {
            () if self.activity.expecting || self.is_draining => Demand::Imminent,
            () if self.activity.replayable => Demand::Replay,
            () => Demand::Idle,
        }
    }

    /// Whether a call has been issued or begun, or a rank has left. This polls no channel.
    pub fn has_news(&mut self) -> bool {
        let has_call = self.notice_calls();
        has_call
            || self.links.health.has_ended()
            || self.links.health.departures() != self.departures
    }

    fn notice_calls(&mut self) -> bool {
        let now = self.links.health.activity();
        let before = replace(&mut self.activity, now);
        if now.begun != before.begun {
            self.channels.begin_call(now.begun);
        }
        now.begun != before.begun || (now.expecting && !before.expecting)
    }

    /// Polls the hot channels, and cold ones for about `budget`. Returns whether anything moved.
    pub fn serve(&mut self, budget: Duration, close: Closer) -> bool {
        let has_call = self.notice_calls();
        let (links, health) = (&*self.links, &self.links.health);
        let departures = health.departures();
        let has_departure = replace(&mut self.departures, departures) != departures;
        if has_departure {
            self.channels.heat_all();
        }
        let (mut any_moved, mut is_draining) = (has_call, false);
        let ended = self.channels.poll_hot(|channel| {
            let key = channel.net_fifo.key;
            channel.is_refused |= has_departure && key.sending && health.refuses_data(key.peer);
            let moved = channel.advance().map_err(|why| health.link_failed(key.peer, why)).ok()?;
            any_moved |= moved;
            if channel.is_in_vain() {
                return None;
            }
            if !has_departure && !channel.drain.has_begun() {
                return Some(moved);
            }
            let is_full = channel.is_full();
            if moved || is_full {
                channel.drain.restart();
            }
            let is_over = channel.drain.is_over(links, key, true);
            any_moved |= !key.sending && channel.drain.has_begun() && channel.read_ahead();
            is_draining |= channel.drain.has_begun() && !is_full;
            (is_full || !is_over).then_some(moved)
        });
        self.is_draining = is_draining;
        if links.transport.kind == Kind::Plugin {
            ended.iter().for_each(|channel| channel.net_fifo.give_up(channel.index));
            self.retired.extend(ended);
        } else {
            give_up(links, ended, close);
        }
        self.channels.sweep_cold(budget) || any_moved
    }

    pub fn end(self, close: Closer) {
        give_up(&self.links, self.channels.into_channels(), close);
        close(&self.links, self.retired);
    }
}

fn give_up(links: &RemoteLinks, channels: Vec<Channel>, close: Closer) {
    if !channels.is_empty() {
        channels.iter().for_each(|channel| channel.net_fifo.give_up(channel.index));
        close(links, channels);
    }
}
