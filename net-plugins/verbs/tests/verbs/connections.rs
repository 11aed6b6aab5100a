use std::time::{Duration, Instant};

use oxccl_net::{ErrorKind, Key, Level, Memory, MemoryKind};

use crate::fake_host::TestHost;
use crate::fixture::Fixture;
use crate::traffic::Buffers::Host;
use crate::traffic::{Traffic, connect, wait_for};

pub fn messages_arrive_in_order_on_one_pair_or_several(fixture: &Fixture) {
    // The ends need not agree.
    for (from, to, depth) in [(1, 1, 4), (3, 4, 32)] {
        let (host, from) = fixture.host('a', &format!("NCCL_IB_QPS_PER_CONNECTION={from}"));
        let (_, to) = fixture.host('b', &format!("NCCL_IB_QPS_PER_CONNECTION={to}"));
        assert_eq!((from.name(), from.devices().len()), ("IB", 2));
        let before = fixture.carried(0);
        let mut traffic = Traffic::new(&*from, &*to, depth, Host).unwrap();
        traffic.run(140);
        assert!(fixture.carried(0) - before > 2_000_000);
        assert_eq!(host.said(Level::Warning), "");
    }
}

pub fn a_host_connects_to_itself(fixture: &Fixture) {
    let (_, net) = fixture.host('a', "");
    Traffic::new(&*net, &*net, 4, Host).unwrap().run(20);
}

pub fn a_late_receiver_fails_nobody(fixture: &Fixture) {
    let impatient = "NCCL_IB_TIMEOUT=14 OXCCL_IB_PATIENCE=0";
    let ((host, from), (_, to)) = (fixture.host('a', impatient), fixture.host('b', impatient));
    let mut traffic = Traffic::new(&*from, &*to, 32, Host).unwrap();
    let start = Instant::now();
    wait_for("time to pass", || {
        assert!(!traffic.sender.send(40).unwrap());
        start.elapsed() > Duration::from_secs(2)
    });
    traffic.run(40);
    assert_eq!(host.said(Level::Warning), "");
}

