//! Two hosts, as network namespaces that are joined to nothing else.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_net::{ErrorKind, Net, Result};
use oxccl_net_socket::interfaces::Interfaces;

use crate::fixture::*;

tests![
    interfaces_are_chosen_and_ordered,
    dead_ends_that_sort_first_are_passed_over,
    a_failure_lists_what_was_tried,
    one_namespace_uses_loopback,
    a_peer_on_loopback_alone_is_not_dialled,
    each_device_is_reached_by_its_own_address,
    ipv6_alone_is_enough,
    link_local_alone_is_enough,
    ipv6_may_be_disabled,
    a_link_that_is_down_for_a_moment_resumes,
    a_link_that_is_down_for_a_minute_resumes,
];

struct Machine(File);

impl Machine {
    fn new() -> Self {
        // SAFETY: it changes only where this thread's new sockets belong.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        let machine = Self(File::open("/proc/thread-self/ns/net").unwrap());
        machine.ip("link set lo up");
        machine
    }

    fn enter(&self) {
        rustix::thread::move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }

    fn ip(&self, command: &str) {
        self.enter();
        crate::run(&["ip"].into_iter().chain(command.split(' ')).collect::<Vec<_>>()).unwrap();
    }

    fn raise(&self, name: &str, address: &str) {
        let at_once = if address.contains(':') { " nodad" } else { "" };
        self.ip(&format!("address add {address} dev {name}{at_once}"));
        self.ip(&format!("link set {name} up"));
    }

    fn cable(&self, name: &str, other: &Self, other_name: &str) {
        let there = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.ip(&format!("link add name {name} type veth peer name {other_name} netns {there}"));
    }

    /// An interface that is up, and on which nobody answers.
    fn dead_end(&self, name: &str, address: &str) -> Self {
        let void = Self::new();
        self.cable(name, &void, "void");
        void.ip("link set void up");
        self.raise(name, address);
        void
    }

    fn open(&self, variables: Variables) -> End<'_> {
        self.enter();
        End { machine: self, net: oxccl_net_socket::open(TestHost::new(variables)).unwrap() }
    }
}

struct End<'a> {
    machine: &'a Machine,
    net: Arc<dyn Net>,
}

impl End<'_> {
    fn connect(&self, to: &End, device: usize) -> Result<(Link, Link)> {
        to.machine.enter();
        let (mut receiving, handle) = to.net.listen(device)?;
        self.machine.enter();
        let mut sending = self.net.connect(0, &handle)?;
        join(|| sending.poll(), || receiving.poll())
    }

    /// Carries a message, and says over which link.
    fn link_to(&self, to: &End, device: usize) -> String {
        let mut pair = self.connect(to, device).unwrap();
        carry(&mut pair, 300_000);
        closing_error(pair)
    }
}

fn wire(a: &Machine, b: &Machine, name: &str, addresses: [&str; 2]) {
    a.cable(name, b, name);
    a.raise(name, addresses[0]);
    b.raise(name, addresses[1]);
}

fn joined(addresses: [&str; 2]) -> (Machine, Machine) {
    let (a, b) = (Machine::new(), Machine::new());
    wire(&a, &b, "eth0", addresses);
    (a, b)
}

const V4: [&str; 2] = ["10.1.0.1/24", "10.1.0.2/24"];

fn interfaces_are_chosen_and_ordered() {
    let machine = Machine::new();
    let _voids = [
        ("docker0", "172.17.0.1/16"),
        ("stray", "fe80::5/64"),
        ("eth0", "10.1.0.1/24"),
        ("eth1", "fd00::1/64"),
        ("off0", "10.2.0.1/24"),
        ("ib0", "10.3.0.1/24"),
    ]
    .map(|(name, address)| machine.dead_end(name, address));
    machine.ip("link set off0 down");
    for (names, family, expected) in [
        ("", "", "ib0 eth0 eth1 docker0 lo"),
        ("", "AF_INET", "ib0 eth0 docker0 lo"),
        ("", "AF_INET6", "eth1 lo"),
        ("lo,eth", "", "lo eth0 eth1"),
        ("^eth,lo", "", "ib0 docker0"),
        ("=stray", "", "stray"),
    ] {
        let host = TestHost::new(&[("NCCL_SOCKET_IFNAME", names), ("NCCL_SOCKET_FAMILY", family)]);
        let found = Interfaces::find(&*host).unwrap();
        let found: Vec<_> = found.usable.into_iter().map(|interface| interface.name).collect();
        assert_eq!(found.join(" "), expected, "{names:?} {family:?}");
    }
    let error = Interfaces::find(&*TestHost::new(&[("NCCL_SOCKET_IFNAME", "off0")])).unwrap_err();
    assert_mentions(&error.message, &["10.2.0.1 (down)"]);
}

