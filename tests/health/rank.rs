//! One rank's process: it takes orders on stdin, and answers on stdout.

use std::ffi::{CStr, CString, c_int, c_void};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, process, ptr, thread};

use oxccl as _;
use oxccl_harness::api::{Api, Config, DataType, RawComm, RedOp, ResultCode, UniqueId};
use oxccl_harness::runtime::{Buffer, CaptureMode, Graph, Runtime, Stream};
use oxccl_harness::{Error, Result, launcher};
use serde::{Deserialize, Serialize};

pub const MARK: &str = "reply: ";
/// Elements that take the protocol for large messages.
pub const LARGE: usize = 300_000;
/// A few of these are more than links and sockets hold.
pub const HUGE: usize = 4 << 20;
/// The data repeats after this many elements.
const PERIOD: usize = 1009;

/// On 32-bit integers; the last number is the count.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    Sum(usize),
    Max(usize),
    AllGather(usize),
    Broadcast(usize, usize),
    Send(usize, usize),
    Receive(usize, usize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    MakeId,
    Join(Vec<u8>, usize, usize),
    /// Runs a group to its end, and checks what arrives.
    Run(Vec<Op>),
    Capture(Op),
    Replay(usize),
    /// The same, with no call to the library.
    Launch(usize),
    /// Makes the call, and waits for nothing.
    Enqueue(Op),
    /// Makes the call and waits for its stream, like a program that never polls.
    Synchronize(Op),
    /// Makes the call in a group that stays open.
    Withhold(Op),
    /// Polls `ncclCommGetAsyncError` until it gives an error.
    AwaitError,
    Split,
    /// By colour and key, with this name.
    SplitBy(c_int, c_int, String),
    /// Turns to the process's nth communicator, from 0.
    Use(usize),
    Suspend,
    /// Goes back to the communicator before this one.
    Return,
    Shrink(Vec<c_int>),
    Finalize,
    Destroy,
    /// From another thread, and so also during a call.
    Abort,
    Exit,
    /// Leaves a child that lives for as long as stdin is open.
    Fork,
    UseStaleHandles,
    /// Fills every link that the rank maps with this byte.
    Overwrite(u8),
}

impl Order {
    pub fn run(op: Op) -> Self {
        Self::Run(vec![op])
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub code: c_int,
    pub message: String,
    pub id: Vec<u8>,
}

static COMM: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

oxccl_harness::linked! {
    ncclGetVersion ncclGetUniqueId ncclGetErrorString ncclGetLastError ncclCommInitRank
    ncclCommInitRankConfig ncclCommInitAll ncclCommFinalize ncclCommDestroy ncclCommAbort
    ncclCommGetAsyncError ncclCommCount ncclCommCuDevice ncclCommUserRank ncclRedOpCreatePreMulSum
    ncclRedOpDestroy ncclAllReduce ncclReduce ncclBroadcast ncclBcast ncclAllGather ncclSend
    ncclReduceScatter ncclRecv ncclGroupStart ncclGroupEnd ncclCommSplit ncclCommShrink
    ncclCommSuspend
}

pub fn serve_if_asked() {
    let Some(rank) = launcher::own_rank() else { return };
    // SAFETY: either way the names are those of a library with this ABI.
    let api = unsafe {
        match env::var_os("OXCCL_TEST_LIBRARY") {
            Some(path) => Api::open(path),
            None => Api::from_lookup("oxccl", linked),
        }
    };
    let api = &*Box::leak(Box::new(api.expect("the library loads")));
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || {
        let mut rank = Rank::new(api, rank).unwrap_or_else(|error| {
            answer(Err(error));
            process::exit(1)
        });
        orders.into_iter().for_each(|order| answer(rank.obey(order)));
    });
    for line in io::stdin().lines().map_while(io::Result::ok) {
        match serde_json::from_str(&line).expect("an order") {
            Order::Abort => {
                // SAFETY: any handle may be passed.
                let code = unsafe { (api.comm_abort)(COMM.load(SeqCst)) };
                answer(api.check("abort", code).map(|()| Vec::new()));
            }
            order => sender.send(order).expect("the rank's thread lives"),
        }
    }
    // SAFETY: it takes any status. A kernel may be waiting, so exit handlers must not run.
    unsafe { libc::_exit(0) }
}

