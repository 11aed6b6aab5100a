//! The end of a status page: the words of one-sided calls.
//!
//! They lie there because the rank's kernels, its proxy and its local peers all have that page from
//! init on, so a signal needs no set-up and no call by its target.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::page;
use crate::error::{Error, Result};
use crate::kernel_abi::{MAX_LINKS, MAX_ONE_SIDED_OPS, OneSidedPage, OneSidedState};
use crate::os::Mapping;

/// Each costs 8 bytes of pinned memory and 16 of the device's, for each rank.
const MOST_SLOTS: u64 = 1024;

const CLOSED_KEPT: usize = 256;

const WRITERS: usize = SignalArea::PAGE + size_of::<OneSidedPage>() / 8;
const PROXIED: usize = WRITERS + MAX_LINKS;
const DONE: usize = PROXIED + MAX_LINKS;
const CLOSED: usize = DONE + MAX_ONE_SIDED_OPS as usize;
const BROKEN: usize = CLOSED + CLOSED_KEPT;

/// How many signals a rank has for each peer. A slot is one signal of one context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalShape {
    contexts: u32,
    signals: u32,
}

impl Default for SignalShape {
    fn default() -> Self {
        Self { contexts: 1, signals: 1 }
    }
}

impl SignalShape {
    pub fn new(contexts: Option<u32>, signals: Option<u32>) -> Result<Self> {
        let (contexts, signals) = (contexts.unwrap_or(1), signals.unwrap_or(1).max(1));
        if u64::from(contexts) * u64::from(signals) > MOST_SLOTS {
            return Err(Error::argument(format!(
                "config.numRmaCtx is {contexts} and numRmaSig {signals}; keep their product within \
                 {MOST_SLOTS}"
            )));
        }
        Ok(Self { contexts, signals })
    }

    /// `all` is by rank.
    pub(super) fn check_equal(all: &[Self]) -> Result<()> {
        let Some(other) = all.iter().position(|shape| *shape != all[0]) else { return Ok(()) };
        Err(Error::usage(format!(
            "config.numRmaCtx or numRmaSig differs between rank 0 and rank {other}; set them alike"
        )))
    }

    pub fn slot(self, context: i32, signal: i32) -> Result<u32> {
        if self.contexts == 0 {
            return Err(Error::argument("config.numRmaCtx is 0, which turns one-sided calls off"));
        }
        let check = |name, value: i32, count: u32, field| {
            u32::try_from(value).ok().filter(|&value| value < count).ok_or_else(|| {
                let last = count - 1;
                Error::argument(format!(
                    "{name} {value} is out of range; use 0 to {last}, or raise config.{field}"
                ))
            })
        };
        let context = check("context", context, self.contexts, "numRmaCtx")?;
        Ok(context * self.signals + check("signal", signal, self.signals, "numRmaSig")?)
    }

    pub fn slots(self) -> usize {
        (self.contexts * self.signals) as usize
    }

    /// Of a whole status page.
    pub fn page_bytes(self, ranks: usize) -> u64 {
        (8 * (BROKEN + ranks * (2 + self.slots())) as u64).next_multiple_of(64 << 10)
    }
}

/// Its methods give word numbers in a status page, which are the same on every rank.
pub struct SignalArea {
    mapping: Arc<Mapping>,
    pub shape: SignalShape,
    pub ranks: usize,
}

impl SignalArea {
    /// Not 0 once the rank has left.
    pub const LEFT: usize = page::STATE;
    /// A `OneSidedPage`, and its fields.
    pub const PAGE: usize = page::BYTES as usize / 8;
    pub const POSTED: usize = Self::PAGE + offset_of!(OneSidedPage, posted) / 8;
    pub const ENDED: usize = Self::PAGE + offset_of!(OneSidedPage, ended) / 8;
    pub const IS_SERVING: usize = Self::PAGE + offset_of!(OneSidedPage, is_serving) / 8;
    pub const IS_COPYING: usize = Self::PAGE + offset_of!(OneSidedPage, is_copying) / 8;
    pub const COPIES_MADE: usize = Self::PAGE + offset_of!(OneSidedPage, copies_made) / 8;
    pub const COPIES_ASKED: usize = Self::PAGE + offset_of!(OneSidedPage, copies_asked) / 8;
    pub const COPY: usize = Self::PAGE + offset_of!(OneSidedPage, copy) / 8;
    pub const REQUESTS: usize = Self::PAGE + offset_of!(OneSidedPage, requests) / 8;

    pub(super) fn new(mapping: Arc<Mapping>, shape: SignalShape, ranks: usize) -> Self {
        Self { mapping, shape, ranks }
    }

    /// In this rank's page.
    pub fn word(&self, number: usize) -> &AtomicU64 {
        &self.mapping.words()[number]
    }

    /// The mark of a local rank whose kernels write into this rank's windows.
    pub fn writer(&self, local_rank: usize) -> usize {
        WRITERS + local_rank
    }

    /// How many signals the proxy has begun to send to a local rank.
    pub(super) fn proxied(&self, local_rank: usize) -> usize {
        PROXIED + local_rank
    }

    /// Set by the proxy once it has finished with a request's source.
    pub fn done(&self, request: usize) -> usize {
        DONE + request
    }

    /// Holds the window's id once it takes no more puts, until another window takes the word.
    pub(super) fn closed(&self, window: u32) -> usize {
        CLOSED + window as usize % CLOSED_KEPT
    }

    /// Set by the proxy once no more puts will go to `peer`, or come from it.
    pub fn broken(&self, peer: usize, sending: bool) -> usize {
        BROKEN + 2 * peer + usize::from(sending)
    }

    /// How many signals have come from `peer`. Only that rank's kernels raise it, or only the proxy.
    pub fn arrived(&self, peer: usize, slot: u32) -> usize {
        BROKEN + 2 * self.ranks + peer * self.shape.slots() + slot as usize
    }

    /// The offset from the device's `OneSidedState` of the count of signals that direct puts have
    /// sent to `peer`, or that waits have taken from it.
    pub fn count_at(&self, peer: usize, slot: u32, sending: bool) -> u64 {
        let index = 2 * (peer * self.shape.slots() + slot as usize) + usize::from(sending);
        (size_of::<OneSidedState>() + 8 * index) as u64
    }

    pub fn device_bytes(&self) -> u64 {
        self.count_at(self.ranks, 0, false)
    }
}
