//! Settings from the environment and the configuration files.
//!
//! `table` declares them and docs/configuration.md describes them. This is the only module that
//! reads the environment: `getenv` on a thread of ours would race with the application's `setenv`.

#![forbid(unsafe_code)]

mod choices;
mod cta_policy;
mod distance;
mod file;
mod grammar;
mod launcher;
mod network;
mod notices;
pub(crate) mod parameters;
mod reader;
mod run;
mod sources;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod tools;
mod tuning;
mod unused;

use std::path::PathBuf;
use std::time::Duration;

use crate::error::Result;
use crate::log;
pub(crate) use choices::{AlgoChoice, Algorithms, ProtoChoice, Protocols};
pub(crate) use file::read_text;
use launcher::JobTask;
pub(crate) use network::Variables;
pub(crate) use notices::Notices;
use reader::Reader;
pub use run::RunReport;
pub(crate) use run::report_to_run;
use sources::Sources;
use table::OnError;
pub(crate) use table::{Backend, CostsOf};
pub(crate) use tools::ToolSettings;
pub use tuning::TuningPlace;

/// The user's settings at one moment. `None` leaves the choice to the library.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    pub backend: Option<Backend>,
    /// For kernels compiled at run time, and tuning profiles. `None` if the user has no home.
    pub cache_dir: Option<PathBuf>,
    /// `Some(None)` if the user wants no tuning profile.
    pub tuning: Option<Option<PathBuf>>,
    pub p2p_disable: bool,
    pub shm_disable: bool,
    /// Whether registered buffers may spare collectives their staging.
    pub local_register: bool,
    pub graph_register: bool,
    /// Whether `ncclMemAlloc` should give virtual memory where that is not the default.
    pub virtual_memory: bool,
    pub host_id: Option<String>,
    /// `NCCL_COMM_ID`, as it was written.
    pub comm_id: Option<String>,
    pub network: Variables,
    /// Whether `NCCL_NET` in `network` is really `config.netName`.
    pub net_is_from_config: bool,
    /// `config.trafficClass`, for a plugin. The built-in RDMA transport finds it in `network`.
    pub traffic_class: Option<u8>,
    /// The greatest distance for GPUDirect: 0 none, 1 PIX, 2 PXB, 3 PHB, 4 SYS.
    pub gdr_level: Option<u8>,
    pub pxn_disable: bool,
    pub topo_file: Option<PathBuf>,
    pub topo_dump_file: Option<PathBuf>,
    /// At least 1, and no more than `max_ctas`.
    pub min_ctas: Option<u32>,
    /// At least 1.
    pub max_ctas: Option<u32>,
    /// Whether `NCCL_CTA_POLICY` asks for no blocks.
    pub zero_ctas: Option<bool>,
    /// Bytes of one FIFO between two ranks on one channel; at least 1.
    pub buffsize: Option<u64>,
    pub comm_blocking: Option<bool>,
    pub protocols: Protocols,
    pub algorithms: Algorithms,
    /// Whether reductions keep rank order across hosts.
    pub reproducible: bool,
    pub stall_warning: Duration,
    pub slow_warning: Duration,
    /// `None` waits for ever.
    pub timeout: Option<Duration>,
    pub host_timeout: Duration,
    /// How long a failure may go unread before the process ends. `None` is for ever.
    pub error_grace: Option<Duration>,
    /// This process's task in each launcher that started it, the innermost first.
    pub launchers: Vec<JobTask>,
    /// For flight records. `None` if the user wants none.
    pub record_dir: Option<PathBuf>,
    pub profiler_plugin: Option<String>,
    /// Read here too, so that a bad value is an error.
    pub tools: ToolSettings,
    /// Where `oxccl run` listens.
    pub run_socket: Option<String>,
    /// The folder that holds `sys` and `proc`.
    pub sysfs_root: PathBuf,
    /// Cooperative threads in each block of the host back end.
    pub host_threads: Option<u32>,
    /// Seeds the order in which those threads run.
    pub host_seed: u64,
    /// Where protocol counters start.
    pub first_sequence: u64,
    pub costs_of: Option<CostsOf>,
    /// What the user is yet to be warned of.
    pub notices: Notices,
}

impl Default for Settings {
    fn default() -> Self {
        Self::from_reader(&mut Reader::new(&Sources::default()))
    }
}

