//! Settings by name. A handle is a variable's place in the table, so it needs no release.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;
use std::panic::catch_unwind;
use std::thread::LocalKey;

use super::{Out, guard, null};
use crate::error::{Error, Result};
use crate::log;
use crate::settings::parameters;

/// No address has these bits.
const TAG: usize = 0x0cc3 << 48;

/// Runs a call that programs use to probe, so that a refusal is printed only on request.
fn probe(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    guard(name, || {
        body().map_err(|error| {
            let mut error = error.within(name);
            log::warning!("{error}");
            error.reported = true;
            error
        })
    })
}

/// An argument that is NULL or a C string.
#[repr(transparent)]
struct Key(*const c_char);

impl Key {
    /// Its place in the table, and its name.
    fn find(self) -> Result<(usize, &'static str)> {
        // SAFETY: the type's promise.
        let key = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        let key = key.ok_or_else(|| null("key"))?.to_string_lossy();
        parameters::names().enumerate().find(|(_, name)| *name == key).ok_or_else(|| {
            Error::argument(format!("oxccl has no setting {key:?}; see docs/configuration.md"))
        })
    }
}

fn name_of(handle: usize) -> Result<&'static str> {
    let unknown = || Error::argument(format!("{handle:#x} is not from ncclParamBind"));
    parameters::names().nth(handle.wrapping_sub(TAG)).ok_or_else(unknown)
}

fn text_of(name: &str) -> Result<CString> {
    CString::new(parameters::value(name).replace('\0', " ")).map_err(Error::internal)
}

/// Keeps `text` in `place` until the thread replaces it.
fn publish(place: &'static LocalKey<RefCell<CString>>, text: CString) -> Result<*const c_char> {
    let start = text.as_ptr();
    let kept = place.try_with(|kept| kept.replace(text));
    kept.map(|_| start).map_err(|_| Error::usage("the thread is exiting"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclParamBind(handle: Out<usize>, key: Key) -> c_int {
    probe("ncclParamBind", || {
        handle.cleared("out")?.set(TAG + key.find()?.0);
        Ok(())
    })
}

macro_rules! number_getters {
    ($($name:ident: $type:ty;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: usize, value: Out<$type>) -> c_int {
            probe(stringify!($name), || {
                let (out, name) = (value.required("out")?, name_of(handle)?);
                let text = parameters::value(name);
                let number = parameters::number(&text).and_then(|it| it.try_into().ok());
                number.map(|number| out.set(number)).ok_or_else(|| {
                    Error::argument(format!(
                        "{name} is {text:?}, which is no {}; use ncclParamGetStr",
                        stringify!($type)
                    ))
                })
            })
        }
    )*};
}

number_getters! {
    ncclParamGetI8: i8;
    ncclParamGetI16: i16;
    ncclParamGetI32: i32;
    ncclParamGetI64: i64;
    ncclParamGetU8: u8;
    ncclParamGetU16: u16;
    ncclParamGetU32: u32;
    ncclParamGetU64: u64;
}

#[unsafe(no_mangle)]
extern "C" fn ncclParamGetStr(handle: usize, value: Out<*const c_char>) -> c_int {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    probe("ncclParamGetStr", || {
        value.cleared("out")?.set(publish(&TEXT, text_of(name_of(handle)?)?)?);
        Ok(())
    })
}

/// A value's bytes are its text, with the final NUL.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclParamGet(
    handle: usize,
    value: *mut u8,
    capacity: c_int,
    length: Out<c_int>,
) -> c_int {
    probe("ncclParamGet", || {
        let (length, name) = (length.cleared("len")?, name_of(handle)?);
        let bytes = text_of(name)?.into_bytes_with_nul();
        if value.is_null() || bytes.len() > capacity.max(0) as usize {
            return Err(Error::argument(format!("{name} needs a buffer of {} bytes", bytes.len())));
        }
        // SAFETY: see `ffi`; the copy ends within the capacity.
        unsafe { value.copy_from(bytes.as_ptr(), bytes.len()) };
        length.set(bytes.len() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclParamGetParameter(
    key: Key,
    value: Out<*const c_char>,
    length: Out<c_int>,
) -> c_int {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    probe("ncclParamGetParameter", || {
        let (value, length) = (value.cleared("value")?, length.cleared("valueLen")?);
        let text = text_of(key.find()?.1)?;
        length.set(text.count_bytes() as c_int);
        value.set(publish(&TEXT, text)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclParamGetAllParameterKeys(
    keys: Out<*const *const c_char>,
    count: Out<c_int>,
) -> c_int {
    thread_local!(static KEYS: (Vec<*const c_char>, Vec<CString>) = {
        let names = Vec::from_iter(parameters::names().flat_map(CString::new));
        (names.iter().map(|name| name.as_ptr()).collect(), names)
    });
    probe("ncclParamGetAllParameterKeys", || {
        let (keys, count) = (keys.cleared("table")?, count.cleared("tableLen")?);
        let listed = KEYS.try_with(|(starts, _)| {
            keys.set(starts.as_ptr());
            count.set(starts.len() as c_int);
        });
        listed.map_err(|_| Error::usage("the thread is exiting"))
    })
}

/// To stdout, as in NCCL.
#[unsafe(no_mangle)]
extern "C" fn ncclParamDumpAll() {
    let _ = catch_unwind(|| {
        let lines = parameters::names().map(|name| format!("{name}={}\n", parameters::value(name)));
        std::io::stdout().write_all(String::from_iter(lines).as_bytes())
    });
}
