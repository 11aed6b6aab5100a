//! An init that is refused in its own process must not leave the other ranks waiting.

use std::time::{Duration, Instant};
use std::{env, process, ptr};

use anyhow::{Result, bail, ensure};
use oxccl_harness::api::{Config, ResultCode, UniqueId};

use crate::case::{Case, Needs, RankContext};
use crate::rank::{API, Comm, call, library_error, pause};

/// A call that rank 1 of 2 gets wrong, the rank that it claims, and a word of the cause.
type Mistake = (fn(UniqueId) -> Result<()>, i32, &'static str);

const MISTAKES: [Mistake; 6] = [
    (with_bad_variable, 1, "OXCCL_TIMEOUT"),
    (|id| Comm::join(id, 2, 2).map(drop), 2, "out of range"),
    (|id| call!(comm_init_rank, ptr::null_mut(), 2, id, 1), 1, "NULL"),
    (|id| call!(comm_init_rank_config, &mut ptr::null_mut(), 2, id, 1, &mut bad()), 1, "blocking"),
    (with_too_many_ids, 1, "3 ids"),
    (as_newcomer, 1, "blocking"),
];

pub fn cases() -> Vec<Case> {
    let case = |name: &str, body| Case::new(&format!("refusals::{name}"), 2, body);
    let cases = [case("the_peers_hear_the_cause", peers_hear), case("a_retry_works", retry)];
    cases.map(|case| case.needs(Needs::Host)).into()
}

fn bad() -> Config {
    Config { blocking: 7, ..Config::default() }
}

fn with_bad_variable(id: UniqueId) -> Result<()> {
    // SAFETY: only this thread reads the environment, in the library too.
    unsafe { env::set_var("OXCCL_TIMEOUT", "soon") };
    let outcome = Comm::join(id, 1, 2).map(drop);
    // SAFETY: as above.
    unsafe { env::remove_var("OXCCL_TIMEOUT") };
    outcome
}

fn with_too_many_ids(id: UniqueId) -> Result<()> {
    let (new, ids) = (&mut ptr::null_mut(), [id; 3]);
    call!(comm_init_rank_scalable.unwrap(), new, 2, 1, 3, ids.as_ptr(), ptr::null_mut())
}

fn as_newcomer(id: UniqueId) -> Result<()> {
    call!(comm_grow.unwrap(), ptr::null_mut(), 2, &id, 1, &mut ptr::null_mut(), &mut bad())
}

fn expect(outcome: Result<()>, code: ResultCode, words: &[&str]) -> Result<()> {
    match outcome.as_ref().err().and_then(library_error) {
        Some((got, text)) if got == code && words.iter().all(|word| text.contains(word)) => Ok(()),
        _ => bail!("expected {code:?} with {words:?}, and got {outcome:?}"),
    }
}

/// Each mistake has a rendezvous of its own, and they run at once.
fn peers_hear(cx: &mut RankContext) -> Result<()> {
    let ids: Vec<_> = MISTAKES.iter().map(|_| cx.job.unique_id(&API)).collect::<Result<_, _>>()?;
    let pid = cx.job.all_gather(&process::id())?[1];
    let meetings = MISTAKES.into_iter().zip(ids);
    if cx.rank == 1 {
        for ((mistake, _, cause), id) in meetings {
            expect(mistake(id), ResultCode::INVALID_ARGUMENT, &[cause])?;
        }
        return Ok(cx.job.barrier()?);
    }
    let began = Instant::now();
    let wait = |((_, rank, cause), id): (Mistake, _)| {
        std::thread::spawn(move || {
            let who = format!("rank {rank} (pid {pid} on host ");
            // The second call is that of a rank that comes later.
            (0..2).try_for_each(|_| {
                expect(Comm::join(id, 0, 2).map(drop), ResultCode::REMOTE_ERROR, &[&who, cause])
            })
        })
    };
    let waiters: Vec<_> = meetings.map(wait).collect();
    while !waiters.iter().all(|waiter| waiter.is_finished()) {
        ensure!(began.elapsed() < Duration::from_secs(15), "rank 0 still waits");
        pause(10);
    }
    waiters.into_iter().try_for_each(|waiter| waiter.join().expect("it does not panic"))?;
    Ok(cx.job.barrier()?)
}

/// The retry is the rendezvous's first call, and waits for longer than a refusal may stand.
fn retry(cx: &mut RankContext) -> Result<()> {
    let id = cx.job.unique_id(&API)?;
    if cx.rank == 1 {
        for (mistake, _, cause) in MISTAKES {
            expect(mistake(id), ResultCode::INVALID_ARGUMENT, &[cause])?;
        }
    }
    cx.job.barrier()?;
    if cx.rank == 0 {
        pause(3500);
    }
    let comm = Comm::join(id, cx.rank, 2)?;
    cx.workspace.check_traffic(comm)?;
    cx.job.barrier()?;
    comm.destroy()
}
