//! How many chunks have crossed the far links to one peer.

use super::Network;
use super::strand::Key;
use crate::health::{Flow, Gauge};
use crate::plan::Class;
use crate::wire::{Traffic, far_control};

impl Gauge for Network {
    fn flow(&self, peer: usize, traffic: Traffic) -> Flow {
        let classes: &[Class] = match traffic {
            Traffic::Collectives => &[Class::Small, Class::Bulk],
            Traffic::Transfers => &[Class::Transfers],
        };
        let (strands, mut flow) = (self.strands.lock(), Flow::default());
        for &class in classes {
            let strand = |sending| strands.get(&Key { peer, class, sending });
            let total =
                |sending, word| strand(sending).map_or(0, |it| it.total(word, self.first_sequence));
            flow.sent = flow.sent.wrapping_add(total(true, far_control::POSTED));
            let arrived = total(false, far_control::POSTED);
            let landed = strand(false).map_or(0, |it| it.total(far_control::LANDED, 0));
            flow.arrived = flow.arrived.wrapping_add(arrived);
            flow.landed = flow.landed.wrapping_add(landed.max(arrived));
            flow.taken = flow.taken.wrapping_add(total(false, far_control::FREED));
            flow.is_broken |= strand(false).is_some_and(|it| it.total(far_control::BROKEN, 0) > 0);
            flow.receiving |= strand(false).is_some();
        }
        flow
    }
}
