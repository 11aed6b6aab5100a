//! A rank's side of the rendezvous, which builds the tree for a unique id, or reports a refusal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::child_listener::ChildListener;
use super::connection_error::ConnectionError;
use super::dialer::Dialer;
use super::process::LocalProcess;
use super::rendezvous::{LEFT, RankReport, Reply};
use super::requests::{ChildSlot, Hello, InitCaller, InitRefusal, ServerRequest};
use super::secure_socket::SecureSocket;
use super::server::ControlServer;
use super::tree::{Neighbour, Tree};
use super::wait_deadline::{Cancel, WaitDeadline};
use super::{BootstrapId, ServerAddress, poller, process};
use crate::error::{Error, Result};
use crate::log;
use crate::os::{self, Token};

/// The server knows who is missing, so a rank's own warning and timeout come this much later.
const SERVER_HEAD_START: Duration = Duration::from_secs(2);
const SERVER_LEFT: &str = "has exited, or the id is an old job's; it must run until every rank has \
                           joined";
const LONGEST_REPORT: Duration = Duration::from_secs(2);
/// A cause may quote a variable of any length, and must fit in a short message.
const CAUSE_CHARACTERS: usize = 2000;

/// Rank 0's listeners at `NCCL_COMM_ID`. They serve one rendezvous, and close when it ends.
struct CommIdListeners(Token, Arc<ControlServer>);

impl CommIdListeners {
    fn open(address: &ServerAddress) -> Result<Self> {
        let (session, server) = (Token::new()?, ControlServer::get()?);
        let sockets = server.local.listen_at(address)?;
        let (secret, poller) = (address.secret, &server.poller);
        server.state.lock().acceptor.listen(sockets, secret, Some(session), poller)?;
        Ok(Self(session, server))
    }
}

impl Drop for CommIdListeners {
    fn drop(&mut self) {
        let mut state = self.1.state.lock();
        if state.rendezvous.is_open(self.0) {
            state.rendezvous.fail(self.0, ConnectionError::Gone.explain("rank 0", LEFT));
        }
        state.acceptor.close(self.0);
    }
}

struct RendezvousClient<'a> {
    tree: Tree<'a>,
    listener: ChildListener,
    /// The first rank to arrive keeps it, and the others until they have a parent.
    server: Option<SecureSocket>,
    server_name: &'static str,
    deadline: WaitDeadline,
    /// Whether its failure came from another rank, and so is passed on unchanged.
    is_relayed: bool,
}

impl RendezvousClient<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            self.tree.children.extend(self.listener.accept());
            let reply = self.receive().inspect_err(|_| self.is_relayed = true)?;
            match reply {
                Some(Reply::Position { position, parent }) => {
                    self.tree.position = position;
                    parent.map_or(Ok(()), |(slot, address)| self.join_parent(slot, address))?;
                }
                Some(Reply::Stalled(warning)) => {
                    log::alert!("{warning}");
                    self.deadline.postpone_warning();
                }
                Some(_) => break,
                None => {
                    self.check_deadline()?;
                    let others = self.server.iter().map(SecureSocket::watch);
                    let others: Vec<_> = others.chain([self.listener.waker.watch()]).collect();
                    self.tree.sleep(&self.deadline, &others)?;
                }
            }
        }
        // Each child was queued at the slot before it told the server that it was linked.
        self.tree.children.extend(self.listener.close());
        if !self.tree.has_all_children() {
            return Err(Error::internal("a rendezvous lost a rank"));
        }
        self.tree.children.iter_mut().for_each(Neighbour::send_go_ahead);
        Ok(())
    }

    fn report(&mut self, report: RankReport) {
        self.server.iter_mut().for_each(|server| server.send(&report));
    }

    fn check_deadline(&mut self) -> Result<()> {
        let whom = || format!("{}, which does not answer; it may be stopped", self.server_name);
        self.deadline.check(self.server.is_some(), whom)
    }

    fn receive(&mut self) -> Result<Option<Reply>> {
        let reply = match (&mut self.server, &mut self.tree.parent) {
            (Some(server), _) => {
                let reply = server.receive().and_then(|it| server.has_unacked().map(|_| it));
                reply.map_err(|broken| broken.explain(self.server_name, SERVER_LEFT))?
            }
            (None, Some(parent)) => parent.receive()?.map(|_| Reply::Go),
            (None, None) => None,
        };
        match reply {
            Some(Reply::Refused(error)) => Err(error),
            None => self.tree.children.iter_mut().try_for_each(Neighbour::check).map(|()| None),
            reply => Ok(reply),
        }
    }

    fn join_parent(&mut self, slot: ChildSlot, address: ServerAddress) -> Result<()> {
        let request = ServerRequest::Join { slot, child: self.tree.rank, may_be_early: false };
        let dialer = Dialer::new(&self.listener.server.local, address, &request);
        let who = format!("rank {}", slot.rank);
        match dialer.finish(&who, &mut self.deadline, self.tree.cancel) {
            Ok(socket) => self.tree.parent = Some(Neighbour::new(slot.rank, socket)),
            Err(ConnectionError::Gone) => {
                return self.ask_for_cause(ConnectionError::Gone.explain(&who, LEFT));
            }
            Err(failure) => return Err(failure.explain(&who, LEFT)),
        }
        self.report(RankReport::Linked);
        self.server = None;
        Ok(())
    }

    /// The parent may have left because of a failure that the server knows of.
    fn ask_for_cause(&mut self, guess: Error) -> Result<()> {
        self.report(RankReport::Failed(guess.clone()));
        while let Some(server) = &mut self.server {
            match server.receive() {
                Ok(Some(Reply::Refused(error))) => {
                    self.is_relayed = true;
                    return Err(error);
                }
                Ok(_) => _ = poller::wait(&mut [server.watch()], self.deadline.tick()),
                Err(_) => break,
            }
            (self.tree.cancel)()?;
            self.check_deadline()?;
        }
        Err(guess)
    }

    fn leave(&mut self, error: &Error) {
        let failure =
            if self.is_relayed { error.clone() } else { self.tree.for_other_ranks(error) };
        self.report(RankReport::Failed(failure.clone()));
        self.tree.children.extend(self.listener.close());
        self.tree.send_error(&failure);
    }
}

