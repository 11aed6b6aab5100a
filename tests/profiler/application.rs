//! Runs a small application of two ranks in a process of its own, and builds the tools for it.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, ptr, thread};

use oxccl as _;
use oxccl_harness::api::{Api, CollConfig, RawComm};

const CHILD: &str = "TEST_IS_APPLICATION";
pub const INT32: c_int = 2;
/// How long rank 1 keeps rank 0 waiting in the first call.
pub const LATENESS: Duration = Duration::from_millis(200);

oxccl_harness::linked! {
    ncclGetVersion ncclGetUniqueId ncclGetErrorString ncclGetLastError ncclCommInitRank
    ncclCommInitRankConfig ncclCommInitAll ncclCommFinalize ncclCommDestroy ncclCommAbort
    ncclCommGetAsyncError ncclCommCount ncclCommCuDevice ncclCommUserRank ncclRedOpCreatePreMulSum
    ncclRedOpDestroy ncclAllReduce ncclAllReduceConfig ncclReduce ncclBroadcast ncclBcast
    ncclAllGather ncclReduceScatter ncclAlltoAll ncclSend ncclRecv ncclGroupStart ncclGroupEnd
}

pub type RankWork = fn(&Api, RawComm, c_int);

/// Every test calls this first. In the application's process, it does the work and exits.
pub fn enter(work: RankWork) {
    if env::var_os(CHILD).is_none() {
        return;
    }
    // SAFETY: each address is that of the linked function of the same name.
    let api = &unsafe { Api::from_lookup("oxccl", linked) }.unwrap();
    let id = api.unique_id().unwrap();
    thread::scope(|scope| {
        for rank in 0..2 {
            scope.spawn(move || {
                let mut comm = ptr::null_mut();
                // SAFETY: the pointer is valid for the call.
                api.check("init", unsafe { (api.comm_init_rank)(&mut comm, 2, id, rank) }).unwrap();
                work(api, comm, rank);
                // SAFETY: the communicator is not used again.
                api.check("destroy", unsafe { (api.comm_destroy)(comm) }).unwrap();
            });
        }
    });
    std::process::exit(0);
}

/// Two all-reduces, a group of a broadcast, a send and a receive, and an all-to-all.
pub fn usual_calls(api: &Api, comm: RawComm, rank: c_int) {
    let (mut data, stream) = ([1_i32; 200], ptr::null_mut());
    let from = data.as_mut_ptr().cast::<std::ffi::c_void>();
    let (to, check) = (from.wrapping_byte_add(400), |code| api.check("a call", code));
    let tagged = CollConfig { user_profiler_tag: 7, ..CollConfig::default() };
    thread::sleep(LATENESS * rank as u32);
    // SAFETY: both halves of `data` have room for every call, and a call ends before it returns.
    unsafe {
        check((api.all_reduce)(from, to, 10, INT32, 0, comm, stream)).unwrap();
        check(api.all_reduce_config.unwrap()(from, from, 20, INT32, 2, comm, stream, &tagged))
            .unwrap();
        api.group(|| {
            check((api.broadcast)(from, from, 3, INT32, 1, comm, stream))?;
            check((api.send)(from.byte_add(200), 4, INT32, 1 - rank, comm, stream))?;
            check((api.recv)(to, 4, INT32, 1 - rank, comm, stream))
        })
        .unwrap();
        check(api.allto_all.unwrap()(from, to, 5, INT32, comm, stream)).unwrap();
    }
}

/// All that the application printed.
pub struct Printed(pub String);

impl Printed {
    /// The rest of each line that has `words`.
    pub fn after(&self, words: &str) -> Vec<&str> {
        self.0.lines().filter_map(|line| Some(line.split_once(words)?.1)).collect()
    }

    /// The first communicator's.
    pub fn hash(&self) -> &str {
        &self.after(" commId ")[0][..18]
    }
}

/// Runs the calling test as the application, at `NCCL_DEBUG=INFO` unless `variables` say otherwise.
pub fn run(variables: &[(&str, &str)]) -> Printed {
    let mut command = Command::new("timeout");
    command.arg("60").arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--quiet"]);
    command.env_clear().env("PATH", env::var("PATH").unwrap()).env(CHILD, "1");
    command.envs([
        ("OXCCL_BACKEND", "host"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("OXCCL_RECORD_DIR", "none"),
    ]);
    command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "/dev/stderr")]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{variables:?} ended with {}:\n{printed}", output.status);
    Printed(printed)
}

/// Builds a C file of this folder as the library `name` in `folder`.
pub fn build(source: &str, flag: &str, folder: &Path, name: &str) -> PathBuf {
    let (library, mut cc) = (folder.join(name), Command::new("cc"));
    cc.args(["-std=gnu11", "-Wall", "-Werror", "-shared", "-fPIC", flag, "-o"]).arg(&library);
    cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profiler").join(source));
    assert!(cc.status().unwrap().success());
    library
}
