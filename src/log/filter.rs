//! Which lines are printed, kept in one word so that a disabled line costs one load.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use enumflags2::{BitFlags, bitflags};

/// How much `NCCL_DEBUG` asks for. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    #[default]
    None,
    Version,
    Warn,
    Info,
}

/// The part of the library that an INFO line is about. Users write its name in capitals.
#[bitflags(default = Init | Bootstrap | Env)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub(crate) enum Subsystem {
    Init,
    Bootstrap,
    Env,
    Coll,
    P2p,
    Shm,
    Net,
    Graph,
    Tuning,
    Alloc,
    Proxy,
    Reg,
}

impl Subsystem {
    /// Whether users see this subsystem only when they name it.
    pub(super) const fn is_verbose(self) -> bool {
        !matches!(self, Self::Init | Self::Bootstrap | Self::Env)
    }
}

pub(crate) type Subsystems = BitFlags<Subsystem>;

/// The subsystems whose INFO lines are printed, and `WARNINGS` above them.
static PRINTED: AtomicU32 = AtomicU32::new(0);
const WARNINGS: u32 = 1 << u16::BITS;

pub(super) fn set(level: Level, subsystems: Subsystems) {
    let printed = match level {
        Level::None | Level::Version => 0,
        Level::Warn => WARNINGS,
        Level::Info => WARNINGS | u32::from(subsystems.bits()),
    };
    PRINTED.store(printed, Relaxed);
}

#[inline]
pub(super) fn prints_info(subsystem: Subsystem) -> bool {
    PRINTED.load(Relaxed) & subsystem as u32 != 0
}

#[inline]
pub(super) fn prints_warnings() -> bool {
    PRINTED.load(Relaxed) & WARNINGS != 0
}