impl<'a> Tree<'a> {
    /// Builds a tree with the other ranks that hold `id`.
    pub fn from_unique_id(
        id: &BootstrapId,
        rank: usize,
        ranks: usize,
        cancel: Cancel<'a>,
    ) -> Result<Self> {
        let listener = ChildListener::new(ChildSlot { tree: (Token::new()?, [0; 2]), rank })
            .inspect_err(|error| report_refusal(id, rank as i64, error))?;
        let is_server = id.session.is_none() && rank == 0;
        let _listeners = is_server.then(|| CommIdListeners::open(&id.server)).transpose()?;
        let server_name = match id.session {
            Some(_) => "the process that made the unique id",
            None => "rank 0 at NCCL_COMM_ID",
        };
        let (local, settings) = (&listener.server.local, process::settings());
        let (stall_warning, timeout) = (settings.stall_warning, settings.timeout);
        let (address, origin) = (local.address, InitCaller::current());
        let hello = Hello { slot: listener.slot, ranks, address, origin, stall_warning, timeout };
        let tree = Self::alone(rank, ranks, cancel);
        let server = Dialer::new(local, id.server, &ServerRequest::Rendezvous(hello))
            .for_session(id.session)
            .finish(server_name, &mut tree.deadline(Duration::ZERO), cancel)
            .map_err(|failure| failure.explain(server_name, SERVER_LEFT))?;

        let (server, deadline) = (Some(server), tree.deadline(SERVER_HEAD_START));
        let mut client =
            RendezvousClient { tree, listener, server, server_name, deadline, is_relayed: false };
        client.run().inspect_err(|error| client.leave(error))?;
        Ok(client.tree)
    }
}

/// Tells the ranks that hold `id` why `rank`, which may be out of range, will not join. They fail
/// with that cause unless the call is soon made again. It waits for 2 s at most.
pub fn report_refusal(id: &BootstrapId, rank: i64, cause: &Error) {
    // Under `NCCL_COMM_ID`, there is no rendezvous without rank 0.
    if id.session.is_none() && rank == 0 {
        return;
    }
    if let Err(error) = send_refusal(id, rank, cause) {
        log::info!(Init, "the other ranks do not know that rank {rank} was refused: {error}");
    }
}

fn send_refusal(id: &BootstrapId, rank: i64, cause: &Error) -> Result<()> {
    let began = Instant::now();
    // The settings may be unread, and a control server would then listen on the wrong interfaces.
    let running = ControlServer::running().map(|server| server.local.clone());
    let local = running.map_or_else(|| LocalProcess::without_listeners().map(Arc::new), Ok)?;
    let cause: String = cause.to_string().chars().take(CAUSE_CHARACTERS).collect();
    let (pid, host) = (std::process::id(), os::host_name());
    let message = format!("rank {rank} (pid {pid} on host {host}) could not join: {cause}");
    let request =
        ServerRequest::Refusal(InitRefusal { rank, origin: InitCaller::current(), message });
    let mut dialer = Dialer::new(&local, id.server, &request).for_session(id.session);
    while dialer.poll().map_err(|it| it.explain("the rendezvous", "is over"))?.is_none() {
        let left = LONGEST_REPORT.checked_sub(began.elapsed());
        let left = left.ok_or_else(|| Error::remote("the rendezvous does not answer"))?;
        poller::wait(&mut dialer.descriptors(), dialer.longest_sleep().min(left));
    }
    Ok(())
}
