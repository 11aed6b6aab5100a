//! Every variable that has an effect. A test checks docs/configuration.md against this table.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::choices::{Algorithms, Protocols, choice_list};
use super::cta_policy::cta_policy;
use super::distance::{gdr_level, p2p_level};
use super::grammar::{
    Grammar, Reading, any_text, between, lenient, one_of, optional_path, path, positive, seconds,
    subsystem_list, switch,
};
use crate::log::{Level, Subsystems};

pub(super) struct Variable<T> {
    pub name: &'static str,
    pub grammar: fn() -> Grammar<T>,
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
                Variable { name: $name, grammar: || $grammar, default: $default };
        )+

        pub(super) const NAMES: &[&str] = &[$($name),+];

        /// Whether `value` would take effect for the variable `name`, and that variable's default.
        pub(super) fn judge(name: &str, value: &[u8]) -> Option<(bool, &'static str)> {
            match name {
                $($name => {
                    let reading = (($constant.grammar)().read)(value);
                    Some((matches!(reading, Reading::Valid(_) | Reading::Caveat(..)), $default))
                })+
                _ => None,
            }
        }

        /// The name, allowed values, default and description of each variable.
        #[cfg(test)]
        pub(super) fn rows() -> Vec<[String; 4]> {
            vec![$({
                let allowed = ($constant.grammar)().allowed;
                [$name, &allowed, $default, $description.trim()].map(Into::into)
            }),+]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CostsOf {
    Cpu,
    Pcie,
    Xgmi,
    NvLink,
}

const LINKS: &[(&str, CostsOf)] = &[
    ("cpu", CostsOf::Cpu),
    ("pcie", CostsOf::Pcie),
    ("xgmi", CostsOf::Xgmi),
    ("nvlink", CostsOf::NvLink),
];

variables! {
    /// Forces a back end. Otherwise: the GPU runtime already loaded, else hip, cuda, host.
    BACKEND: Backend = "OXCCL_BACKEND", one_of(BACKENDS), default "automatic";
    /// The file to read instead of those in the home directory. Environment only.
    CONF_FILE: PathBuf = "NCCL_CONF_FILE", path(), default "none";
    /// Where to keep tuning profiles, and kernels that hipRTC compiled for an AMD GPU that the build does not cover.
    CACHE_DIR: PathBuf = "OXCCL_CACHE_DIR", path(), default "oxccl in XDG_CACHE_HOME, or in ~/.cache";

    /// How much to log.
    DEBUG: Level = "NCCL_DEBUG", lenient(one_of(LEVELS)), default "NONE";
    /// Which INFO lines to log.
    DEBUG_SUBSYS: Subsystems = "NCCL_DEBUG_SUBSYS", subsystem_list(), default "INIT,BOOTSTRAP,ENV";
    /// Where to log, at WARN and above. `%h` is the host name, `%p` the pid and `%%` a percent sign.
    DEBUG_FILE: PathBuf = "NCCL_DEBUG_FILE", path(), default "stdout";
    /// The profiler plugin: a file, or X for `libnccl-profiler-X.so` or `librccl-profiler-X.so`, or `none`.
    PROFILER_PLUGIN: String = "NCCL_PROFILER_PLUGIN", any_text(), default "libnccl-profiler.so or librccl-profiler.so";
    /// 1 keeps calls out of NVTX tools' timelines. Read at the process's first call.
    NVTX_DISABLE: bool = "NCCL_NVTX_DISABLE", switch(), default "0";
    /// 1 marks calls as roctx ranges. Read at the process's first call.
    LOG_ROCTX: bool = "RCCL_LOG_ROCTX", switch(), default "0";

    /// 1 rules out links through GPU peer memory.
    P2P_DISABLE: bool = "NCCL_P2P_DISABLE", switch(), default "0";
    /// LOC or 0 rules out links through GPU peer memory. Every other level acts as SYS.
    P2P_LEVEL: bool = "NCCL_P2P_LEVEL", p2p_level(), default "SYS";
    /// 1 rules out links through shared host memory.
    SHM_DISABLE: bool = "NCCL_SHM_DISABLE", switch(), default "0";
    /// 0 stages registered buffers, windows and graphs' buffers like any others.
    LOCAL_REGISTER: bool = "NCCL_LOCAL_REGISTER", switch(), default "1";
    /// 0 keeps captured calls from registering their buffers.
    GRAPH_REGISTER: bool = "NCCL_GRAPH_REGISTER", switch(), default "1";
    /// On HIP 7.15 or later, 1 makes `ncclMemAlloc` give virtual memory, so that kernels can read windows. CUDA always does.
    CUMEM_ENABLE: bool = "NCCL_CUMEM_ENABLE", switch(), default "0";
    /// Ranks with different values count as being on different hosts.
    HOSTID: String = "NCCL_HOSTID", any_text(), default "automatic";
    /// Where rank 0 listens, as `HOST:PORT`, so that ranks need not pass a unique id around.
    COMM_ID: String = "NCCL_COMM_ID", any_text(), default "none";
    /// The greatest distance from a GPU to a NIC for GPUDirect. LOC or 0 rules it out; PIX is 1, PXB 2, PHB 3 and SYS 4.
    NET_GDR_LEVEL: u8 = "NCCL_NET_GDR_LEVEL", gdr_level(), default "automatic";
    /// 1 keeps a send to another rail from going through the memory of the local GPU that is near that rail's NIC.
    PXN_DISABLE: bool = "NCCL_PXN_DISABLE", switch(), default "0";
    /// NCCL's XML file that says where GPUs and NICs sit on PCIe.
    TOPO_FILE: PathBuf = "NCCL_TOPO_FILE", path(),
        default "/var/run/nvidia-topologyd/virtualTopology.xml, if it exists";
    /// Where rank 0 writes its host's topology in that format.
    TOPO_DUMP_FILE: PathBuf = "NCCL_TOPO_DUMP_FILE", path(), default "none";

    /// The lower bound on a communicator's thread blocks, as far as they fit.
    MIN_CTAS: u32 = "NCCL_MIN_CTAS", positive(u32::MAX), default "automatic";
    /// The upper bound on a communicator's thread blocks. It wins over a greater lower bound.
    MAX_CTAS: u32 = "NCCL_MAX_CTAS", positive(u32::MAX), default "automatic";
    /// Like `NCCL_MIN_CTAS`. If both are set, the greater applies.
    MIN_NCHANNELS: u32 = "NCCL_MIN_NCHANNELS", positive(u32::MAX), default "automatic";
    /// Like `NCCL_MAX_CTAS`. If both are set, the smaller applies.
    MAX_NCHANNELS: u32 = "NCCL_MAX_NCHANNELS", positive(u32::MAX), default "automatic";
    /// ZERO, or 2, has the copy engines run the collectives that only copy, on buffers in windows.
    CTA_POLICY: bool = "NCCL_CTA_POLICY", cta_policy(), default "DEFAULT";
    /// Bytes of one FIFO between two ranks on one channel, rounded and clamped to a usable size.
    BUFFSIZE: u64 = "NCCL_BUFFSIZE", positive(u64::MAX), default "automatic";
    /// The protocols that collectives may use.
    PROTO: Protocols = "NCCL_PROTO", choice_list(), default "all";
    /// The algorithms that collectives may use.
    ALGO: Algorithms = "NCCL_ALGO", choice_list(), default "all";
    /// The profile that [`oxccl tune`](tune.md) wrote, or a folder of them. Rank 0 reads it for all ranks.
    TUNING: Option<PathBuf> = "OXCCL_TUNING", optional_path(), default "tuning in OXCCL_CACHE_DIR";
    /// 1 makes reductions give the bits that they give on one host, wherever the ranks are. It costs bandwidth.
    REPRODUCIBLE: bool = "OXCCL_REPRODUCIBLE", switch(), default "0";
    /// 1 makes communicators blocking and 0 non-blocking, whatever their configuration says.
    COMM_BLOCKING: bool = "NCCL_COMM_BLOCKING", switch(), default "as configured";

    /// How long an operation may make no progress before the stall is reported.
    STALL_WARNING: Duration = "OXCCL_STALL_WARNING", seconds(), default "60";
    /// How long a rank or a link must be slow before that is logged.
    SLOW_WARNING: Duration = "OXCCL_SLOW_WARNING", seconds(), default "10";
    /// How long an operation may make no progress before that is an error.
    TIMEOUT: Duration = "OXCCL_TIMEOUT", seconds(), default "for ever";
    /// How long another host may be silent before its ranks count as dead.
    HOST_TIMEOUT: Duration = "OXCCL_HOST_TIMEOUT", seconds(), default "60";
    /// Whether a failure ends the process: `exit` at once, `grace` if no call reads it in time, `return` never.
    ON_ERROR: OnError = "OXCCL_ON_ERROR", one_of(ON_ERROR_VALUES), default "grace";
    /// How long a failure may go unread before `grace` ends the process.
    ERROR_GRACE: Duration = "OXCCL_ERROR_GRACE", seconds(), default "600";
    /// Where a rank writes its record of recent operations when it fails.
    RECORD_DIR: Option<PathBuf> = "OXCCL_RECORD_DIR", optional_path(), default "oxccl-UID in TMPDIR, or in /tmp";
    /// The abstract Unix socket on which `oxccl run`, which sets this, learns that a process uses oxccl, or is stuck.
    RUN_SOCKET: String = "OXCCL_RUN_SOCKET", any_text(), default "none";

    /// Test aid: the folder that holds the `sys` and `proc` that describe the machine.
    SYSFS_ROOT: PathBuf = "OXCCL_SYSFS_ROOT", path(), default "/";
    /// Test aid: the host back end runs each block as this many cooperative threads.
    HOST_THREADS: u32 = "OXCCL_HOST_THREADS", between(1, 64), default "off";
    /// Test aid: seeds the order in which those threads run.
    HOST_SEED: u64 = "OXCCL_HOST_SEED", between(0, u64::MAX), default "0";
    /// Test aid: where protocol counters start, to reach their wrap-around quickly.
    FIRST_SEQUENCE: u64 = "OXCCL_FIRST_SEQUENCE", between(0, u64::MAX), default "0";
    /// Test aid: plans calls by the costs of this kind of link, whatever the real one is.
    COSTS_OF: CostsOf = "OXCCL_COSTS_OF", one_of(LINKS), default "the real one";
}
