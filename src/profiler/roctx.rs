//! ROCm's marker library.

use std::ffi::{CStr, c_char, c_int};

use crate::error::Result;
use crate::os::Library;

/// rocprofv3 listens to the SDK's library, and the older tools to the last.
const NAMES: [&str; 3] =
    ["librocprofiler-sdk-roctx.so.1", "librocprofiler-sdk-roctx.so.0", "libroctx64.so.4"];

pub struct Roctx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

impl Roctx {
    pub fn open() -> Result<Self> {
        let library = Library::open(&NAMES)?;
        // SAFETY: these are the functions' types.
        unsafe {
            Ok(Self {
                push: library.symbol("roctxRangePushA")?,
                pop: library.symbol("roctxRangePop")?,
            })
        }
    }

    pub fn push(&self, message: &CStr) {
        // SAFETY: the library copies the message.
        unsafe { (self.push)(message.as_ptr()) };
    }

    pub fn pop(&self) {
        // SAFETY: the call takes no argument.
        unsafe { (self.pop)() };
    }
}
