//! Launches kernels.cpp, with a loom thread for each wave.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::rc::Rc;
use std::sync::LazyLock;

use loom::thread::{self, JoinHandle, Thread};

use crate::memory::{Memory, Weakening};
use crate::waiting;

/// Sizes, and offsets in an inbox, as the kernels work them out.
#[repr(C)]
pub struct Layout {
    rank_bytes: usize,
    pub slots: usize,
    pub slot_bytes: usize,
    pub control_bytes: usize,
    pub posted: usize,
    pub freed: usize,
    pub withdrawn: usize,
    pub ll_buffers: [usize; 2],
    pub ll_buffer_header_bytes: usize,
    pub slots_at: usize,
    pub inbox_bytes: usize,
    pub arrivals_a_meeting: usize,
}

unsafe extern "C-unwind" {
    safe fn model_layout() -> Layout;
    fn model_link(rank: *mut u128, number: u32, inbox: usize, outbox: usize, first_sequence: u64);
    fn model_broadcast(rank: *mut u128, ll: bool, root: u32, buffer: *mut u8, bytes: usize);
    fn model_ask(rank: *mut u128, is_registered: bool);
    fn model_place_direct_calls(rank: *mut u128);
    fn model_share(rank: *mut u128, blocks: u32) -> usize;
    fn model_direct_calls(rank: *const u128) -> usize;
    fn model_transfer(rank: *mut u128, remote: bool, sending: bool, buffer: *mut u8, bytes: usize);
    fn model_run(
        rank: *mut u128,
        block: u32,
        id: u32,
        count: u32,
        lone: bool,
        pause: extern "C-unwind" fn(*mut c_void, u32),
        barrier: unsafe extern "C-unwind" fn(*const c_char),
    ) -> u64;
}

pub static LAYOUT: LazyLock<Layout> = LazyLock::new(|| model_layout());

/// One call, which both ranks make.
#[derive(Clone, Copy)]
pub struct Call {
    pub path: Path,
    pub sender: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    LlBroadcast,
    FifoBroadcast,
    /// Both ranks have registered their buffers. A launch has one such call at most.
    DirectBroadcast,
    /// Rank 0 alone is_registered its buffer, so the call is staged.
    DeclinedBroadcast,
    /// A schedule, and its launch's only call. Each wave is a block, and they share the channel.
    SharedBroadcast,
    LocalTransfer,
    /// Rank 0 runs exec/short_p2p.h, once for each chunk, and rank 1 runs exec/p2p.h.
    LoneTransfer,
    RemoteTransfer,
}

/// One rank's launch, with its buffers.
pub struct Launch {
    rank: usize,
    state: Vec<u128>,
    buffers: Vec<Vec<u8>>,
    direct_call: Option<usize>,
    waves: Vec<JoinHandle<()>>,
}

impl Launch {
    pub fn start(rank: usize, waves: usize, calls: &[Call]) -> Self {
        let memory = Memory::current();
        let mut state = vec![0; LAYOUT.rank_bytes.div_ceil(16)];
        let at = state.as_mut_ptr();
        let (inbox, outbox) = (memory.inbox(rank), memory.inbox(1 - rank));
        // SAFETY: the state is zeroed, and large enough.
        unsafe { model_link(at, rank as u32, inbox, outbox, memory.first_sequence) };
        let add = |(index, &Call { path, sender, bytes }): (usize, &Call)| {
            let mut buffer = if rank == sender { message(index, bytes) } else { vec![0; bytes] };
            let data = match path {
                Path::DirectBroadcast => memory.register(rank, &buffer),
                _ => buffer.as_mut_ptr(),
            };
            // SAFETY: the buffer outlives the waves, and no test makes more calls than there is room for.
            unsafe {
                match path {
                    Path::LlBroadcast => model_broadcast(at, true, sender as u32, data, bytes),
                    Path::FifoBroadcast => model_broadcast(at, false, sender as u32, data, bytes),
                    Path::DirectBroadcast | Path::DeclinedBroadcast => {
                        model_broadcast(at, false, sender as u32, data, bytes);
                        model_ask(at, path == Path::DirectBroadcast || rank == 0);
                    }
                    Path::SharedBroadcast => {
                        model_broadcast(at, false, sender as u32, data, bytes);
                        memory.add_arrivals(model_share(at, waves as u32));
                    }
                    Path::LocalTransfer | Path::LoneTransfer => {
                        model_transfer(at, false, rank == sender, data, bytes)
                    }
                    Path::RemoteTransfer => model_transfer(at, true, rank == sender, data, bytes),
                }
            }
            buffer
        };
        let buffers = calls.iter().enumerate().map(add).collect();
        // SAFETY: the state holds the calls.
        unsafe { model_place_direct_calls(at) };
        let direct_call = calls.iter().position(|call| call.path == Path::DirectBroadcast);
        let lone = rank == 0 && calls[0].path == Path::LoneTransfer;
        let count = if calls[0].path == Path::SharedBroadcast { 1 } else { waves as u32 };
        let barrier = (count > 1).then(Rc::<Barrier>::default);
        let wave = |index| {
            let (barrier, block, id) = (barrier.clone(), index / count, index % count);
            spawn(move || {
                BARRIER.with(|own| own.replace(barrier));
                // SAFETY: `finish` keeps the state until this thread has ended.
                let fault = unsafe { model_run(at, block, id, count, lone, pause, meet) };
                assert_eq!(fault, 0, "the kernel reported a fault");
            })
        };
        Self { rank, state, buffers, direct_call, waves: (0..waves as u32).map(wave).collect() }
    }

