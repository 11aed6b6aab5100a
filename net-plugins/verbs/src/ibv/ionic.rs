//! AMD's Pensando cards, whose provider is `ionic`. Each has two DMA pipelines, and a queue pair
//! runs on one of them.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_NOW};
use rustix_futex_sync::Mutex;

type SetMask = unsafe extern "C" fn(*mut c_void, u8) -> c_int;

/// Pairs of each use take the pipelines in turn, so that both carry data in both directions.
#[derive(Clone, Copy)]
pub enum PairUse {
    Sending,
    Receiving,
    Other,
}

pub struct Pipelines {
    set_mask: SetMask,
    /// By use.
    next: Mutex<[u8; 3]>,
    _provider: Library,
}

impl Pipelines {
    /// `None` for any other card. The provider is the library that `function` lies in.
    ///
    /// # Safety
    /// `domain` must be a live protection domain, and `function` one of its provider's.
    pub unsafe fn find(domain: *mut c_void, function: *const c_void) -> Option<Self> {
        // SAFETY: `dladdr` fills in a C string, the library is loaded already, and the function has
        // the type that ionic_dv.h declares. It refuses a domain of another provider.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(function, &mut found) == 0 || found.dli_fname.is_null() {
                return None;
            }
            let path = OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes());
            let provider = Library::open(Some(path), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
            let set_mask = *provider.get::<SetMask>("ionic_dv_pd_set_udma_mask").ok()?;
            let pipelines = Self { set_mask, next: Mutex::default(), _provider: provider };
            (set_mask(domain, 0b11) == 0).then_some(pipelines)
        }
    }

    /// Runs `create` with the domain limited to the pipeline whose turn it is.
    ///
    /// # Safety
    /// `domain` must be live, and of the device that these were found for.
    pub unsafe fn place<T>(
        &self,
        domain: *mut c_void,
        purpose: PairUse,
        create: impl FnOnce() -> T,
    ) -> T {
        let next = &mut self.next.lock()[purpose as usize];
        // SAFETY: as the caller promises. After a refusal the pair is only less well placed.
        unsafe { (self.set_mask)(domain, 1 << *next) };
        *next ^= 1;
        create()
    }
}
