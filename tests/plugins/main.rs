//! Net plugins from the outside: ours under a caller like NCCL, and a third party's under oxccl.

mod collectives;
mod exported;
mod job;
mod kit;
mod selection;
mod traffic_class;
