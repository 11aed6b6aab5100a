//! The state of each rail, which both ends track.

use std::time::Duration;

use oxccl_net::Level;

use super::io::RailIo;
use super::messages::{ControlMessage, RailId, Signal};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// For a spare that has never worked: it is probably on another network.
const LONGEST_PAUSE_IF_NEVER_UP: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Down,
    /// The sender waits for the receiver's address.
    Offered,
    /// Connected, but nothing has crossed yet.
    Trial,
    Up,
    Draining,
}

pub struct RailPlan {
    pub name: String,
    /// Traffic is shared by the rails that are up in the lowest tier that has any.
    pub tier: usize,
    /// Nothing says that the network joins its ports.
    pub is_route_unknown: bool,
    /// Trying it may block for long, so it waits until the connection is open on another rail.
    pub is_deferred: bool,
}

pub struct Rail {
    name: String,
    tier: usize,
    is_route_unknown: bool,
    pub is_deferred: bool,
    pub phase: Phase,
    pub generation: u64,
    /// Why it failed, until it is up again.
    cause: Option<String>,
    has_worked: bool,
    pause: Duration,
    retry_at: Option<Duration>,
    /// The latest signal about its failure, to repeat on rails that come up afterwards.
    failure_signal: Option<Signal>,
}

pub struct Rails(pub Vec<Rail>);

impl Rails {
    pub fn new(plans: Vec<RailPlan>) -> Self {
        let rail = |RailPlan { name, tier, is_route_unknown, is_deferred }| Rail {
            name,
            tier,
            is_route_unknown,
            is_deferred,
            phase: Phase::Down,
            generation: 0,
            cause: None,
            has_worked: false,
            pause: Duration::ZERO,
            retry_at: None,
            failure_signal: None,
        };
        Self(plans.into_iter().map(rail).collect())
    }

    pub fn rail_id(&self, rail: usize) -> RailId {
        RailId { rail, generation: self.0[rail].generation }
    }

    /// `rail_id` may come from the peer, and so name no rail at all.
    pub fn is_current(&self, rail_id: RailId) -> bool {
        rail_id.rail < self.0.len() && self.rail_id(rail_id.rail) == rail_id
    }

    pub fn up(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.0.len()).filter(|&rail| self.0[rail].phase == Phase::Up)
    }

    pub fn best(&self) -> Option<RailId> {
        self.up().next().map(|rail| self.rail_id(rail))
    }

    /// The rails that share the traffic while `best` is the best.
    pub fn sharing_with(&self, best: usize) -> impl Iterator<Item = usize> + '_ {
        self.up().take_while(move |&rail| self.0[rail].tier == self.0[best].tier)
    }

    /// Whether the first rail is up, or another is and the first has failed or has no known route.
    pub fn are_settled(&self) -> bool {
        let first = &self.0[0];
        self.best()
            .is_some_and(|best| best.rail == 0 || first.cause.is_some() || first.is_route_unknown)
    }

    pub fn have_all_failed(&self) -> bool {
        self.0.iter().all(|rail| rail.cause.is_some())
    }

    pub fn are_only_deferred_left(&self) -> bool {
        self.0.iter().all(|rail| rail.is_deferred || rail.cause.is_some())
    }

    pub fn describe(&self) -> String {
        let describe = |rail: &Rail| match &rail.cause {
            Some(cause) => format!("{} ({cause})", rail.name),
            None => rail.name.clone(),
        };
        self.0.iter().map(describe).collect::<Vec<_>>().join(", and ")
    }

    pub fn mark_up(&mut self, io: &mut impl RailIo, index: usize) {
        let rail = &mut self.0[index];
        rail.phase = Phase::Up;
        if rail.cause.take().is_some() {
            io.log(Level::Info, &format!("the link {} is up again", rail.name));
        }
        (rail.has_worked, rail.pause) = (true, Duration::ZERO);
        for signal in self.0.iter().filter_map(|rail| rail.failure_signal) {
            io.signal(index, signal);
        }
    }

    /// Says whether the rail was live.
    pub fn halt(&mut self, io: &mut impl RailIo, index: usize, cause: String) -> bool {
        let phase = self.0[index].phase;
        if matches!(phase, Phase::Down | Phase::Draining) {
            return false;
        }
        io.halt(index);
        self.0[index].phase = Phase::Draining;
        if phase == Phase::Up {
            let next = match self.best() {
                Some(best) => format!("traffic takes the link {}", self.0[best.rail].name),
                None => "waiting for a rail to return".into(),
            };
            let name = &self.0[index].name;
            io.log(Level::Warning, &format!("the link {name} is down: {cause}; {next}"));
        }
        self.record_failure(io, index, cause);
        true
    }

    /// Keeps the first cause: later ones only say that the rail is still down.
    pub fn record_failure(&mut self, io: &mut impl RailIo, index: usize, cause: String) {
        let rail = &mut self.0[index];
        if rail.cause.is_none() && !rail.has_worked {
            let level = if rail.tier == 0 { Level::Warning } else { Level::Info };
            let remedy = if rail.is_route_unknown {
                "; the port that takes its place may be far from the GPU, so if no switch joins \
                 the rails, set NCCL_CROSS_NIC=0"
            } else {
                ""
            };
            io.log(level, &format!("the link {} does not work: {cause}{remedy}", rail.name));
        }
        rail.cause.get_or_insert(cause);
    }

    /// Sends `signal` about the rail `about` on every rail that is up, and on the side channel.
    pub fn announce(&mut self, io: &mut impl RailIo, about: usize, signal: Signal) {
        self.0[about].failure_signal = Some(signal);
        for rail in self.up() {
            io.signal(rail, signal);
        }
        io.send_control(ControlMessage::Signal(signal));
    }

    /// Whether it is time to try a rail that is down. Each try lengthens the pause before the next.
    pub fn is_due(&mut self, index: usize, now: Duration) -> bool {
        let needless = !self.0[index].has_worked && self.best().is_some();
        let rail = &mut self.0[index];
        if rail.phase != Phase::Down {
            return false;
        }
        let longest = if needless { LONGEST_PAUSE_IF_NEVER_UP } else { LONGEST_PAUSE };
        let retry_at = rail.retry_at.unwrap_or(now + rail.pause).min(now + longest);
        let due = now >= retry_at;
        rail.retry_at = (!due).then_some(retry_at);
        if due {
            rail.pause = (rail.pause * 2).clamp(FIRST_PAUSE, longest);
        }
        due
    }
}
