//! Building a tree at a meeting: the guest's side.

use std::sync::Arc;
use std::time::Duration;

use super::call::Dialer;
use super::control_server::ControlServer;
use super::door::OpenChildSlot;
use super::failure::ConnectionError;
use super::handshake::{ChildSlot, Request};
use super::rendezvous::{Hello, LEFT, Origin, Reply, Report};
use super::secure_socket::SecureSocket;
use super::tree::{Neighbour, Tree};
use super::wait_deadline::{Cancel, WaitDeadline};
use super::{ServerAddress, UniqueId, local, poller, report_refusal};
use crate::error::{Error, Result};
use crate::log;
use crate::os::Token;

/// The meeting knows who is missing, so it has this long to say so before a guest gives up.
const MEETING_FIRST: Duration = Duration::from_secs(2);
const HOST_LEFT: &str = "has exited, or the id is an old job's; it must run until every rank has \
                         joined";

/// Rank 0's listeners at `NCCL_COMM_ID`. They serve one meeting, and close when it ends.
struct FixedPlace(Token, Arc<ControlServer>);

impl FixedPlace {
    fn open(place: &ServerAddress) -> Result<Self> {
        let (job, control_server) = (Token::new()?, ControlServer::get()?);
        let sockets = control_server.local.listen_at(place)?;
        control_server.board.lock().acceptor.listen(
            sockets,
            place.secret,
            Some(job),
            &control_server.poller,
        )?;
        Ok(Self(job, control_server))
    }
}

impl Drop for FixedPlace {
    fn drop(&mut self) {
        let mut board = self.1.board.lock();
        if board.rendezvous_server.is_open(self.0) {
            board.rendezvous_server.fail(self.0, ConnectionError::Gone.explain("rank 0", LEFT));
        }
        board.acceptor.close(self.0);
    }
}

/// A rank at a meeting. What it hears from others it passes on unchanged.
struct Guest<'a> {
    tree: Tree<'a>,
    door: OpenChildSlot,
    /// Kept by the first guest, and by the others until they have a parent.
    host: Option<SecureSocket>,
    host_name: &'static str,
    wait_deadline: WaitDeadline,
    has_heard_failure: bool,
}

