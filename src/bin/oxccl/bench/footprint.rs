//! What a process holds, and so what making a communicator costs a rank.

use std::fs;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Footprint {
    /// Pages that several ranks share count for each that has touched them.
    pub resident_bytes: u64,
    pub descriptors: u64,
    pub threads: u64,
    /// Over all threads, waiting by spinning included.
    pub cpu_us: u64,
}

impl Footprint {
    pub fn of_this_process() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
        let number = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok())
                .with_context(|| format!("/proc/self/status has no {name}"))
        };
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        Ok(Self {
            resident_bytes: number("VmRSS:")? << 10,
            descriptors: fs::read_dir("/proc/self/fd")?.count() as u64,
            threads: number("Threads:")?,
            cpu_us: (cpu.tv_sec * 1_000_000 + cpu.tv_nsec / 1000) as u64,
        })
    }

    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// One rank's part, in a process of several.
    pub fn shared_by(self, ranks: usize) -> Self {
        let ranks = ranks as u64;
        let all = Self { resident_bytes: ranks, descriptors: ranks, threads: ranks, cpu_us: ranks };
        self.combine(all, u64::div_ceil)
    }

    /// Each figure at its largest.
    pub fn largest(all: &[Self]) -> Self {
        all.iter().fold(Self::default(), |most, &each| most.combine(each, u64::max))
    }

    fn combine(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            resident_bytes: join(self.resident_bytes, other.resident_bytes),
            descriptors: join(self.descriptors, other.descriptors),
            threads: join(self.threads, other.threads),
            cpu_us: join(self.cpu_us, other.cpu_us),
        }
    }
}
