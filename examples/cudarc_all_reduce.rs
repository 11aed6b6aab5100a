//! A checked all-reduce on `cudarc`'s slices and streams, with one thread a rank on one NVIDIA GPU.
//!
//! `cargo run --release --features cudarc --example cudarc_all_reduce`

use std::error::Error;
use std::sync::Arc;
use std::thread;

use cudarc::driver::{CudaContext, CudaStream};
use oxccl::{Communicator, Op, UniqueId};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const RANKS: usize = 3;
const COUNT: usize = 1 << 20;

fn multiples_of(factor: usize) -> Vec<f32> {
    (0..COUNT).map(|index| (index % 1000 * factor) as f32).collect()
}

fn run_rank(id: UniqueId, rank: usize, stream: &Arc<CudaStream>) -> Result<Vec<f32>> {
    // Ranks that share a process allocate first: an allocation may wait for a peer's kernel, which
    // in turn waits for this rank.
    let input = stream.clone_htod(&multiples_of(rank + 1))?;
    let mut output = stream.alloc_zeros::<f32>(COUNT)?;
    let mut comm = Communicator::new(id, rank, RANKS, 0)?;

    // Neither call waits. The second sums the upper half of the first one's result again.
    comm.all_reduce_async(&input, &mut output, Op::Sum, stream)?;
    comm.all_reduce_in_place_async(&mut output.slice_mut(COUNT / 2..), Op::Sum, stream)?;
    comm.synchronize()?;

    let result = stream.clone_dtoh(&output)?;
    stream.synchronize()?;
    Ok(result)
}

fn main() -> Result<()> {
    // Ranks that share a process and a GPU can deadlock if their streams share a hardware queue.
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let (context, id) = (CudaContext::new(0)?, UniqueId::new()?);

    let mut expected = multiples_of(RANKS * (RANKS + 1) / 2);
    expected[COUNT / 2..].iter_mut().for_each(|sum| *sum *= RANKS as f32);
    let mut threads = Vec::new();
    for rank in 0..RANKS {
        let stream = context.new_stream()?;
        threads.push(thread::spawn(move || run_rank(id, rank, &stream)));
    }
    for (rank, thread) in threads.into_iter().enumerate() {
        if thread.join().expect("a rank panicked")? != expected {
            return Err(format!("rank {rank} has a wrong sum").into());
        }
    }
    println!("{RANKS} ranks summed {COUNT} floats correctly");
    Ok(())
}
