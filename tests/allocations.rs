//! Once a thread has made a call of some kind, making it again allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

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
