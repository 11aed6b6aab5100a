//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::hosts::Hosts;

/// Tests a library with the NCCL ABI on the back end that is present; OXCCL_BACKEND forces one.
#[derive(Parser)]
#[command(about, long_about = None, after_help = None)]
#[command(help_template = "{about}\n\n{usage-heading} {usage}\n\n{all-args}")]
pub struct Options {
    /// The library to test
    #[arg(long, value_name = "PATH")]
    pub library: PathBuf,

    /// Rank counts [default: 1,2,3,4,5,8, and on the host a light run at 17 and 64]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=16384))]
    pub ranks: Vec<usize>,

    /// Spread the ranks over hosts by NCCL_HOSTID: in N blocks, or by a list such as a,b,a,a,c,
    /// whose length is then the default for --ranks
    #[arg(long, value_name = "N|LIST")]
    pub hosts: Option<Hosts>,

    /// Run each host's ranks in the network namespace of its name, which `ip netns add` has made;
    /// N hosts are called host0, host1 and so on
    #[arg(long, requires = "hosts")]
    pub namespaces: bool,

    /// Run only the tests made for a memory checker: one process, exactly sized buffers
    #[arg(long, conflicts_with = "control")]
    pub quick: bool,

    /// Check the tests against NCCL or RCCL: use inputs that reduce exactly in any order, and skip
    /// what only oxccl promises
    #[arg(long)]
    pub control: bool,

    /// Chooses every input and every random case
    #[arg(long, default_value_t = 1)]
    pub seed: u64,

    /// How long one case may take [default: 20 on a GPU, 60 on the host, 120 with --quick]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,

    /// Skip the remaining tests after this many have failed
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub max_failures: usize,

    #[command(flatten, next_help_heading = "Selection and output")]
    pub libtest: libtest_mimic::Arguments,
}

impl Options {
    /// The time after which a case counts as hung.
    pub fn case_deadline(&self, on_gpu: bool) -> Duration {
        let default = match (self.quick, on_gpu) {
            (true, _) => 120,
            (false, true) => 20,
            (false, false) => 60,
        };
        Duration::from_secs(self.timeout.unwrap_or(default).into())
    }
}
