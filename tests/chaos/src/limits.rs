//! Resource limits that must neither stop nor kill a rank.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, ptr, thread};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::case::{Case, Needs, RankContext, is_full};
use crate::rank::{API, Comm, Op, call};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, ranks, body| {
        Case::new(&format!("limits::{name}"), ranks, body).needs(Needs::Host)
    };
    let [_, many] = case("many_communicators", 4, many).set("NCCL_BUFFSIZE", "65536").both_ways();
    let mut cases = vec![
        many,
        case("buffers_before_any_init", 1, buffers),
        case("a_full_debug_file", 1, full_debug_file),
    ];
    cases.extend(case("descriptors_lowered_later", 2, lowered_later).both_ways());
    let [_, linking] =
        case("descriptors_lowered_while_linking", 2, lowered_while_linking).both_ways();
    cases.push(linking);
    cases
}

fn set_soft(resource: Resource, current: u64) -> Result<()> {
    Ok(setrlimit(resource, Rlimit { current: Some(current), ..getrlimit(resource) })?)
}

fn descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

/// More than the soft limit has room for. The full test has the usual limit.
fn many(cx: &mut RankContext) -> Result<()> {
    let (limit, count) = if is_full() { (1024, 200) } else { (256, 24) };
    set_soft(Resource::Nofile, limit)?;
    let comms: Vec<_> = (0..count).map(|_| cx.join_and_check()).collect::<Result<_>>()?;
    let most = cx.job.all_gather(&descriptors()?)?.into_iter().max().unwrap_or(0);
    cx.note(format!("{count} communicators hold {most} descriptors"))?;
    comms.into_iter().try_for_each(Comm::destroy)
}

/// Leaves no descriptor free.
fn lower() -> Result<()> {
    let first_free = File::open("/dev/null").map_or(3, |file| file.as_raw_fd());
    set_soft(Resource::Nofile, first_free as u64)
}

/// The program lowers the limit before each step.
fn lowered_later(cx: &mut RankContext) -> Result<()> {
    API.version()?;
    lower()?;
    let comm = cx.join()?;
    cx.job.barrier()?;
    lower()?;
    cx.workspace.check_traffic(comm)?;
    cx.job.barrier()?;
    lower()?;
    let child = comm.split(2)?;
    cx.workspace.check_traffic(child)?;
    cx.job.barrier()?;
    child.destroy().and(comm.destroy())
}

/// Each kind of call has links of its own. The program lowers the limit between two kinds, and
/// then again and again while the library's threads make the links.
fn lowered_while_linking(cx: &mut RankContext) -> Result<()> {
    let comm = cx.join()?;
    cx.workspace.run(comm, Op::AllReduce(10), 0)?;
    cx.job.barrier()?;
    lower()?;
    cx.job.barrier()?;
    cx.workspace.run(comm, Op::Shift(10, 1), 1)?;
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                lower().expect("a soft limit can be lowered");
                thread::sleep(Duration::from_micros(50));
            }
        });
        let outcome = cx.workspace.check_traffic(comm);
        is_done.store(true, Relaxed);
        outcome
    })?;
    cx.job.barrier()?;
    comm.destroy()
}

/// A buffer that peers can map holds a descriptor. Without one, it would be ordinary memory.
fn buffers(_: &mut RankContext) -> Result<()> {
    API.version()?;
    set_soft(Resource::Nofile, 64)?;
    let before = descriptors()?;
    for _ in 0..100 {
        call!(mem_alloc.unwrap(), &mut ptr::null_mut(), 4096)?;
    }
    let held = descriptors()? - before;
    ensure!(held >= 100, "only {held} of 100 buffers can be shared");
    Ok(())
}

fn full_debug_file(cx: &mut RankContext) -> Result<()> {
    const LIMIT: u64 = 1 << 20;
    let file = tempfile::NamedTempFile::new()?;
    // SAFETY: only this thread reads the environment, in the library too.
    unsafe {
        env::set_var("NCCL_DEBUG", "INFO");
        env::set_var("NCCL_DEBUG_FILE", file.path());
    }
    API.unique_id()?;
    file.as_file().set_len(LIMIT - 10)?;
    set_soft(Resource::Fsize, LIMIT)?;
    cx.join_and_check()?.destroy()?;
    ensure!(file.as_file().metadata()?.len() == LIMIT, "the log did not reach the limit");
    cx.await_line(&["debug log", "ulimit -f"])?;
    // SAFETY: the call only reads the disposition, into plain integers.
    let disposition = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGXFSZ, ptr::null(), &mut action);
        action.sa_sigaction
    };
    ensure!(disposition == libc::SIG_DFL, "the library changed what SIGXFSZ does");
    Ok(())
}
