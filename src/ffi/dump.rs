//! RCCL's C++ `ncclCommDump`.

use std::ffi::c_int;
use std::panic::catch_unwind;
use std::ptr::NonNull;

use super::SUCCESS;
use super::handles::{self, CommHandle};
use super::string_map::{CppRuntime, StringMap};
use crate::error::{Error, Result};
use crate::log;

/// PyTorch calls it while it reports another failure, so it succeeds whatever it could add.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_map\
    INSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_\
    St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
unsafe extern "C" fn comm_dump(comm: CommHandle, map: NonNull<StringMap>) -> c_int {
    let fill = || -> Result<()> {
        let state = handles::find(comm)?.engine()?.health.state_json();
        let fields: serde_json::Map<_, _> =
            serde_json::from_str(&state).map_err(Error::internal)?;
        let runtime = CppRuntime::find()?;
        // SAFETY: see `ffi`.
        fields
            .iter()
            .try_for_each(|(key, value)| unsafe { runtime.assign(map, key, &value.to_string()) })
    };
    let _ = catch_unwind(|| fill().inspect_err(|error| log::warning!("ncclCommDump: {error}")));
    SUCCESS
}
