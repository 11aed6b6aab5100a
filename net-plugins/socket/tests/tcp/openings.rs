//! Settings, handles, and who gets a connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use oxccl_net::{ErrorKind, Handle};
use oxccl_net_socket::PrivateSocket;
use oxccl_net_socket::dial::{Dial, RetryPolicy};
use oxccl_net_socket::names::NameList;
use socket2::SockRef;

use crate::fixture::*;

tests![
    name_lists_follow_the_grammar,
    bad_settings_are_named,
    openings_share_a_listener_and_are_not_confused,
    strangers_delay_nobody_and_do_not_pile_up,
    every_part_of_the_secret_must_be_right,
    a_handshake_that_is_relayed_opens_nothing,
    a_handshake_that_is_replayed_opens_nothing,
    a_sender_that_is_crowded_out_dials_again,
    a_late_receiver_is_awaited,
    a_listener_that_has_gone_is_an_error,
    a_damaged_handle_is_refused,
    a_refusal_can_be_retried_until_somebody_listens,
];

const MOMENT: Duration = Duration::from_millis(200);

fn name_lists_follow_the_grammar() {
    for (text, expected) in [
        ("", "eth1 eth10 ib0 lo"),
        ("eth", "eth1 eth10"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("=eth", ""),
        ("th", ""),
        (" ib, ,lo,", "ib0 lo"),
        ("=ib0,eth1", "eth1 ib0"),
        ("^eth1,lo", "ib0"),
        ("^=eth1,lo", "eth10 ib0"),
        ("^", "eth1 eth10 ib0 lo"),
    ] {
        let list = NameList::parse(text);
        let mut names = vec!["eth1", "eth10", "ib0", "lo"];
        names.retain(|name| list.admits(name));
        assert_eq!(names.join(" "), expected, "{text:?}");
    }
}

fn bad_settings_are_named() {
    let host = TestHost::new(&[("NCCL_SOCKET_IFNAME", "=nonesuch")]);
    let error = oxccl_net_socket::open(host).err().unwrap();
    assert_eq!(error.kind, ErrorKind::InvalidUsage);
    assert_mentions(&error.message, &["NCCL_SOCKET_IFNAME==nonesuch", "lo 127.0.0.1"]);

    let host = TestHost::new(&[
        ("NCCL_SOCKET_IFNAME", "=lo,nonesuch"),
        ("NCCL_SOCKET_FAMILY", "AF_UNIX"),
        ("NCCL_SOCKET_NTHREADS", "-1"),
        ("NCCL_NSOCKS_PERTHREAD", "0"),
    ]);
    let net = oxccl_net_socket::open(host.clone()).unwrap();
    assert_mentions(&host.warnings(), &["\"nonesuch\"", "=AF_UNIX", "THREADS=-1", "THREAD=0"]);
    assert_eq!((net.name(), net.devices().len()), ("Socket", 1));
    assert_eq!(net.listen(1).err().unwrap().kind, ErrorKind::InvalidArgument);
    carry(&mut pair(&*net), 100);
}

fn openings_share_a_listener_and_are_not_confused() {
    let net = loopback(INLINE);
    let before = count("/proc/self/fd");
    let listening: Vec<_> = (0..100).map(|_| net.listen(0).unwrap()).collect();
    assert_eq!(count("/proc/self/fd"), before + 2);
    let sending = listening.iter().map(|(_, handle)| net.connect(0, handle).unwrap());
    let mut sending: Vec<_> = sending.collect();
    sending.iter_mut().rev().for_each(|opening| assert!(opening.poll().unwrap().is_none()));
    let mut pairs = Vec::new();
    for ((mut receiving, _), mut sending) in listening.into_iter().zip(sending) {
        pairs.push(join(|| sending.poll(), || receiving.poll()).unwrap());
    }
    assert_eq!(count("/proc/self/fd"), before + 201);
    pairs.iter_mut().enumerate().for_each(|(index, pair)| carry(pair, index));
}

fn strangers_delay_nobody_and_do_not_pile_up() {
    let net = loopback(THREADED);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let before = count("/proc/self/fd");
    let stranger = |index: usize| {
        let mut stranger = TcpStream::connect(loopback_port(&handle)).unwrap();
        let words = [
            &b""[..],
            b"ox",
            b"GET /index.html HTTP/1.1\r\n\r\n",
            b"ox\x02no such opening, a nonce",
        ];
        stranger.write_all(words[index % 4]).unwrap();
        assert!(receiving.poll().unwrap().is_none());
        stranger
    };
    let strangers: Vec<_> = (0..300).map(stranger).collect();
    assert!(count("/proc/self/fd") - before - strangers.len() <= 40);
    carry(&mut accept(&*net, (receiving, handle)), 100_000);
}

fn every_part_of_the_secret_must_be_right() {
    let net = loopback(INLINE);
    let (mut receiving, handle) = net.listen(0).unwrap();
    for (byte, why) in [
        (12, "expects no such connection"),
        (20, "another program answered"),
        (35, "another program answered"),
    ] {
        let mut wrong = handle;
        wrong[byte] ^= 1;
        let mut sending = net.connect(0, &wrong).unwrap();
        let error = join(|| sending.poll(), || receiving.poll()).err().unwrap();
        assert_mentions(&error.message, &[why]);
    }
    // What a wrong host learns by being dialled does not let it in.
    let mut thief = TcpStream::connect(loopback_port(&handle)).unwrap();
    thief.write_all(&[&handle[..3], &handle[12..20], &[0; 16 + 33]].concat()).unwrap();
    for_a_while(MOMENT, || assert!(receiving.poll().unwrap().is_none()));
    assert_eq!(thief.read_to_end(&mut Vec::new()).unwrap(), 48);
    carry(&mut accept(&*net, (receiving, handle)), 100);
}

/// A listener of the test's own, and the handle with its port in place of the true one.
fn divert(mut handle: Handle) -> (TcpListener, Handle) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    handle[41..43].copy_from_slice(&listener.local_addr().unwrap().port().to_le_bytes());
    (listener, handle)
}

