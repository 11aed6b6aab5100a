//! Runs one round's tests, each on a thread of its own. A thread that a driver holds up is left
//! behind, so it costs the round no more than a port that is silent.

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::endpoint::{
    Endpoint, ListeningEndpoint, PairTiming, PortHandle, PortResult, in_words, no_answer,
};
use super::inventory::{self, OpenPort, PortInfo, TransportPorts};
use crate::os;
use crate::settings::Settings;

/// Lets a thread that ran out of time give its own cause.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PairOrder {
    pub peer: PortHandle,
    /// True for one end of a pair.
    pub sends_first: bool,
    pub timing: PairTiming,
}

/// The thread keeps its connections until this is dropped, so that no peer sees them close early.
struct TestThread {
    handle: Receiver<PortResult<PortHandle>>,
    orders: Sender<PairOrder>,
    /// Has a value once the first connection has opened or failed.
    contact: Receiver<()>,
    outcome: Receiver<PortResult<f64>>,
}

pub struct PortTester {
    transports: Vec<(String, Vec<OpenPort>)>,
    threads: Vec<PortResult<TestThread>>,
}

impl PortTester {
    pub fn open() -> crate::error::Result<Self> {
        let settings = Settings::read()?;
        Ok(Self { transports: inventory::open_all(&settings), threads: Vec::new() })
    }

    /// In order of preference.
    pub fn transports(&self) -> Vec<TransportPorts> {
        let info = |port: &OpenPort| PortInfo {
            name: port.name.clone(),
            megabits: port.megabits,
            unusable: port.endpoint.as_ref().err().cloned(),
        };
        let all = self.transports.iter().map(|(name, ports)| TransportPorts {
            name: name.clone(),
            ports: ports.iter().map(info).collect(),
        });
        all.collect()
    }

    /// Ends the last round, and begins a test on each of the ports.
    pub fn listen(
        &mut self,
        transport: &str,
        ports: &[String],
        patience: Duration,
    ) -> Vec<Result<PortHandle, String>> {
        self.threads.clear();
        let own = self.transports.iter().filter(|(name, _)| name == transport);
        let own = own.flat_map(|(_, ports)| ports);
        let find =
            |name: &String| own.clone().find(|port| port.name == *name).ok_or("no such port");
        self.threads = ports.iter().map(|name| TestThread::start(find(name)?)).collect();
        let start = Instant::now();
        let handle = |thread: &PortResult<TestThread>| {
            let handle = thread.as_ref()?.handle.recv_timeout(left(start, patience));
            handle.map_err(|_| format!("its driver gave {}", no_answer(patience)))?
        };
        self.threads.iter().map(handle).collect()
    }

    /// Runs the tests that [`Self::listen`] began, but those with no order. Gives the rate at which
    /// each port received, in Gb/s.
    pub fn run(&mut self, orders: &[Option<PairOrder>]) -> Vec<Result<f64, String>> {
        let start = Instant::now();
        let order = |(thread, order): (&PortResult<TestThread>, &Option<PairOrder>)| {
            let order = order.as_ref().ok_or("its peer cannot listen")?;
            thread.as_ref()?.orders.send(order.clone()).map_err(in_words)?;
            Ok(order.timing)
        };
        let timings: Vec<PortResult<_>> = self.threads.iter().zip(orders).map(order).collect();
        let finish = |(thread, timing): (&PortResult<TestThread>, PortResult<PairTiming>)| {
            let (thread, timing) = (thread.as_ref()?, timing?);
            let contact = thread.contact.recv_timeout(left(start, timing.first_contact + GRACE));
            contact.map_err(|_| no_answer(timing.first_contact))?;
            let outcome = thread.outcome.recv_timeout(left(start, timing.longest()));
            outcome.map_err(|_| "it connected, and then hung")?
        };
        self.threads.iter().zip(timings).map(finish).collect()
    }
}

fn left(start: Instant, limit: Duration) -> Duration {
    limit.saturating_sub(start.elapsed())
}

impl TestThread {
    fn start(port: &OpenPort) -> PortResult<Self> {
        let (endpoint, pci_path) = (port.endpoint.clone()?, port.pci_path.clone());
        let ((listens, handle), (orders, inbox)) = (mpsc::channel(), mpsc::channel());
        let ((contacted, contact), (ended, outcome)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            pci_path.as_deref().and_then(move_near);
            let (listener, own) = match endpoint.listen() {
                Ok(listening) => listening,
                Err(cause) => return drop(listens.send(Err(cause))),
            };
            _ = listens.send(Ok(own));
            let Ok(order) = inbox.recv() else { return };
            let finish = |rate| {
                _ = ended.send(Ok(rate));
                _ = inbox.recv();
            };
            if let Err(cause) = test(&*endpoint, listener, &order, &contacted, finish) {
                _ = (contacted.send(()), ended.send(Err(cause)));
            }
        };
        os::spawn("port-test", work).map_err(in_words)?;
        Ok(Self { handle, orders, contact, outcome })
    }
}

/// One direction and then the other. The connections close when `finish` returns.
fn test(
    endpoint: &dyn Endpoint,
    mut listener: Box<dyn ListeningEndpoint>,
    order: &PairOrder,
    contacted: &Sender<()>,
    finish: impl FnOnce(f64),
) -> PortResult<()> {
    let (timing, first) = (order.timing, order.sends_first);
    let (mut streams, mut gigabits) = (Vec::new(), 0.0);
    for (sends, patience) in [(first, timing.first_contact), (!first, timing.patience)] {
        let mut stream = match sends {
            true => endpoint.connect(&order.peer, patience)?,
            false => listener.accept(patience)?,
        };
        // A thread that was left behind must not disturb a later round.
        contacted.send(()).map_err(in_words)?;
        let start = Instant::now();
        match sends {
            true => stream.send(timing)?,
            false => {
                gigabits = stream.receive(timing)? as f64 * 8e-9 / start.elapsed().as_secs_f64()
            }
        }
        streams.push(stream);
    }
    finish(gigabits);
    Ok(())
}

/// So that the thread's buffers are on the port's NUMA node, and its rate does not follow chance.
fn move_near(pci_path: &Path) -> Option<()> {
    let (list, mut cpus) =
        (fs::read_to_string(pci_path.join("local_cpulist")).ok()?, CpuSet::new());
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last = last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        (first.parse().ok()?..=last).for_each(|cpu| cpus.set(cpu));
    }
    sched_setaffinity(None, &cpus).ok()
}