fn dead_ends_that_sort_first_are_passed_over() {
    let (a, b) = (Machine::new(), Machine::new());
    let _voids = [
        a.dead_end("bridge0", "172.17.0.1/16"),
        b.dead_end("bridge0", "172.17.0.1/16"),
        a.dead_end("dead0", "10.9.0.1/24"),
        b.dead_end("dead0", "10.9.0.2/24"),
        b.dead_end("dead1", "10.8.0.2/24"),
        b.dead_end("dead2", "fe80::2/64"),
    ];
    wire(&a, &b, "eth0", V4);
    let (a, b) = (a.open(THREADED), b.open(THREADED));
    let began = Instant::now();
    assert_mentions(&a.link_to(&b, 0), &["on eth0 from 10.1.0.1:", "to 10.1.0.2:"]);
    // The kernel takes 3 s to give up on a neighbour.
    assert!(began.elapsed() < Duration::from_millis(2500));
    assert_mentions(&b.link_to(&a, 0), &["on eth0 from 10.1.0.2:"]);
}

fn a_failure_lists_what_was_tried() {
    let (a, b) = (Machine::new(), Machine::new());
    let _voids = [
        a.dead_end("docker0", "172.17.0.1/16"),
        b.dead_end("docker0", "172.17.0.1/16"),
        a.dead_end("eth0", V4[0]),
        b.dead_end("eth0", V4[1]),
        b.dead_end("eth1", "10.8.0.2/24"),
    ];
    let error = a.open(&[("NCCL_SOCKET_RETRY_CNT", "3")]).connect(&b.open(&[]), 0).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Remote);
    let fates = ["10.1.0.2:", "no answer", "10.8.0.2:", "unreachable", "172.17.0.1:", "refused"];
    assert_mentions(&error.message, &fates);
    assert!(!error.message.contains("127.0.0.1"));
}

fn one_namespace_uses_loopback() {
    let (a, _b) = joined(V4);
    for (variable, link) in [
        (("NCCL_SOCKET_IFNAME", ""), "on lo from 127.0.0.1:"),
        (("NCCL_SOCKET_IFNAME", "eth0"), "on lo from 127.0.0.1:"),
        (("NCCL_SOCKET_FAMILY", "AF_INET6"), "on lo from [::1]:"),
    ] {
        assert_mentions(&a.open(&[variable]).link_to(&a.open(&[variable]), 0), &[link]);
    }
}

fn a_peer_on_loopback_alone_is_not_dialled() {
    let (a, b) = joined(V4);
    let error = a.open(&[]).connect(&b.open(&[("NCCL_SOCKET_IFNAME", "lo")]), 0).err().unwrap();
    assert_mentions(&error.message, &["listens only on [127.0.0.1:", "NCCL_SOCKET_IFNAME"]);
}

fn each_device_is_reached_by_its_own_address() {
    let (a, b) = joined(V4);
    wire(&a, &b, "eth1", ["10.2.0.1/24", "10.2.0.2/24"]);
    let (a, b) = (a.open(&[]), b.open(&[]));
    assert_eq!(b.net.devices().len(), 2);
    for (index, device) in b.net.devices().iter().enumerate() {
        assert_mentions(&a.link_to(&b, index), &[&format!("on {} ", device.name)]);
    }
}

fn ipv6_alone_is_enough() {
    let (a, b) = joined(["fd00::1/64", "fd00::2/64"]);
    assert_mentions(&a.open(&[]).link_to(&b.open(THREADED), 0), &["on eth0", "to [fd00::2]:"]);
}

fn link_local_alone_is_enough() {
    let (a, b) = (Machine::new(), Machine::new());
    let _void = a.dead_end("dead0", "fe80::9/64");
    wire(&a, &b, "eth0", ["fe80::1/64", "fe80::2/64"]);
    assert_mentions(&a.open(&[]).link_to(&b.open(&[]), 0), &["on eth0", "to [fe80::"]);
}

fn ipv6_may_be_disabled() {
    let (a, b) = (Machine::new(), Machine::new());
    let _void = b.dead_end("dead0", "fd00::2/64");
    wire(&a, &b, "eth0", V4);
    a.enter();
    std::fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1").unwrap();
    let error = Interfaces::find(&*TestHost::new(&[("NCCL_SOCKET_FAMILY", "AF_INET6")]));
    assert_mentions(&error.unwrap_err().message, &["NCCL_SOCKET_FAMILY=AF_INET6"]);
    assert_mentions(&a.open(&[]).link_to(&b.open(&[]), 0), &["to 10.1.0.2:"]);
}

/// Both a message and a new connection begin while the link is down.
fn outage(time: Duration) {
    let (a, b) = joined(V4);
    let (near, far) = (a.open(&[]), b.open(&[]));
    let mut pair = near.connect(&far, 0).unwrap();
    b.enter();
    let (mut receiving, handle) = far.net.listen(0).unwrap();
    a.ip("link set eth0 down");
    let mut sending = near.net.connect(0, &handle).unwrap();
    let send = Posted::new(&mut pair.0, pattern(3, 16 << 20));
    let receive = Posted::new(&mut pair.1, vec![0; 16 << 20]);
    for_a_while(time, || {
        assert_eq!((send.test(&mut pair.0), receive.test(&mut pair.1)), (Ok(None), Ok(None)));
        assert!(sending.poll().unwrap().is_none() && receiving.poll().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(3));
    });
    a.ip("link set eth0 up");
    carry(&mut join(|| sending.poll(), || receiving.poll()).unwrap(), 100);
    finish(&mut pair, send, receive);
}

fn a_link_that_is_down_for_a_moment_resumes() {
    outage(Duration::from_secs(2));
}

fn a_link_that_is_down_for_a_minute_resumes() {
    outage(Duration::from_secs(60));
}
