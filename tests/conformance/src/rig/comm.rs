//! Communicator handles, and the list of those that this process must still release.

use std::ffi::{CStr, c_int};
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Result, ensure};
use oxccl_harness::api::{Api, RawComm, ResultCode, UniqueId};
use rustix_futex_sync::Mutex;

/// A failing test leaves its communicators here, so that its own error is reported before the
/// errors that releasing them causes on other ranks.
static LIVE: Mutex<Vec<Comm>> = Mutex::new(Vec::new());

/// A handle. Copies outlive the communicator, as they do in C.
#[derive(Clone, Copy)]
pub struct Comm {
    pub api: &'static Api,
    pub raw: RawComm,
}

// SAFETY: the ABI ties a communicator to no thread.
unsafe impl Send for Comm {}

impl Comm {
    pub fn init(api: &'static Api, id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: outside a group, the pointer is used only during the call.
        let code = unsafe { (api.comm_init_rank)(&mut raw, ranks as c_int, id, rank as c_int) };
        api.check("ncclCommInitRank", code)?;
        Self::adopt(api, raw)
    }

    /// Takes charge of a handle that the library has just made.
    pub fn adopt(api: &'static Api, raw: RawComm) -> Result<Self> {
        ensure!(!raw.is_null(), "the call succeeded but gave a NULL communicator");
        let comm = Self { api, raw };
        LIVE.lock().push(comm);
        Ok(comm)
    }

    pub fn async_error(self) -> Result<ResultCode> {
        let mut state = ResultCode(-1);
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { (self.api.comm_get_async_error)(self.raw, &mut state) };
        self.api.check("ncclCommGetAsyncError", code)?;
        Ok(state)
    }

    /// Polls until no call is in progress, and gives the state then.
    pub fn settled_state(self) -> Result<ResultCode> {
        loop {
            match self.async_error()? {
                ResultCode::IN_PROGRESS => thread::sleep(Duration::from_micros(200)),
                state => return Ok(state),
            }
        }
    }

    /// Sees a call that returned `code` to a good end, in either mode.
    pub fn complete(self, call: &str, code: ResultCode) -> Result<()> {
        let code = if code == ResultCode::IN_PROGRESS { self.settled_state()? } else { code };
        Ok(self.api.check(call, code)?)
    }

    pub fn last_error(self) -> String {
        // SAFETY: the call returns NULL or a C string, which is copied at once.
        unsafe {
            let text = (self.api.get_last_error)(self.raw);
            if text.is_null() {
                String::new()
            } else {
                CStr::from_ptr(text).to_string_lossy().into()
            }
        }
    }

    pub fn finalize(self) -> ResultCode {
        // SAFETY: the handle came from the library.
        unsafe { (self.api.comm_finalize)(self.raw) }
    }

    pub fn destroy(self) -> Result<()> {
        self.release("ncclCommDestroy", self.api.comm_destroy)
    }

    pub fn abort(self) -> Result<()> {
        self.release("ncclCommAbort", self.api.comm_abort)
    }

    fn release(self, name: &str, call: unsafe extern "C" fn(RawComm) -> ResultCode) -> Result<()> {
        ensure!(LIVE.lock().iter().any(|live| live.raw == self.raw), "it is already released");
        // SAFETY: the handle is live. It stays listed meanwhile, so that a hung call is aborted.
        let code = unsafe { call(self.raw) };
        LIVE.lock().retain(|live| live.raw != self.raw);
        Ok(self.api.check(name, code)?)
    }
}

/// Destroys what a test that passed has left, oldest first.
pub fn destroy_all() -> Result<()> {
    let live = LIVE.lock().clone();
    live.into_iter().try_for_each(Comm::destroy)
}

/// Stops every kernel and blocked call of this process.
pub fn abort_all() {
    let live = LIVE.lock().clone();
    // One abort may wait for another communicator's kernel, so each gets a thread.
    thread::scope(|scope| {
        for comm in live {
            scope.spawn(move || comm.abort());
        }
    });
}

/// [`Api::group`] with the suite's error type, which a closure could not infer.
pub fn group(api: &Api, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    api.group(calls)
}

pub fn expect_code(api: &Api, what: &str, got: ResultCode, want: ResultCode) -> Result<()> {
    ensure!(got == want, "{what}: got {got}, want {want}; last error: {:?}", api.last_error());
    Ok(())
}
