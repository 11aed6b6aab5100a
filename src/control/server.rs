//! The process's control server: its listeners, and the one thread behind them. It runs rendezvous,
//! hands out shared memory, passes tree connections to their ranks, and carries control messages.
//! It never blocks on one client, and nobody blocks while holding its lock.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::{Condvar, Mutex};

use super::ServerAddress;
use super::acceptor::{AcceptInfo, Acceptor};
use super::connections::ControlConnections;
use super::poller::{EventKey, Poller, Waker};
use super::process::{self, LocalProcess};
use super::rendezvous_server::RendezvousServer;
use super::requests::{Answer, BuildInfo, ChildSlot, Introduction, ServerRequest, Welcome};
use super::router::HandlerCall;
use super::secure_socket::SecureSocket;
use super::wire;
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, PerProcess, SharedFile, Token};

/// Beyond this, children that have left before their parent came are forgotten.
const CHILDREN_KEPT: usize = 64;
/// How long an exit waits for control messages that are not yet acknowledged.
const LONGEST_FLUSH: Duration = Duration::from_millis(300);

pub struct ControlServer {
    pub local: Arc<LocalProcess>,
    pub poller: Poller,
    pub state: Mutex<ServerState>,
    /// Notified after each round of work.
    pub worked: Condvar,
}

pub struct ServerState {
    pub acceptor: Acceptor,
    pub rendezvous: RendezvousServer,
    pub connections: ControlConnections,
    pub shared_files: HashMap<Token, Vec<SharedFile>>,
    /// Each with the waker of the rank that waits there for its children.
    pub open_slots: HashMap<ChildSlot, Arc<Waker>>,
    /// Children that their parent has yet to accept, each with its rank.
    pub children: Vec<(ChildSlot, usize, SecureSocket)>,
}

static RUNNING: PerProcess<Mutex<Option<Arc<ControlServer>>>> = PerProcess::new();

/// Starts the control server if need be.
pub fn own_address() -> Result<ServerAddress> {
    Ok(ControlServer::get()?.local.address)
}

