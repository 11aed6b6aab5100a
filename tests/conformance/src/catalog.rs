//! What a test is, and where it can run.

use std::collections::BTreeSet;
use std::env;

use crate::case::Promises;
use crate::fixture::Context;
use crate::hosts::Hosts;
use crate::options::Options;

/// Rank counts past this one get only light tests.
const MOST_RANKS_FOR_FULL_TESTS: usize = 8;

/// A test's body. It runs once on each thread that drives ranks.
pub type Body = fn(&Context) -> anyhow::Result<()>;

/// How ranks map to processes and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A process for each rank.
    Processes,
    /// One process, with a thread for each rank.
    Threads,
    /// One thread drives every rank.
    OneThread,
}

/// Environment variables for the library.
pub type Settings = Vec<(&'static str, String)>;

pub struct Test {
    pub name: String,
    pub body: Body,
    pub ranks: usize,
    pub layout: Layout,
    pub settings: Settings,
    /// Variables that the last rank's process alone gets, on top of those.
    pub last_rank_settings: Settings,
    /// Each rank's `NCCL_HOSTID`; empty if they are left on the one real host.
    pub hosts: Vec<String>,
    /// Whether it needs processes in which no other test has run.
    pub isolated: bool,
    /// Whether each buffer is an allocation of its own that ends where the buffer does.
    pub exact_buffers: bool,
    /// How many times the usual deadline each of its cases gets.
    pub slowness: u32,
    /// Why it cannot run here.
    pub skip_reason: Option<&'static str>,
    on_gpu: bool,
    control: bool,
}

impl Test {
    pub fn set(&mut self, variable: &'static str, value: impl ToString) -> &mut Self {
        self.settings.push((variable, value.to_string()));
        self
    }

    pub fn set_on_last_rank(&mut self, variable: &'static str, value: impl ToString) -> &mut Self {
        self.last_rank_settings.push((variable, value.to_string()));
        self
    }

    pub fn on(&mut self, hosts: &Hosts) -> &mut Self {
        self.hosts = hosts.place(self.ranks);
        self
    }

    pub fn isolated(&mut self) -> &mut Self {
        self.isolated = true;
        self
    }

    pub fn exact_buffers(&mut self) -> &mut Self {
        self.exact_buffers = true;
        self
    }

    pub fn slow(&mut self) -> &mut Self {
        self.slowness = 5;
        self
    }

    pub fn gpu_only(&mut self) -> &mut Self {
        self.requires(self.on_gpu, "needs a GPU")
    }

    pub fn host_only(&mut self) -> &mut Self {
        self.requires(!self.on_gpu, "needs the host back end")
    }

    pub fn one_host_only(&mut self) -> &mut Self {
        self.requires(self.host_count() == 1, "needs all ranks on one host")
    }

    pub fn rank_order_only(&mut self) -> &mut Self {
        self.requires(self.promises() == Promises::RankOrder, "needs reductions in rank order")
    }

    /// Leaves the test out of a control run.
    pub fn oxccl_only(&mut self) -> &mut Self {
        self.requires(!self.control, "only oxccl promises this")
    }

    /// Reports the test as ignored, for `reason`, unless `condition` holds.
    pub fn requires(&mut self, condition: bool, reason: &'static str) -> &mut Self {
        self.skip_reason = self.skip_reason.or((!condition).then_some(reason));
        self
    }

    pub fn host_count(&self) -> usize {
        BTreeSet::from_iter(&self.hosts).len().max(1)
    }

    pub fn promises(&self) -> Promises {
        let is_reproducible = self.setting("OXCCL_REPRODUCIBLE").is_some_and(|value| value == "1");
        let is_mesh =
            self.setting("NCCL_ALGO").is_none_or(|list| list.eq_ignore_ascii_case("mesh"));
        if self.control {
            Promises::Common
        } else if is_reproducible || (is_mesh && self.host_count() == 1) {
            Promises::RankOrder
        } else {
            Promises::AnyOrder
        }
    }

    /// The value that rank 0 will see. Every process must give the same answer.
    fn setting(&self, variable: &str) -> Option<String> {
        let own = self.settings.iter().rev().find(|(name, _)| *name == variable);
        let is_shared = self.last_rank_settings.iter().all(|(name, _)| *name != variable);
        own.map(|(_, value)| value.clone())
            .or_else(|| env::var(variable).ok().filter(|_| is_shared))
    }

    pub fn processes(&self) -> usize {
        if self.layout == Layout::Processes { self.ranks } else { 1 }
    }

    /// Whether both tests can run in one set of processes, which saves starting GPU contexts.
    pub fn shares_processes_with(&self, other: &Self) -> bool {
        let kind = |test: &Self| {
            (test.layout == Layout::Processes, test.processes() > MOST_RANKS_FOR_FULL_TESTS)
        };
        !self.isolated
            && !other.isolated
            && self.settings == other.settings
            && self.hosts == other.hosts
            && self.last_rank_settings == other.last_rank_settings
            && (self.last_rank_settings.is_empty() || self.ranks == other.ranks)
            && kind(self) == kind(other)
    }
}

/// The list of tests, as the suite builds it.
pub struct Catalog<'a> {
    pub options: &'a Options,
    pub on_gpu: bool,
    devices: usize,
    pub tests: Vec<Test>,
}

