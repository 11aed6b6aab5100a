//! Finds the profile that `oxccl tune` wrote for a communicator. Rank 0 reads it for all ranks.

mod file;
mod machine;

use std::io::ErrorKind;
use std::sync::Arc;

pub use file::TuningFile;
pub use machine::TunedMachine;

use super::agree::{Agreement, Profile};
use crate::algo::{self, TunedRanges};
use crate::control::Tree;
use crate::error::Result;
use crate::log;
use crate::settings::Settings;

/// Collective, once the links are made. `fell_back` says whether peer memory failed on any.
pub fn agree_on_choices(
    tree: &mut Tree,
    agreement: &mut Agreement,
    (all, fell_back): (&[Profile], bool),
    settings: &Settings,
) -> Result<()> {
    agreement.fell_back = fell_back;
    if !all[0].may_be_tuned || !agreement.context.placement.has_only_local_peers() {
        return Ok(());
    }
    let own = (tree.rank == 0).then(|| find(&TunedMachine::of(agreement, all, settings), settings));
    if let Some(ranges) = tree.all_gather(own.flatten())?.swap_remove(0) {
        let (context, rank) = (&mut agreement.context, tree.rank);
        context.tuned = Arc::new(algo::tuned_table(&ranges, context));
        let (taken, all) = (context.tuned.range_count(), ranges.iter().flatten().count());
        log::info!(Init, "rank {rank} takes {taken} of the tuning profile's {all} choices");
    }
    Ok(())
}

fn find(machine: &TunedMachine, settings: &Settings) -> Option<TunedRanges> {
    let place = settings.tuning_place()?;
    let path = place.file(&machine.file_name());
    match TuningFile::read(&path).and_then(|file| file.ranges_for(machine)) {
        Ok(ranges) => {
            log::info!(Init, "the tuning profile is {path:?}");
            return Some(ranges);
        }
        Err(error) if error.kind() == ErrorKind::NotFound && place.path.is_dir() => {
            log::info!(Init, "there is no tuning profile {path:?} for this communicator");
        }
        Err(error) => {
            let warning = format!(
                "the tuning profile {path:?} is not used, and the defaults apply: {error}; run \
                 `oxccl tune` again, or set OXCCL_TUNING=none"
            );
            if log::first_time(&warning) {
                log::alert!("{warning}");
            }
        }
    }
    None
}
