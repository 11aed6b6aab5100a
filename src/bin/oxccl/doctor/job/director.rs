//! Rank 0's part: has every host examined, runs the rounds, and makes the report.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use oxccl::tools::machine::Problem;
use oxccl::tools::ports::{PairOrder, PairTiming, PortHandle, TransportPorts};
use oxccl_harness::job::Job;
use serde::de::DeserializeOwned;

use super::agent::{Agent, Request};
use super::hosts::{self, ByHost};
use super::port_worker::PortRequest;
use crate::doctor::host;
use crate::doctor::matrix::{self, Matrix, Place};
use crate::doctor::options::DoctorOptions;
use crate::doctor::privacy::Mask;
use crate::doctor::report::Report;
use crate::terminal::show_progress;

/// `--seconds` is shared among the rounds, but no further than this.
const MOST_SHARES: usize = 20;
/// After this many failures in a row, a port is likely to fail again.
const SUSPECT_AFTER: u32 = 3;
/// A pair that is likely to fail gets this part of `--pair-timeout` to connect.
const SHORTER_BY: u32 = 4;
/// For a worker to answer once its tests are over.
const WORKER_MARGIN: Duration = Duration::from_secs(5);

type ByPort<T> = HashMap<Place, Result<T, String>>;

pub struct Director<'a> {
    job: &'a Job,
    options: &'a DoctorOptions,
    agent: Agent<'a>,
    matrix: Matrix,
    /// Each host's own, with the hosts that have it.
    problems: Vec<(Problem, Vec<usize>)>,
    failures_in_a_row: HashMap<Place, u32>,
}

impl<'a> Director<'a> {
    /// If the job breaks, the report has what was found until then.
    pub fn run(job: &'a Job, options: &'a DoctorOptions, mask: &mut Mask) -> Report {
        let matrix = Matrix { rates_judged: options.seconds > 0, ..Matrix::default() };
        let (agent, (problems, failures_in_a_row)) = (Agent::new(options), Default::default());
        let mut director = Self { job, options, agent, matrix, problems, failures_in_a_row };
        let outcome = director.direct(mask);
        show_progress("");
        director.report(outcome)
    }

    fn direct(&mut self, mask: &mut Mask) -> Result<()> {
        self.matrix.hosts = hosts::find(self.job, self.options, mask)?;
        let size = self.matrix.hosts.len();
        let requests = (0..size).map(|host| (host, Request::Examine)).collect();
        let found: ByHost<Vec<Problem>> = self.ask(requests, host::longest(self.options))?;
        for (host, problems) in found {
            problems.into_iter().for_each(|problem| self.note(problem, host));
        }
        if size > 1 {
            self.find_rails()?;
            self.test_pairs()?;
        }
        Ok(())
    }

    fn note(&mut self, problem: Problem, host: usize) {
        let mut known = self.problems.iter_mut();
        match known.find(|(known, _)| (&known.id, &known.what) == (&problem.id, &problem.what)) {
            Some((_, hosts)) => hosts.push(host),
            None => self.problems.push((problem, vec![host])),
        }
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        requests: ByHost<Request>,
        limit: Duration,
    ) -> Result<ByHost<T>> {
        hosts::ask((self.job, &mut self.agent), &mut self.matrix.hosts, requests, limit)
    }

    fn find_rails(&mut self) -> Result<()> {
        let (hosts, limit) = (0..self.matrix.hosts.len(), self.options.patience());
        let request = |host| (host, Request::Ports { request: PortRequest::Transports, limit });
        let mut found = self.ask(hosts.clone().map(request).collect(), limit)?;
        let found: Vec<Vec<TransportPorts>> =
            hosts.map(|host| found.remove(&host).unwrap_or_default()).collect();
        let chosen = matrix::choose_transport(&found);
        let ports = |transports: Vec<TransportPorts>| {
            let mut transports = transports.into_iter();
            transports
                .find(|it| Some(&it.name) == chosen.as_ref())
                .map_or(Vec::new(), |it| it.ports)
        };
        self.matrix.rails = matrix::arrange(found.into_iter().map(ports).collect());
        self.matrix.transport = chosen;
        Ok(())
    }

    fn test_pairs(&mut self) -> Result<()> {
        let (hosts, rails) = (self.matrix.hosts.len(), self.matrix.rails.len());
        let along = matrix::along_rails(hosts, rails);
        let across = matrix::across_rails(hosts, rails);
        let shares = along.len().clamp(1, MOST_SHARES) as u32;
        let length = Duration::from_secs(self.options.seconds.into()) / shares;
        let total = along.len() + across.len();
        for (index, mut round) in along.into_iter().chain(across).enumerate() {
            show_progress(&format!("testing pairs of ports: round {} of {total}", index + 1));
            round.retain(|pair| pair.iter().all(|&port| self.matrix.can_test(port)));
            self.play(&round, length)?;
        }
        Ok(())
    }

