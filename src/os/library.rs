//! Libraries opened at run time. A missing library or symbol is an error value.

use std::error::Error as _;
use std::ffi::{CStr, c_int, c_void};
use std::mem::ManuallyDrop;

use libc::dl_phdr_info;
use libloading::os::unix::{Library as Opened, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Error, Result};

/// Stays loaded for good, since GPU runtimes do not survive being unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    handle: usize,
}

fn reason(error: libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

impl Library {
    /// Opens the first of `names` that loads.
    pub fn open(names: &[&str]) -> Result<Self> {
        let mut reasons = Vec::new();
        for name in names {
            // SAFETY: these are system libraries whose initialisers have no preconditions.
            match unsafe { Opened::new(*name) } {
                Ok(library) => return Ok(Self { handle: library.into_raw() as usize }),
                Err(error) => reasons.push(reason(error)),
            }
        }
        Err(Error::device(reasons.join("; ")))
    }

    /// Binds every name at once, so that a missing one is an error here and no crash later.
    pub(super) fn open_now(name: &str) -> Result<Self, String> {
        // SAFETY: the user installed it as a plugin.
        let library = unsafe { Opened::open(Some(name), RTLD_NOW | RTLD_LOCAL) }.map_err(reason)?;
        Ok(Self { handle: library.into_raw() as usize })
    }

    /// The program, and the libraries whose names all can see.
    pub fn global() -> Self {
        Self { handle: libc::RTLD_DEFAULT as usize }
    }

    /// # Safety
    /// `F` must be the symbol's type.
    pub unsafe fn symbol<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: the handle came from `into_raw`, and is never closed.
        let library = ManuallyDrop::new(unsafe { Opened::from_raw(self.handle as *mut c_void) });
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { library.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|error| {
            Error::device(format!("{}; the GPU runtime is too old, update it", reason(error)))
        })
    }
}

/// The path of a loaded library whose file name starts with `prefix`.
pub fn loaded_path(prefix: &str) -> Option<String> {
    unsafe extern "C" fn collect(info: *mut dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and `paths` is the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                let path = CStr::from_ptr((*info).dlpi_name).to_string_lossy().into_owned();
                (*paths.cast::<Vec<String>>()).push(path);
            }
        }
        0
    }
    let mut paths = Vec::<String>::new();
    // SAFETY: the callback matches the pointer passed with it.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths
        .into_iter()
        .find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix)))
}

/// The path of the file that holds this code.
pub fn own_path() -> Option<String> {
    // SAFETY: `Dl_info` is plain pointers, and the loader's name lasts as long as this code does.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(own_path as *const c_void, &mut info);
        let name = info.dli_fname;
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}
