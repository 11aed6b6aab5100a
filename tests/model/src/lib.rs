//! Checks the LL, credit and direct protocols under the C++ memory model, with loom.
//!
//! The code that runs is the library's own: kernels-hip/ with the orderings of platform_cpu.h, and
//! src/transport/net/fifo_channel.rs. Two ranks of one or two waves share two inboxes, whose atomic
//! words are loom's, and whose other words loom watches for races. A run fails on a race, on wrong
//! data, on a fault, and on a wait that never ends. Each ordering is then weakened, and that must
//! be caught.
//!
//! # What this assumes of GPUs
//!
//! The GPU platform headers are weaker than platform_cpu.h in three places, and there they rest
//! on the hardware and not on the C++ model:
//!
//! - `store_after_reads`, which returns a credit, is a relaxed store. It is sound because a barrier
//!   lies before it, which no wave passes until its loads have returned. The model stands a release
//!   for that, and shows that it is needed.
//! - Lines are relaxed loads and stores. Outside a scrub the model passes with just that, but loom
//!   never lets a load read a later store, so it takes for granted what the same barrier ensures.
//!   At a scrub, a rank's stores must follow the load of the header that allowed them. A GPU issues
//!   no store on speculation; the model stands an acquire for that, and shows that it is needed.
//! - A direct call reads a peer's buffer after a relaxed load of its header, and an acquire of another
//!   word. A GPU's acquire is a load and then a fence; the model has it so, and shows that it is needed.
//!
//! # Limits
//!
//! It knows nothing of scopes, caches, PCIe or the HDP flush, nor of the status page. A FIFO has two
//! slots here. Schedules have up to two preemptions, and fewer in the larger scenarios;
//! `LOOM_MAX_PREEMPTIONS` sets the number for all. It does not run exec/one_shot.h, which makes the same
//! rounds as exec/ll.h. A remote link's early read of a seal is taken to be whole, and is not checked.
//! Its only direct call is a broadcast, and no rank withdraws its buffers. Its only schedule is a
//! broadcast too, so no block reads what another of its channel has written. With any preemption, loom
//! lets two waiting blocks starve the third there, which shows as a wait that never ends.
#![cfg(test)]

#[allow(dead_code)]
#[path = "../../../src/transport/net/fifo_channel.rs"]
mod fifo_channel;
mod kernels;
mod memory;
mod protocols;
mod proxy;
mod waiting;

// The names by which fifo_channel.rs knows its neighbours.
use proxy::{self as error, self as kernel_abi, self as net_fifo, self as plugin};
