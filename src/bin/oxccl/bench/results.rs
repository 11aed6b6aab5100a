//! What a run finds. These types are also the JSON format, which docs/bench.md describes.

use std::collections::BTreeMap;
use std::iter::once;

use oxccl_harness::runtime::Backend;
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::footprint::Footprint;
use super::layout::Layout;
use super::options::{BenchOptions, Method};

/// Raised when a field changes its meaning or goes away, but not when one is added.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Document {
    format: &'static str,
    format_version: u32,
    oxccl_version: &'static str,
    pub ranks: usize,
    pub nthreads: usize,
    pub ngpus: usize,
    /// How many communicators run side by side. The ranks are those of all together.
    pub groups: usize,
    /// What `--hosts` asked for.
    pub simulated_hosts: Option<u32>,
    pub launcher: &'static str,
    pub method: Method,
    /// The variables that steer a collective library.
    pub environment: BTreeMap<String, String>,
    pub runs: Vec<Run>,
    /// Why the benchmark stopped early, if it did.
    pub error: Option<String>,
}

/// One library's results.
#[derive(Serialize)]
pub struct Run {
    #[serde(flatten)]
    pub setup: Setup,
    pub results: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    /// As the command line gave it.
    pub library: String,
    pub path: Option<String>,
    pub version: String,
    pub backend: Backend,
    pub devices: Vec<Device>,
    /// The slowest rank's time to make the communicator and finish a first call.
    pub init_ms: f64,
    /// The resources that each rank took for that init and first call.
    pub init_costs: Vec<Footprint>,
    /// The most that a GPU's free memory fell by meanwhile, for each rank on it.
    pub init_gpu_bytes: Option<u64>,
    /// The slowest rank's time to split the communicator and finish a first call on the result.
    pub split_ms: Option<f64>,
}

/// Where one rank ran.
#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    pub rank: usize,
    pub group: usize,
    pub host: String,
    pub index: usize,
    pub name: String,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub out_of_place: Measurement,
    pub in_place: Option<Measurement>,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    /// The median of `samples_us`.
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    /// Wrong elements over all ranks and checks; `None` if nothing was checked.
    pub wrong: Option<u64>,
    pub first_wrong: Option<String>,
    pub samples_us: Vec<f64>,
    /// How long an eager call keeps its thread.
    pub host_us: Option<f64>,
}

/// What rank 0 tells its supervisor: the setup, then each case in turn.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Started(Setup),
    Measured { case: Case, out_of_place: Measurement, in_place: Option<Measurement> },
}

impl Document {
    pub fn new(layout: &Layout, launcher: &'static str, options: &BenchOptions) -> Self {
        let steers = |name: &str| ["NCCL_", "RCCL_", "OXCCL_"].iter().any(|p| name.starts_with(p));
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| steers(name));
        Self {
            format: "oxccl-bench",
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            ranks: layout.ranks(),
            nthreads: layout.threads,
            ngpus: layout.ranks_a_thread,
            groups: layout.groups(),
            simulated_hosts: options.hosts,
            launcher,
            method: options.method.clone(),
            environment: environment.collect(),
            runs: Vec::new(),
            error: None,
        }
    }
}

impl Device {
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.host, self.index) == (&other.host, other.index)
    }
}

impl Run {
    pub fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.results.iter().flat_map(|row| once(&row.out_of_place).chain(&row.in_place))
    }

    pub fn wrong(&self) -> u64 {
        self.measurements().filter_map(|measurement| measurement.wrong).sum()
    }
}
