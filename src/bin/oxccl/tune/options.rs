//! The command line.

use std::iter::successors;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use oxccl_harness::api::DataType;

use crate::bench::case::Case;
use crate::bench::collective::Collective::{self, *};
use crate::bench::collective::Operation;
use crate::bench::job_options::JobOptions;
use crate::bench::options::{List, choose};
use crate::bench::sizes::parse_size;

const EXAMPLES: &str = "\
Examples:
  oxccl tune
  oxccl tune --ranks 4 --collective all_reduce,all_gather
  oxccl tune --check --verbose
  mpirun -np 8 oxccl tune --output /shared/tuning/";

/// Sends and receives have nothing to choose.
const COLLECTIVES: [Collective; 8] =
    [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter];
pub const SMALLEST: usize = 1 << 10;
const FACTOR: u32 = 2;

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct TuneOptions {
    #[command(flatten)]
    pub job: JobOptions,

    /// The profile to write, or a folder for it [default: where the library looks]
    #[arg(long, value_name = "PATH", conflicts_with = "check")]
    pub output: Option<PathBuf>,

    /// Print every candidate's time
    #[arg(short, long)]
    pub verbose: bool,

    /// Write all times to FILE as well
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    #[command(flatten)]
    pub scope: Scope,
}

/// What all ranks must agree on.
#[derive(Args, Debug)]
#[command(next_help_heading = "What to measure")]
pub struct Scope {
    /// Write no profile, and compare the library as it is set up with the fastest choices
    #[arg(long)]
    pub check: bool,

    /// all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, scatter; a comma
    /// list, or all
    #[arg(long = "collective", value_name = "NAMES", default_value = "all")]
    #[arg(value_parser = |text: &str| choose(text, &COLLECTIVES))]
    pub collectives: List<Collective>,

    /// The first size; K, M and G are powers of 1024 [default: 1K]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_size)]
    minbytes: Option<usize>,

    /// The last size; each rank holds up to four buffers of it [default: 256M, or 16M with no GPU]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    maxbytes: Option<usize>,

    /// Multiply the size by this at each step
    #[arg(short = 'f', long, value_name = "N", default_value_t = FACTOR)]
    #[arg(value_parser = value_parser!(u32).range(2..))]
    stepfactor: u32,

    /// Stop measuring after this long, and leave the larger sizes as they are
    #[arg(long, value_name = "SECONDS", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub time_limit: u32,

    /// Go on timing candidates that fell far behind at smaller sizes
    #[arg(long)]
    pub exhaustive: bool,
}

pub fn usual_largest(is_gpu: bool) -> usize {
    if is_gpu { 256 << 20 } else { 16 << 20 }
}

/// How many cases a run with no flags has.
pub fn usual_cases(is_gpu: bool) -> usize {
    COLLECTIVES.len() * ((usual_largest(is_gpu) / SMALLEST).ilog(FACTOR as usize) as usize + 1)
}

/// The call that stands for all of its collective and size, unless that leaves a rank no data.
pub fn case_of(collective: Collective, size: usize, ranks: usize) -> Option<Case> {
    let operation = collective.reduces().then_some(Operation::Sum);
    let (data_type, root) = (DataType::Float32, collective.has_root().then_some(0));
    let empty = Case { collective, bytes: 0, count: 0, data_type, operation, root };
    empty.fitted(size, ranks, true).filter(|case| case.bytes > 0)
}

impl Scope {
    /// Size by size, so that a time limit costs each collective only its largest.
    pub fn cases(&self, ranks: usize, is_gpu: bool) -> Result<Vec<Case>> {
        let min = self.minbytes.unwrap_or(SMALLEST.min(self.maxbytes.unwrap_or(SMALLEST)));
        let max = self.maxbytes.unwrap_or(usual_largest(is_gpu).max(min));
        ensure!(min <= max, "-b is {min} bytes, which is more than -e, {max} bytes");
        let sizes = successors(Some(min.max(1)), |size| size.checked_mul(self.stepfactor as usize));
        let mut cases = Vec::new();
        for size in sizes.take_while(|&size| size <= max) {
            for case in self.collectives.iter().filter_map(|&it| case_of(it, size, ranks)) {
                cases.extend((!cases.contains(&case)).then_some(case));
            }
        }
        ensure!(!cases.is_empty(), "every size is too small to give each rank data; raise them");
        Ok(cases)
    }
}
