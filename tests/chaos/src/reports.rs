//! What users of NCCL and RCCL have run into, where no other test covers it.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::{io, ptr, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::{Config, DataType, RedOp, ResultCode, UniqueId};
use oxccl_harness::runtime::CaptureMode;

use crate::case::{Case, Needs, RankContext};
use crate::rank::{API, Comm, Op, RUNTIME, Workspace, call, group, library_error, pause, promptly};

pub fn cases() -> Vec<Case> {
    let case = |name: &str, ranks, body| Case::new(&format!("reports::{name}"), ranks, body);
    let paired = [
        case("threads_may_call_two_communicators_in_any_order", 2, two_threads),
        case("calls_that_cross_on_one_stream_are_reported", 2, crossed)
            .set("OXCCL_STALL_WARNING", "2"),
        case("abort_does_not_wait_for_another_communicators_work", 2, abort_one_of_two),
        case("a_graph_may_outlive_the_peer_and_the_communicator", 2, graph_last).needs(Needs::Gpu),
    ];
    let single = [
        case("a_container_needs_no_shm_sysfs_or_boot", 8, bare_container).needs(Needs::Host),
        case("a_non_blocking_init_in_a_group_needs_no_peer", 1, lonely_init),
        case("an_id_may_lie_at_an_odd_address", 1, odd_address),
        case("sixty_four_bf16_values_are_rounded_once", 1, rounded_once).needs(Needs::Host),
        case("communicators_take_little_gpu_memory", 2, little_memory).needs(Needs::Gpu),
        case("ranks_on_one_gpu_work_and_are_warned", 1, one_gpu).needs(Needs::Gpu),
    ];
    paired.into_iter().flat_map(Case::both_ways).chain(single).collect()
}

/// Runs `work` for two communicators at once, each on a thread and a stream of its own.
fn on_two_threads(
    cx: &mut RankContext,
    work: impl Fn(usize, Comm, &mut Workspace) -> Result<()> + Sync,
    meanwhile: impl FnOnce([Comm; 2]) -> Result<()>,
) -> Result<()> {
    let (comms, rank, work) = ([cx.join_and_check()?, cx.join_and_check()?], cx.rank, &work);
    let mut workspaces = [Workspace::new(rank)?, Workspace::new(rank)?];
    cx.job.barrier()?;
    thread::scope(|scope| {
        let start = |(index, workspace)| {
            scope.spawn(move || {
                RUNTIME.set_device(rank % RUNTIME.device_count())?;
                work(index, comms[index], workspace)
            })
        };
        let threads: Vec<_> = workspaces.iter_mut().enumerate().map(start).collect();
        meanwhile(comms)?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })?;
    Ok(cx.job.barrier()?)
}

fn two_threads(cx: &mut RankContext) -> Result<()> {
    let work = |index: usize, comm: Comm, workspace: &mut Workspace| {
        let mut rng = fastrand::Rng::with_seed((2 * comm.rank + index) as u64);
        (0..50).try_for_each(|round| {
            pause(rng.u64(..4));
            workspace.run(comm, Op::AllReduce([10, 20_000][round % 2]), 2 * round + index)
        })
    };
    on_two_threads(cx, work, |_| Ok(()))
}

/// Each rank waits on the communicator that the other has not come to.
fn crossed(cx: &mut RankContext) -> Result<()> {
    let (comms, rank) = ([cx.join_and_check()?, cx.join_and_check()?], cx.rank);
    let workspace = Workspace::new(rank)?;
    let caller = thread::spawn(move || {
        _ = RUNTIME.set_device(rank % RUNTIME.device_count());
        _ = [rank, 1 - rank]
            .iter()
            .try_for_each(|&at| workspace.enqueue(comms[at], Op::AllReduce(9)));
        workspace
    });
    for awaited in ["for rank 0 (job rank 0, pid", "for rank 1 (job rank 1, pid"] {
        cx.await_line(&["WARN", "communicator", awaited])?;
    }
    cx.job.barrier()?;
    comms.into_iter().try_for_each(Comm::abort)?;
    Ok(caller.join().expect("it does not panic").stream.synchronize()?)
}

/// Rank 0 has an unmatched call on both communicators, and so has rank 1.
fn abort_one_of_two(cx: &mut RankContext) -> Result<()> {
    for caller in 0..2 {
        let rank = cx.rank;
        let work = |_, comm: Comm, workspace: &mut Workspace| {
            if rank == caller {
                let outcome = workspace.run(comm, Op::AllReduce(10), 0);
                ensure!(outcome.is_err(), "the call succeeded without its peer");
                workspace.stream.synchronize()?;
            }
            Ok(())
        };
        on_two_threads(cx, work, |comms| {
            pause(300);
            let order = [rank, 1 - rank].into_iter().filter(|_| rank == caller);
            order.into_iter().try_for_each(|at| promptly("abort", || comms[at].abort()))
        })?;
    }
    Ok(())
}

fn graph_last(cx: &mut RankContext) -> Result<()> {
    let (comms, op) = ([cx.join_and_check()?, cx.join_and_check()?], Op::AllReduce(100));
    let (workspace, mut graphs) = (&mut cx.workspace, Vec::new());
    for comm in comms {
        let graph =
            workspace.stream.capture(CaptureMode::Global, || workspace.enqueue(comm, op))?;
        workspace.prepare(comm, op, graphs.len())?;
        graph.launch(&workspace.stream)?;
        workspace.finish(comm, op)?;
        graphs.push(graph);
    }
    cx.job.barrier()?;
    if cx.rank == 1 {
        std::mem::forget(graphs);
        return Ok(());
    }
    pause(500);
    promptly("destroy", || comms[0].destroy())?;
    promptly("abort", || comms[1].abort())?;
    pause(200);
    drop(graphs);
    workspace.check_traffic(Comm::join(API.unique_id()?, 0, 1)?)
}

