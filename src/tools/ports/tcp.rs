//! A test over TCP. The Socket transport leaves the interface to the routing table, and dials a
//! peer's other addresses too, so this has sockets of its own, each bound to its interface.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use oxccl_net_socket::interfaces::Interface;
use socket2::{Domain, Socket, Type};

use super::endpoint::{
    Endpoint, ListeningEndpoint, PairTiming, PortHandle, PortResult, TestStream, in_words,
    no_answer, stalled,
};

const BLOCK_BYTES: usize = 512 << 10;

/// Tells the peer from any other client, such as a port scanner.
type Greeting = [u8; 8];

pub(super) struct TcpEndpoint(pub Interface);

struct TcpListening {
    socket: Socket,
    greeting: Greeting,
}

impl TcpEndpoint {
    /// Bound to the interface and its address: the first one like `peer`, if there is a peer.
    fn socket(&self, peer: Option<IpAddr>) -> PortResult<Socket> {
        let Self(interface) = self;
        let fits = |own: &IpAddr| peer.is_none_or(|peer| peer.is_ipv4() == own.is_ipv4());
        let own = interface.addresses.iter().map(|address| address.ip).find(fits);
        let own = own.ok_or("one has only IPv4 and the other IPv6; check NCCL_SOCKET_FAMILY")?;
        let address = interface.socket_address(own, 0);
        let bind = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            // An alias such as eth0:1 is no device.
            socket.bind_device(interface.name.split(':').next().map(str::as_bytes))?;
            socket.bind(&address.into()).map(|()| socket)
        };
        bind().map_err(|error| format!("cannot bind a socket to {}: {error}", interface.name))
    }
}

impl Endpoint for TcpEndpoint {
    fn listen(&self) -> PortResult<(Box<dyn ListeningEndpoint>, PortHandle)> {
        let (socket, greeting) = (self.socket(None)?, fastrand::u64(..).to_le_bytes());
        let address = socket.listen(16).and_then(|()| socket.local_addr()).map_err(in_words)?;
        let handle = postcard::to_stdvec(&(address.as_socket(), greeting)).map_err(in_words)?;
        Ok((Box::new(TcpListening { socket, greeting }), handle))
    }

    fn connect(&self, handle: &[u8], patience: Duration) -> PortResult<Box<dyn TestStream>> {
        let (peer, greeting): (Option<SocketAddr>, Greeting) =
            postcard::from_bytes(handle).map_err(in_words)?;
        let peer = peer.ok_or("the peer has no address")?;
        let mut socket = self.socket(Some(peer.ip()))?;
        let address = self.0.socket_address(peer.ip(), peer.port());
        let connected = socket.connect_timeout(&address.into(), patience);
        connected.and_then(|()| socket.write_all(&greeting)).map_err(|error| {
            format!("cannot reach {}: {}", peer.ip(), explain(error, no_answer(patience)))
        })?;
        Ok(Box::new(socket))
    }
}

impl ListeningEndpoint for TcpListening {
    fn accept(&mut self, patience: Duration) -> PortResult<Box<dyn TestStream>> {
        let start = Instant::now();
        // A timeout that rounds to zero would mean none.
        let left = || patience.checked_sub(start.elapsed()).filter(|left| left.as_millis() > 0);
        while let Some(left) = left() {
            // The client's socket inherits this.
            self.socket.set_read_timeout(Some(left)).map_err(in_words)?;
            let accepted = self.socket.accept();
            let (mut client, _) = accepted.map_err(|error| explain(error, no_answer(patience)))?;
            let mut greeting = Greeting::default();
            if client.read_exact(&mut greeting).is_ok() && greeting == self.greeting {
                return Ok(Box::new(client));
            }
        }
        Err(no_answer(patience))
    }
}

impl TestStream for Socket {
    fn send(&mut self, timing: PairTiming) -> PortResult<()> {
        let (block, start) = (vec![1; BLOCK_BYTES], Instant::now());
        let mut send = || {
            self.set_write_timeout(Some(timing.patience))?;
            self.write_all(&block)?;
            while start.elapsed() < timing.length {
                self.write_all(&block)?;
            }
            // The peer's own shutdown says that nothing is left on the way.
            self.shutdown(Shutdown::Write)?;
            self.set_read_timeout(Some(timing.patience))?;
            self.read(&mut [0]).map(drop)
        };
        send().map_err(|error| explain(error, stalled(timing.patience)))
    }

    fn receive(&mut self, timing: PairTiming) -> PortResult<u64> {
        let (mut block, mut total) = (vec![0; BLOCK_BYTES], 0);
        let mut receive = || {
            self.set_read_timeout(Some(timing.patience))?;
            while let bytes @ 1.. = self.read(&mut block)? {
                total += bytes as u64;
            }
            self.shutdown(Shutdown::Write).map(|()| total)
        };
        receive().map_err(|error| explain(error, stalled(timing.patience)))
    }
}

fn explain(error: io::Error, timed_out: String) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => timed_out,
        _ => error.to_string(),
    }
}
