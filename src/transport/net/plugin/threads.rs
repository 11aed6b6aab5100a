//! Makes one communicator's plugin connections on threads of its own.
//!
//! Plugins expect that, since NCCL has a thread for each communicator: aws-ofi-nccl keeps an
//! endpoint for each thread, and breaks it when a connection is closed with receives posted. It also
//! lets a plugin's connect or accept wait for the peer, without holding up other links or an abort.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use oxccl_net::{Connection, Error, ErrorKind, Handle, Net, Opening, Properties, Result};
use rustix_futex_sync::Mutex;

use crate::device::Device;
use crate::os;

/// How long a call may take before it is left to itself. This halves each time that one is.
const FIRST_PATIENCE: Duration = Duration::from_millis(512);

struct Worker {
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    busy: Arc<AtomicBool>,
}

/// There is one worker, unless calls block. Each ends when the crew and its job have gone.
#[derive(Default)]
struct PluginThreads {
    /// Plugins allocate on their thread's current GPU.
    device: Option<Arc<dyn Device>>,
    workers: Mutex<Vec<Worker>>,
    overruns: AtomicU32,
}

impl PluginThreads {
    fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Receiver<T>> {
        let mut workers = self.workers.lock();
        let hire = |worker: &Worker| !worker.busy.swap(true, Ordering::Acquire);
        let index = workers.iter().position(hire).unwrap_or(workers.len());
        if index == workers.len() {
            let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
            let device = self.device.clone();
            let mut work = move || queue.iter().for_each(|job| job());
            let bound = move || match device {
                Some(device) => device.bind_thread(&mut work),
                None => work(),
            };
            os::spawn("plugin", bound)
                .map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
            workers.push(Worker { jobs, busy: Arc::new(true.into()) });
        }
        let (busy, (reply, answer)) = (Arc::clone(&workers[index].busy), mpsc::channel());
        let job = move || {
            let outcome = job();
            busy.store(false, Ordering::Release);
            let _ = reply.send(outcome);
        };
        workers[index].jobs.send(Box::new(job)).map_err(|_| lost())?;
        Ok(answer)
    }

    fn patience(&self) -> Duration {
        FIRST_PATIENCE / (1 << self.overruns.load(Ordering::Relaxed).min(9))
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Internal, "a net plugin's thread has ended")
}

struct Staffed {
    net: Arc<dyn Net>,
    crew: Arc<PluginThreads>,
}

/// `net`, with a new crew. No thread starts until one is needed.
pub(super) fn staff(net: Arc<dyn Net>, device: Option<Arc<dyn Device>>) -> Arc<dyn Net> {
    Arc::new(Staffed { net, crew: Arc::new(PluginThreads { device, ..PluginThreads::default() }) })
}

impl Staffed {
    fn adopt(&self, opening: Box<dyn Opening>) -> Box<dyn Opening> {
        Box::new(Delegated { crew: Arc::clone(&self.crew), resting: Some(opening), call: None })
    }
}

impl Net for Staffed {
    fn name(&self) -> &str {
        self.net.name()
    }

    fn devices(&self) -> &[Properties] {
        self.net.devices()
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        let net = Arc::clone(&self.net);
        let answer = self.crew.start(move || net.listen(device))?;
        let (opening, handle) = answer.recv().map_err(|_| lost())??;
        Ok((self.adopt(opening), handle))
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        // This does not reach the plugin until it is polled.
        Ok(self.adopt(self.net.connect(device, handle)?))
    }
}

type Polled = Result<Option<Box<dyn Connection>>>;

struct Delegated {
    crew: Arc<PluginThreads>,
    /// The opening is here, or with the worker of the call in progress.
    resting: Option<Box<dyn Opening>>,
    call: Option<Receiver<(Polled, Box<dyn Opening>)>>,
}

impl Opening for Delegated {
    fn poll(&mut self) -> Polled {
        let mut patience = Duration::ZERO;
        if let Some(mut opening) = self.resting.take() {
            self.call = Some(self.crew.start(move || (opening.poll(), opening))?);
            patience = self.crew.patience();
        }
        match self.call.as_ref().ok_or_else(lost)?.recv_timeout(patience) {
            Ok((polled, opening)) => {
                self.resting = Some(opening);
                polled
            }
            Err(RecvTimeoutError::Timeout) => {
                self.crew.overruns.fetch_add((!patience.is_zero()).into(), Ordering::Relaxed);
                Ok(None)
            }
            Err(RecvTimeoutError::Disconnected) => Err(lost()),
        }
    }
}
