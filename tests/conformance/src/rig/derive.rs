//! Communicators that are made with a config, or from another.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, ResultCode, UniqueId};

use super::{Comm, Context, Team, exported, together};

/// `NCCL_SPLIT_NOCOLOR`.
pub const NO_COLOR: c_int = -1;

/// Where the library returns a handle, perhaps later and from another thread. It is static,
/// since a test may fail while the call is in progress.
#[derive(Clone, Copy)]
pub struct Slot(&'static AtomicPtr<c_void>);

impl Slot {
    /// It does not start as NULL, so that a NULL in it is the library's.
    pub fn new() -> Self {
        /// Far more than any test has in use at once.
        const SLOTS: usize = 1 << 16;
        static ALL: [AtomicPtr<c_void>; SLOTS] = [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS];
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        let slot = &ALL[TAKEN.fetch_add(1, Ordering::Relaxed) % SLOTS];
        slot.store(ptr::dangling_mut(), Ordering::SeqCst);
        Self(slot)
    }

    pub fn pointer(self) -> *mut *mut c_void {
        self.0.as_ptr()
    }

    pub fn get(self) -> *mut c_void {
        self.0.load(Ordering::SeqCst)
    }
}

pub fn non_blocking() -> Config {
    Config { blocking: 0, ..Config::default() }
}

/// Asks for exactly so many blocks.
pub fn with_ctas(count: c_int) -> Config {
    Config { min_ctas: count, max_ctas: count, ..Config::default() }
}

/// Calls `ncclCommInitRankConfig`, and does not wait for what it leaves in progress.
pub fn init_with(
    cx: &Context,
    id: UniqueId,
    rank: usize,
    mut config: Config,
) -> Result<(Comm, ResultCode)> {
    let (slot, init) = (Slot::new(), cx.api.comm_init_rank_config);
    // SAFETY: the slot lasts, and the config is read only during the call.
    let code = unsafe { init(slot.pointer(), cx.ranks as _, id, rank as _, &mut config) };
    if code != ResultCode::IN_PROGRESS {
        cx.api.check("ncclCommInitRankConfig", code)?;
    }
    Ok((Comm::adopt(cx.api, slot.get())?, code))
}

impl Comm {
    /// Calls `ncclCommSplit`, and does not wait for what it leaves in progress.
    pub fn start_split(
        self,
        color: c_int,
        key: c_int,
        mut config: Option<Config>,
    ) -> Result<(Slot, ResultCode)> {
        let (slot, split) = (Slot::new(), exported(self.api.comm_split)?);
        let config = config.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the slot lasts, and the config is read only during the call.
        Ok((slot, unsafe { split(self.raw, color, key, slot.pointer(), config) }))
    }
}

impl<'a> Team<'a> {
    /// Joins all ranks, of which this thread must drive one.
    pub fn with_config(cx: &'a Context<'a>, config: Config) -> Result<Self> {
        cx.case(format_args!("creating a communicator with {config:?}"));
        let (comm, code) = init_with(cx, cx.unique_id()?, cx.rank(), config)?;
        comm.complete("ncclCommInitRankConfig", code)?;
        Ok(Self::of(cx, vec![comm]))
    }

    /// Splits by the colour and key that `place` gives each of this communicator's ranks. Returns
    /// a team for every colour in rising order, whether or not this thread is in it.
    pub fn split(
        &self,
        config: Option<Config>,
        place: impl Fn(usize) -> (c_int, c_int),
    ) -> Result<Vec<Self>> {
        let (cx, places) = (self.cx, Vec::from_iter((0..self.members.len()).map(place)));
        cx.case(format_args!("splitting ranks {:?} by {places:?}", self.members));
        let (seats, mut calls) = (cx.seats(&self.members), Vec::new());
        together(cx, || {
            for (seat, comm) in seats.iter().zip(&self.comms) {
                let (color, key) = places[seat.rank];
                calls.push(comm.start_split(color, key, config)?);
            }
            Ok(())
        })?;

        let mut made = Vec::new();
        for ((seat, parent), (slot, code)) in seats.iter().zip(&self.comms).zip(calls) {
            parent.complete("ncclCommSplit", code)?;
            match places[seat.rank].0 {
                NO_COLOR => ensure!(slot.get().is_null(), "a rank with no colour got a handle"),
                color => made.push((color, Comm::adopt(cx.api, slot.get())?)),
            }
        }
        let child = |color: c_int| {
            let mut ranks = Vec::from_iter((0..places.len()).filter(|&r| places[r].0 == color));
            ranks.sort_by_key(|&rank| (places[rank].1, rank));
            let members = ranks.into_iter().map(|rank| self.members[rank]).collect();
            let comms = made.iter().filter(|own| own.0 == color).map(|own| own.1).collect();
            Self { cx, members, comms }
        };
        let colors = BTreeSet::from_iter(places.iter().map(|place| place.0));
        Ok(colors.into_iter().filter(|&color| color != NO_COLOR).map(child).collect())
    }

    /// A split that keeps every rank, in reverse.
    pub fn reversed(&self, config: Option<Config>) -> Result<Self> {
        Ok(self.split(config, |rank| (0, -(rank as c_int)))?.remove(0))
    }
}
