//! Marks calls as ranges in the timelines of NVTX and roctx tools.

use std::ffi::CString;
use std::sync::OnceLock;

use super::nvtx::Nvtx;
use super::roctx::Roctx;
use crate::log;
use crate::settings::ToolSettings;

struct RangeTools {
    nvtx: Option<Nvtx>,
    roctx: Option<Roctx>,
}

/// Set only if there is a tool.
static TOOLS: OnceLock<RangeTools> = OnceLock::new();

/// Once for a process.
pub fn attach(settings: &ToolSettings) {
    let nvtx = settings.nvtx_library.as_deref().and_then(Nvtx::attach);
    let roctx = settings.roctx.then(Roctx::open).and_then(|opened| {
        let warn = |why: &_| {
            log::alert!(
                "RCCL_LOG_ROCTX=1 has no effect ({why}); put ROCm's libraries on the library path"
            )
        };
        opened.inspect_err(warn).ok()
    });
    if nvtx.is_some() || roctx.is_some() {
        _ = TOOLS.set(RangeTools { nvtx, roctx });
    }
}

/// NVTX shows a range's communicator as its category.
fn category(hash: u64) -> u32 {
    (hash >> 32) as u32
}

pub fn name_communicator(hash: u64) {
    if let Some(nvtx) = TOOLS.get().and_then(|tools| tools.nvtx.as_ref()) {
        nvtx.name_category(category(hash), &format!("communicator {hash:#x}"));
    }
}

/// The data that a call moves.
pub struct Payload {
    /// The communicator's.
    pub hash: u64,
    pub bytes: u64,
}

/// Lasts until it is dropped, on the same thread.
pub struct CallRange(&'static RangeTools);

impl CallRange {
    #[inline]
    pub fn open(name: &str, payload: impl FnOnce() -> Option<Payload>) -> Option<Self> {
        TOOLS.get().map(|tools| Self::push(tools, name, payload()))
    }

    #[cold]
    fn push(tools: &'static RangeTools, name: &str, payload: Option<Payload>) -> Self {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        if let Some(nvtx) = &tools.nvtx {
            let category = payload.as_ref().map_or(0, |it| category(it.hash));
            nvtx.push(&text(name), category, payload.as_ref().map(|it| it.bytes));
        }
        if let Some(roctx) = &tools.roctx {
            roctx.push(&match payload {
                Some(Payload { hash, bytes }) => {
                    text(&format!("{name}: {bytes} bytes, communicator {hash:#x}"))
                }
                None => text(name),
            });
        }
        Self(tools)
    }
}

impl Drop for CallRange {
    #[cold]
    fn drop(&mut self) {
        self.0.roctx.iter().for_each(Roctx::pop);
        self.0.nvtx.iter().for_each(Nvtx::pop);
    }
}
