//! Two new network namespaces, and the cable that is their only link to anything.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

pub const INTERFACE: &str = "cable";

const SWITCH: usize = 2;

/// The namespaces of both sides, and that of the switch between them.
pub struct Cable([File; 3]);

impl Cable {
    pub fn lay() -> Result<Self> {
        let cable = Self([namespace()?, namespace()?, namespace()?]);
        let mut switch = String::from("link add switch up type bridge");
        for side in 0..2 {
            let path = format!("/proc/{}/fd/{}", process::id(), cable.0[side].as_raw_fd());
            let far_end = format!("peer name {INTERFACE} netns {path}");
            switch += &format!("\nlink add port{side} up master switch type veth {far_end}");
        }
        cable.ip(SWITCH, &switch)?;
        for side in 0..2 {
            let address = format!("address add 192.0.2.{}/24 dev {INTERFACE}", side + 1);
            cable.ip(side, &format!("{address}\nlink set lo up\nlink set {INTERFACE} up"))?;
        }
        Ok(cable)
    }

    /// Packets vanish, and neither side's interface shows it.
    pub fn cut(&self) -> Result<()> {
        self.ip(SWITCH, "link set port1 nomaster")
    }

    pub fn mend(&self) -> Result<()> {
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
