//! Building a tree at a meeting: the guest's side.

use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::channel::Channel;
use super::door::OpenDoor;
use super::failure::Failure;
use super::handshake::{Door, Knock};
use super::rendezvous::{Hello, LEFT, Origin, Reply, Report};
use super::switchboard::Switchboard;
use super::tree::{Neighbour, Tree};
use super::vigil::{Cancel, Vigil};
use super::{Address, UniqueId, local, poller, report_refusal};
use crate::error::{Error, Result};
use crate::log;
use crate::os::Token;

/// The meeting knows who is missing, so it has this long to say so before a guest gives up.
const MEETING_FIRST: Duration = Duration::from_secs(2);
const HOST_LEFT: &str = "has exited, or the id is an old job's; it must run until every rank has \
                         joined";

/// Rank 0's listeners at `NCCL_COMM_ID`. They serve one meeting, and close when it ends.
struct FixedPlace(Token, Arc<Switchboard>);

impl FixedPlace {
    fn open(place: &Address) -> Result<Self> {
        let (job, switchboard) = (Token::new()?, Switchboard::get()?);
        let sockets = switchboard.local.listen_at(place)?;
        switchboard.board.lock().lobby.listen(
            sockets,
            place.secret,
            Some(job),
            &switchboard.poller,
        )?;
        Ok(Self(job, switchboard))
    }
}

impl Drop for FixedPlace {
    fn drop(&mut self) {
        let mut board = self.1.board.lock();
        if board.venue.is_open(self.0) {
            board.venue.fail(self.0, Failure::Gone.explain("rank 0", LEFT));
        }
        board.lobby.close(self.0);
    }
}

/// A rank at a meeting. What it hears from others it passes on unchanged.
struct Guest<'a> {
    tree: Tree<'a>,
    door: OpenDoor,
    /// Kept by the first guest, and by the others until they have a parent.
    host: Option<Channel>,
    host_name: &'static str,
    vigil: Vigil,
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
                    self.vigil.postpone_warning();
                }
                Some(_) => break,
                None => {
                    self.wait_for_host()?;
                    let host = self.host.iter().map(Channel::watch);
                    self.tree.sleep(
                        &self.vigil,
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
        self.vigil.check(self.host.is_some(), whom)
    }

    fn listen(&mut self) -> Result<Option<Reply>> {
        let heard = match (&mut self.host, &mut self.tree.parent) {
            (Some(host), _) => match host.receive().and_then(|it| host.is_owed().map(|_| it)) {
                Ok(Some(Reply::Refused(error))) => return Err(error),
                Ok(reply) => reply,
                Err(broken) => return Err(Failure::from(broken).explain(self.host_name, HOST_LEFT)),
            },
            (None, Some(parent)) => parent.receive()?.map(|_| Reply::Go),
            (None, None) => None,
        };
        if heard.is_none() {
            self.tree.children.iter_mut().try_for_each(Neighbour::check)?;
        }
        Ok(heard)
    }

    fn follow(&mut self, door: Door, address: Address) -> Result<()> {
        let knock = Knock::Join { door, child: self.tree.rank, may_be_early: false };
        let call = Call::new(&self.door.switchboard.local, address, &knock);
        let who = format!("rank {}", door.rank);
        match call.finish(&who, &mut self.vigil, self.tree.cancel) {
            Ok(channel) => self.tree.parent = Some(Neighbour::new(door.rank, channel)),
            Err(Failure::Gone) => return self.ask_why(Failure::Gone.explain(&who, LEFT)),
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
                Ok(_) => _ = poller::wait(&mut [host.watch()], self.vigil.tick()),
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
        let door = OpenDoor::new(Door { tree: (Token::new()?, [0; 2]), rank })
            .inspect_err(|error| report_refusal(id, rank as i64, error))?;
        let is_host = id.job.is_none() && rank == 0;
        let _place = is_host.then(|| FixedPlace::open(&id.meeting_place)).transpose()?;
        let host_name = match id.job {
            Some(_) => "the process that made the unique id",
            None => "rank 0 at NCCL_COMM_ID",
        };
        let (local, settings) = (&door.switchboard.local, local::settings());
        let (stall_warning, timeout) = (settings.stall_warning, settings.timeout);
        let (address, origin) = (local.address, Origin::current());
        let hello = Hello { door: door.door, ranks, address, origin, stall_warning, timeout };
        let host = Call::new(local, id.meeting_place, &Knock::Meet(hello))
            .for_meeting(id.job)
            .finish(
                host_name,
                &mut Vigil::new(Some(format!("rank {rank}")), Duration::ZERO),
                cancel,
            )
            .map_err(|failure| failure.explain(host_name, HOST_LEFT))?;

        let (tree, vigil) = (
            Self::alone(rank, ranks, cancel),
            Vigil::new(Some(format!("rank {rank}")), MEETING_FIRST),
        );
        let mut guest =
            Guest { tree, door, host: Some(host), host_name, vigil, has_heard_failure: false };
        guest.attend().inspect_err(|error| guest.leave(error))?;
        Ok(guest.tree)
    }
}