impl<'a> Catalog<'a> {
    /// `gpus` is absent on the host back end.
    pub fn new(options: &'a Options, gpus: Option<usize>) -> Self {
        let (on_gpu, devices) = (gpus.is_some(), gpus.unwrap_or(0));
        Self { options, on_gpu, devices, tests: Vec::new() }
    }

    /// Whether so many ranks would each have a GPU of their own, or need none.
    pub fn keeps_apart(&self, ranks: usize) -> bool {
        !self.on_gpu || self.devices >= ranks
    }

    /// Adds a test whose ranks are processes.
    pub fn add(&mut self, name: &str, ranks: usize, body: Body) -> &mut Test {
        self.add_as(Layout::Processes, name, ranks, body)
    }

    /// Adds tests of `module` whose ranks are processes, and that a control run leaves out.
    pub fn add_own(&mut self, module: &str, ranks: usize, tests: &[(&str, Body)]) {
        for &(name, body) in tests {
            self.add(&format!("{module}::{name}"), ranks, body).oxccl_only();
        }
    }

    pub fn add_as(&mut self, layout: Layout, name: &str, ranks: usize, body: Body) -> &mut Test {
        let suffix = match layout {
            Layout::Processes if ranks == 1 => "process",
            Layout::Processes => "processes",
            Layout::Threads => "threads",
            Layout::OneThread => "on_one_thread",
        };
        let index = self.tests.len();
        self.tests.push(Test {
            name: format!("{name}::{ranks}_{suffix}"),
            body,
            ranks,
            layout,
            settings: Vec::new(),
            last_rank_settings: Vec::new(),
            hosts: self.options.hosts.as_ref().map_or(Vec::new(), |hosts| hosts.place(ranks)),
            isolated: false,
            exact_buffers: false,
            slowness: 1,
            skip_reason: None,
            on_gpu: self.on_gpu,
            control: self.options.control,
        });
        let test = &mut self.tests[index];
        if layout == Layout::Threads {
            // They share one NCCL_HOSTID, which a single thread can change between its ranks.
            test.one_host_only();
        }
        // Other libraries do not promise that ranks of one process can share a GPU.
        if layout == Layout::Processes { test } else { test.oxccl_only() }
    }

    /// Every rank count that was asked for.
    pub fn all_rank_counts(&self) -> Vec<usize> {
        let mut counts = match (self.options.ranks.as_slice(), &self.options.hosts) {
            ([], Some(Hosts::Listed(names))) => vec![names.len()],
            ([], _) if self.on_gpu => vec![1, 2, 3, 4, 5, 8],
            ([], _) => vec![1, 2, 3, 4, 5, 8, 17, 64],
            (chosen, _) => chosen.to_vec(),
        };
        counts.sort_unstable();
        counts.dedup();
        counts
    }

    /// The rank counts for full tests.
    pub fn rank_counts(&self) -> Vec<usize> {
        self.rank_counts_from(1)
    }

    pub fn rank_counts_from(&self, least: usize) -> Vec<usize> {
        let wanted = least..=MOST_RANKS_FOR_FULL_TESTS;
        self.all_rank_counts().into_iter().filter(|ranks| wanted.contains(ranks)).collect()
    }

    /// The rank count for a test that needs only one, of at least 2: the nearest to 3.
    pub fn typical_rank_count(&self) -> usize {
        self.rank_count_near(3)
    }

    /// The rank count of at least 2 that is nearest to `ideal`.
    pub fn rank_count_near(&self, ideal: usize) -> usize {
        self.rank_counts_from(2).into_iter().min_by_key(|ranks| ranks.abs_diff(ideal)).unwrap_or(2)
    }
}
