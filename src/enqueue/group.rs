//! The calling thread's group: calls collect here until the outermost end. A bare call is a group
//! of one.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::launch::Launcher;
use super::work_list::WorkList;
use crate::comm::{Comm, HostCall, Progress, host_call};
use crate::device::Stream;
use crate::error::{Error, Result};
use crate::health::{Caller, Health};
use crate::profiler::GroupEvents;

#[derive(Default)]
struct Group {
    depth: u32,
    error: Option<Error>,
    /// Whether its communicators are blocking ones.
    blocking: Option<bool>,
    /// The Rust API's groups have launched when they end, whatever the communicators.
    is_separate: bool,
    host_calls: Vec<HostCall>,
    launcher: Launcher,
    calling: Vec<Calling>,
}

/// Shows a rank's watchdog that a call is under way, in case it never comes to a launch.
struct Calling {
    health: Arc<Health>,
    /// On the host back end a launch lasts until its work is done.
    at_launch: Caller,
}

impl Drop for Calling {
    fn drop(&mut self) {
        self.health.note_caller(Caller::Outside);
    }
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

fn with_group<T>(work: impl FnOnce(&mut Group) -> Result<T>) -> Result<T> {
    let mut work = Some(work);
    let mut run = |group: &mut Group| work.take().map(|work| work(group));
    // A thread that is exiting has lost its group, and may still make bare calls.
    let outcome = GROUP.try_with(|group| run(&mut *group.try_borrow_mut().ok()?));
    outcome
        .unwrap_or_else(|_| run(&mut Group::default()))
        .unwrap_or_else(|| Err(Error::usage("oxccl was called from inside one of its own calls")))
}

pub fn start() -> Result<()> {
    with_group(|group| {
        group.depth += 1;
        Ok(())
    })
}

pub fn end() -> Result<Progress> {
    with_group(|group| {
        group.leave()?;
        group.finish_if_outermost(Launcher::launch)
    })
}

/// Ends the group like [`end`], but launches nothing: `microseconds` is what that would have taken.
pub fn simulate_end(microseconds: &mut Option<f64>) -> Result<Progress> {
    with_group(|group| {
        group.leave()?;
        group.finish_if_outermost(|launcher, _| {
            *microseconds = Some(launcher.estimate()?);
            Ok(Progress::Done)
        })
    })
}

/// Runs the calls of `fill` as one group, now, and leaves alone any group that the thread has open.
/// After an error or a panic, nothing of them is left to be launched later.
pub fn run_separately(fill: impl FnOnce() -> Result<()>) -> Result<Progress> {
    // The last such group that ended, whose buffers serve the next.
    thread_local!(static SPARE: Cell<Option<Group>> = const { Cell::new(None) });

    /// Holds whichever of the two groups is not the thread's at the moment.
    struct SwappedGroup(Option<Group>);

    impl SwappedGroup {
        fn swap(&mut self) -> Result<()> {
            with_group(|group| {
                self.0.iter_mut().for_each(|other| std::mem::swap(group, other));
                Ok(())
            })
        }
    }

    impl Drop for SwappedGroup {
        fn drop(&mut self) {
            let _ = self.swap();
        }
    }

    let spare = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let mut swapped = SwappedGroup(Some(Group { depth: 1, is_separate: true, ..spare }));
    let progress = swapped.swap().and_then(|()| fill()).and_then(|()| end())?;
    swapped.swap()?;
    let ended = swapped.0.take();
    let _ = SPARE.try_with(|spare| spare.set(ended));
    Ok(progress)
}

/// Makes the open group, if any, run nothing and end with `error`.
pub fn fail(error: &Error) {
    let _ = with_group(|group| {
        if group.depth > 0 {
            group.error.get_or_insert_with(|| error.clone());
        }
        Ok(())
    });
}

/// Lets `fill` add operations to those that `comm` has in the group. If it has a profiler,
/// `describe` tells that of them.
pub(super) fn add(
    comm: &Arc<Comm>,
    stream: Stream,
    describe: impl FnOnce(&mut GroupEvents),
    fill: impl FnOnce(&mut WorkList),
) -> Result<Progress> {
    with_group(|group| {
        group.admit(comm)?;
        fill(group.launcher.work_of(comm, stream)?);
        let engine = comm.engine()?;
        if let Some(profiler) = comm.profiler() {
            describe(group.launcher.events_of(profiler, engine, stream, group.depth + 1));
        }
        let health = &engine.health;
        if !group.calling.iter().any(|calling| Arc::ptr_eq(&calling.health, health)) {
            health.note_caller(Caller::Grouping);
            let at_launch =
                if engine.has_streams() { Caller::Launching } else { Caller::Synchronizing };
            group.calling.push(Calling { health: health.clone(), at_launch });
        }
        // A bare call is a group too.
        group.blocking = Some(comm.init.is_blocking());
        group.finish_if_outermost(Launcher::launch)
    })
}

/// Runs `call` now, or at the end of the thread's group.
pub fn defer(call: HostCall) -> Result<Progress> {
    with_group(|group| {
        if let Err(error) = group.admit(&call.comm) {
            // It prints the error, and an init tells the ranks that wait for it.
            return Err(call.give_up(&error));
        }
        if group.host_calls.iter().any(|other| other.clashes_with(&call)) {
            return Err(Error::usage(
                "a group suspends or resumes one communicator twice; do that once",
            ));
        }
        group.host_calls.push(call);
        group.finish_if_outermost(Launcher::launch)
    })
}

impl Group {
    fn admit(&mut self, comm: &Comm) -> Result<()> {
        let blocking = comm.init.is_blocking();
        if self.depth > 0 && *self.blocking.get_or_insert(blocking) != blocking {
            return Err(Error::argument(
                "a group mixes blocking and non-blocking communicators; use two groups",
            ));
        }
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let unmatched =
            || Error::usage("ncclGroupEnd has no matching ncclGroupStart on this thread");
        self.depth = self.depth.checked_sub(1).ok_or_else(unmatched)?;
        Ok(())
    }

    fn finish_if_outermost(
        &mut self,
        launch: impl FnOnce(&mut Launcher, bool) -> Result<Progress>,
    ) -> Result<Progress> {
        if self.depth > 0 {
            return Ok(Progress::Done);
        }
        let host_calls = std::mem::take(&mut self.host_calls);
        // Host calls must follow the launch.
        let may_defer =
            self.blocking.take() == Some(false) && !self.is_separate && host_calls.is_empty();
        self.calling.iter().for_each(|calling| calling.health.note_caller(calling.at_launch));
        let launched = self.error.take().map_or_else(|| launch(&mut self.launcher, may_defer), Err);
        self.calling.clear();
        self.launcher.clear();
        match launched {
            Ok(progress) if host_calls.is_empty() => Ok(progress),
            Ok(_) => host_call::run(host_calls),
            Err(error) => {
                host_calls.into_iter().for_each(|call| _ = call.give_up(&error));
                Err(error)
            }
        }
    }
}
