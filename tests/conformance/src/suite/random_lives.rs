//! A family of communicators that are split, used, finalized, destroyed and aborted in a random
//! order. Releases run on threads of their own, and race with whatever comes next.

use std::ffi::c_int;
use std::thread::{self, ScopedJoinHandle};

use anyhow::Result;
use fastrand::Rng;
use oxccl_harness::api::Config;

use super::KIB;
use crate::case::{Generator, hash};
use crate::catalog::{Catalog, Layout};
use crate::fixture::{Comm, Context, Handle, NO_COLOR, non_blocking};

const MOST_AT_ONCE: usize = 6;

pub fn register(catalog: &mut Catalog) {
    let (name, ranks) = ("random_lives::any_order", catalog.rank_count_near(4));
    catalog.add(name, ranks, any_order).oxccl_only();
    // Threads that share a GPU must not split while others have work in flight.
    catalog.add_as(Layout::Threads, name, ranks, any_order).host_only();
}

/// Every rank tracks every communicator, so that all draw the same steps.
struct TrackedComm<'a> {
    comm: Comm<'a>,
    generator: Generator,
    finalized: bool,
}

impl<'a> TrackedComm<'a> {
    fn new(comm: Comm<'a>, rng: &mut Rng) -> Self {
        let generator = Generator::new(rng.u64(..), comm.members.len(), comm.cx.test.promises());
        Self { comm, generator, finalized: false }
    }

    fn split(&self, rng: &mut Rng) -> Result<Vec<Self>> {
        let place = |_| ([NO_COLOR, 0, 0, 0, 0, 1][rng.usize(..6)], rng.i32(-1..2) as c_int);
        let places = Vec::from_iter(self.comm.members.iter().map(place));
        let config = rng.bool().then(|| any_mode(rng));
        let children = self.comm.split(config, |rank| places[rank])?;
        children.iter().try_for_each(Comm::check_queries)?;
        Ok(children.into_iter().map(|comm| Self::new(comm, rng)).collect())
    }

    fn finalize(&mut self) -> Result<()> {
        self.finalized = true;
        let finalize = |handle: &Handle| handle.complete("ncclCommFinalize", handle.finalize());
        self.comm.handles.iter().try_for_each(finalize)
    }
}

fn any_mode(rng: &mut Rng) -> Config {
    if rng.bool() { non_blocking() } else { Config::default() }
}

fn any_order(cx: &Context) -> Result<()> {
    let steps = if cx.runtime.is_gpu() { 100 } else { 400 };
    let (mut rng, mut family) = (cx.generator().rng, Vec::<TrackedComm>::new());
    thread::scope(|scope| {
        let mut releases: Vec<ScopedJoinHandle<Result<()>>> = Vec::new();
        for step in 0..steps {
            if family.iter().all(|tracked| tracked.comm.members.len() == 1) {
                family.push(TrackedComm::new(Comm::with_config(cx, any_mode(&mut rng))?, &mut rng));
            }
            let (index, action, room) =
                (rng.usize(..family.len()), rng.u32(..10), family.len() < MOST_AT_ONCE);
            let tracked = &mut family[index];
            cx.case(format_args!(
                "step {step}: action {action} on ranks {:?}",
                tracked.comm.members
            ));
            match action {
                0..3 if room && !tracked.finalized => {
                    let children = tracked.split(&mut rng)?;
                    family.extend(children);
                }
                0..7 if !tracked.finalized => {
                    tracked.comm.run_back_to_back(tracked.generator.mixture(3, 256 * KIB))?;
                }
                7 if !tracked.finalized => tracked.finalize()?,
                _ => {
                    // An abort may fail a peer that is still in an earlier step; a destroy may not.
                    let some_abort = rng.bool();
                    if some_abort {
                        cx.barrier()?;
                    }
                    let aborts =
                        hash(rng.u64(..), cx.rank() as u64).is_multiple_of(2) && some_abort;
                    let release = if aborts { Handle::abort } else { Handle::destroy };
                    let handles = family.swap_remove(index).comm.handles.into_iter();
                    releases.extend(handles.map(|handle| scope.spawn(move || release(handle))));
                }
            }
        }
        cx.case("waiting for the releases");
        releases.into_iter().try_for_each(|thread| thread.join().expect("a release does not panic"))
    })?;
    family.iter().filter(|tracked| !tracked.finalized).try_for_each(|tracked| tracked.comm.check())
}
