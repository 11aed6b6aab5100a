//! Ranks that are forked children: a way to launch a job, and a peer that can be killed.

use std::{io, ptr, slice, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::UniqueId;

use super::MIB;
use super::failures::{HEAD_START, expect_blame, sum};
use super::shrink::{SHRINK_ABORT, SHRINK_DEFAULT, shrink};
use crate::catalog::{Body, Catalog};
use crate::fixture::{Batch, Comm, Context, Handle, Peers, Progress, Workspace};

pub fn register(catalog: &mut Catalog) {
    let tests: [(&str, usize, Body); 4] = [
        ("forks::children_join_by_the_parents_id", 1, children_as_ranks),
        ("forks::children_of_a_used_library", 1, children_of_a_used_library),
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
    fn fork(work: impl FnOnce() -> Result<(), String>) -> Result<Self> {
        // SAFETY: the child touches no lock that another thread of the suite may hold, and it is
        // for the library to make its own state safe.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error().into()),
            0 => {}
            child => return Ok(Self(Some(child))),
        }
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let status = work().map_err(|report| eprintln!("{report}")).is_err().into();
        // SAFETY: the child ends here, without running its parent's exit handlers.
        unsafe { libc::_exit(status) }
    }

    /// Runs `body` in a child, as `rank` of the communicator `id`, which has `cx.ranks` ranks.
    fn rank(
        cx: &Context,
        id: UniqueId,
        rank: usize,
        body: impl FnOnce(&Comm) -> Result<()>,
    ) -> Result<Self> {
        Self::fork(|| {
            let workspace = Workspace::new(cx.runtime, rank).map_err(|error| error.to_string())?;
            let (workspaces, progress) = (slice::from_ref(&workspace), &Progress::default());
            Context { workspaces, progress, peers: Peers::Nobody, ..*cx }
                .attempt(|cx| body(&Comm::of(cx, vec![Handle::init(cx.api, id, rank, cx.ranks)?])))
        })
    }

    fn succeeds(mut self, cx: &Context, name: &str) -> Result<()> {
        cx.case(format_args!("waiting for {name}"));
        let status = self.reap();
        ensure!(status == 0, "{name} ended with wait status {status:#x}");
        Ok(())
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
    let (cx, id) = (&Context { ranks: 3, ..*cx }, cx.api.unique_id()?);
    let body = |comm: &Comm| {
        comm.check_every_kind(&mut comm.cx.generator())?;
        comm.handle().destroy()
    };
    let children = (0..cx.ranks).map(|rank| Child::rank(cx, id, rank, body));
    for (rank, child) in children.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
        child.succeeds(cx, &format!("the child that is rank {rank}"))?;
    }
    Ok(())
}

/// The parent's threads are asleep or mid-way at the fork, and the child's then contend for locks.
fn children_of_a_used_library(cx: &Context) -> Result<()> {
    let live_briefly = |ranks: usize| {
        let (mut handles, devices) = (vec![ptr::null_mut(); ranks], vec![0; ranks]);
        // SAFETY: both arrays have as many entries as the call is told, and outlive it.
        let code =
            unsafe { (cx.api.comm_init_all)(handles.as_mut_ptr(), ranks as _, devices.as_ptr()) };
        cx.api.check("ncclCommInitAll", code)?;
        handles.into_iter().try_for_each(|raw| Handle::adopt(cx.api, raw)?.abort())
    };
    (0..30).try_for_each(|round| {
        live_briefly(2)?;
        let work = || (0..5).try_for_each(|_| live_briefly(6)).map_err(|error| error.to_string());
        Child::fork(work)?.succeeds(cx, &format!("child {round}"))
    })
}

/// One more rank, a child of rank 0, is killed while the others wait for it. They then
/// call `recover` with the number of the round.
fn peer_dies(cx: &Context, recover: fn(&Comm, usize) -> Result<()>) -> Result<()> {
    let victim = cx.ranks;
    let cx = &Context { ranks: victim + 1, ..*cx };
    let mut generator = cx.generator();
    for (round, bytes) in [100, MIB].into_iter().enumerate() {
        let (id, first) = (cx.unique_id()?, sum(&mut generator, 100));
        let linger = |comm: &Comm| {
            comm.run(first.clone())?;
            loop {
                thread::park();
            }
        };
        let child = (cx.rank() == 0).then(|| Child::rank(cx, id, victim, linger)).transpose()?;
        let comm = Comm::of(cx, vec![Handle::init(cx.api, id, cx.rank(), cx.ranks)?]);
        comm.run(first)?;

        cx.case(format_args!("rank {victim} dies during an all-reduce of {bytes} bytes"));
        let batch = Batch::new(cx, vec![sum(&mut generator, bytes)])?;
        cx.barrier()?;
        thread::scope(|scope| {
            scope.spawn(move || {
                thread::sleep(HEAD_START);
                drop(child);
            });
            expect_blame(&comm, comm.enqueue_all(&batch), victim)
        })?;
        cx.barrier()?;
        recover(&comm, round)?;
        comm.handle().abort()?;
    }
    Ok(())
}

fn shrink_to_survivors(comm: &Comm, round: usize) -> Result<()> {
    shrink(comm, &[comm.cx.ranks - 1], [SHRINK_ABORT, SHRINK_DEFAULT][round])?.check()
}
