//! The messages of a sending end.

use std::collections::VecDeque;

use oxccl_net::{Error, ErrorKind, Result};

use super::io::{RailIo, Span};
use super::messages::{Arrivals, Grant, MAX_RAILS, RailId, WINDOW, tag_of, window_index};
use super::rails::Rails;

/// The receiver's window may begin where ours ends.
const GRANTS: usize = 2 * WINDOW;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SendState {
    Waiting,
    /// It stays so after the rail fails, until the receiver says whether it arrived.
    Sent(RailId),
    Delivered,
    Reported,
}

struct Message {
    source: Span,
    state: SendState,
    attempts: u32,
}

pub struct Sender {
    base: u64,
    messages: VecDeque<Message>,
    grants: Box<[Option<Grant>; GRANTS]>,
    /// The message that each rail acknowledged last.
    acknowledged: [Option<(RailId, u64)>; MAX_RAILS],
    /// By rail, the bytes that it has been given beyond the least used of its tier.
    lead: [u64; MAX_RAILS],
    /// How many writes were not a message's first.
    pub retries: u64,
}

impl Sender {
    pub fn new(base: u64) -> Self {
        let (messages, grants) = (VecDeque::with_capacity(WINDOW), Box::new([None; GRANTS]));
        Self {
            base,
            messages,
            grants,
            acknowledged: [None; MAX_RAILS],
            lead: [0; MAX_RAILS],
            retries: 0,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.messages
            .iter()
            .any(|message| matches!(message.state, SendState::Waiting | SendState::Sent(_)))
    }

    pub fn post(&mut self, source: Span) -> Option<u64> {
        let count = self.messages.len();
        (count < WINDOW).then(|| {
            self.messages.push_back(Message { source, state: SendState::Waiting, attempts: 0 });
            self.base + count as u64
        })
    }

    pub fn take(&mut self, sequence: u64) -> Option<u32> {
        let message = self.messages.get_mut(sequence.wrapping_sub(self.base) as usize)?;
        if message.state != SendState::Delivered {
            return None;
        }
        message.state = SendState::Reported;
        let bytes = message.source.bytes;
        while self.messages.front().is_some_and(|message| message.state == SendState::Reported) {
            self.messages.pop_front();
            self.base += 1;
        }
        Some(bytes)
    }

    pub fn granted(&mut self, grant: Grant) {
        if grant.sequence.wrapping_sub(self.base) < GRANTS as u64 {
            self.grants[grant.sequence as usize % GRANTS] = Some(grant);
        }
    }

    pub fn written(&mut self, tag: u8) {
        let index = window_index(self.base, tag);
        if let Some(message) = self.messages.get_mut(index)
            && let SendState::Sent(rail_id) = message.state
        {
            message.state = SendState::Delivered;
            self.acknowledged[rail_id.rail] = Some((rail_id, self.base + index as u64));
        }
    }

    /// Whether the receiver's adapter acknowledged a message on `fenced`, and failed before it
    /// delivered it. Its buffer may have been reused, so it cannot be sent again.
    pub fn has_lost_one(&self, arrivals: Arrivals, fenced: RailId) -> bool {
        let mut acknowledged = self.acknowledged.iter().flatten();
        acknowledged.any(|&(rail_id, sequence)| rail_id == fenced && !arrivals.include(sequence))
    }

    /// Ends what has arrived, and queues again what `fenced` has lost. Messages on other rails are
    /// left to their own completions, so that no tag is reused while one of those is due.
    pub fn settle(&mut self, arrivals: Arrivals, fenced: Option<RailId>) {
        for (sequence, message) in (self.base..).zip(&mut self.messages) {
            match message.state {
                SendState::Sent(rail_id) if fenced.is_some_and(|fenced| fenced != rail_id) => {}
                SendState::Sent(_) if arrivals.include(sequence) => {
                    message.state = SendState::Delivered
                }
                SendState::Sent(_) if fenced.is_some() => message.state = SendState::Waiting,
                _ => {}
            }
        }
    }

    pub fn dispatch(&mut self, io: &mut impl RailIo, rails: &Rails, attempts: u32) -> Result<()> {
        let Some(best) = rails.best() else { return Ok(()) };
        for (sequence, message) in (self.base..).zip(&mut self.messages) {
            let grant = self.grants[sequence as usize % GRANTS].as_ref();
            let (SendState::Waiting, Some(grant)) =
                (message.state, grant.filter(|grant| grant.sequence == sequence))
            else {
                continue;
            };
            let (bytes, room) = (message.source.bytes, grant.bytes);
            if bytes > room {
                let text = format!("a message of {bytes} bytes was sent to a receive of {room}");
                return Err(Error::new(ErrorKind::InvalidUsage, text));
            }
            if message.attempts == attempts {
                let text = format!(
                    "a message of {bytes} bytes was lost {attempts} times on the link {}, though \
                     probes cross it; check the MTU along the path, and GPUDirect",
                    rails.describe()
                );
                return Err(Error::new(ErrorKind::Remote, text));
            }
            let sharing = || rails.sharing_with(best.rail);
            let rail = sharing().min_by_key(|&rail| self.lead[rail]).unwrap_or(best.rail);
            let least = self.lead[rail];
            sharing().for_each(|rail| self.lead[rail] -= least);
            self.lead[rail] = bytes.into();
            let rail_id = rails.rail_id(rail);
            io.write(rail, tag_of(sequence), message.source, grant);
            self.retries += u64::from(message.attempts > 0);
            (message.state, message.attempts) = (SendState::Sent(rail_id), message.attempts + 1);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acknowledged_message_that_never_arrived_is_noticed() {
        let (rail_id, mut sender) = (RailId { rail: 1, generation: 3 }, Sender::new(7));
        sender.post(Span { region: 0, address: 0, bytes: 1 });
        sender.messages[0].state = SendState::Sent(rail_id);
        sender.written(7);
        assert_eq!(sender.take(7), Some(1));
        let (missing, arrived) = (Arrivals { base: 7, bits: 0 }, Arrivals { base: 7, bits: 1 });
        assert!(sender.has_lost_one(missing, rail_id));
        assert!(!sender.has_lost_one(arrived, rail_id));
        assert!(!sender.has_lost_one(missing, RailId { generation: 2, ..rail_id }));
    }
}
