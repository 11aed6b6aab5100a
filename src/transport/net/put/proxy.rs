//! The thread that carries one rank's puts. It is apart from the proxy of FIFOs, since it waits
//! for copies.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use super::context::{PutContext, PutMessage};
use super::operation::{Put, PutActivity, PutClient, PutOrigin};
use super::peer::{PutPeer, PutResources};
use super::requests::KernelRequests;
use super::staging::StagingSlots;
use crate::error::{Error, Result};
use crate::transport::net::close::close;

const REVIEW_PERIOD: Duration = Duration::from_millis(10);

pub enum PutCommand {
    /// With a peer, for sending or not.
    Link(usize, bool),
    Message(usize, PutMessage),
    Client(Box<dyn PutClient>),
}

struct PutProxy<'a> {
    all: PutResources<'a>,
    peers: BTreeMap<usize, PutPeer>,
    clients: Vec<(u64, Box<dyn PutClient>)>,
    last_client: u64,
}

/// Until the rank leaves. No transport touches a window after that.
pub fn run(context: &PutContext, commands: &Receiver<PutCommand>) {
    match context.staging(None) {
        Ok(block) => {
            let staging = [false, true].map(|way| StagingSlots::new(block.mapping.clone(), way));
            let (completions, own_messages, retired) = Default::default();
            let all = PutResources { context, staging, completions, own_messages, retired };
            let own: Box<dyn PutClient> = Box::new(KernelRequests(context.health.clone()));
            PutProxy { all, peers: BTreeMap::new(), clients: vec![(0, own)], last_client: 0 }
                .run(commands);
        }
        Err(why) => context.health.fail(why),
    }
    // A kernel may wait for a peer that the proxy has yet to hear of.
    let area = &context.health.signals;
    for (peer, sending) in (0..area.ranks).flat_map(|peer| [(peer, false), (peer, true)]) {
        area.word(area.broken(peer, sending)).store(1, Release);
    }
}

fn peer_of<'a>(
    peers: &'a mut BTreeMap<usize, PutPeer>,
    rank: usize,
    context: &PutContext,
) -> &'a mut PutPeer {
    peers.entry(rank).or_insert_with(|| PutPeer::new(rank, context))
}

impl PutProxy<'_> {
    fn run(mut self, commands: &Receiver<PutCommand>) {
        let context = self.all.context;
        let (mut last_move, mut reviewed) = (Instant::now(), Instant::now());
        while !context.health.has_left() {
            let has_commands = commands.try_iter().map(|command| self.take(command)).count() > 0;
            let (moved, now) = (self.pass() || has_commands, Instant::now());
            if now - reviewed >= REVIEW_PERIOD {
                reviewed = now;
                self.peers.values_mut().for_each(|peer| peer.review(REVIEW_PERIOD, &mut self.all));
            }
            if moved {
                last_move = now;
            } else if let Some(sleep) = self.sleep(now - last_move) {
                thread::park_timeout(sleep);
                // A launch has woken it, and its kernel is about to post.
                if now.elapsed() < sleep {
                    last_move = Instant::now();
                }
            } else {
                thread::yield_now();
            }
        }
        self.peers.values_mut().for_each(|peer| peer.break_link(false, None, &mut self.all));
        // A transport may still hold what it has taken from a rank that is finishing.
        while !context.health.has_ended() {
            thread::sleep(Duration::from_micros(200));
        }
        self.peers.values_mut().for_each(|peer| peer.break_link(true, None, &mut self.all));
        if let Some(links) = &context.network {
            close(&links.affinity, self.all.retired);
        }
    }

    /// A put's target makes no call, so the proxy never sleeps for long. A sleep is a small part of
    /// the quiet time, so it delays the next put by no more than that.
    fn sleep(&self, quiet: Duration) -> Option<Duration> {
        let millis = Duration::from_millis;
        let is_expected = self.clients.len() > 1
            || self.all.context.health.activity().expecting
            || self.peers.values().any(|peer| peer.is_busy() || peer.is_connecting());
        let (awake, divisor, longest) = if is_expected { (20, 64, 1) } else { (2, 32, 5) };
        (quiet >= millis(awake)).then(|| (quiet / divisor).min(millis(longest)))
    }

    fn take(&mut self, command: PutCommand) {
        let (peers, all) = (&mut self.peers, &mut self.all);
        match command {
            PutCommand::Link(rank, sending) => peer_of(peers, rank, all.context).open(sending, all),
            PutCommand::Message(rank, it) => peer_of(peers, rank, all.context).receive(it, all),
            PutCommand::Client(client) => {
                self.last_client += 1;
                self.clients.push((self.last_client, client));
            }
        }
    }

    /// Returns whether anything moved.
    fn pass(&mut self) -> bool {
        let context = self.all.context;
        for message in take(&mut self.all.own_messages) {
            self.take(PutCommand::Message(context.health.rank, message));
        }
        let (Self { all, peers, clients, .. }, mut moved) = (self, false);
        clients.retain_mut(|(id, client)| {
            let activity = client
                .poll(&mut |put, token| submit(peers, put, PutOrigin { client: *id, token }, all));
            moved |= activity == PutActivity::Busy;
            activity != PutActivity::Ended
        });
        let has_submitted = moved;
        peers.values_mut().for_each(|peer| moved |= peer.advance(all));
        for (origin, outcome) in all.completions.drain(..) {
            if let Some((_, client)) = clients.iter_mut().find(|(id, _)| *id == origin.client) {
                client.complete(origin.token, outcome);
            }
        }
        if !has_submitted && !peers.values().any(PutPeer::is_busy) {
            context.idle_passes.fetch_add(1, Release);
        }
        moved
    }
}

fn submit(
    peers: &mut BTreeMap<usize, PutPeer>,
    put: Put,
    origin: PutOrigin,
    all: &mut PutResources,
) -> Result<()> {
    let (peer, last) = (put.peer, all.context.health.signals.ranks - 1);
    if peer > last {
        return Err(Error::argument(format!("peer {peer} is out of range; use 0 to {last}")));
    }
    peer_of(peers, peer, all.context).submit(put, origin, all)
}
