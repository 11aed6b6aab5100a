//! The rounds in which a communicator's rank 0 asks all ranks for their times, and tells them its
//! verdict. Messages follow a tree, and a lost one costs only its round.

use serde::{Deserialize, Serialize};

use super::late_ranks::LateRankJudge;
use super::notices::SlowNotice;
use super::slow_links::SlowLinkJudge;
use super::timeline::{Marks, Stretch};
use crate::health::link_meter::{LinkActivity, MeteredLink};
use crate::health::rank::Health;
use crate::health::slowdown::{SlowLink, Slowdown};
use crate::health::snapshot::OpCounts;

const FAN_OUT: usize = 8;
const SHORTEST_PERIOD_MS: u64 = 250;
/// Rank 0 gets a message from each rank in a round, so large communicators have fewer rounds.
const PERIOD_MS_A_RANK: u64 = 4;
const PATIENCE_MS: u64 = 3000;
/// Until there could be a verdict, nothing is sent and no connection made.
const FIRST_CALLS: u64 = 24;
const MOST_NAMED: usize = 16;
/// A verdict outlasts the last round by this long.
const EXPIRY_MS: u64 = 120_000;

#[derive(Serialize, Deserialize)]
pub enum SlowMsg {
    /// For the stretches between these collectives.
    Ask {
        round: u64,
        bounds: Vec<u64>,
    },
    Answer {
        round: u64,
        rank: usize,
        answer: RoundAnswer,
    },
    Verdict(Vec<Slowdown>),
    Notice(SlowNotice),
}

#[derive(Serialize, Deserialize)]
pub struct RoundAnswer {
    stretches: Vec<Stretch>,
    links: Vec<(MeteredLink, LinkActivity)>,
    receiving_port: Option<String>,
}

/// Rank 0's part.
struct RoundLeader {
    round: u64,
    asked_at: u64,
    begun: OpCounts,
    bounds: Vec<u64>,
    /// By rank, while a round is open.
    answers: Vec<Option<RoundAnswer>>,
    answered: usize,
    late_ranks: LateRankJudge,
    slow_links: SlowLinkJudge,
}

#[derive(Default)]
pub struct Rounds {
    pub marks: Marks,
    /// The communicator's latest, and when it came.
    pub verdict: Vec<Slowdown>,
    pub judged_at: u64,
    leader: Option<Box<RoundLeader>>,
}

fn parent(health: &Health) -> Option<usize> {
    Some(health.rank.checked_sub(1)? / FAN_OUT)
}

fn children(health: &Health) -> impl Iterator<Item = usize> {
    FAN_OUT * health.rank + 1..(FAN_OUT * (health.rank + 1) + 1).min(health.ranks())
}

/// To the rank's neighbours in the tree, but for the one that it came `from`.
pub fn pass_on(health: &Health, message: &SlowMsg, from: Option<usize>) {
    let neighbours = children(health).chain(parent(health)).filter(|&rank| Some(rank) != from);
    neighbours.for_each(|rank| health.slow_endpoint.send(rank, message));
}

impl Rounds {
    /// Starts a round if one is due. The marks must be up to date.
    pub fn poll(&mut self, health: &Health, now: u64) {
        if now - self.judged_at >= EXPIRY_MS {
            self.verdict.clear();
        }
        let begun = health.own.begun();
        let calls = begun.collectives.saturating_add(begun.p2p);
        if health.rank != 0 || health.ranks() < 2 || calls < FIRST_CALLS {
            return;
        }
        let leader = self.leader.get_or_insert_with(|| Box::new(RoundLeader::new(health.ranks())));
        let period = SHORTEST_PERIOD_MS.max(PERIOD_MS_A_RANK * health.ranks() as u64);
        let pause = if leader.answers.is_empty() { period } else { period + PATIENCE_MS };
        let has_news = begun.collectives != leader.begun.collectives
            || (begun != leader.begun && !health.is_all_local());
        if !has_news || now - leader.asked_at < pause {
            return;
        }
        let first = leader.bounds.last().copied().unwrap_or(0);
        (leader.round, leader.asked_at, leader.begun) = (leader.round + 1, now, begun);
        leader.bounds = self.marks.bounds(first);
        (leader.answers, leader.answered) = ((0..health.ranks()).map(|_| None).collect(), 0);
        let question = SlowMsg::Ask { round: leader.round, bounds: leader.bounds.clone() };
        self.handle(health, question, now);
    }

