//! Making communicators: by an id, or from an old one by split, shrink or grow. A new one shares
//! nothing with the old, so either may end first.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use super::communicator::Comm;
use super::engine::Engine;
use super::host_call::HostCall;
use super::init::{CommConfig, Init};
use crate::control::{self, BootstrapId, Tree};
use crate::error::{Error, Result};
use crate::health::{self, PeerNeed, RankState};

/// What the caller asks of a communicator that is made from an old one.
pub struct NewComm {
    /// Without one, it inherits the old one's.
    pub config: Option<CommConfig>,
    /// Hands it to the caller, perhaps from another thread.
    pub publish: Box<dyn FnOnce(Arc<Comm>) -> Result<()> + Send>,
}

const UNNUMBERED: u64 = u64::MAX;

/// A running number would go out of step, since not all ranks take part in a shrink. So its label
/// is a hash of those that do.
fn shrink_label(members: &[usize]) -> [u64; 2] {
    let mut hasher = blake3::Hasher::new();
    members.iter().for_each(|&rank| _ = hasher.update(&(rank as u64).to_le_bytes()));
    let mut digest = [0; 8];
    hasher.finalize_xof().fill(&mut digest);
    [UNNUMBERED, u64::from_le_bytes(digest)]
}

impl Comm {
    /// Joins the ranks that hold `id`.
    pub fn join(self: &Arc<Self>, id: BootstrapId) -> HostCall {
        health::note_joining(self.rank, self.ranks, &self.init.settings);
        let call = HostCall::new(self, !self.init.is_blocking(), move |comm, number| {
            let cancel = || comm.check_open();
            let tree = number
                .inspect_err(|error| control::report_refusal(&id, comm.rank as i64, error))
                .and_then(|_| Tree::from_unique_id(&id, comm.rank, comm.ranks, &cancel));
            comm.finish_init(
                "ncclCommInitRank",
                tree.and_then(|tree| Engine::connect(tree, &comm.init)),
            )
        });
        call.unnumbered()
    }

    /// Runs `work` with a tree over `members`, which lists ranks of this communicator.
    fn meet<T>(
        &self,
        label: [u64; 2],
        members: &[usize],
        need: PeerNeed,
        work: impl FnOnce(Tree) -> Result<T>,
    ) -> Result<T> {
        let engine = self.engine()?;
        let addresses: Vec<_> = members.iter().map(|&rank| engine.profiles[rank].address).collect();
        let rank = members.iter().take_while(|&&rank| rank != self.rank).count();
        let cancel = || self.check_open();
        // Fails once a rank that this one waits for can no longer come.
        let absent = || {
            if label[0] != UNNUMBERED {
                engine.health.begin_host_call(label[0], engine.memory.is_idle() == Ok(true));
                engine.health.check_host_call(label[0])?;
            }
            engine.health.check_peers(members, need)
        };
        let (health, old_ranks) = (engine.health.clone(), members.to_vec());
        let names = Rc::new(move |rank: usize| health.who(old_ranks[rank]).to_string());
        let name = (engine.agreement.name, label);
        work(Tree::from_addresses(name, &addresses, rank, &cancel, &absent, names)?)
    }

    /// Runs `work` with a tree over all ranks, once they are seen to be making the same call.
    pub(super) fn meet_all<T>(
        &self,
        (number, call): (u64, &str),
        need: PeerNeed,
        work: impl FnOnce(&mut Tree) -> Result<T>,
    ) -> Result<T> {
        self.engine()?.health.begin_host_call(number, false);
        self.meet([number, 0], &Vec::from_iter(0..self.ranks), need, |tree| {
            tree.together(|tree| {
                let (calls, names) = (tree.all_gather(call.to_owned())?, tree.names());
                let Some(other) = calls.iter().position(|other| other != call) else {
                    return work(tree);
                };
                Err(Error::usage(format!(
                    "mismatched calls: this rank made {call} where {} made {}; make the same calls \
                     in the same order on every rank",
                    names(other),
                    calls[other]
                )))
            })
        })
    }