impl Settings {
    /// Reads the environment and the files, configures logging, and logs what is new in them.
    /// Warnings are left in `notices`, unless this fails.
    ///
    /// Call this only on a thread of the application's.
    pub(crate) fn read() -> Result<Self> {
        let sources = Sources::of_this_process();
        let mut reader = Reader::new(&sources);
        configure_log(&mut reader);
        let mut settings = Self::from_reader(&mut reader);
        settings.cache_dir = settings.cache_dir.or_else(|| sources.default_cache_dir());
        settings.launchers = JobTask::all();
        log_applied(&reader);
        let (warnings, unused) = (reader.warnings.clone(), find_unused(&sources));
        settings.notices = Notices { warnings, unused };
        if let Some(name) = &settings.run_socket {
            _ = report_to_run(name, RunReport::Use);
        }
        reader.finish().inspect_err(|_| settings.notices.give()).map(|()| settings)
    }

    pub(crate) fn tuning_place(&self) -> Option<TuningPlace> {
        match &self.tuning {
            Some(named) => named.clone().map(TuningPlace::at),
            None => self.cache_dir.as_deref().map(TuningPlace::in_cache),
        }
    }

    /// Takes the network fields of an `ncclConfig_t`, where no variable overrides them.
    pub(crate) fn add_config(&mut self, net_name: Option<&str>, traffic_class: Option<u8>) {
        self.net_is_from_config = net_name.is_some_and(|name| self.network.add("NCCL_NET", name));
        self.traffic_class = traffic_class;
        let Some(class) = traffic_class else { return };
        // As in NCCL, it is RoCE's traffic class and InfiniBand's service level, which has 4 bits.
        self.network.add("NCCL_IB_TC", &class.to_string());
        if class < 16 {
            self.network.add("NCCL_IB_SL", &class.to_string());
        }
    }

    /// What `bytes` would set as the only configuration file. Reads, prints and changes nothing.
    pub(crate) fn parse_file(bytes: &[u8]) -> Result<Self> {
        let mut sources = Sources::default();
        sources.add_lines("nccl.conf", bytes);
        let mut reader = Reader::new(&sources);
        let settings = Self::from_reader(&mut reader);
        reader.finish().map(|()| settings)
    }

    fn from_reader(reader: &mut Reader) -> Self {
        const MINUTE: Duration = Duration::from_secs(60);
        let p2p_off = [reader.get(&table::P2P_DISABLE), reader.get(&table::P2P_LEVEL)];
        // Both spellings of a bound apply, and the upper bound wins a conflict, as in NCCL.
        let upper = [reader.get(&table::MAX_CTAS), reader.get(&table::MAX_NCHANNELS)];
        let lower = [reader.get(&table::MIN_CTAS), reader.get(&table::MIN_NCHANNELS)];
        let max_ctas = upper.into_iter().flatten().min();
        let min_ctas =
            lower.into_iter().flatten().max().map(|min| min.min(max_ctas.unwrap_or(min)));
        Self {
            backend: reader.get(&table::BACKEND),
            cache_dir: reader.get(&table::CACHE_DIR),
            tuning: reader.get(&table::TUNING),
            p2p_disable: p2p_off.contains(&Some(true)),
            shm_disable: reader.get(&table::SHM_DISABLE).unwrap_or(false),
            local_register: reader.get(&table::LOCAL_REGISTER).unwrap_or(true),
            graph_register: reader.get(&table::GRAPH_REGISTER).unwrap_or(true),
            virtual_memory: reader.get(&table::CUMEM_ENABLE).unwrap_or(false),
            host_id: reader.get(&table::HOSTID),
            comm_id: reader.get(&table::COMM_ID),
            network: Variables::read(reader),
            net_is_from_config: false,
            traffic_class: None,
            gdr_level: reader.get(&table::NET_GDR_LEVEL),
            pxn_disable: reader.get(&table::PXN_DISABLE).unwrap_or(false),
            topo_file: reader.get(&table::TOPO_FILE),
            topo_dump_file: reader.get(&table::TOPO_DUMP_FILE),
            min_ctas,
            max_ctas,
            zero_ctas: reader.get(&table::CTA_POLICY),
            buffsize: reader.get(&table::BUFFSIZE),
            comm_blocking: reader.get(&table::COMM_BLOCKING),
            protocols: reader.get(&table::PROTO).unwrap_or_default(),
            algorithms: reader.get(&table::ALGO).unwrap_or_default(),
            reproducible: reader.get(&table::REPRODUCIBLE).unwrap_or(false),
            stall_warning: reader.get(&table::STALL_WARNING).unwrap_or(MINUTE),
            slow_warning: reader.get(&table::SLOW_WARNING).unwrap_or(Duration::from_secs(10)),
            timeout: reader.get(&table::TIMEOUT),
            host_timeout: reader.get(&table::HOST_TIMEOUT).unwrap_or(MINUTE),
            error_grace: match (reader.get(&table::ON_ERROR), reader.get(&table::ERROR_GRACE)) {
                (Some(OnError::Return), _) => None,
                (Some(OnError::Exit), _) => Some(Duration::ZERO),
                (Some(OnError::Grace) | None, grace) => Some(grace.unwrap_or(10 * MINUTE)),
            },
            launchers: Vec::new(),
            record_dir: reader
                .get(&table::RECORD_DIR)
                .unwrap_or_else(|| Some(reader.sources.default_record_dir())),
            profiler_plugin: reader.get(&table::PROFILER_PLUGIN),
            tools: ToolSettings::from_reader(reader),
            run_socket: reader.get(&table::RUN_SOCKET),
            sysfs_root: reader.get(&table::SYSFS_ROOT).unwrap_or_else(|| "/".into()),
            host_threads: reader.get(&table::HOST_THREADS),
            host_seed: reader.get(&table::HOST_SEED).unwrap_or(0),
            first_sequence: reader.get(&table::FIRST_SEQUENCE).unwrap_or(0),
            costs_of: reader.get(&table::COSTS_OF),
            notices: Notices::default(),
        }
    }
}

