//! The end of a status page: the words of one-sided calls.
//!
//! They lie there because the rank's kernels, its proxy and its local peers all have that page from
//! init on, so a signal needs no set-up and no call by its target.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::page;
use crate::error::{Error, Result};
use crate::kernel_abi::{MAX_LINKS, MAX_ONE_SIDED_OPS, OneSidedOp};
use crate::os::Mapping;

/// Each costs 16 bytes of pinned memory for each rank.
const MOST_SLOTS: u64 = 1024;

const WRITERS: usize = SignalArea::POSTED + 16;
const DONE: usize = WRITERS + MAX_LINKS;
const BROKEN: usize =
    SignalArea::REQUESTS + MAX_ONE_SIDED_OPS as usize * size_of::<OneSidedOp>() / 8;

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
        let [contexts, signals] = [contexts, signals].map(|count| count.unwrap_or(1).max(1));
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
        (8 * (BROKEN + 2 * ranks * (1 + self.slots())) as u64).next_multiple_of(64 << 10)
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
    /// How many requests a kernel has posted for the proxy, which sets it back to 0.
    pub const POSTED: usize = page::BYTES as usize / 8;
    pub const REQUESTS: usize = DONE + MAX_ONE_SIDED_OPS as usize;

    pub(super) fn new(mapping: Arc<Mapping>, shape: SignalShape, ranks: usize) -> Self {
        Self { mapping, shape, ranks }
    }

    /// In this rank's page.
    pub fn word(&self, number: usize) -> &AtomicU64 {
        &self.mapping.words()[number]
    }

    /// Set by a local rank's kernel while it may write into this rank's windows.
    pub fn writer(&self, local_rank: usize) -> usize {
        WRITERS + local_rank
    }

    /// Set by the proxy once it has finished with a request's source.
    pub fn done(&self, request: usize) -> usize {
        DONE + request
    }

    /// Set by the proxy once no more puts will go to `peer`, or come from it.
    pub fn broken(&self, peer: usize, sending: bool) -> usize {
        BROKEN + 2 * peer + usize::from(sending)
    }

    /// How many signals have come from `peer`. Only that rank's kernels raise it, or only the proxy.
    pub fn arrived(&self, peer: usize, slot: u32) -> usize {
        BROKEN + 2 * self.ranks + peer * self.shape.slots() + slot as usize
    }

    /// How many of those the rank's waits have taken.
    pub fn taken(&self, peer: usize, slot: u32) -> usize {
        self.arrived(peer, slot) + self.ranks * self.shape.slots()
    }
}
