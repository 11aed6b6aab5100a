//! The thread that reads the devices' events and the side channels.
//!
//! A receiver with nothing left to test must still answer for a failed rail, and new queue pairs
//! should not be made on the thread that moves data.

#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use oxccl_net::{Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix_futex_sync::Mutex;

use super::route;
use super::wire::VerbsWire;
use crate::fabric::Fabric;
use crate::protocol::{End, Note};

const CALM: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const RESTLESS: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Empty once the connection has been dropped.
pub type SharedEnd = Mutex<Option<End<VerbsWire>>>;

struct Charge {
    fabric: Arc<Fabric>,
    ends: Mutex<Vec<Weak<SharedEnd>>>,
    stop: OwnedFd,
}

pub struct Keeper {
    charge: Arc<Charge>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start(fabric: Arc<Fabric>) -> Result<Arc<Self>> {
        let start = || -> std::io::Result<_> {
            let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
            let charge = Arc::new(Charge { fabric, ends: Mutex::default(), stop });
            let shared = charge.clone();
            let thread = oxccl_net::spawn("ib", move || shared.run())?;
            Ok(Arc::new(Self { charge, thread: Some(thread) }))
        };
        start().map_err(|error| {
            let text = format!("cannot start the IB thread: {error}; check ulimit -n and -u");
            Error::new(ErrorKind::System, text)
        })
    }

    pub fn fabric(&self) -> &Arc<Fabric> {
        &self.charge.fabric
    }

    pub fn adopt(&self, end: &Arc<SharedEnd>) {
        self.charge.ends.lock().push(Arc::downgrade(end));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if rustix::io::write(&self.charge.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Charge {
    fn run(&self) {
        let mut ports: Vec<_> = self.fabric.ports.iter().collect();
        let mut pause = CALM;
        loop {
            let devices = ports.iter().map(|port| PollFd::new(&*port.device, PollFlags::IN));
            let mut files: Vec<_> =
                devices.chain([PollFd::new(&self.stop, PollFlags::IN)]).collect();
            // An interrupted wait is only a short one.
            let _ = poll(&mut files, Some(&pause));
            if !files[ports.len()].revents().is_empty() {
                return;
            }
            let mut ready = files.iter().map(PollFd::revents);
            ports.retain(|port| {
                let ready = ready.next().unwrap_or(PollFlags::empty());
                if !ready.is_empty() {
                    self.fabric.collect_events(port);
                }
                // A device that was removed would end every wait at once.
                ready.difference(PollFlags::IN).is_empty()
            });
            pause = if self.tend_all() { RESTLESS } else { CALM };
        }
    }

    /// Says whether any end is restless.
    fn tend_all(&self) -> bool {
        let mut ends = Vec::new();
        self.ends.lock().retain(|end| end.upgrade().map(|end| ends.push(end)).is_some());
        let rehearse = |port, peer: &[u8]| route::rehearse(&self.fabric, port, peer);
        ends.iter().filter(|end| tend(end, rehearse)).count() > 0
    }
}

/// Says whether the end is restless. Before a port is connected to a peer's address, `prepare`
/// gets both, with the end unlocked. Only one thread at a time may tend an end.
pub fn tend(shared: &SharedEnd, prepare: impl Fn(usize, &[u8])) -> bool {
    while let Some((note, port)) = next_note(shared) {
        if let (Some((_, peer)), Some(port)) = (note.address(), port) {
            prepare(port, peer);
        }
        if let Some(end) = &mut *shared.lock() {
            end.read(note, end.wire.fabric.born.elapsed());
        }
    }
    let Some(end) = &mut *shared.lock() else { return false };
    for (rail, cause) in end.wire.port_faults() {
        end.suspect(rail, cause);
    }
    end.tick(end.wire.fabric.born.elapsed());
    end.is_restless()
}

/// With the port that it is about, if it has an address.
fn next_note(shared: &SharedEnd) -> Option<(Note, Option<usize>)> {
    let mut end = shared.lock();
    let end = end.as_mut()?;
    let note: Note = end.wire.side.as_mut()?.receive().unwrap_or_else(|error| {
        end.wire.side = None;
        end.lose_side_channel(error.message);
        None
    })?;
    let port = note.address().and_then(|(rail, _)| end.wire.port_of(rail));
    Some((note, port))
}