/// The variables that have no effect, and those whose value is passed over in whole or in part.
/// Leaves out those meant for other software, and the bad values that make `Settings::read` fail.
///
/// Prints nothing. Call this only on a thread of the application's.
pub(crate) fn ignored() -> Vec<String> {
    ignored_in(&Sources::of_this_process())
}

fn ignored_in(sources: &Sources) -> Vec<String> {
    let mut reader = Reader::new(sources);
    log_config(&mut reader);
    Settings::from_reader(&mut reader);
    let unused = unused::find(sources).filter(|unused| !unused.is_foreign());
    let unused = unused.map(|unused| reader::ignored(&unused.name, &unused.origin, unused.reason));
    reader.passed_over.into_iter().chain(unused).collect()
}

/// `NCCL_TOPO_FILE` as it is now, since a plugin such as aws-ofi-nccl sets it as it starts.
///
/// Call this only where a plugin has just started: that has used the environment too.
pub(crate) fn topo_file_of_plugin() -> Option<PathBuf> {
    Reader::new(&Sources::of_this_process()).get(&table::TOPO_FILE)
}

/// Reads the debug settings alone. Call this only on a thread of the application's.
pub(crate) fn reread_debug() {
    let sources = Sources::of_this_process();
    let mut reader = Reader::new(&sources);
    configure_log(&mut reader);
    log_applied(&reader);
    Notices { warnings: reader.warnings, unused: Vec::new() }.give();
}

fn log_config(reader: &mut Reader) -> log::LogConfig {
    log::LogConfig {
        level: reader.get(&table::DEBUG).unwrap_or_default(),
        subsystems: reader.get(&table::DEBUG_SUBSYS).unwrap_or_default(),
        file: reader.get(&table::DEBUG_FILE),
        time_zone: reader.sources.time_zone.clone(),
    }
}

fn configure_log(reader: &mut Reader) {
    if let Err(cause) = log::configure(log_config(reader)) {
        reader.warn(table::DEBUG_FILE.name, &format!("cannot be opened: {cause}; using stdout"));
        // Only the first reading tries to open it, and the cause may be this process's own.
        Notices { warnings: Vec::from_iter(reader.warnings.pop()), unused: Vec::new() }.give();
    }
}

fn log_applied(reader: &Reader) {
    for line in &reader.applied {
        // Checked first, so that a line is not used up while nobody listens.
        if log::wants_info(log::Subsystem::Env) && log::first_time(line) {
            log::info!(Env, "{line}");
        }
    }
}

/// Those that are meant for other software are only logged.
fn find_unused(sources: &Sources) -> Vec<unused::Unused> {
    let (mut foreign, ours): (Vec<_>, _) = unused::find(sources).partition(|it| it.is_foreign());
    foreign.retain(|unused| log::first_time(&unused.name));
    if !foreign.is_empty() {
        log::info!(Env, "{}", unused::describe(&foreign));
    }
    ours
}
