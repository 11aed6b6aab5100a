//! The library under test: the one linked into this command, or a file.

use std::ffi::{CStr, c_void};
use std::fs;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oxccl as _;
use oxccl_harness::Result;
use oxccl_harness::api::Api;

const BUILTIN: &str = "builtin";

#[derive(Clone, Debug, derive_more::Display)]
pub enum Library {
    #[display("{BUILTIN}")]
    Builtin,
    /// A path, or a bare name for the dynamic loader to search for.
    #[display("{}", _0.display())]
    File(PathBuf),
}

impl Library {
    pub fn open(&self) -> Result<Api> {
        match self {
            // SAFETY: each address is that of the linked function of the same name.
            Self::Builtin => unsafe { Api::from_lookup(BUILTIN, linked) },
            // SAFETY: the user named this file as a library with NCCL's ABI.
            Self::File(path) => unsafe { Api::open(path) },
        }
    }

    /// The file that was loaded, with links resolved.
    pub fn loaded_file(&self, api: &Api) -> Option<String> {
        let Self::File(_) = self else { return None };
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: on success `dladdr` fills `info`, whose file name is a C string that lives as
        // long as the library.
        let name = unsafe {
            if libc::dladdr(api.get_version as *const c_void, info.as_mut_ptr()) == 0 {
                return None;
            }
            CStr::from_ptr(info.assume_init().dli_fname)
        };
        Some(fs::canonicalize(name.to_str().ok()?).ok()?.display().to_string())
    }
}

impl FromStr for Library {
    type Err = &'static str;

    /// Refuses a missing file now, not after the libraries before it have been measured.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let exists = Path::new(text).is_file();
        match text {
            BUILTIN => Ok(Self::Builtin),
            _ if exists && !text.contains('/') => Ok(Self::File(Path::new(".").join(text))),
            _ if !exists && (text.contains('/') || text.is_empty()) => Err("there is no such file"),
            _ => Ok(Self::File(text.into())),
        }
    }
}

oxccl_harness::linked! {
    ncclGetVersion ncclGetUniqueId ncclGetErrorString ncclGetLastError
    ncclCommInitRank ncclCommInitRankConfig ncclCommInitAll ncclCommSplit
    ncclCommFinalize ncclCommDestroy ncclCommAbort
    ncclCommGetAsyncError ncclCommCount ncclCommCuDevice ncclCommUserRank
    ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclMemAlloc ncclMemFree
    ncclCommRegister ncclCommDeregister ncclCommWindowRegister ncclCommWindowDeregister
    ncclAllReduce ncclReduce ncclBroadcast ncclBcast ncclAllGather ncclReduceScatter
    ncclAlltoAll ncclAlltoAllv ncclGather ncclScatter ncclSend ncclRecv
    ncclGroupStart ncclGroupEnd
}