/// Waits for acknowledgements, since only a live process can resend. It polls the lock, because a
/// signal handler may call `exit` on the thread that holds it.
extern "C" fn flush_at_exit() {
    let began = Instant::now();
    let Some(server) = RUNNING.get().try_lock().and_then(|it| it.clone()) else { return };
    let is_flushed = || server.state.try_lock().is_some_and(|it| it.connections.are_all_flushed());
    while !is_flushed() && began.elapsed() < LONGEST_FLUSH {
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl ControlServer {
    /// Starts it if need be.
    pub fn get() -> Result<Arc<Self>> {
        Self::running().map_or_else(|| Self::start(process::this_build()), Ok)
    }

    /// A forked child does not get its parent's.
    pub fn running() -> Option<Arc<Self>> {
        RUNNING.get().lock().clone()
    }

    pub fn start(build: BuildInfo) -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(server) = &*running {
            return Ok(server.clone());
        }
        let (local, listeners) = LocalProcess::listen(build)?;
        let (local, poller, mut acceptor) = (Arc::new(local), Poller::new()?, Acceptor::new()?);
        acceptor.listen(listeners, local.address.secret, None, &poller)?;
        let connections = ControlConnections::new(&local);
        let (rendezvous, shared_files, open_slots, children) = Default::default();
        let state =
            ServerState { acceptor, rendezvous, connections, shared_files, open_slots, children };
        let server =
            Arc::new(Self { local, poller, state: Mutex::new(state), worked: Condvar::new() });
        let for_thread = server.clone();
        os::spawn("control", move || for_thread.run())?;
        os::at_exit(flush_at_exit);
        Ok(running.insert(server).clone())
    }

    fn run(&self) {
        let mut due = None;
        loop {
            let keys = self.poller.wait(due);
            let mut state = self.state.lock();
            due = self.work(&mut state, &keys);
            let deliveries = std::mem::take(&mut state.connections.router.deliveries);
            drop(state);
            self.worked.notify_all();
            deliveries.into_iter().for_each(HandlerCall::run);
        }
    }

    /// Returns when to come again.
    fn work(&self, state: &mut ServerState, keys: &[EventKey]) -> Option<Instant> {
        for &key in keys {
            match key {
                EventKey::Waker => self.poller.waker.reset(),
                EventKey::Listeners => {}
                EventKey::Connection(key) => state.connections.serve(key, &self.poller),
                EventKey::Accepted(number) => {
                    if let Some((info, socket, introduction)) = state.acceptor.serve(number) {
                        self.admit(state, info, socket, introduction);
                    }
                    state.rendezvous.serve(number);
                    state.close_ended_sessions();
                }
            }
        }
        let now = Instant::now();
        state.rendezvous.tick(now);
        state.close_ended_sessions();
        state.connections.tick(now, &self.poller);
        let clients = state.rendezvous.transient_clients();
        state.acceptor.accept_pending(keys.contains(&EventKey::Listeners), clients, &self.poller);
        let due = [state.acceptor.due(), state.rendezvous.due(), state.connections.due()];
        due.into_iter().flatten().min()
    }

    fn admit(
        &self,
        state: &mut ServerState,
        info: AcceptInfo,
        mut socket: SecureSocket,
        client: Introduction,
    ) {
        let session = info.only_for.or(client.session);
        let refusal = client.build.check_against(&self.local.build).err().or(info.refusal);
        if let Some(error) = refusal {
            log::warning!("{error}");
            self.answer(&mut socket, &Answer::Refused(error.clone()), &[]);
            if let Some(session) = session {
                state.rendezvous.fail(session, error);
            }
            return;
        }
        match (wire::decode(&client.request), session) {
            (Some(ServerRequest::Rendezvous(hello)), Some(session)) => {
                self.answer(&mut socket, &Answer::Granted, &[]);
                state.rendezvous.arrive(session, info.number, socket, hello);
            }
            (Some(ServerRequest::Refusal(refusal)), Some(session)) => {
                self.answer(&mut socket, &Answer::Granted, &[]);
                state.rendezvous.note_refusal(session, refusal);
            }
            (Some(ServerRequest::Join { slot, child, may_be_early }), None)
                if may_be_early || state.open_slots.contains_key(&slot) =>
            {
                self.answer(&mut socket, &Answer::Granted, &[]);
                self.poller.forget(socket.fd());
                state.queue_child(slot, child, socket);
            }
            (Some(ServerRequest::Fetch(token)), None)
                if !socket.is_tcp() && state.shared_files.contains_key(&token) =>
            {
                let files: Vec<_> =
                    state.shared_files[&token].iter().map(|it| it.0.as_fd()).collect();
                self.answer(&mut socket, &Answer::Granted, &files);
            }
            (Some(ServerRequest::Connect(peer)), None) => {
                // Otherwise close: the peer retries until this process's own connection reaches it.
                if state.connections.can_adopt(&peer) {
                    self.answer(&mut socket, &Answer::Granted, &[]);
                    state.connections.adopt(peer, socket, &self.poller);
                }
            }
            _ => self.answer(&mut socket, &Answer::Absent, &[]),
        }
    }

    fn answer(&self, socket: &mut SecureSocket, answer: &Answer, files: &[BorrowedFd]) {
        let answer = wire::encode(answer).unwrap_or_default();
        let welcome = Welcome { build: self.local.build.clone(), answer };
        socket.push(&wire::encode(&welcome).unwrap_or_default());
        if let Err(cause) = socket.flush_with(files)
            && !files.is_empty()
        {
            log::warning!("{}", Error::system("pass memory to another rank", cause));
        }
    }
}

impl ServerState {
    fn close_ended_sessions(&mut self) {
        self.rendezvous.ended.drain(..).for_each(|session| self.acceptor.close(session));
    }

    fn queue_child(&mut self, slot: ChildSlot, child: usize, socket: SecureSocket) {
        if self.children.len() >= CHILDREN_KEPT {
            self.children.retain(|it| self.open_slots.contains_key(&it.0) || !it.2.is_closed());
        }
        self.children.push((slot, child, socket));
        if let Some(waker) = self.open_slots.get(&slot) {
            waker.wake();
        }
    }
}