/// As when one of the receiver's addresses leads to another host, which passes everything on.
fn a_handshake_that_is_relayed_opens_nothing() {
    let net = loopback(INLINE);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let (relay, diverted) = divert(handle);
    std::thread::spawn(move || {
        let near = relay.accept().unwrap().0;
        let far = TcpStream::connect(loopback_port(&handle)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &near, &mut &far));
            scope.spawn(|| std::io::copy(&mut &far, &mut &near));
        });
    });
    let mut sending = net.connect(0, &diverted).unwrap();
    let error = join(|| sending.poll(), || receiving.poll()).err().expect("the relay got in");
    assert_mentions(&error.message, &["a relay"]);
    assert!(receiving.poll().unwrap().is_none());
    carry(&mut accept(&*net, (receiving, handle)), 100);
}

/// Takes a connection from under the transport's listener, before that has seen it.
fn intercept(address: SocketAddr) -> TcpStream {
    let from = |file| {
        // SAFETY: this process runs one test, which closes nothing meanwhile.
        let file = unsafe { BorrowedFd::borrow_raw(file) };
        let socket = SockRef::from(&file);
        (socket.local_addr().ok()?.as_socket()? == address).then(|| socket.accept().ok())?
    };
    until(|| (3..64).find_map(from)).0.into()
}

/// What has arrived after `poll` has run for a while.
fn sent_during(mut stream: &TcpStream, poll: impl FnMut()) -> Vec<u8> {
    for_a_while(MOMENT, poll);
    let mut bytes = vec![0; 256];
    let count = stream.read(&mut bytes).unwrap();
    bytes[..count].to_vec()
}

