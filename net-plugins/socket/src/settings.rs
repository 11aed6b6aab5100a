//! The variables that tune the transport.

use std::time::Duration;

use oxccl_net::Host;
use oxccl_net::variables::number;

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
            host.warn_of_setting(&message);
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

#[cfg(test)]
mod tests {
    use oxccl_net::Level;

    use super::*;

    struct OneVariable(&'static str, &'static str);

    impl Host for OneVariable {
        fn variable(&self, name: &str) -> Option<String> {
            (name == self.0).then(|| self.1.into())
        }

        fn log(&self, _: Level, _: &str) {}
    }

    #[test]
    fn integers_are_written_as_in_c() {
        let large = |text| Settings::read(&OneVariable("NCCL_SOCKET_MIN_TASKSIZE", text)).large;
        assert_eq!(["4096", "0x1000", "010000"].map(large), [4096; 3]);
        assert_eq!(["0", "-1", "4K"].map(large), [64 << 10; 3]);
    }
}
