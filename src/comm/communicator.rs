//! A communicator's state, and the ways in which it ends.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::Init;
use super::engine::Engine;
use super::memory::Registrations;
use super::scalars::Scalars;
use super::{lending, window};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::{self, Caller, Leftover, State};
use crate::{log, os};

pub struct Communicator {
    pub rank: usize,
    pub ranks: usize,
    pub init: Init,
    pub scalars: Scalars,
    pub(super) registrations: Registrations,
    pub(super) operations: AtomicU64,
    /// Calls that go on in the background.
    pub(super) in_progress: AtomicU32,
    /// The first failure of such a call.
    pub(super) late_failure: OnceLock<Error>,
    /// Numbers the calls that all ranks make together on the host.
    pub(super) gatherings: AtomicU64,
    pub(super) suspended: AtomicBool,
    epoch: u32,
    engine: OnceLock<Result<Arc<Engine>>>,
    finalized: AtomicBool,
    revoked: AtomicBool,
    closed: AtomicBool,
    /// Held while the communicator closes, and while a background call hands out its result.
    closing: Mutex<()>,
}

impl Communicator {
    pub(super) fn new(rank: usize, ranks: usize, init: Init) -> Self {
        let (scalars, registrations, operations, in_progress, late_failure, gatherings) =
            Default::default();
        let (suspended, engine, finalized, revoked, closed, closing) = Default::default();
        Self {
            rank,
            ranks,
            init,
            scalars,
            registrations,
            operations,
            in_progress,
            late_failure,
            gatherings,
            suspended,
            epoch: os::epoch(),
            engine,
            finalized,
            revoked,
            closed,
            closing,
        }
    }

    /// Takes the outcome of init.
    pub(super) fn settle(&self, engine: Result<Engine>) -> Result<()> {
        let engine = engine
            .map(Arc::new)
            .inspect(super::gate::enrol)
            .map_err(|error| health::report(self.blame(error)));
        let _closing = self.closing.lock();
        let engine = self.engine.get_or_init(|| engine).as_ref().map_err(Error::clone)?;
        self.check_open().inspect_err(|_| engine.health.leave(State::Aborted))
    }

    /// Runs `hand_out` unless the communicator has closed, after which its caller may be gone.
    pub(super) fn while_open<T>(&self, hand_out: impl FnOnce() -> Result<T>) -> Result<T> {
        let _closing = self.closing.lock();
        self.check_open().and_then(|()| hand_out())
    }

    /// False in a forked child, which shares the rank's memory but is not that rank.
    pub fn is_ours(&self) -> bool {
        self.epoch == os::epoch()
    }

    /// Tells it from the process's other live communicators.
    pub(super) fn identity(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub fn is_in_progress(&self) -> bool {
        self.engine.get().is_none() || self.in_progress.load(Acquire) > 0
    }

    /// Names this rank in an error of its own.
    pub fn blame(&self, error: Error) -> Error {
        if error.reported { error } else { error.within(format_args!("rank {}", self.rank)) }
    }

    /// The engine, in whatever state.
    pub(super) fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine.get().ok_or_else(not_ready)?.as_ref().map_err(Error::clone)
    }

    /// The engine, if the caller may start something new.
    pub(super) fn ready_engine(&self) -> Result<&Arc<Engine>> {
        if self.is_in_progress() {
            return Err(not_ready());
        }
        self.check_open().and_then(|()| self.engine())
    }

