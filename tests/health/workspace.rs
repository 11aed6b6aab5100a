//! A rank's stream and buffers, and checked operations on them.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{ptr, thread};

use oxccl_harness::api::{Api, DataType, RedOp, ResultCode};
use oxccl_harness::runtime::{Buffer, Runtime, Stream};
use oxccl_harness::{Error, Result};

use crate::protocol::{HUGE, Op};

/// The data repeats after this many elements.
const PERIOD: usize = 1009;

/// The current communicator. It is static, so that another thread can abort it during a call.
pub static COMM: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

pub struct Workspace {
    api: &'static Api,
    is_gpu: bool,
    pub stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
}

impl Workspace {
    pub fn new(api: &'static Api, rank: usize) -> Result<Self> {
        let runtime = Runtime::detect()?;
        runtime.set_device(rank % runtime.device_count())?;
        let (input, output) = (runtime.alloc(4 * HUGE)?, runtime.alloc(4 * HUGE)?);
        Ok(Self { api, is_gpu: runtime.is_gpu(), stream: runtime.stream()?, input, output })
    }

    pub fn group(&self, call: unsafe extern "C" fn() -> ResultCode) -> Result<()> {
        // SAFETY: it takes no argument.
        self.api.check("the group", unsafe { call() })
    }

    fn rank_and_size(&self) -> Result<(usize, usize)> {
        let (api, comm, mut rank, mut ranks) = (self.api, COMM.load(SeqCst), 0, 0);
        // SAFETY: both pointers outlive their calls.
        unsafe {
            api.check("ncclCommUserRank", (api.comm_user_rank)(comm, &mut rank))?;
            api.check("ncclCommCount", (api.comm_count)(comm, &mut ranks))?;
        }
        Ok((rank as usize, ranks as usize))
    }

    pub fn prepare(&self, ops: &[Op]) -> Result<()> {
        let (rank, _) = self.rank_and_size()?;
        let count = ops.iter().map(|op| op.count()).max().unwrap_or(0);
        self.input.upload(0, &pattern(count, |index| element(rank, index)), &self.stream)?;
        self.output.fill(0, 4 * count, 0xee, &self.stream)
    }

    pub fn enqueue(&self, op: Op) -> Result<()> {
        let (api, comm, stream) = (self.api, COMM.load(SeqCst), self.stream.raw());
        let (input, output, int) = (self.input.at(0), self.output.at(0), DataType::Int32.raw());
        // SAFETY: no test asks for more than the buffers hold.
        let code = unsafe {
            match op {
                Op::Sum(n) => {
                    (api.all_reduce)(input, output, n, int, RedOp::Sum.raw(), comm, stream)
                }
                Op::Max(n) => {
                    (api.all_reduce)(input, output, n, int, RedOp::Max.raw(), comm, stream)
                }
                Op::AllGather(n) => (api.all_gather)(input, output, n, int, comm, stream),
                Op::Broadcast(root, n) => {
                    (api.broadcast)(input, output, n, int, root as c_int, comm, stream)
                }
                Op::Send(peer, n) => (api.send)(input, n, int, peer as c_int, comm, stream),
                Op::Receive(peer, n) => (api.recv)(output, n, int, peer as c_int, comm, stream),
                Op::Signal(peer) => api.signal.unwrap()(peer as c_int, 0, 0, 0, comm, stream),
                Op::Wait(peer) => {
                    api.wait_signal.unwrap()(1, &[1, peer as c_int, 0, 0], comm, stream)
                }
            }
        };
        api.check("the operation", code)
    }

    pub fn check_async_error(&self) -> Result<()> {
        let (api, comm, mut code) = (self.api, COMM.load(SeqCst), ResultCode::SUCCESS);
        // SAFETY: the pointer outlives the call, and the text is copied at once.
        unsafe {
            api.check("ncclCommGetAsyncError", (api.comm_get_async_error)(comm, &mut code))?;
            if code == ResultCode::SUCCESS {
                return Ok(());
            }
            let message = CStr::from_ptr((api.get_last_error)(comm)).to_string_lossy().into();
            Err(Error::Call { call: "the operation".into(), code, message })
        }
    }

    pub fn finish(&self, ops: &[Op]) -> Result<()> {
        while self.is_gpu && !self.stream.is_done()? {
            self.check_async_error()?;
            thread::sleep(Duration::from_millis(1));
        }
        self.check_async_error()?;
        let (_, ranks) = self.rank_and_size()?;
        for &op in ops {
            let senders = match op {
                Op::Sum(_) => 0..ranks,
                Op::Max(_) => ranks - 1..ranks,
                Op::AllGather(_) => 0..1,
                Op::Broadcast(from, _) | Op::Receive(from, _) => from..from + 1,
                Op::Send(..) | Op::Signal(_) | Op::Wait(_) => continue,
            };
            let sum = |index| senders.clone().map(|rank| element(rank, index)).sum();
            let mut got = vec![0; 4 * op.count()];
            self.output.download(0, &mut got, &self.stream)?;
            if got != pattern(op.count(), sum) {
                return Err(failure(format!("{op:?} gave wrong data")));
            }
        }
        Ok(())
    }
}

fn element(rank: usize, index: usize) -> i32 {
    (1 + index + 10_000 * rank) as i32
}

fn pattern(count: usize, element: impl Fn(usize) -> i32) -> Vec<u8> {
    let period: Vec<_> = (0..PERIOD).flat_map(|index| element(index).to_ne_bytes()).collect();
    let mut bytes = period.repeat(count.div_ceil(PERIOD));
    bytes.truncate(4 * count);
    bytes
}

pub fn failure(text: impl ToString) -> Error {
    Error::Job(text.to_string())
}
