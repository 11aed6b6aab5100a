//! What a plugin keeps for the whole process: its transport, its caller's logger, and its connects.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use crate::c::{self, Logger, Status};
use crate::{Connection, Error, ErrorKind, Handle, Host, Level, Net, Opening, Properties, Result};

/// What a plugin offers.
pub trait Transport {
    /// As `NCCL_NET` is to spell it.
    const NAME: &'static CStr;

    /// Called until it has succeeded once.
    fn open(host: Arc<dyn Host>) -> Result<Arc<dyn Net>>;
}

/// A power of two that fits an `int`, in which `test` reports lengths.
const LONGEST_MESSAGE: usize = 1 << 30;

/// The caller's logger and our name.
static LOG: Mutex<Option<(Logger, &'static CStr)>> = Mutex::new(None);
static OPENED: OnceLock<Opened> = OnceLock::new();
/// Connects in progress. The handle has no room to hold them.
static CONNECTS: Mutex<BTreeMap<Handle, Connect>> = Mutex::new(BTreeMap::new());

/// A connect in progress, with the context that began it.
type Connect = (usize, Box<dyn Opening>);

struct Opened {
    net: Arc<dyn Net>,
    /// Each device's name and PCI path. Callers keep the pointers.
    strings: Vec<(CString, Option<CString>)>,
}

pub fn misuse(what: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, what)
}

fn c_string(text: impl AsRef<[u8]>) -> CString {
    let bytes: Vec<_> = text.as_ref().iter().copied().filter(|&byte| byte != 0).collect();
    CString::new(bytes).unwrap_or_default()
}

fn log(level: Level, message: &str) {
    const INIT_AND_NET: c_ulong = 1 | 16;
    let Some((logger, name)) = *LOG.lock() else { return };
    let level = if level == Level::Warning { c::LOG_WARN } else { c::LOG_INFO };
    let (format, name, message) = (c"NET/%s: %s".as_ptr(), name.as_ptr(), c_string(message));
    // SAFETY: the format takes two strings.
    unsafe { logger(level, INIT_AND_NET, name, 0, format, name, message.as_ptr()) };
}

/// Runs a member's work. The C interface returns only a number, so the reason is logged.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Internal, "a panic; this is a bug in oxccl, please report it"))
    });
    let Err(error) = outcome else { return c::SUCCESS };
    log(Level::Warning, &error.message);
    error.kind as Status
}

/// The variables as they were at init, so that no thread of the transport's races a `setenv`.
struct Environment(BTreeMap<String, String>);

impl Environment {
    fn read() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().trim().to_owned();
        let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self(all.filter(|(name, value)| name.contains("CCL_") && !value.is_empty()).collect())
    }
}

impl Host for Environment {
    fn variable(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    fn log(&self, level: Level, message: &str) {
        log(level, message);
    }
}

/// Opens the transport if need be, and gives a new context.
pub fn init<T: Transport>(logger: Option<Logger>) -> Result<usize> {
    static CONTEXTS: Mutex<usize> = Mutex::new(0);
    let mut contexts = CONTEXTS.lock();
    *LOG.lock() = logger.map(|logger| (logger, T::NAME));
    if OPENED.get().is_none() {
        let net = T::open(Arc::new(Environment::read()))?;
        let strings = |device: &Properties| {
            let path = device.pci_path.as_ref().map(|path| c_string(path.as_os_str().as_bytes()));
            (c_string(&device.name), path)
        };
        let strings = net.devices().iter().map(strings).collect();
        OPENED.get_or_init(|| Opened { net, strings });
    }
    *contexts += 1;
    Ok(*contexts)
}

/// Ends the connects that an aborted communicator left unfinished.
pub fn finalize(context: usize) {
    CONNECTS.lock().retain(|_, (owner, _)| *owner != context);
}

fn opened() -> Result<&'static Opened> {
    OPENED.get().ok_or_else(|| Error::new(ErrorKind::InvalidUsage, "init has not succeeded"))
}

pub fn net() -> Result<&'static dyn Net> {
    Ok(&*opened()?.net)
}

pub fn index(device: c_int) -> Result<usize> {
    let count = net()?.devices().len();
    let index = usize::try_from(device).ok().filter(|&index| index < count);
    index.ok_or_else(|| misuse(format!("there is no device {device} among {count}")))
}

pub fn describe(device: c_int) -> Result<c::Device> {
    let (index, opened) = (index(device)?, opened()?);
    let (device, (name, pci_path)) = (&opened.net.devices()[index], &opened.strings[index]);
    let offered = |offered, kind| if offered { kind } else { 0 };
    Ok(c::Device {
        name: name.as_ptr(),
        pci_path: pci_path.as_ref().map_or(std::ptr::null(), |path| path.as_ptr()),
        guid: device.guid,
        memory_kinds: c::HOST
            | offered(device.gpu_direct.peer_memory, c::GPU)
            | offered(device.gpu_direct.dma_buf, c::DMA_BUF),
        megabits: device.megabits.try_into().unwrap_or(c_int::MAX),
        port: device.port.try_into().unwrap_or(0),
        max_comms: 65536,
        max_recvs: 1,
        offload: 0,
        max_message: LONGEST_MESSAGE,
    })
}

/// Begins or continues the connect to `handle`.
pub fn connect(
    context: usize,
    device: c_int,
    handle: Handle,
) -> Result<Option<Box<dyn Connection>>> {
    let begun = CONNECTS.lock().remove(&handle);
    let mut opening = match begun {
        Some((_, opening)) => opening,
        None => net()?.connect(index(device)?, &handle)?,
    };
    let connection = opening.poll()?;
    if connection.is_none() {
        CONNECTS.lock().insert(handle, (context, opening));
    }
    Ok(connection)
}
