//! How a rank fails: what a kernel's fault means, and who is told.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::page::KernelFault;
use super::snapshot::{
    Cause, RankState, Snapshot, is_collective, is_one_sided, name_collective, name_p2p, name_time,
};
use super::{Health, cause, record, report};
use crate::algo::signatures_match;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel_abi::{WAITS_FOR_SIGNALS, status};
use crate::{log, os};

/// How long a remote rank gets to say what happened, before this one reports what it knows.
const LONGEST_WAIT_FOR_NEWS: Duration = Duration::from_millis(800);

/// The operation in which a rank fails, and whom it waited for.
#[derive(Clone, Copy)]
pub struct FailedOp {
    signature: u64,
    peer: usize,
}

impl FailedOp {
    /// The collective that the rank waits in.
    pub fn awaited(own: &Snapshot) -> Option<Self> {
        own.collective_wait().map(|wait| Self { signature: wait.signature, peer: wait.peer })
    }

    pub fn number(self, own: &Snapshot) -> Option<u64> {
        is_collective(self.signature).then(|| own.number_of(self.signature))
    }

    fn name(self, own: &Snapshot) -> String {
        match self.number(own) {
            Some(number) => name_collective(number, self.signature) + ",",
            None if is_one_sided(self.signature) => {
                name_p2p(self.peer, self.signature & WAITS_FOR_SIGNALS == 0, self.signature)
            }
            None => format!("a transfer of {} bytes with rank {}", self.signature, self.peer),
        }
    }
}

