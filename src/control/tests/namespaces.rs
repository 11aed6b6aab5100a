//! Hosts made of namespaces, and the processes that run on them. Needs iproute2 and util-linux.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::test_rank::PREFIX;

/// For what must happen, on a machine that may be heavily loaded.
const PATIENCE: Duration = Duration::from_secs(60);

pub type Variables<'a> = &'a [(&'a str, &'a str)];

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

struct ChildGuard(Child);

impl ChildGuard {
    fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(command.spawn().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}")))
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A host name and a network namespace, with no way out. An idle process holds them.
pub struct Host(ChildGuard);

impl Host {
    /// Even loopback is down.
    pub fn bare(name: &str) -> Self {
        let mut unshare = Command::new("unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        Self::hold(unshare.arg("--net"), name)
    }

    pub fn new(name: &str) -> Self {
        let host = Self::bare(name);
        host.run("ip link set lo up");
        host
    }

    /// Another host name in this network namespace, which is therefore reached by TCP on loopback.
    pub fn alias(&self, name: &str) -> Self {
        Self::hold(&mut self.command("unshare"), name)
    }

    /// Another host, with a cable from `wire` here to `wire` there. Neither has an address yet.
    pub fn neighbour(&self, name: &str) -> Self {
        let other = Self::hold(self.command("unshare").arg("--net"), name);
        self.run(&format!("ip link add name wire type veth peer name wire netns {}", other.pid()));
        for host in [self, &other] {
            host.run("ip link set lo up; ip link set wire addrgenmode none; ip link set wire up");
        }
        other
    }

    /// Two hosts whose cable has these addresses.
    pub fn pair(addresses: [&str; 2]) -> [Self; 2] {
        let first = Self::new("ash");
        let second = first.neighbour("birch");
        first.address("wire", addresses[0]);
        second.address("wire", addresses[1]);
        [first, second]
    }

    pub fn address(&self, interface: &str, address: &str) {
        let flag = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!("ip address add {address} dev {interface} {flag}"));
        // Until the kernel has noticed the carrier, the interface does not count as running.
        let is_up = format!("ip link show {interface} | grep -q 'state UP'");
        eventually("a link came up", || self.shell(&is_up));
    }

    /// An interface that leads nowhere.
    pub fn dead_end(&self, name: &str, address: &str) {
        self.run(&format!("ip link add name {name} type veth peer name {name}-end"));
        self.run(&format!("ip link set {name} up; ip link set {name}-end up"));
        self.address(name, address);
    }

    fn hold(unshare: &mut Command, name: &str) -> Self {
        let script = format!("hostname {name} && echo && exec cat");
        let mut holder = ChildGuard::start(unshare.args(["--uts", "sh", "-c", &script]));
        let ready = holder.0.stdout.as_mut().unwrap().read_exact(&mut [0]);
        ready.expect("these tests need root, or user namespaces");
        Self(holder)
    }

    fn pid(&self) -> u32 {
        self.0.0.id()
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut nsenter = Command::new("nsenter");
        if !rustix::process::geteuid().is_root() {
            nsenter.args(["--user", "--preserve-credentials"]);
        }
        nsenter.args(["--net", "--uts", "--target", &self.pid().to_string()]).arg(program);
        nsenter.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        nsenter
    }

    pub fn shell(&self, script: &str) -> bool {
        self.command("sh").args(["-ec", script]).status().unwrap().success()
    }

    pub fn run(&self, script: &str) {
        assert!(self.shell(script), "failed: {script}");
    }

    pub fn process(&self, variables: Variables) -> TestRank {
        let mut command = self.command(std::env::current_exe().unwrap());
        command.args(["--exact", "control::tests::test_rank::main", "--ignored", "--nocapture"]);
        command.env(super::test_rank::MARKER, "1").envs(variables.iter().copied());
        let mut process = ChildGuard::start(command.stderr(Stdio::piped()));
        let ((said, answers), (printed, warnings)) = (channel(), channel());
        relay(process.0.stdout.take().unwrap(), PREFIX, said);
        relay(process.0.stderr.take().unwrap(), "", printed);
        TestRank { process, answers, warnings }
    }
}

fn relay(output: impl Read + Send + 'static, prefix: &'static str, lines: Sender<String>) {
    std::thread::spawn(move || {
        for line in BufReader::new(output).lines().map_while(Result::ok) {
            if let Some((_, rest)) = line.split_once(prefix).filter(|_| !line.is_empty()) {
                let _ = lines.send(rest.into());
            }
        }
    });
}

pub struct TestRank {
    process: ChildGuard,
    answers: Receiver<String>,
    warnings: Receiver<String>,
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

impl TestRank {
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn tell(&self, command: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        match self.answers.recv_timeout(PATIENCE) {
            Ok(answer) => answer,
            Err(cause) => {
                panic!("{cause}; stderr: {:#?}", Vec::from_iter(self.warnings.try_iter().take(9)))
            }
        }
    }

    #[track_caller]
    pub fn ask(&self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    #[track_caller]
    pub fn expect(&self, answer: &str) {
        assert_eq!(self.answer(), answer);
    }

    #[track_caller]
    pub fn expect_nothing_for(&self, time: Duration) {
        assert_eq!(self.answers.recv_timeout(time).ok(), None);
    }

    /// Passes over the lines on stderr that lack `part`.
    #[track_caller]
    pub fn warning(&self, part: &str) -> String {
        let began = Instant::now();
        let lines = std::iter::from_fn(|| {
            self.warnings.recv_timeout(PATIENCE.saturating_sub(began.elapsed())).ok()
        });
        let mut others = Vec::new();
        let found = lines.inspect(|line| others.push(line.clone())).find(|it| it.contains(part));
        found.unwrap_or_else(|| panic!("no warning has {part:?}: {others:#?}"))
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// How often the process's threads have gone to sleep or been preempted.
    pub fn activity(&self) -> Vec<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let status = tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("status")));
        let status: String = status.flatten().collect();
        status.lines().filter(|line| line.contains("ctxt_switches")).map(String::from).collect()
    }
}

/// Runs init with the processes as ranks in this order, and opens their endpoints.
#[track_caller]
pub fn init_all(id: &str, ranks: &[TestRank]) {
    for (rank, process) in ranks.iter().enumerate() {
        process.tell(&format!("init {id} {rank} {}", ranks.len()));
    }
    ranks.iter().for_each(|process| process.expect("ready"));
}

/// One rank on each of `hosts`.
#[track_caller]
pub fn start<const RANKS: usize>(hosts: [&Host; RANKS], variables: Variables) -> [TestRank; RANKS] {
    let ranks = hosts.map(|host| host.process(variables));
    init_all(&ranks[0].ask("id"), &ranks);
    ranks
}
