//! The variables that tune the transport.

use std::ops::RangeInclusive;
use std::time::Duration;

use oxccl_net::{Host, Level};

pub const MAX_STREAMS: u8 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub streams: u8,
    pub threads: usize,
    /// The shortest message that is worth waking a thread for.
    pub large: usize,
    pub patience: Duration,
}

impl Settings {
    pub fn read(host: &dyn Host) -> Self {
        let threads = number(host, "NCCL_SOCKET_NTHREADS", 0..=16);
        let each = number(host, "NCCL_NSOCKS_PERTHREAD", 1..=MAX_STREAMS.into()).unwrap_or(1);
        let streams = each * threads.unwrap_or(1).max(1);
        if streams > MAX_STREAMS.into() {
            let message = format!(
                "NCCL_SOCKET_NTHREADS times NCCL_NSOCKS_PERTHREAD is {streams}; \
                 using {MAX_STREAMS} streams, the limit"
            );
            host.log(Level::Warning, &message);
        }
        let spare_cpus = || std::thread::available_parallelism().map_or(0, |n| n.get() / 4).min(8);
        let large = number(host, "NCCL_SOCKET_MIN_TASKSIZE", 1..=1 << 40).unwrap_or(64 << 10);
        let retries = number(host, "NCCL_SOCKET_RETRY_CNT", 0..=10_000).unwrap_or(42);
        let sleep = number(host, "NCCL_SOCKET_RETRY_SLEEP_MSEC", 0..=3_600_000).unwrap_or(100);
        Self {
            streams: streams.min(MAX_STREAMS.into()) as u8,
            threads: threads.map_or_else(spare_cpus, |threads| threads as usize),
            large: large as usize,
            // As long as NCCL takes, whose nth retry sleeps n times as long as its first.
            patience: Duration::from_millis(sleep * retries * (retries + 1) / 2),
        }
    }
}

fn number(host: &dyn Host, name: &str, range: RangeInclusive<u64>) -> Option<u64> {
    let text = host.variable(name).filter(|text| !text.trim().is_empty())?;
    let value = text.trim().parse().ok().filter(|value| range.contains(value));
    if value.is_none() {
        let (low, high) = range.into_inner();
        let message = format!("{name}={text} is ignored; use a number from {low} to {high}");
        host.log(Level::Warning, &message);
    }
    value
}
