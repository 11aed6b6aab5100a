//! The command line. Flags that nccl-tests has keep its spelling.

use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum, value_parser};
use oxccl_harness::api::DataType;
use serde::Serialize;

use super::collective::{Collective, Operation};
use super::job_options::{JobOptions, MAX_RANKS};
use super::library::Library;
use super::sizes::Sizes;

const MAX_ITERATIONS: i64 = 1_000_000;

const EXAMPLES: &str = "\
Examples:
  oxccl bench --ranks 4 -b 8 -e 256M -f 2
  oxccl bench --collective all --sizes 1K,1M -d all -o all
  oxccl bench -G 10 --library builtin --library /usr/lib/libnccl.so.2 --svg plot.svg
  oxccl bench --ranks 4 --hosts 2
  oxccl bench -g 8 -b 8 -e 1G -f 2
  mpirun -np 8 oxccl bench --json results.json";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct BenchOptions {
    #[command(flatten)]
    pub job: JobOptions,

    /// Make the library take the ranks for this many hosts, in blocks, so that it uses the network
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub hosts: Option<u32>,

    /// A library with NCCL's ABI, or `builtin`; repeat it to compare libraries
    #[arg(long = "library", value_name = "PATH", default_value = "builtin")]
    pub libraries: Vec<Library>,

    /// Write JSON to FILE as well as the table, or with no FILE print it in place of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    pub json: Option<Option<PathBuf>>,

    /// Draw each library's time and bandwidth by size, in FILE
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub method: Method,
}

impl BenchOptions {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> anyhow::Result<()> {
        self.job.check()?;
        let method = &self.method;
        ensure!(
            method.blocking == Blocking::None || method.graph_launches == 0,
            "-z waits between iterations, which a graph cannot; leave -z or -G out"
        );
        let has_summary = self.json.is_some() || self.svg.is_some() || self.libraries.len() > 1;
        ensure!(
            method.run_cycles > 0 || !has_summary,
            "-N 0 does not end, so --json, --svg or a second --library would never come; give a count"
        );
        Ok(())
    }
}

/// Which calls to measure.
#[derive(Args, Debug)]
#[command(next_help_heading = "What to measure")]
pub struct Selection {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, alltoall, gather, scatter,
    /// sendrecv, alltoallv; a comma list, or all
    #[arg(long = "collective", value_name = "NAMES", default_value = "all_reduce")]
    #[arg(value_parser = |text: &str| choose(text, Collective::value_variants()))]
    pub collectives: List<Collective>,

    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2; a
    /// comma list, or all
    #[arg(short = 'd', long = "datatype", value_name = "NAMES", default_value = "float")]
    #[arg(value_parser = |text: &str| choose(text, &DataType::ALL))]
    pub data_types: List<DataType>,

    /// sum, prod, max, min, avg, mulsum; a comma list, or all
    #[arg(short = 'o', long = "op", value_name = "NAMES", default_value = "sum")]
    #[arg(value_parser = |text: &str| choose(text, Operation::value_variants()))]
    pub operations: List<Operation>,

    /// The root rank, or all
    #[arg(short = 'r', long, default_value = "0", allow_negative_numbers = true)]
    #[arg(value_parser = parse_root)]
    pub root: Root,

    #[command(flatten)]
    pub sizes: Sizes,
}

/// How each call is measured. The JSON output records it under these field names.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "How to measure")]
pub struct Method {
    /// Iterations in the timed loop
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_ITERATIONS))]
    pub iters: u32,

    /// Calls in each iteration, as one group
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_ITERATIONS))]
    pub agg_iters: u32,

    /// Untimed iterations before each measurement
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 5)]
    pub warmup_iters: u32,

    /// Runs of the timed loop, whose median is reported
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_ITERATIONS))]
    pub repeats: u32,

    /// Runs of the whole table; 0 goes on until a result is wrong
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value_t = 1)]
    pub run_cycles: u32,

    /// What follows each iteration; 0 to 3 name these too
    #[arg(short = 'z', long, value_name = "HOW", default_value = "none")]
    pub blocking: Blocking,

    /// Checks of each result, each with other data; 0 checks nothing
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: u32,

    /// Capture the loop in a graph, and time this many replays of it
    #[arg(short = 'G', long = "cudagraph", alias = "hipgraph", value_name = "N")]
    #[arg(default_value_t = 0)]
    pub graph_launches: u32,

    /// How to combine the ranks' times; 0 to 3 name these too
    #[arg(short = 'a', long, value_name = "HOW", default_value = "mean")]
    pub average: Average,

    /// Shift both buffers by this many elements
    #[arg(short = 'u', long, value_name = "ELEMENTS", default_value_t = 0)]
    pub unalign: u32,

    /// Take the buffers from ncclMemAlloc, and register them; 0 to 2 name these too
    #[arg(short = 'R', long = "local_register", value_name = "HOW", default_value = "none")]
    pub local_register: Registration,

    /// Give every call the same addresses, which keeps small buffers in the cache
    #[arg(long)]
    pub fixed_buffers: bool,

    /// Also time a split of the communicator, and a first call on the result
    #[arg(long)]
    pub split: bool,

    /// While a stream is busy, sleep this long between polls, and leave the core to the library
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    pub sleep_us: u16,
}

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Average {
    #[value(alias = "0")]
    Rank0,
    #[value(alias = "1")]
    Mean,
    #[value(alias = "2")]
    Min,
    #[value(alias = "3")]
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Registration {
    #[value(alias = "0")]
    None,
    #[value(alias = "1")]
    Local,
    #[value(alias = "2")]
    Symmetric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Blocking {
    /// The next iteration, at once
    #[value(alias = "0")]
    None,
    /// A wait for its end, and a barrier
    #[value(alias = "1")]
    Barrier,
    /// A wait for its end
    #[value(alias = "2")]
    Wait,
    /// A wait for its end, and a barrier that is not timed
    #[value(alias = "3")]
    UntimedBarrier,
}

#[derive(Clone, Copy, Debug)]
pub enum Root {
    Rank(usize),
    All,
}

/// One flag's values. clap would read a field written as `Vec` as a flag that repeats.
pub type List<T> = Vec<T>;

pub fn choose<T: Copy + ToString>(text: &str, all: &[T]) -> Result<Vec<T>, String> {
    if text == "all" {
        return Ok(all.to_vec());
    }
    let find = |word: &str| {
        all.iter().copied().find(|choice| choice.to_string() == word).ok_or_else(|| {
            let names: Vec<_> = all.iter().map(T::to_string).collect();
            format!("'{word}' is unknown; use {}, or all", names.join(", "))
        })
    };
    text.split(',').map(find).collect()
}

fn parse_root(text: &str) -> Result<Root, &'static str> {
    match text {
        "all" | "-1" => Ok(Root::All),
        _ => text.parse().map(Root::Rank).map_err(|_| "use a rank, or all"),
    }
}
