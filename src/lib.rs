//! oxccl: a collective communication library that replaces RCCL and NCCL.
//!
//! This is the safe Rust API; C programs use `nccl.h` or `rccl/rccl.h`. Each rank is a thread or a
//! process with a [`Communicator`], and works on [`Buffer`]s in its device's memory. The same code
//! runs on AMD and NVIDIA GPUs, and on the host where there is neither.
//!
//! ```
//! use oxccl::{Buffer, Communicator, Op, UniqueId};
//!
//! fn run_rank(id: UniqueId, rank: usize) -> oxccl::Result<Vec<f32>> {
//!     let mut comm = Communicator::new(id, rank, 2, 0)?;
//!     let mut buffer = Buffer::from_slice(&comm, &[rank as f32, 10.0])?;
//!     comm.all_reduce_in_place(&mut buffer, Op::Sum)?;
//!     buffer.download()
//! }
//!
//! let id = UniqueId::new()?;
//! let peer = std::thread::spawn(move || run_rank(id, 1));
//! assert_eq!(run_rank(id, 0)?, [1.0, 20.0]);
//! assert_eq!(peer.join().unwrap()?, [1.0, 20.0]);
//! # Ok::<(), oxccl::Error>(())
//! ```

mod algo;
mod api;
mod comm;
mod control;
mod device;
mod enqueue;
mod error;
mod ffi;
mod health;
mod kernel_abi;
mod log;
mod mem;
mod os;
mod profiler;
mod settings;
#[doc(hidden)]
pub mod tools;
mod topo;
mod transport;

pub use api::{AbortHandle, Buffer, Communicator, Element, Op, UniqueId};
pub use error::{Error, ErrorKind, Result};
