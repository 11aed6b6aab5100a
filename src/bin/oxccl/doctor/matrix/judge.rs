//! Finds the odd ports out. A port is judged against its fellows, the other ports of its rail, so
//! neither isolated rails nor a slow network is a fault.

use std::collections::{BTreeMap, BTreeSet};

use super::results::{Fault, FaultKind, Host, Matrix, Place, Rail, median};

/// Under this share of the usual rate, a port is slow. Half of the lanes gives about 0.55.
pub const SLOW: f64 = 2.0 / 3.0;

struct Judge<'a> {
    matrix: &'a Matrix,
    /// For each rail, the sets of tested hosts that passed tests join, the largest first.
    groups: Vec<Vec<Vec<usize>>>,
    /// Each port's tests with other rails.
    crossings: BTreeMap<Place, Vec<(Place, bool)>>,
    /// The ports of each rail's largest group, unless that has just one.
    sound: BTreeSet<Place>,
    faults: Vec<Fault>,
}

/// The gravest kinds come first.
pub fn judge(matrix: &Matrix) -> Vec<Fault> {
    let groups = Vec::from_iter(matrix.rails.iter().map(|rail| groups(rail, &matrix.hosts)));
    let (mut crossings, mut sound) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for test in &matrix.across_rails {
        let [a, b] = test.ports;
        crossings.entry(a).or_default().push((b, test.reached));
        crossings.entry(b).or_default().push((a, test.reached));
    }
    for (rail, groups) in groups.iter().enumerate() {
        let largest = groups.first().filter(|group| group.len() > 1);
        sound.extend(largest.into_iter().flatten().map(|&host| Place { host, rail }));
    }
    let mut judge = Judge { matrix, groups, crossings, sound, faults: Vec::new() };
    for rail in 0..matrix.rails.len() {
        judge.presence(rail);
        judge.reach(rail);
        judge.routes(rail);
        judge.speed(rail);
    }
    judge.faults.sort_by_key(|fault| fault.id);
    judge.faults
}

/// What most ports manage on the rails whose links are as fast as this one's.
pub fn usual_rate(matrix: &Matrix, rail: &Rail) -> Option<f64> {
    let megabits = rail.megabits();
    let alike = matrix.rails.iter().filter(|other| other.megabits() == megabits);
    let rates = alike.flat_map(|rail| (0..rail.ports.len()).flat_map(|it| rail.best_rates(it)));
    median(rates.filter(|&rate| rate > 0.0))
}

fn groups(rail: &Rail, hosts: &[Host]) -> Vec<Vec<usize>> {
    // A host that was lost may have met only ports that are broken.
    let was_tested = |&host: &usize| {
        rail.gigabits[host].iter().flatten().any(|&rate| rate > 0.0 || hosts[host].lost.is_none())
    };
    let mut left = Vec::from_iter((0..rail.ports.len()).filter(was_tested));
    let mut groups = Vec::new();
    while !left.is_empty() {
        let (mut group, mut next) = (vec![left.remove(0)], 0);
        while let Some(&host) = group.get(next) {
            group.extend(left.extract_if(.., |other| rail.gigabits[host][*other] > Some(0.0)));
            next += 1;
        }
        group.sort();
        groups.push(group);
    }
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    groups
}

