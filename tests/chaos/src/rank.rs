//! What a rank's process works with: the library, communicators, and checked operations.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use anyhow::{Result, bail, ensure};
use oxccl_harness::Error;
use oxccl_harness::api::{Api, DataType, RawComm, RedOp, ResultCode, UniqueId};
use oxccl_harness::runtime::{Buffer, Runtime, Stream};

pub const LIBRARY: &str = "OXCCL_TEST_LIBRARY";
/// The largest count of an operation, among up to four ranks.
pub const LARGE: usize = 100_000;

pub static API: LazyLock<Api> = LazyLock::new(|| {
    // SAFETY: whoever runs the tests names a library with this ABI.
    unsafe { Api::open(env::var_os(LIBRARY).unwrap_or_default()) }.expect("the library loads")
});
pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Runtime::detect().expect("the back end loads"));

/// Calls the library, and turns a failure into an error that has its message.
macro_rules! call {
    ($function:ident $(. $unwrap:ident())?, $($argument:expr),* $(,)?) => {{
        let function = $crate::rank::API.$function $(.$unwrap())?;
        // SAFETY: the library takes any handle, and callers pass pointers that outlive the work.
        #[allow(clippy::macro_metavars_in_unsafe)]
        let code = unsafe { function($($argument),*) };
        $crate::rank::API.check(stringify!($function), code).map_err(anyhow::Error::from)
    }};
}
pub(crate) use call;

pub fn backend() -> String {
    env::var("OXCCL_BACKEND").unwrap_or_else(|_| "host".into())
}

/// Keeps a rank on loopback, and what it prints and records in `folder`.
pub fn isolate(command: &mut Command, folder: &Path, rank: usize) {
    let log = File::create(folder.join(format!("log-{rank}"))).expect("a log");
    command
        .env("OXCCL_BACKEND", backend())
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_IB_DISABLE", "1")
        .env("NCCL_NET_PLUGIN", "none")
        .env("OXCCL_RECORD_DIR", folder.join("records"))
        .stdout(log.try_clone().expect("a log"))
        .stderr(log);
}

pub fn log_of(folder: &Path, rank: usize) -> String {
    std::fs::read_to_string(folder.join(format!("log-{rank}"))).unwrap_or_default()
}

pub fn all_logs(folder: &Path, ranks: usize) -> String {
    let quote = |rank| {
        let log = log_of(folder, rank);
        let lines = log.lines().filter(|line| !line.is_empty());
        lines.map(|line| format!("\n  rank {rank}| {line}")).collect::<String>()
    };
    (0..ranks).map(quote).collect()
}

/// The library's code and message, if the error is the library's.
pub fn library_error(error: &anyhow::Error) -> Option<(ResultCode, &str)> {
    match error.downcast_ref() {
        Some(Error::Call { code, message, .. }) => Some((*code, message)),
        _ => None,
    }
}

/// The contract gives abort and its like a second; the rest is for a loaded machine.
pub fn promptly(what: &str, action: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    action()?;
    ensure!(start.elapsed() < Duration::from_secs(3), "{what} took {:?}", start.elapsed());
    Ok(())
}

/// Repeats `check` until it passes, or has failed for a long time.
pub fn eventually(mut check: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        match check() {
            Err(_) if start.elapsed() < Duration::from_secs(20) => pause(50),
            outcome => return outcome,
        }
    }
}

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

pub fn group(calls: impl FnOnce() -> Result<()>) -> Result<()> {
    API.group(calls)
}

#[derive(Clone, Copy)]
pub struct Comm {
    pub handle: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Comm {
    pub fn join(id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        call!(comm_init_rank, &mut raw, ranks as c_int, id, rank as c_int)?;
        Ok(Self { handle: raw as usize, rank, ranks })
    }

    /// Ranks with the same quotient by `size` stay together.
    pub fn split(self, size: usize) -> Result<Self> {
        let (mut raw, colour) = (ptr::null_mut(), self.rank / size);
        call!(comm_split.unwrap(), self.raw(), colour as c_int, 0, &mut raw, ptr::null_mut())?;
        let ranks = size.min(self.ranks - colour * size);
        Ok(Self { handle: raw as usize, rank: self.rank % size, ranks })
    }

    pub fn raw(self) -> RawComm {
        self.handle as RawComm
    }

    pub fn destroy(self) -> Result<()> {
        call!(comm_destroy, self.raw())
    }

    pub fn abort(self) -> Result<()> {
        call!(comm_abort, self.raw())
    }

    pub fn check(self) -> Result<()> {
        let mut code = ResultCode::SUCCESS;
        call!(comm_get_async_error, self.raw(), &mut code)?;
        if code == ResultCode::SUCCESS {
            return Ok(());
        }
        // SAFETY: the call gives a C string, which is copied at once.
        let message = unsafe { CStr::from_ptr((API.get_last_error)(self.raw())) };
        bail!(Error::Call { call: "the work".into(), code, message: message.to_str()?.into() })
    }
}

/// On 32-bit integers. The first number is the count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    AllReduce(usize),
    AllGather(usize),
    ReduceScatter(usize),
    Broadcast(usize, usize),
    /// Each rank sends to the one that is this far ahead.
    Shift(usize, usize),
}

