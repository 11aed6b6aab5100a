//! Copies chunks between a rank's memory and the staging slots.
//!
//! On a GPU the proxy must not call the runtime for that. A call such as `cudaFree` holds up all
//! others until the running kernels have ended, and one of those may wait for this chunk. So the
//! proxy asks for the copy in the status page. A kernel of one-sided calls makes it while it waits.
//! If there is none, a helper thread launches one, which does no harm however late it runs.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use crate::device::{Arguments, Device, Kernel, Launch, staged};
use crate::error::{Error, Result};
use crate::health::{Health, SignalArea};
use crate::kernel_abi::{Address, BLOCK_THREADS, OneSidedArguments};
use crate::os::{self, Mapping};

/// A copy that has begun ends within microseconds, unless the GPU has failed.
const LONGEST_COPY: Duration = Duration::from_secs(5);

pub struct Copier {
    device: Arc<dyn Device>,
    health: Arc<Health>,
    /// Those of a kernel with no operations.
    pub arguments: OneSidedArguments,
    /// Where kernels see the staging memory. It is unset on the host back end.
    pub staging: OnceLock<Address>,
    /// Set where the application's own kernels wait for puts, and may leave ours no room to run.
    pub uses_runtime: OnceLock<()>,
    helper: OnceLock<Result<SyncSender<()>>>,
}

impl Copier {
    pub fn new(device: Arc<dyn Device>, health: Arc<Health>, arguments: OneSidedArguments) -> Self {
        let (staging, uses_runtime, helper) = Default::default();
        Self { device, health, arguments, staging, uses_runtime, helper }
    }

    /// Only the proxy calls this. It fails if the rank leaves meanwhile.
    pub fn copy(
        &self,
        address: Address,
        slot: (&Mapping, Range<usize>),
        sending: bool,
    ) -> Result<()> {
        // A waiting kernel of ours may be what holds the runtime up.
        let is_serving = self.health.signals.word(SignalArea::IS_SERVING).load(Relaxed) != 0;
        let by_kernel = is_serving || self.uses_runtime.get().is_none();
        let staged = self.staging.get().filter(|_| by_kernel).map(|it| it + slot.1.start as u64);
        let bytes = slot.1.len() as u64;
        self.health.while_copying(|| match (staged, sending) {
            (Some(staged), true) => self.ask_kernel([address, staged, bytes]),
            (Some(staged), false) => self.ask_kernel([staged, address, bytes]),
            (None, true) => staged::copy_out(&*self.device, address, slot),
            (None, false) => staged::copy_in(&*self.device, address, slot),
        })?;
        // The application may have overwritten the source by now.
        if self.health.has_left() { Err(Error::usage("the rank has left")) } else { Ok(()) }
    }

    /// Takes a `ProxyCopy`. Returns once no kernel is making it, or will.
    fn ask_kernel(&self, copy: [u64; 3]) -> Result<()> {
        let word = |number| self.health.signals.word(number);
        (SignalArea::COPY..).zip(copy).for_each(|(at, value)| word(at).store(value, Relaxed));
        let number = word(SignalArea::COPIES_ASKED).load(Relaxed) + 1;
        word(SignalArea::COPIES_ASKED).store(number, Release);
        let (start, mut has_launched) = (Instant::now(), false);
        let pause = || match start.elapsed() < Duration::from_millis(2) {
            true => thread::yield_now(),
            false => thread::sleep(Duration::from_micros(100)),
        };
        while word(SignalArea::COPIES_MADE).load(Acquire) != number {
            if self.health.has_left() {
                let left_at = Instant::now();
                fence(SeqCst);
                while word(SignalArea::IS_COPYING).load(Acquire) != 0
                    && left_at.elapsed() < LONGEST_COPY
                {
                    pause();
                }
                break;
            }
            if !has_launched && word(SignalArea::IS_SERVING).load(Relaxed) == 0 {
                has_launched = true;
                // If the queue is full, the launch that it asks for has yet to be made.
                let _ = self.helper()?.try_send(());
            }
            pause();
        }
        Ok(())
    }

    /// The thread ends with this. Until then it holds `health`, and so keeps the kernel's memory.
    fn helper(&self) -> Result<&SyncSender<()>> {
        let start = || {
            let (device, health) = (self.device.clone(), self.health.clone());
            let (wanted, launches) = mpsc::sync_channel(1);
            let mut arguments: Box<Arguments> = Box::new([0; _]);
            let contents = OneSidedArguments { serves: 1, ..self.arguments };
            let used_words = std::mem::offset_of!(OneSidedArguments, ops) / 8;
            arguments[..used_words]
                .as_mut_bytes()
                .copy_from_slice(&contents.as_bytes()[..8 * used_words]);
            let run = move || {
                let (kernel, arguments) = (Kernel::OneSided, &*arguments);
                let launch =
                    Launch { kernel, arguments, used_words, blocks: 1, threads: BLOCK_THREADS };
                for () in launches.iter().filter(|()| !health.has_left()) {
                    if let Err(why) = device.run(&launch) {
                        health.fail(why.within("cannot copy a put's data"));
                    }
                }
            };
            os::spawn("copier", run).map(|_| wanted)
        };
        self.helper.get_or_init(start).as_ref().map_err(Error::clone)
    }
}
