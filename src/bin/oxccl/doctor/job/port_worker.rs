//! The worker that drives a host's ports, so that a driver's crash loses only that host. Its stdin
//! is a socket that carries a line of JSON each way: plugins print on the other streams.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, bail};
use oxccl::tools::ports::{PairOrder, PortTester};
use oxccl_harness::launcher::Launcher;
use serde::{Deserialize, Serialize};

use crate::doctor::workers;

/// A process closes its socket a little before it can be reaped.
const REAPING_DELAY: Duration = Duration::from_millis(500);

/// Each is the call of [`PortTester`] that has its name.
#[derive(Serialize, Deserialize)]
pub enum PortRequest {
    Transports,
    Listen { transport: String, ports: Vec<String>, patience: Duration },
    Run(Vec<Option<PairOrder>>),
}

pub struct PortWorker {
    launcher: Launcher,
    socket: BufReader<UnixStream>,
}

impl PortWorker {
    pub fn start() -> Result<Self> {
        let ((ours, theirs), mut launcher) = (UnixStream::pair()?, Launcher::default());
        launcher.spawn(0, |command| {
            command.args(["doctor", "--worker=ports"]).stdin(OwnedFd::from(theirs));
            // The survey has kept what the transports say as they open.
            command.stdout(Stdio::null()).stderr(Stdio::null());
        })?;
        Ok(Self { launcher, socket: BufReader::new(ours) })
    }

    pub fn ask(&mut self, request: &PortRequest, limit: Duration) -> Result<String> {
        let mut answer = String::new();
        self.socket.get_ref().set_read_timeout(Some(limit))?;
        let sent = send(self.socket.get_ref(), request);
        if sent.is_ok() && self.socket.read_line(&mut answer).is_ok_and(|bytes| bytes > 0) {
            return Ok(answer);
        }
        match self.launcher.wait_for(0, REAPING_DELAY)? {
            Some(status) => bail!("the process that tests its ports ended with {status}"),
            None => bail!("the process that tests its ports hung for {} s", limit.as_secs()),
        }
    }
}

impl Drop for PortWorker {
    fn drop(&mut self) {
        _ = workers::kill(std::mem::take(&mut self.launcher));
    }
}

pub fn serve_ports() -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    if socket.local_addr().is_err() {
        bail!("--worker is for the command's own use");
    }
    let mut tester = PortTester::open()?;
    for line in BufReader::new(&socket).lines() {
        match serde_json::from_str(&line?)? {
            PortRequest::Transports => send(&socket, &tester.transports()),
            PortRequest::Listen { transport, ports, patience } => {
                send(&socket, &tester.listen(&transport, &ports, patience))
            }
            PortRequest::Run(orders) => send(&socket, &tester.run(&orders)),
        }?;
    }
    Ok(())
}

fn send(mut socket: &UnixStream, value: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}