pub fn a_finished_send_outlives_its_sender(fixture: &Fixture) {
    let ((_, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    let Traffic { mut sender, mut receiver } = Traffic::new(&*from, &*to, 8, Host).unwrap();
    receiver.receive(6).unwrap();
    wait_for("the sends", || sender.send(5).unwrap());
    drop((sender, from));
    std::thread::sleep(Duration::from_millis(700));
    wait_for("the error", || receiver.receive(6).is_err());
    assert_eq!(receiver.finished, 5);
    let error = receiver.receive(6).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Remote);
    assert!(error.message.contains("the peer closed the link from rxe0a:1"), "{error}");
}

pub fn misuse_is_an_error(fixture: &Fixture) {
    let (_, net) = fixture.host('a', "");
    assert_eq!(net.listen(2).err().unwrap().kind, ErrorKind::InvalidArgument);
    assert!(net.connect(0, &[0; 128]).is_err());
    let mut buffer = [7u8; 64];
    let address = buffer.as_mut_ptr() as usize;
    let memory = Memory { address, bytes: 64, kind: MemoryKind::Host };
    let [mut sender, mut receiver] = connect(&*net, &*net).unwrap();
    // SAFETY: the buffer outlives the connections, and nothing is written to it.
    unsafe {
        let (from, to) = (sender.register(memory).unwrap(), receiver.register(memory).unwrap());
        for (key, at, bytes) in [(from, 1, 64), (from, 65, 1), (Key(9), 0, 1)] {
            let error = sender.post(key, address + at, bytes).unwrap_err();
            assert_eq!(error.kind, ErrorKind::InvalidArgument);
        }
        let receive = receiver.post(to, address, 8).unwrap().unwrap();
        let send = sender.post(from, address, 9).unwrap().unwrap();
        for (end, request) in [(&mut sender, send), (&mut receiver, receive)] {
            wait_for("the error", || {
                let tested = end.test(request);
                tested.is_err_and(|error| {
                    error.message.contains("9 bytes was sent to a receive of 8")
                })
            });
        }
    }
}

pub fn a_forked_child_releases_nothing(fixture: &Fixture) {
    let ((_, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    let mut traffic = Traffic::new(&*from, &*to, 4, Host).unwrap();
    traffic.run(10);
    // SAFETY: the child only drops what it inherited, and leaves.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            drop((traffic, from, to));
            libc::_exit(0);
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    traffic.run(30);
}

pub fn nothing_leaks(fixture: &Fixture) {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let held = || (fixture.objects(), count("/proc/self/fd"), count("/proc/self/task"));
    let before = held();
    let ((_, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    let mut all: Vec<_> = (0..8).map(|_| Traffic::new(&*from, &*to, 1, Host).unwrap()).collect();
    all.iter_mut().for_each(|traffic| traffic.run(2));
    assert!(held().0 > before.0);
    drop((to.listen(1).unwrap(), from, to, all));
    wait_for("everything to be released", || held() == before);
}

pub fn settings_reach_the_queue_pairs(fixture: &Fixture) {
    let variables = "NCCL_IB_TC=106 NCCL_IB_FIFO_TC=192 NCCL_IB_SL=3 NCCL_IB_PKEY=2 \
                     NCCL_IB_TIMEOUT=17 NCCL_IB_RETRY_CNT=5 NCCL_IB_GID_INDEX=1 OXCCL_IB_RAILS=1 \
                     NCCL_IB_QPS_PER_CONNECTION=2";
    connect(&*fixture.host('a', variables).1, &*fixture.host('b', variables).1).unwrap();
    let route = |device, class| {
        format!("{device} route global=1 gid=1 lid=0 tc={class} sl=3 pkey=2 timeout=17 retries=5\n")
    };
    assert_eq!(fixture.journal(), route("rxe0b", 192).repeat(2) + &route("rxe0a", 106).repeat(2));
}

pub fn infiniband_goes_by_lid_and_not_to_roce(fixture: &Fixture) {
    fixture.make_infiniband(0);
    let ((_, from), (_, to)) = (fixture.host('a', ""), fixture.host('b', ""));
    Traffic::new(&*from, &*to, 4, Host).unwrap().run(10);
    assert!(fixture.journal().contains("rxe0a route global=0 gid=0 lid=12"));
    let from = fixture.host('a', "NCCL_IB_HCA=rxe0a").1;
    let error = connect(&*from, &*fixture.host('b', "NCCL_IB_HCA=rxe1b").1).err().unwrap();
    assert!(error.message.contains("is InfiniBand, but rxe1b:1 (198.51.100.6) is RoCE"), "{error}");
}

/// The sender's first message says where the receiver is to connect back, with that port's secret.
pub fn no_secret_crosses_the_side_channel(fixture: &Fixture) {
    let tcp = oxccl_net_socket::open(TestHost::new("NCCL_SOCKET_NTHREADS=0")).unwrap();
    let (mut accepting, handle) = tcp.listen(0).unwrap();
    let mut sending = fixture.host('a', "").1.connect(0, &handle).unwrap();
    let (mut hello, mut receive) = (vec![0u8; 8 << 10], None);
    wait_for("the hello", || {
        assert!(sending.poll().unwrap().is_none());
        // SAFETY: the buffer outlives the connection, and TCP has one key.
        unsafe {
            if receive.is_none()
                && let Some(mut connection) = accepting.poll().unwrap()
            {
                let request = connection.post(Key(0), hello.as_mut_ptr() as usize, hello.len());
                receive = Some((connection, request.unwrap().unwrap()));
            }
            receive.as_mut().is_some_and(|(it, request)| it.test(*request).unwrap().is_some())
        }
    });
    // Every handle of this host begins alike.
    assert!(!hello.windows(12).any(|bytes| bytes == &handle[..12]), "a handle is readable");
}
