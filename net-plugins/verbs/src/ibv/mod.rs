//! Owning wrappers over libibverbs. Each object keeps alive those that it was made from.

#[allow(dead_code, reason = "we use only some fields of the generated structs")]
pub mod abi;
mod device;
mod errors;
mod ionic;
mod library;
mod queues;

pub use device::{Device, Registration, SignalBuffers};
pub use ionic::PairUse;
pub use library::Library;
pub use queues::{Completion, CompletionQueue, EceOptions, QueuePair, Work};

/// Callers of libibverbs clear a struct, and then set the fields that matter.
macro_rules! default_to_zero {
    ($($name:ident)*) => {$(
        impl Default for abi::$name {
            fn default() -> Self {
                // SAFETY: the struct holds only integers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

default_to_zero!(
    ibv_ah_attr ibv_async_event ibv_ece ibv_port_attr ibv_qp_attr ibv_send_wr ibv_sge ibv_wc
);
