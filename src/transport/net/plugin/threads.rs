//! Makes one communicator's plugin connections on threads of its own.
//!
//! Plugins expect that, since NCCL has a thread for each communicator: aws-ofi-nccl keeps an
//! endpoint for each thread, and breaks it when a connection is closed with receives posted. And a
//! plugin's connect or accept can then wait for the peer without holding up links or an abort.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use oxccl_net::{Connection, Error, ErrorKind, Handle, Net, Opening, Properties, Result};
use rustix_futex_sync::Mutex;

use crate::transport::net::affinity::Affinity;

/// How long the connector waits for a call before it moves on. A call that is only slow must not
/// bring a second thread: aws-ofi-nccl would make a second endpoint, and over some providers an
/// idle one holds up its peer's receives.
const FIRST_TIMEOUT: Duration = Duration::from_secs(4);
/// The same once a call has overrun. This halves each time.
const LATER_TIMEOUT: Duration = Duration::from_millis(512);

struct Worker {
    calls: Sender<Box<dyn FnOnce() + Send>>,
    busy: Arc<AtomicBool>,
}

/// There is one worker, unless calls block. Each ends once this is dropped and its call returns.
#[derive(Default)]
struct PluginThreads {
    affinity: Affinity,
    workers: Mutex<Vec<Worker>>,
    overruns: AtomicU32,
}

impl PluginThreads {
    fn start<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Receiver<T>> {
        let mut workers = self.workers.lock();
        let claim = |worker: &Worker| !worker.busy.swap(true, Ordering::Acquire);
        let index = workers.iter().position(claim).unwrap_or(workers.len());
        if index == workers.len() {
            let (calls, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
            self.affinity
                .spawn("plugin", move || queue.iter().for_each(|call| call()))
                .map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
            workers.push(Worker { calls, busy: Arc::new(true.into()) });
        }
        let (busy, (reply, answer)) = (Arc::clone(&workers[index].busy), mpsc::channel());
        let call = move || {
            let outcome = call();
            busy.store(false, Ordering::Release);
            let _ = reply.send(outcome);
        };
        workers[index].calls.send(Box::new(call)).map_err(|_| lost())?;
        Ok(answer)
    }

    fn timeout(&self) -> Duration {
        match self.overruns.load(Ordering::Relaxed) {
            0 => FIRST_TIMEOUT,
            overruns => LATER_TIMEOUT / (1 << overruns.min(9)),
        }
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Internal, "a net plugin's thread has ended")
}

struct ThreadedNet {
    net: Arc<dyn Net>,
    threads: Arc<PluginThreads>,
}

/// `net`, with threads of its own. None starts until it is needed.
pub(super) fn wrap(net: Arc<dyn Net>, affinity: Affinity) -> Arc<dyn Net> {
    let threads = Arc::new(PluginThreads { affinity, ..PluginThreads::default() });
    Arc::new(ThreadedNet { net, threads })
}

impl ThreadedNet {
    fn adopt(&self, opening: Box<dyn Opening>) -> Box<dyn Opening> {
        Box::new(ThreadedOpening { threads: self.threads.clone(), idle: Some(opening), call: None })
    }
}

impl Net for ThreadedNet {
    fn name(&self) -> &str {
        self.net.name()
    }

    fn devices(&self) -> &[Properties] {
        self.net.devices()
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        let net = Arc::clone(&self.net);
        let answer = self.threads.start(move || net.listen(device))?;
        let (opening, handle) = answer.recv().map_err(|_| lost())??;
        Ok((self.adopt(opening), handle))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        // This does not reach the plugin until it is polled.
        Ok(self.adopt(self.net.connect(device, handle)?))
    }

    fn with_traffic_class(&self, class: u8) -> Result<Option<Arc<dyn Net>>> {
        let net = self.net.with_traffic_class(class)?;
        Ok(net.map(|net| Arc::new(Self { net, threads: self.threads.clone() }) as Arc<dyn Net>))
    }
}

type Polled = Result<Option<Box<dyn Connection>>>;

struct ThreadedOpening {
    threads: Arc<PluginThreads>,
    /// The opening is here, or with the worker of the call in progress.
    idle: Option<Box<dyn Opening>>,
    call: Option<Receiver<(Polled, Box<dyn Opening>)>>,
}

impl Opening for ThreadedOpening {
    fn poll(&mut self) -> Polled {
        let mut timeout = Duration::ZERO;
        if let Some(mut opening) = self.idle.take() {
            self.call = Some(self.threads.start(move || (opening.poll(), opening))?);
            timeout = self.threads.timeout();
        }
        match self.call.as_ref().ok_or_else(lost)?.recv_timeout(timeout) {
            Ok((polled, opening)) => {
                self.idle = Some(opening);
                polled
            }
            Err(RecvTimeoutError::Timeout) => {
                self.threads.overruns.fetch_add((!timeout.is_zero()).into(), Ordering::Relaxed);
                Ok(None)
            }
            Err(RecvTimeoutError::Disconnected) => Err(lost()),
        }
    }
}
