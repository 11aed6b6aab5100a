//! Hears from the job's processes that they use the library, and that they are stuck.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, io, thread};

use oxccl::tools::stuck_job::{RunReport, StuckJob};
use rustix::event::{PollFd, PollFlags, poll};

use crate::terminal::complain;

pub const SOCKET_VARIABLE: &str = "OXCCL_RUN_SOCKET";

pub struct JobListener {
    socket: UnixDatagram,
    has_heard: AtomicBool,
    /// Held while datagrams are taken, so that whoever gets it next sees their effect.
    stuck: Mutex<StuckJob>,
}

impl JobListener {
    /// Gives `None` if an enclosing `oxccl run` listens on this host already.
    pub fn open(command: &mut Command) -> io::Result<Option<Arc<Self>>> {
        let reaches = |name: String| {
            UnixDatagram::unbound()?.connect_addr(&SocketAddr::from_abstract_name(name)?)
        };
        if env::var(SOCKET_VARIABLE).is_ok_and(|name| reaches(name).is_ok()) {
            return Ok(None);
        }
        let name = format!("oxccl-run-{:016x}", fastrand::u64(..));
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        command.env(SOCKET_VARIABLE, name);
        let (has_heard, stuck) = Default::default();
        Ok(Some(Arc::new(Self { socket, has_heard, stuck })))
    }

    /// Without the thread, only a SIGTERM that comes through this process leaves records.
    pub fn start(self: &Arc<Self>) {
        let this = self.clone();
        let _ = thread::Builder::new().spawn(move || {
            loop {
                _ = poll(&mut [PollFd::new(&this.socket, PollFlags::IN)], None);
                this.take_reports().refresh();
            }
        });
    }

    fn take_reports(&self) -> MutexGuard<'_, StuckJob> {
        const MOST_AT_ONCE: usize = 1024;
        let mut stuck = self.stuck.lock().unwrap_or_else(PoisonError::into_inner);
        let mut datagram = [0; 8];
        for _ in 0..MOST_AT_ONCE {
            let Ok(length) = self.socket.recv(&mut datagram) else { break };
            self.has_heard.store(true, SeqCst);
            if let RunReport::Stuck(pid) = RunReport::decode(&datagram[..length]) {
                stuck.note(pid);
            }
        }
        stuck
    }

    /// Whether any process has used the library.
    pub fn has_heard(&self) -> bool {
        self.has_heard.load(SeqCst) || {
            drop(self.take_reports());
            self.has_heard.load(SeqCst)
        }
    }

    pub fn save_records(&self) {
        // A wait may as well be a slow step's, so these do not say that the job was stuck.
        let (folders, failures) = self.take_reports().save();
        if !folders.is_empty() {
            let folders = Vec::from_iter(folders.iter().map(|it| it.display().to_string()));
            let folders = folders.join(" ");
            complain(format_args!("ranks were waiting at SIGTERM; see `oxccl status {folders}`"));
        }
        for failure in failures {
            complain(format_args!("ranks were waiting at SIGTERM, but oxccl {failure}"));
        }
    }
}
