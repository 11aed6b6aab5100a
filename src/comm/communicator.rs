//! One rank of a communicator: what its state allows, and the ways in which it ends.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::dev_comm::DevComms;
use super::engine::Engine;
use super::init::Init;
use super::log_lines;
use super::scalars::Scalars;
use super::state::{AtomicState, CommState, Transition};
use crate::control::BootstrapId;
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::{self, Caller, RankState};
use crate::kernel_abi::REPORTS_ENDS_AT;
use crate::mem::registry;
use crate::profiler::{self, CommIdentity, CommProfiler};
use crate::{log, os};

pub struct Comm {
    pub rank: usize,
    pub ranks: usize,
    pub init: Init,
    pub scalars: Scalars,
    pub(super) dev_comms: DevComms,
    /// How many it has carried, for the log.
    pub operations: AtomicU64,
    pub(super) state: AtomicState,
    /// How many host calls are going on in the background.
    pub(super) in_progress: AtomicU32,
    /// Whether a launch is, once its links have connected.
    is_launch_deferred: AtomicBool,
    /// The first failure of a host call in the background.
    pub(super) late_failure: OnceLock<Error>,
    /// Numbers the host calls that all ranks make together.
    pub(super) host_calls: AtomicU64,
    /// The last id that this rank made for newcomers, until a grow uses it.
    pub(super) newcomers_id: Mutex<Option<BootstrapId>>,
    epoch: u32,
    /// The outcome of init.
    engine: OnceLock<Result<Arc<Engine>>>,
    profiler: OnceLock<Arc<CommProfiler>>,
    /// Held while the communicator closes, and while a call hands out its result.
    closing: Mutex<()>,
}

impl Comm {
    /// A communicator that is not yet connected.
    pub fn new(init: Init, rank: i64, ranks: i64) -> Result<Arc<Self>> {
        Init::check_size(ranks)?;
        if !(0..ranks).contains(&rank) {
            return Err(Error::argument(format!(
                "rank {rank} is out of range; use 0 to {}",
                ranks - 1
            )));
        }
        Ok(Arc::new(Self {
            rank: rank as usize,
            ranks: ranks as usize,
            init,
            scalars: Scalars::default(),
            dev_comms: DevComms::default(),
            operations: AtomicU64::new(0),
            state: AtomicState::default(),
            in_progress: AtomicU32::new(0),
            is_launch_deferred: AtomicBool::new(false),
            late_failure: OnceLock::new(),
            host_calls: AtomicU64::new(0),
            newcomers_id: Mutex::new(None),
            epoch: os::epoch(),
            engine: OnceLock::new(),
            profiler: OnceLock::new(),
            closing: Mutex::new(()),
        }))
    }

    /// Takes the outcome of init. `function` is the C call that makes communicators in this way.
    pub(super) fn finish_init(&self, function: &str, engine: Result<Engine>) -> Result<()> {
        let engine = engine.map(Arc::new).map_err(|error| health::report(self.blame(error)));
        let _closing = self.closing.lock();
        if let Ok(engine) = &engine {
            let info = engine.device.info();
            engine.health.set_device(info.ordinal, info.clock_khz);
            if self.state.apply(Transition::Connect) {
                self.attach_tools(engine);
                log_lines::connected(function, engine);
            }
        }
        let engine = self.engine.get_or_init(|| engine).as_ref().map_err(Error::clone)?;
        self.check_open().inspect_err(|_| engine.health.leave(RankState::Aborted))
    }

    fn attach_tools(&self, engine: &Engine) {
        let (agreement, label) = (&engine.agreement, self.init.config.label.as_deref());
        let (hash, hosts) = (agreement.name.short(), agreement.context.placement.hosts());
        profiler::ranges::name_communicator(hash);
        let identity = CommIdentity { hash, label, hosts, ranks: self.ranks, rank: self.rank };
        let setting = self.init.settings.profiler_plugin.as_deref();
        if let Some(attached) =
            profiler::attach(setting, &identity, &*engine.device, &engine.health)
        {
            // By default a short call's end shows only when the next begins.
            if let Err(error) = engine.device.write(engine.device_comm + REPORTS_ENDS_AT, &[1]) {
                log::warning!("the profiler's kernel events will come late: {error}");
            }
            self.profiler.get_or_init(|| attached);
        }
    }

    pub fn profiler(&self) -> Option<&Arc<CommProfiler>> {
        self.profiler.get()
    }

