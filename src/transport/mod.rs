//! The links between ranks: local ones by peer or host memory, and remote ones by the network.

#![deny(unsafe_code)]

mod local;
mod medium;
pub mod net;
mod p2p;
mod probe;
mod saved_fifos;
mod shm;

pub use local::{Linked, connect};
pub use medium::{LinkConfig, LinkEnd};
pub use net::try_gpu_direct;
pub use saved_fifos::{FifoLayout, SavedFifos};
