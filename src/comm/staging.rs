//! Device memory for the length of a launch.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use super::engine::Engine;
use super::reaper;
use crate::device::pool::{self, Piece};
use crate::error::{Error, Result};
use crate::kernel_abi::Address;

/// Spares a loop of calls an allocation and a free for each.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// Memory for work that is ordered with one engine's launches: after `Order::before_launch`, and
/// before `Order::after_launch`. Drop it once that work is enqueued, or give it to the work's graph.
/// The engine's later launches can then have it at once, and others when its launches have ended.
///
/// Dropping it calls no runtime and never waits.
pub struct Staging {
    engine: Arc<Engine>,
    piece: Option<Arc<Piece>>,
}

/// An engine's staging memory that only its earlier launches may be using.
#[derive(Default)]
pub struct IdleStaging(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    pieces: Vec<Arc<Piece>>,
    /// Launches run one after another, so what a graph holds serves the others too.
    latest: Weak<Staging>,
    /// Of the latest drop, while the reaper has the task of emptying this.
    since: Option<Instant>,
}

impl Staging {
    pub fn take(engine: &Arc<Engine>, bytes: u64) -> Result<Arc<Self>> {
        let held = engine.staging.0.lock().latest.upgrade();
        if let Some(held) = held.filter(|it| it.piece.iter().any(|piece| piece.bytes >= bytes)) {
            return Ok(held);
        }
        // Four sizes to a doubling, so that few pieces serve all calls.
        let step = 1 << (bytes.max(16 << 10).ilog2() - 2);
        let bytes = bytes.max(1).checked_next_multiple_of(step);
        let bytes = bytes.ok_or_else(|| Error::argument("the size overflows; pass a real one"))?;
        let idle = engine.staging.0.lock().pieces.extract_if(.., |it| it.bytes >= bytes).next();
        let piece = idle.map_or_else(|| pool::plain(&*engine.device, bytes), Ok)?;
        let staging = Arc::new(Self { engine: engine.clone(), piece: Some(piece) });
        engine.staging.0.lock().latest = Arc::downgrade(&staging);
        Ok(staging)
    }

    pub fn address(&self) -> Address {
        self.piece.as_ref().map_or(0, |piece| piece.address())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // On the host the launch has ended, and a free waits for nothing.
        let Some(piece) = self.piece.take().filter(|_| self.engine.order.is_some()) else { return };
        let mut idle = self.engine.staging.0.lock();
        idle.pieces.push(piece);
        if idle.since.replace(Instant::now()).is_none() {
            let engine = Arc::downgrade(&self.engine);
            reaper::do_later(move || engine.upgrade().is_none_or(|engine| give_back(&engine)));
        }
    }
}

/// Says whether the engine's idle memory went to the pool.
fn give_back(engine: &Engine) -> bool {
    let since = engine.staging.0.lock().since;
    if since.is_some_and(|since| since.elapsed() < KEPT_FOR) || engine.is_idle() != Ok(true) {
        return false;
    }
    let mut idle = engine.staging.0.lock();
    // A drop since then stands for a launch that the look at the engine may have missed.
    if idle.since != since {
        return false;
    }
    idle.since = None;
    idle.pieces.drain(..).for_each(|piece| pool::put(&engine.device, piece, None));
    true
}

impl IdleStaging {
    pub fn take_all(&self) -> Vec<Arc<Piece>> {
        std::mem::take(&mut self.0.lock().pieces)
    }
}
