//! Asks NVML whether NVLink joins two GPUs. Unlike CUDA, it also knows those that
//! `CUDA_VISIBLE_DEVICES` hides from this process.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use super::api::{Code, RawHandle, call, table};
use crate::error::{Error, Result};
use crate::os::Library;

const NVLINK_CAPABILITY: c_int = 2;
const STATUS_OK: c_int = 0;
/// Those between say why there is none.
const STATUS_UNKNOWN: c_int = 6;

table!(Nvml {
    init = "nvmlInit_v2" ();
    device = "nvmlDeviceGetHandleByPciBusId_v2" (*const c_char, *mut RawHandle);
    peer_status = "nvmlDeviceGetP2PStatus" (RawHandle, RawHandle, c_int, *mut c_int);
});

/// By PCI address.
pub fn has_nvlink(a: &str, b: &str) -> Result<bool> {
    static STARTED: OnceLock<Result<Nvml>> = OnceLock::new();
    STARTED.get_or_init(Nvml::start).as_ref().map_err(Error::clone)?.has_nvlink(a, b)
}

impl Nvml {
    fn start() -> Result<Self> {
        let nvml = Self::load(Library::open(&["libnvidia-ml.so.1"])?, 0)?;
        // SAFETY: the call has no preconditions.
        unsafe { call!(nvml.init()) }.map(|()| nvml)
    }

    fn check(&self, name: &str, code: Code) -> Result<()> {
        Err(Error::device(format!("{name} failed with error {code}")))
    }

    fn has_nvlink(&self, a: &str, b: &str) -> Result<bool> {
        let find = |bus: &str| {
            let (bus, mut device) = (CString::new(bus).unwrap_or_default(), 0);
            // SAFETY: the pointers are to locals.
            unsafe { call!(self.device(bus.as_ptr(), &mut device)) }.map(|()| device)
        };
        let (a, b, mut status) = (find(a)?, find(b)?, STATUS_UNKNOWN);
        // SAFETY: the handles are NVML's, and the pointer is to a local.
        unsafe { call!(self.peer_status(a, b, NVLINK_CAPABILITY, &mut status)) }?;
        match status {
            STATUS_OK..STATUS_UNKNOWN => Ok(status == STATUS_OK),
            _ => Err(Error::device("NVML does not know")),
        }
    }
}

/// Four GPUs, with a bridge between the first two. Nothing is known of the last.
#[test]
fn only_a_clear_answer_counts() {
    use super::api;

    unsafe extern "C" fn init() -> Code {
        api::SUCCESS
    }
    unsafe extern "C" fn device(bus: *const c_char, device: *mut RawHandle) -> Code {
        // SAFETY: as NVML's own would.
        unsafe { api::string(bus).parse().map(|number| *device = number).map_or(6, |()| 0) }
    }
    unsafe extern "C" fn status(a: RawHandle, b: RawHandle, kind: c_int, out: *mut c_int) -> Code {
        let status = match (a.max(b), kind) {
            (3, _) => 6,
            (2, 2) => 5,
            _ => 0,
        };
        // SAFETY: as above.
        unsafe { *out = status };
        api::SUCCESS
    }
    let nvml = Nvml {
        init: api::Function { name: "init", call: init },
        device: api::Function { name: "device", call: device },
        peer_status: api::Function { name: "status", call: status },
    };
    let answers = ["1", "2", "3", "absent"].map(|peer| nvml.has_nvlink("0", peer).ok());
    assert_eq!(answers, [Some(true), Some(false), None, None]);
}