/// A stream and its buffers.
pub struct Workspace {
    pub stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
    /// Differs for each operation, so that an earlier one's data is wrong data.
    salt: usize,
}

impl Workspace {
    pub fn new(device: usize) -> Result<Self> {
        RUNTIME.set_device(device % RUNTIME.device_count())?;
        let (input, output) = (RUNTIME.alloc(16 * LARGE)?, RUNTIME.alloc(16 * LARGE)?);
        Ok(Self { stream: RUNTIME.stream()?, input, output, salt: 0 })
    }

    pub fn run(&mut self, comm: Comm, op: Op, salt: usize) -> Result<()> {
        self.prepare(comm, op, salt)?;
        self.enqueue(comm, op)?;
        self.finish(comm, op)
    }

    /// One operation of each protocol, and transfers.
    pub fn check_traffic(&mut self, comm: Comm) -> Result<()> {
        let ops = [Op::AllReduce(10), Op::AllReduce(20_000), Op::Shift(10, 1)];
        ops.into_iter().enumerate().try_for_each(|(salt, op)| self.run(comm, op, salt))
    }

    pub fn prepare(&mut self, comm: Comm, op: Op, salt: usize) -> Result<()> {
        self.salt = salt;
        let (inputs, outputs) = op.lengths(comm.ranks);
        let words: Vec<_> =
            (0..inputs).map(|at| self.element(comm.rank, at).to_ne_bytes()).collect();
        self.input.upload(0, words.as_flattened(), &self.stream)?;
        Ok(self.output.fill(0, 4 * outputs, 0xee, &self.stream)?)
    }

    pub fn enqueue(&self, comm: Comm, op: Op) -> Result<()> {
        let (input, output, stream) = (self.input.at(0), self.output.at(0), self.stream.raw());
        let (raw, int, sum) = (comm.raw(), DataType::Int32.raw(), RedOp::Sum.raw());
        match op {
            Op::AllReduce(n) => call!(all_reduce, input, output, n, int, sum, raw, stream),
            Op::AllGather(n) => call!(all_gather, input, output, n, int, raw, stream),
            Op::ReduceScatter(n) => call!(reduce_scatter, input, output, n, int, sum, raw, stream),
            Op::Broadcast(n, root) => {
                call!(broadcast, input, output, n, int, root as c_int, raw, stream)
            }
            Op::Shift(n, by) => group(|| {
                let to = (comm.rank + by) % comm.ranks;
                call!(send, input, n, int, to as c_int, raw, stream)?;
                call!(recv, output, n, int, behind(comm, by) as c_int, raw, stream)
            }),
        }
    }

    /// A failed operation holds its stream, so this polls for errors as a framework does.
    pub fn wait(&self, comm: Comm) -> Result<()> {
        while RUNTIME.is_gpu() && !self.stream.is_done()? {
            comm.check()?;
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    pub fn finish(&self, comm: Comm, op: Op) -> Result<()> {
        self.wait(comm)?;
        let sum = |at| (0..comm.ranks).map(|rank| self.element(rank, at)).sum();
        let mut words = vec![[0; 4]; op.lengths(comm.ranks).1];
        self.output.download(0, words.as_flattened_mut(), &self.stream)?;
        for (at, got) in words.into_iter().map(i32::from_ne_bytes).enumerate() {
            let want = match op {
                Op::AllReduce(_) => sum(at),
                Op::AllGather(n) => self.element(at / n, at % n),
                Op::ReduceScatter(n) => sum(comm.rank * n + at),
                Op::Broadcast(_, root) => self.element(root, at),
                Op::Shift(_, by) => self.element(behind(comm, by), at),
            };
            ensure!(got == want, "wrong result: element {at} of {op:?} is {got}, not {want}");
        }
        Ok(())
    }

    fn element(&self, rank: usize, at: usize) -> i32 {
        ((at + 7919 * self.salt) % 1_000_003 * (rank + 1) + rank) as i32
    }
}

fn behind(comm: Comm, by: usize) -> usize {
    (comm.rank + comm.ranks - by % comm.ranks) % comm.ranks
}

impl Op {
    /// Of the input and of the output.
    fn lengths(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllReduce(n) | Self::Broadcast(n, _) | Self::Shift(n, _) => (n, n),
            Self::AllGather(n) => (n, n * ranks),
            Self::ReduceScatter(n) => (n * ranks, n),
        }
    }
}
