//! The tests' results. These types are also JSON, which docs/doctor.md describes.

use oxccl::tools::ports::PortInfo;
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Matrix {
    pub transport: Option<String>,
    /// False after the briefest tests, whose rates mean little.
    pub rates_judged: bool,
    pub hosts: Vec<Host>,
    pub rails: Vec<Rail>,
    pub across_rails: Vec<CrossTest>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Host {
    /// `None` if it is masked.
    pub name: Option<String>,
    pub ranks: Vec<usize>,
    /// Why it left the tests early.
    pub lost: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rail {
    pub name: String,
    /// By host.
    pub ports: Vec<Option<Port>>,
    /// By sender and receiver. 0 if the test failed, and `None` if there was none.
    pub gigabits: Vec<Vec<Option<f64>>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Port {
    #[serde(flatten)]
    pub info: PortInfo,
    /// The cause of its first failure on its own rail.
    pub failure: Option<String>,
}

/// A port, by its indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Place {
    pub host: usize,
    pub rail: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct CrossTest {
    pub ports: [Place; 2],
    pub reached: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub id: FaultKind,
    pub rail: usize,
    pub hosts: Vec<usize>,
    /// The other rails that those ports reach.
    pub reaches: Vec<usize>,
}

/// Errors up to `PairsFailed`, and then warnings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    PortDown,
    PortIsolated,
    PortMiscabled,
    RailDead,
    RailSplit,
    PairsFailed,
    RailPartial,
    PortRoutes,
    PortSlow,
    RailSlow,
}

impl Rail {
    pub fn usable(&self, host: usize) -> Option<&Port> {
        self.ports[host].as_ref().filter(|port| port.info.unusable.is_none())
    }

    /// The rates at which `host` sent to each other, and then received from each.
    pub fn rates_of(&self, host: usize) -> [Vec<f64>; 2] {
        let sent = self.gigabits[host].iter().copied().flatten().collect();
        [sent, self.gigabits.iter().filter_map(|row| row[host]).collect()]
    }

    /// The best rate in each direction: a slow peer lowers only its own tests.
    pub fn best_rates(&self, host: usize) -> [f64; 2] {
        self.rates_of(host).map(|rates| rates.into_iter().fold(0.0, f64::max))
    }

    /// The rate of most of its links.
    pub fn megabits(&self) -> Option<u32> {
        median((0..self.ports.len()).filter_map(|host| self.usable(host)?.info.megabits))
    }

    /// Each pair once.
    pub fn failed_pairs(&self) -> impl Iterator<Item = [usize; 2]> {
        let pairs = (0..self.ports.len()).flat_map(|b| (0..b).map(move |a| [a, b]));
        pairs.filter(|&[a, b]| self.gigabits[a][b] == Some(0.0))
    }
}

impl Matrix {
    pub fn can_test(&self, Place { host, rail }: Place) -> bool {
        self.hosts[host].lost.is_none() && self.rails[rail].usable(host).is_some()
    }

    /// Takes the rate at which each port received, or its error.
    pub fn record(&mut self, ports: [Place; 2], received: [Result<f64, String>; 2]) {
        let reached = received.iter().all(Result::is_ok);
        if ports[0].rail != ports[1].rail {
            return self.across_rails.push(CrossTest { ports, reached });
        }
        let rail = &mut self.rails[ports[0].rail];
        // A sender learns why it cannot connect, while a receiver just hears nothing.
        let cause = received.iter().filter_map(|it| it.as_ref().err());
        let cause = cause.min_by_key(|cause| cause.starts_with("no answer"));
        for (end, rate) in received.iter().enumerate() {
            let (to, from) = (ports[end].host, ports[1 - end].host);
            let rate = rate.as_ref().map(|rate| (rate * 1e3).round().max(1.0) / 1e3);
            rail.gigabits[from][to] = Some(rate.ok().filter(|_| reached).unwrap_or(0.0));
            if let Some(port @ Port { failure: None, .. }) = &mut rail.ports[to] {
                port.failure = cause.cloned();
            }
        }
    }

    /// Whether most tests between the two rails passed, if there were any that `counts` admits.
    pub fn are_joined(&self, rails: [usize; 2], counts: impl Fn(Place) -> bool) -> Option<bool> {
        let tests = self.across_rails.iter().filter(|CrossTest { ports: [a, b], .. }| {
            [[a.rail, b.rail], [b.rail, a.rail]].contains(&rails) && counts(*a) && counts(*b)
        });
        median(tests.map(|test| test.reached))
    }
}

/// The upper one, of an even number.
pub fn median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    values.get(values.len() / 2).copied()
}
