//! Spreads what each process has found of itself to the whole job, and says who logs it. No I/O.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::health::slowdown::{self, Slowdown};

const REPEAT_MS: u64 = 5000;
const EXPIRY_MS: u64 = 3 * REPEAT_MS;
const MOST_KEPT: usize = 32;

/// A process, by its host and pid.
pub type ProcessKey = (String, u32);

/// What is slow about one process. One with nothing withdraws the earlier ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlowNotice {
    process: ProcessKey,
    version: u64,
    slowdowns: Vec<Slowdown>,
    /// Whether the job's log has a line for one of its links.
    is_link_logged: bool,
}

impl SlowNotice {
    fn share(&self) -> f64 {
        self.slowdowns.first().map_or(0.0, |costliest| costliest.share)
    }
}

#[derive(Default)]
pub struct NoticeBoard {
    /// With when each came. This process's own are there too.
    all: HashMap<ProcessKey, (SlowNotice, u64)>,
    version: u64,
    /// For a late rank and for a link: from when the evidence dates, and when it was first found.
    since: [Option<(u64, u64)>; 2],
    is_logged: [bool; 2],
}

impl NoticeBoard {
    /// Returns whether it is news, which must be passed on.
    pub fn receive(&mut self, notice: &SlowNotice, now: u64) -> bool {
        match self.all.get(&notice.process) {
            Some((known, _)) if known.version >= notice.version => return false,
            None if self.all.len() >= MOST_KEPT => {
                let known = self.all.values().map(|known| &known.0);
                let least = known.min_by(|a, b| a.share().total_cmp(&b.share()));
                let Some(least) = least.filter(|it| it.share() < notice.share()) else {
                    return false;
                };
                self.all.remove(&least.process.clone());
            }
            _ => {}
        }
        self.all.insert(notice.process.clone(), (notice.clone(), now));
        true
    }

    /// Takes this process's own slowdowns, and returns a notice if one is due.
    pub fn post(&mut self, process: ProcessKey, own: &[Slowdown], now: u64) -> Option<SlowNotice> {
        self.all.retain(|_, (_, at)| now - *at < EXPIRY_MS);
        let kinds = |all: &[Slowdown]| {
            [false, true]
                .map(|is_link| all.iter().filter(|it| it.link.is_some() == is_link).count())
        };
        let is_due = match self.all.get(&process) {
            Some((last, at)) => {
                let is_same = kinds(&last.slowdowns) == kinds(own)
                    && last.is_link_logged == self.is_logged[1];
                !is_same || (!own.is_empty() && now - at >= REPEAT_MS)
            }
            None => !own.is_empty(),
        };
        is_due.then(|| {
            self.version += 1;
            let (version, is_link_logged) = (self.version, self.is_logged[1]);
            let notice = SlowNotice { process, version, slowdowns: own.into(), is_link_logged };
            self.all.insert(notice.process.clone(), (notice.clone(), now));
            notice
        })
    }

    pub fn known(&self) -> Vec<Slowdown> {
        slowdown::distinct(self.all.values().flat_map(|(notice, _)| notice.slowdowns.clone()))
    }

    /// Those of this process's own slowdowns that it should log now. `judged_at` is when the latest
    /// verdict came: a job that has stopped calling does not make a slowdown last.
    pub fn take_lasting<'a>(
        &mut self,
        own: &'a [Slowdown],
        judged_at: u64,
        lasting_ms: u64,
    ) -> Vec<&'a Slowdown> {
        let mut lasting = Vec::new();
        for kind in 0..2 {
            let Some(found) = own.iter().find(|it| usize::from(it.link.is_some()) == kind) else {
                self.since[kind] = None;
                continue;
            };
            let (observed, found_at) =
                *self.since[kind].get_or_insert((found.observed_ms, judged_at));
            let held = judged_at.saturating_sub(found_at);
            if self.is_logged[kind] || observed.saturating_add(held) < lasting_ms {
                continue;
            }
            // One slow port shows in the links of several processes, and the first of them speaks.
            let others = Vec::from_iter(self.at_same_port(found));
            let is_first = others.iter().all(|it| it.process > found.who.process());
            let is_said = others.iter().any(|it| it.is_link_logged);
            let patience = if is_first { 1000 } else { 1000 + lasting_ms };
            if is_said || kind == 0 || held >= patience {
                self.is_logged[kind] = true;
                lasting.extend((!is_said).then_some(found));
            }
        }
        lasting
    }

    /// Other processes' notices of links that share a port with `own`.
    fn at_same_port(&self, own: &Slowdown) -> impl Iterator<Item = &SlowNotice> {
        let shares_port = move |other: &Slowdown| {
            let both = own.ports().zip(other.ports());
            both.is_some_and(|(own, others)| own.iter().any(|port| others.contains(port)))
        };
        let others = self.all.values().map(|it| &it.0).filter(|it| it.process != own.who.process());
        others.filter(move |notice| notice.slowdowns.iter().any(shares_port))
    }
}
