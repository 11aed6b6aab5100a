//! One rank's process: it takes requests on stdin, and answers on stdout.

use std::ffi::{CString, c_int};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, process, ptr, thread};

use oxccl as _;
use oxccl_harness::api::{Api, Config, RawComm, ResultCode, UniqueId};
use oxccl_harness::runtime::{CaptureMode, Graph};
use oxccl_harness::{Error, Result, launcher};

use crate::faults::{fork_a_sleeper, overwrite_links};
use crate::protocol::{MARK, Op, Reply, Request};
use crate::training::train;
use crate::workspace::{COMM, Workspace, failure};

oxccl_harness::linked! {
    ncclGetVersion ncclGetUniqueId ncclGetErrorString ncclGetLastError ncclCommInitRank
    ncclCommInitRankConfig ncclCommInitAll ncclCommFinalize ncclCommDestroy ncclCommAbort
    ncclCommGetAsyncError ncclCommCount ncclCommCuDevice ncclCommUserRank ncclRedOpCreatePreMulSum
    ncclRedOpDestroy ncclAllReduce ncclReduce ncclBroadcast ncclBcast ncclAllGather ncclSend
    ncclReduceScatter ncclRecv ncclGroupStart ncclGroupEnd ncclCommSplit ncclCommShrink
    ncclCommSuspend ncclSignal ncclWaitSignal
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
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        let mut rank = Rank::new(api, rank).unwrap_or_else(|error| {
            answer(Err(error));
            process::exit(1)
        });
        requests.into_iter().for_each(|request| answer(rank.handle(request)));
    });
    for line in io::stdin().lines().map_while(io::Result::ok) {
        match serde_json::from_str(&line).expect("a request") {
            Request::Abort => {
                // SAFETY: any handle may be passed.
                let code = unsafe { (api.comm_abort)(COMM.load(SeqCst)) };
                answer(api.check("abort", code).map(|()| Vec::new()));
            }
            request => sender.send(request).expect("the rank's thread lives"),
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
    workspace: Workspace,
    graphs: Vec<(Op, Graph)>,
    old_handles: Vec<RawComm>,
    made: Vec<RawComm>,
}

impl Rank {
    fn new(api: &'static Api, rank: usize) -> Result<Self> {
        let workspace = Workspace::new(api, rank)?;
        Ok(Self { api, workspace, graphs: Vec::new(), old_handles: Vec::new(), made: Vec::new() })
    }

    fn handle(&mut self, request: Request) -> Result<Vec<u8>> {
        let (api, comm, mut new) = (self.api, COMM.load(SeqCst), ptr::null_mut());
        let no_config = ptr::null_mut();
        // SAFETY: the calls take any handle, and every pointer outlives its call.
        let code = unsafe {
            match request {
                Request::MakeId => return Ok(api.unique_id()?.0.into()),
                Request::Join(id, rank, ranks) => {
                    let id = UniqueId(id.try_into().expect("an id"));
                    (api.comm_init_rank)(&mut new, ranks as c_int, id, rank as c_int)
                }
                Request::Split => api.comm_split.unwrap()(comm, 0, 0, &mut new, no_config),
                Request::Shrink(gone) => {
                    let (count, abort_first) = (gone.len() as c_int, 1);
                    let shrink = api.comm_shrink.unwrap();
                    shrink(comm, gone.as_ptr(), count, &mut new, no_config, abort_first)
                }
                Request::SplitBy(color, key, name) => {
                    let name = CString::new(name).expect("a name");
                    let mut config = Config { comm_name: name.as_ptr(), ..Config::default() };
                    api.comm_split.unwrap()(comm, color, key, &mut new, &mut config)
                }
                Request::Suspend => api.comm_suspend.unwrap()(comm, 1),
                Request::Finalize => (api.comm_finalize)(comm),
                Request::Destroy => (api.comm_destroy)(comm),
                other => return self.handle_other(other).map(|()| Vec::new()),
            }
        };
        if !new.is_null() {
            self.made.push(new);
            self.old_handles.push(COMM.swap(new, SeqCst));
        }
        api.check("the call", code).map(|()| Vec::new())
    }

    fn handle_other(&mut self, request: Request) -> Result<()> {
        let workspace = &self.workspace;
        match request {
            Request::Run(ops) => {
                workspace.prepare(&ops)?;
                workspace.group(self.api.group_start)?;
                let made = ops.iter().try_for_each(|&op| workspace.enqueue(op));
                made.and(workspace.group(self.api.group_end))?;
                workspace.finish(&ops)
            }
            Request::Capture(op) => {
                let graph =
                    workspace.stream.capture(CaptureMode::ThreadLocal, || workspace.enqueue(op))?;
                self.graphs.push((op, graph));
                Ok(())
            }
            Request::Replay(index) => {
                let (op, graph) = &self.graphs[index];
                workspace.prepare(&[*op])?;
                graph.launch(&workspace.stream)?;
                workspace.finish(&[*op])
            }
            Request::Launch(index) => self.graphs[index].1.launch(&workspace.stream),
            Request::Withhold(op) => {
                workspace.group(self.api.group_start).and(workspace.enqueue(op))
            }
            Request::AwaitError => loop {
                workspace.check_async_error()?;
                thread::sleep(Duration::from_millis(2));
            },
            Request::Return => {
                COMM.store(self.old_handles.pop().expect("an older handle"), SeqCst);
                Ok(())
            }
            Request::Use(index) => {
                COMM.store(self.made[index], SeqCst);
                Ok(())
            }
            Request::Enqueue(op) => workspace.enqueue(op),
            Request::Synchronize(op) => {
                workspace.prepare(&[op])?;
                workspace.enqueue(op).and_then(|()| workspace.stream.synchronize())
            }
            Request::Train(rank, job) => train(&job, rank, workspace, &self.made),
            Request::Exit => process::exit(0),
            Request::Fork => fork_a_sleeper().map_err(failure),
            Request::UseStaleHandles => self.use_stale_handles(),
            Request::Overwrite(byte) => overwrite_links(byte).map_err(failure),
            _ => unreachable!("{request:?} was handled before"),
        }
    }

    fn use_stale_handles(&self) -> Result<()> {
        let (api, workspace, live) = (self.api, &self.workspace, COMM.load(SeqCst));
        let wild = [workspace.input.at(0), live.wrapping_byte_add(1 << 14), ptr::dangling_mut()];
        for &handle in self.old_handles.iter().filter(|handle| !handle.is_null()).chain(&wild) {
            let buffer = workspace.output.at(0);
            // SAFETY: the library promises to take any handle.
            let codes = unsafe {
                [
                    (api.comm_destroy)(handle),
                    (api.comm_abort)(handle),
                    (api.comm_finalize)(handle),
                    (api.comm_count)(handle, &mut 0),
                    (api.all_reduce)(buffer, buffer, 1, 0, 0, handle, workspace.stream.raw()),
                ]
            };
            if codes != [ResultCode::INVALID_ARGUMENT; 5] {
                return Err(failure(format!("the handle {handle:?} gave {codes:?}")));
            }
        }
        Ok(())
    }
}
