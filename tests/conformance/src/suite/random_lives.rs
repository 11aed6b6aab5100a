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
use crate::rig::{Comm, Context, NO_COLOR, Team, non_blocking};

const MOST_AT_ONCE: usize = 6;

pub fn register(catalog: &mut Catalog) {
    let (name, ranks) = ("random_lives::any_order", catalog.rank_count_near(4));
    catalog.add(name, ranks, any_order).oxccl_only();
    // Threads that share a GPU must not split while others have work in flight.
    catalog.add_as(Layout::Threads, name, ranks, any_order).host_only();
}

/// Every rank tracks every communicator, so that all draw the same steps.
struct Life<'a> {
    team: Team<'a>,
    generator: Generator,
    finalized: bool,
}

impl<'a> Life<'a> {
    fn new(team: Team<'a>, rng: &mut Rng) -> Self {
        let generator = Generator::new(rng.u64(..), team.members.len(), team.cx.test.promises());
        Self { team, generator, finalized: false }
    }

    fn split(&self, rng: &mut Rng) -> Result<Vec<Self>> {
        let place = |_| ([NO_COLOR, 0, 0, 0, 0, 1][rng.usize(..6)], rng.i32(-1..2) as c_int);
        let places = Vec::from_iter(self.team.members.iter().map(place));
        let config = rng.bool().then(|| any_mode(rng));
        let children = self.team.split(config, |rank| places[rank])?;
        children.iter().try_for_each(Team::check_queries)?;
        Ok(children.into_iter().map(|team| Self::new(team, rng)).collect())
    }

    fn finalize(&mut self) -> Result<()> {
        self.finalized = true;
        let finalize = |comm: &Comm| comm.complete("ncclCommFinalize", comm.finalize());
        self.team.comms.iter().try_for_each(finalize)
    }
}

fn any_mode(rng: &mut Rng) -> Config {
    if rng.bool() { non_blocking() } else { Config::default() }
}

fn any_order(cx: &Context) -> Result<()> {
    let steps = if cx.runtime.is_gpu() { 100 } else { 400 };
    let (mut rng, mut lives) = (cx.generator().rng, Vec::<Life>::new());
    thread::scope(|scope| {
        let mut releases: Vec<ScopedJoinHandle<Result<()>>> = Vec::new();
        for step in 0..steps {
            if lives.iter().all(|life| life.team.members.len() == 1) {
                lives.push(Life::new(Team::with_config(cx, any_mode(&mut rng))?, &mut rng));
            }
            let (index, action, room) =
                (rng.usize(..lives.len()), rng.u32(..10), lives.len() < MOST_AT_ONCE);
            let life = &mut lives[index];
            cx.case(format_args!("step {step}: action {action} on ranks {:?}", life.team.members));
            match action {
                0..3 if room && !life.finalized => {
                    let children = life.split(&mut rng)?;
                    lives.extend(children);
                }
                0..7 if !life.finalized => {
                    life.team.run_back_to_back(life.generator.mixture(3, 256 * KIB))?;
                }
                7 if !life.finalized => life.finalize()?,
                _ => {
                    // An abort may fail a peer that is still in an earlier step; a destroy may not.
                    let some_abort = rng.bool();
                    if some_abort {
                        cx.barrier()?;
                    }
                    let aborts =
                        hash(rng.u64(..), cx.rank() as u64).is_multiple_of(2) && some_abort;
                    let release = if aborts { Comm::abort } else { Comm::destroy };
                    let comms = lives.swap_remove(index).team.comms.into_iter();
                    releases.extend(comms.map(|comm| scope.spawn(move || release(comm))));
                }
            }
        }
        cx.case("waiting for the releases");
        releases.into_iter().try_for_each(|thread| thread.join().expect("a release does not panic"))
    })?;
    lives.iter().filter(|life| !life.finalized).try_for_each(|life| life.team.check())
}
