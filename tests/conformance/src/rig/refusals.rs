//! Calls that the library must refuse.

use std::ptr;

use anyhow::{Result, ensure};
use oxccl_harness::api::ResultCode;

use super::{Context, expect_code};

/// Checks that `call` returns `want`, with a message of its own.
pub fn refuses(
    cx: &Context,
    what: &str,
    want: ResultCode,
    call: impl FnOnce() -> ResultCode,
) -> Result<()> {
    cx.case(what);
    // SAFETY: the call checks for NULL. It fails, and so replaces the last test's message.
    _ = unsafe { (cx.api.get_version)(ptr::null_mut()) };
    let earlier = cx.api.last_error();
    expect_code(cx.api, what, call(), want)?;
    let message = cx.api.last_error();
    ensure!(!message.is_empty() && message != earlier, "{what} left the message {message:?}");
    Ok(())
}

/// Checks that each named call gives `ncclInvalidArgument`.
pub fn refuses_each(cx: &Context, calls: &[(&str, &dyn Fn() -> ResultCode)]) -> Result<()> {
    calls.iter().try_for_each(|(what, call)| refuses(cx, what, ResultCode::INVALID_ARGUMENT, call))
}

/// The code with which `outcome` failed.
pub fn code_of(outcome: Result<()>) -> ResultCode {
    match outcome.err().map(|error| error.downcast()) {
        None => ResultCode::SUCCESS,
        Some(Ok(oxccl_harness::Error::Call { code, .. })) => code,
        Some(other) => panic!("the test failed outside the library: {other:?}"),
    }
}
