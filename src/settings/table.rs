//! Every variable that has an effect. A test checks docs/configuration.md against this table.

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::choices::{AlgoChoice, ChoiceList, ProtoChoice};
use super::distance::{GdrLevel, P2pLevel};
use super::grammar::{
    Between, FilePath, Lenient, OneOf, OptionalPath, Positive, Seconds, SubsystemList, Switch, Text,
};
use crate::log::Level;

pub(super) struct Variable<G> {
    pub name: &'static str,
    pub grammar: G,
    /// What happens when it is not set, in words.
    pub default: &'static str,
}

macro_rules! variables {
    ($(
        #[doc = $description:literal]
        $constant:ident: $kind:ty = $name:literal, $grammar:expr, default $default:literal;
    )+) => {
        $(
            #[doc = $description]
            pub(super) const $constant: Variable<$kind> =
                Variable { name: $name, grammar: $grammar, default: $default };
        )+

        pub(super) const NAMES: &[&str] = &[$($name),+];

        /// The name, allowed values, default and description of each variable.
        #[cfg(test)]
        pub(super) fn rows() -> Vec<[String; 4]> {
            use super::grammar::Grammar;
            vec![$(
                [$name, &$constant.grammar.allowed(), $default, $description.trim()].map(Into::into)
            ),+]
        }
    };
}

/// What runs the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Backend {
    Hip,
    Cuda,
    Host,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}

const BACKENDS: &[(&str, Backend)] =
    &[("hip", Backend::Hip), ("cuda", Backend::Cuda), ("host", Backend::Host)];

const LEVELS: &[(&str, Level)] = &[
    ("NONE", Level::None),
    ("ERROR", Level::None),
    ("VERSION", Level::Version),
    ("WARN", Level::Warn),
    ("ATTN", Level::Warn),
    ("INFO", Level::Info),
    ("ABORT", Level::Info),
    ("TRACE", Level::Info),
];

#[derive(Clone, Copy)]
pub(super) enum OnError {
    Grace,
    Return,
    Exit,
}

const ON_ERROR_VALUES: &[(&str, OnError)] =
    &[("grace", OnError::Grace), ("return", OnError::Return), ("exit", OnError::Exit)];

