//! Where a coordinator listens: `host:port`, or `@name` for an abstract Unix socket on this host.

use std::net::{TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{io, thread};

use socket2::{Domain, SockAddr, Socket, Type};

const BACKLOG: i32 = 4096;
const CONNECT_ATTEMPT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Listens at `address`. For a TCP address that is not a loopback literal it listens on every
/// interface, because a host's own name often resolves to the loopback on that host alone.
pub(super) fn listen(address: &str) -> io::Result<Socket> {
    let socket = if let Some(name) = address.strip_prefix('@') {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&abstract_name(name)?)?;
        socket
    } else if let Some(loopback) = address.parse().ok().filter(is_loopback) {
        TcpListener::bind(loopback)?.into()
    } else {
        let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        let port = port.ok_or_else(|| io::Error::other("the address has no port"))?;
        TcpListener::bind(("::", port)).or_else(|_| TcpListener::bind(("0.0.0.0", port)))?.into()
    };
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Connects to `address`, trying for `patience` in case nothing listens there yet.
pub(super) fn connect(address: &str, patience: Duration) -> io::Result<Socket> {
    let start = Instant::now();
    let candidates = match address.strip_prefix('@') {
        Some(name) => vec![abstract_name(name)?],
        None => address.to_socket_addrs()?.map(SockAddr::from).collect(),
    };
    let mut failure = io::Error::other("the name has no address");
    loop {
        for candidate in &candidates {
            match connect_once(candidate) {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = error,
            }
        }
        if start.elapsed() >= patience {
            return Err(failure);
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// Makes a TCP socket send each message at once. A Unix socket always does.
pub(super) fn disable_batching(socket: &Socket) -> io::Result<()> {
    if socket.local_addr()?.is_unix() { Ok(()) } else { socket.set_tcp_nodelay(true) }
}

fn connect_once(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, CONNECT_ATTEMPT)?;
    // Retrying an unused local port can end with the socket connected to itself.
    if socket.local_addr()? == *address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    disable_batching(&socket)?;
    Ok(socket)
}

fn is_loopback(address: &std::net::SocketAddr) -> bool {
    address.ip().is_loopback()
}

fn abstract_name(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}
