//! What an application needs from HIP, CUDA or plain host memory.
//!
//! Ranks may be threads that share a GPU, where waiting for the whole device while another rank's
//! kernel spins is a deadlock. So every transfer is ordered on one stream. Allocating and freeing
//! may still wait for the device: do both only while no rank has work in flight.

mod backend;
mod buffer;
mod driver;
mod graph;
mod stream;
mod virtual_memory;

pub use backend::{Backend, Runtime};
pub use buffer::Buffer;
pub use graph::{CaptureMode, Graph};
pub use stream::{Event, Stream};
pub use virtual_memory::MappedPieces;
