//! Net plugins from the outside: ours under a caller like NCCL, and a stranger's under oxccl.

mod collectives;
mod exported;
mod job;
mod kit;
mod selection;
