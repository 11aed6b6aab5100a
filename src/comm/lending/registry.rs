//! The process's loans, by communicator and address.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix_futex_sync::RwLock;

use super::Registration;
use crate::algo::Call;
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::kernel_abi::{Address, View};
use crate::log;
use crate::os::PerProcess;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    owner: usize,
    buffer: Address,
    /// Of the registration or the window.
    handle: Address,
}

/// With where each buffer ends.
type Loans = BTreeMap<Key, (Address, Arc<Registration>)>;

static LOANS: PerProcess<RwLock<Loans>> = PerProcess::new();

/// Lends a buffer if that can be done. If not, calls on it are staged.
pub fn lend(comm: &Communicator, handle: Address, buffer: Address, bytes: u64) {
    let add = || -> Result<()> {
        let engine = comm.working_engine()?;
        let reg_cache = engine.reg_cache.as_ref().filter(|_| engine.may_lend());
        let reg_cache =
            reg_cache.ok_or_else(|| Error::usage("the links or the settings rule it out"))?;
        let loan = Registration::of(engine, reg_cache, buffer..buffer + bytes)?;
        let key = Key { owner: comm.identity(), buffer, handle };
        comm.while_open(|| {
            LOANS.get().write().insert(key, (buffer + bytes, loan));
            Ok(())
        })
    };
    if let Err(reason) = add() {
        log::info!(Reg, "rank {}: calls on {buffer:#x} stay staged: {reason}", comm.rank);
    }
}

fn forget(is_due: impl Fn(&Key, &Registration) -> bool) {
    LOANS.get().write().retain(|key, (_, loan)| !is_due(key, loan));
}

pub fn withdraw(comm: &Communicator, handle: Address) {
    forget(|key, _| (key.owner, key.handle) == (comm.identity(), handle));
}

pub fn forget_all(comm: &Communicator) {
    forget(|key, _| key.owner == comm.identity());
}

/// Before an allocation is freed: the next may take its address, and the peers have the old one.
pub fn forget_allocation(start: Address) {
    forget(|_, loan| loan.allocation == start);
}

/// The loans that cover a call's input and its output, where this rank has one.
pub struct Lent([Option<(Arc<Registration>, Address)>; 2]);

impl Lent {
    /// Nothing unless all of the rank's buffers are lent.
    pub fn of(comm: &Communicator, call: &Call) -> Option<Self> {
        let (inputs, outputs) = call.collective.extents(comm.ranks as u64, call.root == comm.rank);
        let (loans, owner) = (LOANS.get().read(), comm.identity());
        let find = |buffer: Address, extent: u64| {
            if extent == 0 {
                return Some(None);
            }
            let first = Key { owner, buffer: 0, handle: 0 };
            let mut before = loans.range(first..=Key { owner, buffer, handle: Address::MAX });
            let end = buffer + call.bytes() * extent;
            let (_, (_, loan)) =
                before.rfind(|(_, (limit, loan))| end <= *limit && loan.is_mapped())?;
            Some(Some((loan.clone(), buffer)))
        };
        Some(Self([find(call.input, inputs)?, find(call.output, outputs)?]))
    }

    pub fn view_for(&self, rank: usize) -> View {
        let [input, output] = self
            .0
            .each_ref()
            .map(|lent| lent.as_ref().map_or(0, |(loan, address)| loan.seen_by(rank, *address)));
        View { input, output }
    }

    pub fn loans(&self) -> impl Iterator<Item = &Arc<Registration>> {
        self.0.iter().flatten().map(|lent| &lent.0)
    }
}