    /// The engine, if it can carry an operation.
    pub(super) fn working_engine(&self) -> Result<&Arc<Engine>> {
        let engine = self.ready_engine()?;
        let refusal = if self.revoked.load(Relaxed) {
            "revoked; shrink or split it, or make another"
        } else if self.finalized.load(Relaxed) {
            "finalized; destroy it and make another"
        } else if self.suspended.load(Relaxed) {
            "suspended; resume it first"
        } else {
            return engine.health.check().map(|()| engine);
        };
        Err(Error::usage(format!("the communicator was {refusal}")))
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) {
            return Err(Error::usage("the communicator was aborted or destroyed during the call"));
        }
        Ok(())
    }

    /// How an operation that has just left the host back end went.
    pub(super) fn check_completed(&self) -> Result<()> {
        let health = &self.engine()?.health;
        health.check()?;
        if self.revoked.load(SeqCst) {
            return Err(Error::usage("the communicator was revoked during the call"));
        }
        self.check_open().map(|()| health.note_finished())
    }

    /// The failure of init or of an operation, if there was one. Revoking puts the latter behind.
    pub fn status(&self) -> Result<()> {
        let Some(engine) = self.engine.get() else { return Ok(()) };
        let engine = engine.as_ref().map_err(Error::clone)?;
        self.late_failure()?;
        if self.revoked.load(Relaxed) { Ok(()) } else { engine.health.check() }
    }

    /// The first failure of a call that went on in the background.
    pub fn late_failure(&self) -> Result<()> {
        self.late_failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops the kernels on `stream` for good, and returns when they have ended.
    pub fn halt(&self, stream: Stream) {
        let Ok(engine) = self.engine() else { return };
        if self.check_open().is_ok() {
            engine.health.leave(State::Failed);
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
        self.status().inspect_err(|_| engine.health.leave(State::Failed))?;
        self.check_open()
    }

    fn wait_until_idle(&self, is_worthwhile: impl Fn() -> bool) -> Result<()> {
        let mut pause = Duration::from_micros(10);
        while !self.engine()?.is_idle()? && is_worthwhile() && self.check_open().is_ok() {
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn finalize(&self) -> Result<()> {
        self.mark_finalized()?;
        self.finish(State::Finalized)
    }

    /// Ends the rank's calls, and fails if any data that they sent or were sent is lost.
    fn finish(&self, state: State) -> Result<()> {
        self.flush()?;
        let engine = self.engine()?;
        if engine.health.has_left() {
            return Ok(());
        }
        let leftovers = || {
            // A device that reports errors has lost them anyway, as after a reset.
            let all = engine.unmatched_transfers().unwrap_or_default().into_iter();
            all.map(|it| Leftover { peer: it.peer, inbound: it.unreceived, outbound: it.untaken })
                .collect()
        };
        engine.health.finish(state, leftovers, || self.check_open())
    }

    /// Stops the operations in flight and refuses new ones. It needs no peer.
    pub fn revoke(&self) -> Result<()> {
        self.mark_finalized()?;
        self.stop()?;
        self.wait_until_idle(|| true)
    }

    fn mark_finalized(&self) -> Result<()> {
        self.ready_engine()?;
        if self.finalized.swap(true, Relaxed) {
            return Err(Error::argument(
                "the communicator was finalized or revoked before; destroy it next",
            ));
        }
        Ok(())
    }

    /// As part of a shrink, after which callers still finalize.
    pub(super) fn stop(&self) -> Result<()> {
        self.revoked.store(true, SeqCst);
        self.engine().map(|engine| engine.health.leave(State::Revoked))
    }

    /// Delivers what was sent, then leaves whatever comes of that. It returns only a failure that
    /// no call has returned before.
    pub fn destroy(&self) -> Result<()> {
        let is_unread = self.engine().is_ok_and(|engine| !engine.health.is_acknowledged());
        let outcome = self.finish(State::Destroyed);
        // An abort by another thread, or a split that failed, has lost no data.
        let is_excused = self.check_open().and_then(|()| self.late_failure()).is_err();
        self.close(if outcome.is_ok() { State::Destroyed } else { State::Aborted });
        if is_unread && !is_excused { outcome } else { Ok(()) }
    }

    /// Needs no peer, and waits only a moment for its goodbye to leave.
    pub fn abort(&self) {
        self.close(State::Aborted);
    }

    fn close(&self, state: State) {
        let closing = self.closing.lock();
        self.closed.store(true, SeqCst);
        drop(closing);
        if let Ok(engine) = self.engine() {
            engine.health.leave(state);
            engine.health.flush_news();
        }
        window::forget_all(self);
        lending::forget_all(self);
        let (rank, operations) = (self.rank, self.operations.load(Relaxed));
        let direct = self.engine().map_or(0, |engine| engine.health.direct_calls());
        log::info!(
            Init,
            "oxccl rank {rank} carried {operations} operations, {direct} with no staging; now {state:?}"
        );
    }
}

fn not_ready() -> Error {
    Error::argument("the communicator is not ready; end the group, or poll ncclCommGetAsyncError")
}
