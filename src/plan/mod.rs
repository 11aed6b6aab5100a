//! From a call to a descriptor for the kernels. Pure: no I/O, no state and no allocation.

#![forbid(unsafe_code)]

mod call;
mod chunks;
mod direct;
mod estimate;
mod fabric;
mod geometry;
mod outlook;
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
pub use direct::{allows_lending, direct};
pub use estimate::microseconds;
pub use fabric::Fabric;
pub use geometry::{Class, SMALL_SLOT_BYTES};
pub use outlook::Outlook;
pub use placement::Placement;
pub use routes::Itinerary;
pub use select::{Algorithm, Choices, select};
pub use shortcut::single;
pub use transfers::{Exchange, Reach, exchanges, local_copy, lone_threads, transfer};

use crate::wire;

/// What a rank's kernels do for a collective.
#[expect(clippy::large_enum_variant, reason = "a box would allocate on every call")]
pub enum Plan {
    Steps(wire::Collective),
    Route(Itinerary),
}

impl Plan {
    /// With [`Algorithm::Transfers`], the call's [`exchanges`] must be launched as well.
    pub fn new(call: &Call, algorithm: Algorithm, outlook: &Outlook) -> Self {
        Self::Route(match algorithm {
            Algorithm::Mesh(template, protocol) => {
                return Self::Steps(chunks::instantiate(call, outlook, template, protocol));
            }
            Algorithm::Ring => routes::ring(call, outlook),
            Algorithm::Tree => routes::tree(call, outlook),
            Algorithm::SmallTree => routes::small_tree(call, outlook),
            Algorithm::Chain => routes::chain(call, outlook),
            Algorithm::Transfers => routes::announcement(call, outlook),
        })
    }

    pub fn op(&self) -> &wire::Collective {
        match self {
            Self::Steps(op) | Self::Route(Itinerary { op, .. }) => op,
        }
    }
}
