//! How many chunks have crossed the remote links to one peer.

use super::Network;
use super::net_fifo::Key;
use crate::algo::Class;
use crate::health::{Flow, Gauge};
use crate::kernel_abi::{Traffic, remote_control};

impl Gauge for Network {
    fn flow(&self, peer: usize, traffic: Traffic) -> Flow {
        let classes: &[Class] = match traffic {
            Traffic::Collectives => &[Class::Small, Class::Bulk],
            Traffic::P2p => &[Class::P2p],
        };
        let (net_fifos, mut flow) = (self.net_fifos.lock(), Flow::default());
        for &class in classes {
            let net_fifo = |sending| net_fifos.get(&Key { peer, class, sending });
            let total = |sending, word| {
                net_fifo(sending).map_or(0, |it| it.total(word, self.first_sequence))
            };
            flow.sent = flow.sent.wrapping_add(total(true, remote_control::POSTED));
            let arrived = total(false, remote_control::POSTED);
            let landed = net_fifo(false).map_or(0, |it| it.total(remote_control::LANDED, 0));
            flow.arrived = flow.arrived.wrapping_add(arrived);
            flow.landed = flow.landed.wrapping_add(landed.max(arrived));
            flow.taken = flow.taken.wrapping_add(total(false, remote_control::FREED));
            flow.is_broken |=
                net_fifo(false).is_some_and(|it| it.total(remote_control::BROKEN, 0) > 0);
            flow.receiving |= net_fifo(false).is_some();
        }
        flow
    }
}
