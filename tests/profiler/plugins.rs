//! The events that a profiler plugin gets.

use std::{ptr, thread};

use crate::application::{INT32, LATENESS, Printed, build, enter, run, usual_calls};

fn run_with(version: u32, variables: &[(&str, &str)]) -> Printed {
    let folder = tempfile::tempdir().unwrap();
    build("plugin.c", &format!("-DVERSION={version}"), folder.path(), "libnccl-profiler-test.so");
    let found =
        [("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("NCCL_PROFILER_PLUGIN", "test")];
    run(&[&found, variables].concat())
}

/// Rank 0's, of `usual_calls`, in version 7.
const EVENTS: &str = "\
GroupApi in nothing depth 1
CollApi in GroupApi AllReduce 10 x ncclInt32 root 0 tag 0
KernelLaunch in GroupApi
Group in nothing
Coll in CollApi AllReduce #0 10 x ncclInt32 root 0 to +400 by one-shot LL tag 0
GroupApi in nothing depth 1
CollApi in GroupApi AllReduce 20 x ncclInt32 root 0 tag 7
KernelLaunch in GroupApi
Group in nothing
Coll in CollApi AllReduce #1 20 x ncclInt32 root 0 to +0 by one-shot LL tag 7
GroupApi in nothing depth 2
CollApi in GroupApi Broadcast 3 x ncclInt32 root 1 tag 0
P2pApi in GroupApi Send 4 x ncclInt32
P2pApi in GroupApi Recv 4 x ncclInt32
KernelLaunch in GroupApi
Group in nothing
Coll in CollApi Broadcast #0 3 x ncclInt32 root 1 to +0 by one-shot LL tag 0
P2p in P2pApi Send 4 x ncclInt32 with 1
P2p in P2pApi Recv 4 x ncclInt32 with 1
GroupApi in nothing depth 1
P2pApi in GroupApi Send 5 x ncclInt32
P2pApi in GroupApi Send 5 x ncclInt32
P2pApi in GroupApi Recv 5 x ncclInt32
P2pApi in GroupApi Recv 5 x ncclInt32
KernelLaunch in GroupApi
Group in nothing
P2p in P2pApi Send 5 x ncclInt32 with 0
P2p in P2pApi Send 5 x ncclInt32 with 1
P2p in P2pApi Recv 5 x ncclInt32 with 0
P2p in P2pApi Recv 5 x ncclInt32 with 1";

fn events_of(version: u32) -> Vec<String> {
    let lines = EVENTS.lines().map(|line| match version {
        7 => line,
        _ => line.split(" tag ").next().unwrap(),
    });
    if version > 4 {
        return lines.map(Into::into).collect();
    }
    let lines = lines.filter(|line| !line.contains("GroupApi"));
    lines
        .map(|line| line.replace("in CollApi", "in Group").replace("in P2pApi", "in Group"))
        .collect()
}

/// Each of rank 0's kernel events: its parent's description, and its length.
fn kernels(printed: &Printed) -> Vec<(&str, u128)> {
    let lines = printed.after("kernel 0: ").into_iter().map(|line| line.split_once("; ").unwrap());
    lines.map(|(parent, time)| (parent, time.trim_end_matches(" ticks").parse().unwrap())).collect()
}

#[test]
fn each_version_gets_every_call_with_its_parents_and_its_kernels_times() {
    enter(usual_calls);
    for version in 4..=7 {
        let (printed, expected) = (run_with(version, &[]), events_of(version));
        let mut started =
            printed.after(&format!("INFO v{version} starts on comm {}: ", printed.hash()));
        started.sort();
        assert_eq!(started, ["rank 0 of 2 on 1 hosts", "rank 1 of 2 on 1 hosts"], "{}", printed.0);
        assert_eq!(printed.after("event 0: "), expected);

        let operations =
            expected.iter().filter(|it| it.starts_with("Coll ") || it.starts_with("P2p "));
        let mut operations = Vec::from_iter(operations.map(|it| it.splitn(4, ' ').nth(3).unwrap()));
        let kernels = kernels(&printed);
        let mut timed = Vec::from_iter(kernels.iter().map(|kernel| kernel.0));
        operations.sort();
        timed.sort();
        assert_eq!(timed, operations);
        assert!(kernels.iter().all(|kernel| kernel.1 > 0), "{kernels:?}");
        assert!(kernels[0].1 > LATENESS.as_nanos() / 10, "the wait is not in {:?}", kernels[0]);
        assert_eq!(printed.after("finalize ").len(), 2);
    }
}

#[test]
fn the_mask_chooses_events_and_brings_their_parents() {
    enter(usual_calls);
    let kinds = |variables| {
        let printed = run_with(5, variables);
        let mut kinds = Vec::from_iter(
            printed.after("event 0: ").iter().map(|it| it.split(' ').next().unwrap()),
        );
        kinds.sort();
        kinds.dedup();
        (kinds.join(" "), kernels(&printed).len())
    };
    assert_eq!(kinds(&[("TEST_MASK", "0")]), (String::new(), 0));
    assert_eq!(kinds(&[("TEST_MASK", "2")]), ("Coll CollApi Group GroupApi".into(), 0));
    assert_eq!(kinds(&[("TEST_MASK", "64")]), ("Coll CollApi Group GroupApi P2p P2pApi".into(), 9));
    // The plugin clears its mask during the first call, which is still reported whole.
    assert_eq!(
        kinds(&[("TEST_EVENTS", "2")]),
        ("Coll CollApi Group GroupApi KernelLaunch".into(), 1)
    );
}

#[test]
fn a_group_longer_than_the_kernels_log_still_completes_every_event() {
    enter(|api, comm, _| {
        let mut data = [0_i32; 1500];
        let each = |element: &mut i32| {
            let at = ptr::from_mut(element).cast();
            // SAFETY: the element outlasts the group.
            api.check("a sum", unsafe {
                (api.all_reduce)(at, at, 1, INT32, 0, comm, ptr::null_mut())
            })
        };
        api.group(|| data.iter_mut().try_for_each(each)).unwrap();
    });
    let printed = run_with(6, &[]);
    let numbers =
        kernels(&printed).into_iter().map(|it| it.0.split(' ').nth(1).unwrap().to_owned());
    assert!(numbers.eq((0..1500).map(|number| format!("#{number}"))));
}

#[test]
fn an_abort_during_a_call_finalizes_once_and_last() {
    enter(|api, comm, rank| {
        let (mut element, handle) = (0_i32, comm as usize);
        let at = ptr::from_mut(&mut element).cast();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(LATENESS * (1 + 2 * rank as u32));
                // SAFETY: a call may be in progress on another thread.
                _ = unsafe { (api.comm_abort)(handle as _) };
            });
            if rank == 0 {
                // SAFETY: the element outlasts the call.
                let code = unsafe { (api.all_reduce)(at, at, 1, INT32, 0, comm, ptr::null_mut()) };
                assert!(api.check("a sum", code).is_err());
            }
        });
        if rank == 1 {
            std::process::exit(0);
        }
        // The handle is gone, so there is nothing to destroy.
        loop {
            thread::park();
        }
    });
    // The plugin aborts if it is called after its finalize.
    let printed = run_with(5, &[]);
    assert_eq!(printed.after("event 0: Coll in").len(), 1);
    assert_eq!(printed.after("finalize "), ["0", "1"]);
}

#[test]
fn a_plugin_that_cannot_be_used_is_named_and_the_job_goes_on() {
    enter(usual_calls);
    let refused = run_with(5, &[("TEST_REFUSE", "1")]);
    assert_eq!(refused.after("without the profiler test, whose init returned 2").len(), 2);
    assert!(refused.after("event ").is_empty() && refused.after("finalize ").is_empty());
    assert!(!run_with(5, &[("NCCL_PROFILER_PLUGIN", "none")]).0.contains("starts on"));

    let warning =
        |printed: Printed| printed.after("WARN going on without the profiler plugin").concat();
    assert!(warning(run_with(3, &[])).contains("test.so: it has no ncclProfiler_v4 to _v7"));
    let absent = warning(run(&[("NCCL_PROFILER_PLUGIN", "absent"), ("NCCL_DEBUG", "NONE")]));
    assert_eq!(absent.matches("found none of absent, libnccl-profiler-absent.so").count(), 1);
}