fn a_handshake_that_is_replayed_opens_nothing() {
    let net = loopback(INLINE);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let address = loopback_port(&handle);
    let mut serve = || assert!(receiving.poll().unwrap().is_none(), "the replay got in");
    // Record a true handshake, and withhold its last step.
    let mut sending = net.connect(0, &handle).unwrap();
    assert!(sending.poll().unwrap().is_none());
    let (mut near, mut far) = (intercept(address), TcpStream::connect(address).unwrap());
    let greeting = sent_during(&near, || assert!(sending.poll().unwrap().is_none()));
    far.write_all(&greeting).unwrap();
    let reply = sent_during(&far, &mut serve);
    near.write_all(&reply).unwrap();
    let _sender = until(|| sending.poll().unwrap());
    let confirmation = sent_during(&near, || ());

    let mut replay = TcpStream::connect(address).unwrap();
    replay.write_all(&[greeting, confirmation].concat()).unwrap();
    for_a_while(MOMENT, serve);
    let mut sending = net.connect(0, &handle).unwrap();
    assert!(sending.poll().unwrap().is_none());
    let mut impostor = intercept(address);
    impostor.write_all(&reply).unwrap();
    let error = until(|| sending.poll().transpose()).err().expect("the old reply was believed");
    assert_mentions(&error.message, &["another program answered"]);
    carry(&mut accept(&*net, (receiving, handle)), 100);
}

fn a_sender_that_is_crowded_out_dials_again() {
    let net = loopback(INLINE);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let mut sending = net.connect(0, &handle).unwrap();
    assert!(sending.poll().unwrap().is_none());
    // As a crowded listener does.
    drop(intercept(loopback_port(&handle)));
    carry(&mut join(|| sending.poll(), || receiving.poll()).unwrap(), 100);
}

fn a_late_receiver_is_awaited() {
    let net = loopback(&[("NCCL_SOCKET_RETRY_CNT", "0")]);
    let (mut receiving, handle) = net.listen(0).unwrap();
    let mut sending = net.connect(0, &handle).unwrap();
    for_a_while(3 * MOMENT, || assert!(sending.poll().unwrap().is_none()));
    carry(&mut join(|| sending.poll(), || receiving.poll()).unwrap(), 100);
}

fn a_listener_that_has_gone_is_an_error() {
    let net = loopback(INLINE);
    let (mut other, _) = net.listen(0).unwrap();
    let (_, handle) = net.listen(0).unwrap();
    let mut sending = net.connect(0, &handle).unwrap();
    let error = join(|| sending.poll(), || other.poll()).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Remote);
    assert_mentions(&error.message, &[&loopback_port(&handle).to_string(), "no such connection"]);
}

/// Nothing is dialled, since the openings are never polled.
fn a_damaged_handle_is_refused() {
    let net = loopback(INLINE);
    let (_receiving, handle) = net.listen(0).unwrap();
    for (byte, value) in [(0, 0), (2, 1), (3, 0), (3, 65), (36, 5)] {
        let mut damaged = handle;
        damaged[byte] = value;
        assert_eq!(net.connect(0, &damaged).err().unwrap().kind, ErrorKind::InvalidArgument);
    }
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let mut damaged = handle;
        damaged[rng.usize(3..128)..].fill_with(|| [0, 4, 6, 6, rng.u8(..)][rng.usize(..5)]);
        if let Err(error) = net.connect(0, &damaged) {
            assert!(matches!(error.kind, ErrorKind::InvalidArgument | ErrorKind::InvalidUsage));
        }
    }
}

fn a_refusal_can_be_retried_until_somebody_listens() {
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    let late = PrivateSocket::tcp(any_port).unwrap();
    late.bind(&any_port.into()).unwrap();
    let address = late.local_addr().unwrap().as_socket().unwrap();
    let patience = RetryPolicy { unreachable: Duration::from_secs(60), retry_refused: true };
    let mut dial = Dial::<()>::new(&[address], patience);
    assert!(!dial.was_refused());
    let mut refused = || (dial.poll(|_, _| Ok(false)).unwrap(), dial.was_refused()).1;
    until(|| refused().then_some(()));
    late.listen(1).unwrap();
    until(|| (!refused()).then_some(()));
    assert_eq!(until(|| dial.poll(|_, _| Ok(true)).unwrap()).address, address);
}
