//! Threads that copy large messages, of which one thread cannot copy enough to fill a fast link.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use oxccl_net::{Host, Level};
use rustix::event::{EventfdFlags, eventfd};

use crate::framing::Step;
use crate::stream::Stream;
use crate::watch::Watch;

struct Shared {
    watch: Watch,
    stopping: AtomicBool,
}

pub struct Workers {
    shared: Arc<Shared>,
    waker: OwnedFd,
    wanted: usize,
    /// Started by the first large message.
    threads: OnceLock<Vec<JoinHandle<()>>>,
    process: u32,
    host: Arc<dyn Host>,
}

impl Workers {
    pub fn new(wanted: usize, host: Arc<dyn Host>) -> io::Result<Self> {
        let watch = Watch::new()?;
        let waker = oxccl_net::open_descriptor(|| eventfd(0, EventfdFlags::CLOEXEC))?;
        watch.interrupt_on(&waker)?;
        let shared = Arc::new(Shared { watch, stopping: AtomicBool::new(false) });
        let process = std::process::id();
        Ok(Self { shared, waker, wanted, threads: OnceLock::new(), process, host })
    }

    /// Whether a worker will move the stream, until it has nothing under way.
    pub fn adopt(&self, stream: &Arc<Stream>) -> bool {
        !self.threads.get_or_init(|| self.start()).is_empty() && self.shared.watch.arm(stream)
    }

    pub fn forget(&self, stream: &Arc<Stream>) {
        self.shared.watch.forget(stream);
    }

    fn start(&self) -> Vec<JoinHandle<()>> {
        let spawn = |_| {
            let shared = self.shared.clone();
            let thread = oxccl_net::spawn("tcp", move || work(&shared));
            let warn = |error: &io::Error| {
                let message = format!("TCP runs with fewer threads, as one cannot start: {error}");
                self.host.log(Level::Warning, &message);
            };
            thread.inspect_err(warn).ok()
        };
        (0..self.wanted).map_while(spawn).collect()
    }
}

fn work(shared: &Shared) {
    while !shared.stopping.load(Acquire) {
        shared.watch.collect::<1>(true, |stream| {
            loop {
                let before = stream.finished();
                match stream.pump(usize::MAX, usize::MAX) {
                    Some(Step::Blocked) if shared.watch.arm(&stream) => break,
                    // More may have been posted meanwhile.
                    None if stream.finished() > before => {}
                    _ => break stream.watched.store(false, Release),
                }
            }
        });
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads = self.threads.take().unwrap_or_default();
        // In a forked child, the threads and the waker are the parent's.
        if self.process != std::process::id() {
            return std::mem::forget(threads);
        }
        self.shared.stopping.store(true, Release);
        _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
