//! Ranks that are forked children: a way to launch a job, and a peer that can be killed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr, slice, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::UniqueId;

use super::MIB;
use super::failures::{HEAD_START, expect_blame, sum};
use super::shrink::{SHRINK_ABORT, SHRINK_DEFAULT, shrink};
use crate::catalog::{Body, Catalog};
use crate::rig::{Batch, Comm, Context, Peers, Progress, Station, Team};

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, usize, Body); 4] = [
        ("forks::children_join_by_the_parents_id", 1, children_as_ranks),
        ("forks::children_of_a_busy_parent", 1, children_of_a_busy_parent),
        ("failures::peer_died", 2, |cx| peer_dies(cx, |_, _| Ok(()))),
        ("shrink::after_a_peer_died", 2, |cx| peer_dies(cx, shrink_to_survivors)),
    ];
    for (name, ranks, body) in tests {
        catalog.add(name, ranks, body).isolated().host_only().oxccl_only();
    }
}

/// A forked rank. Dropping it kills it.
struct Child(Option<libc::pid_t>);

impl Child {
    /// Runs `body` in a child, as `rank` of the communicator `id`, which has `cx.ranks` ranks.
    fn fork(
        cx: &Context,
        id: UniqueId,
        rank: usize,
        body: impl FnOnce(&Team) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the child touches no lock that another thread of the suite may hold, and it is
        // for the library to make its own state safe.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error().into()),
            0 => {}
            child => return Ok(Self(Some(child))),
        }
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let outcome = Station::new(cx.runtime, rank).map_err(|error| error.to_string());
        let outcome = outcome.and_then(|station| {
            let (stations, progress) = (slice::from_ref(&station), &Progress::default());
            Context { stations, progress, peers: Peers::Nobody, ..*cx }
                .attempt(|cx| body(&Team::of(cx, vec![Comm::init(cx.api, id, rank, cx.ranks)?])))
        });
        let status = outcome.map_err(|report| eprintln!("{report}")).is_err().into();
        // SAFETY: the child ends here, without running its parent's exit handlers.
        unsafe { libc::_exit(status) }
    }

    /// Waits for the child, and gives its wait status.
    fn reap(&mut self) -> i32 {
        let mut status = -1;
        if let Some(pid) = self.0.take() {
            // SAFETY: the pointer is valid for the call.
            unsafe { libc::waitpid(pid, &mut status, 0) };
        }
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(pid, libc::SIGKILL) };
        }
        self.reap();
    }
}

/// The parent makes the id and takes no other part.
fn children_as_ranks(cx: &Context) -> Result<()> {
    run_children(cx, |team| team.prove(&mut team.cx.generator()))
}

/// Each fork catches the library's threads asleep on a lock, holding one, or starting.
fn children_of_a_busy_parent(cx: &Context) -> Result<()> {
    let (api, is_done) = (cx.api, &AtomicBool::new(false));
    let churn = move || {
        while !is_done.load(Relaxed) {
            let mut comms = [ptr::null_mut(); 4];
            // SAFETY: both arrays have as many entries as the call is told, and outlive it.
            let code = unsafe { (api.comm_init_all)(comms.as_mut_ptr(), 4, [0; 4].as_ptr()) };
            api.check("ncclCommInitAll", code)?;
            for comm in comms {
                // SAFETY: the handle is live.
                api.check("ncclCommAbort", unsafe { (api.comm_abort)(comm) })?;
            }
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let churner = scope.spawn(churn);
        let reduce = |team: &Team| team.run(sum(&mut team.cx.generator(), 100));
        let outcome = (0..100).try_for_each(|_| run_children(cx, reduce));
        is_done.store(true, Relaxed);
        outcome.and(churner.join().expect("the calls do not panic"))
    })
}

fn run_children(cx: &Context, work: fn(&Team) -> Result<()>) -> Result<()> {
    let (cx, id) = (&Context { ranks: 3, ..*cx }, cx.api.unique_id()?);
    let body = |team: &Team| {
        work(team)?;
        team.comm().destroy()
    };
    let children = (0..cx.ranks).map(|rank| Child::fork(cx, id, rank, body));
    for (rank, child) in children.collect::<Result<Vec<_>>>()?.iter_mut().enumerate() {
        cx.case(format_args!("waiting for the child that is rank {rank}"));
        let status = child.reap();
        ensure!(status == 0, "the child that is rank {rank} ended with wait status {status:#x}");
    }
    Ok(())
}

/// One more rank, a child of rank 0, is killed while the others wait for it. They then
/// call `recover` with the number of the round.
fn peer_dies(cx: &Context, recover: fn(&Team, usize) -> Result<()>) -> Result<()> {
    let victim = cx.ranks;
    let cx = &Context { ranks: victim + 1, ..*cx };
    let mut generator = cx.generator();
    for (round, bytes) in [100, MIB].into_iter().enumerate() {
        let (id, first) = (cx.unique_id()?, sum(&mut generator, 100));
        let linger = |team: &Team| {
            team.run(first.clone())?;
            loop {
                thread::park();
            }
        };
        let child = (cx.rank() == 0).then(|| Child::fork(cx, id, victim, linger)).transpose()?;
        let team = Team::of(cx, vec![Comm::init(cx.api, id, cx.rank(), cx.ranks)?]);
        team.run(first)?;

        cx.case(format_args!("rank {victim} dies during an all-reduce of {bytes} bytes"));
        let batch = Batch::new(cx, vec![sum(&mut generator, bytes)])?;
        cx.barrier()?;
        thread::scope(|scope| {
            scope.spawn(move || {
                thread::sleep(HEAD_START);
                drop(child);
            });
            expect_blame(&team, team.enqueue_all(&batch), victim)
        })?;
        cx.barrier()?;
        recover(&team, round)?;
        team.comm().abort()?;
    }
    Ok(())
}

fn shrink_to_survivors(team: &Team, round: usize) -> Result<()> {
    shrink(team, &[team.cx.ranks - 1], [SHRINK_ABORT, SHRINK_DEFAULT][round])?.check()
}
