//! A plugin's C table as a [`Net`]. Calls reach the plugin on the caller's thread, and in the order
//! that NCCL makes them, since that is all that plugins are tested with. Where a plugin's connect
//! or accept waits for the peer, so does polling its opening.

mod connection;
mod devices;
mod logger;
mod opening;
mod plugin;

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

pub use self::logger::to as logger;
use self::plugin::{Plugin, text};
use crate::c::{self, Table, Version};
use crate::{Error, ErrorKind, Handle, Host, Net, Opening, Properties, Result};

type Start = unsafe fn(Found, &Arc<dyn Host>) -> Result<Arc<dyn Net>>;

const NEWEST_FIRST: [(u32, Start); 7] = [
    (12, start::<c::V12>),
    (11, start::<c::V11>),
    (10, start::<c::V10>),
    (9, start::<c::V9>),
    (8, start::<c::V8>),
    (7, start::<c::V7>),
    (6, start::<c::V6>),
];

/// The newest table of a library, not yet initialised.
#[derive(Clone, Debug)]
pub struct Found {
    pub name: String,
    pub version: u32,
    table: NonNull<c_void>,
    start: Start,
}

/// Looks for the tables with `symbol`, which gives the address of a name.
///
/// # Safety
/// What `symbol` finds must be a plugin's table of that version, and stay loaded for good.
pub unsafe fn find(symbol: impl Fn(&str) -> Option<NonNull<c_void>>) -> Result<Found> {
    let (version, start, table) = NEWEST_FIRST
        .into_iter()
        .find_map(|(n, start)| Some((n, start, symbol(&format!("ncclNetPlugin_v{n}"))?)))
        .ok_or_else(|| unusable("it exports none of ncclNetPlugin_v6 to ncclNetPlugin_v12"))?;
    // SAFETY: every version begins with the name.
    let name = unsafe { text(table.cast::<*const c_char>().read()) };
    Ok(Found {
        name: name.ok_or_else(|| unusable("its table has no name"))?,
        version,
        table,
        start,
    })
}

impl Found {
    /// Tells one library's table from another's.
    pub fn address(&self) -> usize {
        self.table.addr().get()
    }

    /// Initialises the plugin and checks its devices, of which there may be none.
    ///
    /// # Safety
    /// Before version 11, a process may do this once for each table.
    pub unsafe fn start(self, host: &Arc<dyn Host>) -> Result<Arc<dyn Net>> {
        // SAFETY: `find` paired the function with the table's version.
        unsafe { (self.start)(self, host) }
    }
}

fn unusable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidUsage, why)
}

fn missing_members<V: Version>(table: &Table<V>) -> Vec<&'static str> {
    let members = [
        ("init", table.init.is_some()),
        ("devices", table.devices.is_some()),
        ("getProperties", table.get_properties.is_some()),
        ("listen", table.listen.is_some()),
        ("connect", table.connect.is_some()),
        ("accept", table.accept.is_some()),
        ("regMr", table.reg_mr.is_some()),
        ("deregMr", table.dereg_mr.is_some()),
        ("isend", table.isend.is_some()),
        ("irecv", table.irecv.is_some()),
        ("test", table.test.is_some()),
        ("closeSend", table.close_send.is_some()),
        ("closeRecv", table.close_recv.is_some()),
        ("closeListen", table.close_listen.is_some()),
    ];
    members.into_iter().filter(|(_, present)| !present).map(|(name, _)| name).collect()
}

unsafe fn start<V: Version>(found: Found, host: &Arc<dyn Host>) -> Result<Arc<dyn Net>> {
    // SAFETY: the table is of this version, and is never unloaded.
    let table = unsafe { found.table.cast::<Table<V>>().as_ref() };
    let (name, missing) = (found.name, missing_members(table));
    if !missing.is_empty() {
        return Err(unusable(format!("net plugin {name}: it has no {}", missing.join(", "))));
    }
    // SAFETY: the caller vouches that init may be called.
    let mut plugin = unsafe { Plugin::init(name, table, logger::to(host), None) }?;
    (plugin.devices, plugin.max_message) = devices::enumerate(&plugin)?;
    Ok(Arc::new(Arc::new(plugin)))
}

impl<V: Version> Net for Arc<Plugin<V>> {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> &[Properties] {
        &self.devices
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        opening::listen(self, self.index(device)?)
    }

    fn connect(&self, device: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        Ok(opening::connect(self, self.index(device)?, handle))
    }

    fn with_traffic_class(&self, class: u8) -> Result<Option<Arc<dyn Net>>> {
        let plugin = Plugin::with_traffic_class(self, class)?;
        Ok(plugin.map(|plugin| Arc::new(plugin) as Arc<dyn Net>))
    }
}
