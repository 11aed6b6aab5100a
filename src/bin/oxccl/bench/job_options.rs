//! The flags that say which ranks a job has. `oxccl tune` takes them too.

use std::time::Duration;

use anyhow::ensure;
use clap::{Args, value_parser};

pub const MAX_RANKS: i64 = 1024;
const JOIN_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Args, Debug)]
pub struct JobOptions {
    /// Start this many ranks on this host [default: a launcher's; else one a GPU, at least 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub ranks: Option<u32>,

    /// Ranks that each thread drives, each on the next GPU; alone, it makes one process
    #[arg(short = 'g', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub ngpus: u32,

    /// Threads in each process; alone, it makes one process
    #[arg(short = 't', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub nthreads: u32,

    /// Where ranks that a launcher started meet: rank 0's host, and a free port on it
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "ranks")]
    pub rendezvous: Option<String>,

    /// Fail when start-up, or one row of the table, takes this long; 0 waits for ever
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 0)]
    pub timeout: u32,

    /// Makes this process a worker of the run with this index.
    #[arg(long, hide = true)]
    pub worker: Option<usize>,
}

impl JobOptions {
    pub fn ranks_a_process(&self) -> usize {
        self.ngpus as usize * self.nthreads as usize
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> anyhow::Result<()> {
        let each = self.ranks_a_process();
        ensure!(each <= MAX_RANKS as usize, "-g times -t is {each}; use at most {MAX_RANKS}");
        ensure!(
            self.ranks.is_none_or(|ranks| (ranks as usize).is_multiple_of(each)),
            "-g and -t put {each} ranks in each process; make --ranks a multiple of that"
        );
        Ok(())
    }

    /// How long ranks wait for each other to start.
    pub fn join_patience(&self) -> Duration {
        match self.timeout {
            0 => JOIN_PATIENCE,
            seconds => Duration::from_secs(seconds.into()),
        }
    }
}