impl Guest<'_> {
    fn attend(&mut self) -> Result<()> {
        loop {
            self.tree.children.extend(self.door.let_in());
            let heard = self.listen().inspect_err(|_| self.has_heard_failure = true)?;
            match heard {
                Some(Reply::Seat { seat, parent }) => {
                    self.tree.seat = seat;
                    parent.map_or(Ok(()), |(door, address)| self.follow(door, address))?;
                }
                Some(Reply::Stalled(warning)) => {
                    log::alert!("{warning}");
                    self.wait_deadline.postpone_warning();
                }
                Some(_) => break,
                None => {
                    self.wait_for_host()?;
                    let host = self.host.iter().map(SecureSocket::watch);
                    self.tree.sleep(
                        &self.wait_deadline,
                        &host.chain([self.door.bell.watch()]).collect::<Vec<_>>(),
                    )?;
                }
            }
        }
        // Each child was queued at the door before it told the meeting that it was linked.
        self.tree.children.extend(self.door.close());
        if !self.tree.has_all_children() {
            return Err(Error::internal("a meeting lost a rank"));
        }
        self.tree.children.iter_mut().for_each(Neighbour::send_go_ahead);
        Ok(())
    }

    fn wait_for_host(&mut self) -> Result<()> {
        let whom = || format!("{}, which does not answer; it may be stopped", self.host_name);
        self.wait_deadline.check(self.host.is_some(), whom)
    }

    fn listen(&mut self) -> Result<Option<Reply>> {
        let heard = match (&mut self.host, &mut self.tree.parent) {
            (Some(host), _) => match host.receive().and_then(|it| host.is_owed().map(|_| it)) {
                Ok(Some(Reply::Refused(error))) => return Err(error),
                Ok(reply) => reply,
                Err(broken) => {
                    return Err(ConnectionError::from(broken).explain(self.host_name, HOST_LEFT));
                }
            },
            (None, Some(parent)) => parent.receive()?.map(|_| Reply::Go),
            (None, None) => None,
        };
        if heard.is_none() {
            self.tree.children.iter_mut().try_for_each(Neighbour::check)?;
        }
        Ok(heard)
    }

    fn follow(&mut self, door: ChildSlot, address: ServerAddress) -> Result<()> {
        let request = Request::Join { door, child: self.tree.rank, may_be_early: false };
        let call = Dialer::new(&self.door.control_server.local, address, &request);
        let who = format!("rank {}", door.rank);
        match call.finish(&who, &mut self.wait_deadline, self.tree.cancel) {
            Ok(secure_socket) => self.tree.parent = Some(Neighbour::new(door.rank, secure_socket)),
            Err(ConnectionError::Gone) => {
                return self.ask_why(ConnectionError::Gone.explain(&who, LEFT));
            }
            Err(failure) => return Err(failure.explain(&who, LEFT)),
        }
        self.host.take().into_iter().for_each(|mut host| host.send(&Report::Linked));
        Ok(())
    }

    /// The parent may have left because of a failure that the meeting knows of.
    fn ask_why(&mut self, guess: Error) -> Result<()> {
        self.host.iter_mut().for_each(|host| host.send(&Report::Failed(guess.clone())));
        while let Some(host) = &mut self.host {
            match host.receive() {
                Ok(Some(Reply::Refused(error))) => {
                    self.has_heard_failure = true;
                    return Err(error);
                }
                Ok(_) => _ = poller::wait(&mut [host.watch()], self.wait_deadline.tick()),
                Err(_) => break,
            }
            (self.tree.cancel)()?;
            self.wait_for_host()?;
        }
        Err(guess)
    }

    fn leave(&mut self, error: &Error) {
        let news = if self.has_heard_failure { error.clone() } else { self.tree.as_news(error) };
        self.host.iter_mut().for_each(|host| host.send(&Report::Failed(news.clone())));
        self.tree.children.extend(self.door.close());
        self.tree.spread(&news);
    }
}

impl<'a> Tree<'a> {
    /// Meets the other ranks that hold `id`.
    pub fn meet(id: &UniqueId, rank: usize, ranks: usize, cancel: Cancel<'a>) -> Result<Self> {
        let door = OpenChildSlot::new(ChildSlot { tree: (Token::new()?, [0; 2]), rank })
            .inspect_err(|error| report_refusal(id, rank as i64, error))?;
        let is_host = id.job.is_none() && rank == 0;
        let _place = is_host.then(|| FixedPlace::open(&id.meeting_place)).transpose()?;
        let host_name = match id.job {
            Some(_) => "the process that made the unique id",
            None => "rank 0 at NCCL_COMM_ID",
        };
        let (local, settings) = (&door.control_server.local, local::settings());
        let (stall_warning, timeout) = (settings.stall_warning, settings.timeout);
        let (address, origin) = (local.address, Origin::current());
        let hello = Hello { door: door.door, ranks, address, origin, stall_warning, timeout };
        let host = Dialer::new(local, id.meeting_place, &Request::Meet(hello))
            .for_meeting(id.job)
            .finish(
                host_name,
                &mut WaitDeadline::new(Some(format!("rank {rank}")), Duration::ZERO),
                cancel,
            )
            .map_err(|failure| failure.explain(host_name, HOST_LEFT))?;

        let (tree, wait_deadline) = (
            Self::alone(rank, ranks, cancel),
            WaitDeadline::new(Some(format!("rank {rank}")), MEETING_FIRST),
        );
        let mut guest = Guest {
            tree,
            door,
            host: Some(host),
            host_name,
            wait_deadline,
            has_heard_failure: false,
        };
        guest.attend().inspect_err(|error| guest.leave(error))?;
        Ok(guest.tree)
    }
}