fn answer(outcome: Result<Vec<u8>>) {
    let reply = match outcome {
        Ok(id) => Reply { id, ..Reply::default() },
        Err(Error::Call { code, message, .. }) => Reply { code: code.0, message, id: Vec::new() },
        Err(other) => Reply { code: -1, message: other.to_string(), id: Vec::new() },
    };
    println!("\n{MARK}{}", serde_json::to_string(&reply).expect("a reply"));
}

struct Rank {
    api: &'static Api,
    is_gpu: bool,
    stream: Stream,
    input: Buffer,
    output: Buffer,
    graphs: Vec<(Op, Graph)>,
    old_handles: Vec<RawComm>,
    made: Vec<RawComm>,
}

impl Rank {
    fn new(api: &'static Api, rank: usize) -> Result<Self> {
        let runtime = Runtime::detect()?;
        runtime.set_device(rank % runtime.device_count())?;
        let (input, output) = (runtime.alloc(4 * HUGE)?, runtime.alloc(4 * HUGE)?);
        let (stream, graphs, old_handles) = (runtime.stream()?, Vec::new(), Vec::new());
        Ok(Self {
            api,
            is_gpu: runtime.is_gpu(),
            stream,
            input,
            output,
            graphs,
            old_handles,
            made: Vec::new(),
        })
    }

    fn obey(&mut self, order: Order) -> Result<Vec<u8>> {
        let (api, comm, mut new) = (self.api, COMM.load(SeqCst), ptr::null_mut());
        let no_config = ptr::null_mut();
        // SAFETY: the calls take any handle, and every pointer outlives its call.
        let code = unsafe {
            match order {
                Order::MakeId => return Ok(api.unique_id()?.0.into()),
                Order::Join(id, rank, ranks) => {
                    let id = UniqueId(id.try_into().expect("an id"));
                    (api.comm_init_rank)(&mut new, ranks as c_int, id, rank as c_int)
                }
                Order::Split => api.comm_split.unwrap()(comm, 0, 0, &mut new, no_config),
                Order::Shrink(gone) => {
                    let (count, abort_first) = (gone.len() as c_int, 1);
                    let shrink = api.comm_shrink.unwrap();
                    shrink(comm, gone.as_ptr(), count, &mut new, no_config, abort_first)
                }
                Order::SplitBy(color, key, name) => {
                    let name = CString::new(name).expect("a name");
                    let mut config = Config { comm_name: name.as_ptr(), ..Config::default() };
                    api.comm_split.unwrap()(comm, color, key, &mut new, &mut config)
                }
                Order::Suspend => api.comm_suspend.unwrap()(comm, 1),
                Order::Finalize => (api.comm_finalize)(comm),
                Order::Destroy => (api.comm_destroy)(comm),
                other => return self.carry_out(other).map(|()| Vec::new()),
            }
        };
        if !new.is_null() {
            self.made.push(new);
            self.old_handles.push(COMM.swap(new, SeqCst));
        }
        api.check("the call", code).map(|()| Vec::new())
    }