    pub fn finish(mut self) {
        self.waves.into_iter().for_each(|wave| wave.join().unwrap());
        // SAFETY: the waves have ended.
        let direct_calls = unsafe { model_direct_calls(self.state.as_ptr()) };
        assert_eq!(direct_calls, self.direct_call.iter().len(), "a call took the other path");
        if let Some(index) = self.direct_call {
            Memory::current().take_back(self.rank, &mut self.buffers[index]);
        }
        for (index, buffer) in self.buffers.iter().enumerate() {
            assert!(*buffer == message(index, buffer.len()), "wrong data in call {index}");
        }
    }
}

fn message(call: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|byte| 1 + ((byte + 64 * call) % 251) as u8).collect()
}

pub fn spawn(body: impl FnOnce() + 'static) -> JoinHandle<()> {
    struct OnOneThread<T>(T);
    // SAFETY: loom's threads are coroutines of the thread that runs the model.
    unsafe impl<T> Send for OnOneThread<T> {}
    let body = OnOneThread(body);
    thread::Builder::new().stack_size(1 << 14).spawn(move || ({ body }.0)()).unwrap()
}

loom::thread_local! {
    #[allow(clippy::missing_const_for_thread_local)]
    static BARRIER: RefCell<Option<Rc<Barrier>>> = RefCell::new(None);
}

/// For two waves. Its own state is hidden from loom, so that it adds no schedules to explore.
#[derive(Default)]
struct Barrier {
    waiting: Cell<Option<Thread>>,
    arrivals: Cell<usize>,
}

impl Barrier {
    /// Each wave wakes the other, which is how loom learns of the ordering in both directions.
    fn meet(&self) {
        match self.waiting.replace(Some(thread::current())) {
            None => {
                thread::park();
                self.waiting.take().unwrap().unpark();
            }
            Some(first) => {
                first.unpark();
                thread::park();
            }
        }
    }

    /// Keeps the waves in step, but leaves their accesses in flight.
    fn meet_without_ordering(&self) {
        let both = (self.arrivals.replace(self.arrivals.get() + 1) / 2 + 1) * 2;
        waiting::yield_until(|| self.arrivals.get() >= both);
    }
}

unsafe extern "C-unwind" fn meet(function: *const c_char) {
    let Some(barrier) = BARRIER.with(|own| own.borrow().clone()) else { return };
    // SAFETY: it is the name of a function.
    let function = unsafe { CStr::from_ptr(function) }.to_str().unwrap();
    let is_here = |weak| matches!(weak, Weakening::Barrier(name) if function.contains(name));
    match Memory::current().weakens(is_here) {
        true => barrier.meet_without_ordering(),
        false => barrier.meet(),
    }
}

extern "C-unwind" fn pause(_: *mut c_void, _spins: u32) {
    waiting::pause();
}
