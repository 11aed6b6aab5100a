//! Makes a connection: the ends greet each other over TCP, pair their ports, and wait for a rail.

#![forbid(unsafe_code)]

use std::sync::Arc;

use oxccl_net::{Connection, Error, ErrorKind, Handle, Net, Opening, Result};
use serde::{Deserialize, Serialize};

use super::connection::VerbsConnection;
use super::wire::VerbsWire;
use super::{Keeper, SideChannel};
use crate::protocol::{End, FIRST_SEQUENCE, Limits, Role};
use crate::survey::LinkLayer;
use crate::unforked::Unforked;

/// Of everything that the ends say to each other.
const VERSION: u32 = 1;
/// A message is lost once for each failure of a rail, and a flapping port may fail a few times.
const ATTEMPTS: u32 = 8;

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    handle: Vec<u8>,
    ports: Vec<(String, LinkLayer)>,
    queue_pairs: usize,
}

struct Greeting {
    keeper: Arc<Keeper>,
    tcp: Arc<dyn Net>,
    role: Role,
    ports: Vec<usize>,
    side: SideChannel,
    own: Hello,
    peer: Option<Hello>,
}

enum Stage {
    Greeting(Box<Greeting>),
    Proving(VerbsConnection),
    Over,
}

pub struct VerbsOpening(Unforked<Stage>);

impl VerbsOpening {
    pub fn new(
        keeper: Arc<Keeper>,
        tcp: Arc<dyn Net>,
        role: Role,
        ports: Vec<usize>,
        mut side: SideChannel,
    ) -> Self {
        let fabric = keeper.fabric();
        let introduce = |&index: &usize| {
            let port = &fabric.ports[index];
            let address = port.first_gid.address.to_canonical();
            (format!("{} ({address})", port.sysfs.name()), port.layer)
        };
        let own = Hello {
            version: VERSION,
            handle: side.handle.to_vec(),
            ports: ports.iter().map(introduce).collect(),
            queue_pairs: fabric.settings.queue_pairs,
        };
        side.send(&own);
        let greeting = Greeting { keeper, tcp, role, ports, side, own, peer: None };
        Self(Unforked::new(Stage::Greeting(Box::new(greeting))))
    }
}

impl Greeting {
    /// Says whether both hellos have crossed. Only then does either end judge, so both can refuse.
    fn advance(&mut self) -> Result<bool> {
        if self.peer.is_none() {
            self.peer = self.side.receive()?;
            if let (Some(peer), Role::Receiver) = (&self.peer, self.role) {
                let handle = Handle::try_from(&peer.handle[..]).unwrap_or([0; 128]);
                self.side.connect(&*self.tcp, &handle)?;
            }
        }
        let failure = self.side.push().cloned();
        failure.map_or(Ok(self.peer.is_some() && self.side.has_sent_all()), Err)
    }

    fn agree(self) -> Result<VerbsConnection> {
        let Self { keeper, role, mut ports, side, own, peer, .. } = self;
        let refuse = |text: String| Err(Error::new(ErrorKind::InvalidUsage, text));
        let Some(peer) = peer.filter(|peer| peer.version == VERSION && !peer.ports.is_empty())
        else {
            return refuse("the peer's IB transport is of another version; use one library".into());
        };
        let (from, to) = if role == Role::Sender { (&own, &peer) } else { (&peer, &own) };
        let pairs = from.ports.iter().zip(&to.ports).take_while(|(from, to)| from.1 == to.1);
        let names: Vec<_> =
            pairs.map(|(from, to)| format!("from {} to {}", from.0, to.0)).collect();
        if names.is_empty() {
            let [from, to] = [from, to].map(|end| &end.ports[0]);
            return refuse(format!(
                "{} is {}, but {} is {}; choose ports of one kind with NCCL_IB_HCA",
                from.0,
                from.1.name(),
                to.0,
                to.1.name()
            ));
        }
        ports.truncate(names.len());
        let fabric = keeper.fabric().clone();
        let patience = fabric.settings.patience;
        let limits = Limits { first_sequence: FIRST_SEQUENCE, patience, attempts: ATTEMPTS };
        let queue_pairs = peer.queue_pairs.clamp(1, own.queue_pairs);
        let wire = VerbsWire::new(fabric, role, &ports, queue_pairs, side);
        Ok(VerbsConnection::new(End::new(wire, role, names, limits), keeper))
    }
}

impl Opening for VerbsOpening {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        *self.0 = match std::mem::replace(&mut *self.0, Stage::Over) {
            Stage::Greeting(mut greeting) => match greeting.advance()? {
                true => Stage::Proving(greeting.agree()?),
                false => Stage::Greeting(greeting),
            },
            Stage::Proving(connection) => match connection.try_open()? {
                true => return Ok(Some(Box::new(connection))),
                false => Stage::Proving(connection),
            },
            Stage::Over => return Err(Error::new(ErrorKind::InvalidUsage, "the opening is over")),
        };
        Ok(None)
    }
}
