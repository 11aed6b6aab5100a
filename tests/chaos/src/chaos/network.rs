//! Two new network namespaces, joined by a switch that is their only link to anything.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

pub const INTERFACE: &str = "test0";

const SWITCH: usize = 2;

/// The namespaces of both sides, and that of the switch between them.
pub struct Network([File; 3]);

impl Network {
    pub fn new() -> Result<Self> {
        let network = Self([namespace()?, namespace()?, namespace()?]);
        let mut switch = String::from("link add switch up type bridge");
        for side in 0..2 {
            let path = format!("/proc/{}/fd/{}", process::id(), network.0[side].as_raw_fd());
            let other_end = format!("peer name {INTERFACE} netns {path}");
            switch += &format!("\nlink add port{side} up master switch type veth {other_end}");
        }
        network.ip(SWITCH, &switch)?;
        for side in 0..2 {
            let address = format!("address add 192.0.2.{}/24 dev {INTERFACE}", side + 1);
            network.ip(side, &format!("{address}\nlink set lo up\nlink set {INTERFACE} up"))?;
        }
        Ok(network)
    }

    /// Packets vanish, and neither side's interface shows it.
    pub fn cut(&self) -> Result<()> {
        self.ip(SWITCH, "link set port1 nomaster")
    }

    pub fn reconnect(&self) -> Result<()> {
        self.ip(SWITCH, "link set port1 master switch")
    }

    pub fn put_on_side(&self, side: usize, command: &mut Command) {
        let namespace = self.0[side].as_raw_fd();
        // SAFETY: the closure makes one system call and allocates nothing, as it must after a fork.
        unsafe { command.pre_exec(move || check(libc::setns(namespace, libc::CLONE_NEWNET))) };
    }

    fn ip(&self, side: usize, lines: &str) -> Result<()> {
        let mut command = Command::new("ip");
        self.put_on_side(side, command.args(["-batch", "-"]).stdin(Stdio::piped()));
        let mut ip = command.spawn().context("cannot run ip; install iproute2")?;
        writeln!(ip.stdin.take().context("no pipe")?, "{lines}")?;
        ensure!(ip.wait()?.success(), "ip failed at: {lines}");
        Ok(())
    }
}

fn namespace() -> Result<File> {
    let make = || {
        // SAFETY: it moves this thread alone, which ends at once.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
        File::open("/proc/thread-self/ns/net")
    };
    let made = thread::spawn(make).join().expect("it does not panic");
    made.context("cannot make a network namespace; run this under `unshare --map-root-user`")
}

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