    /// For all but notices.
    pub fn handle(&mut self, health: &Health, message: SlowMsg, now: u64) {
        match (message, parent(health)) {
            (message @ SlowMsg::Answer { .. }, Some(parent)) => {
                health.slow_endpoint.send(parent, &message);
            }
            (SlowMsg::Answer { round, rank, answer }, None) => {
                let Some(leader) = self.leader.as_mut().filter(|it| it.round == round) else {
                    return;
                };
                let Some(place @ None) = leader.answers.get_mut(rank) else { return };
                *place = Some(answer);
                leader.answered += 1;
                if leader.answered == health.ranks() {
                    let verdict = leader.conclude(health, now);
                    if !verdict.is_empty() || !self.verdict.is_empty() {
                        self.handle(health, SlowMsg::Verdict(verdict), now);
                    }
                }
            }
            (message, parent) => {
                pass_on(health, &message, parent);
                match message {
                    SlowMsg::Ask { round, bounds } => {
                        let answer = RoundAnswer {
                            stretches: self.marks.stretches(&bounds),
                            links: health.links.take_activity(),
                            receiving_port: health.links.receiving_port(),
                        };
                        let rank = health.rank;
                        self.handle(health, SlowMsg::Answer { round, rank, answer }, now);
                    }
                    SlowMsg::Verdict(verdict) => (self.verdict, self.judged_at) = (verdict, now),
                    SlowMsg::Answer { .. } | SlowMsg::Notice(_) => {}
                }
            }
        }
    }
}

impl RoundLeader {
    fn new(ranks: usize) -> Self {
        let (round, asked_at, begun, bounds, answers, answered, slow_links) = Default::default();
        let late_ranks = LateRankJudge::new(ranks);
        Self { round, asked_at, begun, bounds, answers, answered, late_ranks, slow_links }
    }

    /// Once all have answered.
    fn conclude(&mut self, health: &Health, now: u64) -> Vec<Slowdown> {
        let answers = Vec::from_iter(std::mem::take(&mut self.answers).into_iter().flatten());
        for (at, pair) in self.bounds.windows(2).enumerate() {
            let each = answers.iter().map(|answer| answer.stretches.get(at).copied());
            if let Some(stretches) = each.collect::<Option<Vec<_>>>() {
                self.late_ranks.add(pair[1] - pair[0], &stretches);
            }
        }
        self.slow_links.add(&Vec::from_iter(answers.iter().map(|it| &it.links[..])), now);

        let slowdown = |rank, link, excess, share, observed_ms| {
            let (who, communicator) = (health.who(rank), health.hash());
            Slowdown { who, link, communicator, excess, share, observed_ms }
        };
        let ranks = self.late_ranks.verdict().into_iter();
        let ranks = ranks.map(|it| slowdown(it.rank, None, it.excess, it.share, it.observed_ms));
        let links = self.slow_links.verdict().into_iter().filter_map(|it| {
            let link = SlowLink {
                port: it.port,
                peer_port: answers.get(it.receiver)?.receiving_port.clone()?,
                peer: health.who(it.receiver),
                bytes_per_second: it.rate,
                usual_bytes_per_second: it.usual_rate,
            };
            let excess = it.usual_rate / it.rate - 1.0;
            Some(slowdown(it.sender, Some(link), excess, it.share, it.observed_ms))
        });
        let mut verdict = Vec::from_iter(ranks.chain(links));
        verdict.sort_by(|a, b| b.share.total_cmp(&a.share));
        verdict.truncate(MOST_NAMED);
        verdict
    }
}
