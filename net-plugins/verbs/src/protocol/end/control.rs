//! An end's control path: the side channel, reopening rails, and deadlines.

use std::time::Duration;

use oxccl_net::{Error, ErrorKind};

use super::{End, Half};
use crate::protocol::io::RailIo;
use crate::protocol::messages::{ControlMessage, RailId, Signal};
use crate::protocol::rails::Phase;

/// A disconnect may overtake the completions of what was delivered before it.
const GRACE: Duration = Duration::from_millis(50);
/// The rail that a deferred one waits for may be silent, and take minutes to fail.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(5);

impl<W: RailIo> End<W> {
    pub fn read(&mut self, control: ControlMessage, now: Duration) {
        match (control, &mut self.half) {
            (ControlMessage::Signal(signal), _) => self.on_signal(signal),
            (ControlMessage::Offer(rail_id, peer), Half::Receiver(_)) => {
                let answer = self.accept(rail_id, &peer);
                self.io.send_control(ControlMessage::Answer(rail_id, answer));
            }
            (ControlMessage::Answer(rail_id, answer), Half::Sender(_)) => {
                self.answered(rail_id, answer)
            }
            (ControlMessage::Disconnect(arrivals, cause), half) => {
                if let Half::Sender(sender) = half {
                    sender.settle(arrivals, None);
                }
                let text = match cause {
                    Some(cause) => format!("the peer gave up: {cause}"),
                    None => format!("the peer closed the link {}", self.rails.describe()),
                };
                self.disconnect = Some((now, Error::new(ErrorKind::Remote, text)));
            }
            _ => {}
        }
        self.dispatch();
    }

    fn accept(&mut self, rail_id: RailId, peer: &[u8]) -> Result<Vec<u8>, String> {
        // The old generation may have drained by now.
        self.advance();
        if self.rails.0.get(rail_id.rail).is_none_or(|rail| rail.phase != Phase::Down) {
            return Err("it is still closing".into());
        }
        let address = self.io.open(rail_id.rail, Some(peer));
        match &address {
            Ok(_) => {
                let rail = &mut self.rails.0[rail_id.rail];
                (rail.phase, rail.generation) = (Phase::Trial, rail_id.generation);
            }
            Err(cause) => self.rails.record_failure(&mut self.io, rail_id.rail, cause.clone()),
        }
        address
    }

    fn answered(&mut self, rail_id: RailId, answer: Result<Vec<u8>, String>) {
        if !self.rails.is_current(rail_id) || self.rails.0[rail_id.rail].phase != Phase::Offered {
            return;
        }
        match answer {
            Ok(peer) => {
                self.io.connect(rail_id.rail, &peer);
                self.io.signal(rail_id.rail, Signal::Probe);
                self.rails.0[rail_id.rail].phase = Phase::Trial;
            }
            Err(cause) => self.close(rail_id.rail, format!("at the peer, {cause}")),
        }
    }

    /// The peer may have died, or only the side channel: the rails will show which.
    pub fn lose_side_channel(&mut self, cause: String) {
        self.side_channel_lost = Some(cause);
        if self.disconnect.is_none() {
            self.rails.up().for_each(|rail| self.io.signal(rail, Signal::Probe));
        }
    }

    /// Does the work that no request drives: draining and reopening rails, and deadlines.
    pub fn tick(&mut self, now: Duration) {
        let was_open = self.opened;
        self.advance();
        self.opened |= self.rails.are_settled();
        if self.error.is_some() {
            return;
        }
        if let Some((at, error)) = &self.disconnect {
            self.error = (now >= *at + GRACE).then(|| error.clone());
            return;
        }
        if matches!(self.half, Half::Sender(_)) && self.side_channel_lost.is_none() {
            let is_late = now >= *self.first_tick.get_or_insert(now) + LONGEST_DEFERRAL;
            let tries_all = was_open || is_late || self.rails.are_only_deferred_left();
            for rail in 0..self.rails.0.len() {
                if tries_all || !self.rails.0[rail].is_deferred {
                    self.reopen(rail, now);
                }
            }
        }
        if let Some(text) = self.reason_to_give_up(now) {
            self.give_up(Error::new(ErrorKind::Remote, text));
        }
    }

    fn reopen(&mut self, rail: usize, now: Duration) {
        if !self.rails.is_due(rail, now) {
            return;
        }
        match self.io.open(rail, None) {
            Ok(address) => {
                self.rails.0[rail].generation += 1;
                self.rails.0[rail].phase = Phase::Offered;
                self.io.send_control(ControlMessage::Offer(self.rails.rail_id(rail), address));
            }
            Err(cause) => self.rails.record_failure(&mut self.io, rail, cause),
        }
    }

    fn reason_to_give_up(&mut self, now: Duration) -> Option<String> {
        if let (None, Some(cause)) = (self.rails.best(), &self.side_channel_lost) {
            let links = self.rails.describe();
            return Some(format!("the peer has gone, or the link {links} is down, and {cause}"));
        }
        let busy = match &self.half {
            Half::Sender(sender) => sender.is_busy(),
            Half::Receiver(receiver) => receiver.is_busy(),
        };
        // A peer that is only slow to answer has failed no rail, and so starts no clock.
        let is_cut_off = self.rails.have_all_failed() && (busy || !self.opened);
        self.cut_off_since = is_cut_off.then(|| self.cut_off_since.unwrap_or(now));
        (now - self.cut_off_since? >= self.limits.patience).then(|| {
            format!(
                "no rail is left: the link {} stayed down for {} s. Check the cables, switches and \
                 addresses, or raise OXCCL_IB_PATIENCE",
                self.rails.describe(),
                self.limits.patience.as_secs()
            )
        })
    }
}
