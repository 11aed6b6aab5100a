//! The thread that reads the devices' events and the side channels.
//!
//! A receiver with nothing left to test must still report what arrived on a failed rail, and new
//! queue pairs should not be made on the thread that moves data.

#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use oxccl_net::{Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix_futex_sync::Mutex;

use super::io::VerbsIo;
use super::qp_setup;
use crate::fabric::Fabric;
use crate::protocol::{ControlMessage, End};

const IDLE_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const RECOVERY_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Empty once the connection has been dropped.
pub type SharedEnd = Mutex<Option<End<VerbsIo>>>;

struct EventLoop {
    fabric: Arc<Fabric>,
    ends: Mutex<Vec<Weak<SharedEnd>>>,
    stop: OwnedFd,
}

pub struct EventThread {
    event_loop: Arc<EventLoop>,
    thread: Option<JoinHandle<()>>,
}

impl EventThread {
    pub fn start(fabric: Arc<Fabric>) -> Result<Arc<Self>> {
        let start = || -> std::io::Result<_> {
            let stop = oxccl_net::open_descriptor(|| eventfd(0, EventfdFlags::CLOEXEC))?;
            let event_loop = Arc::new(EventLoop { fabric, ends: Mutex::default(), stop });
            let shared = event_loop.clone();
            let thread = oxccl_net::spawn("ib", move || shared.run())?;
            Ok(Arc::new(Self { event_loop, thread: Some(thread) }))
        };
        start().map_err(|error| {
            let text = format!("cannot start the IB thread: {error}; check ulimit -n and -u");
            Error::new(ErrorKind::System, text)
        })
    }

    pub fn fabric(&self) -> &Arc<Fabric> {
        &self.event_loop.fabric
    }

    pub fn adopt(&self, end: &Arc<SharedEnd>) {
        self.event_loop.ends.lock().push(Arc::downgrade(end));
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        if rustix::io::write(&self.event_loop.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

impl EventLoop {
    fn run(&self) {
        let mut ports: Vec<_> = self.fabric.ports.iter().collect();
        let mut pause = IDLE_PERIOD;
        loop {
            let devices = ports.iter().map(|port| PollFd::new(&*port.device, PollFlags::IN));
            let mut files: Vec<_> =
                devices.chain([PollFd::new(&self.stop, PollFlags::IN)]).collect();
            // An interrupted wait does no harm: the loop just runs early.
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
            pause = if self.service_all() { RECOVERY_PERIOD } else { IDLE_PERIOD };
        }
    }

    /// Returns whether any end is recovering.
    fn service_all(&self) -> bool {
        let mut ends = Vec::new();
        self.ends.lock().retain(|end| end.upgrade().map(|end| ends.push(end)).is_some());
        let resolve_neighbour =
            |port, peer: &[u8]| qp_setup::resolve_neighbour(&self.fabric, port, peer);
        ends.iter().filter(|end| service(end, resolve_neighbour)).count() > 0
    }
}

/// Handles an end's control messages, port faults and deadlines, and returns whether it is
/// recovering. Before a port is connected to a peer's address, `prepare` gets both, with the end
/// unlocked. Only one thread at a time may service an end.
pub fn service(shared: &SharedEnd, prepare: impl Fn(usize, &[u8])) -> bool {
    while let Some((control, port)) = next_control(shared) {
        if let (Some((_, peer)), Some(port)) = (control.address(), port) {
            prepare(port, peer);
        }
        if let Some(end) = &mut *shared.lock() {
            end.read(control, end.io.fabric.opened_at.elapsed());
        }
    }
    let Some(end) = &mut *shared.lock() else { return false };
    for (rail, cause) in end.io.port_faults() {
        end.suspect(rail, cause);
    }
    end.tick(end.io.fabric.opened_at.elapsed());
    end.is_recovering()
}

/// The next control message, and the port that it asks to connect, if any.
fn next_control(shared: &SharedEnd) -> Option<(ControlMessage, Option<usize>)> {
    let mut end = shared.lock();
    let end = end.as_mut()?;
    let control: ControlMessage = end.io.side.as_mut()?.receive().unwrap_or_else(|error| {
        end.io.side = None;
        end.lose_side_channel(error.message);
        None
    })?;
    let port = control.address().and_then(|(rail, _)| end.io.port_of(rail));
    Some((control, port))
}
