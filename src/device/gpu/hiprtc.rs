//! Compiles the embedded kernel source with the hipRTC that belongs to the process's HIP.

use std::ffi::{CStr, CString, c_char, c_int};
use std::hash::Hash;
use std::path::Path;

use super::api::{self, Code, Function, RawHandle, call, get, table};
use crate::error::{Error, Result};
use crate::os::{Library, loaded_path};

/// The entry file and then its headers, each as a name and a text; and the compiler's options.
mod source {
    use std::ffi::CStr;

    include!(concat!(env!("OUT_DIR"), "/amd_source.rs"));
}

/// Enough of a compiler's log to show its first error.
const LOG_LINES: usize = 8;

table!(RtcTable {
    version = "hiprtcVersion" (*mut c_int, *mut c_int);
    create = "hiprtcCreateProgram"
        (*mut RawHandle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    destroy = "hiprtcDestroyProgram" (*mut RawHandle);
    compile = "hiprtcCompileProgram" (RawHandle, c_int, *const *const c_char);
    log_size = "hiprtcGetProgramLogSize" (RawHandle, *mut usize);
    log = "hiprtcGetProgramLog" (RawHandle, *mut c_char);
    code_size = "hiprtcGetCodeSize" (RawHandle, *mut usize);
    code = "hiprtcGetCode" (RawHandle, *mut c_char);
    error_string = "hiprtcGetErrorString" (Code) -> *const c_char;
});

pub struct Compiler {
    api: RtcTable,
    /// HIP's release, then hipRTC's own version, which seldom changes.
    versions: [c_int; 3],
}

impl Compiler {
    /// `hip_version` is what `hipRuntimeGetVersion` gives.
    pub fn open(hip_version: c_int) -> Result<Self> {
        let soname = format!("libhiprtc.so.{}", hip_version / 10_000_000);
        let mut names = Vec::from_iter(loaded_path("libhiprtc.so"));
        // Python wheels keep their ROCm in a folder that the loader does not search.
        if let Some(hip) = loaded_path("libamdhip64") {
            let beside = |name| Path::new(&hip).with_file_name(name).display().to_string();
            names.extend([soname.as_str(), "libhiprtc.so"].map(beside));
        }
        names.push(soname);
        let library = Library::open(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
        let api = RtcTable::load(library, 0)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(api.version(&mut major, &mut minor)) }?;
        Ok(Self { api, versions: [hip_version, major, minor] })
    }

    /// Everything that decides what `compile` returns.
    pub fn inputs(&self, target: &str) -> impl Hash {
        (source::FILES, source::OPTIONS, target, self.versions)
    }

    /// `target` must come from HIP: hipRTC 6.3 crashes on one that its release does not know.
    pub fn compile(&self, target: &str) -> Result<Vec<u8>> {
        self.compile_files(source::FILES, target)
    }

    fn compile_files(&self, files: &[(&CStr, &CStr)], target: &str) -> Result<Vec<u8>> {
        let api = &self.api;
        let (names, texts): (Vec<_>, Vec<_>) =
            files.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let (headers, header_texts, header_names) =
            (names.len() as c_int - 1, texts[1..].as_ptr(), names[1..].as_ptr());
        // SAFETY: the strings outlive the program, and both lists have `headers` of them.
        let mut program =
            unsafe { get!(api.create(texts[0], names[0], headers, header_texts, header_names)) }?;
        let code = self.build(program, target);
        // SAFETY: the program is ours, and is not used again.
        unsafe { call!(api.destroy(&mut program)) }?;
        code
    }

    fn build(&self, program: RawHandle, target: &str) -> Result<Vec<u8>> {
        let api = &self.api;
        let architecture =
            CString::new(format!("--offload-arch={target}")).map_err(Error::internal)?;
        let mut options: Vec<_> = source::OPTIONS.iter().map(|option| option.as_ptr()).collect();
        options.push(architecture.as_ptr());
        // SAFETY: the program is live, and the strings outlive the call.
        let compiled =
            unsafe { call!(api.compile(program, options.len() as c_int, options.as_ptr())) };
        if let Err(error) = compiled {
            let log = api.fetch(program, api.log_size, api.log).unwrap_or_default();
            let log = CStr::from_bytes_until_nul(&log).map_or(&log[..], CStr::to_bytes);
            let log = String::from_utf8_lossy(log);
            let lines: Vec<_> = log.lines().take(LOG_LINES).collect();
            return Err(Error::device(format!("{error} ({})", lines.join(" | "))));
        }
        api.fetch(program, api.code_size, api.code)
    }
}

impl RtcTable {
    fn check(&self, name: &str, code: Code) -> Result<()> {
        if code == api::SUCCESS {
            return Ok(());
        }
        // SAFETY: the call has no preconditions, and the text is static.
        let cause = unsafe { api::string((self.error_string.call)(code)) };
        Err(Error::device(format!("{name} failed: {cause}")))
    }

    /// One of a program's outputs, by its pair of calls.
    fn fetch(
        &self,
        program: RawHandle,
        size: Function<unsafe extern "C" fn(RawHandle, *mut usize) -> Code>,
        content: Function<unsafe extern "C" fn(RawHandle, *mut c_char) -> Code>,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is live, and the pointer is to a local.
        self.check(size.name, unsafe { (size.call)(program, &mut length) })?;
        // One more, in case the size leaves out a terminator.
        let mut bytes = vec![0_u8; length + 1];
        // SAFETY: the buffer has the size that hipRTC asked for.
        self.check(content.name, unsafe { (content.call)(program, bytes.as_mut_ptr().cast()) })?;
        bytes.truncate(length);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the real hipRTC; make rocm-test runs it"]
    fn real_hiprtc_errors_quote_the_log() {
        let files = [(c"bad.hip", c"#error the cause")];
        let error = Compiler::open(60_300_000).unwrap().compile_files(&files, "gfx1102");
        let message = error.unwrap_err().to_string();
        assert!(message.contains("bad.hip:1:2: error: the cause"), "{message}");
    }
}
