//! The command line.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};

const EXAMPLES: &str = "\
Under mpirun, srun or torchrun it also tests every pair of hosts on each rail, and rank 0 prints.

The exit status is 0 if there is no error, 1 if there is one, and 2 for a bad command line.

Examples:
  oxccl doctor > report.txt
  oxccl doctor --seconds 60
  oxccl doctor --no-test --strict --json
  srun -N 16 oxccl doctor --pairs-only --unmasked";

/// The flags with which a launcher is ignored.
const ONE_HOST: [&str; 3] = ["local", "no_test", "ranks"];

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct DoctorOptions {
    /// Print JSON in place of the text
    #[arg(long)]
    pub json: bool,

    /// Exit with 1 after a warning too
    #[arg(long)]
    pub strict: bool,

    /// Describe this host, and test nothing
    #[arg(long)]
    pub no_test: bool,

    /// Test only this host, with this many ranks [default: one a GPU, at least 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..=1024))]
    pub ranks: Option<u32>,

    /// How long each trial repeats its calls; 0 makes the briefest test
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seconds: u32,

    /// Take a step for hung once it has overrun by this long
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 90)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,

    /// Show hosts' names, network addresses and home folders
    #[arg(long)]
    pub unmasked: bool,

    /// Test only this host, even under a launcher
    #[arg(long)]
    pub local: bool,

    /// Under a launcher, test the pairs of hosts and leave the self-test out
    #[arg(long, conflicts_with_all = ONE_HOST)]
    pub pairs_only: bool,

    /// Take a pair of ports for dead once it has been silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 4)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub pair_timeout: u32,

    /// Where ranks that a launcher started meet: rank 0's host, and a free port on it
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with_all = ONE_HOST)]
    pub rendezvous: Option<String>,

    #[arg(long, hide = true)]
    pub worker: Option<WorkerKind>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum WorkerKind {
    Survey,
    Exercise,
    Ports,
}

impl DoctorOptions {
    pub fn is_for_one_host(&self) -> bool {
        self.local || self.no_test || self.ranks.is_some()
    }

    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}
