//! What a network transport is to oxccl: one-way connections that carry messages in order.
//!
//! [`import`] makes a [`Net`] of a plugin for NCCL or RCCL, and [`export!`] makes a plugin of a
//! `Net`.

pub mod c;
mod descriptors;
pub mod export;
mod host;
pub mod import;
mod thread;
mod transport;
pub mod variables;

pub use descriptors::{allow_descriptors, open_descriptor};
pub use host::{Host, Level};
pub use thread::spawn;
pub use transport::{
    Connection, Detour, Error, ErrorKind, GpuDirect, Handle, Key, Memory, MemoryKind, Net, Opening,
    Properties, Recoveries, Request, Result,
};