impl Health {
    /// The rank's first failure, for a call to return. Cheap while there is none.
    pub fn check(&self) -> Result<()> {
        while self.failure.get().is_none() {
            let Some(fault) = self.own.fault() else { return Ok(()) };
            self.explain(fault);
            if self.failure.get().is_none() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.is_acknowledged.store(true, Relaxed);
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The failure of a rank that has left by one. It leaves before it has worded the failure.
    pub fn await_failure(&self) -> Option<Error> {
        let deadline = Instant::now() + LONGEST_WAIT_FOR_NEWS;
        let is_unworded = || self.own.state() == RankState::Failed && self.failure.get().is_none();
        while is_unworded() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check().err()
    }

    /// Whether the application has learnt of a failure, or has given the communicator up.
    pub fn is_acknowledged(&self) -> bool {
        self.is_acknowledged.load(Relaxed)
    }

    /// Ends the process if its failure has gone unread for too long. `since` is when it was seen.
    pub(super) fn enforce_grace(&self, since: &mut Option<u64>, now: u64) {
        let failure = self.failure.get().filter(|_| !self.is_acknowledged());
        let (Some(failure), Some(grace_ms)) = (failure, self.policy.error_grace_ms) else { return };
        if now - *since.get_or_insert(now) >= grace_ms {
            let (status, grace) = (failure.kind() as i32, name_time(grace_ms));
            log::alert!(
                "exiting with status {status}, since no call has read the failure above in \
                 {grace}; poll ncclCommGetAsyncError, or set OXCCL_ON_ERROR=return to wait for ever"
            );
            self.exit(failure);
        }
    }

    fn exit(&self, failure: &Error) -> ! {
        self.flush_updates();
        os::exit_at_once(failure.kind() as i32)
    }

    /// For the failure of a host call, which leaves the communicator as it was.
    pub fn explain_host_call(&self, error: Error) -> Error {
        if error.reported || error.kind() != ErrorKind::Remote {
            return error;
        }
        self.share_failure(&self.for_other_communicators(&error.to_string(), &[]));
        Error::remote(self.with_names(&error.to_string(), &[]))
    }

    /// Fails the communicator with an error of this rank's own.
    pub fn fail(&self, error: Error) {
        let cause = Cause::remote(self.rank, format!("{} failed: {error}", self.who(self.rank)));
        self.fail_as(error, cause)
    }

    /// For a cause that this rank found or was told of, and that `call` cannot survive.
    pub(super) fn fail_by(&self, own: &Snapshot, call: Option<FailedOp>, mut cause: Cause) {
        let number = call.and_then(|call| call.number(own));
        let is_party = cause.kind == ErrorKind::InvalidUsage && cause.ranks.contains(&self.rank);
        let message = match call.filter(|_| !is_party) {
            Some(call) => format!("{} cannot finish: {}", call.name(own), cause.text),
            None => cause.text.clone(),
        };
        // A mismatch keeps its own number, by which ranks tell whether they took part.
        if cause.kind != ErrorKind::InvalidUsage {
            cause.collective = cause.collective.or(number);
        }
        self.fail_as(Error::new(cause.kind, message), cause);
    }

    pub(super) fn fail_damaged(&self, peer: usize, evidence: &str) {
        let cause = Cause::damage(self.rank, peer, evidence);
        self.fail_as(Error::new(ErrorKind::Internal, &cause.text), cause);
    }

    pub(super) fn fail_as(&self, error: Error, cause: Cause) {
        self.failure.get_or_init(|| {
            let grace_ms = self.policy.error_grace_ms.filter(|_| !self.is_acknowledged());
            let own = || self.for_other_communicators(&cause.text, &cause.ranks);
            self.share_failure(&cause.first.clone().unwrap_or_else(own));
            self.own.set_cause(&cause);
            self.announce(RankState::Failed, false);
            // Its kernels give up on local peers, as the proxy makes them do on remote ones.
            self.own.add_gone(u64::MAX);

            let text = self.with_names(&format!("rank {}: {error}", self.rank), &cause.ranks);
            let path = record::write(self, &text, &cause.ranks);
            let (reported, mut error) = (error.reported, Error::new(error.kind(), text));
            error.reported = reported;
            let grace = grace_ms.filter(|&ms| ms > 0).map(name_time);
            let error = report::failure(error, path.as_deref(), grace.as_deref());
            if grace_ms == Some(0) {
                self.exit(&error);
            }
            error
        });
    }

    /// Fails the rank, unless a remote peer may yet tell more.
    pub(super) fn explain(&self, fault: KernelFault) {
        let KernelFault { kind, peer, ours, theirs } = fault;
        if kind == status::SUSPENDED {
            let text = "a graph ran while the communicator was suspended; resume it first";
            return self.fail(Error::usage(text));
        }
        let Some(peer) = self.rank_of(peer) else {
            return self.fail(Error::internal("a kernel blamed a rank that does not exist"));
        };
        let is_waiting_for_news = || {
            let noticed = self.fault_noticed.get_or_init(|| {
                self.remote.lock().follow(peer);
                self.inbox.wake();
                Instant::now()
            });
            noticed.elapsed() < LONGEST_WAIT_FOR_NEWS && !self.has_left()
        };
        let (own, local) = (self.snapshot(), self.local_snapshot(peer, 1));
        let call = FailedOp { signature: ours, peer };
        let cause = match kind {
            status::PEER_GONE => {
                let remote = || self.remote.lock().departure(peer).cloned();
                let own_fault = self.remote.lock().link_failure(peer);
                let own_fault = own_fault.is_some_and(|error| error.kind() != ErrorKind::Remote);
                match local.or_else(remote) {
                    // The peer saw only a closed link; the reason is at this end.
                    Some(gone) if gone.state == RankState::Failed && own_fault => {
                        self.broken_link(peer)
                    }
                    Some(gone) => cause::divergence(&own, &gone)
                        .unwrap_or_else(|| cause::departure(&self.likelier_than(gone, ours))),
                    None if is_waiting_for_news() => return,
                    None => self.broken_link(peer),
                }
            }
            status::MISMATCH if !is_collective(ours) || !is_collective(theirs) => {
                Cause::unequal_p2p(&own, ours, peer, theirs)
            }
            status::MISMATCH | status::OUT_OF_STEP if is_collective(ours) => {
                let number = own.number_of(ours);
                match local.as_ref().map(|local| cause::divergence(&own, local)) {
                    Some(Some(first)) => first,
                    // The peer's data may be left from an earlier call, which its answer will show.
                    None if is_waiting_for_news() => return,
                    _ if signatures_match(ours, theirs) => {
                        Cause::out_of_step(self.rank, number, ours, peer)
                    }
                    _ => Cause::mismatch(number, [(self.rank, ours), (peer, theirs)]),
                }
            }
            _ => {
                let call = call.name(&own);
                let evidence = format!("{call} found {theirs:#x} in a control word of their link");
                return self.fail_damaged(peer, &evidence);
            }
        };
        self.fail_by(&own, Some(call), cause);
    }

    /// Prefers a dead rank as the cause: others abort or revoke because of it.
    fn likelier_than(&self, gone: Snapshot, call: u64) -> Snapshot {
        if !is_collective(call) || !matches!(gone.state, RankState::Aborted | RankState::Revoked) {
            return gone;
        }
        let dead = self.local_departures().find(|peer| peer.state == RankState::Died);
        dead.unwrap_or(gone)
    }

    fn broken_link(&self, peer: usize) -> Cause {
        let link = format!("the link between rank {} and {}", self.rank, self.who(peer));
        let text = match self.remote.lock().link_failure(peer) {
            Some(error) => format!("{link} failed: {error}"),
            None => format!("{link} closed; see that rank's log"),
        };
        Cause::remote(peer, text)
    }
}