    /// Runs `hand_out` unless the communicator has closed, after which its caller may be gone.
    pub(super) fn while_open<T>(&self, hand_out: impl FnOnce() -> T) -> Result<T> {
        let _closing = self.closing.lock();
        self.check_open().map(|()| hand_out())
    }

    /// False in a forked child, which shares the rank's memory but is not that rank.
    pub fn is_ours(&self) -> bool {
        self.epoch == os::epoch()
    }

    /// Tells it from the process's other live communicators.
    pub fn identity(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub fn is_in_progress(&self) -> bool {
        self.engine.get().is_none()
            || self.in_progress.load(Acquire) > 0
            || self.is_launch_deferred.load(Acquire)
    }

    /// The communicator is in progress until the result is dropped.
    pub fn defer_launch(self: &Arc<Self>) -> impl Send + use<> {
        struct DeferredLaunch(Arc<Comm>);

        impl Drop for DeferredLaunch {
            fn drop(&mut self) {
                self.0.is_launch_deferred.store(false, Release);
            }
        }

        self.is_launch_deferred.store(true, Relaxed);
        DeferredLaunch(self.clone())
    }

    /// Names this rank in an error of its own.
    pub fn blame(&self, error: Error) -> Error {
        if error.reported { error } else { error.within(format_args!("rank {}", self.rank)) }
    }

    /// The engine, in whatever state.
    pub fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get().ok_or_else(not_ready)?.as_ref().map_err(Error::clone)
    }

    /// The engine, if the caller may start something new.
    pub fn ready_engine(&self) -> Result<&Arc<Engine>> {
        if self.is_in_progress() {
            return Err(not_ready());
        }
        self.check_open().and_then(|()| self.engine())
    }

    /// The engine, if it can carry an operation.
    pub fn working_engine(&self) -> Result<&Arc<Engine>> {
        let engine = self.ready_engine()?;
        let refusal = match self.state.get() {
            CommState::Active => return engine.health.check().map(|()| engine),
            CommState::Stopped | CommState::Revoked => {
                "revoked; shrink or split it, or make another"
            }
            CommState::Finalized => "finalized; destroy it and make another",
            CommState::Suspended => "suspended; resume it first",
            CommState::Closed => "aborted or destroyed during the call",
            CommState::Unconnected => return Err(not_ready()),
        };
        Err(Error::usage(format!("the communicator was {refusal}")))
    }

    /// The same on all ranks, and different for every communicator.
    pub fn hash(&self) -> Result<u64> {
        Ok(self.ready_engine()?.agreement.name.short())
    }

    fn is_stopped(&self) -> bool {
        matches!(self.state.get(), CommState::Stopped | CommState::Revoked)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.state.get() == CommState::Closed {
            return Err(Error::usage("the communicator was aborted or destroyed during the call"));
        }
        Ok(())
    }

    /// The outcome of an operation that the host back end has just run.
    pub fn check_completed(&self) -> Result<()> {
        let health = &self.engine()?.health;
        health.check()?;
        if self.is_stopped() {
            return Err(Error::usage("the communicator was revoked during the call"));
        }
        self.check_open().map(|()| health.note_finished())
    }

    /// The failure of init or of an operation, if there was one. Revoking clears an operation's.
    pub fn status(&self) -> Result<()> {
        let Some(engine) = self.engine.get() else { return Ok(()) };
        let engine = engine.as_ref().map_err(Error::clone)?;
        self.late_failure()?;
        if self.is_stopped() { Ok(()) } else { engine.health.check() }
    }

