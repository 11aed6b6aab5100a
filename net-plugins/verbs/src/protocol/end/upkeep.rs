//! The slow side of an end: the side channel, new generations of rails, and deadlines.

use std::time::Duration;

use oxccl_net::{Error, ErrorKind};

use super::{End, Half};
use crate::protocol::Wire;
use crate::protocol::messages::{Arrivals, Note, Route, Signal};
use crate::protocol::rails::Phase;

/// A farewell may overtake the completions of what was delivered before it.
const GRACE: Duration = Duration::from_millis(50);

impl<W: Wire> End<W> {
    pub fn read(&mut self, note: Note, now: Duration) {
        match (note, &mut self.half) {
            (Note::Signal(signal), _) => self.hear(signal),
            (Note::Offer(route, peer), Half::Receiver(_)) => {
                let answer = self.accept(route, &peer);
                self.wire.tell(Note::Answer(route, answer));
            }
            (Note::Answer(route, answer), Half::Sender(_)) => self.answered(route, answer),
            (Note::Farewell(arrivals, cause), half) => {
                if let Half::Sender(sender) = half {
                    sender.settle(arrivals, None);
                }
                let text = match cause {
                    Some(cause) => format!("the peer gave up: {cause}"),
                    None => format!("the peer closed the link {}", self.rails.describe()),
                };
                self.farewell = Some((now, Error::new(ErrorKind::Remote, text)));
            }
            _ => {}
        }
        self.dispatch();
    }

    fn accept(&mut self, route: Route, peer: &[u8]) -> Result<Vec<u8>, String> {
        // The old generation may have drained by now.
        self.advance();
        if self.rails.0.get(route.rail).is_none_or(|rail| rail.phase != Phase::Down) {
            return Err("it is still closing".into());
        }
        let address = self.wire.open(route.rail);
        match &address {
            Ok(_) => {
                self.wire.connect(route.rail, peer);
                let rail = &mut self.rails.0[route.rail];
                (rail.phase, rail.generation) = (Phase::Trial, route.generation);
            }
            Err(cause) => self.rails.blame(&mut self.wire, route.rail, cause.clone()),
        }
        address
    }

    fn answered(&mut self, route: Route, answer: Result<Vec<u8>, String>) {
        if !self.rails.is_current(route) || self.rails.0[route.rail].phase != Phase::Offered {
            return;
        }
        match answer {
            Ok(peer) => {
                self.wire.connect(route.rail, &peer);
                self.wire.signal(route.rail, Signal::Probe);
                self.rails.0[route.rail].phase = Phase::Trial;
            }
            Err(cause) => self.close(route.rail, format!("at the peer, {cause}")),
        }
    }

    /// The peer may have died, or only the side channel: the rails will show which.
    pub fn lose_side_channel(&mut self, cause: String) {
        self.side_channel_lost = Some(cause);
        if self.farewell.is_none() {
            self.rails.up().for_each(|rail| self.wire.signal(rail, Signal::Probe));
        }
    }

    /// Does all that needs no request: fences, new generations and deadlines.
    pub fn tick(&mut self, now: Duration) {
        self.advance();
        self.opened |= self.rails.are_settled();
        if self.error.is_some() {
            return;
        }
        if let Some((at, error)) = &self.farewell {
            self.error = (now >= *at + GRACE).then(|| error.clone());
            return;
        }
        if matches!(self.half, Half::Sender(_)) && self.side_channel_lost.is_none() {
            (0..self.rails.0.len()).for_each(|rail| self.revive(rail, now));
        }
        if let Some(text) = self.why_hopeless(now) {
            self.give_up(Error::new(ErrorKind::Remote, text));
        }
    }

    fn revive(&mut self, rail: usize, now: Duration) {
        if !self.rails.is_due(rail, now) {
            return;
        }
        match self.wire.open(rail) {
            Ok(address) => {
                self.rails.0[rail].generation += 1;
                self.rails.0[rail].phase = Phase::Offered;
                self.wire.tell(Note::Offer(self.rails.route(rail), address));
            }
            Err(cause) => self.rails.blame(&mut self.wire, rail, cause),
        }
    }

    fn why_hopeless(&mut self, now: Duration) -> Option<String> {
        if let (None, Some(cause)) = (self.rails.best(), &self.side_channel_lost) {
            let links = self.rails.describe();
            return Some(format!("the peer has gone, or the link {links} is down, and {cause}"));
        }
        let busy = match &self.half {
            Half::Sender(sender) => sender.is_busy(),
            Half::Receiver(receiver) => receiver.is_busy(),
        };
        // A peer that is only slow to answer has failed no rail, and so starts no clock.
        let stranded = self.rails.have_all_failed() && (busy || !self.opened);
        self.stranded_since = stranded.then(|| self.stranded_since.unwrap_or(now));
        (now - self.stranded_since? >= self.limits.patience).then(|| {
            format!(
                "no rail is left: the link {} stayed down for {} s. Check the cables, switches and \
                 addresses, or raise OXCCL_IB_PATIENCE",
                self.rails.describe(),
                self.limits.patience.as_secs()
            )
        })
    }

    pub(super) fn give_up(&mut self, error: Error) {
        if self.error.is_none() {
            self.say_farewell(Some(error.message.clone()));
            self.error = Some(error);
        }
    }

    pub fn say_farewell(&mut self, cause: Option<String>) {
        let arrivals = match &self.half {
            Half::Sender(_) => Arrivals::default(),
            Half::Receiver(receiver) => receiver.arrivals(),
        };
        if self.error.is_none() {
            self.wire.tell(Note::Farewell(arrivals, cause));
        }
    }
}
