//! The rings along the real links of one host of a cluster, which `host_rings.rs` plans on.

use serde::{Deserialize, Serialize};

use super::placement::PRICE_OF_ORDER;

/// The channels of a large call take them in turn.
pub const MAX_HOST_RINGS: usize = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostRings {
    /// Each lists the local ranks. There are none on a full mesh.
    rings: Vec<Vec<usize>>,
    /// Whether sums take them too, and so give up their fixed order.
    reduces: bool,
}

impl HostRings {
    /// The rates are bus bandwidths: of feeding all local ranks at once, of the rings, and of the
    /// NICs. Sums keep their order if it is nearly free, as where the NICs are the slowest.
    pub fn new(rings: Vec<Vec<usize>>, [mesh, on_rings, nics]: [f64; 3]) -> Self {
        let reduces = on_rings.min(nics) > PRICE_OF_ORDER * mesh;
        Self { rings: if on_rings > mesh { rings } else { Vec::new() }, reduces }
    }

    pub fn rings(&self) -> &[Vec<usize>] {
        &self.rings
    }

    pub fn reduces(&self) -> bool {
        self.reduces && !self.rings.is_empty()
    }
}