    /// A call that runs `connect`, which gives nothing if this rank is in no new communicator.
    fn derive(
        self: &Arc<Self>,
        function: &'static str,
        new: NewComm,
        connect: impl FnOnce(&Self, &Init, u64) -> Result<Option<Engine>> + Send + 'static,
    ) -> Result<HostCall> {
        let init = self.init.child(new.config)?;
        Ok(HostCall::new(self, !self.init.is_blocking(), move |parent, number| {
            let Some(engine) = connect(parent, &init, number?)? else { return Ok(()) };
            let (rank, ranks) = (engine.rank, engine.profiles.len());
            let child = Comm::new(init, rank as i64, ranks as i64)?;
            child.finish_init(function, Ok(engine))?;
            parent.while_open(|| (new.publish)(child))?
        }))
    }

    /// Collective. Ranks of one colour form a communicator, ordered by key and then by old rank.
    pub fn split(self: &Arc<Self>, color: Option<u32>, key: i32, new: NewComm) -> Result<HostCall> {
        self.ready_engine()?;
        self.derive("ncclCommSplit", new, move |parent, init, number| {
            let all = parent.meet_all((number, "a split"), PeerNeed::Present, |tree| {
                tree.all_gather((color, key))
            })?;
            let Some(own) = color else { return Ok(None) };
            let mut members: Vec<_> = (0..all.len()).filter(|&rank| all[rank].0 == color).collect();
            members.sort_by_key(|&rank| all[rank].1);
            let connect = |tree: Tree| Engine::connect(tree, init).map(Some);
            parent.meet([number, 1 + u64::from(own)], &members, PeerNeed::Present, connect)
        })
    }

    /// Collective over the ranks that are not `excluded`; those may be dead.
    pub fn shrink(
        self: &Arc<Self>,
        excluded: &[usize],
        stop_first: bool,
        new: NewComm,
    ) -> Result<HostCall> {
        if stop_first && !excluded.contains(&self.rank) {
            self.cancel_deferred_launch()?;
        }
        let engine = self.ready_engine()?;
        if excluded.contains(&self.rank) {
            return Err(Error::argument(
                "this rank is among the excluded; only the others call ncclCommShrink",
            ));
        }
        // A failed operation would hold its stream for as long as the parent lives.
        if stop_first {
            self.stop()?;
        } else if engine.health.check().is_err() {
            engine.health.leave(RankState::Failed);
        }
        let excluded: HashSet<_> = excluded.iter().collect();
        let members: Vec<_> = (0..self.ranks).filter(|rank| !excluded.contains(rank)).collect();
        let label = shrink_label(&members);
        let call = self.derive("ncclCommShrink", new, move |parent, init, _| {
            let connect = |tree: Tree| Engine::connect(tree, init).map(Some);
            parent.meet(label, &members, PeerNeed::Present, connect)
        });
        call.map(HostCall::unnumbered)
    }

    pub fn id_for_newcomers(&self) -> Result<BootstrapId> {
        BootstrapId::new().inspect(|&id| *self.newcomers_id.lock() = Some(id))
    }

    /// Collective, with newcomers that join an id which one old rank passes, or else has made.
    /// Ranks are kept.
    pub fn grow(
        self: &Arc<Self>,
        ranks: i64,
        id: Option<BootstrapId>,
        new: NewComm,
    ) -> Result<HostCall> {
        self.ready_engine()?;
        let ranks = Init::check_size(ranks)?;
        if ranks <= self.ranks {
            return Err(Error::argument(format!(
                "{ranks} ranks are no more than the present {}; count the newcomers too",
                self.ranks
            )));
        }
        let own = (id, self.newcomers_id.lock().take());
        self.derive("ncclCommGrow", new, move |parent, init, number| {
            let ids = parent
                .meet_all((number, "a grow"), PeerNeed::Present, |tree| tree.all_gather(own))?;
            let passed = ids.iter().find_map(|ids| ids.0);
            let id = passed.or_else(|| ids.iter().find_map(|ids| ids.1)).ok_or_else(|| {
                Error::usage("no old rank has a unique id; call ncclCommGetUniqueId on one first")
            })?;
            let cancel = || parent.check_open();
            Engine::connect(Tree::from_unique_id(&id, parent.rank, ranks, &cancel)?, init).map(Some)
        })
    }
}
