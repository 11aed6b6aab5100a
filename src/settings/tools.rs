//! Which tracing tools are to see the process's calls.

use std::env;

use super::reader::Reader;
use super::sources::Sources;
use super::table;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ToolSettings {
    nvtx: bool,
    /// An NVTX tool's library.
    pub nvtx_library: Option<String>,
    pub roctx: bool,
    /// Whether the environment names tools for rocprofiler to load.
    pub has_rocprofiler_tools: bool,
}

impl ToolSettings {
    /// Prints nothing. Call this only on a thread of the application's.
    pub fn read() -> Self {
        let ours = Self::from_reader(&mut Reader::new(&Sources::of_this_process()));
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        Self {
            nvtx_library: variable("NVTX_INJECTION64_PATH").filter(|_| ours.nvtx),
            has_rocprofiler_tools: variable("ROCP_TOOL_LIBRARIES").is_some(),
            ..ours
        }
    }

    /// Without what the tools' own variables say.
    pub(super) fn from_reader(reader: &mut Reader) -> Self {
        Self {
            nvtx: reader.get(&table::NVTX_DISABLE) != Some(true),
            nvtx_library: None,
            roctx: reader.get(&table::LOG_ROCTX).unwrap_or(false),
            has_rocprofiler_tools: false,
        }
    }
}
