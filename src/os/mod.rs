//! Safe wrappers of the operating system: shared memory, fork, threads and loading.

mod host;
mod library;
mod limits;
mod liveness;
pub mod plugin;
mod process;
mod shared_memory;
mod tcp;

pub use host::{host_identity, host_name, network_identity};
pub use library::{Library, loaded_path, own_path};
pub use limits::check_file_size;
pub use liveness::Liveness;
pub use oxccl_net::{allow_descriptors, open_descriptor};
#[cfg(test)]
pub use process::fork_sleeper;
pub use process::{PerProcess, Token, at_exit, epoch, exit_at_once, is_own_thread, spawn};
pub use shared_memory::{Mapping, SharedFile};
pub use tcp::unanswered_for;
