//! Plans a collective as copies from the peers' buffers in a window, under the zero CTA policy.
//!
//! A rank cannot ask where those buffers are, so it takes them to lie where its own do. The kernels
//! find out whether all ranks took the same place: see `kernels-hip/exec/copy_engines.h`. Each rank
//! therefore chooses alone, and may always choose a kernel.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::algo::{Call, Collective};
use crate::comm::{Comm, Engine};
use crate::device::DeviceCopy;
use crate::error::Error;
use crate::kernel_abi::{Address, TYPE_BITS};
use crate::log;
use crate::mem::Window;

pub struct CopyCall {
    /// Stands for the call and all that it reads. It is never 0.
    pub place: u64,
    /// Puts this rank's data where the peers read it.
    pub first: Option<DeviceCopy>,
    pub copies: Vec<DeviceCopy>,
    /// It keeps the peers' addresses valid.
    pub window: Arc<Window>,
}

/// Why a kernel runs a call after all.
pub enum Obstacle {
    Reduces,
    Setup(Error),
    NoWindow,
    ForeignMemory,
    SwapsInPlace,
    Unmapped(Error),
    Missed,
    Group,
}

impl Obstacle {
    #[cold]
    pub fn log(&self, engine: &Engine) {
        let say = |why: &str| engine.health.log_kernel_for_copies(why, || why.into());
        match self {
            // Nobody expects otherwise.
            Self::Reduces => {
                if log::wants_warning() && log::first_time("copy engines: reductions") {
                    log::warning!("the zero CTA policy leaves reductions to kernels");
                }
            }
            Self::Setup(error) => say(&format!("it cannot use the copy engines: {error}")),
            Self::NoWindow => {
                say("the data that a call's ranks read is in no window; register it with \
                 ncclCommWindowRegister, and pass it on every rank")
            }
            Self::ForeignMemory => say("a buffer is not memory that the GPU's runtime knows"),
            Self::SwapsInPlace => say("an all-to-all is in place; give it two buffers"),
            Self::Unmapped(error) => {
                engine.health.log_kernel_for_copies("copy engines: mapping", || {
                    format!("the runtime cannot map a peer's buffer: {error}")
                })
            }
            Self::Missed => engine.health.log_missed_place(),
            Self::Group => say(
                "a group also has sends, receives, puts, a bias or another communicator; give its \
                 collectives a group of their own",
            ),
        }
    }
}

/// The buffer that peers read, as this rank has it.
struct ReadBuffer {
    start: Address,
    /// Whether it has a part for each rank, of which each holds its own.
    is_in_parts: bool,
    parts: u64,
}

/// Gives nothing, and logs why, if a kernel must run the call.
pub fn plan(comm: &Comm, engine: &Engine, call: &Call) -> Option<CopyCall> {
    // An empty call has nothing to copy, and its kernel only compares it with the peers'.
    let planned = (call.count > 0).then(|| try_plan(comm, engine, call))?;
    planned.inspect_err(|obstacle| obstacle.log(engine)).ok()
}

fn try_plan(comm: &Comm, engine: &Engine, call: &Call) -> Result<CopyCall, Obstacle> {
    use Collective::*;
    let (rank, ranks, bytes) = (comm.rank as u64, comm.ranks as u64, call.bytes());
    let (root, is_root) = (call.root as u64, call.root == comm.rank);
    if call.collective.reduces() {
        return Err(Obstacle::Reduces);
    }
    let setup = engine.copy_setup().map_err(|error| Obstacle::Setup(error.clone()))?;

    // A buffer that the call does not use on this rank may be any number.
    let own_part = call.output.wrapping_add(rank * bytes);
    let input = |parts| ReadBuffer { start: call.input, is_in_parts: false, parts };
    let gathered = ReadBuffer { start: call.output, is_in_parts: true, parts: ranks };
    let candidates = match call.collective {
        AllToAll if call.input == call.output => return Err(Obstacle::SwapsInPlace),
        AllToAll | Scatter => [Some(input(ranks)), None],
        AllGather => [(call.input != own_part).then(|| input(1)), Some(gathered)],
        Gather if call.input == own_part => [Some(gathered), Some(input(1))],
        Gather => [Some(input(1)), None],
        // Only the root has an input, so the others know only where its output is.
        _ => [Some(ReadBuffer { start: call.output, ..input(1) }), None],
    };
    let locate = |read: ReadBuffer| {
        let window = comm.window_holding(read.start, read.parts * bytes)?;
        let offset = read.start - window.buffer;
        Some((window.locate(offset, read.parts * bytes)?, read, offset, window))
    };
    let found = candidates.into_iter().flatten().find_map(locate);
    let (location, read, offset, window) = found.ok_or(Obstacle::NoWindow)?;

    let mut hasher = DefaultHasher::new();
    (location, read.is_in_parts, call.signature() & !TYPE_BITS).hash(&mut hasher);
    let place = hasher.finish() | 1;
    if setup.has_missed(&engine.health, place) {
        return Err(Obstacle::Missed);
    }
    check_buffers(comm, engine, call)?;

    // Where a rank has what this one needs, and where that goes.
    let part = |from: u64| match call.collective {
        AllToAll | Scatter => rank * bytes,
        _ => u64::from(read.is_in_parts) * from * bytes,
    };
    let target = |from: u64| match call.collective {
        Broadcast | Scatter => call.output,
        _ => call.output + from * bytes,
    };
    let is_source = |from: &u64| match call.collective {
        Broadcast | Scatter => *from == root,
        Gather => is_root,
        _ => true,
    };
    let own = is_source(&rank).then(|| {
        let has_parts = matches!(call.collective, AllToAll | Scatter);
        let source = call.input + u64::from(has_parts) * rank * bytes;
        DeviceCopy { target: target(rank), source, bytes }
    });
    let own = own.filter(|copy| copy.source != copy.target);
    let first = own.filter(|copy| copy.target == read.start + part(rank));
    // Each rank starts at another peer, so that copies made in turn use different links.
    let peers = (1..ranks).map(|turn| (rank + turn) % ranks).filter(is_source).map(|from| {
        match window.peer_address(offset + part(from), from as i64).map_err(Obstacle::Unmapped)? {
            // The window is for the network alone.
            0 => Err(Obstacle::NoWindow),
            source => Ok(DeviceCopy { target: target(from), source, bytes }),
        }
    });
    let copies = peers.chain(own.filter(|_| first.is_none()).map(Ok)).collect::<Result<_, _>>()?;
    Ok(CopyCall { place, first, copies, window })
}

/// A copy with pageable memory would wait on the host.
fn check_buffers(comm: &Comm, engine: &Engine, call: &Call) -> Result<(), Obstacle> {
    let (inputs, outputs) = call.collective.extents(comm.ranks as u64, call.root == comm.rank);
    let is_known = |(start, parts): (Address, u64)| {
        let identity = || engine.device.peer_memory()?.identity(start).ok()?;
        parts == 0 || comm.window_holding(start, 1).is_some() || identity().is_some()
    };
    let are_known = [(call.input, inputs), (call.output, outputs)].into_iter().all(is_known);
    are_known.then_some(()).ok_or(Obstacle::ForeignMemory)
}
