//! From a call to a descriptor for the kernels. Pure: no I/O, no state and no allocation.

#![forbid(unsafe_code)]

mod call;
mod chunks;
mod context;
mod direct;
mod estimate;
mod fabric;
mod geometry;
mod placement;
mod reduction;
mod routes;
mod select;
mod shortcut;
mod templates;
mod transfers;
#[cfg(test)]
mod verifier;

pub use call::{
    Call, Collective, DataType, Operator, Scalar, describe_signature, signatures_match,
};
pub use chunks::addition;
pub use context::PlanContext;
pub use direct::{allows_lending, direct};
pub use estimate::microseconds;
pub use fabric::Fabric;
pub use geometry::{Class, SMALL_SLOT_BYTES};
pub use placement::Placement;
pub use routes::Schedule;
pub use select::{Algorithm, Choices, select};
pub use shortcut::single;
pub use transfers::{P2pCall, Reach, exchanges, local_copy, lone_threads, transfer};

use crate::kernel_abi;

/// What a rank's kernels do for a collective.
#[expect(clippy::large_enum_variant, reason = "a box would allocate on every call")]
pub enum Plan {
    Steps(kernel_abi::Collective),
    Schedule(Schedule),
}

impl Plan {
    /// With [`Algorithm::Transfers`], the call's [`exchanges`] must be launched as well.
    pub fn new(call: &Call, algorithm: Algorithm, context: &PlanContext) -> Self {
        Self::Schedule(match algorithm {
            Algorithm::Mesh(template, protocol) => {
                return Self::Steps(chunks::instantiate(call, context, template, protocol));
            }
            Algorithm::Ring => routes::ring(call, context),
            Algorithm::Tree => routes::tree(call, context),
            Algorithm::SmallTree => routes::small_tree(call, context),
            Algorithm::Chain => routes::chain(call, context),
            Algorithm::Transfers => routes::announcement(call, context),
        })
    }

    pub fn op(&self) -> &kernel_abi::Collective {
        match self {
            Self::Steps(op) | Self::Schedule(Schedule { op, .. }) => op,
        }
    }
}