/// Hides folders from this thread, and from those that it starts, in a mount namespace of its own.
fn hide(folders: &[&CStr]) -> Result<()> {
    let check = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let (none, private) = (ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
    // SAFETY: the strings outlive the calls, and no mount is made unless the namespace is private.
    unsafe {
        check(libc::unshare(libc::CLONE_NEWNS))?;
        check(libc::mount(none, c"/".as_ptr(), none, private, none.cast()))?;
        for folder in folders {
            if Path::new(folder.to_str()?).exists() {
                let tmpfs = c"tmpfs".as_ptr();
                check(libc::mount(tmpfs, folder.as_ptr(), tmpfs, libc::MS_RDONLY, none.cast()))?;
            }
        }
    }
    Ok(())
}

fn bare_container(cx: &mut RankContext) -> Result<()> {
    API.version()?;
    hide(&[c"/dev/shm", c"/sys", c"/boot", c"/opt"])?;
    ensure!(std::fs::write("/dev/shm/probe", "").is_err(), "/dev/shm can still be written");
    cx.join_and_check()?.destroy()
}

fn lonely_init(_: &mut RankContext) -> Result<()> {
    let (id, mut raw) = (API.unique_id()?, ptr::null_mut());
    let mut config = Config { blocking: 0, ..Config::default() };
    let is_in_progress = |outcome: Result<()>| {
        let code = outcome.as_ref().err().and_then(library_error).map(|(code, _)| code);
        ensure!(code == Some(ResultCode::IN_PROGRESS), "it must be in progress: {outcome:?}");
        Ok(())
    };
    promptly("init", || {
        call!(group_start,)?;
        // Inside a group it may say either that it succeeded or that it is in progress.
        _ = call!(comm_init_rank_config, &mut raw, 2, id, 0, &mut config);
        is_in_progress(call!(group_end,))
    })?;
    let comm = Comm { handle: raw as usize, rank: 0, ranks: 2 };
    pause(200);
    is_in_progress(comm.check())?;
    promptly("abort", || comm.abort())
}

fn odd_address(cx: &mut RankContext) -> Result<()> {
    let mut words = [0_u64; 17];
    let id = words.as_mut_ptr().cast::<UniqueId>().wrapping_byte_add(1);
    call!(get_unique_id, id)?;
    // SAFETY: the id lies within the words, and needs no alignment.
    cx.workspace.check_traffic(Comm::join(unsafe { id.read() }, 0, 1)?)
}

fn all_on_device_0(ranks: usize) -> Result<Vec<Comm>> {
    let (mut raw, devices) = (vec![ptr::null_mut(); ranks], vec![0; ranks]);
    call!(comm_init_all, raw.as_mut_ptr(), ranks as c_int, devices.as_ptr())?;
    Ok((0..ranks).map(|rank| Comm { handle: raw[rank] as usize, rank, ranks }).collect())
}

/// 256 + 1 is 256 in bf16, so a sum that is rounded at each step never moves.
fn rounded_once(_: &mut RankContext) -> Result<()> {
    let bits = |value: f32| (value.to_bits() >> 16) as u16;
    let mut values = [bits(1.0); 64];
    values[0] = bits(256.0);
    let (comms, data) = (all_on_device_0(values.len())?, values.as_mut_ptr());
    let (bf16, sum) = (DataType::Bfloat16.raw(), RedOp::Sum.raw());
    group(|| {
        comms.iter().try_for_each(|comm| {
            let own = data.wrapping_add(comm.rank).cast();
            call!(all_reduce, own, own, 1, bf16, sum, comm.raw(), ptr::null_mut())
        })
    })?;
    ensure!(values == [bits(320.0); 64], "319 must round to 320, but the bits are {values:x?}");
    Ok(())
}

fn little_memory(cx: &mut RankContext) -> Result<()> {
    const MIB: usize = 1 << 20;
    // The first communicator also loads the kernels.
    cx.join_and_check()?;
    let mut figures = Vec::new();
    for (ranks, count, most) in [(1, 10, MIB), (2, 50, 64 * MIB)] {
        let before = RUNTIME.free_memory()?;
        cx.job.barrier()?;
        for _ in 0..count {
            let comm = if ranks == 1 { Comm::join(API.unique_id()?, 0, 1) } else { cx.join() }?;
            cx.workspace.run(comm, Op::AllReduce(1), 0)?;
        }
        cx.job.barrier()?;
        let sharers = if RUNTIME.device_count() == 1 { cx.job.size() } else { 1 };
        let each = before.saturating_sub(RUNTIME.free_memory()?) / count / sharers;
        ensure!(each <= most, "a communicator of {ranks} takes {each} bytes on each rank");
        figures.push(format!("{} KiB for a rank of {ranks}", each >> 10));
        cx.job.barrier()?;
    }
    cx.note(figures.join(", "))
}

fn one_gpu(cx: &mut RankContext) -> Result<()> {
    let (comms, op) = (all_on_device_0(4)?, Op::AllReduce(20_000));
    let mut ranks = Vec::new();
    for comm in comms {
        let mut workspace = Workspace::new(0)?;
        workspace.prepare(comm, op, 0)?;
        ranks.push((comm, workspace));
    }
    group(|| ranks.iter().try_for_each(|(comm, workspace)| workspace.enqueue(*comm, op)))?;
    ranks.iter().try_for_each(|(comm, workspace)| workspace.finish(*comm, op))?;
    cx.await_line(&["WARN", "share one GPU"])
}