    /// The first failure of a call that went on in the background.
    pub fn late_failure(&self) -> Result<()> {
        self.late_failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops the kernels on `stream` for good, and returns when they have ended.
    pub fn halt(&self, stream: Stream) {
        let Ok(engine) = self.engine() else { return };
        if self.check_open().is_ok() {
            engine.health.leave(RankState::Failed);
        }
        // A launch can fail between its kernel and its event, so only the stream can tell.
        // A device that reports errors runs nothing any more.
        let _ = engine.device.streams().map(|streams| streams.synchronize(stream));
        if self.check_open().and_then(|()| self.status()).is_ok() {
            self.abort();
        }
    }

    /// Waits for the operations issued so far. After a failure it releases their streams.
    pub fn flush(&self) -> Result<()> {
        let engine = self.engine()?;
        engine.health.note_caller(Caller::Synchronizing);
        let waited = self.wait_until_idle(|| self.status().is_ok());
        engine.health.note_caller(Caller::Outside);
        waited?;
        self.status().inspect_err(|_| engine.health.leave(RankState::Failed))?;
        self.check_open()?;
        engine.device.streams().map_or(Ok(()), |streams| streams.write_back())
    }

    fn wait_until_idle(&self, is_worthwhile: impl Fn() -> bool) -> Result<()> {
        let mut pause = Duration::from_micros(10);
        let memory = &self.engine()?.memory;
        let is_deferred = || self.is_launch_deferred.load(Acquire);
        while (is_deferred() || !memory.is_idle()?) && is_worthwhile() && self.check_open().is_ok()
        {
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn finalize(&self) -> Result<()> {
        self.mark_finalized()?;
        self.finish(RankState::Finalized)
    }

    /// Ends the rank's calls, and fails if any data that they sent or were sent is lost.
    fn finish(&self, state: RankState) -> Result<()> {
        self.dev_comms.await_sent(None, || self.check_open().and(self.status()).is_ok());
        self.flush()?;
        let engine = self.engine()?;
        if engine.health.has_left() {
            return Ok(());
        }
        engine.puts.drain();
        // A device that reports errors has lost the chunks anyway, as after a reset.
        let leftovers = || engine.leftovers().unwrap_or_default();
        engine.health.finish(state, leftovers, || self.check_open())
    }

    /// Stops the operations in flight and refuses new ones. It needs no peer.
    pub fn revoke(&self) -> Result<()> {
        self.cancel_deferred_launch()?;
        self.mark_finalized()?;
        self.stop()?;
        self.wait_until_idle(|| true)
    }

    fn mark_finalized(&self) -> Result<()> {
        self.ready_engine()?;
        if !self.state.apply(Transition::Finalize) {
            return Err(Error::argument(
                "the communicator was finalized or revoked before; destroy it next",
            ));
        }
        Ok(())
    }

    /// Ends the operations in flight. A shrink does only this, so its caller may still finalize.
    pub(super) fn stop(&self) -> Result<()> {
        self.state.apply(Transition::Stop);
        self.dev_comms.release_kernels();
        let engine = self.engine()?;
        engine.health.leave(RankState::Revoked);
        engine.puts.close();
        Ok(())
    }

    /// So that a call which stops the operations in flight is not refused because of one.
    pub(super) fn cancel_deferred_launch(&self) -> Result<()> {
        if self.is_launch_deferred.load(Acquire) {
            self.stop()?;
            self.await_deferred_launch();
        }
        Ok(())
    }

    /// Once the rank has left. Only a stuck runtime keeps this waiting until its deadline.
    fn await_deferred_launch(&self) {
        let deadline = Instant::now() + Duration::from_millis(300);
        while self.is_launch_deferred.load(Acquire) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Delivers what was sent, and closes even if that fails. It returns only a failure that no
    /// call has returned before.
    pub fn destroy(&self) -> Result<()> {
        let is_unread = self.engine().is_ok_and(|engine| !engine.health.is_acknowledged());
        let outcome = self.finish(RankState::Destroyed);
        // An abort by another thread, or a split that failed, has lost no data.
        let is_excused = self.check_open().and_then(|()| self.late_failure()).is_err();
        self.close(if outcome.is_ok() { RankState::Destroyed } else { RankState::Aborted });
        if is_unread && !is_excused { outcome } else { Ok(()) }
    }

    /// Needs no peer, and waits only a moment for the news to reach the network.
    pub fn abort(&self) {
        self.close(RankState::Aborted);
    }

    fn close(&self, state: RankState) {
        let closing = self.closing.lock();
        self.state.apply(Transition::Close);
        drop(closing);
        if let Ok(engine) = self.engine() {
            engine.health.leave(state);
            engine.health.flush_updates();
            engine.puts.close();
        }
        // The caller may free the stream and buffers next.
        self.await_deferred_launch();
        self.dev_comms.close(state == RankState::Aborted);
        registry::remove_all(self.identity());
        self.profiler().into_iter().for_each(|profiler| profiler.close());
        if let Ok(engine) = self.engine() {
            log_lines::closed(engine, self.operations.load(Relaxed), state);
        }
    }
}

fn not_ready() -> Error {
    Error::argument("the communicator is not ready; end the group, or poll ncclCommGetAsyncError")
}
