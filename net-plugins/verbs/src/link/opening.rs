//! Makes a connection: the ends swap hellos over TCP, pair their ports, and wait for a rail.

#![forbid(unsafe_code)]

use std::sync::Arc;

use oxccl_net::{Connection, Error, ErrorKind, Level, Net, Opening, Result};
use serde::{Deserialize, Serialize};

use super::connection::VerbsConnection;
use super::io::VerbsIo;
use super::{EventThread, SideChannel};
use crate::discovery::LinkLayer;
use crate::fork::LeakInChild;
use crate::pairing::{self, MAX_OFFERED, Offer, PortPair};
use crate::protocol::{End, FIRST_SEQUENCE, Limits, RailPlan, Role};

/// The version of every message between the ends.
const VERSION: u32 = 2;
/// A message is lost once for each failure of a rail, and a flapping port may fail a few times.
const ATTEMPTS: u32 = 8;

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    masked_handle: Vec<u8>,
    offer: Offer,
    queue_pairs: usize,
    p2p_queue_pairs: usize,
    /// Only the receiver knows.
    is_p2p: bool,
}

/// What a connection is for. Only its receiver knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionUse {
    Collectives,
    P2p,
    /// It exposes windows, and so gets protection domains of its own.
    Puts,
}

struct Handshake {
    event_thread: Arc<EventThread>,
    tcp: Arc<dyn Net>,
    role: Role,
    purpose: ConnectionUse,
    side: SideChannel,
    own: Hello,
    peer: Option<Hello>,
}

enum OpeningStage {
    Handshake(Box<Handshake>),
    Probing(VerbsConnection),
    Over,
}

pub struct VerbsOpening(LeakInChild<OpeningStage>);

impl VerbsOpening {
    pub fn new(
        event_thread: Arc<EventThread>,
        tcp: Arc<dyn Net>,
        role: Role,
        offer: Offer,
        mut side: SideChannel,
        purpose: ConnectionUse,
    ) -> Self {
        let fabric = event_thread.fabric();
        // An ionic card needs a pair on each of its pipelines.
        let usual_pairs = if fabric.ports[offer.ports[0].index].device.is_ionic() { 2 } else { 1 };
        let queue_pairs = fabric.settings.queue_pairs.unwrap_or(usual_pairs);
        let own = Hello {
            version: VERSION,
            masked_handle: side.masked_handle.clone(),
            offer,
            queue_pairs,
            p2p_queue_pairs: fabric.settings.p2p_queue_pairs.unwrap_or(queue_pairs),
            is_p2p: purpose != ConnectionUse::Collectives,
        };
        side.send(&own);
        let handshake = Handshake { event_thread, tcp, role, purpose, side, own, peer: None };
        Self(LeakInChild::new(OpeningStage::Handshake(Box::new(handshake))))
    }
}

impl Handshake {
    /// Returns whether both hellos are through. Neither end refuses earlier, so both see the cause.
    fn advance(&mut self) -> Result<bool> {
        if self.peer.is_none() {
            self.peer = self.side.receive()?;
            if let (Some(peer), Role::Receiver) = (&self.peer, self.role) {
                self.side.connect_back(&*self.tcp, &peer.masked_handle)?;
            }
        }
        let failure = self.side.push().cloned();
        failure.map_or(Ok(self.peer.is_some() && self.side.has_sent_all()), Err)
    }

    fn agree(self) -> Result<VerbsConnection> {
        let Self { event_thread, role, purpose, side, own, peer, .. } = self;
        let refuse = |text: String| Err(Error::new(ErrorKind::InvalidUsage, text));
        let is_sound = |peer: &Hello| (1..=MAX_OFFERED).contains(&peer.offer.ports.len());
        let Some(peer) = peer.filter(|peer| peer.version == VERSION && is_sound(peer)) else {
            return refuse("the peer's IB transport is of another version; use one library".into());
        };
        let (from, to) = if role == Role::Sender { (&own, &peer) } else { (&peer, &own) };
        let (mut ports, mut rails) = (Vec::new(), Vec::new());
        for pair in pairing::pair(&from.offer, &to.offer) {
            let (from, to) = (&from.offer.ports[pair.from], &to.offer.ports[pair.to]);
            ports.push(if role == Role::Sender { from.index } else { to.index });
            let name = format!("from {} to {}", from.describe(), to.describe());
            let PortPair { tier, is_route_unknown, .. } = pair;
            // On RoCE, connecting to an address that does not answer blocks for a second.
            let is_deferred = is_route_unknown && from.layer == LinkLayer::Roce;
            rails.push(RailPlan { name, tier, is_route_unknown, is_deferred });
        }
        let fabric = event_thread.fabric().clone();
        match (rails.first(), pairing::obstacle(&from.offer, &to.offer)) {
            (Some(_), None) => {}
            (Some(RailPlan { name, .. }), Some(obstacle)) => {
                fabric.log(Level::Warning, &format!("using the link {name}, since {obstacle}"));
            }
            (None, Some(obstacle)) => return refuse(format!("no two ports can meet: {obstacle}")),
            (None, None) => {
                let [from, to] = [from, to].map(|end| end.offer.ports[0].describe());
                return refuse(format!(
                    "{from} and {to} are on different rails, and their hosts have no rail in \
                     common; unset NCCL_CROSS_NIC"
                ));
            }
        }
        let patience = fabric.settings.patience;
        let limits = Limits { first_sequence: FIRST_SEQUENCE, patience, attempts: ATTEMPTS };
        let wanted = |end: &Hello| if to.is_p2p { end.p2p_queue_pairs } else { end.queue_pairs };
        let queue_pairs = wanted(&peer).clamp(1, wanted(&own));
        let own_port = own.offer.ports[0].index;
        let with_device = |port: usize| match (&fabric.ports[port].device, purpose) {
            (device, ConnectionUse::Puts) => Ok((port, device.with_own_domain()?)),
            (device, _) => Ok((port, device.clone())),
        };
        let ports: std::result::Result<_, String> = ports.into_iter().map(with_device).collect();
        let ports = ports.map_err(|cause| Error::new(ErrorKind::System, cause))?;
        let io = VerbsIo::new(fabric, role, own_port, ports, queue_pairs, side);
        Ok(VerbsConnection::new(End::new(io, role, rails, limits), event_thread))
    }
}

impl Opening for VerbsOpening {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        *self.0 = match std::mem::replace(&mut *self.0, OpeningStage::Over) {
            OpeningStage::Handshake(mut handshake) => match handshake.advance()? {
                true => OpeningStage::Probing(handshake.agree()?),
                false => OpeningStage::Handshake(handshake),
            },
            OpeningStage::Probing(connection) => match connection.try_open()? {
                true => return Ok(Some(Box::new(connection))),
                false => OpeningStage::Probing(connection),
            },
            OpeningStage::Over => {
                return Err(Error::new(ErrorKind::InvalidUsage, "the opening is over"));
            }
        };
        Ok(None)
    }
}
