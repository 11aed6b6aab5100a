//! Once a thread has made a call of some kind, making it again allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_int;
use std::io::{self, Write};
use std::{env, thread};

use oxccl::{Buffer, Communicator, Op, Result, UniqueId};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work. Zeroing and growing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const RANKS: usize = 3;

/// What the first round of calls allocates on this rank's thread, and what the later ones do.
fn allocations(comm: &mut Communicator) -> Result<[usize; 2]> {
    let buffers = |count| {
        [count, count, count * RANKS].map(|count| Buffer::<f32>::zeroed(comm, count).unwrap())
    };
    let mut sizes = [2, 100_000].map(buffers);
    let mut count_over = |rounds| -> Result<usize> {
        let before = ALLOCATIONS.get();
        for _ in 0..rounds {
            for [part, spare, whole] in &mut sizes {
                comm.all_reduce_in_place(part, Op::Sum)?;
                comm.broadcast(part, 1)?;
                comm.all_gather(part, whole)?;
                comm.reduce_scatter(whole, part, Op::Max)?;
                let (next, previous) = ((comm.rank() + 1) % RANKS, (comm.rank() + 2) % RANKS);
                comm.exchange(&[(next, part)], &mut [(previous, spare)])?;
            }
        }
        Ok(ALLOCATIONS.get() - before)
    };
    Ok([count_over(1)?, count_over(20)?])
}

#[test]
fn repeated_calls_allocate_nothing() {
    let id = UniqueId::new().unwrap();
    thread::scope(|scope| {
        for rank in 0..RANKS {
            scope.spawn(move || {
                let mut comm = Communicator::new(id, rank, RANKS, 0).unwrap();
                let [first, later] = allocations(&mut comm).unwrap();
                assert!(first > 0, "the library's allocations are not being counted");
                assert_eq!(later, 0, "on rank {rank}");
            });
        }
    });
}

#[repr(C)]
struct Id([u8; 128]);

// The Rust API registers nothing. Handles, streams and buffers are all words here.
unsafe extern "C" {
    fn ncclCommInitRank(comm: &mut usize, ranks: c_int, id: Id, rank: c_int) -> c_int;
    fn ncclCommDestroy(comm: usize) -> c_int;
    fn ncclMemAlloc(buffer: &mut usize, bytes: usize) -> c_int;
    fn ncclMemFree(buffer: usize) -> c_int;
    fn ncclCommRegister(comm: usize, buffer: usize, bytes: usize, handle: &mut usize) -> c_int;
    fn ncclAllReduce(
        from: usize,
        to: usize,
        count: usize,
        data_type: c_int,
        op: c_int,
        comm: usize,
        stream: usize,
    ) -> c_int;
    fn ncclAllGather(
        from: usize,
        to: usize,
        count: usize,
        data_type: c_int,
        comm: usize,
        stream: usize,
    ) -> c_int;
}

/// As [`allocations`], for calls that are large enough to need no staging.
fn allocations_when_registered(id: UniqueId, rank: usize) -> [usize; 2] {
    const COUNT: usize = 100_000;
    let (float, sum, bytes) = (7, 0, 4 * COUNT * RANKS);
    let (mut comm, mut buffers) = (0, [0; 2]);
    // SAFETY: the buffers have room for every call, and on the host a call ends before it returns.
    unsafe {
        assert_eq!(
            ncclCommInitRank(&mut comm, RANKS as c_int, Id(id.to_bytes()), rank as c_int),
            0
        );
        for buffer in &mut buffers {
            assert_eq!(ncclMemAlloc(buffer, bytes), 0);
            assert_eq!(ncclCommRegister(comm, *buffer, bytes, &mut 0), 0);
        }
        let [from, to] = buffers;
        let counts = [1, 20].map(|rounds| {
            let before = ALLOCATIONS.get();
            for _ in 0..rounds {
                assert_eq!(ncclAllReduce(from, to, COUNT, float, sum, comm, 0), 0);
                assert_eq!(ncclAllGather(from, to, COUNT, float, comm, 0), 0);
            }
            ALLOCATIONS.get() - before
        });
        assert_eq!([ncclCommDestroy(comm), ncclMemFree(from), ncclMemFree(to)], [0; 3]);
        counts
    }
}

#[test]
fn repeated_calls_on_registered_buffers_allocate_nothing() {
    // On a GPU's NULL stream, ranks that are threads would queue behind each other.
    if env::var_os("OXCCL_BACKEND").is_none_or(|name| name != "host") {
        // Written directly, since the test runner hides what a passing test prints.
        return writeln!(io::stderr(), "skipped: it needs OXCCL_BACKEND=host").unwrap();
    }
    let id = UniqueId::new().unwrap();
    thread::scope(|scope| {
        for rank in 0..RANKS {
            scope.spawn(move || {
                let [first, later] = allocations_when_registered(id, rank);
                assert!(first > 0, "the library's allocations are not being counted");
                assert_eq!(later, 0, "on rank {rank}");
            });
        }
    });
}