impl Judge<'_> {
    /// Ports with one fault on one rail likely have one cause, and so share an entry.
    fn add(&mut self, id: FaultKind, rail: usize, hosts: &[usize], reaches: Vec<usize>) {
        let is_alike = |it: &&mut Fault| (it.id, it.rail, &it.reaches) == (id, rail, &reaches);
        match self.faults.iter_mut().find(is_alike) {
            Some(fault) => fault.hosts = sorted(fault.hosts.iter().chain(hosts).copied()),
            None if hosts.is_empty() => {}
            None => self.faults.push(Fault { id, rail, hosts: hosts.into(), reaches }),
        }
    }

    fn tests_of(&self, host: usize, rail: usize) -> impl Iterator<Item = (Place, bool)> {
        self.crossings.get(&Place { host, rail }).into_iter().flatten().copied()
    }

    /// The other rails on which one of these ports reached one that `counts` admits.
    fn reached(&self, hosts: &[usize], rail: usize, counts: impl Fn(&Place) -> bool) -> Vec<usize> {
        let tests = hosts.iter().flat_map(|&host| self.tests_of(host, rail));
        sorted(tests.filter(|(peer, reached)| *reached && counts(peer)).map(|it| it.0.rail))
    }

    fn sound_hosts(&self, rail: usize) -> Vec<usize> {
        self.sound.iter().filter(|port| port.rail == rail).map(|port| port.host).collect()
    }

    fn presence(&mut self, rail: usize) {
        let Matrix { hosts, rails, .. } = self.matrix;
        let present = (0..hosts.len()).filter(|&host| hosts[host].lost.is_none());
        let (up, down): (Vec<_>, Vec<_>) =
            present.partition(|&it| rails[rail].usable(it).is_some());
        match up.len() >= down.len() {
            true => self.add(FaultKind::PortDown, rail, &down, Vec::new()),
            false => self.add(FaultKind::RailPartial, rail, &up, Vec::new()),
        }
    }

    fn reach(&mut self, rail: usize) {
        let (groups, sound) = (self.groups[rail].clone(), self.sound_hosts(rail));
        if sound.is_empty() {
            let hosts = groups.concat();
            return self.add(
                FaultKind::RailDead,
                rail,
                &hosts,
                self.reached(&hosts, rail, |_| true),
            );
        }
        for group in &groups[1..] {
            let reaches = self.reached(group, rail, |peer| self.sound.contains(peer));
            let id = match group.len() {
                _ if !reaches.is_empty() => FaultKind::PortMiscabled,
                1 => FaultKind::PortIsolated,
                _ => FaultKind::RailSplit,
            };
            self.add(id, rail, group, reaches);
        }
        let is_sound = |&host: &usize| self.sound.contains(&Place { host, rail });
        let failed = self.matrix.rails[rail].failed_pairs().filter(|it| it.iter().all(is_sound));
        self.add(FaultKind::PairsFailed, rail, &suspects(failed.collect()), Vec::new());
    }

    /// Ports that are on their rail, and differ from their fellows in the other rails they reach.
    fn routes(&mut self, rail: usize) {
        let is_sound = |port: Place| self.sound.contains(&port);
        let usual =
            (0..self.matrix.rails.len()).map(|it| self.matrix.are_joined([rail, it], is_sound));
        let usual = Vec::from_iter(usual);
        for host in self.sound_hosts(rail) {
            let differs = |(other, usual): (usize, &Option<bool>)| {
                let tests = self.tests_of(host, rail);
                let tests =
                    tests.filter(|(peer, _)| peer.rail == other && self.sound.contains(peer));
                let tests = Vec::from_iter(tests);
                tests.len() > 1 && tests.iter().all(|(_, reached)| Some(*reached) != *usual)
            };
            if usual.iter().enumerate().any(differs) {
                let reaches = self.reached(&[host], rail, |peer| self.sound.contains(peer));
                self.add(FaultKind::PortRoutes, rail, &[host], reaches);
            }
        }
    }

    fn speed(&mut self, index: usize) {
        let (rail, sound) = (&self.matrix.rails[index], self.sound_hosts(index));
        let usual_link = rail.megabits();
        let has_slow_link = |&host: &usize| {
            let link = rail.usable(host).and_then(|port| port.info.megabits);
            link.zip(usual_link).is_some_and(|(own, usual)| own < usual)
        };
        let (slow_links, others): (Vec<_>, Vec<_>) = sound.into_iter().partition(has_slow_link);
        self.add(FaultKind::PortSlow, index, &slow_links, Vec::new());
        // A port whose only peers have slow links has had no chance.
        if !self.matrix.rates_judged || others.len() < 2 {
            return;
        }
        let limit = SLOW * usual_rate(self.matrix, rail).unwrap_or(0.0);
        let is_slow = |&host: &usize| rail.best_rates(host).iter().any(|&rate| rate < limit);
        let (slow, fast): (Vec<_>, Vec<_>) = others.into_iter().partition(is_slow);
        let id = if fast.is_empty() { FaultKind::RailSlow } else { FaultKind::PortSlow };
        self.add(id, index, &slow, Vec::new());
    }
}

/// Few hosts that account for all these failed pairs. Of a lone pair, that is both.
fn suspects(mut pairs: Vec<[usize; 2]>) -> Vec<usize> {
    let mut suspects = Vec::new();
    loop {
        let mut counts = BTreeMap::<usize, usize>::new();
        pairs.iter().flatten().for_each(|&host| *counts.entry(host).or_default() += 1);
        let Some((host, 2..)) = counts.into_iter().max_by_key(|(_, count)| *count) else {
            return sorted(suspects.into_iter().chain(pairs.concat()));
        };
        suspects.push(host);
        pairs.retain(|pair| !pair.contains(&host));
    }
}

fn sorted(values: impl Iterator<Item = usize>) -> Vec<usize> {
    BTreeSet::from_iter(values).into_iter().collect()
}
