//! Finds C functions by name, in a shared library or through a caller's table.

use std::error::Error as _;
use std::ffi::{OsStr, c_void};
use std::mem::ManuallyDrop;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Error, Result};

type Lookup = dyn Fn(&str) -> Option<*const c_void> + Send + Sync;

pub(crate) struct Symbols {
    origin: String,
    lookup: Box<Lookup>,
}

impl Symbols {
    pub fn new(
        origin: &str,
        lookup: impl Fn(&str) -> Option<*const c_void> + Send + Sync + 'static,
    ) -> Self {
        Self { origin: origin.to_owned(), lookup: Box::new(lookup) }
    }

    /// # Safety
    /// Loading runs the library's initialisers, which must be sound.
    pub unsafe fn open(path: &OsStr) -> Result<Self> {
        let origin = path.to_string_lossy();
        // SAFETY: the caller vouches for the library.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| {
            let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            let reason = reason.trim_start_matches(&format!("{origin}: ")).to_owned();
            Error::Load { library: origin.to_string(), reason }
        })?;
        // Never unloaded: these libraries start threads, and copies of their addresses live on.
        let library = ManuallyDrop::new(library);
        Ok(Self::new(&origin, move |name| {
            // SAFETY: the symbol is read as a bare address, and not called here.
            unsafe { library.get::<*const c_void>(name) }.ok().map(|symbol| *symbol)
        }))
    }

    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn address(&self, name: &str) -> Option<*const c_void> {
        (self.lookup)(name).filter(|address| !address.is_null())
    }

    /// # Safety
    /// `F` must be the function pointer type of `name`.
    pub unsafe fn optional<F: Copy>(&self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
        // SAFETY: the sizes match, the address is not null, and the caller vouches for the type.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    /// # Safety
    /// As for [`Self::optional`].
    pub unsafe fn required<F: Copy>(&self, symbol: &'static str) -> Result<F> {
        // SAFETY: passed on to the caller.
        unsafe { self.optional(symbol) }
            .ok_or_else(|| Error::MissingSymbol { library: self.origin.clone(), symbol })
    }
}