    fn timing(&self, [a, b]: [Place; 2], length: Duration) -> PairTiming {
        let patience = Duration::from_secs(self.options.pair_timeout.into());
        let is_suspect = |port| self.failures_in_a_row.get(&port) >= Some(&SUSPECT_AFTER);
        let is_across = a.rail != b.rail;
        let divisor = if is_across || is_suspect(a) || is_suspect(b) { SHORTER_BY } else { 1 };
        let length = if is_across { Duration::ZERO } else { length };
        PairTiming { first_contact: patience / divisor, patience, length }
    }

    fn play(&mut self, round: &[[Place; 2]], length: Duration) -> Result<()> {
        let Some(&first) = round.first() else { return Ok(()) };
        let (timing, mut ports) = (self.timing(first, length), ByHost::<Vec<Place>>::new());
        round.iter().flatten().for_each(|&port| ports.entry(port.host).or_default().push(port));

        let name =
            |port: &Place| Some(self.matrix.rails[port.rail].usable(port.host)?.info.name.clone());
        let listen = ports.values().map(|ports| PortRequest::Listen {
            transport: self.matrix.transport.clone().unwrap_or_default(),
            ports: ports.iter().filter_map(name).collect(),
            patience: timing.patience,
        });
        let handles: ByPort<PortHandle> =
            self.ask_ports(&ports, listen.collect(), timing.patience)?;

        let mut orders = HashMap::new();
        for &[a, b] in round {
            if let (Some(Ok(to_a)), Some(Ok(to_b))) = (handles.get(&a), handles.get(&b)) {
                let timing = self.timing([a, b], length);
                orders.insert(a, PairOrder { peer: to_b.clone(), sends_first: true, timing });
                orders.insert(b, PairOrder { peer: to_a.clone(), sends_first: false, timing });
            }
        }
        let run =
            |ports: &Vec<_>| PortRequest::Run(ports.iter().map(|it| orders.remove(it)).collect());
        let run = ports.values().map(run).collect();
        let mut rates: ByPort<f64> = self.ask_ports(&ports, run, timing.longest())?;

        for &pair in round {
            // A test with a host that was lost says nothing of the ports.
            let [Some(a), Some(b)] = pair.map(|port| rates.remove(&port)) else { continue };
            let refusal = pair.iter().find_map(|port| handles.get(port)?.as_ref().err());
            let received = [a, b].map(|rate| refusal.map_or(rate, |cause| Err(cause.clone())));
            for port in pair {
                let failures = self.failures_in_a_row.entry(port).or_default();
                *failures = if received.iter().all(Result::is_ok) { 0 } else { *failures + 1 };
            }
            self.matrix.record(pair, received);
        }
        Ok(())
    }

    /// Gives each host of `ports` its request, which has an outcome for each of its ports.
    fn ask_ports<T: DeserializeOwned>(
        &mut self,
        ports: &ByHost<Vec<Place>>,
        requests: Vec<PortRequest>,
        length: Duration,
    ) -> Result<ByPort<T>> {
        let limit = length + WORKER_MARGIN;
        let requests = requests.into_iter().map(|request| Request::Ports { request, limit });
        let answers: ByHost<Vec<_>> =
            self.ask(ports.keys().copied().zip(requests).collect(), limit)?;
        Ok(answers
            .into_iter()
            .flat_map(|(host, it)| ports[&host].iter().copied().zip(it))
            .collect())
    }

    fn report(mut self, outcome: Result<()>) -> Report {
        for (host, lost) in self.matrix.hosts.clone().into_iter().map(|it| it.lost).enumerate() {
            let Some(cause) = lost else { continue };
            let remedy = "run oxccl doctor --local there, and see what dmesg says";
            self.note(
                Problem::error("host-lost", format!("the tests stopped: {cause}"), remedy),
                host,
            );
        }
        let Self { mut matrix, agent, problems: of_hosts, .. } = self;
        let mut problems = Vec::new();
        match outcome {
            // With rounds left out, a rail would seem to be in pieces.
            Err(error) => {
                let remedy = "see the launcher's log; the pairs that were tested are not judged";
                problems.push(Problem::error("job", format!("{error:#}"), remedy));
            }
            Ok(()) if matrix.hosts.len() > 1 && matrix.transport.is_none() => {
                let (what, remedy) = ("no host has a usable port", "fix the other problems here");
                problems.push(Problem::error("job", what, remedy));
            }
            Ok(()) => matrix.faults = matrix::judge(&matrix),
        }
        problems.extend(matrix.faults.iter().map(|fault| matrix::describe(&matrix, fault)));
        for (mut problem, hosts) in of_hosts {
            if matrix.hosts.len() > 1 {
                problem.what =
                    format!("{}: {}", matrix::on_hosts(&matrix.hosts, &hosts), problem.what);
            }
            problems.push(problem);
        }
        let mut report = agent.report.unwrap_or_else(Report::new);
        (report.machine.problems, report.pairs) = (problems, Some(matrix));
        report
    }
}
