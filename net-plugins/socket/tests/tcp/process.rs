//! Living in somebody else's process.

use std::os::fd::AsRawFd;
use std::time::Duration;

use oxccl_net::ErrorKind;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, setrlimit, waitpid};
use rustix::time::{ClockId, clock_gettime};

use crate::fixture::*;

tests![
    a_finished_send_outlives_its_process,
    a_forked_child_keeps_nothing_open,
    sending_to_a_closed_peer_raises_no_signal,
    descriptors_close_on_exec_and_nothing_leaks,
    running_out_of_descriptors_is_explained,
    waiting_costs_no_cpu,
];

fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: no other thread holds a lock that the child needs, and the child never returns.
    unsafe {
        Pid::from_raw(libc::fork()).unwrap_or_else(|| {
            child();
            libc::_exit(0)
        })
    }
}

fn a_finished_send_outlives_its_process() {
    let net = loopback(THREADED);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let child = fork(|| {
        let mut sending = net.connect(0, &handle).unwrap();
        let mut sender = until(|| sending.poll().unwrap());
        for seed in 0..8 {
            Posted::new(&mut sender, pattern(seed, 200_000)).wait(&mut sender).unwrap();
        }
    });
    let mut receiver = until(|| receiving.poll().unwrap());
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    for seed in 0..8 {
        let receive = Posted::new(&mut receiver, vec![0; 200_000]);
        assert_eq!(receive.wait(&mut receiver), Ok(200_000));
        assert!(receive.memory == pattern(seed, 200_000));
    }
}

fn a_forked_child_keeps_nothing_open() {
    let net = loopback(INLINE);
    let mut pair = pair(&*net);
    let child = fork(|| std::thread::sleep(Duration::from_secs(10)));
    carry(&mut pair, 100);
    assert_mentions(&closing_error(pair), &["closed"]);
    assert!(
        waitpid(Some(child), WaitOptions::NOHANG).unwrap().is_none(),
        "it waited for the child"
    );
    rustix::process::kill_process(child, Signal::KILL).unwrap();
}

fn sending_to_a_closed_peer_raises_no_signal() {
    // SAFETY: it restores the default, which Rust's runtime changes.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (mut sender, _) = pair(&*loopback(INLINE));
    let error = until(|| Posted::new(&mut sender, vec![0; 100]).wait(&mut sender).err());
    assert_eq!(error.kind, ErrorKind::Remote);
    assert_mentions(&error.message, &["TCP link on lo from 127.0.0.1:"]);
}

fn descriptors_close_on_exec_and_nothing_leaks() {
    let inherited = || std::process::Command::new("ls").arg("/proc/self/fd").output().unwrap();
    let usage = || (count("/proc/self/fd"), count("/proc/self/task"));
    let (before, inherited_before) = (usage(), inherited());
    let net = loopback(THREADED);
    for _ in 0..5 {
        let (mut pair, unfinished) = (pair(&*net), net.listen(0).unwrap());
        let mut sending = net.connect(0, &unfinished.1).unwrap();
        assert!(sending.poll().unwrap().is_none());
        carry(&mut pair, 100);
        assert_eq!(usage().1, before.1);
        carry(&mut pair, 1 << 20);
        assert_eq!(usage().1, before.1 + 2);
        assert_eq!(inherited(), inherited_before);
        let stuck = Posted::new(&mut pair.0, vec![0; 64 << 20]);
        drop((pair, unfinished, sending, stuck));
        until(|| (usage() == before).then_some(()));
    }
}

fn running_out_of_descriptors_is_explained() {
    let net = loopback(THREADED);
    let open = || std::fs::File::open("/dev/null").unwrap();
    let room_for_12 = Some([(); 13].map(|()| open())[12].as_raw_fd() as u64);
    // The transport would raise a soft limit.
    setrlimit(Resource::Nofile, Rlimit { current: room_for_12, maximum: room_for_12 }).unwrap();
    let attempt = |spare: usize| {
        let _taken = Vec::from_iter((spare..12).map(|_| open()));
        let (mut receiving, handle) = net.listen(0)?;
        let mut sending = net.connect(0, &handle)?;
        join(|| sending.poll(), || receiving.poll())
    };
    // Three for the threads and the idle streams, a listener, and both ends of four streams.
    for spare in 0..12 {
        let error = attempt(spare).err().unwrap();
        assert_eq!(error.kind, ErrorKind::System);
        assert_mentions(&error.message, &["ulimit -n"]);
    }
    carry(&mut attempt(12).unwrap(), 100);
}

fn waiting_costs_no_cpu() {
    let mut pair = pair(&*loopback(THREADED));
    carry(&mut pair, 1 << 20);
    let send = Posted::new(&mut pair.0, vec![0; 64 << 20]);
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    std::thread::sleep(Duration::from_millis(200));
    let before = cpu();
    std::thread::sleep(Duration::from_millis(500));
    assert!(cpu() - before < Duration::from_millis(25));
    drop((pair, send));
}
