//! Tells `oxccl run` that a process of its job uses this library.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Never waits: one datagram in the queue says as much as many.
pub(super) fn report_use(socket_name: &str) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(&[1], &SocketAddr::from_abstract_name(socket_name)?).map(drop)
}