variables! {
    /// Forces a back end. Otherwise: the GPU runtime already loaded, else hip, cuda, host.
    BACKEND: OneOf<Backend> = "OXCCL_BACKEND", OneOf(BACKENDS), default "automatic";
    /// The file to read instead of those in the home directory. Environment only.
    CONF_FILE: FilePath = "NCCL_CONF_FILE", FilePath, default "none";
    /// Where to keep kernels that hipRTC compiled for an AMD GPU that the build does not cover.
    CACHE_DIR: FilePath = "OXCCL_CACHE_DIR", FilePath, default "oxccl in XDG_CACHE_HOME, or in ~/.cache";

    /// How much to log.
    DEBUG: Lenient<OneOf<Level>> = "NCCL_DEBUG", Lenient(OneOf(LEVELS)), default "NONE";
    /// Which INFO lines to log.
    DEBUG_SUBSYS: SubsystemList = "NCCL_DEBUG_SUBSYS", SubsystemList, default "INIT,BOOTSTRAP,ENV";
    /// Where to log, at WARN and above. `%h` is the host name, `%p` the pid and `%%` a percent sign.
    DEBUG_FILE: FilePath = "NCCL_DEBUG_FILE", FilePath, default "stdout";

    /// 1 rules out links through GPU peer memory.
    P2P_DISABLE: Switch = "NCCL_P2P_DISABLE", Switch, default "0";
    /// LOC or 0 rules out links through GPU peer memory. Every other level acts as SYS.
    P2P_LEVEL: P2pLevel = "NCCL_P2P_LEVEL", P2pLevel, default "SYS";
    /// 1 rules out links through shared host memory.
    SHM_DISABLE: Switch = "NCCL_SHM_DISABLE", Switch, default "0";
    /// 0 stages registered buffers and windows like any others.
    LOCAL_REGISTER: Switch = "NCCL_LOCAL_REGISTER", Switch, default "1";
    /// Ranks with different values count as being on different hosts.
    HOSTID: Text = "NCCL_HOSTID", Text, default "automatic";
    /// Where rank 0 listens, as `HOST:PORT`, so that ranks need not pass a unique id around.
    COMM_ID: Text = "NCCL_COMM_ID", Text, default "none";
    /// The greatest distance from a GPU to a NIC for GPUDirect. LOC or 0 rules it out; PIX is 1, PXB 2, PHB 3 and SYS 4.
    NET_GDR_LEVEL: GdrLevel = "NCCL_NET_GDR_LEVEL", GdrLevel, default "automatic";

    /// The lower bound on a communicator's thread blocks, as far as they fit.
    MIN_CTAS: Positive<u32> = "NCCL_MIN_CTAS", Positive(u32::MAX), default "automatic";
    /// The upper bound on a communicator's thread blocks. It wins over a greater lower bound.
    MAX_CTAS: Positive<u32> = "NCCL_MAX_CTAS", Positive(u32::MAX), default "automatic";
    /// Like `NCCL_MIN_CTAS`. If both are set, the greater applies.
    MIN_NCHANNELS: Positive<u32> = "NCCL_MIN_NCHANNELS", Positive(u32::MAX), default "automatic";
    /// Like `NCCL_MAX_CTAS`. If both are set, the smaller applies.
    MAX_NCHANNELS: Positive<u32> = "NCCL_MAX_NCHANNELS", Positive(u32::MAX), default "automatic";
    /// Bytes of one FIFO between two ranks on one channel, rounded and clamped to a usable size.
    BUFFSIZE: Positive<u64> = "NCCL_BUFFSIZE", Positive(u64::MAX), default "automatic";
    /// The protocols that collectives may use.
    PROTO: ChoiceList<ProtoChoice> = "NCCL_PROTO", ChoiceList(PhantomData), default "all";
    /// The algorithms that collectives may use.
    ALGO: ChoiceList<AlgoChoice> = "NCCL_ALGO", ChoiceList(PhantomData), default "all";
    /// 1 makes reductions give the bits that they give on one host, wherever the ranks are. It costs bandwidth.
    REPRODUCIBLE: Switch = "OXCCL_REPRODUCIBLE", Switch, default "0";
    /// 1 makes communicators blocking and 0 non-blocking, whatever their configuration says.
    COMM_BLOCKING: Switch = "NCCL_COMM_BLOCKING", Switch, default "as configured";

    /// How long an operation may make no progress before the stall is reported.
    STALL_WARNING: Seconds = "OXCCL_STALL_WARNING", Seconds, default "60";
    /// How long an operation may make no progress before that is an error.
    TIMEOUT: Seconds = "OXCCL_TIMEOUT", Seconds, default "for ever";
    /// How long another host may be silent before its ranks count as dead.
    HOST_TIMEOUT: Seconds = "OXCCL_HOST_TIMEOUT", Seconds, default "60";
    /// Whether a failure ends the process: `exit` at once, `grace` if no call reads it in time, `return` never.
    ON_ERROR: OneOf<OnError> = "OXCCL_ON_ERROR", OneOf(ON_ERROR_VALUES), default "grace";
    /// How long a failure may go unread before `grace` ends the process.
    ERROR_GRACE: Seconds = "OXCCL_ERROR_GRACE", Seconds, default "600";
    /// Where a rank writes its record of recent operations when it fails.
    RECORD_DIR: OptionalPath = "OXCCL_RECORD_DIR", OptionalPath, default "oxccl-UID in TMPDIR, or in /tmp";
    /// The abstract Unix socket on which `oxccl run`, which sets this, learns that a process uses oxccl.
    RUN_SOCKET: Text = "OXCCL_RUN_SOCKET", Text, default "none";

    /// Test aid: the folder that holds the `sys` and `proc` that describe the machine.
    SYSFS_ROOT: FilePath = "OXCCL_SYSFS_ROOT", FilePath, default "/";
    /// Test aid: the host back end runs each block as this many cooperative threads.
    HOST_THREADS: Between<u32> = "OXCCL_HOST_THREADS", Between(1, 64), default "off";
    /// Test aid: seeds the order in which those threads run.
    HOST_SEED: Between<u64> = "OXCCL_HOST_SEED", Between(0, u64::MAX), default "0";
    /// Test aid: where protocol counters start, to reach their wrap-around quickly.
    FIRST_SEQUENCE: Between<u64> = "OXCCL_FIRST_SEQUENCE", Between(0, u64::MAX), default "0";
}
