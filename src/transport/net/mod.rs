//! Links to remote ranks. A kernel sees a FIFO like any other, whose remote side is a proxy thread
//! that knows nothing of operations: it sends what is posted and receives into what is free. So
//! graphs replay over the network with no help from the host.
//!
//! A link is made on first use and involves its two ranks alone. The caller only allocates its own
//! end; the connector thread does the rest, while the kernel waits as it would for a late peer.
//! But a plugin may wait for that kernel while it connects, so there the launch waits instead.

mod affinity;
mod arena;
mod awaited;
mod channel;
mod channel_set;
mod close;
mod connector;
mod detours;
mod drain_timer;
mod fifo_channel;
mod gpu_direct;
mod host_block;
mod links;
mod log_lines;
mod net_fifo;
mod open;
#[allow(unsafe_code)]
pub mod plugin;
mod pooled_channel;
mod proxy;
mod proxy_client;
mod proxy_waker;
pub mod put;
mod registered;
mod relay;
mod send_paths;
mod slots;
mod sweep;
mod transport;

pub use gpu_direct::try_gpu_direct;
pub use links::RemoteLinks;
pub use net_fifo::{FifoKey, PooledEnd};
pub use open::NetConfig;
pub use transport::NetTransport;
