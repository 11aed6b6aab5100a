//! Loads the process's profiler plugin, and makes its calls safe.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use oxccl_net::Host;
use rustix_futex_sync::Mutex;

use super::abi::{self, Descriptor, EventFields, EventHandle, InitV4, InitV5, ProfilerTable};
use crate::log;
use crate::os::plugin::{self, PluginLog};
use crate::os::{Library, PerProcess};

/// The events that the plugin wants. It may change this at any time, for all communicators.
static MASK: AtomicI32 = AtomicI32::new(0);

/// By the value of `NCCL_PROFILER_PLUGIN`. The lock is also held over a plugin's init and finalize,
/// since NCCL's example turns away a communicator that comes while another is starting.
static LOADED: PerProcess<Mutex<BTreeMap<Option<String>, Option<LoadedProfiler>>>> =
    PerProcess::new();

#[derive(Clone, Copy)]
struct LoadedProfiler {
    version: u32,
    table: &'static ProfilerTable,
}

// SAFETY: the table is never written, and NCCL too calls its members from any thread.
unsafe impl Send for LoadedProfiler {}

impl LoadedProfiler {
    fn seek(setting: Option<&str>) -> Option<Self> {
        let files = plugin::files(setting, ["libnccl-profiler", "librccl-profiler"]);
        let open = |file: &String| Some((file.clone(), plugin::open(file).transpose()?));
        let why = match files.iter().find_map(open) {
            Some((file, library)) => match library.and_then(Self::newest_in) {
                Ok(loaded) => {
                    let (name, version) = (loaded.name(), loaded.version);
                    log::info!(Init, "PROFILER/Plugin: Loaded {name} (v{version}) from {file}");
                    return Some(loaded);
                }
                Err(why) => format!("{file}: {why}"),
            },
            None if setting.is_none() || files.is_empty() => return None,
            None => format!("found none of {}", files.join(", ")),
        };
        log::alert!(
            "going on without the profiler plugin ({why}); NCCL_PROFILER_PLUGIN=none skips it"
        );
        None
    }

    fn newest_in(library: Library) -> Result<Self, String> {
        let table_of = |version| {
            // SAFETY: these names are reserved for the tables, and the library stays loaded.
            let table = unsafe { library.symbol(&format!("ncclProfiler_v{version}")) };
            Some(Self { version, table: table.ok()? })
        };
        let loaded = (4..=7).rev().find_map(table_of).ok_or("it has no ncclProfiler_v4 to _v7")?;
        let ProfilerTable { init, start, stop, record, finalize, .. } = loaded.table;
        match init.and(*start).and(*stop).and(*record).and(*finalize).is_some() {
            true => Ok(loaded),
            false => Err(format!("a member of its ncclProfiler_v{} is NULL", loaded.version)),
        }
    }

    fn name(self) -> String {
        // SAFETY: the name is NULL or a C string.
        let name = unsafe { self.table.name.as_ref().map(|name| CStr::from_ptr(name)) };
        name.unwrap_or(c"a plugin").to_string_lossy().into_owned()
    }
}

/// What a plugin is told of a communicator.
pub struct CommIdentity<'a> {
    pub hash: u64,
    pub label: Option<&'a str>,
    pub hosts: usize,
    pub ranks: usize,
    pub rank: usize,
}

/// The plugin's state for one communicator. Dropping it finalizes that.
pub struct ProfilerContext {
    plugin: LoadedProfiler,
    raw: usize,
    rank: c_int,
    /// Plugins keep its address.
    _label: Option<CString>,
}

impl ProfilerContext {
    /// `None` if there is no plugin, or it declines.
    pub fn new(setting: Option<&str>, comm: &CommIdentity) -> Option<Self> {
        let mut loaded = LOADED.get().lock();
        let seek = || LoadedProfiler::seek(setting);
        let plugin = (*loaded.entry(setting.map(Into::into)).or_insert_with(seek))?;
        let label = comm.label.and_then(|label| CString::new(label).ok());
        let name = label.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let [hosts, ranks, rank] = [comm.hosts, comm.ranks, comm.rank].map(|it| it as c_int);
        let logger = oxccl_net::import::logger(&(Arc::new(PluginLog) as Arc<dyn Host>));
        let (mut raw, mask, init) = (0, MASK.as_ptr(), plugin.table.init?);
        // SAFETY: the version gives the function's type, and the mask and the name outlast the context.
        let code = unsafe {
            if plugin.version == 4 {
                let init = std::mem::transmute::<InitV5, InitV4>(init);
                init(&mut raw, mask, name, comm.hash, hosts, ranks, rank, logger)
            } else {
                init(&mut raw, comm.hash, mask, name, hosts, ranks, rank, logger)
            }
        };
        if code != 0 {
            let name = plugin.name();
            log::warning!(
                "rank {rank} goes on without the profiler {name}, whose init returned {code}"
            );
            return None;
        }
        Some(Self { plugin, raw, rank, _label: label })
    }

    /// Whether calls have events of their own, which are then the parents of their operations'.
    pub fn has_api_events(&self) -> bool {
        self.plugin.version > 4
    }

    /// The events to raise now: those that the plugin asks for, and their ancestors.
    pub fn wanted(&self) -> u64 {
        let mut mask = MASK.load(Relaxed) as u64;
        let mut add = |parents, children| mask |= if mask & children != 0 { parents } else { 0 };
        add(abi::COLL | abi::P2P, abi::KERNEL_CHANNEL | abi::NETWORK);
        add(abi::GROUP | abi::COLL_API, abi::COLL);
        add(abi::GROUP | abi::P2P_API, abi::P2P);
        add(abi::GROUP_API, abi::GROUP | abi::COLL_API | abi::P2P_API | abi::KERNEL_LAUNCH);
        if self.has_api_events() { mask } else { mask & (abi::GROUP_API - 1) }
    }

    /// Starts an event of `kind` if that is among the `wanted`. A plugin's errors are its own affair.
    pub fn start(
        &self,
        wanted: u64,
        kind: u64,
        parent: EventHandle,
        fill: impl FnOnce(&mut EventFields),
    ) -> EventHandle {
        let mut handle = EventHandle::NULL;
        if let Some(start) = self.plugin.table.start.filter(|_| wanted & kind != 0) {
            let fields = EventFields { none: [0; 14] };
            let mut descriptor = Descriptor { kind, parent, rank: self.rank, fields };
            fill(&mut descriptor.fields);
            // SAFETY: the context is live, and the descriptor is the interface's.
            unsafe { start(self.raw, &mut handle, &mut descriptor) };
        }
        handle
    }

    pub fn record(&self, event: EventHandle, state: c_int, mut argument: Option<u64>) {
        if let Some(record) = self.plugin.table.record.filter(|_| event != EventHandle::NULL) {
            // SAFETY: the handle is this context's, and the union of arguments is one word.
            unsafe { record(event, state, argument.as_mut()) };
        }
    }

    pub fn stop(&self, event: EventHandle) {
        if let Some(stop) = self.plugin.table.stop.filter(|_| event != EventHandle::NULL) {
            // SAFETY: the handle is this context's.
            unsafe { stop(event) };
        }
    }
}

impl Drop for ProfilerContext {
    fn drop(&mut self) {
        // Plugins that made no context do not expect the call.
        if let Some(finalize) = self.plugin.table.finalize.filter(|_| self.raw != 0) {
            let _alone = LOADED.get().lock();
            // SAFETY: the context is not used again.
            unsafe { finalize(self.raw) };
        }
    }
}