    fn carry_out(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Run(ops) => {
                self.prepare(&ops)?;
                self.group(self.api.group_start)?;
                let made = ops.iter().try_for_each(|&op| self.enqueue(op));
                made.and(self.group(self.api.group_end))?;
                self.finish(&ops)
            }
            Order::Capture(op) => {
                let graph = self.stream.capture(CaptureMode::ThreadLocal, || self.enqueue(op))?;
                self.graphs.push((op, graph));
                Ok(())
            }
            Order::Replay(index) => {
                let (op, graph) = &self.graphs[index];
                self.prepare(&[*op])?;
                graph.launch(&self.stream)?;
                self.finish(&[*op])
            }
            Order::Launch(index) => self.graphs[index].1.launch(&self.stream),
            Order::Withhold(op) => self.group(self.api.group_start).and(self.enqueue(op)),
            Order::AwaitError => loop {
                self.check_async_error()?;
                thread::sleep(Duration::from_millis(2));
            },
            Order::Return => {
                COMM.store(self.old_handles.pop().expect("an older handle"), SeqCst);
                Ok(())
            }
            Order::Use(index) => {
                COMM.store(self.made[index], SeqCst);
                Ok(())
            }
            Order::Enqueue(op) => self.enqueue(op),
            Order::Synchronize(op) => {
                self.prepare(&[op])?;
                self.enqueue(op).and_then(|()| self.stream.synchronize())
            }
            Order::Exit => process::exit(0),
            Order::Fork => fork_a_sleeper(),
            Order::UseStaleHandles => self.use_stale_handles(),
            Order::Overwrite(byte) => overwrite_links(byte).map_err(failure),
            _ => unreachable!("{order:?} was obeyed before"),
        }
    }

    fn group(&self, call: unsafe extern "C" fn() -> ResultCode) -> Result<()> {
        // SAFETY: it takes no argument.
        self.api.check("the group", unsafe { call() })
    }

    fn place(&self) -> Result<(usize, usize)> {
        let (api, comm, mut rank, mut ranks) = (self.api, COMM.load(SeqCst), 0, 0);
        // SAFETY: both pointers outlive their calls.
        unsafe {
            api.check("ncclCommUserRank", (api.comm_user_rank)(comm, &mut rank))?;
            api.check("ncclCommCount", (api.comm_count)(comm, &mut ranks))?;
        }
        Ok((rank as usize, ranks as usize))
    }

    fn prepare(&self, ops: &[Op]) -> Result<()> {
        let (rank, _) = self.place()?;
        let count = ops.iter().map(|op| op.count()).max().unwrap_or(0);
        self.input.upload(0, &pattern(count, |index| element(rank, index)), &self.stream)?;
        self.output.fill(0, 4 * count, 0xee, &self.stream)
    }

    fn enqueue(&self, op: Op) -> Result<()> {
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
            }
        };
        api.check("the operation", code)
    }

    fn check_async_error(&self) -> Result<()> {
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

    fn finish(&self, ops: &[Op]) -> Result<()> {
        while self.is_gpu && !self.stream.is_done()? {
            self.check_async_error()?;
            thread::sleep(Duration::from_millis(1));
        }
        self.check_async_error()?;
        let (_, ranks) = self.place()?;
        for &op in ops {
            let senders = match op {
                Op::Sum(_) => 0..ranks,
                Op::Max(_) => ranks - 1..ranks,
                Op::AllGather(_) => 0..1,
                Op::Broadcast(from, _) | Op::Receive(from, _) => from..from + 1,
                Op::Send(..) => continue,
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

    fn use_stale_handles(&self) -> Result<()> {
        let (api, live) = (self.api, COMM.load(SeqCst));
        let wild = [self.input.at(0), live.wrapping_byte_add(1 << 14), ptr::dangling_mut()];
        for &handle in self.old_handles.iter().filter(|handle| !handle.is_null()).chain(&wild) {
            let buffer = self.output.at(0);
            // SAFETY: the library promises to take any handle.
            let codes = unsafe {
                [
                    (api.comm_destroy)(handle),
                    (api.comm_abort)(handle),
                    (api.comm_finalize)(handle),
                    (api.comm_count)(handle, &mut 0),
                    (api.all_reduce)(buffer, buffer, 1, 0, 0, handle, self.stream.raw()),
                ]
            };
            if codes != [ResultCode::INVALID_ARGUMENT; 5] {
                return Err(failure(format!("the handle {handle:?} gave {codes:?}")));
            }
        }
        Ok(())
    }
}

impl Op {
    fn count(self) -> usize {
        use Op::*;
        let (Sum(n) | Max(n) | AllGather(n) | Broadcast(_, n) | Send(_, n) | Receive(_, n)) = self;
        n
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

fn failure(text: impl ToString) -> Error {
    Error::Job(text.to_string())
}

fn fork_a_sleeper() -> Result<()> {
    // SAFETY: the child makes only async-signal-safe calls.
    unsafe {
        match libc::fork() {
            ..0 => Err(failure(io::Error::last_os_error())),
            0 => {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, 60_000);
                libc::_exit(0)
            }
            _ => Ok(()),
        }
    }
}

/// Does what a neighbouring kernel with a wrong index would.
fn overwrite_links(byte: u8) -> io::Result<()> {
    let memory = File::options().write(true).open("/proc/self/mem")?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let links: Vec<_> = maps.lines().filter(|line| line.contains("oxccl-inboxes")).collect();
    for line in &links {
        let mut bounds = line.split(['-', ' ']).flat_map(|hex| u64::from_str_radix(hex, 16));
        let (start, end) = (bounds.next().unwrap_or(0), bounds.next().unwrap_or(0));
        memory.write_all_at(&vec![byte; (end - start) as usize], start)?;
    }
    links.first().map(drop).ok_or_else(|| io::Error::other("no link is mapped"))
}
