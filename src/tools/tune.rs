//! For `oxccl tune`: forces choices on a communicator of the linked library, and stores the best.

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use crate::algo::{Call, Collective, DataType, Operator};
pub use crate::algo::{DirectForm, TunedChoice, TunedRange};
pub use crate::comm::TunedMachine;
use crate::comm::{Comm, TuningFile};
use crate::error::{Error, Result};
use crate::ffi;
use crate::settings::Settings;
pub use crate::settings::TuningPlace;

/// One rank.
pub struct TunedRank(Arc<Comm>);

impl TunedRank {
    /// From its `ncclComm_t`.
    pub fn of(handle: usize) -> Result<Self> {
        ffi::find_comm(handle).map(Self)
    }

    pub fn machine(&self) -> Result<TunedMachine> {
        self.0.tuned_machine()
    }

    /// Makes the collective on `count` floats, with sums and root 0, take `choice` if it may, and
    /// tells how it then runs. Every rank must do the same before it makes that call.
    pub fn force(
        &self,
        collective: &str,
        count: usize,
        choice: Option<TunedChoice>,
    ) -> Result<TunedChoice> {
        let (collective, count) = (collective_named(collective)?, count as u64);
        let (data_type, operator) = (DataType::F32, Operator::Sum);
        let call = Call { collective, input: 0, output: 0, count, data_type, operator, root: 0 };
        self.0.force(&call, choice)
    }
}

fn collective_named(name: &str) -> Result<Collective> {
    let found = Collective::ALL.into_iter().find(|it| it.name() == name.replace('_', ""));
    found.ok_or_else(|| Error::argument(format!("{name} has no choices to tune")))
}

/// Where the library looks, if anywhere.
pub fn configured_place() -> Result<Option<TuningPlace>> {
    Ok(Settings::read()?.tuning_place())
}

/// Fails if no profile can be written at `path`.
pub fn try_saving(path: &Path) -> io::Result<()> {
    TuningFile::try_writing(path)
}

/// What a run found for one collective.
pub struct TunedCollective {
    pub name: String,
    /// The sizes that it speaks for, also where it keeps the defaults.
    pub measured: RangeInclusive<u64>,
    pub ranges: Vec<TunedRange>,
}

/// If `path` holds a valid profile for `machine`, what was not measured keeps its choices.
pub fn save(path: &Path, machine: &TunedMachine, tuned: Vec<TunedCollective>) -> io::Result<()> {
    let mut all =
        TuningFile::read(path).and_then(|old| old.ranges_for(machine)).unwrap_or_default();
    for TunedCollective { name, measured, ranges } in tuned {
        let old = &mut all[collective_named(&name).map_err(io::Error::other)? as usize];
        let (first, last) = measured.into_inner();
        let below = old.iter().filter(|it| it.from < first);
        let below = below.map(|&it| TunedRange { to: it.to.min(first - 1), ..it });
        let above = old.iter().filter(|it| it.to > last);
        let above = above.map(|&it| TunedRange { from: it.from.max(last + 1), ..it });
        *old = below.chain(ranges).chain(above).collect();
    }
    TuningFile::new(machine.clone(), &all).write(path)
}
